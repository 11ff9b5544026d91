"""Reads and writes the files of a saved model. docs/stored-files.md lists their contents."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from pydantic import BaseModel, ValidationError
from torch import OutOfMemoryError, Tensor

from boxloop_model.errors import BoxloopError, WeightsError, format_validation_error
from boxloop_model.utils.error_causes import format_cause
from boxloop_model.utils.files import write_atomically

METADATA_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
REGION_METADATA_FILE = "regions.json"
REGION_WEIGHTS_FILE = "regions.safetensors"


class _CommonMetadata(BaseModel):
    """The key of model.json that selects the schema of the other keys."""

    detector: str


class SavedModel[Metadata: BaseModel](NamedTuple):
    metadata: Metadata
    tensors: dict[str, Tensor]


def write_model(directory: Path, metadata: BaseModel, tensors: dict[str, Tensor]) -> None:
    for name in (REGION_METADATA_FILE, REGION_WEIGHTS_FILE):  # they belong to the model that is being replaced
        (directory / name).unlink(missing_ok=True)
    # safetensors rejects tensors that share memory, as the tied weights of some networks do.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    write_atomically(directory / WEIGHTS_FILE, safetensors.torch.save(copies))
    write_atomically(directory / METADATA_FILE, metadata.model_dump_json(indent=1).encode())


def read_model[Metadata: BaseModel](directory: Path, schema: type[Metadata]) -> SavedModel[Metadata]:
    with convert_load_errors(directory):
        metadata = schema.model_validate_json((directory / METADATA_FILE).read_bytes())
        tensors = safetensors.torch.load((directory / WEIGHTS_FILE).read_bytes())
    return SavedModel(metadata, tensors)


def read_detector_name(directory: Path) -> str:
    with convert_load_errors(directory):
        return _CommonMetadata.model_validate_json((directory / METADATA_FILE).read_bytes()).detector


def check_class_count(class_count: int, **lists: Sized) -> None:
    """Raise ValueError, as a pydantic validator must, unless each of `lists` has one entry per class."""
    for name, values in lists.items():
        if len(values) != class_count:
            raise ValueError(f"{name} has {len(values)} entries, expected one for each of {class_count} classes")


@contextmanager
def convert_load_errors(directory: Path, metadata_file: str = METADATA_FILE) -> Iterator[None]:
    """Raise WeightsError for any failure to read the model in `directory` or to build its network.

    Invalid metadata can fail anywhere in torch or transformers. Out-of-memory errors are not converted,
    because they are not a defect of the model.
    """
    remedy = "Give a directory that this release of boxloop wrote, or train again."
    try:
        yield
    except BoxloopError, MemoryError, OutOfMemoryError:
        raise
    except ValidationError as error:
        raise WeightsError(
            f"{directory / metadata_file} cannot be read ({format_validation_error(error)}). {remedy}"
        ) from error
    except Exception as error:
        raise WeightsError(f"{directory} contains no readable model ({format_cause(error)}). {remedy}") from error
