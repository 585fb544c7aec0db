"""Draws the crops and masks that the student gets at one step, using the same code as training."""

import math
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from dinotrain.config.changes import changes_batches
from dinotrain.config.schema.tools import BatchPictureSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.batches import MicroBatch, draw_batch, finish_batch
from dinotrain.data.sampling.progress import DataProgress, positions_in
from dinotrain.data.sampling.sizes import config_at
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_data
from dinotrain.errors import UserError
from dinotrain.report.pictures.drawing import Row, picture_path, save_picture, sheet, tile, visible
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located

_MIN_GLOBAL_SIDE = 96  # Smaller crops are enlarged by a whole factor.
_MASK_GREY = 0.5


def write_batch_picture(config: Config, settings: BatchPictureSettings) -> Path:
    """Draws a row for each image: its global crops, the same with their masks, its local crops and any Gram crops."""
    out = picture_path(settings.out, config.data.path)
    config, source = _restore_data_order(config, open_data(config), settings.step)
    step_index = settings.step - 1
    zoom = math.ceil(_MIN_GLOBAL_SIDE / config.crops.global_size)
    micro_batches = min(math.ceil(settings.images / config.batch.micro), config.micro_batches)

    rows: list[Row] = []
    for micro in range(micro_batches):
        raw_batch = draw_batch(config, source, step_index, micro)
        batch = finish_batch(raw_batch, config, torch.device("cpu"), torch.float32, compiled=False)
        columns = _crop_columns(config_at(config, step_index), batch)
        for image in range(min(config.batch.micro, settings.images - len(rows))):
            row = []
            for caption, crops in columns.items():
                side = zoom * crops.shape[-1]
                row.append((caption, tile(crops[image], (side, side))))
            rows.append(row)
    save_picture(sheet(rows), out)
    return out


def _restore_data_order(config: Config, source: Source, step: int) -> tuple[Config, Source]:
    """Returns the config and source that give the batch of `step`.

    If `run.dir` holds a run, the last checkpoint before that step says how far each source had been read.
    """
    run = RunFolder(located(config.run.dir or ""))
    checkpoint_steps = run.checkpoint_steps()
    if not checkpoint_steps:
        return config, DataProgress(config, source, skip=config.run.skip).feed

    earlier_steps = [saved_step for saved_step in checkpoint_steps if saved_step < step]
    checkpoint = Checkpoint.open(run.checkpoint_path(max(earlier_steps, default=checkpoint_steps[0])))
    last_change = max((change.step for change in checkpoint.changes if changes_batches(change.what)), default=-1)
    if step <= last_change:
        raise UserError(f"{run.path} changed its batches after step {last_change}, and has no checkpoint before")
    config = replace(config, init=replace(config.init, first_step=checkpoint.config.init.first_step))
    return config, DataProgress(config, source, checkpoint.step, positions_in(checkpoint, source)).feed


def _crop_columns(config: Config, batch: MicroBatch) -> dict[str, Tensor]:
    """Returns each view of the batch's images by its caption, as RGB [images, 3, H, W] from 0 to 1."""

    def to_rgb(crops: Tensor) -> Tensor:
        return visible(crops, config.data.mean, config.data.std)

    size = config.crops.global_size
    crops_by_kind = {"global": to_rgb(batch.global_crops)}
    if batch.masks:
        grid = size // config.model.patch_size
        is_masked = F.interpolate(batch.masks.mask.view(-1, 1, grid, grid).float(), size) > 0
        crops_by_kind["masked"] = crops_by_kind["global"].masked_fill(is_masked, _MASK_GREY)
    if batch.local_crops is not None:
        crops_by_kind["local"] = to_rgb(batch.local_crops)
    if batch.gram_crops is not None:
        crops_by_kind["Gram"] = F.interpolate(to_rgb(batch.gram_crops), size, mode="area")

    columns = {}
    for kind, crops in crops_by_kind.items():
        for number, view in enumerate(crops.split(config.batch.micro), 1):
            columns[f"{kind} {number}"] = view
    return columns
