"""Downloads a task's image from Label Studio, cloud storage or the web, or decodes it from a data URI."""

import base64
import ipaddress
import re
import socket
import time
from collections import Counter
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

import httpx

from boxloop.label_studio.addresses import decode_data_uri
from boxloop.label_studio.client import LabelStudioClient, LabelStudioError, create_cookieless_client, parse_retry_after
from boxloop_model.data.images import check_byte_count
from boxloop_model.errors import ImageError, ImageUnavailableError

CLOUD_SCHEMES = ("s3", "gs", "azure-blob", "azure-spi")
ORIGIN = re.compile(r"[\w+.-]+://[^/]*")
FILE_ENDPOINTS = re.compile(r"/(data/upload/|data/local-files/?$|storage-data/uploaded|tasks/\d+/(resolve|presign))")
"""The paths at which Label Studio serves files. A task's URL gets the token only if it matches."""
ACCEL_REDIRECT = re.compile(r"/file_download/(?P<scheme>https?)/(?P<location>.+)")
# Cloud metadata services outside the link-local ranges.
METADATA_ADDRESSES = frozenset(map(ipaddress.ip_address, ["fd00:ec2::254", "100.100.100.200", "168.63.129.16"]))
MAX_REDIRECTS = 5
TIMEOUT_SECONDS = 120
TRANSIENT_STATUSES = frozenset({408, 425, 429, *range(500, 600)})
RETRY_DELAYS_SECONDS = (0.5, 1.0)
MAX_RETRY_DELAY_SECONDS = 5.0  # a longer Retry-After is left to the caller
OUTAGE_FAILURE_COUNT = 3  # consecutive failed downloads, after which a host gets one attempt per image


class Downloader:
    """Downloads task images.

    ImageError is a permanent error of one image, ImageUnavailableError a transient error of its host.
    LabelStudioError means that Label Studio itself is down or refuses the token.
    """

    def __init__(self, client: LabelStudioClient) -> None:
        self._client = client
        timeout = httpx.Timeout(TIMEOUT_SECONDS, connect=10)
        self._anonymous_client = create_cookieless_client(timeout=timeout, headers={"User-Agent": "boxloop"})
        self._failure_counts = Counter[str]()

    def fetch_image(self, task_id: int, url: str) -> bytes:
        """Return the file at `url`. Transient errors are retried with backoff."""
        url = url.strip()
        origin_match = ORIGIN.match(url)
        origin = origin_match[0] if origin_match else ""
        delays = [] if self._failure_counts[origin] >= OUTAGE_FAILURE_COUNT else list(RETRY_DELAYS_SECONDS)
        while True:
            try:
                content = self._fetch_once(task_id, url)
            except ImageUnavailableError as error:
                if not delays or error.retry_after_seconds > MAX_RETRY_DELAY_SECONDS:
                    self._failure_counts[origin] += 1
                    raise
                time.sleep(max(delays.pop(0), error.retry_after_seconds))
            else:
                self._failure_counts.pop(origin, None)
                return content

    def _fetch_once(self, task_id: int, url: str) -> bytes:
        scheme = url.partition(":")[0].lower()
        if scheme == "data":
            return decode_data_uri(url)
        if scheme in CLOUD_SCHEMES:
            encoded_url = base64.urlsafe_b64encode(url.encode()).decode()
            return self._fetch_from_label_studio(f"/tasks/{task_id}/resolve/?fileuri={encoded_url}")
        if url.startswith("upload/"):  # Label Studio keeps its uploads in a bucket
            return self._fetch_from_label_studio(f"/storage-data/uploaded/?filepath={quote(url)}")
        try:
            address = httpx.URL(self._client.url).join(url) if url.startswith("/") else httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ImageError(f"the address is not valid ({error}); correct the task's data") from error
        path = _get_label_studio_path(address)
        if path is None:
            return self._fetch_from_web(address)
        if address.netloc == httpx.URL(self._client.url).netloc:
            return self._fetch_from_label_studio(path)
        # Storage sync prefixes Label Studio's public host name, which may differ from that of LABEL_STUDIO_URL.
        try:
            return self._fetch_from_label_studio(path)
        except ImageUnavailableError:
            with suppress(ImageError):
                return self._fetch_from_web(address)
            raise
        except ImageError:
            return self._fetch_from_web(address)

    def _fetch_from_label_studio(self, path: str) -> bytes:
        try:
            with self._client.stream("GET", path) as response:
                if _is_missing_upload(response):
                    raise ImageError("Label Studio has no such upload; upload the file again")
                # Label Studio expects nginx to fetch the bucket's signed URL, and returns only that URL in a header.
                if target := ACCEL_REDIRECT.fullmatch(response.headers.get("x-accel-redirect", "")):
                    return self._fetch_from_web(httpx.URL(f"{target['scheme']}://{target['location']}"))
                if not response.has_redirect_location:
                    return _read_body(response, "Label Studio")
        except LabelStudioError as error:
            self._client.call("GET", "/api/current-user/whoami")  # raises if the error is not specific to this file
            error_type = ImageError if error.status == 401 else ImageUnavailableError
            raise error_type("Label Studio did not deliver the file; check its storage settings") from error
        return self._fetch_from_web(response.url.join(response.headers["location"]))

    def _fetch_from_web(self, address: httpx.URL) -> bytes:
        """Download without credentials. Redirects are followed here, so that each target is checked."""
        try:
            for _ in range(MAX_REDIRECTS + 1):
                _check_address(address)
                with self._anonymous_client.stream("GET", address, extensions={"trace": _check_peer}) as response:
                    if not response.has_redirect_location:
                        return _read_body(response, address.host)
                address = address.join(response.headers["location"])
        except httpx.TransportError as error:
            raise ImageUnavailableError(
                f"{address.host} gave no answer ({type(error).__name__}); check that boxloop's machine can reach it"
            ) from error
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise ImageError(f"the address or its response is not valid ({error}); correct the task's data") from error
        raise ImageError(f"the address redirects more than {MAX_REDIRECTS} times; use the final one")


