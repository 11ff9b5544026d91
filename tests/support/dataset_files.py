"""Data set directories for tests of the YOLO and VOC formats."""

from pathlib import Path

import numpy as np
from PIL import Image

from boxloop_model.data.formats.names import Split
from boxloop_model.data.formats.reader import read_annotation_index
from support.images import encode_image

IMAGE_SIZE = (200, 100)


def create_noise_image(seed, size=IMAGE_SIZE):
    """Return a smooth image that resembles no image of another seed."""
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)


def write_files(contents, directory="set"):
    """Write text or bytes by relative path. None stands for an image of IMAGE_SIZE, which differs from the others."""
    for seed, (name, content) in enumerate(contents.items()):
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        content = encode_image(create_noise_image(seed)) if content is None else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def read_directory(path="set", split=Split.ALL, image_directory=None):
    return read_annotation_index(Path(path)).read_dataset(split, image_directory and Path(image_directory))


def get_boxes_by_name(dataset):
    """Return for each image's file name its boxes, each as the class name and the four rounded coordinates."""
    return {
        example.name: [
            (dataset.labels[index].name, *xyxy_px)
            for index, xyxy_px in zip(example.boxes.classes, example.boxes.xyxy_px.round().tolist(), strict=True)
        ]
        for example in dataset.examples
    }
