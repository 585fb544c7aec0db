"""A mirror of the Hugging Face hub, on loopback."""

import hashlib
from http.server import BaseHTTPRequestHandler

from huggingface_hub import constants, hf_hub_download

OLD, NEW = "a" * 40, "b" * 40
MEAN = (0.1, 0.2, 0.3)


class Mirror(BaseHTTPRequestHandler):
    """Serves files by name, and answers anything else with a plain 404."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        if self.server.throttled_requests:
            self.server.throttled_requests -= 1
            self.send_error(429)
            return
        revision, _, name = self.path.partition("/resolve/")[2].partition("/")
        commit = self.server.main if revision == "main" else revision
        found = (path := self.server.root / commit / name).is_file()
        body = path.read_bytes() if found else b""
        self.send_response(200 if found else 404)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()} if found else {}
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def point_at(url, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


def put_in_cache(name, *files, **options):
    for file in files:
        hf_hub_download(name, file, **options)
