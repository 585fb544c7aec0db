"""The figures behind throughput and MFU: a step's FLOPs and tokens, the GPU's peak rate, and the peak memory."""

import resource
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from dinotrain.config.block_cost import block_cost, crops_after_drop_path
from dinotrain.config.network import BackboneSpec, HeadSpec, NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.masks import expected_masked
from dinotrain.models.network import build_backbone
from dinotrain.train.infra.gpus import GPUS, known_gpu


class ConvolutionalCost(NamedTuple):
    flops: int
    saved_values: int  # the activations that are kept for the backward pass


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    """Return the FLOP/s against which MFU is measured, or None unless this is bf16 on a known GPU."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    name = known_gpu(torch.cuda.get_device_name(device))
    if name is None or not GPUS[name].bf16_tflops:
        return None
    return GPUS[name].bf16_tflops * 1e12


def peak_memory_mib(device: torch.device) -> float:
    """Return the peak since the process began: of the tensors on a GPU, or of the resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def patch_tokens(config: Config) -> int:
    """Return the mean number of patches in the student's crops of one image."""
    if config.crops.sizes:
        return round(sum(share * patch_tokens(sized) for sized, share in config.by_size()))
    return sum(count * (side // config.model.patch_size) ** 2 for count, side in student_crops(config, images=1))


def student_crops(config: Config, images: int) -> list[tuple[int, int]]:
    """Return (number of crops, side in pixels) for the global crops of so many images, and for any local ones."""
    crops = [(2 * images, config.crops.global_size)]
    if config.crops.local_count:
        crops.append((config.crops.local_count * images, config.crops.local_size))
    return crops


def global_crop_patches(config: Config) -> int:
    return (config.crops.global_size // config.model.patch_size) ** 2


def flops_per_image(config: Config, frozen_teacher: NetworkSpec | None = None, teacher_share: float = 1) -> float:
    """Return the model FLOPs: the teacher's forward pass, and the student's two passes on the crops that it keeps.

    They follow from the recipe alone. Activation checkpointing adds none, and a shortcut in the step takes none away.
    Each of several students does only its `teacher_share` of the teacher's pass.
    """
    if config.crops.sizes:
        return sum(share * flops_per_image(sized, frozen_teacher, teacher_share) for sized, share in config.by_size())
    images = config.batch.micro
    global_crops = 2 * images
    student = NetworkSpec(config.model, config.heads)
    teacher = frozen_teacher or student
    masked_patches = expected_masked(config.masks, global_crops, global_crop_patches(config))

    def heads_flops(network: NetworkSpec, cls_rows: int) -> float:
        flops = cls_rows * _head_flops(network.backbone.dim, network.heads.cls)
        if config.heads.for_patches and network.heads.for_patches:
            flops += masked_patches * _head_flops(network.backbone.dim, network.heads.for_patches)
        return flops

    teacher_flops = backbone_flops(teacher.backbone, global_crops, config.crops.global_size)
    teacher_flops += heads_flops(teacher, global_crops)
    total = teacher_share * teacher_flops if config.heads.cls.exists else 0  # Without heads there is no teacher.
    # A backward pass through the heads costs two forward passes.
    total += 3 * heads_flops(student, global_crops + config.crops.local_count * images)
    for count, side in student_crops(config, images):
        total += (1 + backward_passes(config)) * backbone_flops(config.model, count, side, with_drop_path=True)
    if config.gram_size:
        total += backbone_flops(config.model, global_crops, config.gram_size)
    return total / images


def backward_passes(config: Config) -> float:
    """Return the cost of the backbone's backward pass, as a multiple of its forward pass.

    A block costs one forward pass for the gradient of its input, and one more if its weights are trained.
    """
    adapt = config.adapt
    depth = config.model.blocks
    trained_blocks = 0 if adapt.lora_rank else (adapt.last_blocks or depth)
    return (adapt.backward_blocks(depth) + trained_blocks) / depth


def backbone_flops(spec: BackboneSpec, crops: int, side: int, with_drop_path: bool = False) -> float:
    """Return the FLOPs of a forward pass over so many square crops."""
    if not spec.has_attention:
        return crops * convolutional_cost(spec, side).flops
    block_inputs = [(crops, side)]
    if with_drop_path:
        block_inputs = crops_after_drop_path(spec, block_inputs)
    patches = crops * (side // spec.patch_size) ** 2
    embedding_flops = 2 * patches * spec.channels * spec.patch_size**2 * spec.dim
    return spec.depth * block_cost(spec, block_inputs).flops + embedding_flops


def convolutional_cost(spec: BackboneSpec, side: int) -> ConvolutionalCost:
    """Count one crop's forward pass through a ConvNeXt or a ResNet, by running it on the meta device."""
    saved_maps: dict[int, Tensor] = {}

    def record_saved(tensor: Tensor) -> Tensor:
        if tensor.ndim == 4 and len(tensor) == 1:  # a feature map, and not a weight
            saved_maps[id(tensor)] = tensor
        return tensor

    with torch.device("meta"):
        backbone = build_backbone(spec).eval()
        with FlopCounterMode(display=False) as counter, saved_tensors_hooks(record_saved, lambda tensor: tensor):
            backbone(torch.empty(1, spec.channels, side, side))
    return ConvolutionalCost(counter.get_total_flops(), sum(tensor.numel() for tensor in saved_maps.values()))


def _head_flops(dim: int, head: HeadSpec) -> float:
    """Return the FLOPs of a head's forward pass for one token."""
    if not head.exists:
        return 0
    if not head.has_prototypes:
        return 2 * dim * head.bottleneck
    return 2 * (head.hidden * (dim + head.hidden + head.bottleneck) + head.bottleneck * head.prototypes)
