"""Everything that a step reads and changes, which is also everything that a checkpoint holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch
from dinotrain.distributed.dtensors import fill_from_whole, whole
from dinotrain.distributed.process_groups import build_mesh
from dinotrain.models.backbone import Features, named_weights
from dinotrain.models.head import Projection
from dinotrain.models.initial import initial_weight
from dinotrain.models.modified import HEAD_PREFIX, added_weights, build_student, plain_weights
from dinotrain.models.network import Network, Outputs
from dinotrain.objectives.base import Objective
from dinotrain.objectives.feature_matching import FeatureMatching
from dinotrain.objectives.neighbours import Memory
from dinotrain.objectives.self_distillation import SelfDistillation
from dinotrain.objectives.without_heads import WithoutHeads
from dinotrain.optim.ema import copy_weights, update_ema
from dinotrain.optim.optimizer import Optimizer
from dinotrain.optim.rules import Rule
from dinotrain.optim.schedules import StepValues
from dinotrain.train.distill.shared_teacher import SharedTeacher, TeacherPlacement
from dinotrain.train.infra.parallelize import keeps_weights, parallelize, prepare_micro_batch, reshard
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.torch_internals import allow_graphs
from dinotrain.weights.stored_backbone import StoredBackbone

# The compiled graphs that one function may need. A block runs in the student, the teacher, the Gram teacher and in
# evaluation. Each of those has a separate graph for its last block, and twice as many graphs if crops are not packed.
# The rest is room for a list of masked patches that outgrows its padding.
_GRAPHS_PER_FUNCTION = 24


class TrainState:
    """The networks, the objective and the optimizer.

    The weights are unset until `initialise` is called or a checkpoint is loaded into `tensors()`.
    """

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        frozen_teacher: NetworkSpec | None = None,  # in distillation
        mesh: DeviceMesh | None = None,
        steps_done: int = 0,
        teacher_placement: TeacherPlacement | None = None,  # where several students share the frozen teacher
    ) -> None:
        self.config = config
        self.runtime = runtime
        self.frozen_teacher = frozen_teacher
        if mesh is None and runtime.uses_fsdp:
            mesh = build_mesh(runtime.device, range(runtime.world.size), runtime.shard_size)
        self._mesh = mesh
        if runtime.compile:
            allow_graphs(_GRAPHS_PER_FUNCTION * len(config.by_size()) * max(len(config.model.stages), 1))

        self.objective = _choose_objective(config, runtime, self.distils)
        if config.neighbours.weight:
            self.objective.memory = Memory(config.neighbours, config.model.dim, runtime.device)

        student = build_student(config)
        self._plugin_weights = added_weights(student)
        self.student = parallelize(student, runtime, mesh, trains=True)
        self._keeps_weights_gathered = keeps_weights(self.student, runtime)

        # The EMA is the model that a run scores and exports. Outside distillation it is also the teacher.
        self.ema = self._build_ema_model(with_heads=True)
        self.shared_teacher: SharedTeacher | None = None
        if frozen_teacher is None:
            self.teacher = self.ema
        elif teacher_placement is None:
            self.teacher = _build_frozen_teacher(frozen_teacher, runtime, mesh)
        else:
            self.teacher = _build_frozen_teacher(frozen_teacher, teacher_placement.runtime, teacher_placement.mesh)
            self.shared_teacher = SharedTeacher(self.teacher, config, runtime, self.objective, teacher_placement)
        if config.has_gram_teacher(steps_done):
            self.objective.gram_teacher = self._build_ema_model(with_heads=False)

        self.optimizer = Optimizer(
            self.student,
            config.optim,
            use_adamw_kernel="adamw" in runtime.kernels,
            rule=Rule.of(config),
            early_stem=config.adapt.patch_embed,
        )

    @property
    def distils(self) -> bool:
        return self.frozen_teacher is not None

    @property
    def gram_teacher(self) -> Network | None:
        return self.objective.gram_teacher

    @property
    def centres(self) -> dict[str, Tensor]:
        return self.objective.centres

    @property
    def memory(self) -> Memory | None:
        return self.objective.memory

    # The first weights

    def initialise(self, backbone: StoredBackbone | None = None) -> None:
        """Draw the student's weights, apart from a stored `backbone`, and copy them to the EMA and the Gram teacher."""
        with torch.device("meta"):
            plain_network = Network(self.config.model, self.config.heads)
        for name, weight in named_weights(self.student).items():
            if not name.startswith(("backbone.", HEAD_PREFIX)):
                fill_from_whole(weight, initial_weight(plain_network, name, self.config.seed))
        if backbone is None:
            for name, weight in plain_weights(self.student.backbone).items():
                fill_from_whole(weight, initial_weight(plain_network, f"backbone.{name}", self.config.seed))
        self.initialise_added(self.student)
        if backbone is not None:
            backbone.load_into(self.student.backbone)

        copy_weights(self.ema, self.student)
        if self.gram_teacher is not None:
            self.begin_gram(None)

    def initialise_added(self, *networks: Network) -> None:
        """Give the weights that plug-ins have added their first values."""
        for network in networks:
            for name, weight in named_weights(network).items():
                if name in self._plugin_weights:
                    fill_from_whole(weight, self._plugin_weights[name])

    def begin_gram(self, anchor: StoredBackbone | None) -> None:
        """Start the Gram teacher from `anchor`, or from the EMA if there is none."""
        if self.objective.gram_teacher is None:
            self.objective.gram_teacher = self._build_ema_model(with_heads=False)
        gram_teacher = self.objective.gram_teacher
        if anchor is None:
            copy_weights(gram_teacher.backbone, self.ema.backbone)
        else:
            self.initialise_added(gram_teacher)
            anchor.load_into(gram_teacher.backbone)

    # During a step

    def set_batch_norm_mode(self, schedule: StepValues) -> None:
        """BatchNorm uses the batch's statistics, also in an EMA that is the teacher, unless the backbone is frozen."""
        if self.config.model.has_batch_norm:
            self.student.train(not schedule.backbone_frozen)
            self.ema.train(not schedule.backbone_frozen and not self.distils)

    def run_teacher(self, batches: Sequence[MicroBatch]) -> Iterator[tuple[MicroBatch, Outputs]]:
        """Yield each micro-batch with the teacher's outputs, so that the caller can free those before the next pass."""
        if not self.config.heads.cls.exists:
            yield from ((batch, self._outputs_from_memory(batch)) for batch in batches)
            return
        if self.shared_teacher is not None:
            yield from zip(batches, self.shared_teacher.run(batches), strict=True)
            return
        for batch in batches:
            yield batch, self.teacher(batch.global_crops, self.objective.teacher_patch_indices(batch))
        reshard(self.teacher)

    def _outputs_from_memory(self, batch: MicroBatch) -> Outputs:
        """Without a teacher, the diagnostics and the plug-ins get each image's stored feature for both its crops."""
        assert self.memory is not None and batch.indices is not None
        cls = self.memory.features_of(batch.indices).repeat(2, 1)
        return Outputs(Features(cls, cls[:0]), Projection(cls, cls[:0]), None)

    def prepare_backward(self, is_last: bool) -> None:
        """Tell the student whether its next backward pass is the last of the step."""
        prepare_micro_batch(self.student, self._keeps_weights_gathered, is_last=is_last)

    def reshard_gram_teacher(self, schedule: StepValues) -> None:
        """Free the Gram teacher's gathered weights, if it ran in this step."""
        gram_teacher = self.objective.active_gram_teacher(schedule)
        if gram_teacher is not None:
            reshard(gram_teacher)

    def refresh_gram_teacher(self, schedule: StepValues, was_applied: Tensor) -> None:
        """Copy the EMA's backbone to the Gram teacher, if the schedule says so and the step was not skipped."""
        if self.gram_teacher is not None and schedule.refreshes_gram:
            update_ema(self.gram_teacher.backbone, self.ema.backbone, was_applied.float())

    # Between steps

    def network_to_score(self) -> Network:
        """The network for the scores during a run, which is usually the EMA. Every rank must call this.

        Where `compute.precision=auto` chose bf16 on a CPU, it is a float32 copy of the EMA's backbone, because the
        `eval` command would score in float32 there.
        """
        runtime = self.runtime
        if runtime.device.type != "cpu" or runtime.dtype == torch.float32 or self.config.compute.precision != "auto":
            return self.ema
        plain_runtime = replace(
            runtime, dtype=torch.float32, float8=None, compile=False, kernels=(), attention="sdpa", packed=True
        )
        copy = parallelize(build_student(self.config, with_heads=False), plain_runtime, mesh=None, trains=False)
        ema_weights = named_weights(self.ema.backbone)
        for name, weight in named_weights(copy.backbone).items():
            weight.copy_(whole(ema_weights[name].detach()))
        return copy

    def tensors(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint, which share memory with the state. Their names are part of the stored format."""
        parts = {
            "optimizer": self.optimizer.state(),
            "centre": self.centres,
            "student": named_weights(self.student),
            "ema": named_weights(self.ema),
        }
        if self.distils and not self.config.distill.is_shared:
            parts["frozen_teacher"] = named_weights(self.teacher)
        if self.gram_teacher is not None:
            parts["gram_teacher"] = named_weights(self.gram_teacher)
        if self.memory is not None:
            parts["memory"] = self.memory.tensors()

        tensors = {}
        for prefix, part in parts.items():
            for name, tensor in part.items():
                tensors[f"{prefix}.{name}"] = tensor.detach()
        return tensors

    def _build_ema_model(self, with_heads: bool) -> Network:
        """A network of the student's architecture that takes no gradients."""
        network = build_student(self.config, with_heads=with_heads)
        return parallelize(network, self.runtime, self._mesh, trains=False)


def _choose_objective(config: Config, runtime: Runtime, has_frozen_teacher: bool) -> Objective[Any]:
    if not config.heads.cls.exists:
        return WithoutHeads(config, has_frozen_teacher)
    if config.distill.loss == "features":
        return FeatureMatching(config, has_frozen_teacher)
    return SelfDistillation(config, has_frozen_teacher, runtime.chunking, runtime.device)


def _build_frozen_teacher(spec: NetworkSpec, runtime: Runtime, mesh: DeviceMesh | None) -> Network:
    with torch.device("meta"):
        network = Network(spec.backbone, spec.heads)
    return parallelize(network, runtime, mesh, trains=False)
