from pathlib import Path

import pytest

from boxloop_model.data.image_lookup import ImageFinder, ImageReference
from boxloop_model.errors import ImageError
from support.image_files import write_image


@pytest.mark.parametrize(
    ("path", "file_names"),
    [
        ("../../srv/media/upload/1/0a1b2c3d-a.jpg", ["0a1b2c3d-a.jpg", "a.jpg"]),
        ("..\\..\\media\\upload\\1\\0a1b2c3d-a.jpg", ["images/0a1b2c3d-a.jpg", "a.jpg"]),
        ("data/upload/1/01234567-yard_2.jpg", ["day 1/yard (2).jpg", "yard_1.jpg"]),
        ("bucket/day/x.png", ["day/x.png", "x.png", "night/x.png"]),
        ("x.png", ["train/x.png", "x.jpg"]),
        ("host/photos/123", ["123.jpeg", "123.txt"]),
        ("set/É.JPG", ["set/e\u0301.jpg"]),
    ],
)
def test_first_file_is_the_best_match(path, file_names):
    for name in file_names:
        write_image(f"root/{name}")
    (match,) = ImageFinder(Path("root")).find_all([ImageReference("image", path)])
    assert match.path == Path("root", file_names[0])


@pytest.mark.parametrize(
    ("paths", "file_names", "cause"),
    [
        (["train/1.png"], ["val/1.png"], "no file that matches"),
        (["20240101-a.png"], ["a.png"], "no file that matches"),
        (["a\0.png", "a" * 300, ""], ["b.png"], "no file that matches"),
        (["1.png"], ["train/1.png", "val/1.png"], "both match"),
        (["a/x.png", "b/x.png"], ["x.png"], "also matches"),
        (["upload/1/0a1b2c3d-x.png", "upload/1/4e5f6a7b-x.png"], ["x.png"], "also matches"),
    ],
)
def test_missing_or_ambiguous_match_is_an_error(paths, file_names, cause):
    for name in file_names:
        write_image(f"root/{name}")
    results = ImageFinder(Path("root")).find_all([ImageReference("image", path) for path in paths])
    assert all(isinstance(result, ImageError) and cause in str(result) for result in results)


def test_exact_match_takes_precedence_over_a_suffix_match():
    write_image("root/x.png")
    Path("root/loop").symlink_to(Path("root").absolute())
    references = [ImageReference("first", "x.png"), ImageReference("second", "other/x.png")]
    first, second = ImageFinder(Path("root")).find_all(references)
    assert first.path == Path("root/x.png")
    assert "also matches first" in str(second)
