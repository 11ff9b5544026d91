"""Generated images and boxes for tests."""

import io

import numpy as np
from PIL import ExifTags, Image

from boxloop.cli.demo.samples import SHAPES, generate_sample_image
from boxloop_model.data.boxes import Boxes, scale_xyxy
from boxloop_model.data.dataset import Label, LabeledImage
from boxloop_model.data.images import LazyImage, compute_content_hash, decode_image

SHAPE_LABELS = [Label(name) for name in SHAPES]


def encode_image(image, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def to_lazy_image(image):
    content = encode_image(image, compress_level=1)
    return LazyImage(compute_content_hash(content), image.size, lambda: decode_image(content))


def create_shapes_png(seed):
    return encode_image(generate_sample_image(seed)[0], compress_level=1)


def create_shapes_example(seed):
    image, boxes = generate_sample_image(seed)
    return LabeledImage(to_lazy_image(image), boxes)


def create_shapes_coco(seeds, image_directory):
    """Write one image per seed, and return the JSON data of its COCO file. Its ids differ from the indices."""
    image_directory.mkdir(parents=True, exist_ok=True)
    categories = [{"id": 10 * class_index, "name": name} for class_index, name in enumerate(SHAPES)]
    coco = {"images": [], "annotations": [], "categories": categories}
    for seed in seeds:
        image_id = f"image {seed}"
        (image_directory / f"{seed}.png").write_bytes(create_shapes_png(seed))
        coco["images"].append({"id": image_id, "file_name": f"{seed}.png"})
        _, boxes = generate_sample_image(seed)
        xywh_px = np.hstack([boxes.xyxy_px[:, :2], boxes.wh_px]).tolist()
        for bbox, class_index in zip(xywh_px, boxes.classes.tolist(), strict=True):
            coco["annotations"].append({"image_id": image_id, "category_id": 10 * class_index, "bbox": bbox})
    return coco


def create_random_boxes(rng, count, classes=3, size=(200, 100)):
    """Return `count` boxes inside an image of `size`, with scores for `classes` classes, by descending confidence."""
    corners = rng.uniform(0, 0.7, (count, 2))
    sides = rng.uniform(0.05, 0.3, (count, 2))
    xyxy = scale_xyxy(np.hstack([corners, corners + sides]), size)
    scores = rng.dirichlet([0.6] * classes, count) * rng.uniform(0.2, 1, (count, 1))
    return Boxes(xyxy.astype(np.float32), scores.astype(np.float32)).sort_by_confidence()


def create_boxes(*rows):
    """Return one box per row, which holds left, top, right and bottom in pixels, and then the class scores."""
    table = np.array(rows, np.float32)
    return Boxes(table[:, :4], table[:, 4:])
