"""A web server on loopback that answers range requests for a folder, and enough of S3 for one bucket."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit


class RangeServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root: Path, delay_s: float = 0) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.delay_s, self.url = root, delay_s, f"http://127.0.0.1:{self.server_port}"
        self.requests: list[str] = []
        self.faults: list[int | str] = []  # for the next requests: a status, "drop", "cut" or "whole"


@contextmanager
def serving(root: Path, delay_s: float = 0) -> Iterator[RangeServer]:
    with RangeServer(root, delay_s) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: RangeServer

    def do_GET(self) -> None:
        url, server = urlsplit(self.path), self.server
        server.requests.append(url.path)
        time.sleep(server.delay_s)
        fault = server.faults.pop(0) if server.faults else None
        path, self.close_connection = server.root / unquote(url.path).lstrip("/"), fault in ("drop", "cut")
        if fault == "drop":
            return
        if "list-type" in url.query:
            self._send(200, _listing(path, parse_qs(url.query).get("prefix", [""])[0]))
        elif isinstance(fault, int) or not path.is_file():
            self._send(fault if isinstance(fault, int) else 404, b"")
        else:
            asked = None if fault == "whole" else re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            size = path.stat().st_size
            first, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
            with path.open("rb") as file:
                file.seek(first)
                body = file.read(max(end - first, 0)) if self.command == "GET" else b""
            status = 200 if not asked else 206 if first < size else 416
            self._send(status, body[:-1] if fault == "cut" else body, max(end - first, 0))

    do_HEAD = do_GET

    def _send(self, status: int, body: bytes, length: int | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments: Any) -> None:
        pass


def _listing(bucket: Path, prefix: str) -> bytes:
    sizes = {str(path.relative_to(bucket)): path.stat().st_size for path in bucket.rglob("*") if path.is_file()}
    rows = [
        f"<Contents><Key>{key}</Key><Size>{sizes[key]}</Size></Contents>" for key in sizes if key.startswith(prefix)
    ]
    return f"<ListBucketResult><KeyCount>{len(rows)}</KeyCount>{''.join(rows)}</ListBucketResult>".encode()
