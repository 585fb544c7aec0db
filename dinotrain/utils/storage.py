"""The files below one local folder or URL: read by ranges, and in a bucket also written."""

import copy
import functools
import hashlib
import io
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

from dinotrain.errors import DataOutage, UserError
from dinotrain.utils.url_secrets import HOW_TO_GIVE, secret_of, without_secrets

T = TypeVar("T")
THREADS = 32  # requests under way at once, in one process
RETRY_PAUSES_S = (0.2, 1, 3, 10, 30)
_PROTOCOLS = ("http", "https", "s3", "gs")
_OPEN_FILES = 384  # a window of shards and the tables
_TIMEOUT_S = 60
SCAN_BUFFER = 8 << 20


def is_url(path: str) -> bool:
    return re.match(r"[\w:+.-]+://", path) is not None


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dinotrain"
    return Path(os.environ.get("DINOTRAIN_CACHE") or default).expanduser().absolute()


def cache_folder(kind: str, root: str) -> Path:
    """A folder for what belongs to `root` but cannot lie there."""
    name = hashlib.sha256(os.fsencode(root if is_url(root) else Path(root).resolve())).hexdigest()[:24]
    folder = cache_root() / kind / name
    if folder.exists() and not os.access(folder, os.R_OK | os.X_OK):  # users may share a cache, but not its folders
        return folder.with_name(f"{name}-{os.getuid()}")
    return folder


