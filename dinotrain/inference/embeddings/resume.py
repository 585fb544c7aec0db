"""Compares a folder of features with the model and the images, and decides which shards must still be written."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dinotrain.config.reading import Reading
from dinotrain.data.decode.images import decode
from dinotrain.data.identity.images import changed_images
from dinotrain.data.identity.record import Identity, digest_labels, identify
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.distributed.calls import on_all_ranks, on_main_rank_patiently
from dinotrain.errors import UserError
from dinotrain.inference.embeddings.folder import (
    FORMAT,
    MANIFEST,
    POOLED,
    POOLED_KEYS,
    REDONE,
    Embeddings,
    manifest_in,
    save_array,
    shard_images,
)
from dinotrain.inference.embeddings.origin import describe_origin
from dinotrain.inference.features import Inference, has_other_checksum, say
from dinotrain.legacy.embeddings import has_unclipped_views, matches_old_manifest
from dinotrain.legacy.fingerprints import misread
from dinotrain.legacy.first_release import as_known
from dinotrain.utils.files import write_manifest


@dataclass(frozen=True)
class _FolderState:
    identity: Identity  # of the images as they are now
    stored_identity: Identity | None  # of the images that the shards were made from; older folders have none
    complete_shards: list[int]
    is_unclipped: bool  # An older release wrote the shards without clipping the views.

    @property
    def files_are_unchanged(self) -> bool:
        """Whether the identities alone prove that no image has changed."""
        return self.stored_identity is not None and self.identity.vouches_for_each_image(self.stored_identity)

    @property
    def columns_have_changed(self) -> bool:
        return self.stored_identity is not None and self.stored_identity.columns != self.identity.columns


class _ShardChanges(NamedTuple):
    shard: int
    rows: int
    replaced: int  # images that have other bytes now
    recovered: int  # images that were unreadable, and can be read now


def open_for(run: Inference, out: Path) -> Source:
    """Opens `data.path` for embedding into `out`. Every rank must call this.

    If an older release began that folder and listed the images by other rules, the source keeps that list.
    """

    def is_embedded(source: Source) -> bool:
        manifest = manifest_in(out)
        return bool(manifest) and _lists_same_images(manifest, source)

    def open_by_older_rules() -> Source | None:
        manifest = manifest_in(out)
        if not manifest:
            return None
        if source.corrections and not Identity.stored_in(manifest):
            return None  # `_check_images` refuses this folder.
        older_source = as_known(source, is_embedded)
        return None if older_source is source else older_source

    source = run.open(run.settings.data.path, "data.path", is_embedded)
    older_source = on_main_rank_patiently(open_by_older_rules)
    if older_source is None:
        return source
    say(older_source.notices[-1])
    return older_source


def prepare_folder(
    run: Inference, source: Source, embeddings: Embeddings, images_per_shard: int, options: dict[str, Any]
) -> list[int]:
    """Brings the folder's manifest up to date, and returns the shards that are missing or outdated.

    It refuses a folder that was made with another model, other `options` or other images. Every rank must call this.
    """
    out = embeddings.folder
    required = {"weights": run.identity(), "images_per_shard": images_per_shard, **options}
    state = on_main_rank_patiently(lambda: _inspect_folder(run, source, embeddings, required))
    outdated = _find_outdated_shards(run, source, embeddings, state, images_per_shard)
    if state.is_unclipped:
        say(f"an older dinotrain did not clip these images as training does, so {out} is embedded again")
        outdated = state.complete_shards
    kept = set(state.complete_shards).difference(outdated)
    pending = [shard for shard in range(embeddings.shards) if shard not in kept]

    def update_folder() -> None:
        if pending or state.columns_have_changed:
            (out / POOLED).unlink(missing_ok=True)
            (out / POOLED_KEYS).unlink(missing_ok=True)
        for shard in outdated:
            embeddings.mark_incomplete(shard)
        is_same_data = state.identity == state.stored_identity and state.files_are_unchanged
        if not is_same_data or _is_renamed(source, embeddings, state.complete_shards):
            _update_keys_and_labels(source, embeddings, sorted(kept))
        # The manifest comes last, because it declares the remaining shards valid.
        _write_manifest(run, source, embeddings, required, state)

    on_main_rank_patiently(update_folder)
    return pending


def _inspect_folder(run: Inference, source: Source, embeddings: Embeddings, required: dict[str, Any]) -> _FolderState:
    identity = identify(source).with_columns(digest_labels(source))
    manifest = manifest_in(embeddings.folder)
    if manifest:
        _check_settings(embeddings.folder, manifest, required, run)
        _check_images(embeddings.folder, manifest, source, identity)
    complete_shards = [shard for shard in range(embeddings.shards) if embeddings.is_complete(shard)]
    stored_identity = Identity.stored_in(manifest)
    is_from_older_release = bool(complete_shards) and stored_identity is None
    is_unclipped = is_from_older_release and has_unclipped_views(run.viewing, source)
    return _FolderState(identity, stored_identity, complete_shards, is_unclipped)


def _write_manifest(
    run: Inference, source: Source, embeddings: Embeddings, required: dict[str, Any], state: _FolderState
) -> None:
    manifest = {
        **run.describe(),
        "images": len(source),
        "shards": embeddings.shards,
        "classes": source.classes,
        "precision": _precision(run),
        **required,
        **describe_origin(run, source),
        "identity": state.identity.as_json(),
        "gaps": [os.path.realpath(gap) for gap in source.gaps],
    }
    earlier_manifest = manifest_in(embeddings.folder)
    # Of an older release's shards, only a sample of the weights is known. This model may not be theirs.
    if "checksum" in earlier_manifest or not state.complete_shards:
        manifest["checksum"] = run.stored.checksum
    if state.is_unclipped or earlier_manifest.get(REDONE):
        manifest[REDONE] = True
    write_manifest(embeddings.folder / MANIFEST, FORMAT, manifest)


def _precision(run: Inference) -> str:
    return "bf16" if run.encoder.dtype == torch.bfloat16 else "float32"


def _check_settings(out: Path, manifest: dict[str, Any], required: dict[str, Any], run: Inference) -> None:
    if has_other_checksum(manifest, run.stored.checksum):
        raise _conflict(out, manifest, "another model")
    # With `precision=auto`, another kind of device may finish the folder.
    if run.settings.precision != "auto" and "precision" in manifest:
        required = required | {"precision": _precision(run)}
    for name, value in required.items():
        if manifest.get(name) == value:
            continue
        if name == "weights":
            raise _conflict(out, manifest, "another model, image_size, crop_share or data.max_pixels")
        raise _conflict(out, manifest, f"{name}={manifest.get(name)}")


def _check_images(out: Path, manifest: dict[str, Any], source: Source, identity: Identity) -> None:
    """Refuses another list of images. Changed bytes and labels are allowed, because their shards are written again."""
    stored_identity = Identity.stored_in(manifest)
    if stored_identity:
        for difference in identity.differences(stored_identity):
            if difference.kind == "reading":
                raise _conflict(out, manifest, f"other settings, where {difference.text}")
            if difference.kind == "remote files":  # Their index and the local mirror still hold the old files.
                raise _conflict(out, manifest, "other images")
    elif reason := misread(source):
        raise UserError(f"{out} holds wrong features, since {reason}. Choose another folder")
    if _lists_same_images(manifest, source):
        return

    if source.has_filled(manifest.get("gaps", [])):
        # Images that were missing have appeared, so every row has moved.
        previous = Embeddings(out, manifest["shards"])
        for shard in range(previous.shards):
            previous.mark_incomplete(shard)
        return
    if not stored_identity and reading_of(source) != Reading():  # An older folder does not record its reader settings.
        raise _conflict(out, manifest, "other images, or another window or scale")
    raise _conflict(out, manifest, "other images")


def _lists_same_images(manifest: dict[str, Any], source: Source) -> bool:
    """Whether each index still means the same file. `_find_outdated_shards` compares the files' bytes."""
    if stored_identity := Identity.stored_in(manifest):
        return stored_identity.images == source.fingerprint
    return matches_old_manifest(manifest, source)


