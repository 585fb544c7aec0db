"""The starts of a new run: from random weights, from a stored backbone, or from an earlier stage's checkpoint."""

from dataclasses import dataclass

from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.progress import DataProgress, positions_in
from dinotrain.data.sources.base import Source
from dinotrain.models.backbone import named_weights
from dinotrain.optim.ema import copy_weights
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.history import Origin
from dinotrain.train.start.base import Start, without_new_losses
from dinotrain.train.start.gram_teacher import describe_anchor
from dinotrain.train.state import TrainState
from dinotrain.weights.stored_backbone import StoredBackbone


@dataclass(frozen=True)
class FromScratch(Start):
    anchor: StoredBackbone | None  # the weights of the Gram teacher, if the Gram loss begins with the run

    def lineage(self) -> list[Origin]:
        origins: dict[tuple[str, int], Origin] = {}  # by name and step, so that each is listed once
        for role, weights in self._weights_by_role().items():
            *ancestors, last = weights.lineage
            for origin in (*ancestors, last._replace(role=role)):
                origins.setdefault(origin[:2], origin)
        return list(origins.values())

    def progress(self, config: Config, source: Source) -> DataProgress:
        return DataProgress(config, source, 0, [], config.run.skip)

    def describe(self, config: Config) -> dict[str, str]:
        origins = {"student": self._describe_student(config), "teacher": self._describe_teacher(config)}
        if config.gram_size:
            origins["Gram"] = describe_anchor(config, self.anchor)
        return origins

    def remarks(self, config: Config) -> list[str]:
        weights_by_role = self._weights_by_role()
        lines = []
        if weights_by_role or config.gram_size:
            lines = [f"{network}: {origin}" for network, origin in self.describe(config).items()]

        assumptions = super().remarks(config)
        for role, path in (("start", config.init.weights), ("Gram teacher", config.gram.weights)):
            if path and role in weights_by_role:
                weights = weights_by_role[role]
                assumptions += weights.remarks(path, *_overridden_topics(weights, config))
        return [*lines, *dict.fromkeys(assumptions)]

    def _weights_by_role(self) -> dict[str, StoredBackbone]:
        """The stored weights that the run reads. The roles are written to its lineage."""
        candidates = {"Gram teacher": self.anchor, "teacher": self.teacher}
        return {role: weights for role, weights in candidates.items() if weights}

    def _describe_teacher(self, config: Config) -> str:
        if not config.heads.cls.exists:
            return "none; the targets are each image's neighbours"
        if not self.teacher:
            return "the student's EMA"
        if self.needs_teacher_heads:
            targets = f"heads trained on it for {config.distill.head_training.steps} steps first"
        elif config.distill.loss == "features":
            targets = "its features as targets"
        else:
            targets = "its heads"
        return f"{config.distill.teacher}, frozen, with {targets}"

    def _describe_student(self, config: Config) -> str:
        return "random weights"

    def _fill_trained_state(self, state: TrainState) -> None:
        verified = set()
        for role, weights in self._weights_by_role().items():
            # `fill` has verified the checkpoint of the teacher.
            if role != "teacher" and weights.checkpoint and weights.checkpoint.path not in verified:
                weights.checkpoint.verify(together=True)
                verified.add(weights.checkpoint.path)
        self._fill_student(state)
        if state.gram_teacher:
            state.begin_gram(self.anchor)

    def _fill_student(self, state: TrainState) -> None:
        state.initialise()


@dataclass(frozen=True)
class FromBackbone(FromScratch):
    backbone: StoredBackbone

    def _weights_by_role(self) -> dict[str, StoredBackbone]:
        return {"start": self.backbone} | super()._weights_by_role()

    def _describe_student(self, config: Config) -> str:
        if not config.heads.cls.exists:
            return f"{config.init.weights}, without heads"
        heads = "its heads" if self._takes_heads(config) else "new heads"
        return f"{config.init.weights}, with {heads}"

    def _takes_heads(self, config: Config) -> bool:
        return self.backbone.heads is not None and config.init.carry == "teacher"

    def _fill_student(self, state: TrainState) -> None:
        state.initialise(self.backbone)
        if self._takes_heads(state.config):
            self.backbone.load_heads_into(state.student)
            copy_weights(state.ema, state.student)


@dataclass(frozen=True)
class FromStage(FromBackbone):
    """Takes the backbone and the heads of an earlier stage, or with `init.carry=everything` its whole state."""

    stage: Checkpoint

    def progress(self, config: Config, source: Source) -> DataProgress:
        positions = positions_in(self.stage, source) if config.init.carry == "everything" else []
        return DataProgress(config, source, 0, positions, config.run.skip)

    def remarks(self, config: Config) -> list[str]:
        lines = super().remarks(config)
        for name in self.stage.config.loss_weights:
            if name not in config.ext:
                lines.append(f"the earlier stage's loss {name!r} is not on in this one")
        return lines

    def _describe_student(self, config: Config) -> str:
        if config.init.carry == "everything":
            return f"the student, optimizer and data position of {self.stage.path}"
        return f"the {config.init.network} of {self.stage.path}, with its heads; a new optimizer"

    def _fill_student(self, state: TrainState) -> None:
        if state.config.init.carry == "everything":
            self._load_whole_state(state)
        else:
            self._load_backbone_and_heads(state)

    def _load_whole_state(self, state: TrainState) -> None:
        state.initialise_added(state.student, state.ema)
        not_carried = ("gram_teacher.", "frozen_teacher.", "memory.")
        tensors = {key: tensor for key, tensor in state.tensors().items() if not key.startswith(not_carried)}
        self.stage.load_into(without_new_losses(tensors, self.stage))

    def _load_backbone_and_heads(self, state: TrainState) -> None:
        state.initialise(self.backbone)
        heads = {
            f"{self.backbone.network}.{name}": weight.detach()
            for name, weight in named_weights(state.student).items()
            if not name.startswith("backbone.")
        }
        self.stage.load_into(without_new_losses(heads, self.stage))
        copy_weights(state.ema, state.student)


def _overridden_topics(weights: StoredBackbone, config: Config) -> list[str]:
    """The topics on which the run has other values than the weights. What was assumed about those no longer matters."""
    stored = weights.spec
    model = config.model
    differs = {
        "normalisation": weights.mean != config.data.mean or weights.std != config.data.std,
        "table": stored.table_offset != model.table_offset or stored.table_antialias != model.table_antialias,
        "norm_eps": stored.norm_eps != model.norm_eps,
        "rope_base": stored.rope_base != model.rope_base,
    }
    return [topic for topic, is_different in differs.items() if is_different]
