"""Estimates the bytes that one rank holds, sends and stores, and chooses the activation checkpointing that fits.

`benchmarks/speed/traced.py` checks these formulas against the real step.
"""

from dataclasses import replace
from typing import NamedTuple

from dinotrain.config.block_cost import block_cost, crops_after_drop_path, ffn_up_width, tokens_per_crop
from dinotrain.config.network import BackboneSpec, HeadSpec, NetworkSpec
from dinotrain.config.schema.operation import CHECKPOINTING_MODES
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.masks import mask_capacity
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.ranks import World
from dinotrain.kernels.float8 import uses_float8_kernels
from dinotrain.optim.rules import Rule
from dinotrain.optim.updates import moment_names
from dinotrain.train.infra.flops import convolutional_cost, global_crop_patches, patch_tokens, student_crops
from dinotrain.train.infra.parameters import Parameters
from dinotrain.train.infra.runtime import Runtime, choose_runtime, useful_kernels

FLOAT32 = 4  # bytes
GIB = 1 << 30
USABLE_MEMORY = 0.9  # the share of a GPU's memory; the rest goes to CUDA, NCCL and fragmentation


class _Activations(NamedTuple):
    """The bytes of one micro-batch's activations in one part of the network."""

    saved: float  # until the backward pass
    temporary: float  # only while that part runs


class _HeadRows(NamedTuple):
    head: HeadSpec
    teacher_rows: int
    student_rows: int


def fit_checkpointing(
    config: Config, runtime: Runtime, gpu: GpuInfo | None, frozen_teacher: NetworkSpec | None = None
) -> Runtime:
    """Return `runtime` with what `compute.recompute=auto` chooses for `gpu`, and with a notice of that choice."""
    if config.compute.recompute != "auto":
        return runtime
    if gpu and gpu.memory_bytes:
        estimate = MemoryEstimate(config, runtime.world, gpu, frozen_teacher)
        mode = estimate.runtime.activation_checkpointing
        reason = f"with which a rank needs about {estimate.peak_bytes() / GIB:.1f} of {gpu.memory_bytes / GIB:.0f} GiB"
    elif runtime.saves_memory:
        mode = runtime.activation_checkpointing
        reason = "because the model is large"
    else:
        return runtime
    notice = f"activation checkpointing: compute.recompute=auto chose {mode}, {reason}"
    return replace(runtime, activation_checkpointing=mode, notices=(*runtime.notices, notice))