def _conflict(out: Path, manifest: dict[str, Any], what: str) -> UserError:
    return UserError(f"{out} holds features made with {what} (model={manifest['model']}); choose another folder")


def _is_renamed(source: Source, embeddings: Embeddings, shards: list[int]) -> bool:
    """Whether the first image has another key now. A renamed copy of a single file keeps that file's identity."""
    if not shards or not embeddings.count(shards[0]):
        return False
    index = int(embeddings.read("index", shards[0])[0])
    return embeddings.read("keys", shards[0])[0] != source.key(index)


def _update_keys_and_labels(source: Source, embeddings: Embeddings, shards: list[int]) -> None:
    """Rewrites only those two files, because an image's features stay valid when it gets another key or label."""
    for shard in shards:
        indices = embeddings.read("index", shard).tolist()
        if not indices:
            continue
        current = {"keys": np.array([source.key(index) for index in indices]), "labels": source.labels(indices)}
        for kind, values in current.items():
            if not np.array_equal(values, embeddings.read(kind, shard)):
                save_array(embeddings.path(kind, shard), values)


def _find_outdated_shards(
    run: Inference, source: Source, embeddings: Embeddings, state: _FolderState, images_per_shard: int
) -> list[int]:
    """Returns the shards with images that were replaced or have become readable.

    If most images were replaced, the source is another data set, and the folder is refused.
    """
    decoding = run.viewing.decoding()
    files_are_unchanged = state.files_are_unchanged

    def compare(shard: int) -> _ShardChanges:
        recorded = embeddings.recorded_files(shard)
        indices = list(shard_images(shard, images_per_shard, len(source)))
        if files_are_unchanged:
            indices = [index for index in indices if index not in recorded]
        replaced, recovered = changed_images(source, indices, recorded, lambda data: decode(data, decoding))
        return _ShardChanges(shard, len(recorded), len(replaced), len(recovered))

    rank_shards = state.complete_shards[run.world.rank :: run.world.size]
    changes: list[_ShardChanges] = []
    for rank_changes in on_all_ranks(lambda: [compare(shard) for shard in rank_shards]):
        changes += rank_changes

    rows = sum(change.rows for change in changes)
    replaced = sum(change.replaced for change in changes)
    recovered = sum(change.recovered for change in changes)
    if 2 * replaced > rows:
        raise UserError(
            f"{embeddings.folder} holds features made with other images of the same names; choose another folder"
        )
    outdated = [change.shard for change in changes if change.replaced or change.recovered]
    if outdated:
        say(f"{replaced + recovered:,} images have changed, so {len(outdated):,} shards are computed again")
    return outdated
