"""The settings, which are read once from the environment and from .env.

A field's variable is its `validation_alias`, or else ENV_PREFIX and its name in upper case. Renaming a field therefore
renames the variable.
"""

import hmac
import logging
import os
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import platformdirs
from dotenv import dotenv_values
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from boxloop_model.detectors.settings import AUTO, OPEN_VOCABULARY, QUICK, TORCHVISION_DETECTORS, DetectorSettings
from boxloop_model.errors import BoxloopError, format_validation_error
from boxloop_model.strategies import DEFAULT_STRATEGY, create_strategy
from boxloop_model.strategies.interface import StrategySettings

ENV_PREFIX = "BOXLOOP_"
ENV_FILE = ".env"
ENV_FILE_ENCODING = "utf-8-sig"  # accepts a byte order mark
TEST_VARIABLES = {"BOXLOOP_TEST_DATA"}  # read by the tests and benchmarks
log = logging.getLogger(__name__)


def parse_base_url(text: str) -> str:
    """Return the HTTP or HTTPS URL `text` without a fragment or a trailing slash. Raise ValueError if it is invalid."""
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query or parts.port == 0:
        raise ValueError("must be an address such as http://localhost:8080, with no user name or query")
    return parts._replace(fragment="").geturl().rstrip("/")


def _validate_strategy(strategy: str) -> str:
    """Instantiate the strategy, which imports it if it is a plugin, so that an invalid name fails at startup."""
    try:
        create_strategy(strategy)
    except BoxloopError as error:
        raise ValueError(str(error).removesuffix(".")) from error
    return strategy


def _expand_path(path: Path) -> Path:
    return path.expanduser().absolute()


BaseUrl = Annotated[str, AfterValidator(parse_base_url)]
AbsolutePath = Annotated[Path, AfterValidator(_expand_path)]
StrategyName = Annotated[str, AfterValidator(_validate_strategy)]
LogLevel = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"], BeforeValidator(str.upper)]


