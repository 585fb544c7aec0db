"""The settings that define a network's shape. They are stored beside its weights.

This module cannot move to `schema/`, because the backbones that users have pickled name its classes by this path.
"""

import math
from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import Flag, setting

NETWORK_HELP = "The network to take from `{}`: `teacher` (or the only one), `student`, or a prefix of tensor names."

_RESNET_SETTINGS = ("kind", "dim", "channels", "stages", "patch_size")
_CONVNEXT_SETTINGS = (*_RESNET_SETTINGS, "stage_widths", "norm_eps", "drop_path", "drop_path_kind")


@dataclass
class BackboneSpec:
    dim: int = setting(384, "Width of a token, or of the last stage.", least=1, most=65_536, flags=Flag.OF_MODEL_GROUP)
    depth: int = setting(12, "Number of blocks.", least=1, most=1024, flags=Flag.OF_MODEL_GROUP)
    heads: int = setting(6, "Number of attention heads.", least=1, most=4096, flags=Flag.OF_MODEL_GROUP)
    patch_size: int = setting(
        16,
        "Side of a patch in pixels.",
        least=1,
        most=1024,
        flags=Flag.FROM_TEACHER,
        without=Flag.PER_STUDENT,
        common=True,
    )
    channels: int = setting(
        3,
        "Number of channels of an image.",
        least=1,
        most=4096,
        flags=Flag.FROM_TEACHER | Flag.ADAPTABLE,
        without=Flag.PER_STUDENT,
    )
    ffn: str = setting("mlp", "Kind of feed-forward branch.", choices=("mlp", "swiglu"), flags=Flag.OF_MODEL_GROUP)
    ffn_ratio: float = setting(
        4.0,
        "Hidden width of the feed-forward branch, as a multiple of `dim`. SwiGLU uses two thirds of that.",
        above=0,
        most=256,
        flags=Flag.OF_MODEL_GROUP,
    )
    ffn_align: int = setting(
        8,
        "SwiGLU's hidden width is rounded up to a multiple of this.",
        least=1,
        most=65_536,
        flags=Flag.OF_MODEL_GROUP,
        applies_when=conditions.SWIGLU,
    )
    qkv_bias: str = setting(
        "full",
        "Bias of the query, key and value projections. `masked_key` holds the key's bias at zero.",
        choices=("full", "masked_key", "none"),
    )
    layer_scale: float | None = setting(None, "Initial value of LayerScale; null: no LayerScale.")
    norm_eps: float = setting(1e-6, "LayerNorm's epsilon.", above=0)
    registers: int = setting(0, "Number of register tokens.", least=0, most=4096)
    mask_token: bool = setting(
        True, "Whether there is a learned token that replaces masked patches.", flags=Flag.ADAPTABLE
    )
    token_std: float = setting(
        0.02,
        "Initial standard deviation of the CLS and register tokens.",
        least=0,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )
    local_norm: bool = setting(
        False, "Use a separate final norm for the CLS token of local crops.", flags=Flag.ADAPTABLE
    )
    position: str = setting(
        "rope",
        "Position encoding: rotary (`rope`), or a learned table of position embeddings (`table`).",
        choices=("rope", "table"),
    )
    table_grid: int | None = setting(
        None,
        "Side of the position table, in patches; null: that of the global crop.",
        least=1,
        most=4096,
        flags=Flag.ADAPTABLE,
    )
    table_offset: float = setting(
        0.1, "Added to the target side when the position table is interpolated.", least=0, below=1, flags=Flag.ADAPTABLE
    )
    table_antialias: bool = setting(False, "Antialias when the position table is interpolated.", flags=Flag.ADAPTABLE)
    rope_base: float = setting(100.0, "Base of RoPE's periods.", above=0)
    rope_rescale: float = setting(
        1.0,
        "RoPE augmentation: the student's coordinates are scaled up or down by at most this factor.",
        least=1,
        most=1000,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )
    drop_path: float = setting(
        0.0,
        "Rate of stochastic depth (drop path) in the student.",
        least=0,
        below=1,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
        common=True,
    )
    drop_path_kind: str = setting(
        "subset",
        "`subset`: every block runs on a fixed share of the crops. `bernoulli`: each crop is dropped independently, "
        "at a rate that rises with depth.",
        choices=("subset", "bernoulli"),
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
        applies_when=conditions.DROP_PATH,
    )
    kind: str = setting(
        "vit",
        "The architecture. ConvNeXt and ResNet read only `dim`, `channels`, `stages` and `patch_size`, which is the "
        "grid of their patch features. ConvNeXt also reads `stage_widths`, `norm_eps` and the drop path settings.",
        choices=("vit", "convnext", "resnet"),
        flags=Flag.OF_MODEL_GROUP,
    )
    stages: list[int] = setting(
        [], "Blocks in each stage of a ConvNeXt or ResNet.", least=1, most=1024, flags=Flag.OF_MODEL_GROUP
    )
    stage_widths: list[int] | None = setting(
        None,
        "Width of each stage of a ConvNeXt; null: each is twice the one before, and the last is `dim`.",
        least=1,
        most=65_536,
        flags=Flag.OF_MODEL_GROUP,
    )
    rope_shift: float = setting(
        0.0,
        "RoPE augmentation: the student's coordinates, which span -1 to 1, are shifted by at most this along each "
        "axis.",
        least=0,
        most=1000,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )
    rope_jitter: float = setting(
        1.0,
        "RoPE augmentation: each axis is separately scaled up or down by at most this factor.",
        least=1,
        most=1000,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )

    def uses(self, name: str) -> bool:
        """Whether this architecture reads the setting `name`."""
        if self.kind == "resnet":
            return name in _RESNET_SETTINGS
        if self.kind == "convnext":
            return name in _CONVNEXT_SETTINGS
        other_encoding = "rope_" if self.has_table else "table_"
        return not name.startswith(("stage", other_encoding))

    @property
    def has_attention(self) -> bool:
        """Such a backbone has tokens, and so a mask token, positions and attention heads."""
        return self.kind == "vit"

    @property
    def embeds_patches(self) -> bool:
        """If not, `patch_size` is only the grid that the last feature map is resized to."""
        return self.kind == "vit"

    @property
    def has_batch_norm(self) -> bool:
        """Such a backbone keeps running statistics, and its blocks run collectives."""
        return self.kind == "resnet"

    @property
    def has_table(self) -> bool:
        return self.has_attention and self.position == "table"

    @property
    def blocks(self) -> int:
        return self.depth if self.has_attention else sum(self.stages)

    @property
    def widths(self) -> list[int]:
        """The width of each stage of a ConvNeXt or ResNet."""
        return self.stage_widths or [self.dim // 2**stage for stage in reversed(range(len(self.stages)))]

    @property
    def stride(self) -> int:
        """Input pixels per position of the last feature map, along one side."""
        return self.patch_size if self.embeds_patches else 2 ** (len(self.stages) + 1)

    @property
    def least_side(self) -> int:
        """The side of the smallest image that the backbone can take."""
        return self.patch_size if self.kind == "resnet" else max(self.patch_size, self.stride)

    @property
    def ffn_hidden(self) -> int:
        hidden = int(self.dim * self.ffn_ratio)
        if self.ffn == "mlp":
            return hidden
        swiglu_hidden = hidden * 2 // 3
        return math.ceil(swiglu_hidden / self.ffn_align) * self.ffn_align

    @property
    def prefix_tokens(self) -> int:
        """The CLS token and the registers, which come before the patches."""
        return 1 + self.registers


@dataclass
class HeadSpec:
    hidden: int = setting(
        2048, "Hidden width of the head's MLP.", least=1, most=2**18, applies_when=conditions.PROTOTYPE_LOSS
    )
    bottleneck: int = setting(
        256,
        "Width of the normalised vector that is multiplied with the prototypes.",
        least=1,
        most=65_536,
        applies_when=conditions.HEADS,
    )
    prototypes: int = setting(
        65536,
        "Number of prototypes, which is the head's output dimension; 0: about one for 16 images, but from 128 to "
        "65,536.",
        least=0,
        most=2**24,
        applies_when=conditions.PROTOTYPE_LOSS,
    )
    last_layer: str = setting(
        "plain",
        "The prototypes are unconstrained (`plain`), weight-normalised (`unit`), or weight-normalised with a trained "
        "gain (`gain`). With `linear` the whole head is one linear layer with `bottleneck` outputs, for "
        "`distill.loss=features`. With `none` there is no head and no teacher, and `neighbours.weight` gives the loss.",
        choices=("plain", "unit", "gain", "linear", "none"),
    )

    @property
    def has_prototypes(self) -> bool:
        return self.last_layer not in ("linear", "none")

    @property
    def exists(self) -> bool:
        return self.last_layer != "none"


@dataclass
class HeadsSpec:
    cls: HeadSpec = setting(HeadSpec(), "The head on CLS tokens.", common_parts=("prototypes",))
    patch: HeadSpec = setting(
        HeadSpec(),
        "The head on patch tokens, where `heads.patch_mode=separate`.",
        applies_when=conditions.SEPARATE_PATCH_HEAD,
        common_parts=("prototypes",),
    )
    patch_mode: str = setting(
        "separate",
        "Patch tokens have their own head (`separate`), use the CLS head (`shared`), or have no iBOT loss (`none`).",
        choices=("separate", "shared", "none"),
        without=Flag.PER_STUDENT,
    )

    @property
    def for_patches(self) -> HeadSpec | None:
        return {"separate": self.patch, "shared": self.cls, "none": None}[self.patch_mode]


@dataclass
class AdaptConfig:
    last_blocks: int | None = setting(
        None, "Train only this many of the last blocks, and the final norm; null: all blocks.", least=1
    )
    lora_rank: int | None = setting(
        None, "Freeze those blocks, and train LoRA updates of this rank instead.", least=1, most=4096
    )
    lora_alpha: float | None = setting(
        None, "A LoRA update is scaled by this divided by its rank; null: by 1.", above=0, applies_when=conditions.LORA
    )
    lora_layers: str = setting(
        "attention",
        "The linear layers that get a LoRA update.",
        choices=("attention", "all"),
        applies_when=conditions.LORA,
    )
    patch_embed: bool = setting(
        False,
        "Train the patch embedding even where the backbone is frozen, also during `schedule.backbone_freeze`.",
        applies_when=conditions.FROZEN_BLOCKS,
    )

    @property
    def freezes(self) -> bool:
        """Whether some of the backbone stays frozen for the whole run."""
        return bool(self.last_blocks or self.lora_rank)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 1.0

    def backward_blocks(self, depth: int) -> int:
        """How many blocks a gradient passes through."""
        return depth if self.patch_embed else self.last_blocks or depth


@dataclass
class NetworkSpec:
    backbone: BackboneSpec = setting(BackboneSpec(), "The backbone.")
    heads: HeadsSpec = setting(HeadsSpec(), "The projection heads.")
