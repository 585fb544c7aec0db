"""Reads a file that `torch.save` wrote, without running code from it."""

import argparse
import pickle
import re
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinotrain.errors import UserError, is_out_of_memory

# A pickle may hold one container under any number of names, and even within itself.
_MAX_DEPTH = 32
_MAX_VISITS = 8

# These classes hold settings or tensors. They are loaded as plain dictionaries, so they are never imported.
_CONTAINER_CLASSES = (
    "builtins.dict",
    "collections.defaultdict",
    "types.SimpleNamespace",
    "easydict.EasyDict",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
    "omegaconf.nodes.AnyNode",
    "omegaconf.nodes.StringNode",
    "omegaconf.nodes.IntegerNode",
    "omegaconf.nodes.FloatNode",
    "omegaconf.nodes.BooleanNode",
    "omegaconf.nodes.PathNode",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
# Values of these classes say nothing about the weights, so their content is dropped.
_IGNORED_CLASSES = (
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib.PurePosixPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "pathlib._local.PurePosixPath",
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "typing.Any",
    "builtins.list",
    "builtins.int",
    "builtins.float",
    "builtins.bool",
    "builtins.str",
    "datetime.datetime",
    "datetime.date",
    "datetime.timedelta",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
)
_NUMPY_TYPE_CODES = "?bBhHiIlLefd"  # booleans, integers and floats


class _PlainContainer:
    """Replaces each of the `_CONTAINER_CLASSES`."""

    def __new__(cls, *unused: object) -> Any:
        return OrderedDict()


class _IgnoredValue:
    """Replaces each of the `_IGNORED_CLASSES`."""

    def __init__(self, *unused: object) -> None:
        pass

    def __setstate__(self, unused: object) -> None:
        pass


def read_pickle(path: Path) -> dict[str, Any]:
    """Returns the file's tensors and plain values. The keys of nested containers are joined by dots."""
    content = _load(path)
    entries = {}
    if isinstance(content, OrderedDict):  # `write_tensors` stores a state dict's metadata as its attributes
        entries = {name: value for name, value in vars(content).items() if isinstance(value, str)}
    entries.update(_leaves(content, (), Counter()))
    return entries


def _load(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_safe_globals()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        refused_class = re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error))
        if refused_class:
            raise UserError(
                f"{path} holds a {refused_class[1]}, which only running code could load. If you trust the file, "
                "load it with torch.load(..., weights_only=False) and save its state_dict alone"
            ) from error
        raise UserError(
            f"{path} is no file of weights, or was saved with a pickle_protocol that only running code could load"
        ) from error
    except Exception as error:  # on a damaged file, torch.load raises almost any type
        if is_out_of_memory(error):
            raise
        first_sentence = str(error).partition(".")[0]
        raise UserError(f"{path} is damaged, or no file of weights ({first_sentence})") from error


def _safe_globals() -> list[Any]:
    """The plain data that training checkpoints hold beside their tensors. A pair is an object and its pickled name."""
    numpy_scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [argparse.Namespace, np.dtype, numpy_scalar]
    allowed.append((numpy_scalar, "numpy.core.multiarray.scalar"))  # its name before NumPy 2
    allowed += [type(np.dtype(code)) for code in _NUMPY_TYPE_CODES]
    allowed += [(_PlainContainer, name) for name in _CONTAINER_CLASSES]
    allowed += [(_IgnoredValue, name) for name in _IGNORED_CLASSES]
    return allowed


def _leaves(content: Any, keys: tuple[str, ...], visits: Counter[int]) -> Iterator[tuple[str, Any]]:
    """Yields each tensor, string, number and list of numbers in `content`, with its dotted key."""
    content = _unwrap(content)
    if isinstance(content, torch.Tensor | str | int | float):
        yield ".".join(keys), content
        return
    if not isinstance(content, dict | list | tuple):
        return

    visits[id(content)] += 1
    if len(keys) > _MAX_DEPTH or visits[id(content)] > _MAX_VISITS:
        return
    if not isinstance(content, dict) and all(type(_unwrap(item)) in (int, float) for item in content):
        yield ".".join(keys), [_unwrap(item) for item in content]
        return
    children: Iterable[tuple[Any, Any]] = content.items() if isinstance(content, dict) else enumerate(content)
    for key, child in children:
        yield from _leaves(child, (*keys, str(key)), visits)


def _unwrap(content: Any) -> Any:
    """Returns the data of an object that keeps its data in attributes. Any other value is returned as it is."""
    is_replaced_object = isinstance(content, OrderedDict) and not content
    if not (is_replaced_object or isinstance(content, argparse.Namespace)):
        return content
    attributes = vars(content)
    for name in ("_content", "_val"):  # where OmegaConf's containers and nodes keep their data
        if name in attributes:
            return attributes[name]
    return attributes
