"""Parses the request bodies that Label Studio sends, within size limits.

The `*Body` classes mirror the JSON. Their `Raw` fields stay unparsed until their values have been counted.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Annotated, NamedTuple

from flask import request
from msgspec import Meta, Raw, Struct
from pydantic import TypeAdapter, ValidationError
from werkzeug.exceptions import RequestEntityTooLarge

from boxloop.label_studio.client import Json
from boxloop.server.bodies import MAX_VALUE_COUNT, decode_fields, estimate_value_count, open_body
from boxloop.services.interactive import extend_context

MAX_TASK_COUNT = 150_000
"""The limit exceeds what fits into MAX_BODY_BYTES, because Label Studio serializes a task in over 450 bytes."""
MAX_TASK_DATA_VALUES = 10_000  # JSON values in one task's data
MAX_TOTAL_DATA_VALUES = 1_000_000  # JSON values in the data of all tasks of a request
MAX_CONTEXT_REGIONS = 10_000
MAX_SETUP_BYTES = 16 * 2**20

Id = Annotated[int, Meta(ge=1, le=2**63 - 1)]
ProjectKey = Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,17}(\.[0-9]{1,18})?$")]
"""A project's id, optionally followed by a dot and the Unix time of its creation."""
RAW_NULL = Raw(b"null")
_OBJECT_ADAPTER = TypeAdapter(Json)
_LIST_ADAPTER = TypeAdapter(list[Json])
_task_counter: ContextVar[Iterator[int]] = ContextVar("task_counter")
"""Counts the tasks of the request that the current thread is parsing."""


class ProjectCall(Struct, kw_only=True):
    """The fields that /setup and /predict have in common."""

    project: ProjectKey | Id
    label_config: str = ""

    @property
    def project_id(self) -> int:
        return int(str(self.project).partition(".")[0])

    def matches_creation_time(self, created: int) -> bool:
        """Return whether the call gives the Unix time `created` as the project's creation time, or gives none."""
        _, _, given_time = str(self.project).partition(".")
        return given_time in ("", str(created))


class SetupBody(ProjectCall, kw_only=True, rename={"label_config": "schema"}):
    label_config: str


class TaskBody(Struct):
    id: Id
    data: Raw = RAW_NULL
    drafts: Raw = RAW_NULL
    annotations: Raw = RAW_NULL
    predictions: Raw = RAW_NULL

    def __post_init__(self) -> None:
        # msgspec checks an array's max_length only after it has built every item.
        if next(_task_counter.get()) > MAX_TASK_COUNT:
            raise RequestEntityTooLarge(f"The request has more than {MAX_TASK_COUNT:,} tasks. Select fewer tasks.")


class ContextBody(Struct):
    result: Raw = RAW_NULL


class ParametersBody(Struct):
    context: ContextBody | None = None


class PredictBody(ProjectCall, kw_only=True):
    tasks: list[TaskBody]
    params: ParametersBody | None = None


class EventProject(Struct):
    id: Id


class WebhookEvent(Struct):
    action: str = ""
    project: EventProject | Id | None = None

    @property
    def project_id(self) -> int | None:
        return self.project.id if isinstance(self.project, EventProject) else self.project


class RequestedTask(NamedTuple):
    task_id: int
    data: Json
    """Data over a limit is replaced by an empty dict, which never matches the predictor's stored copy."""


@dataclass(frozen=True)
class PredictCall:
    project: ProjectCall
    tasks: list[RequestedTask]
    context_regions: list[Json] | None
    """The editor's regions in interactive mode, else None. Over a limit it is empty, which gives no suggestions."""


def read_setup_call() -> ProjectCall:
    request.max_content_length = MAX_SETUP_BYTES
    with open_body() as body:
        return decode_fields(SetupBody, body)


def read_predict_call() -> PredictCall:
    with open_body() as body:
        _task_counter.set(count(1))
        call = decode_fields(PredictBody, body)
        project = ProjectCall(project=call.project, label_config=call.label_config)
        return PredictCall(project, _parse_tasks(call.tasks), _parse_context_regions(call))


def read_webhook_event() -> WebhookEvent:
    with open_body() as body:
        return decode_fields(WebhookEvent, body)


def _parse_tasks(tasks: list[TaskBody]) -> list[RequestedTask]:
    parsed_tasks = []
    remaining_value_count = MAX_TOTAL_DATA_VALUES
    for task in tasks:
        text = bytes(task.data)
        value_count = estimate_value_count(text)
        data = None
        if value_count <= min(MAX_TASK_DATA_VALUES, remaining_value_count):
            remaining_value_count -= value_count
            data = _parse_or_none(_OBJECT_ADAPTER, text)
        parsed_tasks.append(RequestedTask(task.id, data or {}))
    return parsed_tasks


def _parse_context_regions(call: PredictBody) -> list[Json] | None:
    if call.params is None or call.params.context is None:
        return None
    drawn_regions = _parse_object_list(call.params.context.result)
    if not call.tasks or len(drawn_regions) > MAX_CONTEXT_REGIONS:
        return []
    task = call.tasks[0]
    drafts = _parse_object_list(task.drafts)
    annotations = _parse_object_list(task.annotations)
    predictions = _parse_object_list(task.predictions)
    return extend_context(drawn_regions, drafts, annotations, predictions)


def _parse_object_list(raw: Raw) -> list[Json]:
    """Return an empty list if `raw` has too many values or is not a list of objects."""
    text = bytes(raw)
    if estimate_value_count(text) > MAX_VALUE_COUNT:
        return []
    return _parse_or_none(_LIST_ADAPTER, text) or []


def _parse_or_none[Value](adapter: TypeAdapter[Value], text: bytes) -> Value | None:
    """Return None for another type, or for nesting beyond pydantic's limit of 200 levels."""
    try:
        return adapter.validate_json(text)
    except ValidationError:
        return None
