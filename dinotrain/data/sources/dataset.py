"""A user's `Dataset` as a source."""

import copy
import functools
import hashlib
import io
import itertools
import operator
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from PIL import Image, UnidentifiedImageError

from dinotrain.config.schema.data import DATASET_PREFIX
from dinotrain.data.decode.pixels import interleaved
from dinotrain.data.file_types import files_below
from dinotrain.data.identity.files import Digest, digest_files
from dinotrain.data.reach import read_file
from dinotrain.data.sources.base import UNLABELLED, Source, spread
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.plugins.base import Dataset
from dinotrain.plugins.fields import Typed, is_path, plain_section, settings_of
from dinotrain.plugins.registry import Registered
from dinotrain.plugins.selection import WithPlugins, find_plugin, in_plugin, instance, plugin_paths

# Stored digests depend on these four.
MOST_ITEMS_READ = 10_000
MOST_ITEM_BYTES_READ = 256 << 20
_ITEMS_SAMPLED = 16  # of a dataset that has a `fingerprint` of its own
_ROUNDS = 64
_ITEMS_REMEMBERED = 8192  # their labels and metadata, so that training reads no item twice


def open_dataset(path: str, key: str, settings: WithPlugins | None) -> "DatasetSource":
    """`path` is `ext:NAME`, and may go on with `:FIELD=VALUE` for this use alone."""
    name, *words = path.removeprefix(DATASET_PREFIX).split(":")
    settings = settings or cast(WithPlugins, SimpleNamespace(plugins=[], ext={}))
    plugin, values = find_plugin(settings, name, f"{key}={path}", Dataset), dict(settings.ext.get(name, {}))
    for field, equals, value in (word.partition("=") for word in words):
        if not equals:
            raise UserError(f"{key}={path} must be ext:NAME or ext:NAME:FIELD=VALUE")
        values[field] = Typed(value)
    return DatasetSource(plugin, values, settings.plugins)