class MemoryEstimate:
    """The memory and the traffic of one rank. The memory is that of eager mode without float8.

    The compiler and float8 are expected to lower it. If a run mixes crop sizes, the largest counts.
    A Gram teacher counts from the first step. In `runtime`, `compute.recompute=auto` is fitted to the GPU.
    """

    def __init__(self, config: Config, world: World, gpu: GpuInfo | None, frozen_teacher: NetworkSpec | None) -> None:
        self.recipe = config  # with all its crop sizes
        self.config = max((sized for sized, _ in config.by_size()), key=patch_tokens)  # at the largest crop size
        self.frozen_teacher = frozen_teacher
        self.runtime = choose_runtime(self.config, world, gpu, here=False)
        self.teacher_spec = frozen_teacher.backbone if frozen_teacher else self.config.model
        self.student = Parameters.of_student(self.config)
        self.teacher = Parameters.of(frozen_teacher) if frozen_teacher else self.student
        self.micro_batches = self.config.micro_batches // world.size  # on this rank
        self._moments = len(moment_names(self.config.optim, Rule.of(self.config)))
        self._value_bytes = self.runtime.dtype.itemsize
        self._gpu_bytes = gpu.memory_bytes if gpu else None
        # BatchNorm would update its running statistics again in a recomputed forward pass.
        if config.compute.recompute == "auto" and self._gpu_bytes and not config.model.has_batch_norm:
            self._use_least_checkpointing()

    def _use_least_checkpointing(self) -> None:
        """Settle on the first mode that fits, or else on the last."""
        for mode in CHECKPOINTING_MODES:
            self.runtime = replace(self.runtime, activation_checkpointing=mode)
            if self.fits():
                return

    def fits(self) -> bool:
        """Whether the step's peak leaves the GPU its margin. Where the memory is unknown, every step fits."""
        return not self._gpu_bytes or self.peak_bytes() <= USABLE_MEMORY * self._gpu_bytes

    def peak_bytes(self) -> float:
        return sum(self.memory().values())

    def checkpoint_bytes(self) -> int:
        """The size of the student, the EMA model, the optimizer's moments, and any frozen teacher or Gram teacher."""
        values = 2 * self.student.total + self._moments * self.student.trained
        if self.frozen_teacher:
            values += self.teacher.total
        if self.config.gram_size:
            values += self.student.backbone
        return FLOAT32 * values + self._memory_bytes()

    def _memory_bytes(self) -> int:
        """The size of the neighbour loss's memory, which is not sharded."""
        settings = self.config.neighbours
        return FLOAT32 * settings.memory_size * self.config.model.dim if settings.weight else 0

    def memory(self) -> dict[str, float]:
        """Return the bytes at the step's peak, by kind."""
        gradients = FLOAT32 * self.student.trained / self.runtime.shard_size
        gathered = self._gathered_weight_bytes()
        # While the teacher runs, neither the gradients nor the student's gathered weights take up their room.
        activations = max(self._student_peak(gradients), self._teacher_peak() - gathered - gradients)
        return {
            "state": self._sharded_state_bytes() + gradients,
            "gathered weights": gathered,
            "activations": activations + self._crop_bytes() + self._neighbour_loss_bytes(),
        }

    def traffic(self) -> tuple[float, float]:
        """Return the bytes that a rank sends in a step by ring collectives: among its shards, and to its replicas."""
        shards = self.runtime.shard_size
        replicas = self.runtime.world.size // shards
        gradients = FLOAT32 * self.student.trained
        among_shards = (self.gathered_in_a_step() + gradients * self.micro_batches) * (shards - 1) / shards
        among_replicas = 2 * gradients / shards * (replicas - 1) / replicas
        return among_shards, among_replicas

    def gathered_in_a_step(self) -> float:
        """Return the bytes of the weights that FSDP all-gathers during one step."""
        gathered = self._gathered_for(self.student, trains=True)
        gathered += self._gathered_for(self.teacher, trains=False, is_shared=self.config.distill.is_shared)
        if self.config.gram_size:
            gathered += self._gathered_for(self.student._replace(heads=0), trains=False)
        return gathered

    @property
    def has_float8_kernels(self) -> bool:
        """Whether the run uses our float8 kernels. Where the start-up check decides, they are taken to pass."""
        settings = self.config.compute
        if settings.kernels is None and settings.first_contact is not False:
            return uses_float8_kernels(useful_kernels(self.config, self.runtime))
        return uses_float8_kernels(self.runtime.kernels)

    def sent_by_node(self) -> float:
        """Return the bytes that leave a node in a step."""
        world = self.runtime.world
        shards = self.runtime.shard_size
        if world.size <= world.local_size:
            return 0
        among_shards, among_replicas = self.traffic()
        sent = among_replicas * min(shards, world.local_size)  # Each shard's replicas form a ring of their own.
        if shards > world.local_size:
            sent += among_shards  # The ring among the shards leaves the node once.
        return sent

    def _sharded_state_bytes(self) -> float:
        """Return this rank's part of what a checkpoint holds."""
        shards = self.runtime.shard_size
        if not (self.frozen_teacher and self.config.distill.is_shared):
            return self.checkpoint_bytes() / shards
        # A teacher of several students is sharded within each node, however the student is.
        teacher = FLOAT32 * self.teacher.total
        return (self.checkpoint_bytes() - teacher) / shards + teacher / self.runtime.world.local_size

    def _keeps_weights(self, network: Parameters) -> bool:
        """Whether the network stays gathered for a whole step."""
        return self._value_bytes * network.backbone <= self.runtime.keep_weights_bytes

    def _gathered_at_once(self, network: Parameters, blocks_in_flight: int) -> int:
        """Return how many of the backbone's parameters FSDP holds gathered at one time."""
        return network.backbone if self._keeps_weights(network) else blocks_in_flight * network.block

    def _gathered_for(self, network: Parameters, trains: bool, is_shared: bool = False) -> int:
        """Return the bytes that FSDP all-gathers for one network during a step."""
        casts_rows = self.has_float8_kernels and self.runtime.shard_size > 1 and not is_shared
        in_float8 = casts_rows or self.runtime.float8_all_gather
        backbone = network.backbone if in_float8 else self._value_bytes * network.backbone
        heads = self._value_bytes * network.heads
        if self._keeps_weights(network):
            return backbone + heads
        if trains:  # The blocks are gathered again for each backward pass.
            return (2 * backbone + heads) * self.micro_batches
        return backbone * self.micro_batches + heads

    def _gathered_weight_bytes(self) -> float:
        """Return the size of the weights that are held in the compute precision while the student runs."""
        if not self.runtime.uses_fsdp:
            return 0
        values = self._gathered_at_once(self.student, blocks_in_flight=2) + self.student.heads
        if self.config.gram_size:
            values += self._gathered_at_once(self.student, blocks_in_flight=0)
        if self.runtime.world.size == 1:  # A single rank also keeps the bf16 copies of the EMA model and the teacher.
            if self._keeps_weights(self.student):
                values += self.student.total
            if self.config.distill.teacher and self._keeps_weights(self.teacher):
                values += self.teacher.total
        return self._value_bytes * values

    def _teacher_peak(self) -> float:
        """Return the bytes of activations and gathered weights during the teacher's forward pass."""
        peak = self._inference_bytes(self.teacher_spec, self.config.crops.global_size)
        if self.runtime.uses_fsdp:
            values = self._gathered_at_once(self.teacher, blocks_in_flight=3) + 2 * self.teacher.heads
            if self.runtime.world.size == 1 and self._keeps_weights(self.student):
                values += self.student.total
            peak += self._value_bytes * values
        return peak

    def _student_peak(self, gradients: float) -> float:
        """Return the student's activations at the peak: in the last loss, or early in the backward pass."""
        backbone = self._backbone_activations()
        loss = self._loss_activations()
        one_block = backbone.temporary
        if self.runtime.uses_fsdp:  # The block's gradients exist in three copies while they are reduced.
            one_block += (self._value_bytes + 2 * FLOAT32) * self.student.block
        gram_size = max(sized.gram_size or 0 for sized, _ in self.recipe.by_size())
        gram_teacher = self._inference_bytes(self.config.model, gram_size)

        group_size = self.config.micro_batches_per_backward(self.micro_batches)
        in_the_loss = group_size * loss.saved + max(loss.temporary, gram_teacher)
        peak = group_size * backbone.saved + max(in_the_loss, one_block)
        if group_size == self.micro_batches:
            # With a single backward pass, the gradients grow only as the activations are freed.
            return max(peak - gradients, one_block)
        return peak

    def _backbone_activations(self) -> _Activations:
        model = self.config.model
        crops = student_crops(self.config, self.config.batch.micro)
        if not model.has_attention:
            values = sum(count * convolutional_cost(model, side).saved_values for count, side in crops)
            return _Activations(self._value_bytes * values, 0)

        block_input = block_cost(model, crops).tokens * model.dim
        computed_crops = crops_after_drop_path(model, crops) if self.runtime.packed else crops
        kept_tokens = block_cost(model, computed_crops).tokens
        up_width = ffn_up_width(model)
        # A block saves the inputs and outputs of both norms, q, k, v, attention's output, and the hidden layer.
        saved_width = 8 * model.dim + 2 * up_width
        if self.config.crops.local_count:  # Attention's outputs for the two crop sizes are also concatenated.
            saved_width += model.dim
        if model.position == "rope":  # The rotated q and k are copies, and v keeps the originals alive.
            saved_width += 2 * model.dim
        if self.config.adapt.lora_rank and self.config.adapt.lora_layers == "attention":
            saved_width -= model.dim + model.ffn_hidden  # A frozen layer needs no input for its backward pass.
        all_activations = kept_tokens * saved_width
        if model.layer_scale is not None:  # LayerScale is folded into a copy of each branch's last weights.
            all_activations += model.dim * (model.dim + model.ffn_hidden)

        temporary = 2 * block_input + kept_tokens * up_width
        if self.runtime.activation_checkpointing == "none":
            saved = all_activations
        else:
            saved = block_input
            temporary += all_activations  # They are computed again, for one block at a time.
            if self.runtime.activation_checkpointing == "selective":  # It keeps the results of the products.
                saved += kept_tokens * (6 * model.dim + up_width)
        blocks = self.config.adapt.backward_blocks(model.depth)
        return _Activations(self._value_bytes * blocks * saved, self._value_bytes * temporary)

    def _inference_bytes(self, spec: BackboneSpec, side: int) -> float:
        """Return the peak of a forward pass without gradients over one micro-batch's global crops."""
        if not spec.has_attention or not side:
            return 0
        tokens = 2 * self.config.batch.micro * tokens_per_crop(spec, side)
        return self._value_bytes * tokens * (4 * spec.dim + 2 * ffn_up_width(spec))

    def _loss_activations(self) -> _Activations:
        config = self.config
        chunking = self.runtime.chunking
        if config.distill.loss == "features":  # The teacher's outputs for all micro-batches wait for the student.
            values = sum(rows * head.bottleneck for head, _, rows in self._head_rows())
            return _Activations((2 * self._value_bytes * self.micro_batches + FLOAT32) * values, 2 * FLOAT32 * values)

        saved = 0
        logit_bytes = []
        for head, teacher_rows, student_rows in self._head_rows():
            mlp_values = student_rows * (config.model.dim + 4 * head.hidden)
            saved += self._value_bytes * (mlp_values + 3 * head.prototypes * head.bottleneck)
            if config.loss.targets == "sinkhorn":
                saved += min(self._value_bytes * teacher_rows * head.prototypes, chunking.keep_bytes)
            logit_bytes.append(FLOAT32 * student_rows * head.prototypes)
        largest = max(logit_bytes, default=0)
        logits_at_once = min(largest, chunking.chunk_bytes) if chunking.enabled else sum(logit_bytes)
        return _Activations(saved, 4 * logits_at_once)  # The cross-entropy holds about four tensors of that size.

    def _neighbour_loss_bytes(self) -> int:
        """The memory exists in up to three copies, and the logits in four."""
        config = self.config
        crops = (2 + config.crops.local_count) * config.batch.micro
        return 3 * self._memory_bytes() + 4 * crops * self._memory_bytes() // config.model.dim

    def _head_rows(self) -> list[_HeadRows]:
        config = self.config
        if not config.heads.cls.exists:
            return []
        global_crops = 2 * config.batch.micro
        all_crops = global_crops + config.crops.local_count * config.batch.micro
        heads = [_HeadRows(config.heads.cls, global_crops, all_crops)]
        if config.heads.for_patches:
            masked = mask_capacity(config.masks, global_crops, global_crop_patches(config))
            heads.append(_HeadRows(config.heads.for_patches, masked, masked))
        return heads

    def _crop_bytes(self) -> int:
        """All of the rank's micro-batches are held at once, because the teacher sees them before the student does."""
        images = self.micro_batches * self.config.batch.micro
        return self._value_bytes * images * self.config.model.channels * self.config.pixels_per_image
