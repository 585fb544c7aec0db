"""`dinotrain curate`: the stages in order. Each finds what an earlier call has left, and goes on from there."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.schema.curation import HIERARCHIES, RECALL, CurateSettings
from dinotrain.curate.balance import balance, check_hierarchies, check_sampling
from dinotrain.curate.confirm import PixelCheck
from dinotrain.curate.duplicates import EXCLUDED, Removed, descriptor, find_duplicates, views
from dinotrain.curate.output import Outcome, write_outputs
from dinotrain.curate.retrieve import retrieve
from dinotrain.curate.vectors import Vectors
from dinotrain.curate.work import Work
from dinotrain.data.file_types import check_empty
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import MIXTURE_SUFFIXES
from dinotrain.distributed.collectives import on_main_rank, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.inference.embed import Embeddings, embed_features, manifest_in, open_for, write_embeddings
from dinotrain.inference.features import Inference, inference, say
from dinotrain.legacy.fingerprints import content_id
from dinotrain.runs.lock import claim
from dinotrain.utils.files import read_manifest, write_manifest
from dinotrain.utils.storage import make_private
from dinotrain.weights.backbone import choosing_by, resolve_on_main_rank

FORMAT = 1
MANIFEST = "curation.json"
_COPY_SIDE, _IMAGES_PER_SHARD = 128, 8192


def curate(settings: CurateSettings) -> None:
    out, stage = Path(settings.out).expanduser(), settings.stage
    _check(settings, out)
    with inference(settings) as run, ExitStack() as held:
        pool = open_for(run, out / "embeddings")
        seeds, excluded, _ = (
            [run.open(path, key) for path in getattr(settings, key)] for key in ("seeds", "exclude", "curated")
        )
        _check_size(settings, len(pool), "")
        if settings.size:
            check_sampling(settings.balance, len(pool))
        on_main_rank(lambda: held.enter_context(claim(out, key="out")))
        given, settings = settings, _with_defaults(settings, on_main_rank(lambda: _begin(out)))
        on_main_rank(lambda: make_private(out / "work"))  # it holds thumbnails
        work, features = Work(out / "work", settings.seed, run.device), _embed_pool(run, pool, out / "embeddings")
        readable = Vectors.of(features).count
        say(f"embedded {readable:,} of {len(pool):,} images")
        if stage == "embed":
            return
        removed, cleaning = _remove_copies(run, settings, work, pool, excluded)
        near_excluded = int((removed.kept == EXCLUDED).sum())
        say(f"removed {len(removed.ids) - near_excluded:,} copies, and {near_excluded:,} images near an excluded set")
        if stage == "duplicates":
            return
        clean, inputs = Vectors.of(features, without=removed.ids), (features.identity(), run.identity(), cleaning)
        _check_size(given, clean.count, " that are left")
        outcome = Outcome(pool, features, removed)
        if seeds and stage != "balance":
            sets = [embed_features(run, one, out / f"embeddings-{content_id(one)[:12]}") for one in seeds]
            chosen = settings.retrieval, settings.search, settings.balance.split_size
            own = work.stage("retrieve", inputs, [one.identity() for one in sets], chosen)
            outcome.retrieved = retrieve(own, clean, list(map(Vectors.of, sets)), *chosen)
            say(
                *(
                    f"retrieved {len(ids):,} images by {way} for {path}"
                    for path, (way, ids) in zip(settings.seeds, outcome.retrieved, strict=True)
                )
            )
        if settings.size and stage != "retrieve":
            own = work.stage("balance", inputs, replace(settings.balance, sampling=None))  # both ways share clusters
            outcome.balanced = balance(own, clean, settings.balance, settings.size)
            say(f"balanced {settings.size:,} images over levels of {outcome.balanced.levels} clusters")
        if stage == "all":
            count = on_main_rank_patiently(lambda: write_outputs(out, settings, run.viewing, outcome))
            say(f"selected {count:,} images: train with data.path={out} or {out}/mixture.yaml; see {out}/report.html")


def _check(settings: CurateSettings, out: Path) -> None:
    if (out / MANIFEST).exists():
        read_manifest(out / MANIFEST, FORMAT)
    else:
        check_empty(out, but="embeddings")
    if settings.data.path and Path(settings.data.path).expanduser().resolve().is_relative_to(out.resolve()):
        raise UserError(f"data.path lies within out={out}, which this command rewrites; choose another")
    for path in (path for path in settings.curated if path.lower().endswith(MIXTURE_SUFFIXES)):
        raise UserError(f"curated={path} is a mixture; give each of its sources as a curated= of its own")
    if settings.duplicates.network != "teacher" and not settings.duplicates.model:
        raise UserError("duplicates.network needs duplicates.model; the network of `model` is chosen by network=")
    for stage, key in (("retrieve", "seeds"), ("balance", "size")):
        if settings.stage == stage and not getattr(settings, key):
            raise UserError(f"stage={stage} needs {key}=")


def _begin(out: Path) -> dict[str, Any]:
    """Returns the defaults that the folder began with, so that the same command always selects the same images."""
    if not (out / MANIFEST).exists():
        write_manifest(out / MANIFEST, FORMAT, {"hierarchies": HIERARCHIES, "sampling": "auto", "recall": RECALL})
    return {"hierarchies": 1, "sampling": "random", "recall": 0.0} | read_manifest(out / MANIFEST, FORMAT)


def _with_defaults(settings: CurateSettings, defaults: dict[str, Any]) -> CurateSettings:
    balance, search = settings.balance, settings.search
    return replace(
        settings,
        balance=replace(
            balance,
            hierarchies=balance.hierarchies or defaults["hierarchies"],
            sampling=balance.sampling or defaults["sampling"],
        ),
        search=replace(search, recall=defaults["recall"] if search.recall is None else search.recall),
    )


def _embed_pool(run: Inference, pool: Source, folder: Path) -> Embeddings:
    """In the form that `dinotrain embed` has begun there, if it has."""
    begun = on_main_rank(lambda: manifest_in(folder))
    form = begun.get("patches", False), begun.get("dtype", "float32"), begun.get("images_per_shard")
    return embed_features(run, pool, folder, *form, begun.get("layers") or (), bool(begun.get("maps")))


def _check_size(settings: CurateSettings, images: int, which: str) -> None:
    if not images:
        raise UserError("every image of the pool is near an excluded set")
    if settings.size and settings.size > images:
        raise UserError(f"size={settings.size} is more than the pool's {images:,} images{which}")
    if settings.size:
        check_hierarchies(settings.balance, images)


def _remove_copies(
    run: Inference, settings: CurateSettings, work: Work, pool: Source, excluded: Sequence[Source]
) -> tuple[Removed, str]:
    """And a name that changes with the result."""
    own = settings.duplicates
    if not own.remove and not excluded:
        return Removed(np.zeros(0, np.int64), np.zeros(0, np.int64), 0), ""
    patch = run.stored.spec.least_side
    size = own.image_size or (None if own.model else min(run.viewing.size, max(_COPY_SIDE // patch, 1) * patch))
    if own.model:
        resolve_on_main_rank(own.model)
    with choosing_by("duplicates.network"):
        detector = run.with_model(own.model, size, own.network) if own.model else run.resized(size or run.viewing.size)
    detector = replace(detector, viewing=replace(detector.viewing, share=1.0, stretches=True))

    def extract(images: Tensor) -> dict[str, Tensor]:
        found = torch.stack(
            [descriptor(view, detector.cls(view), own.layout_weight) for view in views(images, own.turns)], 1
        )
        return {"cls": found[:, 0].float(), "views": found.half()}

    def embedded(source: Source) -> Embeddings:
        inputs = detector.identity(), own.turns, own.layout_weight  # and not the seed
        folder = replace(work, seed=0).stage(f"views{content_id(source)[:12]}", *inputs).folder
        return write_embeddings(detector, source, folder, _IMAGES_PER_SHARD, extract, {})

    sets = [embedded(source) for source in (pool, *excluded)]
    inputs = [(one.folder.name, one.identity()) for one in sets]
    check = PixelCheck([pool, *excluded], detector.viewing, own.turns) if own.checks_pixels else None
    if check:
        inputs.append(("checked by", "pixels"))
    stage = work.stage("duplicates", inputs, replace(own, model=None), settings.search)
    return find_duplicates(stage, sets[0], sets[1:], own, settings.search, check), stage.folder.name
