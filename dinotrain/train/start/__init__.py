"""Where each network of a run starts from. All of it is found and checked before any weight is allocated."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from dinotrain.config.changes import all_changes
from dinotrain.config.fields import as_typed, leaves
from dinotrain.config.lengths import settle
from dinotrain.config.network import HeadsSpec, NetworkSpec
from dinotrain.config.schema import Config
from dinotrain.data.sampling.progress import DataProgress, positions_in
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError
from dinotrain.models.backbone import named_weights
from dinotrain.optim.effects import schedule_effects, standstill
from dinotrain.optim.ema import copy_weights
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.runs.history import Change, Origin
from dinotrain.runs.remote import located
from dinotrain.train.start.gram_teacher import describe_anchor, find_anchor
from dinotrain.train.start.resume import accepted_changes, fork_parent, stretches
from dinotrain.train.state import TrainState
from dinotrain.weights.backbone import choosing_by, find_checkpoint, in_checkpoint, open_backbone
from dinotrain.weights.stored import TRAINING_ONLY, StoredBackbone, load_network


@dataclass(frozen=True)
class Start:
    resumed: Checkpoint | None = None
    backbone: StoredBackbone | None = None
    earlier_stage: Checkpoint | None = None  # gives the heads too, or everything
    anchor: StoredBackbone | None = None  # the Gram teacher, if it begins with the run
    teacher: StoredBackbone | None = None  # frozen; without a checkpoint it has no heads yet
    planned_teacher: NetworkSpec | None = None  # for a plan, where another job has yet to train it
    forks: bool = False  # `resumed` is another run's
    changed: dict[str, str] = field(default_factory=dict)  # since `resumed`, by key
    noted: dict[str, str] = field(default_factory=dict)  # further changes, which need no consent
    effects: list[str] = field(default_factory=list)  # of the changes on the schedules

    @property
    def steps_done(self) -> int:
        return self.resumed.step if self.resumed else 0

    @property
    def needs_teacher_heads(self) -> bool:
        return self.teacher is not None and self.teacher.checkpoint is None

    def frozen_teacher(self, config: Config) -> NetworkSpec | None:
        if self.teacher:
            saved = self.teacher.checkpoint
            return NetworkSpec(self.teacher.spec, saved.config.heads if saved else config.heads)
        return self.resumed.frozen_teacher if self.resumed else self.planned_teacher

    def lineage(self) -> list[Origin]:
        if saved := self.resumed:
            return saved.lineage + [Origin(f"dinotrain's {saved.config.name}", saved.step, "parent")] * self.forks
        sources = {"start": self.backbone, "Gram teacher": self.anchor, "teacher": self.teacher}
        origins: dict[tuple[str, int], Origin] = {}
        for role, stored in sources.items():
            for origin in (*stored.lineage[:-1], stored.lineage[-1]._replace(role=role)) if stored else ():
                origins.setdefault(origin[:2], origin)
        return list(origins.values())

    def new_changes(self) -> list[Change]:
        fork = [f"forked from {self.resumed.path.absolute()}"] if self.resumed and self.forks else []
        return [Change(self.steps_done, what) for what in (*fork, *self.changed.values(), *self.noted.values())]

    def changes(self) -> list[Change]:
        return [*(self.resumed.changes if self.resumed else []), *self.new_changes()]

    def progress(self, config: Config, source: Source) -> DataProgress:
        saved = self.resumed or (self.earlier_stage if config.init.carry == "everything" else None)
        positions = positions_in(saved, source) if saved else []
        if not self.resumed:
            return DataProgress(config, source, 0, positions, config.run.skip)
        if "run.skip" in self.changed:  # its steps are those of the settings so far
            skipping = DataProgress(self.resumed.config, source, self.steps_done, positions, config.run.skip)
            positions = skipping.positions(self.steps_done)
        return DataProgress(config, source, self.steps_done, positions)

    def describe(self, config: Config) -> dict[str, str]:
        """Where each network comes from."""
        if self.resumed:
            return {"networks": f"all from {self.resumed.path}"}
        student = "random weights"
        if self.earlier_stage and config.init.carry == "everything":
            student = f"the student, optimizer and data position of {self.earlier_stage.path}"
        elif self.earlier_stage:
            student = f"the {config.init.network} of {self.earlier_stage.path}, with its heads; a new optimizer"
        elif self.backbone:
            student = f"{config.init.weights}, with new heads"
        teacher = "the student's moving average"
        if self.teacher:
            heads = f"heads trained on it for {config.distill.head_training.steps} steps first"
            teacher = f"{config.distill.teacher}, frozen, with {heads if self.needs_teacher_heads else 'its heads'}"
        gram = {"Gram": describe_anchor(config, self.anchor)} if config.gram_size else {}
        return {"student": student, "teacher": teacher, **gram}

    def remarks(self, config: Config) -> list[str]:
        """How the weights were found, and what had to be assumed about them."""
        sources = (self.backbone, config.init.weights), (self.anchor, config.gram.weights)
        lines = self.teacher.remarks(config.distill.teacher or "") if self.teacher else []
        for stored, name in ((stored, name) for stored, name in sources if stored and name):
            own, ours = stored.spec, config.model
            settled = {
                "normalisation": (stored.mean, stored.std) != (config.data.mean, config.data.std),
                "table": (own.table_offset, own.table_antialias) != (ours.table_offset, ours.table_antialias),
                **{key: getattr(own, key) != getattr(ours, key) for key in ("norm_eps", "rope_base")},
            }
            lines += stored.remarks(name, *(topic for topic, differs in settled.items() if differs))
        return list(dict.fromkeys(lines))

    def fill(self, state: TrainState) -> None:
        if self.teacher:
            assert self.teacher.checkpoint
            self.teacher.checkpoint.verify(together=True)
            load_network(self.teacher.checkpoint, f"{self.teacher.network}.", named_weights(state.teacher))
        if self.resumed:
            if self.forks:  # a run's own was verified when it was chosen
                self.resumed.verify(together=True)
            self.resumed.load_into(state.tensors(), exactly=True)
            return
        sources = [stored.checkpoint for stored in (self.backbone, self.anchor) if stored and stored.checkpoint]
        for saved in {saved.path: saved for saved in sources}.values():
            saved.verify(together=True)
        if self.earlier_stage and state.config.init.carry == "everything":
            own = ("gram_teacher.", "frozen_teacher.")
            self.earlier_stage.load_into({key: one for key, one in state.tensors().items() if not key.startswith(own)})
        else:
            state.initialise(self.backbone)
            if self.earlier_stage and self.backbone:
                heads = {name: one for name, one in named_weights(state.student).items() if "backbone." not in name}
                load_network(self.earlier_stage, f"{self.backbone.network}.", heads)
                copy_weights(state.ema, state.student)
        if state.gram_teacher:
            state.begin_gram(self.anchor)


def find_start(config: Config, source: Source | None, own: Checkpoint | None, images: int) -> tuple[Config, Start]:
    """`own` is the run's newest checkpoint. The config comes back settled."""
    saved = own or fork_parent(config)
    config = settle(config, images, saved.config if saved else None)
    if saved:
        config.init.first_step = config.init.first_step or saved.config.init.first_step
        config.record.stretches = stretches(config, saved)
        if own:  # a resume need not name these again
            config.run.from_, config.run.skip = (
                config.run.from_ or own.config.run.from_,
                config.run.skip or own.config.run.skip,
            )
        return config, _going_on(config, source, saved, forks=not own)
    for key, value, rule in leaves(config):
        if key in config.run.needs and value is None:
            raise UserError(f"recipe={config.name} needs {key}=: {rule.help[0].lower()}{rule.help[1:-1]}")
    backbone, stage = _matching_start(config)
    if stage and config.init.carry == "everything":
        config.init.first_step = config.init.first_step or stage.config.init.first_step + stage.step
    return config, Start(None, backbone, stage, find_anchor(config, 0), matching_teacher(config))


