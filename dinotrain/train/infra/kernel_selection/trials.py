"""The work on which two ways of computing are compared: one block, or one update. Both get the same random inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec, NetworkSpec
from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.config.schema.training import Config
from dinotrain.kernels.attention import build_layout
from dinotrain.models.block import Block
from dinotrain.models.network import Network
from dinotrain.models.noise import Noise, draw_noise, plan_branches, running_groups
from dinotrain.models.positions import rope_angles
from dinotrain.optim.mixed_precision import WorkingCopy
from dinotrain.optim.optimizer import Optimizer
from dinotrain.optim.schedules import StepValues
from dinotrain.train.infra.parallelize import prepare_block
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.torch_internals import tree_map_only

Trial = Callable[[], dict[str, Tensor]]  # does the work once, and returns its results by name
_MOST_BLOCKS = 4  # in an update
_VALUES = StepValues(0.1, 0.4, 0.9, 0, 0, 0, 0, False, False, False)  # large, so that every term shows


@dataclass(frozen=True)
class Shapes:
    student: BackboneSpec
    teacher: BackboneSpec
    crops: tuple[tuple[int, int], ...]  # in a micro-batch: (how many, side), the global ones first
    optim: OptimConfig
    trains: bool = True  # false: there is only the teacher's forward pass

    @classmethod
    def of(cls, config: Config, frozen_teacher: NetworkSpec | None) -> "Shapes":
        """Of a mix of sizes, the largest."""
        crops = max((own.crops for own, _ in config.by_size()), key=lambda one: (one.global_size, one.local_size))
        sizes = (2 * config.batch.micro, crops.global_size), (crops.local_count * config.batch.micro, crops.local_size)
        teacher = frozen_teacher.backbone if frozen_teacher else config.model
        return cls(config.model, teacher, tuple(size for size in sizes if size[0]), config.optim)


def block_trial(shapes: Shapes, runtime: Runtime) -> Trial:
    """The student's block forward and backward, and the teacher's forward."""
    roles = [(shapes.student, shapes.crops, True)] if shapes.trains else []
    roles.append((shapes.teacher, shapes.crops[:1], False))
    passes = [_block_pass(spec, crops, runtime, trains) for spec, crops, trains in roles if spec.has_attention]
    return lambda: {name: result for one in passes for name, result in one().items()}


def update_trial(shapes: Shapes, runtime: Runtime) -> Trial:
    """Clipping, the optimizer and the EMA, on about as many weights as a rank holds."""
    spec = replace(shapes.student, depth=min(-(-shapes.student.depth // runtime.shard_size), _MOST_BLOCKS))
    with torch.device("meta"):
        student, ema = Network(spec, None), Network(spec, None)
    torch.manual_seed(0)
    networks = {"student": _randomise(student, runtime), "EMA": _randomise(ema, runtime)}
    has_copies = runtime.world.size == 1 and runtime.dtype != torch.float32
    copies = {role: WorkingCopy(network, runtime.dtype) for role, network in networks.items() if has_copies}
    optimizer = Optimizer(student, shapes.optim, "adamw" in runtime.kernels)
    grads = {name: torch.randn_like(weight) for name, weight in optimizer.parameters.items()}
    is_finite = torch.ones((), dtype=torch.bool, device=runtime.device)
    results = optimizer.state()
    for name, moment in results.items():  # as in the middle of a run
        moment.uniform_(*{"steps": (5, 5), "square": (0, 1e-6), "mean": (-1e-3, 1e-3)}[name.partition(".")[0]])
    for role, network in networks.items():
        results |= dict(network.named_parameters(role))
        results |= {f"{role}.{name} in bf16": copy for name, copy in copies[role].copies.items()} if copies else {}

    def update() -> dict[str, Tensor]:
        for updates in (~is_finite, is_finite):  # the first must change nothing
            for name, weight in optimizer.parameters.items():
                weight.grad = grads[name]
            optimizer.step(_VALUES, updates, ema)
        for copy in copies.values():  # which casts, unless the update has
            copy.use()
            copy.put_away()
        return results

    return update


def _block_pass(spec: BackboneSpec, crops: tuple[tuple[int, int], ...], runtime: Runtime, trains: bool) -> Trial:
    spec, device = replace(spec, depth=1), runtime.device
    with torch.device("meta"):
        block = Block(spec)
    prepare_block(block, runtime, trains)
    torch.manual_seed(0)
    _randomise(block, runtime).to(runtime.dtype).requires_grad_(trains)

    grids = [(side // spec.patch_size,) * 2 for _, side in crops]
    groups = tuple((count, spec.prefix_tokens + (side // spec.patch_size) ** 2) for count, side in crops)
    noise = draw_noise(spec, [count for count, _ in crops], np.random.default_rng(0)) if trains else Noise()
    noise = tree_map_only(Tensor, lambda tensor: tensor.to(device), noise)
    layout = build_layout(running_groups(noise, groups), runtime.attention, device)
    angles = [rope_angles((rows, columns), spec, device) for rows, columns in grids if spec.position == "rope"]
    rope = [torch.stack([one.cos(), one.sin()], dim=1) for one in angles] or None
    (branches,), tokens = plan_branches(noise, groups, 1), sum(count * length for count, length in groups)
    x, grad = (torch.randn(tokens, spec.dim, device=device, dtype=runtime.dtype) for _ in range(2))
    inputs = {"the input": x.requires_grad_(trains), **dict(block.named_parameters())}

    def run() -> dict[str, Tensor]:
        with torch.set_grad_enabled(trains):
            out = block(x, layout, rope, branches, None)
        if not trains:
            return {"the teacher's output": out}
        grads = zip(inputs, torch.autograd.grad(out, list(inputs.values()), grad), strict=True)
        return {"the student's output": out.detach()} | {f"the gradient of {name}": one for name, one in grads}

    return run


@torch.no_grad()
def _randomise(module: nn.Module, runtime: Runtime) -> nn.Module:
    """Unlike initial weights, these make every branch as large as the residual stream, so that its errors show."""
    for name, weight in module.to_empty(device=runtime.device).named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1.25, 0.2)
    return module
