"""The settings that define a network's shape. They are stored beside its weights."""

from dataclasses import dataclass

from dinotrain.config.fields import Flag, setting

NETWORK_HELP = "Which network of `{}`: `teacher` (or the only one), `student`, or a prefix of the tensors' names."


@dataclass
class BackboneSpec:
    dim: int = setting(384, "Width of a token, or of the last stage.", least=1, most=65_536, flags=Flag.OF_MODEL_GROUP)
    depth: int = setting(12, "Number of blocks.", least=1, most=1024, flags=Flag.OF_MODEL_GROUP)
    heads: int = setting(6, "Number of attention heads.", least=1, most=4096, flags=Flag.OF_MODEL_GROUP)
    patch_size: int = setting(
        16, "Side of a patch in pixels.", least=1, most=1024, flags=Flag.FROM_TEACHER, without=Flag.PER_STUDENT
    )
    channels: int = setting(
        3,
        "Channels of an image.",
        least=1,
        most=4096,
        flags=Flag.FROM_TEACHER | Flag.ADAPTABLE,
        without=Flag.PER_STUDENT,
    )
    ffn: str = setting("mlp", "Kind of feed-forward branch.", choices=("mlp", "swiglu"), flags=Flag.OF_MODEL_GROUP)
    ffn_ratio: float = setting(
        4.0, "Hidden width over `dim`; SwiGLU takes two thirds of it.", above=0, most=256, flags=Flag.OF_MODEL_GROUP
    )
    ffn_align: int = setting(
        8, "SwiGLU's hidden width is rounded up to a multiple of this.", least=1, most=65_536, flags=Flag.OF_MODEL_GROUP
    )
    qkv_bias: str = setting("full", "Bias of queries, keys and values.", choices=("full", "masked_key", "none"))
    layer_scale: float | None = setting(None, "Starting value of LayerScale; null leaves it out.")
    norm_eps: float = setting(1e-6, "LayerNorm's epsilon.", above=0)
    registers: int = setting(0, "Number of register tokens.", least=0, most=4096)
    mask_token: bool = setting(True, "Whether there is a token to stand for masked patches.", flags=Flag.ADAPTABLE)
    token_std: float = setting(
        0.02,
        "Starting deviation of the CLS and register tokens.",
        least=0,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )
    local_norm: bool = setting(
        False, "Give the CLS token of local crops a final norm of its own.", flags=Flag.ADAPTABLE
    )
    position: str = setting("rope", "How patches know their place.", choices=("rope", "table"))
    table_grid: int | None = setting(
        None, "Side of the position table; null fits the global crop.", least=1, most=4096, flags=Flag.ADAPTABLE
    )
    table_offset: float = setting(
        0.1, "Added to the target side when the table is resized.", least=0, below=1, flags=Flag.ADAPTABLE
    )
    table_antialias: bool = setting(False, "Antialias when the table is resized.", flags=Flag.ADAPTABLE)
    rope_base: float = setting(100.0, "Base of RoPE's periods.", above=0)
    rope_rescale: float = setting(
        1.0,
        "The student's coordinates are scaled by up to this factor, or 1/it.",
        least=1,
        most=1000,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )
    drop_path: float = setting(
        0.0, "Rate of stochastic depth in the student.", least=0, below=1, flags=Flag.TRAINING_ONLY, without=Flag.FIXED
    )
    drop_path_kind: str = setting(
        "subset",
        "`subset`: every block runs a fixed share of the crops. `bernoulli`: crops drop out one by one, at a rate "
        "that rises with depth.",
        choices=("subset", "bernoulli"),
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )
    kind: str = setting(
        "vit",
        "ConvNeXt and ResNet read only `dim`, `channels`, the two settings below, `patch_size` as the grid of their "
        "patch features, and (ConvNeXt) `norm_eps` and stochastic depth.",
        choices=("vit", "convnext", "resnet"),
        flags=Flag.OF_MODEL_GROUP,
    )
    stages: list[int] = setting(
        [], "Blocks in each stage of a ConvNeXt or ResNet.", least=1, most=1024, flags=Flag.OF_MODEL_GROUP
    )
    stage_widths: list[int] | None = setting(
        None, "A ConvNeXt's widths; null: they double up to `dim`.", least=1, most=65_536, flags=Flag.OF_MODEL_GROUP
    )
    rope_shift: float = setting(
        0.0,
        "The student's coordinates, which span -1 to 1, are shifted by up to this along each axis.",
        least=0,
        most=1000,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )
    rope_jitter: float = setting(
        1.0,
        "Each of their axes is scaled on its own by up to this factor, or 1/it.",
        least=1,
        most=1000,
        flags=Flag.TRAINING_ONLY,
        without=Flag.FIXED,
    )

    def uses(self, name: str) -> bool:
        if self.kind == "vit":
            return not name.startswith(("stage", "rope_" if self.has_table else "table_"))
        own = ("stage_widths", "norm_eps", "drop_path", "drop_path_kind") if self.kind == "convnext" else ()
        return name in ("kind", "dim", "channels", "stages", "patch_size", *own)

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
        """It keeps running statistics, and its blocks hold collectives."""
        return self.kind == "resnet"

    @property
    def has_table(self) -> bool:
        return self.has_attention and self.position == "table"

    @property
    def blocks(self) -> int:
        return self.depth if self.has_attention else sum(self.stages)

    @property
    def widths(self) -> list[int]:
        return self.stage_widths or [self.dim >> stage for stage in reversed(range(len(self.stages)))]

    @property
    def stride(self) -> int:
        return self.patch_size if self.embeds_patches else 2 << len(self.stages)

    @property
    def least_side(self) -> int:
        return self.patch_size if self.kind == "resnet" else max(self.patch_size, self.stride)

    @property
    def ffn_hidden(self) -> int:
        hidden = int(self.dim * self.ffn_ratio)
        if self.ffn == "mlp":
            return hidden
        return -(-(hidden * 2 // 3) // self.ffn_align) * self.ffn_align

    @property
    def prefix_tokens(self) -> int:
        return 1 + self.registers


@dataclass
class HeadSpec:
    hidden: int = setting(2048, "Hidden width.", least=1, most=2**18)
    bottleneck: int = setting(256, "Width of the normalised vector that meets the prototypes.", least=1, most=65_536)
    prototypes: int = setting(65536, "Number of prototypes.", least=2, most=2**24)
    last_layer: str = setting(
        "plain",
        "Prototypes as free rows (`plain`), of length 1 (`unit`), or of length 1 times a trained gain (`gain`). "
        "With `linear` the whole head is one map to `bottleneck` features, for `distill.loss=features`.",
        choices=("plain", "unit", "gain", "linear"),
    )

    @property
    def has_prototypes(self) -> bool:
        return self.last_layer != "linear"


@dataclass
class HeadsSpec:
    cls: HeadSpec = setting(HeadSpec(), "The head on CLS tokens.")
    patch: HeadSpec = setting(HeadSpec(), "The head on patch tokens, where `heads.patch_mode=separate`.")
    patch_mode: str = setting(
        "separate",
        "Whether patches have a head of their own, use the CLS head, or enter no loss.",
        choices=("separate", "shared", "none"),
        without=Flag.PER_STUDENT,
    )

    @property
    def for_patches(self) -> HeadSpec | None:
        return {"separate": self.patch, "shared": self.cls, "none": None}[self.patch_mode]


@dataclass
class AdaptConfig:
    last_blocks: int | None = setting(None, "Only so many top blocks and the final norm learn; null: all.", least=1)
    lora_rank: int | None = setting(
        None, "Those blocks stay frozen, and learn updates of this rank (LoRA).", least=1, most=4096
    )
    lora_alpha: float | None = setting(None, "An update is scaled by this over its rank; null: by 1.", above=0)
    lora_layers: str = setting("attention", "The linear maps that get one.", choices=("attention", "all"))
    patch_embed: bool = setting(
        False, "The patch embedding learns, even with the above, and already while only the heads do."
    )

    @property
    def freezes(self) -> bool:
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
    heads: HeadsSpec = setting(HeadsSpec(), "Its heads.")
