"""Gives an encoder the trainer's compiled blocks, and the fast paths that pass the start-up check."""

from collections.abc import Callable
from dataclasses import replace

import torch

from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.config.schema.training import Config
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.inference.encoder import Encoder
from dinotrain.train.infra.flops import backbone_flops
from dinotrain.train.infra.kernel_selection.choice import choose_fast_paths
from dinotrain.train.infra.kernel_selection.workloads import WorkloadShapes
from dinotrain.train.infra.parallelize import prepare_backbone
from dinotrain.train.infra.runtime import choose_runtime, compiler_obstacle
from dinotrain.utils.torch_internals import allow_graphs

# The check and the compiler take minutes. This is about a minute of an H100's work: 160,000 images for a ViT-L.
_FLOPS_WORTH_COMPILING = 2e16
_GRAPHS = 32  # Each image size needs graphs for an inner block and the last one, or for a ConvNeXt's four widths.


def should_compile(encoder: Encoder, asked: bool | None, images: int, size: int) -> bool:
    """Obey or refuse the setting `compile`. If that is null, compile only a job that is large enough to gain.

    `images` counts the whole job, so that neither a resume nor the number of ranks changes the rounding.
    """
    spec = encoder.backbone.spec
    obstacle = compiler_obstacle(encoder.gpu)
    if spec.has_batch_norm:
        obstacle = f"the blocks of a {spec.kind} are never compiled"
    if asked and obstacle:
        raise UserError(f"compile=true, but {obstacle}")
    if asked is not None:
        return asked
    return not obstacle and backbone_flops(spec, images, size) >= _FLOPS_WORTH_COMPILING


def compile_encoder(
    encoder: Encoder, world: World, batch: int, size: int, announce: Callable[[str], None], compute: ComputeConfig
) -> None:
    """Compile the blocks for batches of `batch` images with a side of `size` pixels. Every rank calls this."""
    backbone = encoder.backbone
    precision = "bf16" if encoder.dtype == torch.bfloat16 else "float32"
    config = Config(model=backbone.spec, compute=replace(compute, precision=precision))
    runtime = replace(choose_runtime(config, World(), encoder.gpu), world=world, device=encoder.device)
    spec = replace(backbone.spec, layer_scale=None)  # The encoder has folded LayerScale into the weights.
    shapes = WorkloadShapes(spec, spec, ((batch, size),), config.optim, trains=False)
    selection, reasons = choose_fast_paths(config, runtime, announce=announce, shapes=shapes)
    if selection:
        runtime = selection.applied_to(runtime)
    for line in reasons:
        announce(line)
    announce("the first batch compiles the blocks, which takes a minute or so; compile=false spares that")
    allow_graphs(_GRAPHS)
    prepare_backbone(backbone, runtime, trains=False)
    encoder.compiled_batch = batch