def _going_on(config: Config, source: Source | None, saved: Checkpoint, forks: bool) -> Start:
    changed = accepted_changes(config, source, saved, forks) if source else {}
    if config.gram.start_step >= saved.step:
        anchor = find_anchor(replace(config, run=replace(config.run, dir=str(run_of(saved.path).path))), saved.step)
        if forks and anchor and anchor.checkpoint and not config.gram.weights:
            raise UserError(
                f"a fork takes only its parent's snapshots; "
                f"give gram.weights={anchor.checkpoint.path} in place of gram.anchor_step"
            )
    teacher = matching_teacher(config) if config.distill.is_shared else None  # their checkpoints leave it out
    if teacher and not any(origin[:2] == teacher.lineage[-1][:2] for origin in saved.lineage):
        raise UserError(f"distill.teacher={config.distill.teacher} is no longer the one that the students began with")
    noted = {key: what for key, what in all_changes(saved.config, config).items() if key not in (*changed, "run.skip")}
    effects = schedule_effects(saved.config, saved.images, config, len(source), saved.step) if source else []
    if source and changed and (problem := standstill(config, len(source), saved.step)):
        effects.append(f"warning: {problem}")
    return Start(resumed=saved, teacher=teacher, forks=forks, changed=changed, noted=noted, effects=effects)


