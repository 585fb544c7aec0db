"""`dinotrain embed`: features in `.npy` shards. A shard's `cls-` file comes last, so a shard that has one is whole."""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.reading import Reading
from dinotrain.config.schema.inference import EmbedSettings
from dinotrain.data.decode import decode
from dinotrain.data.file_types import check_empty
from dinotrain.data.identity.images import Seen, changed_images, stamps
from dinotrain.data.identity.record import Identity, digest_labels, identify
from dinotrain.data.sources.base import Column, Source, as_known
from dinotrain.data.sources.readings import reading_of
from dinotrain.distributed.collectives import barrier, on_all_ranks, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.eval.cases import pool_column
from dinotrain.inference.features import Inference, inference, say
from dinotrain.inference.passes import overlapped
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy.fingerprints import content_id as content_id
from dinotrain.legacy.results import overshoots
from dinotrain.runs.lock import claim
from dinotrain.utils.files import read_manifest, replacing, write_manifest

FORMAT = 2
MANIFEST = "embeddings.json"
_MOST_IMAGES, _SHARD_BYTES = 8192, 256 << 20
_STAMPS = ".stamps"
_POOLED, _POOLED_KEYS = "pooled.npy", "pooled_keys.npy"
_REDONE = "redone"  # in the manifest: the features of an older release were replaced
_OTHER_WEIGHTS = "another model, image_size, crop_share or data.max_pixels"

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

    def seen(self, shard: int) -> dict[int, Seen]:
        """Older folders have no stamps."""
        indices, digests = self.read("index", shard).tolist(), self.read("files", shard)[:, 0].tolist()
        known = self.read(_STAMPS, shard).tolist() if self.path(_STAMPS, shard).exists() else [None] * len(indices)
        return dict(zip(indices, map(Seen, digests, known), strict=True))

    def identity(self) -> str:
        """Changes with any image that has a row."""
        digest = hashlib.sha256(b"redone" if manifest_in(self.folder).get(_REDONE) else b"")
        for shard in range(self.shards):
            digest.update(self.read("index", shard).tobytes() + self.read("files", shard).tobytes())
        return digest.hexdigest()


class _Progress(NamedTuple):
    identity: Identity
    earlier: Identity | None  # of the data that the shards were made from
    done: list[int]
    is_unclipped: bool


def embed(settings: EmbedSettings) -> None:
    with inference(settings) as run:
        out = Path(settings.out).expanduser()
        source = open_for(run, out)
        blocks, form = run.stored.spec.blocks, (settings.patches, settings.dtype, settings.images_per_shard)
        if any(not -blocks <= layer < blocks for layer in settings.layers):
            raise UserError(f"layers={settings.layers} must be among this model's blocks, 0 to {blocks - 1}")
        pools = pool_column(source, settings.pool, np.arange(len(source))) if settings.pool else None
        written = embed_features(
            run, source, out, *form, sorted({one % blocks for one in settings.layers}), settings.maps
        )
        if pools:
            on_main_rank_patiently(lambda: _write_pooled(written, pools))
        count = sum(map(written.count, range(written.shards)))
        left_out = f"; {len(source) - count:,} were unreadable (unreadable-*.npy)" * (count < len(source))
        say(f"the features of {count:,} images are in {written.shards:,} shards in {written.folder}{left_out}")


def _write_pooled(embeddings: Embeddings, pools: Column) -> None:
    sums, counts = np.zeros((len(pools.values), embeddings.read("cls", 0).shape[1])), np.zeros(len(pools.values))
    for shard in range(embeddings.shards):
        np.add.at(sums, owners := pools.codes[embeddings.read("index", shard)], embeddings.read("cls", shard))
        np.add.at(counts, owners, 1)
    save_array(embeddings.folder / _POOLED_KEYS, np.array(pools.values)[counts > 0])
    save_array(embeddings.folder / _POOLED, (sums[counts > 0] / counts[counts > 0, None]).astype(np.float32))


def open_for(run: Inference, out: Path) -> Source:
    """`data.path`, with the images that an older release has begun to embed in `out`. Every rank calls it."""

    def is_embedded(source: Source) -> bool:
        before = manifest_in(out)
        return bool(before) and _is_of(before, source)

    def older() -> Source | None:
        before = manifest_in(out)
        if not before or (source.corrections and not Identity.stored_in(before)):  # which is refused later
            return None
        known = as_known(source, is_embedded)
        return None if known is source else known

    source = run.open(run.settings.data.path, "data.path", is_embedded)
    if (known := on_main_rank_patiently(older)) is None:
        return source
    say(known.notices[-1])
    return known


def manifest_in(out: Path) -> dict[str, Any]:
    """Empty for a new folder."""
    return read_manifest(out / MANIFEST, FORMAT) if (out / MANIFEST).exists() else {}


def _is_of(manifest: dict[str, Any], source: Source) -> bool:
    """Whether the rows mean the same files. Their bytes are compared shard by shard."""
    if earlier := Identity.stored_in(manifest):
        return earlier.images == source.fingerprint
    return legacy.has_fingerprint(source, manifest.get("names")) or manifest["data_fingerprint"] == content_id(source)


