"""The settings of the optimizer. Its learning rate and weight decay are in `schedule.py`."""

from dataclasses import dataclass

from dinotrain.config import conditions
from dinotrain.config.fields import Flag, setting


@dataclass
class OptimConfig:
    betas: list[float] = setting(
        [0.9, 0.999], "AdamW's betas.", least=0, below=1, length=2, applies_when=conditions.ADAMW_OR_SGD
    )
    eps: float = setting(1e-8, "AdamW's epsilon.", above=0, applies_when=conditions.ADAMW)
    clip: float | None = setting(3.0, "Gradients are clipped to this norm; null: no clipping.", above=0, common=True)
    clip_scope: str = setting(
        "module",
        "Clip each `tensor` separately, or each `module`: the backbone and each head.",
        choices=("tensor", "module"),
        applies_when=conditions.CLIPPING,
    )
    layer_decay: float = setting(
        1.0,
        "Layer-wise learning rate decay: each block's rate divided by that of the next block.",
        above=0,
        most=1,
        common=True,
    )
    patch_embed_lr: float = setting(0.2, "Further factor on the patch embedding's learning rate.", least=0)
    freeze_mode: str = setting(
        "zero_lr",
        "How the prototypes are frozen. With `zero_lr` their gradient still enters Adam's moments and the clipping "
        "norm. With `drop_grad` it is dropped.",
        choices=("zero_lr", "drop_grad"),
    )
    name: str = setting(
        "adamw",
        "`adamw`, `sgd` or a plug-in. SGD takes the first beta as its momentum, and adds weight decay to the gradient.",
        flags=Flag.FIXED | Flag.CARRIED,
    )
