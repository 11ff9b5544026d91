"""COCO files with defects that the commands must tolerate."""

from pathlib import Path

from support.images import (
    create_shapes_coco,
    create_shapes_png,
)


def create_coco_with_root_category_and_truncated_image():
    coco = create_shapes_coco(range(3), Path("images"))
    Path("images/1.png").write_bytes(create_shapes_png(1)[:3000])
    coco["categories"] = [category | {"supercategory": "cars"} for category in coco["categories"]]
    coco["categories"].append({"id": 99, "name": "cars", "supercategory": "none"})
    return coco
