"""A picture of the crops and masks that the student gets. It comes from the code that training uses."""

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from dinotrain.config.schema import Config
from dinotrain.config.tools import BatchPictureSettings
from dinotrain.data.batches import MicroBatch, draw_batch, finish_batch
from dinotrain.data.sizes import config_at
from dinotrain.data.sources import open_source
from dinotrain.errors import UserError

GAP, HEADER = 4, 16
_LEAST_SIDE = 96  # smaller crops are enlarged by a whole factor
_MASK_GREY = 0.5


def write_batch_picture(config: Config, settings: BatchPictureSettings) -> Path:
    """A row for each image: its global crops, the same with their masks, its local crops and any Gram crops."""
    out = Path(settings.out).expanduser()
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise UserError(f"out={out} must end in .png, .jpg or .webp")
    source, rows = open_source(config.data.path, "data.path", config.data), list[list[tuple[str, Tensor]]]()
    for micro in range(min(-(-settings.images // config.batch.micro), config.micro_batches)):
        raw = draw_batch(config, source, settings.step - 1, micro)
        views = _views(
            config_at(config, settings.step - 1),
            finish_batch(raw, config, torch.device("cpu"), torch.float32, compiled=False),
        )
        rows += [[(name, crops[image]) for name, crops in views.items()] for image in range(config.batch.micro)]
    out.parent.mkdir(parents=True, exist_ok=True)
    _lay_out(rows[: settings.images], -(-_LEAST_SIDE // config.crops.global_size)).save(out)
    return out


def _views(config: Config, batch: MicroBatch) -> dict[str, Tensor]:
    """Each is [images, 3, H, W], from 0 to 1."""
    size, patch = config.crops.global_size, config.model.patch_size
    kinds = {"global": _shown(config, batch.global_crops)}
    if batch.masks:
        hidden = F.interpolate(batch.masks.hidden.view(-1, 1, size // patch, size // patch).float(), size) > 0
        kinds["masked"] = kinds["global"].masked_fill(hidden, _MASK_GREY)
    if batch.local_crops is not None:
        kinds["local"] = _shown(config, batch.local_crops)
    if batch.gram_crops is not None:
        kinds["Gram"] = F.interpolate(_shown(config, batch.gram_crops), size, mode="area")
    split = {kind: crops.split(config.batch.micro) for kind, crops in kinds.items()}
    return {f"{kind} {view}": crops for kind, views in split.items() for view, crops in enumerate(views, 1)}


def _shown(config: Config, crops: Tensor) -> Tensor:
    """Ordinary pictures as they are. Other data: its first three channels, over ±2.5 deviations."""
    mean, std = (torch.tensor(values)[:, None, None] for values in (config.data.mean, config.data.std))
    pixels = crops * std + mean if config.unit_range and std.min() > 0.05 else crops / 5 + 0.5
    return pixels[:, [min(channel, pixels.shape[1] - 1) for channel in range(3)]].clamp(0, 1)


def _lay_out(rows: list[list[tuple[str, Tensor]]], zoom: int) -> Image.Image:
    sides = [zoom * crop.shape[-1] for _, crop in rows[0]]
    sheet = Image.new("RGB", (sum(sides) + GAP * (len(sides) + 1), HEADER + len(rows) * (max(sides) + GAP)), "white")
    for number, row in enumerate(rows):
        left = GAP
        for (name, crop), side in zip(row, sides, strict=True):
            tile = Image.fromarray((255 * crop).round().byte().permute(1, 2, 0).numpy())
            sheet.paste(
                tile.resize((side, side), Image.Resampling.NEAREST), (left, HEADER + number * (max(sides) + GAP))
            )
            if number == 0:
                ImageDraw.Draw(sheet).text((left, 2), name, "black")
            left += side + GAP
    return sheet
