"""Everything that a step reads and changes, which is also everything that a checkpoint holds."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.distributed.collectives import build_mesh, fill_from_whole, whole
from dinotrain.models.backbone import named_weights
from dinotrain.models.initial import initial_weight
from dinotrain.models.modified import HEAD_PREFIX, added_weights, build_student, plain_weights
from dinotrain.models.network import Network
from dinotrain.optim.ema import copy_weights
from dinotrain.optim.optimizer import Optimizer
from dinotrain.optim.rules import Rule
from dinotrain.train.feature_losses import feature_losses
from dinotrain.train.infra.parallelize import keeps_weights, parallelize
from dinotrain.train.infra.runtime import Runtime
from dinotrain.utils.torch_internals import allow_graphs
from dinotrain.weights.stored_backbone import StoredBackbone

# Graphs that one function may need: a block runs as student, teacher, Gram teacher and in evaluation, each with a last
# block of its own, and unpacked twice over. The rest is room for a mask list that outgrows its padding.
_GRAPHS_PER_FUNCTION = 24


class TrainState:
    """Its weights are unset until `initialise` is called or a checkpoint is loaded into `tensors()`."""

    def __init__(
        self,
        config: Config,
        runtime: Runtime,
        frozen_teacher: NetworkSpec | None = None,
        mesh: DeviceMesh | None = None,
        steps_done: int = 0,
        teacher_runtime: tuple[Runtime, DeviceMesh] | None = None,  # where several students share the teacher
    ) -> None:
        self.config, self.runtime, self.frozen_teacher = config, runtime, frozen_teacher
        if mesh is None and runtime.uses_fsdp:
            mesh = build_mesh(runtime.device, range(runtime.world.size), runtime.shard_size)
        if runtime.compile:
            allow_graphs(_GRAPHS_PER_FUNCTION * len(config.by_size()) * max(len(config.model.stages), 1))
        self._mesh, self.feature_losses = mesh, feature_losses(config)
        student = build_student(config)
        self._added = added_weights(student)
        self.student = parallelize(student, runtime, mesh, trains=True)
        self.teacher = self.ema = self._follower(with_heads=True)  # the latter is what is kept
        if frozen_teacher:
            self.teacher = _frozen(frozen_teacher, *(teacher_runtime or (runtime, mesh)))
        self.gram_teacher = self._follower(with_heads=False) if config.has_gram_teacher(steps_done) else None
        self.keeps_weights = keeps_weights(self.student, runtime)
        self.optimizer = Optimizer(
            self.student, config.optim, "adamw" in runtime.kernels, Rule.of(config), config.adapt.patch_embed
        )
        heads = {"cls": config.heads.cls, "patch": config.heads.for_patches}
        self.centres = {
            name: torch.zeros(head.prototypes, device=runtime.device)
            for name, head in heads.items()
            if head and config.loss.targets == "centering"
        }

    @property
    def distils(self) -> bool:
        return self.frozen_teacher is not None

    def initialise(self, backbone: StoredBackbone | None = None) -> None:
        """Draw the student's weights, apart from a stored `backbone`, and start its followers as copies."""
        with torch.device("meta"):
            plain = Network(self.config.model, self.config.heads)
        weights = {name: one for name, one in named_weights(self.student).items() if not name.startswith("backbone.")}
        weights |= (
            {} if backbone else {f"backbone.{name}": one for name, one in plain_weights(self.student.backbone).items()}
        )
        for name, weight in weights.items():
            if not name.startswith(HEAD_PREFIX):
                fill_from_whole(weight, initial_weight(plain, name, self.config.seed))
        self.initialise_added(self.student)
        if backbone:
            backbone.load_into(self.student.backbone)
        copy_weights(self.ema, self.student)
        if self.gram_teacher:
            self.begin_gram(None)

    def initialise_added(self, *networks: Network) -> None:
        """Give what plug-ins have added its first values."""
        for name, weight in (entry for network in networks for entry in named_weights(network).items()):
            if name in self._added:
                fill_from_whole(weight, self._added[name])

    def freeze_statistics(self, frozen: bool) -> None:
        """BatchNorm takes the batch's statistics, in the teacher too, unless the backbone is to stay as it is."""
        if self.config.model.has_batch_norm:
            self.student.train(not frozen)
            self.ema.train(not frozen and not self.distils)

    def begin_gram(self, anchor: StoredBackbone | None) -> None:
        """The Gram teacher starts as `anchor`, or else as the EMA."""
        self.gram_teacher = self.gram_teacher or self._follower(with_heads=False)
        if anchor:
            self.initialise_added(self.gram_teacher)
            anchor.load_into(self.gram_teacher.backbone)
        else:
            copy_weights(self.gram_teacher.backbone, self.ema.backbone)

    def network_to_score(self) -> Network:
        """The EMA; or a float32 copy of its backbone, as `eval` would score it, where a CPU has chosen bf16 by itself.

        Every rank calls it.
        """
        runtime = self.runtime
        if runtime.device.type != "cpu" or runtime.dtype == torch.float32 or self.config.compute.precision != "auto":
            return self.ema
        plain = replace(
            runtime, dtype=torch.float32, float8=None, compile=False, kernels=(), attention="sdpa", packed=True
        )
        copy = parallelize(build_student(self.config, with_heads=False), plain, mesh=None, trains=False)
        weights = named_weights(self.ema.backbone)
        for name, weight in named_weights(copy.backbone).items():
            weight.copy_(whole(weights[name].detach()))
        return copy

    def tensors(self) -> dict[str, Tensor]:
        """Shares memory with the networks. The names are part of the checkpoint format."""
        networks = {
            "student": self.student,
            "ema": self.ema,
            "frozen_teacher": self.teacher if self.distils and not self.config.distill.is_shared else None,
            "gram_teacher": self.gram_teacher,
        }
        parts: dict[str, dict[str, Tensor]] = {"optimizer": self.optimizer.state(), "centre": self.centres}
        parts |= {role: named_weights(network) for role, network in networks.items() if network}
        return {f"{role}.{name}": tensor.detach() for role, part in parts.items() for name, tensor in part.items()}

    def _follower(self, with_heads: bool) -> Network:
        network = build_student(self.config, with_heads=with_heads)
        return parallelize(network, self.runtime, self._mesh, trains=False)


def _frozen(spec: NetworkSpec, runtime: Runtime, mesh: DeviceMesh | None) -> Network:
    with torch.device("meta"):
        network = Network(spec.backbone, spec.heads)
    return parallelize(network, runtime, mesh, trains=False)
