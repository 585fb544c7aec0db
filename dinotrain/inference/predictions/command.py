"""`dinotrain predict`: applies a kept head to a source, in shards that resume as those of `embed` do."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dinotrain.config.schema.inference import PredictSettings
from dinotrain.data.folders.dinotrain_outputs import RESULTS, check_empty, output_kind
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.distributed.calls import on_all_ranks, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.inference.embeddings.writing import ShardJob, write_shards
from dinotrain.inference.features import Inference, inference, say, shared_process_group
from dinotrain.inference.heads.dense import DenseHead, DepthHead, dense_spec
from dinotrain.inference.heads.folder import MANIFEST as HEAD_MANIFEST
from dinotrain.inference.heads.folder import StoredHead, has_head, read_head
from dinotrain.inference.heads.image_level import ImageHead
from dinotrain.inference.maps.whole_scenes import whole_scenes
from dinotrain.inference.pooling import pool_column
from dinotrain.inference.predictions import outputs
from dinotrain.inference.predictions.jobs import DenseJob, ImageLevelJob
from dinotrain.inference.predictions.manifest import PREDICTIONS_FORMAT, PREDICTIONS_MANIFEST
from dinotrain.inference.predictions.pixel_files import PixelFiles
from dinotrain.inference.predictions.table import TABLE
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.weights.backbone import resolve_on_main_rank

_SHARDS_FOLDER = ".shards"
_SHARD_IMAGES = 1024
_DENSE_SHARD_IMAGES = 64
_MAX_SHARDS = 20_000  # unless the user chooses their size
_IMAGES_TRIED = 16
_MAX_SCENE_SHRINKING = 2  # how much more a scene may be shrunk than the images that the head learnt on
_DECIDED_BY_HEAD = ("network", "heads", "image_size", "crop_share")


def predict(settings: PredictSettings) -> None:
    out = Path(settings.out).expanduser()
    head = _open_head(settings)
    with _inference_for(head, settings) as run, ExitStack() as locks:
        source = run.open(run.settings.data.path, "data.path")
        pool = settings.pool or head.pool
        pool = None if pool == "image" else pool
        if pool:
            source.column(pool)  # A missing column is refused before anything is written.

        def lock_and_claim_folder() -> None:
            if head.image_side:
                _check_whole_scenes(source, head.image_side, settings.as_trained)
            _require_readable_images(run, source)
            _check_folder(out, head)
            locks.enter_context(lock_folder(out, key="out"))
            _check_folder(out, head)  # Another job may have claimed it since.
            _write_manifest(out, head, settings)

        on_main_rank_patiently(lock_and_claim_folder)
        module = head.module.to(run.device)
        if isinstance(module, DenseHead):
            _predict_pixels(run, settings, source, module, out)
        else:
            assert isinstance(module, ImageHead)
            _predict_images(run, settings, source, module, out, pool)


def _open_head(settings: PredictSettings) -> StoredHead:
    for key in _DECIDED_BY_HEAD:
        if getattr(settings, key) != getattr(PredictSettings(), key):
            raise UserError(f"the head decides {key}, so leave it out here, and give it to `dinotrain eval`")
    folder = Path(settings.model).expanduser()
    if not has_head(folder):
        raise _no_head_error(folder)
    head = read_head(folder)
    if isinstance(head.module, DenseHead):
        if settings.pool:
            raise UserError(f"pool has no effect with a head for {head.task}; leave it out")
        if settings.compile:
            raise UserError(f"compile=true, but a model is never compiled for {head.task}")
    return head


def _no_head_error(folder: Path) -> UserError:
    if (folder / HEAD_MANIFEST).exists():
        return UserError(f"{folder / HEAD_MANIFEST} is damaged, or dinotrain did not write it")
    if (folder / RESULTS).exists():
        return UserError(
            f"model={folder} holds scores, but no head. Retrieval, keep_head=false and older releases keep none; "
            "run `dinotrain eval` again"
        )
    if inner := [path.parent for path in sorted(folder.glob(f"*/{HEAD_MANIFEST}"))]:
        return UserError(f"model={folder} holds no head itself; name one that it holds, such as {inner[0]}")
    problem = "holds no head" if folder.exists() else "does not exist here"
    return UserError(f"model={folder} {problem}; train a head with `dinotrain eval`, and give its `out` folder")


@contextmanager
def _inference_for(head: StoredHead, settings: PredictSettings) -> Iterator[Inference]:
    """Loads the head's backbone, with the preprocessing that the head learnt with."""
    data = copy.deepcopy(settings.data)
    if settings.as_trained:
        data.scans.plane = data.scans.plane or head.plane
    folder = Path(settings.model).expanduser()
    with shared_process_group(settings):
        model, network = on_main_rank_patiently(lambda: head.backbone.find(folder, settings.backbone))
        resolve_on_main_rank(model)
        opened = []
        on_all_ranks(lambda: opened.append(head.open_backbone(model, network)))
        with inference(replace(settings, data=data, crop_share=head.viewing.share), stored=opened[0]) as run:
            if settings.as_trained:
                run.viewing = replace(head.viewing, max_pixels=data.max_pixels)
            if isinstance(head.module, DenseHead):
                run.backbone.spec = dense_spec(run.backbone.spec)
            yield run


