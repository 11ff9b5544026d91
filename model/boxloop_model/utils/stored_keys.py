"""Lets a pydantic field keep its key in stored JSON when its Python name differs."""

from typing import Any

from pydantic import ConfigDict, Field

ALIAS_CONFIG = ConfigDict(validate_by_name=True, serialize_by_alias=True)
"""Required on every class that uses `store_as`."""


def store_as(key: str, **field_options: Any) -> Any:
    return Field(validation_alias=key, serialization_alias=key, **field_options)
