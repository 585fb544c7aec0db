"""The work on which the start-up check compares two runtimes: one block, or one optimizer update.

The weights and the inputs are random but seeded, so both runtimes get the same ones.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from dinotrain.config.block_cost import tokens_per_crop
from dinotrain.config.network import BackboneSpec, NetworkSpec
from dinotrain.config.schema.optimizer import OptimConfig
from dinotrain.config.schema.training import Config
from dinotrain.kernels.attention import build_packing
from dinotrain.models.block import Block
from dinotrain.models.drop_path import build_drop_paths, groups_after_drop_path
from dinotrain.models.network import Network
from dinotrain.models.positions import RopeTables, rope_angles
from dinotrain.models.randomness import ForwardRandomness, draw_randomness
from dinotrain.optim.mixed_precision import Bf16Weights
from dinotrain.optim.optimizer import Optimizer
from dinotrain.optim.schedules import StepValues
from dinotrain.train.infra.float8 import imitate_gathered_rows
from dinotrain.train.infra.parallelize import prepare_block
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.torch_internals import tree_map_only

Workload = Callable[[], dict[str, Tensor]]  # does the work once, and returns its results by name
CropCounts = tuple[tuple[int, int], ...]  # (number of crops, side in pixels) for each size, the global crops first

_MAX_UPDATED_BLOCKS = 4
_VALUES = StepValues(0.1, 0.4, 0.9, 0, 0, 0, 0, False, False, False)  # large, so that every term shows
# The ranges from which the optimizer's state is drawn, so that it looks as in the middle of a run.
_OPTIMIZER_STATE_RANGES = {"steps": (5, 5), "square": (0, 1e-6), "mean": (-1e-3, 1e-3)}


@dataclass(frozen=True)
class WorkloadShapes:
    student: BackboneSpec
    teacher: BackboneSpec
    crops: CropCounts  # of one micro-batch
    optim: OptimConfig
    trains: bool = True  # If False, there is only the teacher's forward pass.

    @classmethod
    def of(cls, config: Config, frozen_teacher: NetworkSpec | None) -> "WorkloadShapes":
        """The shapes of a training step. If the run mixes crop sizes, they are those of the largest."""
        all_crops = [sized.crops for sized, _ in config.by_size()]
        largest = max(all_crops, key=lambda crops: (crops.global_size, crops.local_size))
        counts = [(2 * config.batch.micro, largest.global_size)]
        if largest.local_count:
            counts.append((largest.local_count * config.batch.micro, largest.local_size))
        teacher = frozen_teacher.backbone if frozen_teacher else config.model
        return cls(config.model, teacher, tuple(counts), config.optim)


def block_workload(shapes: WorkloadShapes, runtime: Runtime) -> Workload:
    """The forward and backward pass of a student's block, and the forward pass of a teacher's block."""
    passes = []
    if shapes.trains and shapes.student.has_attention:
        passes.append(_block_pass(shapes.student, shapes.crops, runtime, trains=True))
    if shapes.teacher.has_attention:
        passes.append(_block_pass(shapes.teacher, shapes.crops[:1], runtime, trains=False))

    def run_passes() -> dict[str, Tensor]:
        results: dict[str, Tensor] = {}
        for run_pass in passes:
            results |= run_pass()
        return results

    return run_passes


def update_workload(shapes: WorkloadShapes, runtime: Runtime) -> Workload:
    """Clipping, the optimizer and the EMA, on about as many weights as one rank holds."""
    depth = min(math.ceil(shapes.student.depth / runtime.shard_size), _MAX_UPDATED_BLOCKS)
    spec = replace(shapes.student, depth=depth)
    with torch.device("meta"):
        student = Network(spec, None)
        ema = Network(spec, None)
    torch.manual_seed(0)
    networks = {"student": _randomise(student, runtime), "EMA": _randomise(ema, runtime)}
    bf16_weights = {}
    if runtime.world.size == 1 and runtime.dtype != torch.float32:
        bf16_weights = {role: Bf16Weights(network, runtime.dtype) for role, network in networks.items()}
    optimizer = Optimizer(student, shapes.optim, "adamw" in runtime.kernels)
    grads = {name: torch.randn_like(weight) for name, weight in optimizer.parameters.items()}
    is_finite = torch.ones((), dtype=torch.bool, device=runtime.device)

    # The results are the tensors that an update changes in place.
    results = optimizer.state()
    for name, state in results.items():
        state.uniform_(*_OPTIMIZER_STATE_RANGES[name.partition(".")[0]])
    for role, network in networks.items():
        results |= dict(network.named_parameters(role))
        if role in bf16_weights:
            results |= {f"{role}.{name} in bf16": copy for name, copy in bf16_weights[role].copies.items()}

    def update() -> dict[str, Tensor]:
        for updates in (~is_finite, is_finite):  # The first call stands for a skipped step, and must change nothing.
            for name, weight in optimizer.parameters.items():
                weight.grad = grads[name]
            optimizer.step(_VALUES, updates, ema)
        for copy in bf16_weights.values():  # This casts the weights, unless the update has already done so.
            copy.use()
            copy.put_away()
        return results

    return update


def _block_pass(spec: BackboneSpec, crops: CropCounts, runtime: Runtime, trains: bool) -> Workload:
    spec = replace(spec, depth=1)
    device = runtime.device
    with torch.device("meta"):
        block = Block(spec)
    prepare_block(block, runtime, trains)
    torch.manual_seed(0)
    _randomise(block, runtime).to(runtime.dtype).requires_grad_(trains)
    if runtime.shard_size > 1:
        imitate_gathered_rows(block)

    randomness = ForwardRandomness()
    if trains:
        randomness = draw_randomness(spec, [count for count, _ in crops], np.random.default_rng(0))
        randomness = tree_map_only(Tensor, lambda tensor: tensor.to(device), randomness)
    groups = tuple((count, tokens_per_crop(spec, side)) for count, side in crops)
    packing = build_packing(groups_after_drop_path(randomness, groups), runtime.attention, device)
    drop_paths = build_drop_paths(randomness, groups, depth=1)[0]
    rope = _rope_tables(spec, crops, device)

    tokens = sum(count * length for count, length in groups)
    x = torch.randn(tokens, spec.dim, device=device, dtype=runtime.dtype, requires_grad=trains)
    output_grad = torch.randn_like(x)
    inputs = {"the input": x, **dict(block.named_parameters())}

    def run() -> dict[str, Tensor]:
        with torch.set_grad_enabled(trains):
            output = block(x, packing, rope, drop_paths, None)
        if not trains:
            return {"the teacher's output": output}
        results = {"the student's output": output.detach()}
        grads = torch.autograd.grad(output, list(inputs.values()), output_grad)
        for name, grad in zip(inputs, grads, strict=True):
            results[f"the gradient of {name}"] = grad
        return results

    return run


def _rope_tables(spec: BackboneSpec, crops: CropCounts, device: torch.device) -> RopeTables | None:
    if spec.position != "rope":
        return None
    tables = []
    for _, side in crops:
        cells = side // spec.patch_size
        angles = rope_angles((cells, cells), spec, device)
        tables.append(torch.stack([angles.cos(), angles.sin()], dim=1))
    return tables


@torch.no_grad()
def _randomise(module: nn.Module, runtime: Runtime) -> nn.Module:
    """Unlike initial weights, these make every branch as large as the residual stream, so that its errors show."""
    for name, weight in module.to_empty(device=runtime.device).named_parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.normal_(0 if name.endswith("bias") else 1.25, 0.2)
    return module
