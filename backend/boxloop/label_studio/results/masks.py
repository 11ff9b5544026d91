"""The editor's two mask formats: the bit stream of the brush, and the PNG of the bitmask tool."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

from boxloop_model.data.boxes import Size
from boxloop_model.data.outlines import Mask, check_mask_size

MAX_BRUSH_BYTES = 2_000_000
MAX_BITMASK_CHARACTERS = 10_000_000
CHANNEL_COUNT = 4  # RGBA
VALUE_BITS = 8
LENGTH_BITS = (3, 4, 8, 16)
"""The four widths of a run length. A stream states its own, and these are the editor's."""
PNG_URL_PREFIX = "data:image/png;base64,"


def encode_brush(mask: Mask) -> list[int]:
    """Return the bytes of the brush's bit stream, in which every run is a repeated value."""
    pixels = mask.to_bitmap().ravel()
    starts = np.flatnonzero(np.diff(pixels, prepend=~pixels[0]))
    fields = [f"{CHANNEL_COUNT * len(pixels):032b}{VALUE_BITS - 1:05b}", *(f"{bits - 1:04b}" for bits in LENGTH_BITS)]
    for is_painted, pixel_count in zip(pixels[starts], np.diff(starts, append=len(pixels)).tolist(), strict=True):
        remaining_count = CHANNEL_COUNT * pixel_count
        while length := min(remaining_count, 2 ** LENGTH_BITS[-1]):
            width_index = next(index for index, bits in enumerate(LENGTH_BITS) if length <= 2**bits)
            value_text = ("1" if is_painted else "0") * VALUE_BITS
            fields.append(f"1{width_index:02b}{length - 1:0{LENGTH_BITS[width_index]}b}{value_text}")
            remaining_count -= length
    stream = "".join(fields)
    padding_bits = -len(stream) % 8
    return list((int(stream, 2) << padding_bits).to_bytes((len(stream) + padding_bits) // 8))


def decode_brush(rle: object, size: Size | None) -> Mask:
    """Return the pixels with a non-zero alpha. Only the painted rows are allocated."""
    if size is None or not isinstance(rle, list) or len(rle) > MAX_BRUSH_BYTES:
        raise ValueError(f"A brush mask requires the image's size and a list of at most {MAX_BRUSH_BYTES:,} bytes")
    check_mask_size(size)
    width, height = size
    runs = list(_iterate_painted_runs(bytes(rle), width * height))
    top, bottom = (runs[0][0] // width, (runs[-1][1] - 1) // width + 1) if runs else (0, 0)
    pixels = np.zeros((bottom - top) * width, bool)
    for start, stop in runs:
        pixels[start - top * width : stop - top * width] = True
    return Mask.from_bitmap(pixels.reshape(-1, width), size, top=top)


def encode_bitmask(mask: Mask) -> str:
    """Return the data URL of a PNG whose alpha channel is the mask."""
    alpha = Image.fromarray(mask.to_bitmap()).convert("L")
    buffer = io.BytesIO()
    Image.merge("LA", (alpha, alpha)).save(buffer, "PNG")
    return PNG_URL_PREFIX + base64.b64encode(buffer.getvalue()).decode()


def decode_bitmask(data_url: object, size: Size | None) -> Mask:
    """Return the pixels with a non-zero alpha. The editor draws a PNG of another `size` unscaled."""
    if not isinstance(data_url, str) or len(data_url) > MAX_BITMASK_CHARACTERS:
        raise ValueError(f"A bitmask requires a data URL of at most {MAX_BITMASK_CHARACTERS:,} characters")
    with Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])), formats=["PNG"]) as image:
        width, height = size or image.size
        check_mask_size(image.size)
        check_mask_size((width, height))
        alpha = np.asarray(image.convert("RGBA").getchannel("A"))
    return Mask.from_bitmap(alpha[:height, :width], (width, height))


def _iterate_painted_runs(rle: bytes, pixel_count: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop pixel index of each run with a non-zero alpha.

    `rle` is the bit stream of the editor's brush, which encodes RGBA values in row-major order.
    """
    stream = io.StringIO(f"{int.from_bytes(rle):0{8 * len(rle)}b}")

    def read_bits(bit_count: int) -> int:
        return int(stream.read(bit_count), 2)

    value_count = read_bits(32)
    if value_count != CHANNEL_COUNT * pixel_count:
        raise ValueError(f"The mask has {value_count} values, expected {CHANNEL_COUNT * pixel_count}")
    value_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in LENGTH_BITS]
    index = 0
    while index < value_count:
        is_repeat = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        for run_length in [length] if is_repeat else [1] * length:
            start = index // CHANNEL_COUNT
            stop = min(index + run_length, value_count) // CHANNEL_COUNT
            if read_bits(value_bits) and start < stop:
                yield start, stop
            index += run_length
