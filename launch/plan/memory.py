"""The bytes that a job holds, sends and stores, by rule. `benchmarks/speed/traced.py` checks them against the real step."""

from typing import NamedTuple

import torch
from torch import nn

from dinotrain.config.network import BackboneSpec, NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.masks import mask_capacity
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.ranks import World
from dinotrain.models.modified import build_student
from dinotrain.models.network import Network
from dinotrain.models.noise import kept_count
from dinotrain.optim.rules import Rule
from dinotrain.optim.updates import moment_names
from dinotrain.plugins.base import Loss, Model
from dinotrain.plugins.selection import active
from dinotrain.train.infra.flops import convolutional_cost, patch_tokens
from dinotrain.train.infra.runtime import choose_runtime

_COUNTED: dict[str, "Parameters"] = {}  # advice plans one network many times
FLOAT32 = 4


class Parameters(NamedTuple):
    block: int
    backbone: int
    heads: int
    frozen: int = 0

    @classmethod
    def of(cls, spec: NetworkSpec) -> "Parameters":
        if (key := repr(spec)) not in _COUNTED:
            with torch.device("meta"):
                network = Network(spec.backbone, spec.heads)
            _COUNTED[key] = cls._in(network)
        return _COUNTED[key]

    @classmethod
    def of_student(cls, config: Config) -> "Parameters":
        """With what plug-ins add."""
        if not ((plugins := active(config, Loss, Model)) or config.adapt.freezes):
            return cls.of(NetworkSpec(config.model, config.heads))
        if (key := repr((config.model, config.heads, config.ext, config.adapt, plugins))) not in _COUNTED:
            _COUNTED[key] = cls._in(build_student(config))
        return _COUNTED[key]

    @classmethod
    def _in(cls, network: Network) -> "Parameters":
        backbone = _count(network.backbone)
        frozen = sum(weight.numel() for weight in network.parameters() if not weight.requires_grad)
        return cls(max(map(_count, network.backbone.units())), backbone, _count(network) - backbone, frozen)

    @property
    def total(self) -> int:
        return self.backbone + self.heads

    @property
    def trained(self) -> int:
        return self.total - self.frozen


