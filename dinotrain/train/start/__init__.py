"""Where each network of a run starts from. All of it is found and checked before any weight is allocated."""

from dataclasses import replace

from dinotrain.config.changes import all_changes
from dinotrain.config.fields import leaves
from dinotrain.config.lengths import settle
from dinotrain.config.schema.training import Config
from dinotrain.data.sources.base import Source
from dinotrain.errors import UserError, warning
from dinotrain.optim.schedule_changes import schedule_effects, standstill
from dinotrain.plugins.selection import recorded
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import run_of
from dinotrain.train.start.base import Start as Start
from dinotrain.train.start.changes import accepted_changes, fork_parent, stretches
from dinotrain.train.start.data_changes import MISREAD, misreading
from dinotrain.train.start.fresh import FromBackbone, FromScratch, FromStage
from dinotrain.train.start.gram_teacher import find_anchor
from dinotrain.train.start.matching import matching_start
from dinotrain.train.start.matching import matching_teacher as matching_teacher
from dinotrain.train.start.pixels import record_going_on, record_new_run
from dinotrain.train.start.resume import Fork, Resume


def find_start(config: Config, source: Source | None, own: Checkpoint | None, images: int) -> tuple[Config, Start]:
    """`own` is the run's newest checkpoint. The config comes back settled."""
    saved = own or fork_parent(config)
    config = settle(config, images, saved.config if saved else None)
    config.record.plugins = recorded(config, source.plugin_names if source else ())
    if saved:
        config.init.first_step = config.init.first_step or saved.config.init.first_step
        config.record.stretches = stretches(config, saved)
        if own:  # a resume need not name these again
            config.run.from_, config.run.skip = (
                config.run.from_ or own.config.run.from_,
                config.run.skip or own.config.run.skip,
            )
        record_going_on(config, source, saved)
        return config, _going_on(config, source, saved, forks=not own)
    for key, value, rule in leaves(config):
        if key in config.run.needs and value is None:
            raise UserError(f"recipe={config.name} needs {key}=: {rule.help[0].lower()}{rule.help[1:-1]}")
    backbone, stage = matching_start(config) if config.init.weights else (None, None)
    anchor, teacher = find_anchor(config, 0), matching_teacher(config)
    record_new_run(config, source, backbone, teacher, anchor)
    if not backbone:
        return config, FromScratch(teacher, anchor)
    if not stage:
        return config, FromBackbone(teacher, anchor, backbone)
    if config.init.carry == "everything":
        config.init.first_step = config.init.first_step or stage.config.init.first_step + stage.step
    return config, FromStage(teacher, anchor, backbone, stage)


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
    if source and "data" not in changed and (misread := misreading(source, saved)):
        noted[MISREAD] = f"{misread}. The steps so far learned from that reading, and the next ones read them rightly"
    effects = (
        schedule_effects(saved.config, saved.images or len(source), config, len(source), saved.step) if source else []
    )
    if source and changed and (problem := standstill(config, len(source), saved.step)):
        effects.append(warning(problem))
    return (Fork if forks else Resume)(teacher, saved, changed, noted, effects)
