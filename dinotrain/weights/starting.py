"""Opens the weights that a run started from, to compare its results with them."""

from dataclasses import replace
from functools import partial

from dinotrain.config.paths import is_gone, rebase_paths
from dinotrain.errors import UserError
from dinotrain.runs.folder import RunFolder
from dinotrain.weights.backbone import open_backbone
from dinotrain.weights.pixels import pixels_of_run
from dinotrain.weights.stored_backbone import StoredBackbone


def starting_weights_path(run: RunFolder) -> str | None:
    """The run's `init.weights`, which is None if it started from random weights."""
    return rebase_paths(run.stored_config()).init.weights


def open_run_start(run: RunFolder) -> StoredBackbone:
    """Gives those weights the run's channels, normalisation and size, so that only the training differs."""
    config = rebase_paths(run.stored_config())
    path = config.init.weights
    assert path is not None
    lineage, _ = run.past()
    starts = [origin for origin in lineage if origin.role == "start"]  # also those of its ancestors and its teacher
    # Only a hub model has its whole name in the lineage. A path that is gone must not be looked up on the hub.
    is_on_hub = any(origin.name.startswith(path) for origin in starts)
    if starts and is_gone(path) and not is_on_hub:
        raise UserError(f"{path} is gone")
    stored = open_backbone(path, config.init.network, config.model.heads)
    has_trained_on = bool(starts) and stored.lineage[-1].step not in {origin.step for origin in starts}
    recorded_digest = config.record.source_digest
    is_replaced = recorded_digest and recorded_digest != stored.digest()
    if has_trained_on or is_replaced or stored.misfits(config.model):
        raise UserError(f"{path} now holds other weights")
    adapted = replace(stored, spec=config.model, get=partial(stored.tensor_for, spec=config.model), checkpoint=None)
    return replace(adapted, **pixels_of_run(config, run.path))