class Footprint:
    """Of one rank, run eagerly and without float8. The compiler's fusions are expected to lower the activations."""

    def __init__(self, config: Config, world: World, gpu: GpuInfo | None, frozen_teacher: NetworkSpec | None) -> None:
        """With a mix of crop sizes, it is that of the largest."""
        self.recipe, self.frozen_teacher = config, frozen_teacher
        config = max((sized for sized, _ in config.by_size()), key=patch_tokens)
        self.config, self.runtime = config, choose_runtime(config, world, gpu, here=False)
        self.teacher_spec = frozen_teacher.backbone if frozen_teacher else config.model
        self.student, self._moments = Parameters.of_student(config), len(moment_names(config.optim, Rule.of(config)))
        self.teacher = Parameters.of(frozen_teacher) if frozen_teacher else self.student
        self.micro_batches = config.micro_batches // world.size
        self._value = self.runtime.dtype.itemsize
        self._frozen = (self.teacher.total if frozen_teacher else 0) + self.student.backbone * bool(config.gram_size)

    def checkpoint_bytes(self) -> int:
        """Student, EMA and the optimizer's moments, and any frozen networks."""
        return FLOAT32 * (2 * self.student.total + self._moments * self.student.trained + self._frozen)

    def memory(self) -> dict[str, float]:
        """At the step's peak: in the last loss, early in its backward pass, or at the end, with all gradients."""
        shards, student = self.runtime.shard_size, self.student
        gradients = FLOAT32 * student.trained / shards
        (kept, block_at_work), (kept_by_loss, loss_at_work) = self._activations(), self._loss()
        gathered = 0.0
        if self.runtime.uses_fsdp:
            gathered = self._value * (self._gathered(student) + student.heads)
            gathered += self._value * self._gathered(student, 0) * bool(self.config.gram_size)
            block_at_work += (self._value + 2 * FLOAT32) * student.block  # its gradients, as they are reduced
        together = self.config.passes_together(self.micro_batches)
        gram = self._inference(self.config.model, self.config.gram_size or 0)
        activations = together * kept + max(together * kept_by_loss + max(loss_at_work, gram), block_at_work)
        teaching = self._inference(self.teacher_spec, self.config.crops.global_size)
        teaching += self._value * (self._gathered(self.teacher, 3) + 2 * self.teacher.heads) * self.runtime.uses_fsdp
        if self.runtime.uses_fsdp and self.runtime.world.size == 1:  # the teachers' bf16 copies stay
            followers = [student, *[self.teacher] * bool(self.config.distill.teacher)]
            copies = self._value * sum(network.total for network in followers if self._keeps(network))
            gathered, teaching = gathered + copies, teaching + self._value * student.total * self._keeps(student)
        if self.micro_batches == together:  # the gradients grow as the activations go
            activations = max(activations - gradients, block_at_work)
        activations = max(activations, teaching - gathered - gradients)
        return {
            "state": self.checkpoint_bytes() / shards + gradients,
            "gathered weights": gathered,
            "activations": activations + self._crops(),
        }

    def traffic(self) -> tuple[float, float]:
        """Bytes that a rank sends in a step, within its group of shards and to its replicas, by ring collectives."""
        shards, passes = self.runtime.shard_size, self.micro_batches
        replicas = self.runtime.world.size // shards

        def gathers(network: Parameters, trains: bool) -> float:
            if self._keeps(network):
                return network.total
            return network.backbone * passes * (1 + trains) + network.heads * (passes if trains else 1)

        gathered = gathers(self.student, True) + gathers(self.teacher, False)
        gathered += gathers(self.student._replace(heads=0), False) * bool(self.config.gram_size)
        gradients = FLOAT32 * self.student.trained
        within = (self._value * gathered + gradients * passes) * (shards - 1) / shards
        return within, 2 * gradients / shards * (replicas - 1) / replicas

    def sent_by_node(self) -> float:
        """Bytes that leave a node in a step. A ring among shards leaves it once, and each shard's replicas have one."""
        world, shards, (within, between) = self.runtime.world, self.runtime.shard_size, self.traffic()
        if world.size <= world.local_size:
            return 0
        return within * (shards > world.local_size) + between * min(shards, world.local_size)

    def _keeps(self, network: Parameters) -> bool:
        return self._value * network.backbone <= self.runtime.keep_weights_bytes

    def _gathered(self, network: Parameters, blocks_in_flight: int = 2) -> int:
        return network.backbone if self._keeps(network) else blocks_in_flight * network.block

    def _activations(self) -> tuple[float, float]:
        """What the blocks keep for the backward pass, and what one needs on top while it takes its turn."""
        model, crops, images = self.config.model, self.config.crops, self.config.batch.micro
        if not model.has_attention:
            views = (2, crops.global_size), (crops.local_count, crops.local_size)
            return self._value * images * sum(
                count and count * convolutional_cost(model, size)[1] for count, size in views
            ), 0
        tokens = running = 0
        for count, size in ((2 * images, crops.global_size), (crops.local_count * images, crops.local_size)):
            length = model.prefix_tokens + (size // model.patch_size) ** 2
            tokens += count * length
            kept = kept_count(count, model.drop_path) if count and model.drop_path_kind == "subset" else count
            running += kept * length
        dim, up = model.dim, model.ffn_hidden * (2 if model.ffn == "swiglu" else 1)
        # Two norms' inputs and outputs; queries, keys and values; attention's output, also packed; the hidden layer.
        everything = running * ((8 + bool(crops.local_count)) * dim + 2 * up)
        if self.config.adapt.lora_rank and self.config.adapt.lora_layers == "attention":
            everything -= running * (dim + model.ffn_hidden)  # a frozen map needs no inputs for its backward pass
        products = tokens * dim + running * (6 * dim + up)
        kept_by_block = {"none": everything, "selective": products, "full": tokens * dim}[
            self.runtime.activation_checkpointing
        ]
        at_work = 2 * tokens * dim + running * up + everything * (self.runtime.activation_checkpointing != "none")
        return self._value * self.config.adapt.backward_blocks(model.depth) * kept_by_block, self._value * at_work

    def _inference(self, spec: BackboneSpec, size: int) -> float:
        """What a pass without gradients over a micro-batch's global crops needs at once."""
        if not spec.has_attention or not size:
            return 0
        tokens = 2 * self.config.batch.micro * (spec.prefix_tokens + (size // spec.patch_size) ** 2)
        return self._value * tokens * (4 * spec.dim + spec.ffn_hidden * (4 if spec.ffn == "swiglu" else 2))

    def _loss(self) -> tuple[float, float]:
        config, chunking, images = self.config, self.runtime.chunking, self.config.batch.micro
        heads = [(config.heads.cls, 2 * images, (2 + config.crops.local_count) * images)]
        if config.heads.for_patches:
            masked = mask_capacity(config.masks, 2 * images, (config.crops.global_size // config.model.patch_size) ** 2)
            heads.append((config.heads.for_patches, masked, masked))
        kept, chunks = 0.0, []
        if config.distill.loss == "features":  # the teacher's rows of every micro-batch wait for the student
            values = sum(rows * head.bottleneck for head, _, rows in heads)
            return (2 * self._value * self.micro_batches + FLOAT32) * values, 2 * FLOAT32 * values
        for head, teacher_rows, rows in heads:
            kept += self._value * (rows * (config.model.dim + 4 * head.hidden) + 3 * head.prototypes * head.bottleneck)
            if config.loss.targets == "sinkhorn":
                kept += min(self._value * teacher_rows * head.prototypes, chunking.keep_bytes)
            logits = FLOAT32 * rows * head.prototypes
            chunks.append(min(logits, chunking.chunk_bytes) if chunking.enabled else logits)
        return kept, 4 * (max if chunking.enabled else sum)(chunks)

    def _crops(self) -> int:
        """Of all this rank's micro-batches, which the teacher sees before the student does."""
        pixels = self.config.pixels_per_image
        return self._value * self.micro_batches * self.config.batch.micro * self.config.model.channels * pixels


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
