"""Estimates the FLOPs and the memory traffic of one rank's step.

The constants are fitted to the operator traces of `make gpu-compile`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dinotrain.config.block_cost import block_cost, block_weights, crops_after_drop_path, ffn_up_width
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.masks import expected_masked
from dinotrain.train.infra.flops import (
    backward_passes,
    convolutional_cost,
    flops_per_image,
    global_crop_patches,
    student_crops,
)
from dinotrain.train.infra.memory import MemoryEstimate
from dinotrain.train.infra.runtime import Runtime


class _BlockTraffic(NamedTuple):
    """How many values one pass of a compiled block moves outside its products. One in float8 counts as a half."""

    per_channel: float  # of each token's `dim` channels
    per_up_channel: float  # of the channels that the feed-forward network's first layer gives each token
    per_hidden_channel: float  # of the channels that its second layer takes
    per_weight: float

    def values(self, spec: BackboneSpec, tokens: float) -> float:
        per_token = self.per_channel * spec.dim
        per_token += self.per_up_channel * ffn_up_width(spec)
        per_token += self.per_hidden_channel * spec.ffn_hidden
        return tokens * per_token + self.per_weight * block_weights(spec)


class _TrafficByPass(NamedTuple):
    without_gradients: _BlockTraffic
    forward: _BlockTraffic
    backward: _BlockTraffic


_WITHOUT_FLOAT8 = _TrafficByPass(
    without_gradients=_BlockTraffic(10, 1, 1, 0.7),
    forward=_BlockTraffic(14.7, 1, 1, 0.85),
    backward=_BlockTraffic(19.5, 2, 1, 1.2),
)
_WITH_FLOAT8_KERNELS = _TrafficByPass(
    without_gradients=_BlockTraffic(13.3, 1, 0.5, 0),
    forward=_BlockTraffic(15.2, 1, 0.5, 0),
    backward=_BlockTraffic(35.5, 3, 2.5, 1.5),
)
_EAGER_TRAFFIC_FACTOR = 2  # assumed, because only the compiled step is traced
_ATTENTION_BACKWARD_FACTOR = 2.5  # the FLOPs of attention's backward pass, as a multiple of its forward pass
_CONVOLUTIONAL_PASSES = 8  # over each value that a ConvNeXt or a ResNet keeps for the backward pass

# The following are bytes.
_TORCHAO_FORWARD = 5  # for torchao's layers to scale and cast one value of a product's factor
_TORCHAO_BACKWARD = 6
_WEIGHT_CAST = 3  # for our float8 layers to cast a weight that is not sharded
_GRADIENT_COPY = 6  # in FSDP, for each weight and micro-batch
_SINGLE_RANK_COPIES = 6  # for each weight, in mixed precision
_UPDATE = 44  # for each weight, in the optimizer and the EMA
_PER_PIXEL = 26  # in the augmentation
_PER_LOGIT = 15  # in the targets and the loss


@dataclass
class StepWork:
    block_flops: float = 0  # in the blocks' linear layers
    attention_flops: float = 0
    other_flops: float = 0  # in the patch embedding, the heads and any convolutions
    bytes_moved: float = 0  # outside those products

    @property
    def flops(self) -> float:
        return self.block_flops + self.attention_flops + self.other_flops

    def add(self, other: "StepWork", times: float = 1) -> None:
        self.block_flops += times * other.block_flops
        self.attention_flops += times * other.attention_flops
        self.other_flops += times * other.other_flops
        self.bytes_moved += times * other.bytes_moved


class _Passes(NamedTuple):
    """What a backbone does beyond one forward pass. The default is a teacher, which does nothing more."""

    trains: bool = False
    backward_cost: float = 0  # as a multiple of the forward pass
    backward_share: float = 0  # the share of the blocks that the backward pass reaches
    repeated_products: int = 0  # 1 if activation checkpointing computes the products again
    repeated_elementwise: int = 0  # 1 if it computes the other operators again


def step_work(estimate: MemoryEstimate, teacher_share: float = 1) -> StepWork:
    """Return the work of one step, averaged over the run's crop sizes."""
    runtime = estimate.runtime
    work = StepWork()
    for sized, share in estimate.recipe.by_size():
        work.add(_micro_batch_work(estimate, sized, teacher_share), times=estimate.micro_batches * share)

    bytes_per_weight = _UPDATE / runtime.shard_size
    if runtime.world.size > 1:
        bytes_per_weight += _GRADIENT_COPY * estimate.micro_batches
        work.bytes_moved += 2 * estimate.gathered_in_a_step()  # FSDP copies the weights out of the gathered buffer.
    elif runtime.uses_fsdp:
        bytes_per_weight += _SINGLE_RANK_COPIES
    work.bytes_moved += estimate.student.total * bytes_per_weight
    return work


