"""`dinotrain visualize` for a model: draws its attention, its patch features or its nearest neighbours."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dinotrain.config.schema.inference import PictureSettings
from dinotrain.data.augment.crops import as_tensor
from dinotrain.data.read_ahead import ReadAhead
from dinotrain.data.sampling.order import stream_indices
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.inference.embeddings.finished import FinishedFeatures, holds_features, open_features
from dinotrain.inference.embeddings.queries import open_queries
from dinotrain.inference.features import Inference, inference, say, stored_steps
from dinotrain.inference.inside import cls_attention
from dinotrain.report.pictures.drawing import picture_path, save_picture, visible
from dinotrain.report.pictures.features import (
    ImageFeatures,
    attention_picture,
    pca_comparison,
    pca_picture,
    similarity_picture,
)
from dinotrain.report.pictures.neighbours import neighbours_picture, stored_neighbours_picture
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import located
from dinotrain.weights.backbone import choosing_by
from dinotrain.weights.stored_backbone import StoredBackbone

_MAX_ASPECT = 4
_MAX_HISTORY_COLUMNS = 8


def visualize(settings: PictureSettings) -> None:
    out = picture_path(settings.out or f"{settings.task}.png", settings.data.path)
    if settings.pool and holds_features(settings.pool):
        pool = open_features(settings.pool, f"pool={settings.pool}")
        picture_path(str(out), pool.manifest.get("source"), "pool")
        _visualize_stored_neighbours(settings, pool, out)
        return
    picture_path(str(out), settings.pool, "pool")

    def default_size(stored: StoredBackbone) -> int:
        """Pictures of patches use twice the trained size, which gives a finer grid."""
        return stored.image_size if settings.task == "neighbours" else 2 * stored.image_size

    with inference(settings, default_size) as run, torch.no_grad():
        source = run.open(settings.data.path, "data.path")
        images = _sample_images(run, source, settings.images)
        if settings.task == "neighbours":  # Only this task uses all ranks.
            picture = neighbours_picture(run, settings, source, list(images))
        elif is_main():
            picture = _features_picture(run, settings, source, images)
        if is_main():
            _save(picture, out)


def _visualize_stored_neighbours(settings: PictureSettings, pool: FinishedFeatures, out: Path) -> None:
    with open_queries(settings, pool) as (run, source), torch.no_grad():
        queries = list(_sample_images(run, source, settings.images))
        picture = stored_neighbours_picture(run, settings, source, queries, pool)
        if is_main():
            _save(picture, out)


def _save(picture: Image.Image, out: Path) -> None:
    save_picture(picture, out)
    say(f"wrote {out}")


def _sample_images(run: Inference, source: Source, count: int) -> dict[int, Tensor]:
    """Returns up to `count` readable images by their index. A larger source gives a fixed random sample."""
    if len(source) <= count:
        candidates = list(range(len(source)))
    else:
        candidates = stream_indices(0, len(source), 0, min(4 * count, len(source))).tolist()
    images: dict[int, Tensor] = {}
    decoded = ReadAhead(source).images(candidates, run.viewing.decoding())
    for index, pixels in zip(candidates, decoded, strict=True):
        if isinstance(pixels, UnreadableImage):
            say(f"warning: left out {pixels}")
        elif len(images) < count:
            images[index] = as_tensor(pixels)
        else:
            break
    if not images:
        raise UserError("none of the images could be read")
    return images


def _features_picture(
    run: Inference, settings: PictureSettings, source: Source, images: dict[int, Tensor]
) -> Image.Image:
    if settings.task == "attention":
        features = [_compute_features(run, image, with_attention=True) for image in images.values()]
        return attention_picture(features, settings.mass)

    columns = {}
    for caption, model in _load_models(run, settings):
        model_images = _images_for_model(model, run, source, images)
        columns[caption] = [_compute_features(model, image) for image in model_images]
    if settings.task == "similarity":
        return similarity_picture(columns, settings.point)
    if settings.history or settings.compare:
        return pca_comparison(columns, settings.foreground)
    return pca_picture(columns["model"], settings.foreground)


def _compute_features(run: Inference, image: Tensor, with_attention: bool = False) -> ImageFeatures:
    """Encodes the whole image, with `image_size` as its shorter side. A panorama is made smaller than that."""
    spec = run.backbone.spec
    viewing = run.viewing
    height, width = image.shape[1:]
    zoom = viewing.size / max(min(height, width), max(height, width) / _MAX_ASPECT)
    sides = [max(round(side * zoom / spec.patch_size) * spec.patch_size, spec.least_side) for side in (height, width)]
    resized = F.interpolate(image[None], sides, mode="bicubic", antialias=True)
    pixels = viewing.normalise(resized.to(run.device))

    with cls_attention(run.backbone, with_attention) as attention_maps:
        patches = run.backbone(pixels).patches[0]
    attention = attention_maps[0][0] if attention_maps else None
    rgb = visible(pixels[0].cpu(), viewing.mean, viewing.std)
    grid = [side // spec.patch_size for side in sides]
    return ImageFeatures.from_tokens(rgb, patches, attention, grid)


def _load_models(run: Inference, settings: PictureSettings) -> Iterator[tuple[str, Inference]]:
    """Yields each column's caption and model. The models are loaded one at a time, and share the image size."""

    def at_common_size(model: Inference) -> Inference:
        return replace(model, viewing=replace(model.viewing, size=run.viewing.size))

    if settings.history:
        for caption, path in _history_models(settings).items():
            yield caption, at_common_size(run.with_model(path, None, settings.network, reopens=True))
    else:
        yield "model", run
    if settings.compare:
        with choosing_by("compare_network"):
            other = run.with_model(settings.compare, None, settings.compare_network or settings.network, reopens=True)
        yield "compare", at_common_size(other)


def _history_models(settings: PictureSettings) -> dict[str, str]:
    """Returns evenly spaced snapshots and checkpoints of the run, by caption."""
    paths = stored_steps(RunFolder(located(settings.model)), settings.network)
    if not paths:
        raise UserError(f"history=true needs a run folder with snapshots or checkpoints, and {settings.model} is none")
    steps = list(paths)
    positions = np.linspace(0, len(steps) - 1, min(len(steps), _MAX_HISTORY_COLUMNS))
    chosen = [steps[round(position)] for position in positions]
    return {f"step {step:,}": str(paths[step]) for step in chosen}


def _images_for_model(model: Inference, first: Inference, source: Source, images: dict[int, Tensor]) -> list[Tensor]:
    """Reads the `first` model's images again with the reader settings of `model`, such as its intensity window."""
    if model is first:
        return list(images.values())
    data = model.settings.data
    model_source = source
    if data != first.settings.data:
        model_source = open_source(data.path, "data.path", data, plugins=model.settings)
    model.register_source(f"data.path={data.path}", reading_of(model_source))
    if len(model_source) != len(source) or any(model_source.key(index) != source.key(index) for index in images):
        raise UserError(
            f"{model.settings.model} was trained on other tiles than {first.settings.model}, so they have none in "
            "common to show; give data.tiles.* for both, with as_trained=false"
        )

    model_images = []
    for pixels in ReadAhead(model_source).images(list(images), model.viewing.decoding()):
        if isinstance(pixels, UnreadableImage):
            raise UserError(f"{model.settings.model} cannot take {pixels}")
        model_images.append(as_tensor(pixels))
    return model_images