class Settings(BaseSettings, DetectorSettings, StrategySettings):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX,
        env_file=ENV_FILE,
        env_file_encoding=ENV_FILE_ENCODING,
        env_ignore_empty=True,
        enable_decoding=False,
        extra="ignore",
    )

    label_studio_url: BaseUrl = Field("http://localhost:8080", validation_alias="LABEL_STUDIO_URL")
    label_studio_api_key: SecretStr | None = Field(None, validation_alias="LABEL_STUDIO_API_KEY")
    basic_auth_user: str = Field("boxloop", validation_alias="BASIC_AUTH_USER")
    basic_auth_pass: SecretStr | None = Field(None, validation_alias="BASIC_AUTH_PASS")
    """None selects the installation's generated password."""
    model_dir: AbsolutePath = Field(platformdirs.user_data_path("boxloop"), validation_alias="MODEL_DIR")
    """The root of the data directory."""
    log_level: LogLevel = Field("INFO", validation_alias="LOG_LEVEL")

    redis_url: SecretStr | None = None
    """If set, cycles run in `boxloop worker` processes instead of the server's child process."""
    browser_url: BaseUrl | None = None
    """Label Studio's URL in links, for when browsers cannot reach it at `label_studio_url`."""
    strategy: StrategyName = DEFAULT_STRATEGY
    min_labels: int = Field(5, ge=1)
    """The number of labeled tasks at which training starts."""
    threshold: float | None = Field(None, ge=0, le=1)
    """The minimum confidence of a pre-annotation. None selects the thresholds that the model learned per class."""
    queue_length: int = Field(100, ge=1, le=2000)
    """The number of tasks in each published ranking."""
    shortlist: int = Field(2000, ge=1)
    """The size of the candidate pool: the unlabeled tasks that the strategy ranks."""
    scan: bool = True
    """Whether a pool that exceeds `shortlist` is scanned for its best candidates. If not, they are a random sample."""
    compact_training: bool = True
    """Whether a project's model teaches a compact model in idle time."""
    compact_min_labels: int = Field(50, ge=1)
    """The number of labeled tasks at which that training starts."""
    sync_seconds: float = Field(30, ge=1)
    """The interval between cycles while no event arrives."""
    keep_versions: int = Field(10, ge=2)
    cache_gb: float = Field(12, gt=0)
    """The total size limit of the image cache and the feature cache, in units of 10**9 bytes."""

    @field_validator("label_studio_api_key")
    @classmethod
    def _validate_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        """Strip the token, and reject one that is not valid in an Authorization header."""
        if key is None:
            return None
        token = key.get_secret_value().strip()
        if not token.isascii() or len(token.split()) != 1:
            raise ValueError("must be the token alone, as Label Studio's Account & Settings page shows it")
        return SecretStr(token)

    def describe_unused_settings(self) -> list[str]:
        """Return a message for each setting that is given but has no effect on the selected detector."""
        full_detector = self.full_detector if self.detector == AUTO else self.detector
        unused_names = []
        if self.checkpoint and full_detector not in TORCHVISION_DETECTORS:
            unused_names.append("checkpoint")
        if self.image_size and full_detector in (QUICK, OPEN_VOCABULARY, "ssd"):
            unused_names.append("image_size")
        return [f"{ENV_PREFIX}{name.upper()} has no effect on the detector {full_detector}." for name in unused_names]

    @property
    def min_labeled_task_count(self) -> int:
        """The value of `min_labels` for the selected detector. Those that train in seconds start with one task."""
        is_fast = self.is_incremental or self.detector == OPEN_VOCABULARY
        return 1 if is_fast and "min_labels" not in self.model_fields_set else self.min_labels

    @property
    def is_incremental(self) -> bool:
        """Whether the selected detector follows each annotation with a brief update."""
        return self.detector in (AUTO, QUICK)

    def get_task_url(self, project_id: int, task_id: int | None = None) -> str:
        """Return the browser URL of a task, or of the project's Data Manager if `task_id` is None."""
        project_url = f"{self.browser_url or self.label_studio_url}/projects/{project_id}/data"
        return f"{project_url}?task={task_id}" if task_id else project_url

    @property
    def token(self) -> str:
        """The Label Studio API token. Reading it raises BoxloopError if it is not set."""
        if self.label_studio_api_key is None:
            raise BoxloopError(
                "LABEL_STUDIO_API_KEY is not set. Copy a token from Label Studio's Account & Settings page, "
                "and set it with LABEL_STUDIO_URL in the environment or in a file named .env."
            )
        return self.label_studio_api_key.get_secret_value()

    @property
    def webhook_secret(self) -> str:
        """The secret is derived from the token, so that `connect` and the server agree on it without a shared disk."""
        return hmac.new(self.token.encode(), b"boxloop webhook", "sha256").hexdigest()[:32]


def _warn_of_unknown_variables() -> None:
    """Log a warning for each variable with ENV_PREFIX that is not a setting, which pydantic ignores silently."""
    known_names = {
        str(field.validation_alias or ENV_PREFIX + name).upper() for name, field in Settings.model_fields.items()
    }
    for name in {*os.environ, *dotenv_values(ENV_FILE, encoding=ENV_FILE_ENCODING)}:
        if name.upper().startswith(ENV_PREFIX) and name.upper() not in known_names | TEST_VARIABLES:
            (closest_name,) = get_close_matches(name.upper(), known_names, n=1, cutoff=0)
            log.warning("%s is no setting of boxloop and has no effect. The nearest name is %s.", name, closest_name)


def read_settings(**options: Any) -> Settings:
    """Read the settings. `options` that are not None override the environment, which overrides .env."""
    overrides = {name: value for name, value in options.items() if value is not None}
    try:
        _warn_of_unknown_variables()
        return Settings(**overrides)
    except UnicodeDecodeError as error:
        raise BoxloopError(f"The file {ENV_FILE} is not UTF-8 text. Save it as UTF-8.") from error
    except ValidationError as error:
        location, _, reason = format_validation_error(error).partition(": ")
        raise BoxloopError(f"The setting {_get_variable_name(location)} is wrong: {reason}.") from error


def _get_variable_name(error_location: str) -> str:
    """Convert the location of a validation error, which is an alias or a dotted field path, to a variable name."""
    if error_location.isupper():
        return error_location
    field_name = error_location.partition(".")[0]
    return ENV_PREFIX + field_name.upper()
