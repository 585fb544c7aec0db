"""Gives an encoder the trainer's compiled blocks, and the fast paths that pass the start-up check."""

from collections.abc import Callable
from dataclasses import replace

import torch

from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.inference.encoder import Encoder
from dinotrain.models.vit import ViT
from dinotrain.train.infra.flops import backbone_flops
from dinotrain.train.infra.kernel_selection.choice import choose_fast_paths
from dinotrain.train.infra.kernel_selection.trials import Shapes
from dinotrain.train.infra.parallelize import prepare_block
from dinotrain.train.infra.runtime import choose_runtime, compiler_obstacle
from dinotrain.utils.torch_internals import allow_graphs

# The check and the compiler take minutes. This is about a minute of an H100's work: 160,000 images for a ViT-L.
_FLOPS_WORTH_COMPILING = 2e16
_GRAPHS = 32  # for each size of image, an inner block and the last one; a ConvNeXt has blocks of four widths


def should_compile(encoder: Encoder, asked: bool | None, images: int, size: int) -> bool:
    """`images` are those of the whole job, so that neither a resume nor the number of ranks changes the rounding."""
    spec, obstacle = encoder.backbone.spec, compiler_obstacle(encoder.gpu)
    if spec.has_batch_norm:
        obstacle = f"the blocks of a {spec.kind} are never compiled"
    if asked and obstacle:
        raise UserError(f"compile=true, but {obstacle}")
    if asked is not None:
        return asked
    return not obstacle and backbone_flops(spec, images, size, drops=False) >= _FLOPS_WORTH_COMPILING


def compile_encoder(
    encoder: Encoder, world: World, batch: int, size: int, announce: Callable[[str], None], compute: ComputeConfig
) -> None:
    """Every rank calls it."""
    backbone = encoder.backbone
    precision = "bf16" if encoder.dtype == torch.bfloat16 else "float32"
    config = Config(model=backbone.spec, compute=replace(compute, precision=precision))
    runtime = replace(choose_runtime(config, World(), encoder.gpu), world=world, device=encoder.device)
    spec = replace(backbone.spec, layer_scale=None)  # the encoder has folded it into the weights
    shapes = Shapes(spec, spec, ((batch, size),), config.optim, trains=False)
    choice, reasons = choose_fast_paths(config, runtime, announce=announce, shapes=shapes)
    if choice:
        runtime = choice.applied_to(runtime)
    for line in reasons:
        announce(line)
    announce("the first batch compiles the blocks, which takes a minute or so; compile=false spares that")
    allow_graphs(_GRAPHS)
    if isinstance(backbone, ViT):
        backbone.use_attention(runtime.attention)
    for block in backbone.units():
        prepare_block(block, runtime, trains=False)
    encoder.compiled_batch = batch
