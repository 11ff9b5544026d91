"""Convert a checkout of BCCD_Dataset to the `bccd` data set that the tests and benchmarks read."""

import argparse
import json
import random
import shutil
from pathlib import Path
from xml.etree import ElementTree

CLASS_IDS = {"RBC": 1, "WBC": 2, "Platelets": 3}
SOURCE_SPLITS = {"pool": "trainval", "test": "test"}
SUBSET_SIZES = {"pool": (10, 30, 100), "test": (70,)}


def write_coco(path: Path, source_directory: Path, image_names: list[str]) -> None:
    """Write the VOC boxes of `image_names` as COCO, clipped to the image and without empty or duplicate boxes."""
    images = []
    annotations = []
    for image_id, name in enumerate(image_names, start=1):
        root = ElementTree.parse(source_directory / "Annotations" / f"{name}.xml")
        width = int(root.findtext("size/width"))
        height = int(root.findtext("size/height"))
        images.append({"id": image_id, "file_name": f"{name}.jpg", "width": width, "height": height})
        seen_boxes = []
        for element in root.iterfind("object"):
            left, top, right, bottom = (
                int(element.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax")
            )
            box_width = min(right, width) - left
            box_height = min(bottom, height) - top
            box = {"category_id": CLASS_IDS[element.findtext("name")], "bbox": [left, top, box_width, box_height]}
            if box_width > 0 and box_height > 0 and box not in seen_boxes:
                seen_boxes.append(box)
                identifiers = {"id": len(annotations) + 1, "image_id": image_id}
                annotations.append(identifiers | box | {"area": box_width * box_height, "iscrowd": 0})
    categories = [{"id": class_id, "name": name} for name, class_id in CLASS_IDS.items()]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("output_directory", type=Path)
    arguments = parser.parse_args()
    source_directory = arguments.checkout / "BCCD"
    output_directory = arguments.output_directory
    shutil.copytree(source_directory / "JPEGImages", output_directory / "images", dirs_exist_ok=True)
    for split, source_split in SOURCE_SPLITS.items():
        image_names = sorted((source_directory / "ImageSets" / "Main" / f"{source_split}.txt").read_text().split())
        write_coco(output_directory / f"{split}.json", source_directory, image_names)
        random.Random(0).shuffle(image_names)
        for size in SUBSET_SIZES[split]:
            write_coco(output_directory / f"{split}-{size}.json", source_directory, image_names[:size])


if __name__ == "__main__":
    main()
