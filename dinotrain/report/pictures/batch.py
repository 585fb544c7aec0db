"""A picture of the crops and masks that the student gets. It comes from the code that training uses."""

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
from dinotrain.report.pictures.drawing import picture_path, save_picture, sheet, tile, visible
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located

_LEAST_SIDE = 96  # smaller crops are enlarged by a whole factor
_MASK_GREY = 0.5


def write_batch_picture(config: Config, settings: BatchPictureSettings) -> Path:
    """A row for each image: its global crops, the same with their masks, its local crops and any Gram crops."""
    out = picture_path(settings.out, config.data.path)
    source, rows = open_data(config), list[list[tuple[str, Tensor]]]()
    config, source = _as_in_the_run(config, source, settings.step)
    for micro in range(min(-(-settings.images // config.batch.micro), config.micro_batches)):
        raw = draw_batch(config, source, settings.step - 1, micro)
        views = _views(
            config_at(config, settings.step - 1),
            finish_batch(raw, config, torch.device("cpu"), torch.float32, compiled=False),
        )
        rows += [[(name, crops[image]) for name, crops in views.items()] for image in range(config.batch.micro)]
    zoom = -(-_LEAST_SIDE // config.crops.global_size)
    tiles = [
        [(name, tile(crop, (zoom * crop.shape[-1],) * 2)) for name, crop in row] for row in rows[: settings.images]
    ]
    save_picture(sheet(tiles), out)
    return out


def _as_in_the_run(config: Config, source: Source, step: int) -> tuple[Config, Source]:
    """Where `run.dir` holds a run, its checkpoints say how far each source had come."""
    run = RunFolder(located(config.run.dir or ""))
    if not (steps := run.checkpoint_steps()):
        return config, DataProgress(config, source, skip=config.run.skip).feed
    saved = Checkpoint.open(run.checkpoint_path(max((one for one in steps if one < step), default=steps[0])))
    if step <= (changed := max((one.step for one in saved.changes if changes_batches(one.what)), default=-1)):
        raise UserError(f"{run.path} changed its batches after step {changed}, and has no checkpoint before")
    config = replace(config, init=replace(config.init, first_step=saved.config.init.first_step))
    return config, DataProgress(config, source, saved.step, positions_in(saved, source)).feed


def _views(config: Config, batch: MicroBatch) -> dict[str, Tensor]:
    """Each is [images, 3, H, W], from 0 to 1."""
    size, patch = config.crops.global_size, config.model.patch_size
    kinds = {"global": _shown(config, batch.global_crops)}
    if batch.masks:
        mask = F.interpolate(batch.masks.mask.view(-1, 1, size // patch, size // patch).float(), size) > 0
        kinds["masked"] = kinds["global"].masked_fill(mask, _MASK_GREY)
    if batch.local_crops is not None:
        kinds["local"] = _shown(config, batch.local_crops)
    if batch.gram_crops is not None:
        kinds["Gram"] = F.interpolate(_shown(config, batch.gram_crops), size, mode="area")
    split = {kind: crops.split(config.batch.micro) for kind, crops in kinds.items()}
    return {f"{kind} {view}": crops for kind, views in split.items() for view, crops in enumerate(views, 1)}


def _shown(config: Config, crops: Tensor) -> Tensor:
    return visible(crops, config.data.mean, config.data.std)
