"""The starts of a new run: from random weights, from a stored backbone, or from an earlier stage's checkpoint."""

from dataclasses import dataclass

from dinotrain.config.schema.training import Config
from dinotrain.data.sampling.progress import DataProgress, positions_in
from dinotrain.data.sources.base import Source
from dinotrain.models.backbone import named_weights
from dinotrain.optim.ema import copy_weights
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.history import Origin
from dinotrain.train.start.base import Start, without_new_heads
from dinotrain.train.start.gram_teacher import describe_anchor
from dinotrain.train.state import TrainState
from dinotrain.weights.stored_backbone import StoredBackbone


@dataclass(frozen=True)
class FromScratch(Start):
    anchor: StoredBackbone | None  # the Gram teacher, if it begins with the run

    def lineage(self) -> list[Origin]:
        origins: dict[tuple[str, int], Origin] = {}
        for role, stored in self._sources().items():
            for origin in (*stored.lineage[:-1], stored.lineage[-1]._replace(role=role)):
                origins.setdefault(origin[:2], origin)
        return list(origins.values())

    def progress(self, config: Config, source: Source) -> DataProgress:
        return DataProgress(config, source, 0, [], config.run.skip)

    def describe(self, config: Config) -> dict[str, str]:
        teacher = "the student's EMA"
        if self.teacher:
            heads = f"heads trained on it for {config.distill.head_training.steps} steps first"
            own = "its features as targets" if config.distill.loss == "features" else "its heads"
            teacher = f"{config.distill.teacher}, frozen, with {heads if self.needs_teacher_heads else own}"
        gram = {"Gram": describe_anchor(config, self.anchor)} if config.gram_size else {}
        return {"student": self._describe_student(config), "teacher": teacher, **gram}

    def remarks(self, config: Config) -> list[str]:
        sources, lines = self._sources(), super().remarks(config)
        for role, name in (("start", config.init.weights), ("Gram teacher", config.gram.weights)):
            if name and (stored := sources.get(role)):
                own, ours = stored.spec, config.model
                settled = {
                    "normalisation": (stored.mean, stored.std) != (config.data.mean, config.data.std),
                    "table": (own.table_offset, own.table_antialias) != (ours.table_offset, ours.table_antialias),
                    **{key: getattr(own, key) != getattr(ours, key) for key in ("norm_eps", "rope_base")},
                }
                lines += stored.remarks(name, *(topic for topic, differs in settled.items() if differs))
        origins = self.describe(config) if sources or config.gram_size else {}
        return [*(f"{network}: {origin}" for network, origin in origins.items()), *dict.fromkeys(lines)]

    def _sources(self) -> dict[str, StoredBackbone]:
        return {role: one for role, one in (("Gram teacher", self.anchor), ("teacher", self.teacher)) if one}

    def _describe_student(self, config: Config) -> str:
        return "random weights"

    def _fill_own(self, state: TrainState) -> None:
        saved = [one.checkpoint for role, one in self._sources().items() if one.checkpoint and role != "teacher"]
        for checkpoint in {one.path: one for one in saved}.values():
            checkpoint.verify(together=True)
        self._fill_student(state)
        if state.gram_teacher:
            state.begin_gram(self.anchor)

    def _fill_student(self, state: TrainState) -> None:
        state.initialise()


@dataclass(frozen=True)
class FromBackbone(FromScratch):
    backbone: StoredBackbone

    def _sources(self) -> dict[str, StoredBackbone]:
        return {"start": self.backbone} | super()._sources()

    def _describe_student(self, config: Config) -> str:
        return f"{config.init.weights}, with {'its' if self._takes_heads(config) else 'new'} heads"

    def _takes_heads(self, config: Config) -> bool:
        return self.backbone.heads is not None and config.init.carry == "teacher"

    def _fill_student(self, state: TrainState) -> None:
        state.initialise(self.backbone)
        if self._takes_heads(state.config):
            self.backbone.load_heads_into(state.student)
            copy_weights(state.ema, state.student)


@dataclass(frozen=True)
class FromStage(FromBackbone):
    """The checkpoint gives the heads too, or with `init.carry=everything` its whole state."""

    stage: Checkpoint

    def progress(self, config: Config, source: Source) -> DataProgress:
        positions = positions_in(self.stage, source) if config.init.carry == "everything" else []
        return DataProgress(config, source, 0, positions, config.run.skip)

    def remarks(self, config: Config) -> list[str]:
        off = [name for name in self.stage.config.loss_weights if name not in config.ext]
        return [*super().remarks(config), *(f"the earlier stage's loss {name!r} is not on in this one" for name in off)]

    def _describe_student(self, config: Config) -> str:
        if config.init.carry == "everything":
            return f"the student, optimizer and data position of {self.stage.path}"
        return f"the {config.init.network} of {self.stage.path}, with its heads; a new optimizer"

    def _fill_student(self, state: TrainState) -> None:
        if state.config.init.carry == "everything":
            state.initialise_added(state.student, state.ema)
            own = ("gram_teacher.", "frozen_teacher.")
            tensors = {key: one for key, one in state.tensors().items() if not key.startswith(own)}
            self.stage.load_into(without_new_heads(tensors, self.stage))
            return
        state.initialise(self.backbone)
        weights = named_weights(state.student).items()
        heads = {
            f"{self.backbone.network}.{name}": one.detach() for name, one in weights if not name.startswith("backbone.")
        }
        self.stage.load_into(without_new_heads(heads, self.stage))
        copy_weights(state.ema, state.student)
