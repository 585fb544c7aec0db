"""The classes that plug-ins derive from. docs/guides/extending.md is their manual.

The dataclass fields of a plug-in are its settings, `ext.NAME.FIELD`. A plug-in must keep no state between calls, and
must draw random numbers only from the generator that it is given. A run then stays a function of its recipe, data,
seed and step.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from dinotrain.models.backbone import Backbone

# The parameters that the `__call__` of a loss, or of an update rule, may ask for by name.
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
    """A source of images by index. Wherever a setting takes a path of images, `ext:NAME` selects the dataset."""

    classes: Sequence[str] = ()  # the names of the classes; a label is an index into them
    thread_safe = False  # True lets several threads of a process read items at once

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any:
        """`image`, `(image, label)` or `(image, label, metadata)`.

        The image is a path, a file's bytes, a Pillow image, an [H, W, C] array or a [C, H, W] tensor. The label is an
        index into `classes`, or None. The metadata maps names to numbers or arrays.
        """

    def label(self, index: int) -> int | None:
        """Override this method if a label can be found without reading the image."""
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
        """Takes a float32 [C, H, W] crop that is not yet normalised, and returns one of the same shape."""


class Loss(ABC):
    """One more term of the student's loss. `ext.NAME.weight` turns it on."""

    group_size: int | None = None  # images in one call, from several ranks if need be; None: a micro-batch

    def build_head(self, dim: int) -> nn.Module | None:
        """A module that is trained, sharded and saved with the student. `dim` is the width of the features."""
        return None

    @abstractmethod
    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        """Returns a scalar. Name the parameters that you need out of `LOSS_INPUTS`."""


class Logger:
    """Gets a run's metrics and alerts, on rank 0 and in a thread of its own. Override what you need."""

    def start(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        """Called first in every job. `step` is the number of steps done, and above 0 on a resume."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with each line of `metrics.jsonl` or `eval.jsonl`."""

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        """Called with PNG files of the features, by name."""

    def alert(self, title: str, text: str) -> None:
        """Called on a spike, a collapse, a stall or a failure."""

    def close(self, failed: bool) -> None:
        """Called last, also when the job has failed."""


class Model(ABC):
    """Provisional. A change to the backbone of the student, its EMA and the Gram teacher."""

    @abstractmethod
    def modify(self, backbone: Backbone) -> None:
        """Add, wrap or freeze layers in place. The backbone's own weights have no values yet."""

    def export(self, backbone: Backbone) -> None:  # noqa: B027 (not needed if `modify` only freezes layers)
        """Turn a trained copy back into the plain architecture in place, as by merging an adapter into its layer."""


class UpdateRule(ABC):
    """Provisional. An optimizer, tensor by tensor. `optim.name=NAME` chooses it."""

    state_names: Sequence[str] = ()  # each is a tensor of the weight's shape that starts as zeros
    elementwise = False  # True if each element's update depends on that element alone, which spares an all-gather

    @abstractmethod
    def __call__(self, *arguments: Any, **named: Any) -> Tensor | None:
        """Changes `weight` and `state` in place. Name the parameters that you need out of `RULE_INPUTS`."""