def _get_label_studio_path(address: httpx.URL) -> str | None:
    """Return the path and query below Label Studio's base URL, or None if `address` is not one of FILE_ENDPOINTS."""
    path, separator, query = address.raw_path.decode().partition("?")
    match = FILE_ENDPOINTS.search(path)
    if address.scheme not in ("http", "https") or not match or ".." in unquote(path).split("/"):
        return None
    return path[match.start() :] + separator + query


def is_forbidden(ip: str) -> bool:
    """Return whether `ip` is link-local or a cloud metadata service, from which a task must not read credentials."""
    address = ipaddress.ip_address(ip.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_link_local or address in METADATA_ADDRESSES


def _check_address(address: httpx.URL) -> None:
    if address.scheme not in ("http", "https") or not address.host:
        raise ImageError("the address is no upload, local-files, cloud storage, http(s) or data URL; correct the task")
    with suppress(socket.gaierror):  # a proxy may be able to resolve the name
        for *_, socket_address in socket.getaddrinfo(address.raw_host, None):
            _check_ip(str(socket_address[0]))


def _check_peer(event: str, details: dict[str, Any]) -> None:
    """Check the connected peer before any byte is sent, since a second DNS lookup may return another address."""
    if event == "connection.connect_tcp.complete":
        _check_ip(details["return_value"].get_extra_info("server_addr")[0])


def _check_ip(ip: str) -> None:
    if is_forbidden(ip):
        raise ImageError("the address leads to a link-local or cloud metadata host, which is never fetched")


def _is_missing_upload(response: httpx.Response) -> bool:
    """Label Studio answers 500 for an upload that it has no record of: it checks the permissions of None."""
    return response.status_code == 500 and b"has_permission" in response.read()


def _read_body(response: httpx.Response, host: str) -> bytes:
    """Return the body of a successful response, within the size limit and TIMEOUT_SECONDS."""
    if response.status_code in TRANSIENT_STATUSES:
        message = f"{host} answered {response.status_code}; check that host"
        raise ImageUnavailableError(message, retry_after_seconds=parse_retry_after(response))
    if not response.is_success:
        raise ImageError(f"{host} answered {response.status_code}; check that the file exists and may be read")
    content = bytearray()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with suppress(ValueError):
        check_byte_count(int(response.headers.get("content-length", 0)))
    for chunk in response.iter_bytes():
        content += chunk
        check_byte_count(len(content))
        if time.monotonic() > deadline:
            raise ImageUnavailableError(
                f"{host} took more than {TIMEOUT_SECONDS} s to send the file; check the connection"
            )
    return bytes(content)
