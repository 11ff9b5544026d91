"""The split that keeps near-duplicates together."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy.sparse.csgraph import connected_components

from boxloop_model.data.boxes import Boxes
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.data.holdout import select_holdout
from boxloop_model.data.images import LazyImage
from boxloop_model.data.near_duplicates import group_near_duplicates
from support.dataset_files import create_noise_image
from support.images import encode_image


def create_example(pixels, class_index=0):
    image = LazyImage.from_bytes(encode_image(pixels, "JPEG"))
    return LabeledImage(image, Boxes.from_classes([[1, 1, 9, 9]], [class_index], 100))


@pytest.mark.parametrize("seed", range(3))
def test_edited_copies_stay_together_in_any_order(seed):
    examples = []
    for index in range(15):
        original = create_noise_image([seed, index])
        copies = [original.resize((100, 50)), ImageEnhance.Brightness(original).enhance(0.6)]
        examples += map(create_example, [original, original.crop((4, 0, 200, 99)), *copies])
    holdout = select_holdout(examples)
    assert sorted(holdout.is_held_out.reshape(15, 4).sum(axis=1)) == [0] * 12 + [4] * 3
    assert holdout.list_warnings() == []
    assert select_holdout(examples[::-1]).is_held_out[::-1].tolist() == holdout.is_held_out.tolist()


def test_the_only_image_of_a_class_is_not_held_out():
    examples = [create_example(create_noise_image(index), max(index, 1)) for index in range(10)]
    assert np.flatnonzero(select_holdout(examples).is_held_out).tolist() in ([0], [1])


def test_images_of_a_fixed_camera_are_split_with_a_warning():
    background = create_noise_image(100)
    examples = [create_example(Image.blend(background, create_noise_image(index), 0.2)) for index in range(10)]
    holdout = select_holdout(examples)
    assert holdout.is_held_out.sum() == 2
    assert "may be too high" in holdout.list_warnings()[0]


def test_copies_of_one_blank_image_are_not_split():
    assert not select_holdout([create_example(Image.new("RGB", (20, 20)))] * 5).is_held_out.any()


def test_groups_across_blocks_equal_the_components_of_the_whole_matrix():
    signatures = np.random.default_rng(0).normal(size=(400, 4))
    signatures /= np.linalg.norm(signatures, axis=1, keepdims=True)
    groups = group_near_duplicates(signatures, 0.96)
    _, expected = connected_components(signatures @ signatures.T >= 0.96)
    assert np.array_equal(groups[:, None] == groups, expected[:, None] == expected)
