"""Chooses how a job starts, and checks that its settings fit the weights or the checkpoint."""

from dataclasses import replace

from dinotrain.config.changes import all_changes
from dinotrain.config.fields import leaves
from dinotrain.config.lengths import fitted_heads, resolve_lengths
from dinotrain.config.schema.training import Config
from dinotrain.config.validate import help_as_clause
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError, warning
from dinotrain.optim.schedule_changes import schedule_effects, why_nothing_is_learnt
from dinotrain.plugins.selection import plugin_records
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.runs.remote import located
from dinotrain.train.start.base import Start
from dinotrain.train.start.changes import accepted_changes, schedule_stretches
from dinotrain.train.start.data_changes import MISREAD, describe_misreading
from dinotrain.train.start.fresh import FromBackbone, FromScratch, FromStage
from dinotrain.train.start.gram_teacher import find_anchor
from dinotrain.train.start.matching import matching_teacher, open_starting_weights
from dinotrain.train.start.pixels import check_input_format, record_reading
from dinotrain.train.start.resume import Fork, Resume, fork_parent
from dinotrain.weights.backbone import find_checkpoint
from dinotrain.weights.pixels import reading_of_run
from dinotrain.weights.stored_backbone import StoredBackbone


def find_start(config: Config, source: Source | None, newest: Checkpoint | None, images: int) -> tuple[Config, Start]:
    """Returns the settings with their lengths in steps and their `record` filled in, and the start.

    `newest` is the run's newest checkpoint. `source` is None for a plan that cannot open the data.
    """
    saved = newest or fork_parent(config)
    if not saved:
        config = _with_heads_of_earlier_run(config, images)
    config = resolve_lengths(config, images, saved.config if saved else None)
    config.record.plugins = plugin_records(config, source.plugin_names if source else ())
    if saved:
        return config, _from_checkpoint(config, source, saved, is_fork=newest is None)
    return config, _new_run(config, source)


def _with_heads_of_earlier_run(config: Config, images: int) -> Config:
    """A run that was queued behind its earlier stage or its teacher could not yet know the sizes of their heads."""
    path = config.distill.teacher if config.init.carry == "backbone" else config.init.weights
    if not path or (config.heads.cls.prototypes and config.heads.patch.prototypes):
        return config
    earlier = find_checkpoint(located(path))
    if not earlier or not earlier.config.heads.cls.has_prototypes:
        return config
    return replace(config, heads=fitted_heads(config.heads, images, earlier.config.heads))


def _new_run(config: Config, source: Source | None) -> Start:
    for key, value, info in leaves(config):
        if key in config.run.needs and value is None:
            raise UserError(f"recipe={config.name} needs {key}=: {help_as_clause(info)}")
    backbone = None
    stage = None
    if config.init.weights:
        backbone, stage = open_starting_weights(config)
    config.record.source_size = backbone.valid_size(backbone.image_size) if backbone else None
    config.record.source_digest = backbone.digest() if backbone else None
    anchor = find_anchor(config, steps_done=0)
    teacher = matching_teacher(config)
    check_input_format(config, source, backbone, teacher, anchor)
    record_reading(config, source, [weights.reading for weights in (backbone, teacher) if weights])

    if not backbone:
        return FromScratch(teacher, anchor)
    if not stage:
        return FromBackbone(teacher, anchor, backbone)
    if config.init.carry == "everything" and not config.init.first_step:
        config.init.first_step = stage.config.init.first_step + stage.step
    return FromStage(teacher, anchor, backbone, stage)


def _from_checkpoint(config: Config, source: Source | None, saved: Checkpoint, is_fork: bool) -> Start:
    _carry_over(config, source, saved, is_fork)
    changed = accepted_changes(config, source, saved, is_fork) if source else {}
    if config.gram.start_step >= saved.step:
        _check_coming_anchor(config, saved, is_fork)
    teacher = _shared_teacher(config, saved)
    noted = _harmless_changes(config, source, saved, changed)
    effects = _effects_on_schedules(config, source, saved, has_changes=bool(changed)) if source else []
    if is_fork:
        return Fork(teacher, saved, changed, noted, effects)
    return Resume(teacher, saved, changed, noted, effects)


def _carry_over(config: Config, source: Source | None, saved: Checkpoint, is_fork: bool) -> None:
    """Copies into `config` what the checkpoint knows of the run's past."""
    config.init.first_step = config.init.first_step or saved.config.init.first_step
    config.record.source_size = saved.config.record.source_size
    config.record.source_digest = saved.config.record.source_digest
    config.record.stretches = schedule_stretches(config, saved)
    if not is_fork:  # a resume need not name these again
        config.run.from_ = config.run.from_ or saved.config.run.from_
        config.run.skip = config.run.skip or saved.config.run.skip
    record_reading(config, source, [reading_of_run(saved.config, run_of(saved.path).path)])


def _check_coming_anchor(config: Config, saved: Checkpoint, is_fork: bool) -> None:
    """The Gram loss has not begun yet. Its teacher is looked for now, so that the run does not fail at that step."""
    in_saved_run = replace(config, run=replace(config.run, dir=str(run_of(saved.path).path)))
    anchor = find_anchor(in_saved_run, saved.step)
    if is_fork and anchor and anchor.checkpoint and not config.gram.weights:
        raise UserError(
            "a fork takes only its parent's snapshots; "
            f"give gram.weights={anchor.checkpoint.path} in place of gram.anchor_step"
        )


def _shared_teacher(config: Config, saved: Checkpoint) -> StoredBackbone | None:
    """The teacher of several students is not in their checkpoints, and so is opened again."""
    teacher = matching_teacher(config) if config.distill.is_shared else None
    if teacher and not any(origin[:2] == teacher.lineage[-1][:2] for origin in saved.lineage):  # name and step
        raise UserError(f"distill.teacher={config.distill.teacher} is no longer the one that the students began with")
    return teacher


def _harmless_changes(
    config: Config, source: Source | None, saved: Checkpoint, changed: dict[str, str]
) -> dict[str, str]:
    """The changes that need no consent, but are recorded in the run's history."""
    noted = {key: text for key, text in all_changes(saved.config, config).items() if key not in (*changed, "run.skip")}
    if source and "data" not in changed:
        misreading = describe_misreading(source, saved)
        if misreading:
            noted[MISREAD] = (
                f"{misreading}. The steps so far learned from that reading, and the next ones read them rightly"
            )
    return noted


def _effects_on_schedules(config: Config, source: Source, saved: Checkpoint, has_changes: bool) -> list[str]:
    effects = schedule_effects(saved.config, saved.images or len(source), config, len(source), saved.step)
    if has_changes:
        problem = why_nothing_is_learnt(config, len(source), saved.step)
        if problem:
            effects.append(warning(problem))
    return effects
