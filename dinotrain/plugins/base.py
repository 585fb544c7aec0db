"""The classes that a plug-in derives from, and `register`. docs/guides/extending.md is their manual.

A plug-in's dataclass fields are settings, `ext.NAME.FIELD`. It keeps no state that outlives a call and draws only from
the generator that it is given, so that a run stays a function of its recipe, data, seed and step.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

from dinotrain.errors import UserError

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from dinotrain.models.backbone import Backbone

Class = TypeVar("Class", bound=type)
LOSS_INPUTS = (
    "cls",
    "local_cls",
    "patches",
    "mask",
    "teacher_cls",
    "images",
    "meta",
    "head",
    "generator",
    "bottleneck",
)
RULE_INPUTS = ("weight", "grad", "state", "lr", "weight_decay", "step", "name")


class Dataset(ABC):
    """Images by index. It is read wherever a path says `ext:NAME`."""

    classes: Sequence[str] = ()  # the names that labels are positions in
    thread_safe = False  # True lets several threads of a process read items at once

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """`image`, `(image, label)` or `(image, label, metadata)`.

        The image is a path, a file's bytes, a Pillow image, an [H, W, C] array or a [C, H, W] tensor. The label is a
        position in `classes`, or None. The metadata maps names to numbers or arrays.
        """

    def label(self, index: int) -> int | None:
        """Override it where a label can be had without reading the image."""
        item = self[index]
        return item[1] if isinstance(item, tuple) and len(item) > 1 else None

    def key(self, index: int) -> str:
        """The image's name in messages, selections and packs."""
        return str(index)

    def fingerprint(self) -> str | None:
        """Text that changes whenever any item does. With None, up to 10,000 items are read at each start."""
        return None


class View(NamedTuple):
    """Which of an image's crops a transform is given."""

    kind: Literal["global", "local"]
    number: int  # from 0, among the crops of that kind


class Transform(ABC):
    """An augmentation. It runs in the loader's workers, after cropping and before flips and colour jitter."""

    @abstractmethod
    def __call__(self, crop: Tensor, view: View, generator: torch.Generator) -> Tensor:
        """From a float32 [C, H, W] crop that is not yet normalised to one of the same shape."""


class Loss(ABC):
    """One more term of the student's loss. `ext.NAME.weight` turns it on."""

    group_size: int | None = None  # images in one call, from several ranks if need be; None: a micro-batch

    def build_head(self, dim: int) -> nn.Module | None:
        """A module that is trained, sharded and saved with the student. `dim` is the width of the features."""
        return None

    @abstractmethod
    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        """Returns a scalar. It is given those of `LOSS_INPUTS` that it names as parameters."""


class Logger:
    """Gets a run's metrics and alerts, on rank 0 and in a thread of its own. Override what you need."""

    def start(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        """Comes first in every job. `step` is the number of steps done, and above 0 on a resume."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """A line of `metrics.jsonl` or `eval.jsonl`."""

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        """PNG files of the features, by name."""

    def alert(self, title: str, text: str) -> None:
        """A spike, a collapse, a stall or a failure."""

    def close(self, failed: bool) -> None:
        """Comes last."""


class Model(ABC):
    """Provisional. A change to the backbone of the student, its EMA and the Gram teacher."""

    @abstractmethod
    def modify(self, backbone: Backbone) -> None:
        """Add, wrap or freeze layers in place. The backbone's own weights have no values yet."""

    def export(self, backbone: Backbone) -> None:  # noqa: B027 (one that only freezes layers needs none)
        """Turn a trained copy back into the plain architecture in place, as by merging an adapter into its layer."""


class UpdateRule(ABC):
    """Provisional. An optimizer, tensor by tensor. `optim.name=NAME` chooses it."""

    state_names: Sequence[str] = ()  # each is a tensor of the weight's shape that starts as zeros
    elementwise = False  # True if each element's update depends on that element alone, which spares an all-gather

    @abstractmethod
    def __call__(self, *arguments: Any, **named: Any) -> Tensor | None:
        """Changes `weight` and `state` in place. It is given those of `RULE_INPUTS` that it names as parameters."""


KINDS: tuple[type, ...] = (Dataset, Transform, Loss, Logger, Model, UpdateRule)


class Registered(NamedTuple):
    name: str
    cls: type
    kind: type  # one of KINDS
    file: str | None
    digests: dict[str, str]  # SHA-256, by what it covers


REGISTERED: dict[str, Registered] = {}


def register(name: str) -> Callable[[Class], Class]:
    """A class decorator. Settings refer to the class by `name`; a later class of that name takes its place."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in ("adamw", "sgd"):
        raise UserError(f'register needs a new name of letters, digits and _, like @register("my_loss"), not {name!r}')

    def add(cls: Class) -> Class:
        REGISTERED[name] = described(name, cls)
        return cls

    return add


def described(name: str, cls: type) -> Registered:
    kinds = [kind for kind in KINDS if isinstance(cls, type) and issubclass(cls, kind)]
    if len(kinds) != 1:
        raise UserError(f"{name} must be a subclass of one of dinotrain's {', '.join(one.__name__ for one in KINDS)}")
    if "__dataclass_fields__" not in vars(cls):
        dataclasses.dataclass(cls, eq=False)
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise UserError(f"{cls.__name__} must define {' and '.join(missing)}")
    reserved = {"enabled", "weight" if kinds[0] is Loss else "group_size"}
    for field in reserved.intersection(one.name for one in dataclasses.fields(cls)):
        raise UserError(f"{cls.__name__} cannot have a field {field!r}: dinotrain reserves that name")
    if kinds[0] in (Loss, UpdateRule):
        inputs_of(cls)
    if kinds[0] is Loss and "head" in inputs_of(cls) and cls.build_head is Loss.build_head:  # type: ignore[attr-defined]
        raise UserError(f"{cls.__name__} asks for `head`, so it must define build_head(self, dim)")
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Registered(name, cls, kinds[0], file, _digests(cls, file))


def inputs_of(cls: type) -> tuple[str, ...]:
    """What the `__call__` of a loss or an update rule asks for."""
    offered = LOSS_INPUTS if issubclass(cls, Loss) else RULE_INPUTS
    parameters = list(inspect.signature(cls.__call__).parameters.values())[1:]
    for one in parameters:
        if one.name not in offered and one.default is one.empty:
            raise UserError(f"{cls.__name__}.__call__ asks for {one.name!r}; it can have {', '.join(offered)}")
    return tuple(one.name for one in parameters if one.name in offered)


def text_digest(text: bytes) -> str:
    """Line endings do not count, since git may convert them."""
    return hashlib.sha256(b"\n".join(text.splitlines())).hexdigest()


def _digests(cls: type, file: str | None) -> dict[str, str]:
    """Of a script or a notebook only the class counts, because the rest holds the settings of one start."""
    try:
        digests = {"class": text_digest(inspect.getsource(cls).encode())}
    except (OSError, TypeError):
        codes = (method.__code__ for method in vars(cls).values() if inspect.isfunction(method))
        parts = [(code.co_code, code.co_names, [one for one in code.co_consts if _is_plain(one)]) for code in codes]
        digests = {f"bytecode of {sys.implementation.cache_tag}": text_digest(repr(parts).encode())}
    if file and cls.__module__ != "__main__" and Path(file).is_file():
        digests["file"] = text_digest(Path(file).read_bytes())
    return digests


def _is_plain(constant: object) -> bool:
    """The text of the others differs from process to process."""
    return not (inspect.iscode(constant) or isinstance(constant, frozenset))
