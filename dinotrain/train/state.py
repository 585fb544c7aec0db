"""Everything that a step reads and changes, which is also everything that a checkpoint holds."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dinotrain.config.network import BackboneSpec, HeadsSpec, NetworkSpec
from dinotrain.config.schema import Config
from dinotrain.distributed import build_mesh, fill_from_whole
from dinotrain.models.backbone import named_weights
from dinotrain.models.initial import initial_weight
from dinotrain.models.network import Network
from dinotrain.optim.ema import copy_weights
from dinotrain.optim.optimizer import Optimizer
from dinotrain.train.infra.parallelize import keeps_weights, parallelize
from dinotrain.train.infra.runtime import Runtime
from dinotrain.weights.stored import StoredBackbone

# Graphs that one function may need: a block runs as student, teacher, Gram teacher and in evaluation, each with a last
# block of its own, and unpacked twice over. The rest is room for a mask list that outgrows its padding.
_GRAPHS_PER_FUNCTION = 24


class TrainState:
    """Its weights are unset until `initialise` is called or a checkpoint is loaded into `state`."""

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
            graphs = _GRAPHS_PER_FUNCTION * len(config.by_size()) * max(len(config.model.stages), 1)
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, graphs)
        self._place = runtime, mesh
        self.student = _build(config.model, config.heads, *self._place, trains=True)
        self.teacher = self.ema = _build(config.model, config.heads, *self._place)  # the latter is what is kept
        if frozen_teacher:
            self.teacher = _build(frozen_teacher.backbone, frozen_teacher.heads, *(teacher_runtime or self._place))
        self.gram_teacher = _build(config.model, None, *self._place) if config.has_gram_teacher(steps_done) else None
        self.keeps_weights = keeps_weights(self.student, runtime)
        self.optimizer = Optimizer(self.student, config.optim, "adamw" in runtime.kernels)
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
        for name, weight in named_weights(self.student).items():
            if not (backbone and name.startswith("backbone.")):
                fill_from_whole(weight, initial_weight(self.student, name, self.config.seed))
        if backbone:
            backbone.load_into(self.student.backbone)
        copy_weights(self.ema, self.student)
        if self.gram_teacher:
            self.begin_gram(None)

    def freeze_statistics(self, frozen: bool) -> None:
        """BatchNorm takes the batch's statistics, in the teacher too, unless the backbone is to stay as it is."""
        if self.config.model.kind == "resnet":
            self.student.train(not frozen)
            self.ema.train(not frozen and not self.distils)

    def begin_gram(self, anchor: StoredBackbone | None) -> None:
        """The Gram teacher starts as `anchor`, or else as the moving average."""
        self.gram_teacher = self.gram_teacher or _build(self.config.model, None, *self._place)
        if anchor:
            anchor.load_into(self.gram_teacher.backbone)
        else:
            copy_weights(self.gram_teacher.backbone, self.ema.backbone)

    def tensors(self) -> dict[str, Tensor]:
        """Shares memory with the learner. The names are part of the checkpoint format."""
        networks = {
            "student": self.student,
            "ema": self.ema,
            "frozen_teacher": self.teacher if self.distils and not self.config.distill.is_shared else None,
            "gram_teacher": self.gram_teacher,
        }
        parts: dict[str, dict[str, Tensor]] = {"optimizer": self.optimizer.state(), "centre": self.centres}
        parts |= {role: named_weights(network) for role, network in networks.items() if network}
        return {f"{role}.{name}": tensor.detach() for role, part in parts.items() for name, tensor in part.items()}


def _build(
    backbone: BackboneSpec, heads: HeadsSpec | None, runtime: Runtime, mesh: DeviceMesh | None, trains: bool = False
) -> Network:
    with torch.device("meta"):
        network = Network(backbone, heads, runtime.attention, runtime.packed)
    return parallelize(network, runtime, mesh, trains)
