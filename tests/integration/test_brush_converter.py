"""The brush's bit stream against Label Studio's own converter, which runs in Label Studio's environment."""

import json
import subprocess

import numpy as np

from boxloop.label_studio.results.masks import decode_brush, encode_brush
from boxloop_model.data.outlines import Mask
from support.outlines import create_random_mask

SIZE = (400, 300)
REENCODE_PROGRAM = """
import json, sys
from label_studio_sdk.converter import brush
alphas = [brush.decode_rle(rle).reshape(300, 400, 4)[:, :, 3] for rle in json.load(sys.stdin)]
print(json.dumps([[int((alpha == 255).sum()), brush.mask2rle(alpha)] for alpha in alphas]))
"""


def test_masks_pass_through_label_studios_converter_unchanged(label_studio_program):
    masks = [create_random_mask(np.random.default_rng(seed), SIZE) for seed in range(2)]
    masks.append(Mask.from_bitmap(np.ones((1, 1)), SIZE, 399, 299))  # after a run of several blocks
    command = [label_studio_program.with_name("python"), "-I", "-c", REENCODE_PROGRAM]
    output = subprocess.check_output(command, input=json.dumps(list(map(encode_brush, masks))), text=True)
    actual = [(area_px, decode_brush(rle, SIZE)) for area_px, rle in json.loads(output.splitlines()[-1])]
    assert actual == [(mask.area_px, mask) for mask in masks]
