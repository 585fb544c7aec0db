"""`dinotrain visualize` of a model."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinotrain.config.schema.inference import PictureSettings
from dinotrain.data.augment.crops import as_tensor
from dinotrain.data.reading import ReadAhead
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.readings import reading_of
from dinotrain.distributed.collectives import is_main
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.eval.probes.neighbours import search
from dinotrain.inference.features import Inference, inference, say
from dinotrain.inference.inside import cls_attention
from dinotrain.report.pictures.drawing import picture_path, save_picture, sheet, tile, visible
from dinotrain.report.pictures.features import Seen, attention_picture, pca_comparison, pca_picture, similarity_picture
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located
from dinotrain.weights.backbone import choosing_by
from dinotrain.weights.stored import StoredBackbone

_MAX_ASPECT, _MOST_COLUMNS, _NEIGHBOUR_SIDE = 4, 8, 112


def visualize(settings: PictureSettings) -> None:
    out = picture_path(settings.out or f"{settings.task}.png", settings.data.path)

    def usual_size(stored: StoredBackbone) -> int:
        return stored.image_size * (1 if settings.task == "neighbours" else 2)

    with inference(settings, usual_size) as run, torch.no_grad():
        source = run.open(settings.data.path, "data.path")
        images = _some_images(run, source, settings.images)
        if settings.task == "neighbours":
            picture = _neighbours(run, settings, source, list(images))
        elif not is_main():
            return
        elif settings.task == "attention":
            picture = attention_picture([_look(run, image, True) for image in images.values()], settings.mass)
        else:
            columns = {}
            for name, own in _columns(run, settings):
                columns[name] = [_look(own, image) for image in _as_read_for(own, source, images, run)]
            if settings.task == "similarity":
                picture = similarity_picture(columns, settings.point)
            elif settings.history or settings.compare:
                picture = pca_comparison(columns, settings.foreground)
            else:
                picture = pca_picture(columns["model"], settings.foreground)
        if is_main():
            save_picture(picture, out)
        say(f"wrote {out}")


def _some_images(run: Inference, source: Source, count: int) -> dict[int, Tensor]:
    tried = (
        np.arange(len(source))
        if len(source) <= count
        else stream_indices(0, len(source), 0, min(4 * count, len(source)))
    )
    images: dict[int, Tensor] = {}
    for index, pixels in zip(
        tried.tolist(), ReadAhead(source).images(tried.tolist(), run.viewing.decoding()), strict=True
    ):
        if isinstance(pixels, UnreadableImage):
            say(f"warning: left out {pixels}")
        elif len(images) < count:
            images[index] = as_tensor(pixels)
        else:
            break
    if not images:
        raise UserError("none of the images could be read")
    return images


def _as_read_for(own: Inference, source: Source, images: dict[int, Tensor], first: Inference) -> list[Tensor]:
    """The images that the `first` model is shown, through the window of this one."""
    if own.stored is first.stored:
        return list(images.values())
    data = own.settings.data
    theirs = source if data == first.settings.data else open_source(data.path, "data.path", data, plugins=own.settings)
    own.admit(f"data.path={data.path}", reading_of(theirs))
    if len(theirs) != len(source) or any(theirs.key(index) != source.key(index) for index in images):
        raise UserError(
            f"{own.settings.model} was trained on other tiles than {first.settings.model}, so they have none in "
            "common to show; give data.tiles.* for both, with as_trained=false"
        )
    pixels = list(ReadAhead(theirs).images(list(images), own.viewing.decoding()))
    for one in pixels:
        if isinstance(one, UnreadableImage):
            raise UserError(f"{own.settings.model} cannot take {one}")
    return [as_tensor(one) for one in pixels if not isinstance(one, UnreadableImage)]


def _look(run: Inference, image: Tensor, with_attention: bool = False) -> Seen:
    """The whole image, with `image_size` as its shorter side. A panorama gets smaller."""
    spec, viewing = run.backbone.spec, run.viewing
    zoom = viewing.size / max(min(image.shape[1:]), max(image.shape[1:]) / _MAX_ASPECT)
    sides = [max(round(side * zoom / spec.patch_size) * spec.patch_size, spec.least_side) for side in image.shape[1:]]
    pixels = viewing.normalise(F.interpolate(image[None], sides, mode="bicubic", antialias=True).to(run.device))
    grid = [side // spec.patch_size for side in sides]
    with cls_attention(run.backbone, with_attention) as maps:
        patches = run.backbone(pixels).patches[0].float().unflatten(0, grid).cpu()
    attention = maps[0][0].unflatten(1, grid).cpu() if maps else None
    return Seen(visible(pixels[0].cpu(), viewing.mean, viewing.std), patches, attention)


def _columns(run: Inference, settings: PictureSettings) -> Iterator[tuple[str, Inference]]:
    """One model at a time, with its caption."""
    for caption, model in _models(settings).items():
        if caption == "compare":
            with choosing_by("compare_network"):
                own = run.with_model(model, None, settings.compare_network or settings.network, reopens=True)
        else:
            own = run if model == settings.model else run.with_model(model, None, settings.network, reopens=True)
        yield caption, replace(own, viewing=replace(own.viewing, size=run.viewing.size))


def _models(settings: PictureSettings) -> dict[str, str]:
    """By caption."""
    models = {"model": settings.model}
    if settings.history:
        run = RunFolder(located(settings.model))
        kept = {step: run.checkpoint_path(step) for step in run.checkpoint_steps()}
        kept |= {step: run.snapshot_path(step) for step in run.snapshot_steps() if settings.network == "teacher"}
        if not kept:
            raise UserError(
                f"history=true needs a run folder with snapshots or checkpoints, and {settings.model} is none"
            )
        steps = np.array(sorted(kept))[np.linspace(0, len(kept) - 1, min(len(kept), _MOST_COLUMNS)).round().astype(int)]
        models = {f"step {step:,}": str(kept[step]) for step in steps}
    return models | ({"compare": settings.compare} if settings.compare else {})


def _neighbours(run: Inference, settings: PictureSettings, source: Source, chosen: list[int]) -> Image.Image:
    pool, viewing = run.open(settings.pool, "pool") if settings.pool else source, run.viewing
    asked = viewing.read(source, chosen)
    queries = torch.cat([run.encode(run.cls, part) for part in asked.pixels.split(settings.batch)])
    _, found = search(run, *run.features(pool, np.arange(len(pool)), "pool"), queries, settings.neighbours + 1)

    def tiles(owner: Source, indices: list[int]) -> list[Image.Image]:
        if not indices:
            return []
        views = visible(viewing.normalise(viewing.read(owner, indices).pixels), viewing.mean, viewing.std)
        return [tile(view, (_NEIGHBOUR_SIDE, _NEIGHBOUR_SIDE), smooth=True) for view in views]

    rows = []
    for query, file, near in zip(chosen, asked.files.tolist(), found.tolist(), strict=True):
        # In another pool, the query has another index, but the same bytes.
        is_same = [other == file for other in viewing.read(pool, near).files.tolist()]
        itself = query if pool is source else next(compress(near, is_same), None)
        others = [index for index in near if index != itself][: settings.neighbours]
        rows.append(
            [("query", *tiles(source, [query])), *((str(n), one) for n, one in enumerate(tiles(pool, others), 1))]
        )
    return sheet(rows)  # type: ignore[arg-type]
