"""Runs the stages of `dinotrain curate` in order. Each stage continues from what an earlier call has saved."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.curation import HIERARCHIES, RECALL, CurateSettings, DuplicatesConfig
from dinotrain.curate.balance import balance, check_hierarchies, check_sampling
from dinotrain.curate.duplicates import EXCLUDED, Removed, descriptor, detection_views, find_duplicates
from dinotrain.curate.output import Outcome, write_outputs
from dinotrain.curate.pixel_check import PixelCheck
from dinotrain.curate.retrieve import Retrieved, retrieve
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Work
from dinotrain.data.folders.dinotrain_outputs import check_empty
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture_file import MIXTURE_SUFFIXES
from dinotrain.distributed.calls import on_main_rank, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.inference.embed import embed_features
from dinotrain.inference.embeddings.folder import Embeddings, manifest_in
from dinotrain.inference.embeddings.resume import open_for
from dinotrain.inference.embeddings.writing import write_embeddings
from dinotrain.inference.features import Inference, inference, say
from dinotrain.legacy.fingerprints import content_id
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.cache import make_private
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.weights.backbone import choosing_by, resolve_on_main_rank

FORMAT = 1
MANIFEST = "curation.json"
_DETECTION_SIDE = 128  # copies are looked for at this image size, unless the settings give another size or model
_IMAGES_PER_SHARD = 8192


def curate(settings: CurateSettings) -> None:
    out = Path(settings.out).expanduser()
    _check(settings, out)
    with inference(settings) as run, ExitStack() as held:
        pool = open_for(run, out / "embeddings")
        seeds = [run.open(path, "seeds") for path in settings.seeds]
        excluded = [run.open(path, "exclude") for path in settings.exclude]
        for path in settings.curated:
            run.open(path, "curated")  # a bad path is refused before any work is done
        _check_size(settings, len(pool), "")
        if settings.size:
            check_sampling(settings.balance, len(pool))
        on_main_rank(lambda: held.enter_context(lock_folder(out, key="out")))
        _run_stages(run, settings, out, pool, seeds, excluded)


def _run_stages(
    run: Inference, given: CurateSettings, out: Path, pool: Source, seeds: Sequence[Source], excluded: Sequence[Source]
) -> None:
    settings = _with_defaults(given, on_main_rank(lambda: _folder_defaults(out)))
    on_main_rank(lambda: make_private(out / "work"))  # the descriptors there contain thumbnails
    work = Work(out / "work", settings.seed, run.device)

    features = _embed_pool(run, pool, out / "embeddings")
    say(f"embedded {Vectors.of(features).count:,} of {len(pool):,} images")
    if settings.stage == "embed":
        return

    removed, removal_id = _remove_copies(run, settings, work, pool, excluded)
    near_excluded = int((removed.kept == EXCLUDED).sum())
    say(f"removed {len(removed.ids) - near_excluded:,} copies, and {near_excluded:,} images near an excluded set")
    if settings.stage == "duplicates":
        return

    clean = Vectors.of(features, without=removed.ids)
    clean_id = (features.identity(), run.identity(), removal_id)
    _check_size(given, clean.count, " that are left")
    outcome = Outcome(pool, features, removed)
    if seeds and settings.stage != "balance":
        seed_sets = []
        for path, source in zip(settings.seeds, seeds, strict=True):
            folder = out / f"embeddings-{content_id(source)[:12]}"
            seed_sets.append(embed_features(_with_data_path(run, path), source, folder))
        outcome.retrieved = _retrieve_similar(settings, work, clean, clean_id, seed_sets)
    if settings.size and settings.stage != "retrieve":
        # All ways of sampling use the same clusters, so they share the stage's folder.
        stage = work.stage("balance", clean_id, replace(settings.balance, sampling=None))
        outcome.balanced = balance(stage, clean, settings.balance, settings.size)
        say(f"balanced {settings.size:,} images over levels of {outcome.balanced.levels} clusters")
    if settings.stage == "all":
        count = on_main_rank_patiently(lambda: write_outputs(out, settings, run.viewing, outcome))
        say(f"selected {count:,} images: train with data.path={out} or {out}/mixture.yaml; see {out}/report.html")


def _check(settings: CurateSettings, out: Path) -> None:
    if (out / MANIFEST).exists():
        read_manifest(out / MANIFEST, FORMAT)
    else:
        check_empty(out, but="embeddings")
    if settings.data.path and Path(settings.data.path).expanduser().resolve().is_relative_to(out.resolve()):
        raise UserError(f"data.path lies within out={out}, which this command rewrites; choose another")
    for path in settings.curated:
        if path.lower().endswith(MIXTURE_SUFFIXES):
            raise UserError(f"curated={path} is a mixture; give each of its sources as a curated= of its own")
    if settings.duplicates.network != "teacher" and not settings.duplicates.model:
        raise UserError("duplicates.network needs duplicates.model; the network of `model` is chosen by network=")
    for stage, key in (("retrieve", "seeds"), ("balance", "size")):
        if settings.stage == stage and not getattr(settings, key):
            raise UserError(f"stage={stage} needs {key}=")


def _folder_defaults(out: Path) -> dict[str, Any]:
    """Return the defaults that `out` was begun with, so that the same command always selects the same images."""
    if not (out / MANIFEST).exists():
        write_manifest(out / MANIFEST, FORMAT, {"hierarchies": HIERARCHIES, "sampling": "auto", "recall": RECALL})
    first_release_defaults = {"hierarchies": 1, "sampling": "random", "recall": 0.0}  # its manifest states none
    return first_release_defaults | read_manifest(out / MANIFEST, FORMAT)


def _with_defaults(settings: CurateSettings, defaults: dict[str, Any]) -> CurateSettings:
    hierarchies = settings.balance.hierarchies or defaults["hierarchies"]
    sampling = settings.balance.sampling or defaults["sampling"]
    recall = defaults["recall"] if settings.search.recall is None else settings.search.recall
    return replace(
        settings,
        balance=replace(settings.balance, hierarchies=hierarchies, sampling=sampling),
        search=replace(settings.search, recall=recall),
    )


def _embed_pool(run: Inference, pool: Source, folder: Path) -> Embeddings:
    """Embed the pool. If `dinotrain embed` has already written to `folder`, continue with its options."""
    manifest = on_main_rank(lambda: manifest_in(folder))
    patches = manifest.get("patches", False)
    dtype = manifest.get("dtype", "float32")
    images_per_shard = manifest.get("images_per_shard")
    layers = manifest.get("layers") or ()
    maps = bool(manifest.get("maps"))
    return embed_features(run, pool, folder, patches, dtype, images_per_shard, layers, maps)


def _with_data_path(run: Inference, path: str | None) -> Inference:
    """A folder of features records `data.path` as the place of its images."""
    data = replace(run.settings.data, path=path)
    return replace(run, settings=replace(run.settings, data=data))


def _check_size(settings: CurateSettings, images: int, qualifier: str) -> None:
    if not images:
        raise UserError("every image of the pool is near an excluded set")
    if settings.size and settings.size > images:
        raise UserError(f"size={settings.size} is more than the pool's {images:,} images{qualifier}")
    if settings.size:
        check_hierarchies(settings.balance, images)


def _remove_copies(
    run: Inference, settings: CurateSettings, work: Work, pool: Source, excluded: Sequence[Source]
) -> tuple[Removed, str]:
    """Return the images to remove, and an id that changes whenever that result may change."""
    duplicates = settings.duplicates
    if not duplicates.remove and not excluded:
        return Removed(np.zeros(0, np.int64), np.zeros(0, np.int64), 0), ""
    detector = _make_detector(run, duplicates)
    sources = [pool, *excluded]
    sets = []
    for path, source in zip([settings.data.path, *settings.exclude], sources, strict=True):
        sets.append(_embed_descriptors(_with_data_path(detector, path), duplicates, work, source))
    inputs = [(descriptors.folder.name, descriptors.identity()) for descriptors in sets]
    check = None
    if duplicates.checks_pixels:
        check = PixelCheck(sources, detector.viewing, duplicates.turns)
        inputs.append(("checked by", "pixels"))
    stage = work.stage("duplicates", inputs, replace(duplicates, model=None), settings.search)
    return find_duplicates(stage, sets[0], sets[1:], duplicates, settings.search, check), stage.folder.name


def _make_detector(run: Inference, settings: DuplicatesConfig) -> Inference:
    """Set up the model that looks for copies. It sees each image whole, stretched to a square."""
    if settings.model:
        resolve_on_main_rank(settings.model)
        with choosing_by("duplicates.network"):
            detector = run.with_model(settings.model, settings.image_size, settings.network)
    else:
        patch_size = run.stored.spec.least_side
        default_size = min(run.viewing.size, max(_DETECTION_SIDE // patch_size, 1) * patch_size)
        detector = run.resized(settings.image_size or default_size)
    return replace(detector, viewing=replace(detector.viewing, share=1.0, stretches=True))


def _embed_descriptors(detector: Inference, settings: DuplicatesConfig, work: Work, source: Source) -> Embeddings:
    def extract(images: Tensor) -> dict[str, Tensor]:
        views = detection_views(images, settings.turns)
        descriptors = torch.stack([descriptor(view, detector.cls(view), settings.layout_weight) for view in views], 1)
        return {"cls": descriptors[:, 0].float(), "views": descriptors.half()}

    unseeded = replace(work, seed=0)  # descriptors do not depend on the seed, so all seeds share them
    name = f"views{content_id(source)[:12]}"
    stage = unseeded.stage(name, detector.identity(), settings.turns, settings.layout_weight)
    return write_embeddings(detector, source, stage.folder, _IMAGES_PER_SHARD, extract, {})


def _retrieve_similar(
    settings: CurateSettings, work: Work, clean: Vectors, clean_id: object, seed_sets: Sequence[Embeddings]
) -> list[Retrieved]:
    split_size = settings.balance.split_size
    seed_ids = [seeds.identity() for seeds in seed_sets]
    stage = work.stage("retrieve", clean_id, seed_ids, (settings.retrieval, settings.search, split_size))
    seed_vectors = [Vectors.of(seeds) for seeds in seed_sets]
    results = retrieve(stage, clean, seed_vectors, settings.retrieval, settings.search, split_size)
    for path, retrieved in zip(settings.seeds, results, strict=True):
        say(f"retrieved {len(retrieved.ids):,} images by {retrieved.method} for {path}")
    return results
