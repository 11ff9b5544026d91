"""Resolves an Image tag's value against a task's data, as Label Studio's editor does."""

import re
from typing import Any

UNNAMED_DATA_KEY = "$undefined$"
"""The data key of files that were uploaded before the project had a label config."""
VARIABLE = re.compile(r"\$[\w\[\].{}]+", re.ASCII)
"""A reference to task data, as the editor matches it."""


def resolve_image_value(data: dict[str, Any], key: str) -> Any:
    """Return the URL or list of URLs for a data key or a template such as https://cdn/$file; None if data is absent."""
    for name in (key, key.removeprefix("$")):
        if name in data:
            return data[name]
    variables = VARIABLE.findall(key)
    if not variables and "/" not in key:
        return _get_data_value(data, key)
    texts = {variable: _format_as_javascript(_get_data_value(data, variable[1:])) for variable in variables}
    if None in texts.values():
        return None
    return VARIABLE.sub(lambda match: texts[match[0]] or "", key)


def _get_data_value(data: dict[str, Any], key: str) -> Any:
    value = data.get(key, data.get(UNNAMED_DATA_KEY))
    return _get_nested_value(data, key) if value is None else value


def _get_nested_value(data: Any, path: str) -> Any:
    """Return the value at a `path` such as scan.pages[0], or None if there is none."""
    for part in path.replace("[", ".").replace("]", "").split("."):
        if isinstance(data, list):
            data = {str(index): item for index, item in enumerate(data)}
        data = data.get(part) if isinstance(data, dict) else None
    return data


def _format_as_javascript(value: Any) -> str | None:
    """Return the text that the editor puts into a template for a scalar `value`, or None for any other."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if isinstance(value, str | int | float) else None
