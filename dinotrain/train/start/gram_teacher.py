"""Which weights the Gram teacher starts as."""

from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.runs.folder import run_of
from dinotrain.runs.remote import located
from dinotrain.weights.backbone import choosing_by, find_checkpoint, open_backbone
from dinotrain.weights.stored_backbone import StoredBackbone

_EARLY = 0.2  # of the earlier stage, as 200,000 of the 7B run's million steps


def find_anchor(config: Config, steps_done: int) -> StoredBackbone | None:
    """None for the EMA as it is at the start step, and for a snapshot that the run has yet to take."""
    gram = config.gram
    if not config.gram_size:
        return None
    step, given = gram.anchor_step, gram.weights or config.init.weights
    if gram.start_step and not gram.weights:
        if step is None or step > steps_done:
            return None
        given = config.run.dir
    elif step is None and (gram.weights or not given or config.init.carry != "everything"):
        return _fitting(config, gram.weights) if gram.weights else None
    if given is None:
        raise UserError("gram.anchor_step needs a run to take it from: gram.weights, init.weights or gram.start_step")
    path = located(given)
    run = run_of(path)
    steps = run.snapshot_steps() if gram.network == "teacher" else []  # a snapshot holds no student
    if step is None and steps and (saved := find_checkpoint(path)):
        step = min(steps, key=lambda one: abs(one - _EARLY * saved.step))
    if step in steps:
        return _fitting(config, str(run.snapshot_path(step)))
    if step in run.checkpoint_steps():
        return _fitting(config, str(run.checkpoint_path(step)))
    known = ", ".join(map(str, sorted({*steps, *run.checkpoint_steps()}))) or "none"
    raise UserError(
        f"{run.path} has no snapshot{f' at step {step}' * bool(step)} for the Gram teacher; "
        f"set gram.anchor_step to a step that it has kept ({known}), or name other weights with gram.weights"
    )


def describe_anchor(config: Config, anchor: StoredBackbone | None) -> str:
    gram = config.gram
    if anchor:
        given = gram.weights or (None if gram.start_step else config.init.weights)
        source = (given or "this run's EMA") + f" at step {anchor.step:,}" * bool(anchor.step)
        source += f" ({gram.network})" * (gram.network != "teacher")
    else:
        step = gram.start_step if gram.anchor_step is None else gram.anchor_step
        source = f"this run's EMA at step {step:,}"
    times = "without end" if gram.max_refreshes is None else f"{gram.max_refreshes} times"
    refreshes = (
        "never refreshed" if gram.max_refreshes == 0 else f"refreshed every {gram.refresh_every:,} steps, {times}"
    )
    return f"{source}; used from step {gram.start_step:,}, {refreshes}"


def _fitting(config: Config, path: str) -> StoredBackbone:
    with choosing_by("gram.network"):
        stored = open_backbone(path, config.gram.network, config.model.heads)
    if needs := stored.misfits(config.model):
        raise UserError(f"the Gram teacher {path} must have the student's shape; it needs {' '.join(needs)}")
    return stored
