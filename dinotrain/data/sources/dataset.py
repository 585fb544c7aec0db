"""A user's `Dataset` as a source."""

import copy
import functools
import hashlib
import io
import operator
import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from PIL import Image, UnidentifiedImageError

from dinotrain.config.data import DATASET_PREFIX
from dinotrain.config.plugin_fields import Typed, is_path, settings_of
from dinotrain.config.plugins import WithPlugins, find_plugin, in_plugin, instance, plugin_paths
from dinotrain.data.decode.pixels import interleaved
from dinotrain.data.reach import read_file
from dinotrain.data.sources.base import UNLABELLED, Source, spread
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.extensions import Dataset, Registered

_ITEMS_COMPARED = 16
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
    def __init__(self, plugin: Registered, values: dict[str, Any], files: list[str], fingerprint: str = "") -> None:
        self.plugin, self.plugin_names, self._values, self._files = plugin, (plugin.name,), values, files
        self._unread: Dataset = instance(plugin, values)
        self._copies: dict[int, Dataset] = {}
        self._locks: dict[int, threading.Lock] = {}
        self._seen: dict[int, tuple[Any, Any]] = {}
        with in_plugin(plugin):
            self._length, self.classes = len(self.dataset), list(map(str, self.dataset.classes))
            self.is_serial = not self.dataset.thread_safe
        if not self._length:
            raise UserError(f"the dataset {plugin.name!r} is empty")
        if len(set(self.classes)) < len(self.classes):
            raise UserError(f"the dataset {plugin.name!r} has a name twice among its `classes`")
        self.fingerprint = fingerprint or self._digest()

    def __reduce__(self) -> tuple[Any, ...]:
        """Each rank makes its own instance, which may hold open files."""
        return _opened_again, (self.plugin.name, self._values, self._files, self.fingerprint)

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

    def _digest(self) -> str:
        with in_plugin(self.plugin):
            own = self.dataset.fingerprint() if callable(self.dataset.fingerprint) else self.dataset.fingerprint
        free = [name for name, hint, _, rule in settings_of(self.plugin.cls) if is_path(hint) or not rule.shapes_result]
        inline = sorted(
            (name, one) for name, one in self._values.items() if isinstance(one, Typed) and name not in free
        )
        digest = hashlib.sha256(ascii((self._length, self.classes, own, inline)).encode())
        for index in spread(self._length, _ITEMS_COMPARED) if own is None else ():
            try:
                digest.update(self.fetch(index))
            except UnreadableImage:
                continue
            about = sorted((name, np.asarray(value).tolist()) for name, value in self.metadata(index).items())
            digest.update(ascii(about).encode())
        return digest.hexdigest()


def _opened_again(name: str, values: dict[str, Any], files: list[str], fingerprint: str) -> DatasetSource:
    settings = cast(WithPlugins, SimpleNamespace(plugins=files, ext={}))
    return DatasetSource(find_plugin(settings, name, f"{DATASET_PREFIX}{name}"), values, files, fingerprint)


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
