"""What a step costs in work and memory, and how fast a GPU could do it at best."""

import resource

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.flop_counter import FlopCounterMode

from dinotrain.config.network import BackboneSpec, HeadSpec, NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.masks import expected_masked
from dinotrain.models.network import build_backbone
from dinotrain.models.noise import kept_count
from dinotrain.train.infra.gpus import GPUS, known_gpu


def peak_flops(device: torch.device, dtype: torch.dtype) -> float | None:
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    return bf16_peak(torch.cuda.get_device_name(device))


def bf16_peak(card: str) -> float | None:
    known = known_gpu(card)
    return GPUS[known].bf16_tflops * 1e12 or None if known else None


def peak_memory_mib(device: torch.device) -> float:
    """Since the process began: tensors on a GPU, resident memory on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def patch_tokens(config: Config) -> int:
    """In the student's crops of one image, on average."""
    if config.crops.sizes:
        return round(sum(share * patch_tokens(sized) for sized, share in config.by_size()))
    crops, patch = config.crops, config.model.patch_size
    return 2 * (crops.global_size // patch) ** 2 + crops.local_count * (crops.local_size // patch) ** 2


def flops_per_image(config: Config, frozen_teacher: NetworkSpec | None = None, teacher_share: float = 1) -> float:
    """Model FLOPs: the teacher's forward pass, and the student's forward and backward passes on the kept crops.

    They follow from the recipe alone: recomputation adds none, and a shortcut in the step takes none away. One of
    several students does only its `teacher_share` of the teacher's pass.
    """
    if config.crops.sizes:
        return sum(share * flops_per_image(sized, frozen_teacher, teacher_share) for sized, share in config.by_size())
    crops, images = config.crops, config.batch.micro
    student = NetworkSpec(config.model, config.heads)
    teacher = frozen_teacher or student
    masked = expected_masked(config.masks, 2 * images, (crops.global_size // config.model.patch_size) ** 2)

    def heads(network: NetworkSpec, cls_rows: int) -> float:
        flops = cls_rows * _head_flops(network.backbone.dim, network.heads.cls)
        if config.heads.for_patches and network.heads.for_patches:
            flops += masked * _head_flops(network.backbone.dim, network.heads.for_patches)
        return flops

    total = backbone_flops(teacher.backbone, 2 * images, crops.global_size, drops=False) + heads(teacher, 2 * images)
    total *= teacher_share
    total += 3 * heads(student, (2 + crops.local_count) * images)
    passes = 1 + backward_passes(config)
    for count, size in ((2, crops.global_size), (crops.local_count, crops.local_size)):
        total += passes * backbone_flops(config.model, count * images, size, drops=True) if count else 0
    if config.gram_size:
        total += backbone_flops(config.model, 2 * images, config.gram_size, drops=False)
    return total / images


def backward_passes(config: Config) -> float:
    """The backbone's backward pass in units of its forward pass: one for the tokens, and one for trained weights."""
    adapt, depth = config.adapt, config.model.blocks
    return (adapt.backward_blocks(depth) + (0 if adapt.lora_rank else adapt.last_blocks or depth)) / depth


def convolutional_cost(spec: BackboneSpec, size: int) -> tuple[int, int]:
    """The FLOPs of one crop's forward pass, and the values that it keeps for the backward pass."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.ndim == 4 and len(tensor) == 1:
            kept[id(tensor)] = tensor
        return tensor

    with torch.device("meta"):
        backbone = build_backbone(spec).eval()
        with FlopCounterMode(display=False) as counter, saved_tensors_hooks(keep, lambda tensor: tensor):
            backbone(torch.empty(1, spec.channels, size, size))
    return counter.get_total_flops(), sum(tensor.numel() for tensor in kept.values())


def backbone_flops(spec: BackboneSpec, crops: int, size: int, drops: bool) -> float:
    if not spec.has_attention:
        return crops * convolutional_cost(spec, size)[0]
    patches = (size // spec.patch_size) ** 2
    tokens = spec.prefix_tokens + patches
    kept = kept_count(crops, spec.drop_path) if drops and spec.drop_path_kind == "subset" else crops
    ffn_matrices = 2 if spec.ffn == "mlp" else 3
    per_token = spec.dim * (4 * spec.dim + ffn_matrices * spec.ffn_hidden + 2 * tokens)
    return 2 * (
        kept * tokens * spec.depth * per_token + crops * patches * spec.channels * spec.patch_size**2 * spec.dim
    )


def _head_flops(dim: int, head: HeadSpec) -> float:
    if not head.has_prototypes:
        return 2 * dim * head.bottleneck
    return 2 * (head.hidden * (dim + head.hidden + head.bottleneck) + head.bottleneck * head.prototypes)
