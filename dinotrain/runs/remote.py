"""Local copies of runs that live in a bucket. Each URL has a folder in the cache, so all other code sees only paths.

A copy always holds the run's manifests. Other files are fetched on request. There are two kinds of copy: a training
job writes to a working copy, which `uploads.py` sends to the bucket, and all other commands use a read copy.
"""

import json
import math
import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from os import PathLike
from pathlib import Path

from dinotrain.errors import UserError
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.cache import cache_folder, cache_root, make_private
from dinotrain.utils.files import replacing, write_text
from dinotrain.utils.parallel import in_threads
from dinotrain.utils.storage import Store, is_url
from dinotrain.utils.url_secrets import take_secret, without_secrets

_PROTOCOLS = ("s3", "gs")
_READ_COPIES = "remote/read"
_WORKING_COPIES = "remote/work"
_VERSIONS_FILE = ".versions.json"  # the ETag of each file at the time of the last pull
_DOWNLOAD_BYTES = 1 << 24  # per request
_MANIFESTS = re.compile(
    r"(.*/)?((run|job_settings|fast_paths|checkpoint|backbone)\.json|config\.yaml|step_\d{8}\.before_spike)"
)
_SUBFOLDER_OF_RUN = re.compile(r"/((checkpoints|snapshots|best_so_far)/step_\d{8}|backbone)$")


def working_copy(given: str) -> Path:
    """The folder to which a training job writes: a local path itself, or the working copy of a URL."""
    if is_url(given):
        return _copy_path(given, _WORKING_COPIES)
    return Path(given).expanduser()


def located(given: str | PathLike[str]) -> Path:
    """The local path of a run or of weights. For a URL this is the read copy, with its manifests brought up to date."""
    if not (isinstance(given, str) and is_url(given)):
        return Path(given).expanduser()
    url = take_secret(given)
    pull(_copy_path(_run_url(url.rstrip("/")), _READ_COPIES))
    return _copy_path(url, _READ_COPIES)


def _run_url(url: str) -> str:
    """The run that `url` is a part of. Any other URL stays as it is."""
    parent, _, name = url.rpartition("/")
    if name == "best" and Store(f"{parent}/best_so_far").listing():  # a run may be called `best` too
        return parent
    return _SUBFOLDER_OF_RUN.sub("", url)


def url_of(path: Path) -> str | None:
    """The URL of which `path` is a copy, or None for an ordinary path."""
    for copies in (_READ_COPIES, _WORKING_COPIES):
        root = cache_root() / copies
        if path.is_relative_to(root):
            protocol, location = str(path.relative_to(root)).split("/", 1)
            return f"{protocol}://{location}"
    return None


def with_urls(text: str) -> str:
    """Replaces the paths of copies in a message by the URLs that the user gave, without their secrets."""
    copy_prefix = rf"{re.escape(str(cache_root()))}/(?:{_READ_COPIES}|{_WORKING_COPIES})/(\w+)/"
    return without_secrets(re.sub(copy_prefix, r"\1://", text))


def store_of(folder: Path) -> Store:
    """The remote storage of which `folder` is a copy."""
    url = url_of(folder)
    assert url is not None
    return Store(url)


def lock_copy(path: Path) -> AbstractContextManager[object]:
    """Waits for exclusive use of a copied file or folder, because several ranks may share one disk."""
    return lock_folder(cache_folder("locks", str(path)), patience_s=math.inf)


def pull(copy: Path) -> None:
    """Brings a copy up to date: deletes the files that have changed in the bucket, and fetches the manifests."""
    with lock_copy(copy):
        versions = _remote_versions(copy)
        versions_file = copy / _VERSIONS_FILE
        earlier_versions = json.loads(versions_file.read_bytes()) if versions_file.exists() else {}
        for name, version in earlier_versions.items():
            if versions.get(name) != version:
                (copy / name).unlink(missing_ok=True)
                with suppress(OSError):  # the empty folder of a pruned checkpoint must not be listed any more
                    (copy / name).parent.rmdir()
        if versions or earlier_versions:
            make_private(copy)  # a run holds pictures of its training images
            write_text(versions_file, json.dumps(versions))
        in_threads(_download, [copy / name for name in versions if _MANIFESTS.fullmatch(name)])


def fetch(paths: Iterable[Path]) -> None:
    """Downloads the missing files among `paths`. Ordinary paths, and files that the bucket lacks, are skipped."""
    for path in paths:
        if url_of(path) and not path.exists():
            with lock_copy(path):
                _download(path)


def fetch_folder(folder: Path) -> None:
    if url_of(folder):
        fetch(folder / name for name in _remote_versions(folder))


def _remote_versions(folder: Path) -> dict[str, str]:
    """Names with `..` are left out, because they would be written outside the copy."""
    versions = store_of(folder).versions()
    return {name: version for name, version in versions.items() if ".." not in name.split("/")}


def _download(path: Path) -> None:
    if path.exists():
        return
    store = store_of(path.parent)
    try:
        size = store.size(path.name)
    except FileNotFoundError:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file, store.open(path.name, size) as remote:
        shutil.copyfileobj(remote, file, _DOWNLOAD_BYTES)


def _copy_path(url: str, copies: str) -> Path:
    protocol, _, location = url.rstrip("/").partition("://")
    parts = location.split("/")
    is_plain_folder = len(parts) > 1 and "::" not in location and not any(part in ("", ".", "..") for part in parts)
    if protocol not in _PROTOCOLS or not is_plain_folder:
        raise UserError(f"{url} cannot hold a run; write s3://BUCKET/FOLDER or gs://BUCKET/FOLDER")
    return cache_root() / copies / protocol / location
