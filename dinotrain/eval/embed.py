"""`dinotrain embed`: features in `.npy` shards. A shard's `cls-` file comes last, so a shard that has one is whole."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.inference import EmbedSettings
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.sources.base import Source
from dinotrain.distributed import barrier, on_main_rank
from dinotrain.errors import UserError
from dinotrain.eval.inference import Inference, inference, say
from dinotrain.runs.claim import claim
from dinotrain.runs.files import read_manifest, replacing, write_manifest

FORMAT = 1
MANIFEST = "embeddings.json"
_MOST_IMAGES, _SHARD_BYTES = 8192, 256 << 20
_IMAGES_COMPARED = 16
_CHANGES = {"weights": "another model, image_size, crop_share or data.max_pixels", "data_fingerprint": "other images"}

Extract = Callable[[Tensor], dict[str, Tensor]]  # from normalised images, a row each by kind


@dataclass(frozen=True)
class Embeddings:
    """Row r of a shard's files belongs to the image `index[r]` of the source. Unreadable images have no row."""

    folder: Path
    shards: int

    def path(self, kind: str, shard: int) -> Path:
        return self.folder / f"{kind}-{shard:06d}.npy"

    def read(self, kind: str, shard: int) -> np.ndarray:
        return np.load(self.path(kind, shard))

    def count(self, shard: int) -> int:
        return len(np.load(self.path("index", shard), mmap_mode="r"))


def embed(settings: EmbedSettings) -> None:
    with inference(settings) as run:
        source, out = run.open(settings.data.path, "data.path"), Path(settings.out).expanduser()
        written = embed_features(run, source, out, settings.patches, settings.dtype, settings.images_per_shard)
        count = sum(map(written.count, range(written.shards)))
        left_out = f"; {len(source) - count:,} were unreadable (unreadable-*.npy)" * (count < len(source))
        say(f"the features of {count:,} images are in {written.shards:,} shards in {written.folder}{left_out}")


def embed_features(
    run: Inference,
    source: Source,
    out: Path,
    patches: bool = False,
    dtype: str = "float32",
    per_shard: int | None = None,
) -> Embeddings:
    def extract(images: Tensor) -> dict[str, Tensor]:
        found = run.backbone(images)._asdict() if patches else {"cls": run.cls(images)}
        return {kind: rows.to(getattr(torch, dtype)) for kind, rows in found.items()}

    row_bytes = 4 * run.stored.spec.dim * (1 + (run.viewing.size // run.stored.spec.patch_size) ** 2 * patches)
    per_shard = per_shard or max(min(_SHARD_BYTES // row_bytes, _MOST_IMAGES), 1)
    return write_embeddings(run, source, out, per_shard, extract, {"patches": patches, "dtype": dtype})


def content_id(source: Source) -> str:
    """Many folders have the same file names, so the bytes of a few images count too."""
    digest = hashlib.sha256(source.fingerprint.encode())
    for index in range(0, len(source), max(len(source) // _IMAGES_COMPARED, 1)):
        with suppress(UnreadableImage):
            digest.update(source.fetch(index))
    return digest.hexdigest()


def write_embeddings(
    run: Inference, source: Source, out: Path, images_per_shard: int, extract: Extract, chosen: dict[str, Any]
) -> Embeddings:
    """Every rank calls it. `chosen` are further settings that a second run must repeat."""
    embeddings = Embeddings(out, -(-len(source) // images_per_shard))
    fixed = {"weights": run.identity(), "data_fingerprint": content_id(source), "images_per_shard": images_per_shard}
    about = run.describe() | {"images": len(source), "shards": embeddings.shards, "classes": source.classes}
    with ExitStack() as held:

        def begin() -> list[int]:
            _check_folder(out, fixed | chosen)
            held.enter_context(claim(out, key="out"))
            write_manifest(out / MANIFEST, FORMAT, about | fixed | chosen)
            return [shard for shard in range(embeddings.shards) if not embeddings.path("cls", shard).exists()]

        own = on_main_rank(begin)[run.world.rank :: run.world.size]
        _write_shards(run, source, embeddings, own, images_per_shard, extract)
        barrier()
    if not any(map(embeddings.count, range(embeddings.shards))):
        raise UserError(f"none of the images could be read, such as {embeddings.read('unreadable', 0)[0]}")
    return embeddings


def _check_folder(out: Path, fixed: dict[str, Any]) -> None:
    if (out / MANIFEST).exists():
        before = read_manifest(out / MANIFEST, FORMAT)
        for name in (name for name, value in fixed.items() if before.get(name) != value):
            change = _CHANGES.get(name, f"{name}={before.get(name)}")
            raise UserError(f"{out} holds features made with {change} (model={before['model']}); choose another folder")
    elif out.is_file() or any(out.glob("[!.]*")):
        raise UserError(f"out={out} is not an empty folder; choose another")


@torch.no_grad()
def _write_shards(
    run: Inference, source: Source, out: Embeddings, shards: list[int], each: int, extract: Extract
) -> None:
    size = run.settings.batch
    slots = -(-min(each, len(source)) // size)  # batches in a whole shard

    def indices(number: int) -> range:
        shard, slot = shards[number // slots], number % slots
        return range(shard * each, min((shard + 1) * each, len(source)))[slot * size : (slot + 1) * size]

    def read(number: int) -> Any:
        own = indices(number)
        return own and (run.viewing.read(source, own), [source.key(index) for index in own], source.labels(own))

    batches: Iterator[tuple[int, Any]] = enumerate(run.each(read, range(len(shards) * slots), "embedding"))
    for shard in shards:
        parts, problems = dict[str, list[np.ndarray]](), []
        for number, batch in itertools.islice(batches, slots):
            if not batch:
                continue
            (pixels, readable, failed, files), keys, labels = batch
            with run.autocast():
                found = extract(run.viewing.normalise(pixels.to(run.device)))
            rows = {
                "index": np.array(indices(number)),
                "keys": np.array(keys),
                "labels": labels,
                "files": files.numpy(),
            }
            for kind, values in (rows | {kind: rows.cpu().numpy() for kind, rows in found.items()}).items():
                parts.setdefault(kind, []).append(values[readable.numpy()])
            problems += failed
        parts |= {"unreadable": [np.array(problems)]} if problems else {}
        for kind in sorted(parts, key="cls".__eq__):
            save_array(out.path(kind, shard), np.concatenate(parts[kind]))


def save_array(path: Path, array: np.ndarray) -> None:
    """A kill leaves it whole or absent."""
    with replacing(path) as file:
        np.save(file, array, allow_pickle=False)
