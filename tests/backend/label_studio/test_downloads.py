"""Image downloads: the token, refused addresses and retries. Each request goes to a test's server or to a mock."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import httpx
import pytest

from boxloop.label_studio import downloads
from boxloop.label_studio.client import LabelStudioClient
from boxloop.label_studio.downloads import Downloader, is_forbidden
from boxloop_model.data import images
from boxloop_model.errors import ImageError, ImageUnavailableError
from support.file_server import run_file_server


@pytest.mark.parametrize(
    "url_prefix", ["", "/label-studio", "{label_studio_url}/label-studio", "http://public.invalid/label-studio"]
)
def test_a_path_prefix_appears_once(url_prefix):
    with run_file_server({"/label-studio/data/upload/4/a.png": b"image"}) as (label_studio_url, requests):
        downloader = Downloader(LabelStudioClient(f"{label_studio_url}/label-studio", "secret"))
        assert (
            downloader.fetch_image(1, url_prefix.format(label_studio_url=label_studio_url) + "/data/upload/4/a.png")
            == b"image"
        )
    assert [(path, headers["Authorization"]) for path, headers in requests] == [
        ("/label-studio/data/upload/4/a.png", "Token secret")
    ]


def test_the_token_goes_only_to_label_studios_files():
    with run_file_server({"/data/upload/a.png": b"elsewhere", "/b.png": b"redirected"}) as (web_url, web_requests):
        files = {"/data/upload/b.png": f"{web_url}/b.png", "/api/projects": b"private"}
        with run_file_server(files) as (label_studio_url, requests):
            downloader = Downloader(LabelStudioClient(label_studio_url, "secret"))
            assert downloader.fetch_image(1, f"{web_url}/data/upload/a.png") == b"elsewhere"
            assert downloader.fetch_image(1, "/data/upload/b.png") == b"redirected"
            requests.clear()
            for url in ("/api/projects", "/data/upload/../../api/projects"):
                downloader.fetch_image(1, url)
            with pytest.raises(ImageError):
                downloader.fetch_image(1, "/data/upload/%2e%2e/%2E%2E/api/projects")
    assert len(requests) == 3
    assert not any("Authorization" in headers for _, headers in requests + web_requests)


@pytest.mark.parametrize(
    ("ip", "expected"),
    [
        ("169.254.1.1", True),
        ("::ffff:169.254.1.1", True),
        ("fe80::1%eth0", True),
        ("fd00:ec2::254", True),
        ("10.0.0.1", False),
    ],
)
def test_link_local_and_metadata_addresses_are_recognized(ip, expected):
    assert is_forbidden(ip) == expected


@pytest.mark.parametrize("target", ["http://169.254.1.1/a.png", "file:///a.png"])
def test_a_redirect_is_checked_like_a_first_request(target, monkeypatch):
    requested_urls = []

    def redirect(request):
        requested_urls.append(str(request.url))
        return httpx.Response(302, headers={"location": target})

    downloader = Downloader(LabelStudioClient("http://127.0.0.1:1", "secret"))
    monkeypatch.setattr(downloader, "_anonymous_client", httpx.Client(transport=httpx.MockTransport(redirect)))
    with pytest.raises(ImageError, match=r"link-local|no upload"):
        downloader.fetch_image(1, "http://127.0.0.1:2/a.png")
    assert requested_urls == ["http://127.0.0.1:2/a.png"]


def test_a_host_whose_address_changes_after_the_lookup_gets_no_request(monkeypatch):
    check_results = iter([False])
    monkeypatch.setattr(downloads.socket, "getaddrinfo", lambda host, port, *_: [(2, 1, 6, "", ("127.0.0.1", port))])
    monkeypatch.setattr(downloads, "is_forbidden", lambda ip: next(check_results, True))
    with run_file_server({"/a.png": b"image"}) as (web_url, requests), pytest.raises(ImageError, match="link-local"):
        Downloader(LabelStudioClient(web_url, "secret")).fetch_image(1, f"{web_url}/a.png")
    assert requests == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{web_url}/loop", "redirects more"),
        ("{web_url}/large", "larger than"),
        ("a.png", "no upload"),
        ("data:image/png;base64,A", "base64"),
    ],
)
def test_a_bad_address_names_the_cause(url, cause, monkeypatch):
    monkeypatch.setattr(images, "MAX_BYTES", 1000)
    with (
        run_file_server({"/loop": "/loop", "/large": bytes(1001)}) as (web_url, _),
        pytest.raises(ImageError, match=cause),
    ):
        Downloader(LabelStudioClient(web_url, "secret")).fetch_image(1, url.format(web_url=web_url))


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_transient_status_is_retried_and_raises_a_transient_error(status, monkeypatch):
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", (0, 0))
    responses = iter([status, status, b"image"])
    with run_file_server({"/flaky": lambda: next(responses), "/down": status}) as (web_url, requests):
        downloader = Downloader(LabelStudioClient(web_url, "secret"))
        assert downloader.fetch_image(1, f"{web_url}/flaky") == b"image"
        requests.clear()
        for _ in range(5):
            with pytest.raises(ImageUnavailableError, match=f"answered {status}"):
                downloader.fetch_image(1, f"{web_url}/down")
    assert len(requests) == 3 * 3 + 2  # once the host is known to be down, an image gets one attempt


@pytest.mark.parametrize("status", [400, 403, 404, 410])
def test_a_permanent_status_is_not_retried(status):
    with run_file_server({"/a.png": status}) as (web_url, requests), pytest.raises(ImageError) as failure:
        Downloader(LabelStudioClient(web_url, "secret")).fetch_image(1, f"{web_url}/a.png")
    assert not isinstance(failure.value, ImageUnavailableError)
    assert len(requests) == 1


def test_a_retry_after_date_is_converted_to_seconds():
    retry_at = format_datetime(datetime.now(UTC) + timedelta(seconds=120), usegmt=True)
    with (
        run_file_server({"/a.png": 503}, {"Retry-After": retry_at}) as (web_url, _),
        pytest.raises(ImageUnavailableError) as failure,
    ):
        Downloader(LabelStudioClient(web_url, "secret")).fetch_image(1, f"{web_url}/a.png")
    assert failure.value.retry_after_seconds == pytest.approx(110, abs=10)


def test_a_refused_connection_is_transient_and_a_long_retry_after_is_passed_on(monkeypatch):
    monkeypatch.setattr(downloads, "RETRY_DELAYS_SECONDS", (0, 0))
    with run_file_server({"/a.png": 429}, {"Retry-After": "120"}) as (web_url, requests):
        downloader = Downloader(LabelStudioClient(web_url, "secret"))
        with pytest.raises(ImageUnavailableError) as failure:
            downloader.fetch_image(1, f"{web_url}/a.png")
    assert (failure.value.retry_after_seconds, len(requests)) == (120, 1)
    with pytest.raises(ImageUnavailableError, match="gave no answer"):
        downloader.fetch_image(1, f"{web_url}/a.png")
