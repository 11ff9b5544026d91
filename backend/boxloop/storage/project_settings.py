"""One project's settings, from the dashboard or `boxloop set`. They take precedence over the server's."""

from typing import Annotated

from pydantic import BaseModel, Field

from boxloop.settings import Settings
from boxloop.storage.json_record import JsonRecord
from boxloop_model.utils.stored_keys import ALIAS_CONFIG, store_as

MAX_SIMILARITY_QUERIES = 12
Fraction = Annotated[float, Field(ge=0, le=1)]


class SimilarityQuery(BaseModel):
    """An example of what to search for: a box in a task's image, or an uploaded image."""

    model_config = ALIAS_CONFIG

    task_id: int | None = Field(default=None, ge=1, lt=2**63)
    image_index: int = store_as("item", default=0, ge=0)
    xyxy_normalized: tuple[Fraction, Fraction, Fraction, Fraction] = store_as("xyxy_share", default=(0, 0, 1, 1))
    upload: str | None = Field(default=None, pattern=r"^[0-9a-f]{32}$")
    """The content hash of an uploaded image, which is also its file name."""


class ProjectSettings(JsonRecord):
    """Names are checked when they are set, not when they are read: a plugin or a directory can disappear."""

    strategy: str | None = None
    detector: str | None = None
    threshold: Fraction | None = None
    paused: bool = False
    similarity_queries: list[SimilarityQuery] = store_as("references", default=[], max_length=MAX_SIMILARITY_QUERIES)

    def apply_to(self, settings: Settings) -> Settings:
        overrides = self.model_dump(include={"strategy", "detector", "threshold"}, exclude_none=True)
        return settings.model_copy(update=overrides)
