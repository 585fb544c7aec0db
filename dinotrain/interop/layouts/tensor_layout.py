"""A two-way map between our tensors and those of another library."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.models.backbone import named_weights
from dinotrain.models.network import build_backbone

Get = Callable[[str], Tensor]
Shapes = Mapping[str, tuple[int, ...]]
TRAINING_ONLY = ("mask_token", "local_norm.weight", "local_norm.bias")


class Inexpressible(UserError):
    """The library has no architecture for these settings."""


def shapes_of(spec: BackboneSpec) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(weight.shape) for name, weight in named_weights(build_backbone(spec)).items()}


@dataclass
class Layout:
    spec: BackboneSpec
    settings: dict[str, Any] = field(default_factory=dict)  # the library's config.json
    readers: dict[str, Callable[[Get], Tensor]] = field(default_factory=dict)  # by our name, from their tensors
    writers: dict[str, Callable[[Get], Tensor]] = field(default_factory=dict)  # by their name, from ours
    optional: set[str] = field(default_factory=set)  # theirs that no reader needs
    table_rule: tuple[float, bool] | None = None  # their `table_offset` and `table_antialias`; None: they resize none

    @functools.cached_property
    def ours(self) -> dict[str, tuple[int, ...]]:
        return shapes_of(self.spec)

    def link(self, ours: str, *theirs: str | None, lead: bool = False) -> None:
        """Our tensor is theirs, one on top of the other; None stands for zeros. With `lead`, theirs start [1, ...]."""
        if ours not in self.ours:
            return

        def read(get: Get) -> Tensor:
            parts = [None if name is None else get(name)[0] if lead else get(name) for name in theirs]
            like = next(part for part in parts if part is not None)
            return like if len(parts) == 1 else torch.cat([like * 0 if part is None else part for part in parts])

        def write(place: int, get: Get) -> Tensor:
            part = get(ours).chunk(len(theirs))[place]
            return part[None] if lead else part

        self.readers[ours] = read
        self.writers |= {name: functools.partial(write, place) for place, name in enumerate(theirs) if name}

    def module(self, ours: str, *theirs: str) -> None:
        for leaf in ("weight", "bias", "running_mean", "running_var"):
            self.link(f"{ours}.{leaf}", *(f"{name}.{leaf}" for name in theirs))
        if f"{ours}.running_mean" in self.ours:
            self.constant(f"{theirs[0]}.num_batches_tracked", torch.tensor(0))

    def constant(self, theirs: str, value: Tensor) -> None:
        """Something that they need and we do not have."""
        if theirs not in self.writers:
            self.writers[theirs] = lambda get: value
            self.optional.add(theirs)

    def layer_scales(self, block: int, *theirs: str) -> None:
        for side, name in enumerate(theirs, 1):
            self.link(f"blocks.{block}.gamma{side}", name)
            self.constant(name, torch.ones(self.spec.dim))

    def mask_key_biases(self, theirs: Callable[[int], str], part: slice = slice(None)) -> None:
        """For a library that would apply them."""

        def without_key(write: Callable[[Get], Tensor], get: Get) -> Tensor:
            bias = write(get).clone()
            bias[part] = 0
            return bias

        for name in map(theirs, range(self.spec.depth * (self.spec.qkv_bias == "masked_key"))):
            self.writers[name] = functools.partial(without_key, self.writers[name])

    def theirs(self) -> dict[str, Tensor]:
        """For their shapes and types; most have no values."""
        return {
            name: write(lambda ours: torch.empty(self.ours[ours], device="meta"))
            for name, write in self.writers.items()
        }

    def left_out(self) -> list[str]:
        assert self.ours.keys() - self.readers.keys() <= set(TRAINING_ONLY)
        return [name for name in self.ours if name not in self.readers]

    def check(self, found: Shapes, source: str) -> None:
        wanted = {name: tuple(tensor.shape) for name, tensor in self.theirs().items()}
        needed = wanted.keys() - self.optional
        problems = {
            "lacks": sorted(needed - found.keys()),
            "has no place for": sorted(found.keys() - wanted.keys()),
            "has other shapes than its settings give for": sorted(
                n for n in needed & found.keys() if found[n] != wanted[n]
            ),
        }
        if listed := [f"{problem} {', '.join(names)}" for problem, names in problems.items() if names]:
            raise UserError(f"{source} does not fit its architecture: it {'; and '.join(listed)}")


def own_layout(spec: BackboneSpec) -> Layout:
    layout = Layout(spec, table_rule=(spec.table_offset, spec.table_antialias))
    for name in layout.ours:
        layout.link(name, name)
    return layout


def stage_blocks(spec: BackboneSpec) -> Iterator[tuple[int, int, int]]:
    """Each block's number, its stage, and its number there."""
    places = ((stage, place) for stage, depth in enumerate(spec.stages) for place in range(depth))
    return ((block, *place) for block, place in enumerate(places))


def with_hidden_width(spec: BackboneSpec, hidden: int) -> BackboneSpec:
    """With the published ratio where one gives that width."""
    exact = (hidden * (1.5 if spec.ffn == "swiglu" else 1) + 0.75) / spec.dim
    choices = [*((ratio, align) for align in (8, 64) for ratio in (4.0, 6.0, 3.0, 2.0)), (exact, 1)]
    specs = (replace(spec, ffn_ratio=ratio, ffn_align=align) for ratio, align in choices)
    return next(one for one in specs if one.ffn_hidden == hidden)


def convnext_spec(channels: int, stages: list[int], widths: list[int], eps: float = 1e-6) -> BackboneSpec:
    spec = BackboneSpec(kind="convnext", dim=widths[-1], channels=channels, stages=stages, mask_token=False)
    own_widths = None if spec.widths == widths else widths
    return replace(spec, stage_widths=own_widths, patch_size=spec.stride, norm_eps=eps, layer_scale=1e-6)


def resnet_spec(channels: int, stages: list[int]) -> BackboneSpec:
    return BackboneSpec(kind="resnet", dim=2048, patch_size=32, channels=channels, stages=stages, mask_token=False)
