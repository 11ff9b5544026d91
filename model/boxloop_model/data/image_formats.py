"""The parts of the PNG, JPEG and EXIF formats that Pillow reads differently from Chromium."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL import ExifTags, PngImagePlugin, TiffTags

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_HEADER_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"iCCP", b"eXIf")
JPEG_END_MARKER = b"\xff\xd9"
# Entropy-coded bytes before and after each restart marker. A decoder uses them only if the scan is incomplete.
JPEG_PROBE_DATA = b"".join(bytes(range(37, 255, 7)) + bytes([0xFF, 0xD0 + index % 8]) for index in range(9))


class FramePlacement(NamedTuple):
    """The position of an animation's first frame on its otherwise transparent canvas, in pixels."""

    canvas_size: tuple[int, int]
    offset: tuple[int, int]


class StillImage(NamedTuple):
    content: bytes
    placement: FramePlacement | None = None


class _Chunk(NamedTuple):
    kind: bytes
    data: memoryview
    checksum: memoryview


def extract_still_png(content: bytes) -> StillImage:
    """Rebuild a PNG from the chunks that determine what Chromium displays first.

    Text chunks and all metadata after the pixel data are removed. If an APNG's default image is not part of the
    animation, the first frame replaces it.
    """
    headers: dict[bytes, bytes] = {}
    default_data = bytearray()
    frame_data = bytearray()
    is_animated = False
    frame_control = None
    for chunk in _read_png_chunks(content):
        if chunk.kind == b"IDAT":
            default_data += chunk.data
        elif not default_data:
            if chunk.kind in PNG_HEADER_CHUNKS and _is_usable_header(chunk):
                headers.setdefault(chunk.kind, bytes(chunk.data))
            elif chunk.kind in (b"acTL", b"fcTL"):
                is_animated = chunk.kind == b"acTL"  # an fcTL before IDAT makes the default image the first frame
        elif is_animated and chunk.kind == b"fcTL":
            if frame_control is not None:
                break
            frame_control = bytes(chunk.data)
        elif frame_control is not None and chunk.kind == b"fdAT":
            frame_data += chunk.data[4:]
    placement = None
    if frame_control is not None and frame_data:
        header = headers[b"IHDR"]
        canvas_size = struct.unpack(">II", header[:8])
        frame_offset = struct.unpack(">II", frame_control[12:20])
        placement = FramePlacement(canvas_size, frame_offset)
        headers[b"IHDR"] = frame_control[4:12] + header[8:]  # the frame's size replaces the canvas's
    chunks = headers | {b"IDAT": bytes(frame_data if placement else default_data), b"IEND": b""}
    return StillImage(PNG_SIGNATURE + b"".join(encode_png_chunk(*chunk) for chunk in chunks.items()), placement)


def encode_png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I4s", len(data), kind) + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))


def read_exif_orientation(exif: bytes) -> int:
    """Return the orientation, 1 to 8, of an EXIF block. As in Chromium, only a single SHORT in that range counts.

    No other tag is parsed, so a malformed one has no effect.
    """
    exif = exif.removeprefix(b"Exif\0\0")
    byte_order = {b"II*\0": "<", b"MM\0*": ">"}.get(exif[:4])
    if byte_order is None or len(exif) < 8:
        return 1
    (directory_offset,) = struct.unpack_from(f"{byte_order}I", exif, 4)
    return _find_orientation(exif, byte_order, directory_offset, is_root=True) or 1


def _find_orientation(exif: bytes, byte_order: str, directory_offset: int, is_root: bool) -> int | None:
    with suppress(struct.error):
        (entry_count,) = struct.unpack_from(f"{byte_order}H", exif, directory_offset)
        for index in range(entry_count):
            tag, kind, count, value = struct.unpack_from(f"{byte_order}HHI4s", exif, directory_offset + 2 + 12 * index)
            if (tag, kind, count) == (ExifTags.Base.Orientation, TiffTags.SHORT, 1):
                (orientation,) = struct.unpack_from(f"{byte_order}H", value)
                if 1 <= orientation <= 8:
                    return orientation
            elif is_root and (tag, kind, count) == (ExifTags.IFD.Exif, TiffTags.LONG, 1):
                (offset,) = struct.unpack(f"{byte_order}I", value)
                if orientation := _find_orientation(exif, byte_order, offset, is_root=False):
                    return orientation
                is_root = False  # bounds the work for a block that repeats the pointer
    return None


def _read_png_chunks(content: bytes) -> Iterator[_Chunk]:
    """Yield the chunks before IEND. The data of the last one is incomplete if the file is truncated."""
    view = memoryview(content)
    offset = len(PNG_SIGNATURE)
    while offset + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, offset)
        if kind == b"IEND":
            return
        end = offset + 8 + length
        yield _Chunk(kind, view[offset + 8 : end], view[end : end + 4])
        offset = end + 4


def _is_usable_header(chunk: _Chunk) -> bool:
    """Return False for an ancillary chunk that is corrupt, or a color profile above Pillow's decompression limit."""
    if zlib.crc32(chunk.data, zlib.crc32(chunk.kind)) != int.from_bytes(chunk.checksum):
        if chunk.kind[:1].isupper():
            raise ValueError(f"the {chunk.kind.decode()} chunk has a wrong checksum")
        return False
    if chunk.kind != b"iCCP":
        return True
    decompressor = zlib.decompressobj()
    compressed_profile = bytes(chunk.data).partition(b"\0")[2][1:]  # it follows the name and the compression method
    with suppress(zlib.error):
        decompressor.decompress(compressed_profile, PngImagePlugin.MAX_TEXT_CHUNK)
    return decompressor.eof
