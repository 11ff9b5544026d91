"""A client for Label Studio's API, with a legacy or a personal access token. The token goes to no other URL."""

import ipaddress
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, NamedTuple

import httpx

from boxloop_model.errors import BoxloopError

Json = dict[str, Any]
Filter = tuple[str, str, str, Any]
"""A Data Manager filter: column, operator, type and value."""
PAGE_SIZE = 1000
ACCESS_TOKEN_REFRESH_SECONDS = 240  # an access token expires after 300
MAX_ERROR_DETAIL_CHARACTERS = 800
TIMEOUT = httpx.Timeout(120, connect=10)
RETRY_DELAYS_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)
MAX_TOTAL_DELAY_SECONDS = 70  # covers a rate limit per minute
GATEWAY_STATUSES = (502, 503, 504)
IDEMPOTENT_METHODS = ("GET", "HEAD", "PUT", "DELETE", "PATCH")  # every PATCH of this client sets absolute values


class LabelStudioError(BoxloopError):
    """A request failed. `status` is the HTTP status, or None if there was no usable response."""

    def __init__(self, message: str, status: int | None = None, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_seconds = retry_after_seconds

    @property
    def is_private_address_refusal(self) -> bool:
        """True if Label Studio's SSRF protection rejected a URL. Only the message identifies this error."""
        return "reserved network" in str(self)


class TaskPage(NamedTuple):
    tasks: list[Json]
    remaining_count: int
    """The number of matching tasks on this page and on all later ones."""


@dataclass(frozen=True)
class Project:
    id: int
    fields: Json
    """The fields that the API returns. They include secrets, so they are never logged or stored whole."""
    read_at: datetime
    """The time of the response, by Label Studio's clock."""

    @property
    def label_config(self) -> str:
        return self.fields["label_config"] or "<View></View>"

    @property
    def created(self) -> int:
        """The creation time in Unix seconds, which Label Studio's calls to an ML backend also contain.

        It distinguishes this project from one with the same id in another database.
        """
        return int(datetime.fromisoformat(self.fields["created_at"]).timestamp())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_retry_after(response: httpx.Response) -> float:
    """Return the delay in seconds that the Retry-After header requests, or 0 if it is missing or invalid."""
    value = response.headers.get("retry-after", "").strip()
    try:
        if value.replace(".", "", 1).isdecimal():
            return float(value)
        retry_at = parsedate_to_datetime(value)
        return max(0.0, (retry_at.replace(tzinfo=retry_at.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
    except ValueError, OverflowError:
        return 0.0


def create_cookieless_client(**options: Any) -> httpx.Client:
    return httpx.Client(cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])), **options)


class LabelStudioClient:
    def __init__(self, url: str, token: str) -> None:
        self.url = url
        self._token = token
        self._is_personal_token = token.count(".") == 2  # a JWT, which is exchanged for short-lived access tokens
        self._access_token = ""
        self._access_token_deadline = 0.0
        self._is_local = is_loopback(httpx.URL(url).host)
        mounts = {"all://": httpx.HTTPTransport()} if self._is_local else None  # loopback never uses a proxy
        self._http = create_cookieless_client(timeout=TIMEOUT, mounts=mounts, trust_env=not self._is_local)

    def call(self, method: str, path: str, **options: Any) -> Any:
        """Return the response's JSON. Status 429, and 502 to 504 for an idempotent `method`, are retried."""
        return self._parse_json(self._request_with_retries(method, path, **options))

    def get_project(self, project_id: int) -> Project:
        try:
            response = self._request_with_retries("GET", f"/api/projects/{project_id}/")
        except LabelStudioError as error:
            if error.status != 404:
                raise
            raise LabelStudioError(
                f"Label Studio at {self.url} has no project {project_id}. Check LABEL_STUDIO_URL, "
                "and take the number from the project's address: /projects/NUMBER/data.",
                404,
            ) from error
        date_header = response.headers.get("date")
        read_at = parsedate_to_datetime(date_header) if date_header else datetime.now(UTC)
        return Project(project_id, self._parse_json(response), read_at)

    def iterate_task_pages(self, project_id: int, fields: str, filters: Sequence[Filter] = ()) -> Iterator[TaskPage]:
        """Yield the tasks that match `filters` in ascending order of id, with the comma-separated `fields`.

        Pagination is by id, not by page number, so that concurrent changes cannot shift tasks between pages. Use this
        for a single task too, because the endpoint for one task calls /predict.
        """
        last_id = 0
        while True:
            parameters = {
                "project": project_id,
                "page_size": PAGE_SIZE,
                "resolve_uri": "false",
                "include": fields,
                "query": _build_query([*filters, ("id", "greater", "Number", last_id)], order_by="id"),
                "fields": "all" if "annotations" in fields else "task_only",
            }
            body = self.call("GET", "/api/tasks/", params=parameters)
            if not body["tasks"]:
                return
            page = TaskPage(body["tasks"], body["total"])
            yield page
            if len(page.tasks) >= page.remaining_count:
                return
            last_id = page.tasks[-1]["id"]

    def list_lowest_scored_ids(self, project_id: int, count: int) -> list[int]:
        """Return the ids of the `count` unlabeled tasks with the lowest scores under the project's model version."""
        filters = [
            ("total_annotations", "equal", "Number", 0),
            ("cancelled_annotations", "equal", "Number", 0),
            ("predictions_score", "empty", "Number", False),
        ]
        parameters = {
            "project": project_id,
            "page_size": max(count, 1),
            "include": "id,predictions_score",
            "query": _build_query(filters, order_by="predictions_score"),
        }
        tasks = self.call("GET", "/api/tasks/", params=parameters)["tasks"]
        return [task["id"] for task in tasks[:count]]

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Yield an unread response of any status but 401, without following redirects.

        After status 401, a personal token's access token is refreshed and the request is repeated once.
        """
        try:
            for can_refresh in (self._is_personal_token, False):
                headers = {"Authorization": self._get_authorization_header()}
                with self._http.stream(method, self.url + path, headers=headers, **options) as response:
                    if response.status_code != 401:
                        yield response
                        return
                    self._access_token_deadline = 0
                    if not can_refresh:
                        raise self._create_token_error(response)
        except httpx.TransportError as error:
            message = (
                f"Label Studio does not answer at {self.url} ({error or type(error).__name__}). "
                "Start it, or correct LABEL_STUDIO_URL."
            )
            if self._is_local:
                message += (
                    " Inside a container, localhost is the container itself: use the host's or the service's name."
                )
            raise LabelStudioError(message) from error

    def _get_authorization_header(self) -> str:
        if not self._is_personal_token:
            return f"Token {self._token}"
        if time.monotonic() > self._access_token_deadline:
            response = self._http.post(f"{self.url}/api/token/refresh/", json={"refresh": self._token})
            if response.status_code in (400, 401):
                raise self._create_token_error(response)
            self._raise_for_status(response)
            self._access_token = self._parse_json(response)["access"]
            self._access_token_deadline = time.monotonic() + ACCESS_TOKEN_REFRESH_SECONDS
        return f"Bearer {self._access_token}"

    def _request_with_retries(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Return a successful response. Raise once the retries or MAX_TOTAL_DELAY_SECONDS are exhausted."""
        retry_statuses = (429, *GATEWAY_STATUSES) if method in IDEMPOTENT_METHODS else (429,)
        delays = iter(RETRY_DELAYS_SECONDS)
        total_delay_seconds = 0.0
        while True:
            try:
                with self.stream(method, path, **options) as response:
                    response.read()
                if total_delay_seconds and method == "DELETE" and response.status_code == 404:
                    return response  # a previous attempt deleted it
                self._raise_for_status(response)
                return response
            except LabelStudioError as error:
                backoff = next(delays, None)
                if error.status not in retry_statuses or backoff is None:
                    raise
                delay = max(backoff, error.retry_after_seconds)
                total_delay_seconds += delay
                if total_delay_seconds > MAX_TOTAL_DELAY_SECONDS:
                    raise
            time.sleep(delay)

    def _raise_for_status(self, response: httpx.Response) -> None:
        if response.is_redirect:
            target = response.url.join(response.headers.get("location", "")).copy_with(query=None)
            raise LabelStudioError(f"{self.url} redirects to {target}. Set LABEL_STUDIO_URL to the final address.")
        if not response.is_success:
            request = f"{response.request.method} {response.request.url.path}"
            status = response.status_code
            message = f"Label Studio answered {request} with {status}: {_get_error_detail(response)}"
            raise LabelStudioError(message, status, parse_retry_after(response))

    def _parse_json(self, response: httpx.Response) -> Any:
        try:
            return response.json() if response.content else None
        except ValueError as error:
            raise LabelStudioError(
                f"{self.url} does not answer like Label Studio. Correct LABEL_STUDIO_URL."
            ) from error

    def _create_token_error(self, response: httpx.Response) -> LabelStudioError:
        response.read()
        return LabelStudioError(
            f"Label Studio at {self.url} refused the token ({_get_error_detail(response)}). "
            "Create a personal access token on its Account & Settings page and set it as LABEL_STUDIO_API_KEY.",
            401,
        )


def _build_query(filters: Sequence[Filter], order_by: str) -> str:
    items = [
        {"filter": f"filter:tasks:{column}", "operator": operator, "type": value_type, "value": value}
        for column, operator, value_type, value in filters
    ]
    return json.dumps({"filters": {"conjunction": "and", "items": items}, "ordering": [f"tasks:{order_by}"]})


def _get_error_detail(response: httpx.Response) -> str:
    """Return the validation errors or the detail in Label Studio's error response, else the HTTP reason phrase."""
    try:
        body = response.json()
        messages_by_field = body.get("validation_errors") or {"": [body["detail"]]}
        detail = " ".join(str(message) for messages in messages_by_field.values() for message in messages)
    except ValueError, KeyError, AttributeError, TypeError:
        return response.reason_phrase
    return detail[:MAX_ERROR_DETAIL_CHARACTERS]
