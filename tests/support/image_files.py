"""Image files with unusual metadata and structure."""

import struct
import zlib
from pathlib import Path

from PIL import ExifTags, Image, PngImagePlugin
from PIL.TiffTags import ASCII, LONG, SHORT

from boxloop_model.data.image_formats import encode_png_chunk
from support.images import encode_image

ORIENTATION_TAG = ExifTags.Base.Orientation
EXIF_POINTER_TAG = ExifTags.IFD.Exif
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def create_quadrant_image(size=(96, 48)):
    """Return an image that differs from each of its rotations and reflections."""
    image = Image.new("RGB", (2, 2))
    image.putdata([(220, 0, 0), (0, 200, 0), (0, 0, 220), (30, 30, 30)])
    return image.resize(size, Image.Resampling.NEAREST)


def encode_exif_directory(*entries):
    packed = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return struct.pack("<H", len(entries)) + packed + bytes(4)


def encode_exif(*entries):
    """Return a little-endian EXIF block. Each entry is a tag, a type, a count and up to 4 value bytes."""
    return b"Exif\0\0II*\0\x08\0\0\0" + encode_exif_directory(*entries)


def create_orientation_entry(value, kind=SHORT, count=1):
    return (ORIENTATION_TAG, kind, count, struct.pack("<I", value))


def insert_png_chunk(content, before, kind, data):
    offset = content.index(before) - 4
    return content[:offset] + encode_png_chunk(kind, data) + content[offset:]


def encode_apng_with_partial_first_frame(image):
    """Return an APNG whose default image is hidden, and whose first frame is 40×20 pixels at (30, 10)."""
    content = insert_png_chunk(encode_image(image), b"IDAT", b"acTL", struct.pack(">II", 1, 1))
    content = insert_png_chunk(content, b"IEND", b"fcTL", struct.pack(">5I2H2B", 0, 40, 20, 30, 10, 60, 1, 0, 1))
    rows = (b"\0" + bytes([200, 0, 200]) * 40) * 20
    return insert_png_chunk(content, b"IEND", b"fdAT", struct.pack(">I", 1) + zlib.compress(rows))


def create_unusual_files():
    """Return the content of files that Chromium displays, by name."""
    image = create_quadrant_image()
    mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    exif = encode_exif(create_orientation_entry(6))
    png = encode_image(image)
    gif = encode_image(image, "GIF")
    files = {
        f"{kind} orientation {value}": encode_image(image, kind, orientation=value)
        for kind in ("JPEG", "PNG", "WEBP", "AVIF")
        for value in range(2, 9)
    }
    exif_blocks = {
        "orientation 0": encode_exif(create_orientation_entry(0)),
        "orientation 9": encode_exif(create_orientation_entry(9)),
        "orientation as LONG": encode_exif(create_orientation_entry(6, LONG)),
        "orientation as text": encode_exif(create_orientation_entry(ord("6"), ASCII, 2)),
        "orientation with count 2": encode_exif(create_orientation_entry(6, count=2)),
        "orientation twice": encode_exif(create_orientation_entry(6), create_orientation_entry(3)),
        "orientation in the sub-directory": encode_exif((EXIF_POINTER_TAG, LONG, 1, struct.pack("<I", 26)))
        + encode_exif_directory(create_orientation_entry(6)),
        "resolution as text": encode_exif(create_orientation_entry(6), (0x011A, ASCII, 3, b"72")),
        "offset out of range": encode_exif((0x010E, ASCII, 99, b"\xff\xff"), create_orientation_entry(6)),
        "truncated directory": encode_exif(create_orientation_entry(6), (0x011A, ASCII, 3, b"72"))[:-10],
        "no TIFF header": b"Exif\0\0garbage!",
    }
    for name, block in exif_blocks.items():
        files[f"JPEG {name}"] = encode_image(image, "JPEG", exif=block)
        files[f"PNG {name}"] = insert_png_chunk(png, b"IDAT", b"eXIf", block[6:])
    text_chunks = {
        "XMP": ("XML:com.adobe.xmp", XMP),
        "raw EXIF profile": ("Raw profile type exif", f"\nexif\n{len(exif):8}\n{exif.hex()}\n"),
        "large text": ("Comment", "a" * 2_000_000),
    }
    for name, (key, text) in text_chunks.items():
        info = PngImagePlugin.PngInfo()
        info.add_itxt(key, text, zip=True)
        files[f"PNG {name}"] = encode_image(image, pnginfo=info)
    for kind in ("JPEG", "WEBP", "AVIF"):
        files[f"{kind} XMP"] = encode_image(image, kind, xmp=XMP.encode())
    animation = {"save_all": True, "append_images": [mirrored], "duration": 60_000}
    translucent = mirrored.convert("RGBA")
    translucent.paste((0, 0, 0, 0), (0, 0, 30, 48))
    return files | {
        "PNG eXIf after the pixels": insert_png_chunk(png, b"IEND", b"eXIf", exif[6:]),
        "PNG text chunk named exif": insert_png_chunk(png, b"IDAT", b"tEXt", b"exif\0" + exif),
        "PNG eXIf with a wrong checksum": insert_png_chunk(png, b"IDAT", b"eXIf", exif[6:]).replace(
            exif[6:], exif[6:-1] + b"\1"
        ),
        "PNG large profile": encode_image(image, icc_profile=bytes(2_000_000)),
        "PNG 16-bit gray": encode_image(
            image.convert("L").convert("I").point(lambda value: value * 257).convert("I;16")
        ),
        "APNG": encode_image(image, **animation),
        "APNG hidden default image": encode_image(image, default_image=True, **animation),
        "APNG hidden default image with orientation": encode_image(
            image, orientation=6, default_image=True, **animation
        ),
        "APNG transparent first frame": encode_image(
            image.convert("RGBA"), default_image=True, blend=1, **animation | {"append_images": [translucent]}
        ),
        "APNG partial first frame": encode_apng_with_partial_first_frame(image),
        "MPO": encode_image(image, "MPO", orientation=6, save_all=True, append_images=[mirrored]),
        "animated GIF": encode_image(image, "GIF", **animation),
        "animated WebP": encode_image(image, "WEBP", lossless=True, **animation),
        "GIF frame smaller than the canvas": gif[:6] + struct.pack("<HH", 150, 80) + gif[10:],
        "GIF frame larger than the canvas": gif[:6] + struct.pack("<HH", 50, 30) + gif[10:],
        "BMP": encode_image(image, "BMP"),
    }


def write_image(path, size=(200, 100), orientation=None):
    """Write a PNG whose color depends on `path`, and return its content."""
    color = tuple(zlib.crc32(str(path).encode()).to_bytes(4)[:3])
    content = encode_image(Image.new("RGB", size, color), orientation=orientation)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return content
