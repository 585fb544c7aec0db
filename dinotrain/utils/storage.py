"""Reads files by byte ranges from a local folder, an HTTP server or a bucket, and writes files to a bucket."""

import copy
import functools
import io
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from dinotrain.errors import DataOutage, UserError
from dinotrain.utils.url_secrets import HOW_TO_GIVE, secret_of, without_secrets

THREADS = 32  # concurrent requests in one process
RETRY_PAUSES_S = (0.2, 1, 3, 10, 30)
SCAN_BUFFER = 8 << 20  # bytes that a sequential reader fetches at once
_PROTOCOLS = ("http", "https", "s3", "gs")
_MAX_OPEN_FILES = 384  # enough for a shuffling window of shards and their index tables
_TIMEOUT_S = 60

# Sends one request. It takes an fsspec file system and a URL.
_Request = Callable[[Any, str], Any]


def is_url(path: str) -> bool:
    return re.match(r"[\w:+.-]+://", path) is not None


class Store:
    """The files below a local folder or a URL, addressed by their relative names.

    A missing file raises FileNotFoundError. Storage that does not answer raises DataOutage. Reads from a URL are
    retried, and writes are tried once.
    """

    def __init__(self, root: str, named_by: str | None = None) -> None:
        """Requests carry the password or token of the URL `named_by`, such as a pattern of shards below `root`."""
        self._secret = secret_of(named_by or root)
        self.root = root.rstrip("/")
        self.is_remote = is_url(root)
        self.protocol = _checked_protocol(root) if self.is_remote else "file"
        self.retry_pauses_s: Sequence[float] = RETRY_PAUSES_S
        # This keeps a new store from reusing an older store's open files, which may have been replaced since.
        self._cache_key = secrets.token_bytes(8)

    def within(self, folder: str) -> "Store":
        """The store of a subfolder."""
        inner = copy.copy(self)
        inner.root = self.locate(folder)
        return inner

    def locate(self, name: str) -> str:
        """The full path or URL of a file."""
        return f"{self.root}/{quote(name) if self._is_http else name}"

    def read(self, name: str, start: int, size: int) -> bytes:
        """Reads `size` bytes from the offset `start`, or fewer if the file ends first."""
        if not self.is_remote:
            try:
                file = _open_cached(self.locate(name), self._cache_key)
                return os.pread(file.descriptor, size, start)
            except FileNotFoundError:
                raise
            except OSError as error:
                raise DataOutage(f"cannot read {self.locate(name)}: {error.strerror}") from error
        if not size:
            return b""
        data: bytes = self._read_request(name, lambda fs, url: fs.cat_file(url, start=start, end=start + size))
        if len(data) > size:
            raise UserError(f"the server of {self.root} ignores range requests, which reading shards needs")
        return data

    def read_all(self, name: str) -> bytes:
        if not self.is_remote:
            return Path(self.locate(name)).read_bytes()
        return self._read_request(name, lambda fs, url: fs.cat_file(url))

    def open(self, name: str, size: int, ahead: int = SCAN_BUFFER) -> IO[bytes]:
        """Opens a file of `size` bytes for sequential reading. Each request fetches `ahead` bytes."""
        return io.BufferedReader(_RangeReader(self, name, size), ahead)

    def size(self, name: str) -> int:
        if not self.is_remote:
            return os.stat(self.locate(name)).st_size  # noqa: PTH116 (pathlib would take three times as long)
        size = self._read_request(name, lambda fs, url: fs.size(url))
        if size is None:
            raise UserError(f"the server of {self.root} does not tell a file's size, which reading shards needs")
        return size

    def listing(self) -> list[str]:
        """The names of all files. This works only for a bucket."""
        return list(self.versions())

    def versions(self) -> dict[str, str]:
        """The ETag of each file, by name. An ETag changes when its file does. This works only for a bucket."""
        prefix = self.root.partition("://")[2]
        entries = self._read_request("", lambda fs, url: fs.find(url, detail=True))
        versions = {}
        for path, entry in entries.items():
            # A web console creates a folder as an empty object whose name ends in a slash.
            is_folder = entry["type"] != "file" or path.endswith("/")
            if not is_folder and path != prefix:
                versions[path.removeprefix(f"{prefix}/")] = str(entry.get("ETag") or entry.get("etag"))
        return versions

    def put(self, file: Path, name: str, on_progress: Callable[[], None] = lambda: None) -> None:
        """Uploads a file to a bucket, where it appears whole or not at all."""
        from fsspec import Callback

        callback = Callback(hooks={"progress": lambda *unused: on_progress()})
        # Opening the file first makes a missing local file a FileNotFoundError, and not an outage of the bucket.
        with file.open("rb"):
            self._write_request(name, lambda fs, url: fs.put_file(str(file), url, callback=callback))

    def write(self, name: str, data: bytes) -> None:
        self._write_request(name, lambda fs, url: fs.pipe_file(url, data))

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            self._write_request(name, lambda fs, url: fs.rm_file(url), missing_ok=True)

    def move(self, folder: str, to: str) -> None:
        """Renames a folder in a bucket, one file at a time."""
        for name in Store(self.locate(folder)).versions():
            source = self.locate(f"{folder}/{name}")
            self._write_request(f"{to}/{name}", functools.partial(_move_file, source))

    @property
    def _is_http(self) -> bool:
        return self.protocol.startswith("http")

    def _write_request(self, name: str, request: _Request, missing_ok: bool = False) -> None:
        fs = _file_system(self.protocol, os.getpid())
        url = self.locate(name)
        try:
            request(fs, url)
        except Exception as error:  # each client library has different error types
            if missing_ok and isinstance(error, FileNotFoundError):
                return
            raise DataOutage(f"cannot write {url}: {str(error) or type(error).__name__}") from error

    def _read_request(self, name: str, request: _Request) -> Any:
        """Sends a request, and retries it during an outage.

        The client's exception is never chained, because it repeats the URL's secret or the signed URL of a redirect.
        """
        fs = _file_system(self.protocol, os.getpid())
        url = self.locate(name)
        pauses_s = list(self.retry_pauses_s)
        while True:
            try:
                return request(fs, self._secret.added_to(url))
            except Exception as error:  # each client library has different error types
                cause = self._real_cause(error)
                self._raise_if_permanent(cause, url)
                if _is_past_end_of_file(cause):
                    return b""
                if not pauses_s:
                    tries = f" in {len(self.retry_pauses_s) + 1} tries" if self.retry_pauses_s else ""
                    raise DataOutage(f"cannot read {url}{tries}: {_describe(cause)}") from None
                time.sleep(pauses_s.pop(0))

    def _real_cause(self, error: Exception) -> BaseException:
        """When fsspec asks an HTTP server for a size, it wraps every failure in a FileNotFoundError."""
        if self._is_http and isinstance(error, FileNotFoundError):
            return error.__cause__ or error
        return error

    def _raise_if_permanent(self, cause: BaseException, url: str) -> None:
        """Raises for the failures that a retry cannot cure: a missing file and denied access."""
        if isinstance(cause, FileNotFoundError):
            raise FileNotFoundError(f"{url} does not exist") from None
        if _is_access_denied(cause):
            advice = f". {HOW_TO_GIVE}" if self._is_http else ""
            raise PermissionError(f"{url} may not be read: {_describe(cause)}{advice}") from None


