"""An image with several copies of one object, for the smart rectangle."""

from typing import NamedTuple

import numpy as np

from boxloop.cli.demo.samples import SAMPLE_SIZE, SHAPES, generate_sample_image
from boxloop_model.data.boxes import Boxes
from support.images import encode_image

CORNERS_PX = [(30, 40), (420, 60), (240, 300), (460, 290)]


class Scene(NamedTuple):
    png: bytes
    boxes: Boxes


def create_scene():
    """Return four copies of one shape on a plain background. The third box has class 1, the others class 0."""
    image, boxes = generate_sample_image(3)
    xyxy_px = boxes.xyxy_px[0].astype(int)
    scene = image.resize((1, 1)).resize(SAMPLE_SIZE)
    for corner in CORNERS_PX:
        scene.paste(image.crop(xyxy_px.tolist()), corner)
    all_xyxy_px = xyxy_px - xyxy_px[[0, 1, 0, 1]] + np.tile(CORNERS_PX, 2)
    return Scene(encode_image(scene), Boxes.from_classes(all_xyxy_px, [0, 0, 1, 0], len(SHAPES)))