def embed_features(
    run: Inference,
    source: Source,
    out: Path,
    patches: bool = False,
    dtype: str = "float32",
    per_shard: int | None = None,
    layers: Sequence[int] = (),
    maps: bool = False,
) -> Embeddings:
    def extract(images: Tensor) -> dict[str, Tensor]:
        found = run.backbone(images)._asdict() if patches else {"cls": run.cls(images)}
        if maps:
            found["patches"] = found["patches"].mT.unflatten(2, (math.isqrt(found["patches"].shape[1]), -1))
        for layer, own in zip(layers, run.backbone.intermediate(images, layers, maps) if layers else (), strict=True):
            found |= {f"layer{layer}_cls": own.cls} | ({f"layer{layer}_patches": own.patches} if patches else {})
        return {kind: rows.to(getattr(torch, dtype)) for kind, rows in found.items()}

    row_bytes = 4 * run.stored.spec.dim * (1 + (run.viewing.size // run.stored.spec.patch_size) ** 2 * patches)
    row_bytes *= 1 + len(layers)
    per_shard = per_shard or max(min(_SHARD_BYTES // row_bytes, _MOST_IMAGES), 1)
    return write_embeddings(
        run,
        source,
        out,
        per_shard,
        extract,
        {"patches": patches, "dtype": dtype, "layers": list(layers) or None, "maps": maps or None},
    )


def write_embeddings(
    run: Inference, source: Source, out: Path, images_per_shard: int, extract: Extract, chosen: dict[str, Any]
) -> Embeddings:
    """Every rank calls it. `chosen` are further settings that a second run must repeat."""
    embeddings = Embeddings(out, -(-len(source) // images_per_shard))
    fixed = {"weights": run.identity(), "images_per_shard": images_per_shard}
    about = run.describe() | {"images": len(source), "shards": embeddings.shards, "classes": source.classes}
    about["precision"] = _precision(run)
    with ExitStack() as held:

        def begin() -> _Progress:
            if not (out / MANIFEST).exists():
                check_empty(out)
            held.enter_context(claim(out, key="out"))
            identity = identify(source).with_columns(digest_labels(source))
            before = manifest_in(out)
            if before:
                _check_settings(out, before, fixed | chosen, run)
                _check_images(out, before, source, identity)
            done = [shard for shard in range(embeddings.shards) if embeddings.path("cls", shard).exists()]
            earlier = Identity.stored_in(before)
            is_unclipped = bool(done) and earlier is None and overshoots(run.viewing, source)
            return _Progress(identity, earlier, done, is_unclipped)

        def record() -> None:
            """The manifest comes last, since it vouches for the shards that are left."""
            if waiting or (earlier and earlier.columns != identity.columns):
                (out / _POOLED).unlink(missing_ok=True)
                (out / _POOLED_KEYS).unlink(missing_ok=True)
            for shard in outdated:
                embeddings.path("cls", shard).unlink()
            if identity != earlier or not is_unchanged or _is_renamed(source, embeddings, done):
                _update_names(source, embeddings, sorted(set(done).difference(outdated)))
            images = {"identity": identity.as_json(), "gaps": list(map(os.path.realpath, source.gaps))}
            redone = {_REDONE: True} if is_unclipped or manifest_in(out).get(_REDONE) else {}
            write_manifest(out / MANIFEST, FORMAT, about | fixed | images | chosen | redone)

        identity, earlier, done, is_unclipped = on_main_rank_patiently(begin)
        is_unchanged = earlier is not None and identity.vouches_for_each_image(earlier)
        outdated = _outdated(run, source, embeddings, done, images_per_shard, is_unchanged)
        if is_unclipped:
            say(f"an older dinotrain did not clip these images as training does, so {out} is embedded again")
            outdated = done
        waiting = sorted(set(range(embeddings.shards)).difference(done).union(outdated))
        on_main_rank_patiently(record)
        own = waiting[run.world.rank :: run.world.size]
        if waiting:
            run.expect(len(source), _pass_size(run, source, images_per_shard))
        _write_shards(run, source, embeddings, own, images_per_shard, extract)
        barrier()
    if not any(map(embeddings.count, range(embeddings.shards))):
        raise UserError(f"none of the images could be read, such as {embeddings.read('unreadable', 0)[0]}")
    return embeddings


def _precision(run: Inference) -> str:
    return "bf16" if run.encoder.dtype == torch.bfloat16 else "float32"


def _check_settings(out: Path, before: dict[str, Any], fixed: dict[str, Any], run: Inference) -> None:
    """With `precision=auto`, another kind of device may finish the folder."""
    if run.settings.precision != "auto" and "precision" in before:
        fixed = fixed | {"precision": _precision(run)}
    for name, value in fixed.items():
        if before.get(name) != value:
            raise _taken(out, before, _OTHER_WEIGHTS if name == "weights" else f"{name}={before.get(name)}")


def _check_images(out: Path, before: dict[str, Any], source: Source, identity: Identity) -> None:
    """Other bytes and other labels pass, since the shards that they touch are written again."""
    if earlier := Identity.stored_in(before):
        for difference in identity.differences(earlier):
            if difference.kind == "reading":
                raise _taken(out, before, f"other settings, where {difference.text}")
            if difference.kind == "remote files":  # their index and the local mirror still have the old ones
                raise _taken(out, before, "other images")
    elif misread := legacy.misread(source):
        raise UserError(f"{out} holds wrong features, since {misread}. Choose another folder")
    if _is_of(before, source):
        return
    if not source.has_filled(before.get("gaps", [])):
        is_doubtful = not earlier and reading_of(source) != Reading()  # an older folder does not say how it read them
        raise _taken(out, before, "other images, or another window or scale" if is_doubtful else "other images")
    for shard in range(before["shards"]):  # every row has moved
        Embeddings(out, 0).path("cls", shard).unlink(missing_ok=True)


def _taken(out: Path, before: dict[str, Any], what: str) -> UserError:
    return UserError(f"{out} holds features made with {what} (model={before['model']}); choose another folder")


def _is_renamed(source: Source, out: Embeddings, done: list[int]) -> bool:
    """As the copy of a lone file may be."""
    if not done or not out.count(done[0]):
        return False
    return out.read("keys", done[0])[0] != source.key(int(out.read("index", done[0])[0]))


def _update_names(source: Source, out: Embeddings, shards: list[int]) -> None:
    """The features stay right when an image gets another key or label."""
    for shard in shards:
        indices = out.read("index", shard).tolist()
        for kind, values in (("keys", np.array(list(map(source.key, indices)))), ("labels", source.labels(indices))):
            if indices and not np.array_equal(values, out.read(kind, shard)):
                save_array(out.path(kind, shard), values)


def _outdated(
    run: Inference, source: Source, out: Embeddings, done: list[int], each: int, is_unchanged: bool
) -> list[int]:
    """Shards with images that were replaced, or can be read by now. If most were replaced, it is other data."""

    def compare(shard: int) -> tuple[int, int, int, int]:
        indices: Sequence[int] = range(len(source))[shard * each : (shard + 1) * each]
        seen = out.seen(shard)
        if is_unchanged:
            indices = [index for index in indices if index not in seen]
        replaced, returned = changed_images(source, indices, seen, lambda data: decode(data, run.viewing.decoding()))
        return shard, len(seen), len(replaced), len(returned)

    parts = on_all_ranks(lambda: list(map(compare, done[run.world.rank :: run.world.size])))
    shards, rows, replaced, returned = np.array([row for part in parts for row in part], np.int64).reshape(-1, 4).T
    if 2 * replaced.sum() > rows.sum():
        raise UserError(f"{out.folder} holds features made with other images of the same names; choose another folder")
    if outdated := shards[replaced + returned > 0].tolist():
        say(f"{(replaced + returned).sum():,} images have changed, so {len(outdated):,} shards are embedded again")
    return outdated


def _pass_size(run: Inference, source: Source, each: int) -> int:
    """A shard is split evenly, since compiled blocks would pad a short pass."""
    images = min(each, len(source))
    return math.ceil(images / math.ceil(images / run.settings.batch))


@torch.no_grad()
def _write_shards(
    run: Inference, source: Source, out: Embeddings, shards: list[int], each: int, extract: Extract
) -> None:
    size = _pass_size(run, source, each)
    slots = -(-min(each, len(source)) // size)  # batches in a whole shard

    def indices(number: int) -> range:
        shard, slot = shards[number // slots], number % slots
        return range(shard * each, min((shard + 1) * each, len(source)))[slot * size : (slot + 1) * size]

    def read(number: int) -> Any:
        own = indices(number)
        before = stamps(source, own)  # taken first, so that a change during the reading shows later
        return own and (run.viewing.read(source, own), list(map(source.key, own)), source.labels(own), before)

    def encode(batch: Any) -> dict[str, Tensor]:
        return run.encode(extract, batch[0].pixels) if batch else {}

    batches = run.each(read, range(len(shards) * slots), "embedding")
    results = enumerate(overlapped(encode, batches, run.device))
    for shard in shards:
        parts, problems = dict[str, list[np.ndarray]](), []
        for number, (batch, found) in itertools.islice(results, slots):
            if not batch:
                continue
            (_, readable, failed, files), keys, labels, before = batch
            rows = {
                "index": np.array(indices(number)),
                "keys": np.array(keys),
                "labels": labels,
                "files": files.numpy(),
                _STAMPS: np.array(before, np.int64),
            }
            for kind, values in (rows | {kind: rows.numpy() for kind, rows in found.items()}).items():
                parts.setdefault(kind, []).append(values[readable.numpy()])
            problems += failed
        out.path("unreadable", shard).unlink(missing_ok=True)
        parts |= {"unreadable": [np.array(problems)]} if problems else {}
        for kind in sorted(parts, key="cls".__eq__):
            save_array(out.path(kind, shard), np.concatenate(parts[kind]))


def save_array(path: Path, array: np.ndarray) -> None:
    """A kill leaves it whole or absent."""
    with replacing(path) as file:
        # Given a real file, numpy writes to it in C, and loses the errno of a failure.
        np.save(SimpleNamespace(write=file.write), array, allow_pickle=False)
