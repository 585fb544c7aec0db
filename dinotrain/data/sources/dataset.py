"""A source that wraps a user's `Dataset` plug-in."""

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
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image, UnidentifiedImageError

from dinotrain.config.schema.data import DATASET_PREFIX
from dinotrain.data.decode.pixels import interleaved
from dinotrain.data.folders.listing import files_below
from dinotrain.data.identity.files import Digest, digest_files
from dinotrain.data.local_files import read_file
from dinotrain.data.metadata.columns import UNLABELLED
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.plugins.base import Dataset
from dinotrain.plugins.fields import OverrideText, is_path, plain_section, settings_of
from dinotrain.plugins.registry import Registered
from dinotrain.plugins.selection import WithPlugins, find_plugin, in_plugin, instance, plugin_paths

# Stored digests depend on these four.
MAX_ITEMS_READ = 10_000
MAX_ITEM_BYTES_READ = 256 << 20
_ITEMS_SAMPLED = 16  # of a dataset that states its `fingerprint`
_ROUNDS = 64

_ITEMS_CACHED = 8192  # their labels and metadata are kept, so that training reads no item twice


class _Annotation(NamedTuple):
    """What a dataset's item holds besides the image."""

    label: Any
    metadata: Mapping[str, Any]


def open_dataset(path: str, key: str, settings: WithPlugins | None) -> "DatasetSource":
    """`path` is `ext:NAME`. It may go on with `:FIELD=VALUE`, which overrides a setting for this use alone."""
    name, *overrides = path.removeprefix(DATASET_PREFIX).split(":")
    settings = settings or _plugin_settings([], {})
    plugin = find_plugin(settings, name, f"{key}={path}", Dataset)
    values = dict(settings.ext.get(name, {}))
    for override in overrides:
        field, equals, value = override.partition("=")
        if not equals:
            raise UserError(f"{key}={path} must be ext:NAME or ext:NAME:FIELD=VALUE")
        values[field] = OverrideText(value)
    return DatasetSource(plugin, values, settings.plugins)


class DatasetSource(Source):
    def __init__(
        self, plugin: Registered, values: dict[str, Any], files: list[str], digests: list[Digest] | None = None
    ) -> None:
        """`values` are the plug-in's settings, and `files` are the `plugins` setting that loads it."""
        self.plugin = plugin
        self.plugin_names = (plugin.name,)
        self._values = values
        self._files = files
        self._template: Dataset = instance(plugin, values)  # never read, only copied
        self._dataset_by_process: dict[int, Dataset] = {}
        self._lock_by_process: dict[int, threading.Lock] = {}
        self._annotations: dict[int, _Annotation] = {}
        with in_plugin(plugin):
            self._length = len(self.dataset)
            self.classes = list(map(str, self.dataset.classes))
            self.is_serial = not self.dataset.thread_safe
            stated = self.dataset.fingerprint
            self.stated_fingerprint = stated() if callable(stated) else stated
        if not self._length:
            raise UserError(f"the dataset {plugin.name!r} is empty")
        if len(set(self.classes)) < len(self.classes):
            raise UserError(f"the dataset {plugin.name!r} has a name twice among its `classes`")
        self.fingerprint = hashlib.sha256(self.description().encode()).hexdigest()
        self.known_digests = digests

    def __reduce__(self) -> tuple[Any, ...]:
        """A dataset may hold open files, so each rank makes a new instance in place of unpickling one."""
        return _reopen, (self.plugin.name, self._values, self._files, self.known_digests)

    @property
    def dataset(self) -> Dataset:
        """This process's copy, so that a file which the dataset opens lazily is not shared with forked workers."""
        process = os.getpid()
        if process not in self._dataset_by_process:
            self._dataset_by_process.setdefault(process, copy.copy(self._template))  # another thread may be first
        return self._dataset_by_process[process]

    def _lock(self) -> AbstractContextManager:
        """A lock does not survive a fork, so there is one for each process."""
        if self.dataset.thread_safe:
            return nullcontext()
        return self._lock_by_process.setdefault(os.getpid(), threading.Lock())

    def __len__(self) -> int:
        return self._length

    def key(self, index: int) -> str:
        with in_plugin(self.plugin), self._lock():
            return str(self.dataset.key(int(index)))

    def locate(self, index: int) -> str:
        return f"{DATASET_PREFIX}{self.plugin.name}[{self.key(index)}]"

    def folders(self) -> list[Any]:
        return plugin_paths(_plugin_settings(self._files, {self.plugin.name: self._values}))

    def label(self, index: int) -> int:
        if not self.classes:
            return UNLABELLED
        if annotation := self._annotations.get(index):
            return self._class_number(annotation.label, index)
        try:
            with in_plugin(self.plugin), self._lock():
                return self._class_number(self.dataset.label(int(index)), index)
        except UnreadableImage:
            return UNLABELLED

    def metadata(self, index: int) -> dict[str, Any]:
        annotation = self._annotations.get(index)
        if annotation is None:
            _, annotation = self._read_item(index)
        return {"label": self._class_number(annotation.label, index), **annotation.metadata}

    def fetch(self, index: int) -> bytes:
        image, annotation = self._read_item(index)
        self._class_number(annotation.label, index)  # refuses a wrong label
        return image if isinstance(image, bytes) else read_file(os.fspath(image))

    def _read_item(self, index: int) -> tuple[bytes | str | os.PathLike, _Annotation]:
        """Returns the image as a path or as a file's bytes."""
        with in_plugin(self.plugin), self._lock():
            try:
                item = self.dataset[int(index)]
            except UnidentifiedImageError as error:
                raise UnreadableImage("not an image") from error
            except OSError as error:
                if _is_pillow_decoding_error(error):
                    raise UnreadableImage(str(error)) from error
                raise
            image, annotation = _split_item(item, self.plugin.name)
            if not isinstance(image, str | os.PathLike):
                image = as_file(image, f"the dataset {self.plugin.name!r}")
        if len(self._annotations) >= _ITEMS_CACHED:
            self._annotations = {}
        self._annotations[index] = annotation
        return image, annotation

    def _class_number(self, label: Any, index: int) -> int:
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

    def description(self) -> str:
        """The text that the fingerprint is a hash of. It includes the overrides that can change the items."""
        ignored = [
            name for name, hint, _, rule in settings_of(self.plugin.cls) if is_path(hint) or not rule.shapes_result
        ]
        overrides = [
            (name, value)
            for name, value in self._values.items()
            if isinstance(value, OverrideText) and name not in ignored
        ]
        return ascii((self._length, self.classes, self.stated_fingerprint, sorted(overrides)))

    def digests(self, indices: np.ndarray | None) -> list[Digest]:
        """Hashes the items with their labels and metadata. If they are too many: a sample, and the settings' files."""
        count = self._length if indices is None else len(indices)
        positions = evenly_spaced(count, MAX_ITEMS_READ if self.stated_fingerprint is None else _ITEMS_SAMPLED)
        digest = hashlib.sha256()
        items_read = 0
        bytes_read = 0
        # Reading in rounds leaves the items scattered over the whole dataset when the byte limit is reached.
        for position in itertools.chain.from_iterable(positions[first::_ROUNDS] for first in range(_ROUNDS)):
            if bytes_read >= MAX_ITEM_BYTES_READ:
                break
            item = self._item_bytes(position if indices is None else int(indices[position]))
            digest.update(item)
            items_read += 1
            bytes_read += len(item)
        if items_read == count:
            return [Digest(digest.hexdigest())]
        files = digest_files(self._files_in_settings())
        digest.update(ascii(files.contents).encode())
        return [replace(files, contents=digest.hexdigest(), is_complete=self.stated_fingerprint is not None)]

    def _item_bytes(self, index: int) -> bytes:
        try:
            image = self.fetch(index)
        except UnreadableImage:
            return b"unreadable"
        metadata = sorted((name, np.asarray(value).tolist()) for name, value in self.metadata(index).items())
        return image + ascii(metadata).encode()

    def _files_in_settings(self) -> Iterator[str]:
        """The files that the dataset's `Path` settings name, and those below the folders that they name."""
        values = plain_section(f"ext.{self.plugin.name}", self._values, self.plugin.cls)
        for name, hint, _, rule in settings_of(self.plugin.cls):
            if not (is_path(hint) and rule.shapes_result and values[name]):
                continue
            path = Path(values[name])
            if path.is_dir():
                yield from (f"{path}/{file}" for file in sorted(files_below(path)))
            else:
                yield str(path)


