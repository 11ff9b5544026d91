"""An HTTP server on loopback that stands in for an image host."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

SHUTDOWN_POLL_SECONDS = 0.05


class ReceivedRequest(NamedTuple):
    path: str
    headers: dict[str, str]


@contextmanager
def run_file_server(files, headers=None):
    """Yield the server's URL and the list of its ReceivedRequests. `headers` are added to every response.

    `files` maps a path to bytes (the body), a string (the location of a redirect), an integer (a status code), or a
    function that returns one of these.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(ReceivedRequest(self.path, dict(self.headers)))
            content = files.get(unquote(urlsplit(self.path).path))
            if callable(content):
                content = content()
            body = b""
            match content:
                case bytes():
                    body = content
                    self.send_response(200)
                case str():
                    self.send_response(302)
                    self.send_header("Location", content)
                case int():
                    self.send_response(content)
                case _:
                    self.send_response(404)
            for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(SHUTDOWN_POLL_SECONDS,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
