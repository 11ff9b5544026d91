"""Label config tags and annotation results for one image, with the same extent in each shape."""

import base64
from itertools import groupby

import numpy as np
from PIL import Image

from boxloop.label_studio.label_config import ImageSource, parse_config
from support.images import (
    encode_image,
)

IMAGE_SOURCE = ImageSource("image", None, "url")
IMAGE_SIZE = (200, 100)
IMAGE_TAG = '<Image name="image" value="$image"/>'
LABEL_TAGS = '<Label value="cat"/><Label value="dog"/>'
BOXES_TAG = f'<RectangleLabels name="box" toName="image">{LABEL_TAGS}</RectangleLabels>'
RECTANGLE_TAG = '<Rectangle name="box" toName="image"/>'
GEOMETRY = {"x": 10, "y": 20, "width": 30, "height": 40}
EXPECTED_XYXY = [20, 20, 80, 60]


def create_config(*tags):
    return parse_config(f"<View>{''.join(tags)}</View>")


def create_result(control, result_type, value, region_id="a"):
    fields = {"id": region_id, "from_name": control, "to_name": "image", "type": result_type, "value": value}
    return fields | {"original_width": IMAGE_SIZE[0], "original_height": IMAGE_SIZE[1]}


def encode_rle(mask):
    """Encode a mask as the editor's brush does: short runs as literals and long ones as repeats."""
    values = np.repeat(mask.ravel(), 4).tolist()
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for value, run in groupby(values):
        length = len(list(run))
        for chunk_length in [2**16] * (length // 2**16) + [length % 2**16]:
            if chunk_length <= 8:
                bits += f"000{chunk_length - 1:03b}" + f"{value:08b}" * chunk_length
            else:
                bits += f"111{chunk_length - 1:016b}{value:08b}"
    bits += "0" * (-len(bits) % 8)
    return [int(bits[index : index + 8], 2) for index in range(0, len(bits), 8)]


def encode_bitmask(mask):
    image = Image.new("RGBA", IMAGE_SIZE, "white")
    image.putalpha(Image.fromarray(mask))
    return "data:image/png;base64," + base64.b64encode(encode_image(image)).decode()


def create_shape_value(tool):
    mask = np.zeros(IMAGE_SIZE[::-1], np.uint8)
    mask[20:60, 20:80] = 255
    return {
        "polygon": {"points": [[10, 20], [40, 30], [25, 60]]},
        "vector": {"vertices": [{"x": 10, "y": 20}, {"x": 40, "y": 30}, {"x": 25, "y": 60}], "closed": True},
        "ellipse": {"x": 25, "y": 40, "radiusX": 10, "radiusY": 30, "rotation": 90},
        "brush": {"format": "rle", "rle": encode_rle(mask)},
        "bitmask": {"imageDataURL": encode_bitmask(mask)},
    }[tool]