def make_private(folder: Path) -> None:
    """Makes a folder that only its owner can enter, or closes one that an older release left open."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.stat()
    if found.st_mode & 0o077 and found.st_uid == os.getuid():
        with suppress(OSError):  # some file systems have no modes
            folder.chmod(found.st_mode & 0o700)


class Store:
    """An absent file is a FileNotFoundError, and storage that does not answer a DataOutage."""

    def __init__(self, root: str, named_by: str | None = None) -> None:
        """The requests carry the secret of the URL that it is `named_by`, which may be a pattern within `root`."""
        self._secret = secret_of(named_by or root)
        self.root, self.is_remote = root.rstrip("/"), is_url(root)
        self.protocol = root.partition("://")[0] if self.is_remote else "file"
        if self.is_remote and (self.protocol not in _PROTOCOLS or "::" in root.partition("://")[2].partition("/")[2]):
            raise UserError(f"cannot read {root}; a URL must start with {':// or '.join(_PROTOCOLS)}://")
        self.retry_pauses_s: Sequence[float] = RETRY_PAUSES_S
        self._token = secrets.token_bytes(8)  # a new store must not meet the open files of an older one

    def within(self, folder: str) -> "Store":
        inner = copy.copy(self)
        inner.root = self.locate(folder)
        return inner

    def locate(self, name: str) -> str:
        return f"{self.root}/{quote(name) if self.protocol.startswith('http') else name}"

    def read(self, name: str, start: int, size: int) -> bytes:
        """Fewer bytes only where the file ends."""
        if not self.is_remote:
            try:
                file = _open(self.locate(name), self._token)
                return os.pread(file.descriptor, size, start)
            except FileNotFoundError:
                raise
            except OSError as error:
                raise DataOutage(f"cannot read {self.locate(name)}: {error.strerror}") from error
        if not size:
            return b""
        data: bytes = self._ask(name, lambda system, url: system.cat_file(url, start=start, end=start + size))
        if len(data) > size:
            raise UserError(f"the server of {self.root} ignores range requests, which reading shards needs")
        return data

    def read_all(self, name: str) -> bytes:
        if not self.is_remote:
            return Path(self.locate(name)).read_bytes()
        return self._ask(name, lambda system, url: system.cat_file(url))

    def size(self, name: str) -> int:
        if not self.is_remote:
            return os.stat(self.locate(name)).st_size  # noqa: PTH116 (pathlib would take three times as long)
        if (size := self._ask(name, lambda system, url: system.size(url))) is None:
            raise UserError(f"the server of {self.root} does not tell a file's size, which reading shards needs")
        return size

    def listing(self) -> list[str]:
        """Of a bucket."""
        return list(self.versions())

    def versions(self) -> dict[str, str]:
        """Of a bucket's files, by name. Each changes when its file does."""
        start = self.root.partition("://")[2]
        versions = {}
        for path, about in self._ask("", lambda system, url: system.find(url, detail=True)).items():
            is_folder = about["type"] != "file" or path.endswith("/")  # a web console makes one as an empty object
            if not is_folder and path != start:
                versions[path.removeprefix(f"{start}/")] = str(about.get("ETag") or about.get("etag"))
        return versions

    def put(self, file: Path, name: str, on_progress: Callable[[], None] = lambda: None) -> None:
        """Into a bucket, where a file appears whole or not at all. Like the other changes, it is tried once."""
        from fsspec import Callback

        progress = Callback(hooks={"note": lambda *unused: on_progress()})
        with file.open("rb"):  # so that a file which has gone is no fault of the bucket's
            self._change(name, lambda system, url: system.put_file(str(file), url, callback=progress))

    def write(self, name: str, data: bytes) -> None:
        self._change(name, lambda system, url: system.pipe_file(url, data))

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            self._change(name, lambda system, url: system.rm_file(url), may_be_missing=True)

    def move(self, folder: str, to: str) -> None:
        for name in Store(self.locate(folder)).versions():
            self._change(f"{to}/{name}", functools.partial(_move, self.locate(f"{folder}/{name}")))

    def _change(self, name: str, request: Callable[[Any, str], object], may_be_missing: bool = False) -> None:
        system, url = _file_system(self.protocol, os.getpid()), self.locate(name)
        try:
            request(system, url)
        except Exception as error:  # each client has error types of its own
            if not (may_be_missing and isinstance(error, FileNotFoundError)):
                raise DataOutage(f"cannot write {url}: {str(error) or type(error).__name__}") from error

    def open(self, name: str, size: int, ahead: int = SCAN_BUFFER) -> IO[bytes]:
        """For reading from start to end."""
        return io.BufferedReader(_Ranges(self, name, size), ahead)

    def _ask(self, name: str, request: Callable[[Any, str], T]) -> T:
        """Its errors leave out the client's own, which repeat the secret, or the signed URL of a redirect."""
        system, url = _file_system(self.protocol, os.getpid()), self.locate(name)
        for pause in (*self.retry_pauses_s, None):
            try:
                return request(system, self._secret.added_to(url))
            except Exception as error:  # each client has error types of its own
                cause: BaseException = error
                if self.protocol.startswith("http") and isinstance(error, FileNotFoundError):
                    cause = error.__cause__ or error  # asked for a size, fsspec calls every failure "not found"
                status = getattr(cause, "status", None)
                if isinstance(cause, FileNotFoundError):
                    raise FileNotFoundError(f"{url} does not exist") from None
                reason = without_secrets(str(cause)) or type(cause).__name__
                if isinstance(cause, PermissionError) or status in (401, 403) or "Credentials" in type(cause).__name__:
                    advice = f". {HOW_TO_GIVE}" if self.protocol.startswith("http") else ""
                    raise PermissionError(f"{url} may not be read: {reason}{advice}") from None
                if status == 416 or "range is not satisfiable" in str(cause):
                    return b""  # type: ignore[return-value]
                if pause is None:
                    tries = f" in {len(self.retry_pauses_s) + 1} tries" * bool(self.retry_pauses_s)
                    raise DataOutage(f"cannot read {url}{tries}: {reason}") from None
                time.sleep(pause)
        raise AssertionError


def _move(source: str, system: Any, url: str) -> None:
    system.cp_file(source, url)
    system.rm_file(source)


class _OpenFile:
    """Closed when the cache and every thread have let go of it."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would wait for ever
        os.set_blocking(self.descriptor, True)
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


@functools.lru_cache(_OPEN_FILES)
def _open(path: str, token: bytes) -> _OpenFile:
    return _OpenFile(path)


@functools.cache
def _file_system(protocol: str, process: int) -> Any:
    """Its connections do not survive a fork, so each process has its own."""
    import fsspec

    try:
        if not protocol.startswith("http"):
            return fsspec.filesystem(protocol, use_listings_cache=False)  # other machines write there too
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(sock_connect=_TIMEOUT_S, sock_read=_TIMEOUT_S)
        return fsspec.filesystem(protocol, client_kwargs={"timeout": timeout, "trust_env": True}, encoded=True)
    except ImportError as error:
        needed = "gcsfs" if protocol == "gs" else "the package's `remote` extra"
        raise UserError(f"{protocol}:// needs {needed}") from error


class _Ranges(io.RawIOBase):
    def __init__(self, store: Store, name: str, size: int) -> None:
        self._store, self._name, self._size, self._position = store, name, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._name, self._position, max(min(len(buffer), self._size - self._position), 0))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
