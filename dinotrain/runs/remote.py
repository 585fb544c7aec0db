"""Runs in object storage. Each URL has a folder in the cache, so that all other code sees only paths.

Such a copy holds the manifests, and other files once they are asked for. A job writes to a copy of its own
(`working_copy`), which `uploads.py` sends; everything else reads through `located`.
"""

import json
import math
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from os import PathLike
from pathlib import Path

from dinotrain.errors import UserError
from dinotrain.runs.lock import claim
from dinotrain.utils.files import replacing, write_text
from dinotrain.utils.processes import in_threads
from dinotrain.utils.storage import Store, cache_folder, cache_root, is_url, make_private
from dinotrain.utils.url_secrets import take_secret, without_secrets

_PROTOCOLS = ("s3", "gs")
_READ, _WORK = "remote/read", "remote/work"
_VERSIONS = ".versions.json"
_MANIFESTS = re.compile(
    r"(.*/)?((run|job_settings|fast_paths|checkpoint|backbone)\.json|config\.yaml|step_\d{8}\.before_spike)"
)
_PART_OF_A_RUN = re.compile(r"/((checkpoints|snapshots)/step_\d{8}|backbone)$")


def working_copy(given: str) -> Path:
    return _copy(given, _WORK) if is_url(given) else Path(given).expanduser()


def located(given: str | PathLike[str]) -> Path:
    """The path of a run or of weights. For a URL, a copy with the manifests as they are now."""
    if not (isinstance(given, str) and is_url(given)):
        return Path(given).expanduser()
    given = take_secret(given)
    pull(_copy(_PART_OF_A_RUN.sub("", given.rstrip("/")), _READ))
    return _copy(given, _READ)


def url_of(path: Path) -> str | None:
    for root in (cache_root() / tree for tree in (_READ, _WORK)):
        if path.is_relative_to(root):
            return "{}://{}".format(*str(path.relative_to(root)).split("/", 1))
    return None


def with_urls(text: str) -> str:
    """For a message, which should name what the user named, but no secret of it."""
    return without_secrets(re.sub(rf"{re.escape(str(cache_root()))}/(?:{_READ}|{_WORK})/(\w+)/", r"\1://", text))


def store_of(folder: Path) -> Store:
    url = url_of(folder)
    assert url is not None
    return Store(url)


def alone_with(folder: Path) -> AbstractContextManager[object]:
    """Several ranks may share one disk."""
    return claim(cache_folder("locks", str(folder)), patience_s=math.inf)


def pull(copy: Path) -> None:
    """Drops the files that have changed since they were fetched, and fetches the manifests."""
    with alone_with(copy):
        versions = {name: tag for name, tag in store_of(copy).versions().items() if ".." not in name.split("/")}
        before = json.loads((copy / _VERSIONS).read_bytes()) if (copy / _VERSIONS).exists() else {}
        for name in (name for name, tag in before.items() if versions.get(name) != tag):
            (copy / name).unlink(missing_ok=True)
            with suppress(OSError):  # or a pruned checkpoint would still be listed
                (copy / name).parent.rmdir()
        if versions or before:
            make_private(copy)  # a run has pictures of its images
            write_text(copy / _VERSIONS, json.dumps(versions))
        in_threads(_download, [copy / name for name in filter(_MANIFESTS.fullmatch, versions)])


def fetch(paths: Iterable[Path]) -> None:
    """Makes sure that these files, where they belong to a URL and exist there, are on the disk."""
    for path in (path for path in paths if url_of(path) and not path.exists()):
        with alone_with(path):
            _download(path)


def fetch_folder(folder: Path) -> None:
    if url_of(folder):
        fetch(folder / name for name in store_of(folder).versions() if ".." not in name.split("/"))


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
        file.writelines(iter(lambda: remote.read(1 << 24), b""))


def _copy(url: str, tree: str) -> Path:
    protocol, _, rest = url.rstrip("/").partition("://")
    if protocol not in _PROTOCOLS or {"", ".", ".."} & set(rest.split("/")) or "/" not in rest or "::" in rest:
        raise UserError(f"{url} cannot hold a run; write s3://BUCKET/FOLDER or gs://BUCKET/FOLDER")
    return cache_root() / tree / protocol / rest
