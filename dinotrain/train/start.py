"""Where a run starts from. All of it is found and checked before any weight is allocated."""

from dataclasses import dataclass, fields
from pathlib import Path

from dinotrain.config.changes import result_changes
from dinotrain.config.fields import as_typed
from dinotrain.config.network import NetworkSpec
from dinotrain.config.schema import Config
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.train.learner import Learner
from dinotrain.weights.stored import StoredBackbone, find_checkpoint, load_teacher, open_backbone

# Model settings that act only at initialisation or as the student's noise, so stored weights may differ in them.
_TRAINING_ONLY = ("token_std", "rope_rescale", "drop_path", "drop_path_kind")


@dataclass(frozen=True)
class Start:
    resumed: Checkpoint | None = None
    backbone: StoredBackbone | None = None
    gram_teacher: StoredBackbone | None = None
    teacher: Checkpoint | None = None

    @property
    def steps_done(self) -> int:
        return self.resumed.step if self.resumed else 0

    @property
    def frozen_teacher(self) -> NetworkSpec | None:
        if self.teacher:
            return NetworkSpec(self.teacher.config.model, self.teacher.config.heads)
        return self.resumed.frozen_teacher if self.resumed else None

    def fill(self, learner: Learner) -> None:
        if self.resumed:
            self.resumed.load_into(learner.state(), exactly=True)  # it was verified when it was chosen
            return
        for saved in (*(stored and stored.checkpoint for stored in (self.backbone, self.gram_teacher)), self.teacher):
            if saved:
                saved.verify(together=True)
        learner.initialise(self.backbone)
        if self.gram_teacher and learner.gram_teacher:
            self.gram_teacher.load_into(learner.gram_teacher.backbone)
        if self.teacher:
            load_teacher(self.teacher, learner.teacher)


def find_start(config: Config, source: Source, saved: Checkpoint | None) -> Start:
    if saved:
        _check_resume(config, source, saved)
        return Start(resumed=saved)
    return Start(
        backbone=_matching_backbone(config, "init.weights", config.init.weights),
        gram_teacher=_matching_backbone(config, "gram.weights", config.gram.weights),
        teacher=_matching_teacher(config),
    )


def _check_resume(config: Config, source: Source, saved: Checkpoint) -> None:
    assert config.run.steps is not None
    changes = result_changes(saved.config, config)
    if saved.data_fingerprint != source.fingerprint:
        changes["data"] = f"the images or their mixture have changed ({saved.images} then, {len(source)} now)"
    held = f"run.dir={config.run.dir} holds a run at step {saved.step}"
    for key, change in changes.items():
        if key.startswith(("model.", "heads.", "distill.")) and key.removeprefix("model.") not in _TRAINING_ONLY:
            raise UserError(f"{held}, but {change}. Its networks cannot change, so choose a new run.dir")
    if changes and not config.run.accept_changes:
        shown = list(changes.values())
        listed = "; ".join(shown[:5]) + (f"; and {len(shown) - 5} more" if len(shown) > 5 else "")
        raise UserError(f"{held}, but {listed}. Choose a new run.dir, or add run.accept_changes=true to go on anyway")
    if config.run.steps < saved.step:
        raise UserError(f"{held}, which is past run.steps={config.run.steps}")


def _matching_backbone(config: Config, key: str, path: str | None) -> StoredBackbone | None:
    if path is None:
        return None
    stored = open_backbone(path)
    needs = {
        f"model.{field.name}": (getattr(stored.spec, field.name), getattr(config.model, field.name))
        for field in fields(stored.spec)
        if field.name not in _TRAINING_ONLY
    }
    needs |= {"data.mean": (stored.mean, config.data.mean), "data.std": (stored.std, config.data.std)}
    _require(f"{key}={path}", needs)
    return stored


def _matching_teacher(config: Config) -> Checkpoint | None:
    if config.distill.teacher is None:
        return None
    given = f"distill.teacher={config.distill.teacher}"
    saved = find_checkpoint(Path(config.distill.teacher).expanduser())
    if saved is None:
        raise UserError(f"{given} must be a checkpoint or a run folder with one, because the teacher needs its heads")
    theirs = saved.config
    needs: dict[str, tuple[object, object]] = {
        "model.patch_size": (theirs.model.patch_size, config.model.patch_size),
        "model.channels": (theirs.model.channels, config.model.channels),
        "data.mean": (theirs.data.mean, config.data.mean),
        "data.std": (theirs.data.std, config.data.std),
        "heads.cls.prototypes": (theirs.heads.cls.prototypes, config.heads.cls.prototypes),
    }
    their_head, own_head = theirs.heads.for_patches, config.heads.for_patches
    if own_head and their_head and their_head.prototypes != own_head.prototypes:
        needs["heads.patch_mode"] = ("separate", config.heads.patch_mode)
        needs["heads.patch.prototypes"] = (their_head.prototypes, config.heads.patch.prototypes)
    elif own_head and not their_head:
        needs["heads.patch_mode"] = ("none", config.heads.patch_mode)
    _require(given, needs)
    return saved


def _require(what: str, needs: dict[str, tuple[object, object]]) -> None:
    """`needs` holds each key's needed and present value."""
    words = [f"{key}={as_typed(needed)}" for key, (needed, present) in needs.items() if needed != present]
    if words:
        raise UserError(f"{what} does not fit this recipe; it needs {' '.join(words)}")
