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
        self.root = root
        self.delay_s = delay_s
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[str] = []
        # One for each of the next requests: a status, "drop" (no answer), "cut" (a byte short) or "whole" (no range).
        self.faults: list[int | str] = []


@contextmanager
def serving(root: Path, delay_s: float = 0) -> Iterator[RangeServer]:
    with RangeServer(root, delay_s) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: RangeServer

    def do_GET(self) -> None:
        server = self.server
        url = urlsplit(self.path)
        server.requests.append(url.path)
        time.sleep(server.delay_s)
        fault = server.faults.pop(0) if server.faults else None
        self.close_connection = fault in ("drop", "cut")
        if fault == "drop":
            return
        path = server.root / unquote(url.path).lstrip("/")
        if "list-type" in url.query:
            self._send(200, _listing(path, parse_qs(url.query).get("prefix", [""])[0]))
        elif isinstance(fault, int):
            self._send(fault, b"")
        elif not path.is_file():
            self._send(404, b"")
        else:
            self._send_file(path, fault)

    do_HEAD = do_GET

    def _send_file(self, path: Path, fault: str | None) -> None:
        size = path.stat().st_size
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if byte_range and fault != "whole":
            first = int(byte_range[1])
            end = min(int(byte_range[2]) + 1, size)
            status = 206 if first < size else 416
        else:
            first, end, status = 0, size, 200
        length = max(end - first, 0)
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(length) if self.command == "GET" else b""
        self._send(status, body[:-1] if fault == "cut" else body, length)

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