def _matching_start(config: Config) -> tuple[StoredBackbone | None, Checkpoint | None]:
    if config.init.weights is None:
        return None, None
    given, carry = f"init.weights={config.init.weights}", config.init.carry
    stage = None if carry == "backbone" else find_checkpoint(located(config.init.weights))
    if not stage and carry == "everything":
        raise UserError(f"{given} must be a checkpoint or a run folder with one, to carry on its optimizer")
    with choosing_by("init.network"):
        network, heads = config.init.network, config.model.heads
        stored = in_checkpoint(stage, network) if stage else open_backbone(config.init.weights, network, heads)
    needs = stored.misfits(config.model)
    if stage:
        prefixes = ("heads.", "model.", "optim.name", "loss.targets") if carry == "everything" else ("heads.",)
        theirs = {key: value for key, value, _ in leaves(stage.config) if key[6:] not in TRAINING_ONLY}
        needs += _words(
            {
                key: (theirs[key], value)
                for key, value, _ in leaves(config)
                if key.startswith(prefixes) and key in theirs
            }
        )
    _require(given, needs)
    return stored, stage


def matching_teacher(config: Config) -> StoredBackbone | None:
    if config.distill.teacher is None:
        return None
    path = located(config.distill.teacher)
    saved = find_checkpoint(path)
    with choosing_by("distill.network"):
        network = config.distill.network
        stored = in_checkpoint(saved, network) if saved else open_backbone(config.distill.teacher, network)
    needs = {
        "model.patch_size": (stored.spec.patch_size, config.model.patch_size),
        "model.channels": (stored.spec.channels, config.model.channels),
        "data.mean": (stored.mean, config.data.mean),
        "data.std": (stored.std, config.data.std),
    }
    heads = _fitting_heads(saved.config.heads, config.heads) if saved else ()
    _require(f"distill.teacher={config.distill.teacher}", [*_words(needs), *heads])
    return stored


def _fitting_heads(theirs: HeadsSpec, own: HeadsSpec) -> Iterator[str]:
    yield from _words({"heads.cls.prototypes": (theirs.cls.prototypes, own.cls.prototypes)})
    if own.for_patches and not theirs.for_patches:
        yield "heads.patch_mode=none"
    elif own.for_patches and theirs.for_patches and own.for_patches.prototypes != theirs.for_patches.prototypes:
        yield f"heads.patch_mode=separate heads.patch.prototypes={theirs.for_patches.prototypes}"


def _words(needs: dict[str, tuple[object, object]]) -> list[str]:
    """`needs` holds each key's needed and present value."""
    return [f"{key}={as_typed(needed)}" for key, (needed, present) in needs.items() if needed != present]


def _require(what: str, words: list[str]) -> None:
    if words:
        raise UserError(f"{what} does not fit these settings; it needs {' '.join(dict.fromkeys(words))}")
