"""Reads what `torch.save` wrote, without running code from it."""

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

_DEEPEST, _MOST_ALIASES = 32, 8  # a pickle may hold one container under any number of names, even within itself


class _Mapping:
    """Stands in for a container of settings or tensors, whose own class is never imported."""

    def __new__(cls, *unused: object) -> Any:
        return OrderedDict()


class _Unread:
    """Stands in for a value that says nothing about the weights."""

    def __init__(self, *unused: object) -> None:
        pass

    def __setstate__(self, unused: object) -> None:
        pass


_MAPPINGS = (
    *("builtins.dict", "collections.defaultdict", "types.SimpleNamespace", "easydict.EasyDict"),
    *("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"),
    *(f"omegaconf.nodes.{kind}Node" for kind in ("Any", "String", "Integer", "Float", "Boolean", "Path")),
    *(f"{package}.utilities.data.AttributeDict" for package in ("lightning.fabric", "lightning_fabric")),
    *(f"{package}.utilities.parsing.AttributeDict" for package in ("lightning.pytorch", "pytorch_lightning")),
)
_UNREAD = (
    *(f"pathlib{part}.{kind}Path" for part in ("", "._local") for kind in ("Posix", "Windows", "PurePosix")),
    *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata", "typing.Any", "numpy.ndarray"),
    *(f"builtins.{kind}" for kind in ("list", "int", "float", "bool", "str")),
    *(f"datetime.{kind}" for kind in ("datetime", "date", "timedelta")),
    *(f"numpy.{core}.multiarray._reconstruct" for core in ("core", "_core")),
)
_SCALAR = np.float64(0).__reduce__()[0]
# Plain data that whole training checkpoints hold beside their tensors.
_ALLOWED: list[Any] = [argparse.Namespace, np.dtype, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")]
_ALLOWED += {type(np.dtype(code)) for code in "?bBhHiIlLefd"}
_ALLOWED += [*((_Mapping, name) for name in _MAPPINGS), *((_Unread, name) for name in _UNREAD)]


def read_pickle(path: Path) -> dict[str, Any]:
    """Its tensors and plain values. The names of nested containers are joined by dots."""
    try:
        with torch.serialization.safe_globals(_ALLOWED), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        if refused := re.search(r"(?:GLOBAL |but got <class ')([\w.]+)", str(error)):
            raise UserError(
                f"{path} holds a {refused[1]}, which only running code could load. If you trust the file, load it "
                "with torch.load(..., weights_only=False) and save its state_dict alone"
            ) from error
        raise UserError(
            f"{path} is no file of weights, or was saved with a pickle_protocol that only running code could load"
        ) from error
    except Exception as error:  # on a damaged file, it raises almost any type
        if is_out_of_memory(error):
            raise
        raise UserError(f"{path} is damaged, or no file of weights ({str(error).partition('.')[0]})") from error
    attributes = vars(content) if isinstance(content, OrderedDict) else {}
    texts = {name: value for name, value in attributes.items() if isinstance(value, str)}
    return texts | dict(_leaves(content, (), Counter()))


def _leaves(content: Any, keys: tuple[str, ...], visits: Counter[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(content := _unwrapped(content), dict | list | tuple):
        visits[id(content)] += 1
        if len(keys) > _DEEPEST or visits[id(content)] > _MOST_ALIASES:
            return
        if not isinstance(content, dict) and all(type(_unwrapped(one)) in (int, float) for one in content):
            yield ".".join(keys), list(map(_unwrapped, content))
        else:
            parts: Iterable[tuple[Any, Any]] = content.items() if isinstance(content, dict) else enumerate(content)
            for key, part in parts:
                yield from _leaves(part, (*keys, str(key)), visits)
    elif isinstance(content, torch.Tensor | str | int | float):
        yield ".".join(keys), content


def _unwrapped(content: Any) -> Any:
    if isinstance(content, argparse.Namespace) or (isinstance(content, OrderedDict) and not content):
        state = vars(content)
        return state.get("_content", state.get("_val", state))  # where OmegaConf keeps them
    return content
