"""Finds pretrained weights in a directory or on the Hugging Face model hub, and loads them with transformers."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from pydantic import BaseModel, ValidationError

from boxloop_model.errors import WeightsError, format_validation_error
from boxloop_model.utils.error_causes import format_cause
from boxloop_model.utils.hashing import compute_file_digest

CONFIG_FILE = "config.json"
HUB_BLOB_LINK = re.compile(r"\.\./\.\./blobs/([0-9a-f]{64})")
PREPROCESSOR_CONFIG_FILE = "preprocessor_config.json"
# Pickles are never downloaded.
DOWNLOAD_PATTERNS = [CONFIG_FILE, PREPROCESSOR_CONFIG_FILE, "*.safetensors", "*.safetensors.index.json"]


class _ConfigSchema(BaseModel):
    """The keys of config.json that are read without transformers."""

    model_type: str | None = None
    id2label: dict[int, str] = {}


@dataclass(frozen=True, eq=False)
class PretrainedWeights:
    source: str
    """A hub name or an absolute directory."""
    directory: Path
    fingerprint: str
    """A hash of the safetensors files."""
    config: dict[str, Any]
    """The content of config.json."""

    def load(self, auto_class: Any, **options: Any) -> Any:
        """Return the model from `auto_class.from_pretrained`, frozen and in evaluation mode."""
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            model, loading_info = auto_class.from_pretrained(
                self.directory, use_safetensors=True, output_loading_info=True, **options
            )
        except Exception as error:
            raise WeightsError(
                f"The weights {self.source} cannot be loaded ({format_cause(error)}). Download them again."
            ) from error
        if missing_names := loading_info["missing_keys"]:  # transformers initializes these randomly
            raise WeightsError(
                f"The weights {self.source} lack the tensor {min(missing_names)}. Use a complete checkpoint."
            )
        return model.eval().requires_grad_(False)


@cache
def find_weights(
    source: str, model_types: tuple[str, ...] | None, extra_files: tuple[str, ...] = ()
) -> PretrainedWeights:
    """Return the weights of `source`, a directory or a hub name. `model_types`, if given, are the accepted types.

    `extra_files` are downloaded too. A downloaded copy is never updated, so that a change on the hub cannot change the
    features of a trained model.
    """
    directory = Path(source).expanduser()
    if directory.is_dir():
        directory = directory.resolve()
        source = str(directory)
    else:
        directory = _download_snapshot(source, extra_files)
    if not _has_model_files(directory):
        raise WeightsError(f"{source} lacks config.json or a .safetensors file. Other formats are not loaded.")
    config = read_config(directory / CONFIG_FILE, _ConfigSchema)
    model_type = config.get("model_type")
    if model_types and model_type not in model_types:
        raise WeightsError(f"{source} is a {model_type} model. Use one of: {', '.join(model_types)}.")
    return PretrainedWeights(source, directory, _compute_fingerprint(directory), config)


def read_config(path: Path, schema: type[BaseModel]) -> dict[str, Any]:
    """Return the whole JSON object in `path`, after validating it against `schema`."""
    try:
        config = json.loads(path.read_bytes())
        schema.model_validate(config)
    except (OSError, ValueError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else format_cause(error)
        raise WeightsError(f"{path} is not a valid configuration ({cause}). Download it again.") from error
    return config


def _has_model_files(directory: Path) -> bool:
    return (directory / CONFIG_FILE).is_file() and any(directory.glob("*.safetensors"))


def _compute_fingerprint(directory: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(directory.glob("*.safetensors")):
        try:
            digest.update(_get_file_digest(path))
        except OSError as error:
            raise WeightsError(f"{path} cannot be read ({format_cause(error)}). Download it again.") from error
    return digest.hexdigest()[:16]


def _get_file_digest(path: Path) -> bytes:
    """The hub cache names a large file by its SHA-256 digest, which spares each process seconds of hashing."""
    blob_link = path.is_symlink() and HUB_BLOB_LINK.fullmatch(path.readlink().as_posix())
    return bytes.fromhex(blob_link[1]) if blob_link else compute_file_digest(path)


def _download_snapshot(hub_name: str, extra_files: tuple[str, ...]) -> Path:
    """Return the model's directory in the hub cache. No request is made if the cache has a complete copy."""
    try:
        config_path = huggingface_hub.try_to_load_from_cache(hub_name, CONFIG_FILE)
        if isinstance(config_path, str):
            directory = Path(config_path).parent
            if _has_model_files(directory) and all((directory / name).is_file() for name in extra_files):
                return directory
        return Path(huggingface_hub.snapshot_download(hub_name, allow_patterns=[*DOWNLOAD_PATTERNS, *extra_files]))
    except Exception as error:
        raise WeightsError(
            f"{hub_name} is not a directory and could not be downloaded from the model hub ({format_cause(error)}). "
            f"Check the name, the network and the cache directory {huggingface_hub.constants.HF_HUB_CACHE}, "
            "or name a directory that contains the weights."
        ) from None  # a traceback would print the original message, with its credentials
