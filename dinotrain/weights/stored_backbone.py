"""`StoredBackbone`: a trained backbone from any source, whose tensors are read on demand."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.config.fields import Flag, flagged, format_value
from dinotrain.config.network import BackboneSpec
from dinotrain.config.reading import Reading
from dinotrain.distributed.dtensors import fill_from_whole
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import GetTensor
from dinotrain.interop.layouts.official_heads import head_shapes
from dinotrain.interop.layouts.specs import shapes_of
from dinotrain.models.adapters import merge_lora
from dinotrain.models.backbone import Backbone, named_weights
from dinotrain.models.modified import plain_weights
from dinotrain.models.positions import resize_table
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.runs.history import Origin
from dinotrain.weights.heads import StoredHeads
from dinotrain.weights.pixels import pixels_of_run

_PIXEL_FIELDS = ("mean", "std", "image_size", "unit_range", "standardises", "crop_rounds_down")
_DIGESTED_VECTORS = 8


@dataclass(frozen=True)
class StoredBackbone:
    spec: BackboneSpec
    mean: list[float]
    std: list[float]
    image_size: int
    step: int
    get: GetTensor  # by our name
    lineage: Sequence[Origin]  # the models that it came from; the last entry is this model
    checkpoint: Checkpoint | None = None  # set if the tensors lie in one, which must be verified before loading
    unit_range: bool | None = None  # as `data.unit_range`
    network: str = "ema"  # the network's name in `checkpoint`
    notes: Sequence[str] = ()  # tell the user which files and entries were used
    assumed: Mapping[str, str] = field(default_factory=dict)  # a phrase for each fact that no file states, by topic
    heads: StoredHeads | None = None
    standardises: bool = False  # as `data.standardise`
    has_lora: bool = False  # if so, only `get` gives the merged weights, and `checkpoint` holds the unmerged ones
    reading: Reading = field(default_factory=Reading)  # the reader settings for scans, slides and scenes in training
    crop_rounds_down: bool = False  # the test view's crop size is rounded down, as by the processor that we write

    @classmethod
    def in_checkpoint(cls, checkpoint: Checkpoint, network: str = "ema") -> "StoredBackbone":
        """`network` is the name in the checkpoint: `ema` or `student`."""
        if plugins := changed_by(checkpoint):
            raise UserError(
                f"the plug-in {plugins[0]!r} has changed the backbone in {checkpoint.path}, so only a resume or a fork "
                "can use that checkpoint; name the run's backbone/ or one of its snapshots/ instead"
            )
        config = checkpoint.config
        shapes = shapes_of(config.model)

        def get_backbone_tensor(name: str) -> Tensor:
            return _load_with_lora_merged(checkpoint, f"{network}.backbone.{name}", shapes[name])

        def get_head_tensor(name: str) -> Tensor:
            shape = head_shapes(config.model.dim, config.heads)[name]
            return _load_tensor(checkpoint, f"{network}.{name}", shape)

        # A head without prototypes maps to one teacher's features, and so serves no other run.
        heads = StoredHeads(config.heads, get_head_tensor) if config.heads.cls.has_prototypes else None
        origin = f"dinotrain's {config.name}"
        if network != "ema":
            origin += " (student)"
        return cls(
            config.model,
            step=checkpoint.step,
            get=get_backbone_tensor,
            lineage=[*checkpoint.lineage, Origin(origin, checkpoint.step)],
            checkpoint=checkpoint,
            network=network,
            heads=heads,
            has_lora=bool(config.adapt.lora_rank),
            **pixels_of_run(config, run_of(checkpoint.path).path),
        )

    @property
    def has_unit_range(self) -> bool:
        """Whether pixel values must lie from 0 to 1. By default they must in grey and RGB images."""
        if self.unit_range is None:
            return self.spec.channels in (1, 3)
        return self.unit_range

    def valid_size(self, size: int) -> int:
        """The nearest image size that this model can take."""
        multiple = self.spec.patch_size if self.spec.embeds_patches else 1
        return max(round(size / multiple) * multiple, self.spec.least_side)

    def digest(self) -> str:
        """Tells trained models apart by a few of their last tensors, which are quick to read even in a large model."""
        vectors = [name for name, shape in shapes_of(self.spec).items() if len(shape) == 1]
        digest = hashlib.sha256()
        for name in vectors[-_DIGESTED_VECTORS:]:
            digest.update(self.get(name).detach().float().numpy().tobytes())
        if self.spec.has_attention:
            # LoRA leaves every vector as it was, and changes the projections to queries and values.
            qkv = self.get(f"blocks.{self.spec.blocks - 1}.attn.qkv.weight").detach()
            query_and_value_rows = qkv[[0, -1]]
            # Older releases merged that update in float32, with other last bits. Rounding hides nearly all of that.
            digest.update(query_and_value_rows.bfloat16().float().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def checksum(self) -> str:
        """A digest of all weights that inference uses, in float32. It does not depend on the files' layout."""
        digest = hashlib.sha256()
        for name in sorted(shapes_of(self.spec)):
            if name == "mask_token" or name.startswith("local_norm."):
                continue
            values = self.get(name).detach().float() + 0.0  # The sum turns -0.0, which some layouts lose, into 0.0.
            if name.endswith("attn.qkv.bias") and self.spec.qkv_bias == "masked_key":
                values[self.spec.dim : 2 * self.spec.dim] = 0
            digest.update(values.contiguous().numpy().data)
        return digest.hexdigest()

    def pixel_entries(self) -> dict[str, Any]:
        """The description of this model's input, as it is stored in files."""
        entries = {name: getattr(self, name) for name in _PIXEL_FIELDS}
        return entries | {"reading": asdict(self.reading)}

    def with_pixel_entries(self, entries: Mapping[str, Any]) -> "StoredBackbone":
        """The fields that `entries` lacks keep their values."""
        changes = {name: entries[name] for name in _PIXEL_FIELDS if name in entries}
        if "reading" in entries:
            changes["reading"] = Reading(**entries["reading"])
        return replace(self, **changes)

    def why_no_standard_processor(self) -> str | None:
        """Why the preprocessing of transformers or timm would give this model wrong pixels. None if it would not."""
        if self.standardises:
            return "it wants each channel of each image normalised by its own mean and deviation"
        if any(self.reading.windows):
            return f"it wants scans through {self.reading.as_overrides()[0]}"
        if self.spec.channels != 3:
            return "its images are not RGB"
        if not self.has_unit_range:
            return "its values do not lie from 0 to 1"
        return None

    def remarks(self, name: str, *given_topics: str) -> list[str]:
        """The notes and assumptions as lines for the user, without the topics on which the user gave a value."""
        lines = [f"{name}: {note}" for note in self.notes]
        assumptions = [phrase for topic, phrase in self.assumed.items() if topic not in given_topics]
        if assumptions:
            lines.append(f"{name} does not describe itself fully, so dinotrain assumes {'; '.join(assumptions)}")
        return lines

    def with_table_grid(self, grid: int) -> "StoredBackbone":
        """The same model with its position table resized to `grid` patches a side."""
        spec = replace(self.spec, table_grid=grid)

        def get(name: str) -> Tensor:
            return self._adapt_tensor(name, spec) if name == "position_table" else self.get(name)

        return replace(self, spec=spec, get=get, checkpoint=None)

    def tensor_for(self, name: str, spec: BackboneSpec) -> Tensor:
        """A whole tensor for a backbone whose `spec` may differ from the stored one in the adaptable settings."""
        if shapes_of(self.spec).get(name) == shapes_of(spec)[name]:
            return self.get(name)
        return self._adapt_tensor(name, spec)

    def load_into(self, backbone: Backbone) -> None:
        """`backbone` may be sharded, and may differ from the stored one in the adaptable settings."""
        shapes = shapes_of(self.spec)
        weights = plain_weights(backbone)
        same_shape = {name: weight for name, weight in weights.items() if shapes.get(name) == weight.shape}
        if self.checkpoint and not self.has_lora:  # each rank can then read only its rows
            _load_shards(self.checkpoint, f"{self.network}.backbone.", same_shape)
        else:
            for name, weight in same_shape.items():
                fill_from_whole(weight, self.get(name))
        for name, weight in weights.items():
            if name not in same_shape:
                fill_from_whole(weight, self._adapt_tensor(name, backbone.spec))

    def load_heads_into(self, network: nn.Module) -> None:
        """Loads those heads of `network` that are stored. `network` may be sharded."""
        assert self.heads
        all_weights = named_weights(network)
        stored_names = head_shapes(self.spec.dim, self.heads.spec)
        weights = {name: all_weights[name] for name in stored_names if name in all_weights}
        if self.checkpoint and self.heads.spec.cls.has_prototypes:
            _load_shards(self.checkpoint, f"{self.network}.", weights)
            return
        for name, weight in weights.items():
            fill_from_whole(weight, self.heads.get(name))

    def misfits(self, spec: BackboneSpec) -> list[str]:
        """The overrides that `spec` needs before it can start from these weights."""
        free_settings = self._settings_that_may_differ(spec)
        overrides = []
        for setting in fields(spec):
            name = setting.name
            needed = getattr(self.spec, name)
            if name not in free_settings and self.spec.uses(name) and needed != getattr(spec, name):
                overrides.append(f"model.{name}={format_value(needed)}")
        return overrides

    def _settings_that_may_differ(self, spec: BackboneSpec) -> set[str]:
        names = set(flagged(BackboneSpec, Flag.TRAINING_ONLY | Flag.ADAPTABLE))
        names.update(self.assumed)
        if not spec.embeds_patches:
            names.add("patch_size")
        if (spec.layer_scale is None) == (self.spec.layer_scale is None):  # its value only initialises a tensor
            names.add("layer_scale")
        if spec.ffn_hidden == self.spec.ffn_hidden:
            names.update(("ffn_ratio", "ffn_align"))
        return names

    def _adapt_tensor(self, name: str, spec: BackboneSpec) -> Tensor:
        """Makes a tensor that `spec` needs, and that the stored backbone lacks or has in another shape."""
        if name == "mask_token":
            return torch.zeros(1, spec.dim)
        if name.startswith("local_norm."):
            return self.get(name.removeprefix("local_"))
        if name == "position_table":
            assert spec.table_grid is not None
            return resize_table(self.get(name).float(), (spec.table_grid, spec.table_grid), self.spec)
        return _adapt_channels(self.get(name).float(), spec.channels)  # only the first convolution is left


