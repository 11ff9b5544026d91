"""Input that would exhaust memory or CPU time is refused within a limit on both."""

import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from support.file_server import run_file_server

LIMITED_PROGRAM = """
import resource, sys
from boxloop.label_studio.label_config import parse_config
from boxloop.label_studio.downloads import Downloader
from boxloop_model.errors import BoxloopError
from boxloop_model.data.images import decode_image
resource.setrlimit(resource.RLIMIT_DATA, (700 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
content = open("input", "rb").read()
try:
    {call}
except BoxloopError as error:
    print(error)
"""
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
CONTROL = '<RectangleLabels name="b" toName="i">'


def run_with_limits(call, content):
    """Evaluate `call` on `content` in a process with resource limits, and return its error message."""
    Path("input").write_bytes(content)
    return subprocess.run(
        [sys.executable, "-c", LIMITED_PROGRAM.format(call=call)], capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (f'<!DOCTYPE v [<!ENTITY e0 "x">{ENTITIES}]><View>&e12;</View>', "DOCTYPE"),
        ("<View>" * 100_000 + "</View>" * 100_000, "20,000 tags"),
        ("<View>" + '<Image name="i"/>' * 100_000 + "</View>", "200 images"),
        (
            "<View>"
            + '<Image name="i"/>' * 99
            + CONTROL * 99
            + '<Label value="a"/>' * 19_000
            + "</RectangleLabels>" * 99
            + "</View>",
            "20,000 labels",
        ),
    ],
    ids=["entities", "deep", "wide", "multiplying"],
)
def test_an_oversized_label_config_is_refused(xml, message):
    assert message in run_with_limits("parse_config(content.decode())", xml.encode())


def test_a_small_file_with_too_many_pixels_is_refused():
    def encode_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    header = encode_chunk(b"IHDR", struct.pack(">IIBBBBB", 12_000, 12_000, 8, 6, 0, 0, 0))
    assert "80 megapixels" in run_with_limits(
        "decode_image(content)", b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT", zlib.compress(bytes(10**6)))
    )


def test_a_download_that_decompresses_to_a_gigabyte_is_refused():
    compressor = zlib.compressobj(1, wbits=31)
    compressed = b"".join(compressor.compress(bytes(10**7)) for _ in range(100)) + compressor.flush()
    with run_file_server({"/a.png": compressed}, {"Content-Encoding": "gzip"}) as (url, _):
        assert "200 MB" in run_with_limits(f"Downloader(None).fetch_image(1, '{url}/a.png')", b"")