def _checked_protocol(url: str) -> str:
    protocol, _, location = url.partition("://")
    path = location.partition("/")[2]
    # fsspec would read `::` as a chain of file systems.
    if protocol not in _PROTOCOLS or "::" in path:
        raise UserError(f"cannot read {url}; a URL must start with {':// or '.join(_PROTOCOLS)}://")
    return protocol


def _is_access_denied(error: BaseException) -> bool:
    status = getattr(error, "status", None)
    return isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__


def _is_past_end_of_file(error: BaseException) -> bool:
    return getattr(error, "status", None) == 416 or "range is not satisfiable" in str(error)


def _describe(error: BaseException) -> str:
    return without_secrets(str(error)) or type(error).__name__


def _move_file(source: str, fs: Any, url: str) -> None:
    fs.cp_file(source, url)
    fs.rm_file(source)


class _OpenFile:
    """A local file that stays open until the cache and every reading thread have dropped their references."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a blocking open of a FIFO would never return
        os.set_blocking(self.descriptor, True)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    # `close` is bound here, because the `os` module may be gone when the interpreter exits.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


@functools.lru_cache(_MAX_OPEN_FILES)
def _open_cached(path: str, cache_key: bytes) -> _OpenFile:
    return _OpenFile(path)


@functools.cache
def _file_system(protocol: str, pid: int) -> Any:
    """The fsspec client for a protocol. There is one per process, because connections do not survive a fork."""
    import fsspec

    try:
        if not protocol.startswith("http"):
            return fsspec.filesystem(protocol, use_listings_cache=False)  # other machines write to the bucket too
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=_TIMEOUT_S, sock_read=_TIMEOUT_S)
        return fsspec.filesystem(protocol, client_kwargs={"timeout": timeout, "trust_env": True}, encoded=True)
    except ImportError as error:
        needed = "gcsfs" if protocol == "gs" else "the package's `remote` extra"
        raise UserError(f"{protocol}:// needs {needed}") from error


class _RangeReader(io.RawIOBase):
    """A read-only file object that turns each read into a range request."""

    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store = store
        self._name = name
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        bytes_left = max(self._size - self._position, 0)
        data = self._store.read(self._name, self._position, min(len(buffer), bytes_left))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
