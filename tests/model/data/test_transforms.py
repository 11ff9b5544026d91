import numpy as np
import pytest
from PIL import Image, ImageDraw

from boxloop_model.data import transforms
from boxloop_model.strategies.cald import Cald
from support.images import create_boxes, create_random_boxes, to_lazy_image


def find_white_extent(image):
    return image.get_pixels().getchannel("B").point(lambda value: 255 * (value > 140)).getbbox()


@pytest.mark.parametrize("seed", range(20))
def test_each_augmentation_moves_a_box_with_its_pixels(seed):
    rng = np.random.default_rng(seed)
    size = tuple(rng.integers(150, 400, 2).tolist())
    box = create_random_boxes(rng, 1, size=size)
    box = box.with_coordinates(box.xyxy_px.round())
    pixels = Image.new("RGB", size)
    ImageDraw.Draw(pixels).rectangle((box.xyxy_px[0] - [0, 0, 1, 1]).tolist(), "white")
    image = to_lazy_image(pixels)
    augmentations = Cald().create_augmentations(image, box)
    flip, _, downscale, rotation = augmentations
    cutout = transforms.create_cutout(size, patch_count=2, seed=seed)

    crop = transforms.create_crop((-20, -10, 420, 410), flipped=True)
    for transform in (flip, downscale, rotation, crop):
        expected = find_white_extent(transform.apply(image))
        assert transform.map_boxes(box).xyxy_px[0] == pytest.approx(expected, abs=1.5)

    assert np.array_equal(cutout.map_boxes(box).xyxy_px, box.xyxy_px)
    is_erased = (np.asarray(cutout.apply(image).get_pixels()) != np.asarray(pixels)).any(axis=2)
    assert 0 < is_erased.mean() <= 0.09

    # Each augmentation has its own cache key, which is the same on every call.
    keys = {transform.apply(image).key for transform in [*augmentations, *Cald().create_augmentations(image, box)]}
    assert len(keys) == 4


def test_transforms_map_a_known_box():
    box = create_boxes((10, 20, 50, 40, 1))
    assert transforms.create_flip((200, 100)).map_boxes(box).xyxy_px.tolist() == [[150, 20, 190, 40]]
    assert transforms.create_downscale((200, 100), 0.8).map_boxes(box).xyxy_px.tolist() == [[28, 26, 60, 42]]
    assert transforms.create_rotation((100, 100), 90).map_boxes(box).xyxy_px[0] == pytest.approx([60, 10, 80, 50])
