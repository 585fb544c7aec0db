"""Finds the anchor: the stored weights that the Gram teacher starts from."""

from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.runs.folder import run_of
from dinotrain.runs.remote import located
from dinotrain.weights.backbone import choosing_by, find_checkpoint, open_backbone
from dinotrain.weights.stored_backbone import StoredBackbone

# DINOv3 takes its anchor after 200,000 of the 7B run's million steps.
_DEFAULT_SHARE_OF_EARLIER_STAGE = 0.2


def find_anchor(config: Config, steps_done: int) -> StoredBackbone | None:
    """None if the Gram teacher starts as a copy of the EMA model, or from a snapshot that the run has yet to take."""
    if not config.gram_size:
        return None
    gram = config.gram
    if gram.weights:
        if gram.anchor_step is None:
            return _open_anchor(config, gram.weights)
        return _anchor_in_run(config, gram.weights)

    if gram.start_step:  # the anchor is one of this run's own snapshots
        if gram.anchor_step is None or gram.anchor_step > steps_done:
            return None
        return _anchor_in_run(config, config.run.dir)

    continues_a_stage = config.init.weights and config.init.carry == "everything"
    if gram.anchor_step is None and not continues_a_stage:
        return None
    return _anchor_in_run(config, config.init.weights)


def describe_anchor(config: Config, anchor: StoredBackbone | None) -> str:
    """One line for the log and the plan: where the Gram teacher comes from, and when it is refreshed."""
    gram = config.gram
    if gram.max_refreshes == 0:
        refreshes = "never refreshed"
    elif gram.max_refreshes is None:
        refreshes = f"refreshed every {gram.refresh_every:,} steps, without end"
    else:
        refreshes = f"refreshed every {gram.refresh_every:,} steps, {gram.max_refreshes} times"
    return f"{_describe_origin(config, anchor)}; used from step {gram.start_step:,}, {refreshes}"


def _describe_origin(config: Config, anchor: StoredBackbone | None) -> str:
    gram = config.gram
    if not anchor:
        step = gram.start_step if gram.anchor_step is None else gram.anchor_step
        return f"this run's EMA at step {step:,}"

    if gram.weights:
        origin = gram.weights
    elif config.init.weights and not gram.start_step:
        origin = config.init.weights
    else:
        origin = "this run's EMA"
    if anchor.step:
        origin += f" at step {anchor.step:,}"
    if gram.network != "teacher":
        origin += f" ({gram.network})"
    return origin


def _anchor_in_run(config: Config, run_path: str | None) -> StoredBackbone:
    """The snapshot or checkpoint at `gram.anchor_step`, or else an early snapshot."""
    if run_path is None:
        raise UserError("gram.anchor_step needs a run to take it from: gram.weights, init.weights or gram.start_step")
    path = located(run_path)
    run = run_of(path)
    snapshot_steps = run.snapshot_steps() if config.gram.network == "teacher" else []  # a snapshot has no student

    step = config.gram.anchor_step
    if step is None and snapshot_steps:
        saved = find_checkpoint(path)
        if saved:
            wanted = _DEFAULT_SHARE_OF_EARLIER_STAGE * saved.step
            step = min(snapshot_steps, key=lambda snapshot_step: abs(snapshot_step - wanted))
    if step in snapshot_steps:
        return _open_anchor(config, str(run.snapshot_path(step)))
    if step in run.checkpoint_steps():
        return _open_anchor(config, str(run.checkpoint_path(step)))

    kept = ", ".join(map(str, sorted({*snapshot_steps, *run.checkpoint_steps()}))) or "none"
    at_step = f" at step {step}" if step else ""
    raise UserError(
        f"{run.path} has no snapshot{at_step} for the Gram teacher; "
        f"set gram.anchor_step to a step that it has kept ({kept}), or name other weights with gram.weights"
    )


def _open_anchor(config: Config, path: str) -> StoredBackbone:
    with choosing_by("gram.network"):
        anchor = open_backbone(path, config.gram.network, config.model.heads)
    if needed := anchor.misfits(config.model):
        raise UserError(f"the Gram teacher {path} must have the student's shape; it needs {' '.join(needed)}")
    return anchor
