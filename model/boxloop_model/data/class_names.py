"""Lists of class names in messages."""

from collections.abc import Iterable
from textwrap import shorten

MAX_CLASS_LIST_CHARACTERS = 400


def format_class_names(names: Iterable[str]) -> str:
    return shorten(", ".join(map(repr, names)), MAX_CLASS_LIST_CHARACTERS)
