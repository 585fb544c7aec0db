"""A list of paths that a Python caller gave as data. Settings refer to it by a name like `list:24-files-3fa9c1d2`."""

import functools
import hashlib
import os
import re
import stat
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dinotrain.config.python_values import is_path, type_name
from dinotrain.data.errors import MissingData
from dinotrain.errors import UserError
from dinotrain.utils.in_memory import held, holding
from dinotrain.utils.storage import is_url

_NAME = re.compile(r"list:\d+-files-[0-9a-f]{12}")


@dataclass(frozen=True)
class PathList:
    name: str  # depends on the absolute paths and their order
    root: Path  # a folder above all the files; the folders in it are the classes
    names: list[str]  # relative to `root`

    @classmethod
    def of(cls, items: Sequence[Any], key: str) -> "PathList":
        """`key` is the setting that was given the list. The root is the deepest folder that holds all the files."""
        if not items:
            raise UserError(f"{key} is an empty list; give at least one path")
        paths = _absolute_paths(items, key)
        _refuse_repeats(paths, key)
        root = os.path.commonpath({path.rpartition("/")[0] or "/" for path in paths})
        prefix = root.rstrip("/") + "/"
        digest = hashlib.sha256(os.fsencode("\0".join(paths))).hexdigest()
        return cls(f"list:{len(paths)}-files-{digest[:12]}", Path(root), [path.removeprefix(prefix) for path in paths])

    def holding(self) -> AbstractContextManager[str]:
        """Yields the name, which `path_list` resolves meanwhile."""
        return holding(self.name, self)

    def require_files(self, given: str) -> None:
        """`given` is the setting with its value, for messages."""
        missing = []
        for name in self.names:
            path = f"{self.root}/{name}"
            try:
                mode = os.stat(path).st_mode  # noqa: PTH116 (there may be millions)
            except (FileNotFoundError, NotADirectoryError):
                missing.append(path)
                continue
            except OSError as error:
                raise UserError(f"{given} names {path}, which cannot be read: {error.strerror}") from error
            is_zarr_store = stat.S_ISDIR(mode) and name.endswith(".zarr")
            if not stat.S_ISREG(mode) and not is_zarr_store:
                raise UserError(f"{given} names {path}, which is not a file; list files, or give one folder alone")
        if missing:
            raise MissingData(f"{given} names {len(missing):,} files that do not exist, such as {missing[0]}")

    def with_classes(self, classes: Collection[str], other: "PathList | None") -> "PathList":
        """Moves the root up until its folders are among `classes`, which are those of another set.

        If that set is the list `other`, its root is tried first, since two lists are often parts of one folder.
        """
        roots = [self.root, *self.root.parents]
        if other and other.root in roots:
            roots.insert(0, other.root)
        for root in roots:
            if not self._folders_in(root).isdisjoint(classes):
                return self._with_root(root)
        return self._with_root(roots[0])

    def _folders_in(self, root: Path) -> set[str]:
        if root != self.root:
            return {self.root.relative_to(root).parts[0]}
        return {name.partition("/")[0] for name in self.names if "/" in name}

    def _with_root(self, root: Path) -> "PathList":
        if root == self.root:
            return self
        prefix = str(self.root.relative_to(root))
        return replace(self, root=root, names=[f"{prefix}/{name}" for name in self.names])


def is_path_list(path: str) -> bool:
    return _NAME.fullmatch(path) is not None


def path_list(path: str) -> PathList | None:
    """The list that a setting's value names, or None for an ordinary path."""
    if not is_path_list(path):
        return None
    paths = held(path)
    if paths is None:
        raise UserError(f"{path} was a list of paths that an earlier Python call was given; pass that list again")
    return paths


def _absolute_paths(items: Sequence[Any], key: str) -> list[str]:
    absolute_folder = functools.cache(_absolute_folder)
    paths = []
    for position, item in enumerate(items):
        if not is_path(item):
            raise UserError(f"{key} takes a path or a list of paths, and its item {position} is {type_name(item)}")
        path = os.fspath(item)
        if not path or "\0" in path or is_url(path):
            raise UserError(f"{key} takes a list of local files, and its item {position} is not the path of one")
        folder, name = os.path.split(path.rstrip("/"))
        paths.append(f"{absolute_folder(folder)}/{name}")
    return paths


def _absolute_folder(given: str) -> str:
    """Links stay as they are, since their names may be the classes. Only a `..` needs them to be followed."""
    folder = Path(os.path.expanduser(given)).absolute()  # noqa: PTH111 (Path.expanduser would raise)
    if ".." in folder.parts:
        end = len(folder.parts) - folder.parts[::-1].index("..")
        folder = Path(*folder.parts[:end]).resolve().joinpath(*folder.parts[end:])
    return "".join(f"/{part}" for part in folder.parts[1:])


def _refuse_repeats(paths: list[str], key: str) -> None:
    seen = set()
    for path in paths:
        if path in seen:
            raise UserError(f"{key} lists {path} twice; list each file once")
        seen.add(path)