def changed_by(checkpoint: Checkpoint) -> list[str]:
    """The `Model` plug-ins whose `export` is needed to turn the checkpoint's backbone into a plain one."""
    return [name for name, record in checkpoint.config.record.plugins.items() if record.get("exports")]


def _load_tensor(checkpoint: Checkpoint, key: str, shape: Sequence[int]) -> Tensor:
    tensor = torch.empty(shape)
    checkpoint.load_into({key: tensor})
    return tensor


def _load_with_lora_merged(checkpoint: Checkpoint, key: str, shape: Sequence[int]) -> Tensor:
    weight = _load_tensor(checkpoint, key, shape)
    stored_shapes = checkpoint.index.shapes
    down_key = key.removesuffix("weight") + "lora_down"
    up_key = key.removesuffix("weight") + "lora_up"
    if down_key not in stored_shapes or up_key not in stored_shapes:
        return weight
    down = _load_tensor(checkpoint, down_key, stored_shapes[down_key])
    up = _load_tensor(checkpoint, up_key, stored_shapes[up_key])
    return merge_lora(weight, down, up, checkpoint.config.adapt.lora_scale)


def _load_shards(checkpoint: Checkpoint, prefix: str, weights: dict[str, Tensor]) -> None:
    checkpoint.load_into({prefix + name: weight.detach() for name, weight in weights.items()})


def _adapt_channels(kernel: Tensor, channels: int) -> Tensor:
    """Pairs old and new input channels cyclically, so that a grey image gets the same response as before.

    An old channel's weights are divided evenly among the new channels that it is paired with.
    """
    old_count = kernel.shape[1]
    old = torch.arange(old_count)[:, None]
    new = torch.arange(channels)
    is_paired = new % old_count == old if channels > old_count else old % channels == new  # [old, new]
    shares = is_paired.float() / is_paired.float().sum(1, keepdim=True)
    return torch.einsum("dchw,cn->dnhw", kernel, shares)