class DatasetSource(Source):
    def __init__(
        self, plugin: Registered, values: dict[str, Any], files: list[str], digests: list[Digest] | None = None
    ) -> None:
        self.plugin, self.plugin_names, self._values, self._files = plugin, (plugin.name,), values, files
        self._unread: Dataset = instance(plugin, values)
        self._copies: dict[int, Dataset] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._seen: dict[int, tuple[Any, Any]] = {}
        with in_plugin(plugin):
            self._length, self.classes = len(self.dataset), list(map(str, self.dataset.classes))
            self.is_serial = not self.dataset.thread_safe
            own = self.dataset.fingerprint
            self.own_fingerprint = own() if callable(own) else own
        if not self._length:
            raise UserError(f"the dataset {plugin.name!r} is empty")
        if len(set(self.classes)) < len(self.classes):
            raise UserError(f"the dataset {plugin.name!r} has a name twice among its `classes`")
        self.fingerprint = hashlib.sha256(self.description().encode()).hexdigest()
        self.known_digests = digests

    def __reduce__(self) -> tuple[Any, ...]:
        """Each rank makes its own instance, which may hold open files."""
        return _opened_again, (self.plugin.name, self._values, self._files, self.known_digests)

    @property
    def dataset(self) -> Dataset:
        """This process's own, so that a file which it opens on first use is not shared with forked workers."""
        if (process := os.getpid()) not in self._copies:
            self._copies.setdefault(process, copy.copy(self._unread))
        return self._copies[process]

    def __len__(self) -> int:
        return self._length

    def key(self, index: int) -> str:
        with in_plugin(self.plugin), self._alone():
            return str(self.dataset.key(int(index)))

    def locate(self, index: int) -> str:
        return f"{DATASET_PREFIX}{self.plugin.name}[{self.key(index)}]"

    def folders(self) -> list[Any]:
        return plugin_paths(
            cast(WithPlugins, SimpleNamespace(plugins=self._files, ext={self.plugin.name: self._values}))
        )

    def label(self, index: int) -> int:
        if not self.classes:
            return UNLABELLED
        if seen := self._seen.get(index):
            return self._position(seen[0], index)
        try:
            with in_plugin(self.plugin), self._alone():
                return self._position(self.dataset.label(int(index)), index)
        except UnreadableImage:
            return UNLABELLED

    def metadata(self, index: int) -> dict[str, Any]:
        label, metadata = self._seen.get(index) or self._item(index)[1:]
        return {"label": self._position(label, index), **metadata}

    def fetch(self, index: int) -> bytes:
        image, label, _ = self._item(index)
        self._position(label, index)
        return read_file(os.fspath(image)) if isinstance(image, str | os.PathLike) else image

    def _item(self, index: int) -> tuple[Any, Any, Mapping[str, Any]]:
        with in_plugin(self.plugin), self._alone():
            try:
                item = self.dataset[int(index)]
            except UnidentifiedImageError as error:
                raise UnreadableImage("not an image") from error
            except OSError as error:  # Pillow's errors for a damaged file have no number
                if type(error) is OSError and error.errno is None and _raised_by_pillow(error):
                    raise UnreadableImage(str(error)) from error
                raise
            image, label, metadata, *more = (
                (*item, None, None)[: max(len(item), 3)] if _is_parts(item) else (item, None, None)
            )
            if more or not isinstance(metadata or {}, Mapping):
                raise UserError(
                    f"an item of {self.plugin.name!r} must be image, (image, label) or (image, label, dict)"
                )
            image = (
                image if isinstance(image, str | os.PathLike) else as_file(image, f"the dataset {self.plugin.name!r}")
            )
        if len(self._seen) >= _ITEMS_REMEMBERED:
            self._seen = {}
        self._seen[index] = label, metadata or {}
        return image, label, metadata or {}

    def _position(self, label: Any, index: int) -> int:
        if label is None or (isinstance(label, int) and label == UNLABELLED):
            return UNLABELLED
        if isinstance(label, str) and label in self.classes:
            return self.classes.index(label)
        if hasattr(label, "__index__") and UNLABELLED <= operator.index(label) < len(self.classes):
            return operator.index(label)
        raise UserError(
            f"item {index} of the dataset {self.plugin.name!r} has the label {label!r}, and its `classes` has "
            f"{len(self.classes)} names. Set `classes` to the names of all labels, or give None as the label"
        )

    def _alone(self) -> AbstractContextManager:
        """A lock does not survive a fork, so each process has its own."""
        return nullcontext() if self.dataset.thread_safe else self._locks.setdefault(os.getpid(), threading.Lock())

    def description(self) -> str:
        free = [name for name, hint, _, rule in settings_of(self.plugin.cls) if is_path(hint) or not rule.shapes_result]
        inline = sorted(
            (name, one) for name, one in self._values.items() if isinstance(one, Typed) and name not in free
        )
        return ascii((self._length, self.classes, self.own_fingerprint, inline))

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        """Of the items with their labels and metadata. Where those are too many, also of the files that it names."""
        count = self._length if indices is None else len(indices)
        places = spread(count, MOST_ITEMS_READ if self.own_fingerprint is None else _ITEMS_SAMPLED)
        items = hashlib.sha256()
        items_read = bytes_read = 0
        # In rounds, so that the items lie all over the data when the bytes run out.
        for place in itertools.chain.from_iterable(places[first::_ROUNDS] for first in range(_ROUNDS)):
            if bytes_read >= MOST_ITEM_BYTES_READ:
                break
            item = self._item_bytes(place if indices is None else int(indices[place]))
            items.update(item)
            items_read += 1
            bytes_read += len(item)
        if items_read == count:
            return [Digest(items.hexdigest())]
        files = digest_files(self._named_files())
        items.update(ascii(files.contents).encode())
        return [replace(files, contents=items.hexdigest(), is_complete=self.own_fingerprint is not None)]

    def _item_bytes(self, index: int) -> bytes:
        try:
            image = self.fetch(index)
        except UnreadableImage:
            return b"unreadable"
        about = sorted((name, np.asarray(value).tolist()) for name, value in self.metadata(index).items())
        return image + ascii(about).encode()

    def _named_files(self) -> Iterator[str]:
        """Those of its `Path` settings, and those in such folders."""
        values = plain_section(f"ext.{self.plugin.name}", self._values, self.plugin.cls)
        for name, hint, _, rule in settings_of(self.plugin.cls):
            if not (is_path(hint) and rule.shapes_result and values[name]):
                continue
            path = Path(values[name])
            if path.is_dir():
                yield from (f"{path}/{file}" for file in sorted(files_below(path)))
            else:
                yield str(path)


def _opened_again(name: str, values: dict[str, Any], files: list[str], digests: list[Digest] | None) -> DatasetSource:
    settings = cast(WithPlugins, SimpleNamespace(plugins=files, ext={}))
    return DatasetSource(find_plugin(settings, name, f"{DATASET_PREFIX}{name}"), values, files, digests)


def _is_parts(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) > 0


def _raised_by_pillow(error: OSError) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and last.tb_frame.f_globals.get("__package__") == "PIL")


def as_file(image: Any, where: str) -> bytes:
    """Every source hands out files, so that all images are decoded by the same rules."""
    file = io.BytesIO()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        try:
            image.load()
        except OSError as error:
            raise UnreadableImage(str(error)) from error
        if image.mode not in ("L", "RGB"):
            (image.convert("RGBA") if image.mode == "P" else image).save(file, "TIFF")
            return file.getvalue()
    elif hasattr(image, "movedim"):  # a tensor
        image = (image.movedim(0, -1) if image.ndim == 3 else image).numpy(force=True)
    elif not isinstance(image, np.ndarray):
        raise UserError(
            f"{where} has an image of the type {type(image).__name__}; give a path, a file's bytes, "
            "a Pillow image, an [H, W, C] array or a [C, H, W] tensor"
        )
    pixels = interleaved(np.asarray(image))
    if pixels.dtype.kind in "buif":
        return b"".join((_npy_header(pixels.shape, pixels.dtype), pixels.data))
    np.save(file, pixels, allow_pickle=False)  # decoding names what is wrong with it
    return file.getvalue()


@functools.lru_cache(256)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """As `np.save` writes it."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file.getvalue()
