"""A two-way map between the tensors of our backbone and those of another library."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import GetTensor, Shapes
from dinotrain.interop.layouts.specs import shapes_of

Converter = Callable[[GetTensor], Tensor]  # makes a tensor of one side from the tensors of the other side
_TRAINING_ONLY = {"mask_token", "local_norm.weight", "local_norm.bias"}


class UnsupportedArchitecture(UserError):
    """The library has no architecture for these settings."""


class TableResizing(NamedTuple):
    """How a position table is resized, as in `model.table_offset` and `model.table_antialias`."""

    offset: float
    antialias: bool


@dataclass
class TensorLayout:
    spec: BackboneSpec
    config: dict[str, Any] = field(default_factory=dict)  # the library's config.json
    readers: dict[str, Converter] = field(default_factory=dict)  # by our name; each takes their tensors
    writers: dict[str, Converter] = field(default_factory=dict)  # by their name; each takes our tensors
    optional: set[str] = field(default_factory=set)  # their tensors that no reader needs
    table_resizing: TableResizing | None = None  # None if the library does not resize a position table

    @functools.cached_property
    def our_shapes(self) -> dict[str, tuple[int, ...]]:
        return shapes_of(self.spec)

    def link(self, ours: str, *theirs: str | None, leading_axis: bool = False) -> None:
        """Declares that our tensor is their tensors, concatenated along the first axis. None stands for zeros.

        With `leading_axis`, their tensors have an extra first axis of length 1. If this backbone has no tensor named
        `ours`, nothing is declared.
        """
        if ours not in self.our_shapes:
            return

        def read(get: GetTensor) -> Tensor:
            parts = {name: get(name) for name in theirs if name is not None}
            if leading_axis:
                parts = {name: part[0] for name, part in parts.items()}
            first_part = next(iter(parts.values()))
            if len(theirs) == 1:
                return first_part
            return torch.cat([first_part * 0 if name is None else parts[name] for name in theirs])

        def write(position: int, get: GetTensor) -> Tensor:
            part = get(ours).chunk(len(theirs))[position]
            return part[None] if leading_axis else part

        self.readers[ours] = read
        for position, name in enumerate(theirs):
            if name is not None:
                self.writers[name] = functools.partial(write, position)

    def link_module(self, ours: str, *theirs: str) -> None:
        """Links the weight, the bias and BatchNorm's statistics, as far as our module has them."""
        for leaf in ("weight", "bias", "running_mean", "running_var"):
            self.link(f"{ours}.{leaf}", *(f"{name}.{leaf}" for name in theirs))
        if f"{ours}.running_mean" in self.our_shapes:
            self.add_constant(f"{theirs[0]}.num_batches_tracked", torch.tensor(0))

    def add_constant(self, theirs: str, value: Tensor) -> None:
        """Declares the value of a tensor that the library needs, unless one of ours is linked to it."""
        if theirs not in self.writers:
            self.writers[theirs] = lambda get: value
            self.optional.add(theirs)

    def link_layer_scales(self, block: int, attention_scale: str, ffn_scale: str) -> None:
        """For a library whose blocks always have LayerScale. It gets ones if our backbone has none."""
        for ours, theirs in (("gamma1", attention_scale), ("gamma2", ffn_scale)):
            self.link(f"blocks.{block}.{ours}", theirs)
            self.add_constant(theirs, torch.ones(self.spec.dim))

    def zero_key_bias(self, theirs: str, key_part: slice = slice(None)) -> None:
        """If our backbone masks its key bias, writes zeros for it, because the library would apply it."""
        if self.spec.qkv_bias != "masked_key":
            return
        write_bias = self.writers[theirs]

        def write(get: GetTensor) -> Tensor:
            bias = write_bias(get).clone()
            bias[key_part] = 0
            return bias

        self.writers[theirs] = write

    def their_templates(self) -> dict[str, Tensor]:
        """Tensors with the shapes and dtypes of theirs. All but the constants are on the meta device."""

        def our_template(name: str) -> Tensor:
            return torch.empty(self.our_shapes[name], device="meta")

        return {name: write(our_template) for name, write in self.writers.items()}

    def left_out(self) -> list[str]:
        """Our tensors for which the library has no place. Only training needs them."""
        names = [name for name in self.our_shapes if name not in self.readers]
        assert _TRAINING_ONLY.issuperset(names)
        return names

    def check(self, found: Shapes, source: str) -> None:
        """Refuses a file with missing, unknown or misshapen tensors."""
        expected = {name: tuple(tensor.shape) for name, tensor in self.their_templates().items()}
        required = expected.keys() - self.optional
        missing = required - found.keys()
        unknown = found.keys() - expected.keys()
        misshapen = {name for name in required & found.keys() if found[name] != expected[name]}
        problems = []
        if missing:
            problems.append(f"lacks {', '.join(sorted(missing))}")
        if unknown:
            problems.append(f"has no place for {', '.join(sorted(unknown))}")
        if misshapen:
            problems.append(f"has other shapes than its settings give for {', '.join(sorted(misshapen))}")
        if problems:
            raise UserError(f"{source} does not fit its architecture: it {'; and '.join(problems)}")


def native_layout(spec: BackboneSpec) -> TensorLayout:
    """The layout in which every tensor keeps our name."""
    layout = TensorLayout(spec, table_resizing=TableResizing(spec.table_offset, spec.table_antialias))
    for name in layout.our_shapes:
        layout.link(name, name)
    return layout
