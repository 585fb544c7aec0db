"""A trained backbone, wherever it lies, and filling a module from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.config.fields import Flag, as_typed, flagged
from dinotrain.config.network import BackboneSpec
from dinotrain.config.reading import Reading
from dinotrain.distributed.dtensors import fill_from_whole
from dinotrain.errors import UserError
from dinotrain.interop.layouts.base import Get, Shapes, shapes_of
from dinotrain.models.adapters import merged
from dinotrain.models.backbone import Backbone, named_weights
from dinotrain.models.modified import plain_weights
from dinotrain.models.positions import resize_table
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.runs.history import Origin
from dinotrain.utils.processes import return_freed_memory
from dinotrain.weights.heads import StoredHeads, head_shapes
from dinotrain.weights.pixels import pixels_of_run

# In other libraries' files, which keep it when they save the model again: the model's `pixel_entries`.
PIXELS_KEY = "dinotrain_pixels"
_PIXEL_FIELDS = ("mean", "std", "image_size", "unit_range", "standardises", "crop_rounds_down")


@dataclass(frozen=True)
class StoredBackbone:
    spec: BackboneSpec
    mean: list[float]
    std: list[float]
    image_size: int
    step: int
    get: Get  # a whole tensor, by our name
    lineage: Sequence[Origin]  # what it came from, and last itself
    checkpoint: Checkpoint | None = None  # where it lies in one; verify that before loading
    unit_range: bool | None = None  # as `data.unit_range`
    network: str = "ema"  # its name in `checkpoint`
    notes: Sequence[str] = ()  # how it was found
    assumed: Mapping[str, str] = field(default_factory=dict)  # what its files do not say, by topic
    heads: StoredHeads | None = None
    standardises: bool = False  # as `data.standardise`
    has_lora: bool = False  # its checkpoint's tensors are not the backbone's until `get` has merged them
    reading: Reading = field(default_factory=Reading)  # how its training read scans, slides and scenes
    crop_rounds_down: bool = False  # the side of its test view's crop, as in the processor that we write

    @classmethod
    def in_checkpoint(cls, saved: Checkpoint, network: str = "ema") -> "StoredBackbone":
        config, shapes = saved.config, shapes_of(saved.config.model)
        if names := changed_by(saved):
            raise UserError(
                f"the plug-in {names[0]!r} has changed the backbone in {saved.path}, so only a resume or a fork can "
                "use that checkpoint; name the run's backbone/ or one of its snapshots/ instead"
            )

        def get(name: str, within: str = "backbone.", shapes: Shapes = shapes) -> Tensor:
            saved.load_into({f"{network}.{within}{name}": (tensor := torch.empty(shapes[name]))})
            return tensor

        def get_merged(name: str) -> Tensor:
            parts = [name.removesuffix("weight") + part for part in ("lora_down", "lora_up")]
            stored = {part: saved.index.shapes.get(f"{network}.backbone.{part}", ()) for part in parts}
            if not all(stored.values()):
                return get(name)
            down, up = (get(part, shapes={part: tuple(stored[part])}) for part in parts)
            return merged(get(name), down, up, config.adapt.lora_scale)

        lineage = [*saved.lineage, Origin(f"dinotrain's {config.name}" + " (student)" * (network != "ema"), saved.step)]
        heads = StoredHeads(config.heads, lambda name: get(name, "", head_shapes(config.model.dim, config.heads)))
        own = heads if config.heads.cls.has_prototypes else None  # maps to a teacher's features serve no other run
        return cls(
            config.model,
            step=saved.step,
            get=get_merged,
            lineage=lineage,
            checkpoint=saved,
            network=network,
            heads=own,
            has_lora=bool(config.adapt.lora_rank),
            **pixels_of_run(config, run_of(saved.path).path),
        )

    @property
    def has_unit_range(self) -> bool:
        return self.spec.channels in (1, 3) if self.unit_range is None else self.unit_range

    def pixel_entries(self) -> dict[str, Any]:
        """What its files must say about its input."""
        entries = {name: getattr(self, name) for name in _PIXEL_FIELDS}
        return entries | {"reading": asdict(self.reading)}

    def with_pixel_entries(self, entries: Mapping[str, Any]) -> "StoredBackbone":
        """Those that `entries` lacks stay as they are."""
        known = {name: entries[name] for name in _PIXEL_FIELDS if name in entries}
        if "reading" in entries:
            known["reading"] = Reading(**entries["reading"])
        return replace(self, **known)

    def remarks(self, name: str, *known: str) -> list[str]:
        """Lines for the user, who has settled the topics in `known`."""
        lines = [f"{name}: {note}" for note in self.notes]
        assumed = "; ".join(what for topic, what in self.assumed.items() if topic not in known)
        return lines + [f"{name} does not describe itself fully, so dinotrain assumes {assumed}"] * bool(assumed)

    def with_table_grid(self, grid: int) -> "StoredBackbone":
        """The same model for images of that many patches a side, with nothing left to resize there."""
        spec = replace(self.spec, table_grid=grid)

        def get(name: str) -> Tensor:
            return self._adapted(name, spec) if name == "position_table" else self.get(name)

        return replace(self, spec=spec, get=get, checkpoint=None)

    def tensor_for(self, name: str, spec: BackboneSpec) -> Tensor:
        """Whole, for a backbone that may differ from the stored one in the adaptable settings."""
        return self.get(name) if shapes_of(self.spec).get(name) == shapes_of(spec)[name] else self._adapted(name, spec)

    def load_into(self, backbone: Backbone) -> None:
        """It may be sharded, and may differ from the stored one in the adaptable settings."""
        shapes, weights = shapes_of(self.spec), plain_weights(backbone)
        same = {name: weight for name, weight in weights.items() if shapes.get(name) == weight.shape}
        if by_rows := None if self.has_lora else self.checkpoint:  # each rank reads only its own
            load_network(by_rows, f"{self.network}.backbone.", same)
        for name, weight in weights.items():
            if name not in same:
                fill_from_whole(weight, self._adapted(name, backbone.spec))
            elif not by_rows:
                fill_from_whole(weight, self.get(name))

    def load_heads_into(self, network: nn.Module) -> None:
        """Those of its heads that are stored. The network may be sharded."""
        assert self.heads
        weights = named_weights(network)
        weights = {name: weights[name] for name in head_shapes(self.spec.dim, self.heads.spec) if name in weights}
        if self.checkpoint and self.heads.spec.cls.has_prototypes:
            load_network(self.checkpoint, f"{self.network}.", weights)
            return
        for name, weight in weights.items():
            fill_from_whole(weight, self.heads.get(name))

    def misfits(self, spec: BackboneSpec) -> list[str]:
        """The overrides that `spec` needs to start from these weights."""
        free = {
            *flagged(BackboneSpec, Flag.TRAINING_ONLY | Flag.ADAPTABLE),
            *["patch_size"] * (not spec.embeds_patches),
        }
        free |= {"layer_scale"} if (spec.layer_scale is None) == (self.spec.layer_scale is None) else set()
        free |= {"ffn_ratio", "ffn_align"} if spec.ffn_hidden == self.spec.ffn_hidden else set()
        free |= self.assumed.keys()
        names = [one.name for one in fields(spec) if one.name not in free and self.spec.uses(one.name)]
        needed = {name: getattr(self.spec, name) for name in names}
        return [f"model.{name}={as_typed(value)}" for name, value in needed.items() if value != getattr(spec, name)]

    def _adapted(self, name: str, spec: BackboneSpec) -> Tensor:
        if name == "mask_token":
            return torch.zeros(1, spec.dim)
        if name.startswith("local_norm."):
            return self.get(name.removeprefix("local_"))
        if name == "position_table":
            assert spec.table_grid is not None
            return resize_table(self.get(name).float(), (spec.table_grid, spec.table_grid), self.spec)
        return _with_channels(self.get(name).float(), spec.channels)


def changed_by(saved: Checkpoint) -> list[str]:
    """The `Model` plug-ins whose `export` its backbone has to go through."""
    return [name for name, about in saved.config.record.plugins.items() if about.get("exports")]


def load_network(saved: Checkpoint, prefix: str, weights: dict[str, Tensor]) -> None:
    saved.load_into({prefix + name: weight.detach() for name, weight in weights.items()})


def _with_channels(kernel: Tensor, channels: int) -> Tensor:
    """Each old channel's weights are shared out among new ones in turn, so a grey image gets the same response."""
    old, new = torch.arange(kernel.shape[1])[:, None], torch.arange(channels)
    shares = (new % len(old) == old if channels > len(old) else old % channels == new).float()
    return torch.einsum("dchw,cn->dnhw", kernel, shares / shares.sum(1, keepdim=True))


def streaming(stored: StoredBackbone, backbone: Backbone) -> Backbone:
    """`backbone`, from the meta device. A block holds its weights only while it runs, so 7B needs little memory."""
    names = {module: name for name, module in backbone.named_modules()}

    def fill(module: nn.Module, wanted: Callable[[str], bool], *unused: object) -> None:
        prefix = f"{names[module]}." * bool(names[module])
        own = [name for name in named_weights(module) if wanted(name)]
        module.load_state_dict({name: stored.get(prefix + name).float() for name in own}, strict=False, assign=True)

    def empty(module: nn.Module, *unused: object) -> None:
        module.to_empty(device="meta")
        return_freed_memory()

    inside = tuple(names[unit] + "." for unit in backbone.units())
    fill(backbone, lambda name: not name.startswith(inside))
    for unit in backbone.units():
        unit.register_forward_pre_hook(lambda module, inputs: fill(module, lambda name: True))
        unit.register_forward_hook(empty)
    return backbone.eval()