def _micro_batch_work(estimate: MemoryEstimate, config: Config, teacher_share: float) -> StepWork:
    images = config.batch.micro
    model = config.model
    runtime = estimate.runtime
    student_passes = _Passes(
        trains=True,
        backward_cost=backward_passes(config),
        backward_share=config.adapt.backward_blocks(model.depth) / model.depth,
        repeated_products=int(runtime.activation_checkpointing == "full"),
        repeated_elementwise=int(runtime.activation_checkpointing != "none"),
    )

    # All model FLOPs start as `other_flops`. Each transformer then moves those of its blocks to their own kinds.
    work = StepWork(other_flops=images * flops_per_image(config, estimate.frozen_teacher, teacher_share))
    kept_crops = crops_after_drop_path(model, student_crops(config, images))
    work.add(_backbone_work(model, kept_crops, student_passes, estimate))
    teacher_crops = [(2 * images * teacher_share, config.crops.global_size)]
    if config.heads.cls.exists:  # Without heads there is no teacher.
        work.add(_backbone_work(estimate.teacher_spec, teacher_crops, _Passes(), estimate))
    if config.gram_size:
        work.add(_backbone_work(model, [(2 * images, config.gram_size)], _Passes(), estimate))
    work.bytes_moved += _PER_LOGIT * _count_logits(config)
    work.bytes_moved += _PER_PIXEL * images * model.channels * config.pixels_per_image
    return work


def _backbone_work(
    spec: BackboneSpec, crops: Sequence[tuple[float, int]], passes: _Passes, estimate: MemoryEstimate
) -> StepWork:
    """`crops` has one (number of crops, side in pixels) for each crop size."""
    if not spec.has_attention:
        return _convolutional_work(spec, crops, passes, estimate.runtime)
    cost = block_cost(spec, crops)
    linear_passes = 1 + passes.backward_cost + passes.repeated_products * passes.backward_share
    attention_passes = 1 + (_ATTENTION_BACKWARD_FACTOR + passes.repeated_products) * passes.backward_share
    return StepWork(
        block_flops=spec.depth * cost.linear_flops * linear_passes,
        attention_flops=spec.depth * cost.attention_flops * attention_passes,
        other_flops=-spec.depth * cost.flops * (1 + passes.backward_cost),
        bytes_moved=spec.depth * _block_bytes(spec, cost.tokens, passes, estimate),
    )


def _block_bytes(spec: BackboneSpec, tokens: float, passes: _Passes, estimate: MemoryEstimate) -> float:
    """Return the bytes that an average block moves outside its products."""
    runtime = estimate.runtime
    traffic = _WITH_FLOAT8_KERNELS if estimate.has_float8_kernels else _WITHOUT_FLOAT8
    forward_passes = 1 + passes.repeated_elementwise
    with_backward = forward_passes * traffic.forward.values(spec, tokens) + traffic.backward.values(spec, tokens)
    without_backward = traffic.without_gradients.values(spec, tokens)
    values = passes.backward_share * with_backward + (1 - passes.backward_share) * without_backward
    moved = _bytes_per_value(runtime) * values
    if estimate.has_float8_kernels:
        if runtime.shard_size == 1:
            moved += _WEIGHT_CAST * block_weights(spec) * forward_passes
    elif runtime.float8:
        # These are the inputs, the outputs and the weights of the four linear layers.
        inputs = tokens * (3 * spec.dim + spec.ffn_hidden)
        outputs = tokens * (5 * spec.dim + ffn_up_width(spec))
        weights = block_weights(spec)
        moved += _TORCHAO_FORWARD * (inputs + weights) * forward_passes
        if passes.trains:
            moved += _TORCHAO_BACKWARD * (inputs + outputs + weights)
    return moved


def _convolutional_work(
    spec: BackboneSpec, crops: Sequence[tuple[float, int]], passes: _Passes, runtime: Runtime
) -> StepWork:
    """The convolutions stay in `other_flops`, so only those that activation checkpointing repeats are added."""
    memory_passes = _CONVOLUTIONAL_PASSES + passes.repeated_elementwise if passes.trains else 1
    work = StepWork()
    for count, side in crops:
        cost = convolutional_cost(spec, side)
        work.block_flops += count * cost.flops * passes.repeated_products
        work.bytes_moved += _bytes_per_value(runtime) * count * cost.saved_values * memory_passes
    return work


def _bytes_per_value(runtime: Runtime) -> int:
    return runtime.dtype.itemsize if runtime.compile else _EAGER_TRAFFIC_FACTOR * runtime.dtype.itemsize


def _count_logits(config: Config) -> int:
    """Count the teacher's and the student's logits in one micro-batch."""
    images = config.batch.micro
    logits = 0
    if config.heads.cls.has_prototypes:
        # Both networks see the two global crops, and only the student sees the local ones.
        logits += (4 + config.crops.local_count) * images * config.heads.cls.prototypes
    patch_head = config.heads.for_patches
    if patch_head and patch_head.has_prototypes:
        masked_patches = expected_masked(config.masks, 2 * images, global_crop_patches(config))
        logits += round(2 * masked_patches * patch_head.prototypes)
    return logits