def _check_whole_scenes(source: Source, image_side: int, as_trained: bool) -> None:
    """Refuses a scene whose coordinates cannot be read, or that would be shrunk too much.

    A larger photograph shows the same things with more pixels, but a larger scene shows more ground.
    """
    for scene in whole_scenes(source):
        if as_trained and min(scene.width, scene.height) > _MAX_SCENE_SHRINKING * image_side:
            raise UserError(
                f"{source.locate(scene.number)} is a scene of {scene.width} × {scene.height} pixels, and the head "
                f"learnt on images of {image_side}; cut it into tiles with data.tiles.size={image_side}, or add "
                "as_trained=false to shrink it as a whole"
            )


def _require_readable_images(run: Inference, source: Source) -> None:
    """Images with other channels or values are refused at once, and not after the whole source was tried."""
    errors = []
    for index in evenly_spaced(len(source), _IMAGES_TRIED):
        views = run.viewing.read(source, [index])
        if views.readable.any():
            return
        errors += views.problems
    raise UserError(f"none of the {len(errors)} images that were tried suits {run.settings.model}, as {errors[0]}")


def _check_folder(out: Path, head: StoredHead) -> None:
    if output_kind(out) != "predictions":
        check_empty(out)
        return
    manifest = read_manifest(out / PREDICTIONS_MANIFEST, PREDICTIONS_FORMAT)
    if manifest.get("head") != head.identity():
        raise UserError(f"out={out} holds the predictions of another head; choose another folder")


def _write_manifest(out: Path, head: StoredHead, settings: PredictSettings) -> None:
    manifest: dict[str, Any] = {"task": head.task, "model": settings.model, "head": head.identity()}
    if isinstance(head.module, DepthHead):
        manifest["depth_unit"] = head.module.unit
    write_manifest(out / PREDICTIONS_MANIFEST, PREDICTIONS_FORMAT, manifest)


def _predict_images(
    run: Inference, settings: PredictSettings, source: Source, head: ImageHead, out: Path, pool: str | None
) -> None:
    pools = pool_column(source, pool, np.arange(len(source))) if pool else None
    images_per_shard = _images_per_shard(settings, source, _SHARD_IMAGES)
    job = ImageLevelJob(run, source, head, keeps_features=pools is not None)
    shards = _write_shards(job, out, images_per_shard, pool)

    def write_outputs() -> None:
        if pools:
            outputs.write_pool_table(out, shards, head, pools, run.device)
        else:
            outputs.write_image_table(out, shards, head)
        maps = outputs.write_image_maps(out, source, shards, images_per_shard, head)
        _summarise(out, source, shards, maps, f"{out / TABLE}, for each {pool}" if pool else str(out / TABLE))

    on_main_rank_patiently(write_outputs)


def _predict_pixels(run: Inference, settings: PredictSettings, source: Source, head: DenseHead, out: Path) -> None:
    files = PixelFiles(head, out, source.keys)
    images_per_shard = _images_per_shard(settings, source, _DENSE_SHARD_IMAGES)
    shards = _write_shards(DenseJob(run, source, head, files), out, images_per_shard, pool=None)

    def write_outputs() -> None:
        outputs.write_file_table(out, shards, files)
        maps = outputs.write_dense_maps(out, source, shards, images_per_shard, head, files)
        place = f"{out / files.kind}s"
        if isinstance(head, DepthHead):
            place += f", in units of {head.unit:g} m"
        _summarise(out, source, shards, maps, place)

    on_main_rank_patiently(write_outputs)


def _images_per_shard(settings: PredictSettings, source: Source, usual: int) -> int:
    return settings.images_per_shard or max(usual, math.ceil(len(source) / _MAX_SHARDS))


def _write_shards(job: ShardJob, out: Path, images_per_shard: int, pool: str | None) -> Embeddings:
    folder = out / _SHARDS_FOLDER
    try:
        return write_shards(job, folder, images_per_shard, {"pool": pool or "image"})
    except UserError as error:  # The shards are stored as features are, but the user knows them as predictions.
        error.args = (str(error).replace(f"{folder} holds features", f"out={out} holds predictions"),)
        raise


def _summarise(out: Path, source: Source, shards: Embeddings, maps: int, place: str) -> None:
    count = shards.total_count()
    if first_error := outputs.write_unreadable(out, shards):
        say(f"warning: {len(source) - count:,} images are unreadable ({outputs.UNREADABLE}), such as {first_error}")
    say(f"the predictions for {count:,} images are in {place}")
    if maps:
        say(f"the maps of {maps:,} files are in {out / outputs.MAPS}")
