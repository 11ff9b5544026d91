import torch

from boxloop_model.data.transforms import create_crop
from boxloop_model.detectors.full.preprocessing import apply_transforms, read_resized_pixels, upload_images
from boxloop_model.runtime.device import DeviceConfig
from boxloop_model.strategies.cald import Cald
from support.images import create_shapes_example

CPU = DeviceConfig(torch.device("cpu"), torch.float32)
INPUT_SIZE = (320, 256)


def test_transforms_on_tensors_match_those_of_pillow():
    example = create_shapes_example(0)
    image = example.image
    augmentations = Cald().create_augmentations(image, example.boxes)
    source_pixels = upload_images([read_resized_pixels(image, INPUT_SIZE)], CPU)
    for transform in [*augmentations, create_crop((-50, 40, 400, 300), flipped=True)]:
        expected = upload_images([read_resized_pixels(transform.apply(image), INPUT_SIZE)], CPU)
        actual = apply_transforms(source_pixels, [transform], [image.size], CPU)
        assert (actual - expected).abs().mean() < 1.5
