"""Derives three skewed pools from a data set: near duplicates, mostly empty images, and a rare class.

Each is a directory for ordering.py, with the data set's test files.
"""

import argparse
import json
import random
import shutil
from pathlib import Path

from boxloop_model.data import transforms
from boxloop_model.data.coco import read_coco, to_coco_results
from boxloop_model.data.dataset import LabeledImage
from boxloop_model.evaluation.splits import count_images_per_class
from common import DATA_DIRECTORY, DATA_SETS, load_split

DISTINCT_IMAGE_COUNT = 80
DUPLICATED_SCENE_COUNT = 6
COPIES_PER_SCENE = 30
MAX_SHIFT_FRACTION = 0.02
EMPTY_IMAGE_COUNT = 240
EMPTY_CROP_SIDE_FRACTIONS = (0.7, 0.5, 0.35, 0.2)
ATTEMPTS_PER_CROP_SIZE = 20
RARE_IMAGE_COUNT = 6


def crop_randomly(example, side_fraction, rng):
    width, height = example.image.size
    left = round(rng.uniform(0, 1 - side_fraction) * width)
    top = round(rng.uniform(0, 1 - side_fraction) * height)
    crop = transforms.create_crop((left, top, left + round(side_fraction * width), top + round(side_fraction * height)))
    return LabeledImage(crop.apply(example.image), crop.map_boxes(example.boxes))


def create_duplicates_pool(examples, rng):
    """Most of the pool is a few scenes from a camera that barely moves."""
    pool = rng.sample(examples, DISTINCT_IMAGE_COUNT)
    for scene in pool[:DUPLICATED_SCENE_COUNT]:
        pool += [crop_randomly(scene, 1 - MAX_SHIFT_FRACTION, rng) for _ in range(COPIES_PER_SCENE)]
    return pool


def find_empty_crop(example, rng):
    for side_fraction in EMPTY_CROP_SIDE_FRACTIONS:
        for _ in range(ATTEMPTS_PER_CROP_SIZE):
            crop = crop_randomly(example, side_fraction, rng)
            if not len(crop.boxes):
                return crop
    return None


def create_empty_pool(examples, rng):
    """Three images in four are crops that touch no box, at most one from each source image."""
    crops = [crop for example in rng.sample(examples, len(examples)) if (crop := find_empty_crop(example, rng))]
    return rng.sample(examples, DISTINCT_IMAGE_COUNT) + crops[:EMPTY_IMAGE_COUNT]


def create_rare_class_pool(examples, rng):
    """Only a few images are kept of the class that has fewest."""
    rarest_class = count_images_per_class(examples).argmin()
    with_class = [example for example in examples if rarest_class in example.boxes.classes]
    without_class = [example for example in examples if rarest_class not in example.boxes.classes]
    return without_class + rng.sample(with_class, RARE_IMAGE_COUNT)


def write_pool(data_set, examples, directory):
    source_directory = DATA_DIRECTORY / data_set
    shutil.copytree(source_directory / "images", directory / "images", dirs_exist_ok=True)
    for name in ("test.json", "test-70.json"):
        shutil.copyfile(source_directory / name, directory / name)
    source_pool = load_split(data_set, "pool")
    entries = read_coco(source_directory / "pool.json").images
    file_names = {example: entry.file_name for example, entry in zip(source_pool.examples, entries, strict=True)}
    images = []
    annotations = []
    for image_id, example in enumerate(examples):
        file_name = file_names.get(example, f"crop-{image_id}.jpg")
        if example not in file_names:
            example.image.get_pixels().save(directory / "images" / file_name, quality=90)
        images.append({"id": image_id, "file_name": file_name})
        annotations += to_coco_results(example.boxes, image_id, range(len(source_pool.labels)))
    categories = [{"id": index, "name": label.name} for index, label in enumerate(source_pool.labels)]
    coco = {"images": images, "categories": categories, "annotations": annotations}
    (directory / "pool.json").write_text(json.dumps(coco))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", default=DATA_SETS)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    factories = {"duplicates": create_duplicates_pool, "empty": create_empty_pool, "rare": create_rare_class_pool}
    for data_set in options.data_sets:
        for name, create_pool in factories.items():
            examples = create_pool(load_split(data_set, "pool").examples, random.Random(0))
            directory = options.out / f"{data_set}-{name}"
            write_pool(data_set, examples, directory)
            print(f"{directory}: {len(examples)} images, {sum(len(example.boxes) for example in examples)} boxes")


if __name__ == "__main__":
    main()