def _plugin_settings(files: list[str], ext: dict[str, Any]) -> WithPlugins:
    return cast(WithPlugins, SimpleNamespace(plugins=files, ext=ext))


def _reopen(name: str, values: dict[str, Any], files: list[str], digests: list[Digest] | None) -> DatasetSource:
    plugin = find_plugin(_plugin_settings(files, {}), name, f"{DATASET_PREFIX}{name}")
    return DatasetSource(plugin, values, files, digests)


def _split_item(item: Any, dataset_name: str) -> tuple[Any, _Annotation]:
    if not isinstance(item, tuple) or not item:
        return item, _Annotation(None, {})
    label = item[1] if len(item) > 1 else None
    metadata = item[2] if len(item) > 2 and item[2] else {}
    if len(item) > 3 or not isinstance(metadata, Mapping):
        raise UserError(f"an item of {dataset_name!r} must be image, (image, label) or (image, label, dict)")
    return item[0], _Annotation(label, metadata)


def _is_pillow_decoding_error(error: OSError) -> bool:
    """For a damaged file, Pillow raises a plain OSError without an error number."""
    if type(error) is not OSError or error.errno is not None:
        return False
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    return bool(innermost and innermost.tb_frame.f_globals.get("__package__") == "PIL")


def as_file(image: Any, where: str) -> bytes:
    """Encodes an in-memory image without loss, so that it is decoded by the same rules as a file."""
    file = io.BytesIO()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        try:
            image.load()
        except OSError as error:
            raise UnreadableImage(str(error)) from error
        if image.mode not in ("L", "RGB"):
            if image.mode == "P":
                image = image.convert("RGBA")
            image.save(file, "TIFF")
            return file.getvalue()
    elif hasattr(image, "movedim"):  # a tensor
        if image.ndim == 3:
            image = image.movedim(0, -1)
        image = image.numpy(force=True)
    elif not isinstance(image, np.ndarray):
        raise UserError(
            f"{where} has an image of the type {type(image).__name__}; give a path, a file's bytes, "
            "a Pillow image, an [H, W, C] array or a [C, H, W] tensor"
        )
    pixels = interleaved(np.asarray(image))
    if pixels.dtype.kind in "buif":
        return b"".join((_npy_header(pixels.shape, pixels.dtype), pixels.data))
    np.save(file, pixels, allow_pickle=False)  # the decoder will refuse this dtype with a clear message
    return file.getvalue()


@functools.lru_cache(256)
def _npy_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    """The header that `np.save` would write."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file.getvalue()
