"""The file names that `export` derives from image URLs."""

import random

from boxloop.cli.export_files import assign_file_names


def test_file_names_are_portable_paths():
    expected = {
        "s3://a/x.png": "a/x.png",
        "s3://b/x.png": "b/x.png",
        "/data/upload/1/0a1b2c3d-y.png": "1/0a1b2c3d-y.png",
        "https://host/new%0Aline%1B%E2%80%AE.png": "new_line__.png",
        "https://host/get?id=1": "host/get",
        "https://host/get?id=2": "host/get-2",
        "": "fallback.png",
    }
    assert assign_file_names(list(expected), ["fallback.png"] * len(expected)) == list(expected.values())


def test_distinct_addresses_get_distinct_file_names():
    rng = random.Random(0)
    paths = ["x.png", "X.png", "x-2.png", "a/x.png", "a/x-2.png", "x%00.png", "x_.png", "x.png?v=2", "../x.png"]
    for _ in range(200):
        urls = [rng.choice(["s3://a/", "s3://b/", "/"]) + rng.choice(paths) for _ in range(8)]
        names = assign_file_names(urls, ["unused"] * len(urls))
        assert len({name.lower() for name in names}) == len(set(urls)) == len(set(zip(urls, names, strict=True)))
