"""`dinotrain pack`: checks the output folder, writes the shards that it lacks, and indexes them."""

import json
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from dinotrain.config.schema.tools import PackSettings
from dinotrain.data.folders.dinotrain_outputs import check_empty
from dinotrain.data.identity.record import Identity, digest_columns, digest_groups, digest_labels, identify
from dinotrain.data.packing.groups import write_groups
from dinotrain.data.packing.pseudonyms import Pseudonyms
from dinotrain.data.packing.writer import UNREADABLE, ShardWriter
from dinotrain.data.shards.indexing import Indexing
from dinotrain.data.shards.packs import PACK_MANIFEST, UNFINISHED
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.opening import open_data, open_source
from dinotrain.data.sources.unwrapping import reading_of
from dinotrain.errors import UserError, warning
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy import packs as legacy_packs
from dinotrain.legacy.first_release import as_known
from dinotrain.runs.lock import lock_folder
from dinotrain.utils.files import read_manifest, write_manifest, write_text
from dinotrain.utils.parallel import in_processes
from dinotrain.utils.storage import is_url
from dinotrain.utils.terminal import progress

FORMAT = 2

Manifest = dict[str, Any]  # the content of pack.json, or empty for a new pack


def pack(settings: PackSettings) -> str:
    """Returns a summary for the user.

    A shard gets its name only when it is complete. Running the command again therefore writes only the shards that
    are missing, or that lack an image which has become readable.
    """
    out = Path(settings.out).expanduser()
    _check_out(settings, out)
    source = open_data(settings, Indexing(workers=settings.workers), partial(_is_packed_in, out))
    with lock_folder(out, key="out"):
        stored = _read_manifest(out)
        was_complete = bool(stored) and not (out / UNFINISHED).exists()
        if stored:
            source = _check_same_pack(settings, source, out, stored)
        identity = _identify(source)
        pseudonyms = Pseudonyms() if settings.keep_names else Pseudonyms.for_source(source)
        writer = ShardWriter(settings, source, out, pseudonyms)
        to_write = _shards_to_write(writer, identity, Identity.stored_in(stored))

        if was_complete and not to_write:
            open_source(str(out), "out", indexing=Indexing(workers=settings.workers))  # checks the index
            return "\n".join([*source.notices, *_report_packed_already(source, out, stored, pseudonyms)])
        if stored and stored.get("pseudonyms") != pseudonyms.mark():
            _delete_shards(out)
            to_write = list(range(writer.shard_count))
        summary = _write_pack(writer, identity, to_write)
    lines = list(source.notices)
    if was_complete:
        lines.append(f"{len(to_write):,} shards were missing or lacked images, and were written again")
    return "\n".join(lines + summary)


def _check_out(settings: PackSettings, out: Path) -> None:
    if is_url(settings.out):
        raise UserError(f"out={settings.out} must be a local folder; upload it afterwards")
    if settings.data.path and out.resolve().is_relative_to(Path(settings.data.path).expanduser().resolve()):
        raise UserError(f"out={out} lies within data.path; choose a folder beside it")
    if not (out / PACK_MANIFEST).exists():
        check_empty(out)


def _read_manifest(out: Path) -> Manifest:
    path = out / PACK_MANIFEST
    return read_manifest(path, FORMAT) if path.exists() else {}


def _is_packed_in(out: Path, source: Source) -> bool:
    """Whether the pack in `out` was made from images with the same names."""
    stored = _read_manifest(out)
    if not stored:
        return False
    identity = Identity.stored_in(stored)
    fingerprint = identity.images if identity else stored["settings"]["data.path"]
    return legacy.has_fingerprint(source, fingerprint)


def _settings_to_store(settings: PackSettings) -> dict[str, Any]:
    """The settings that shape the shards."""
    return {
        "images_per_shard": settings.images_per_shard,
        "shorter_side": settings.shorter_side,
        "quality": settings.quality,
        "seed": settings.seed,
        "keep_names": settings.keep_names,
        "data.max_pixels": settings.data.max_pixels,
    }


def _identify(source: Source) -> Identity:
    # The labels of a user's dataset cost as much to read as its images, and are part of its digest already.
    labels = digest_labels(source) if source.plugin_names else digest_columns(source, ["label"])
    return identify(source).with_columns(labels | digest_groups(source))


def _check_same_pack(settings: PackSettings, source: Source, out: Path, stored: Manifest) -> Source:
    """Refuses to continue a pack with other settings, images or columns. Returns the source to go on with.

    The images' bytes are compared later, shard by shard.
    """
    for name, value in _settings_to_store(settings).items():
        if value != stored["settings"].get(name, value):
            raise _mismatch_error(out, f"another {name}")
    stored_identity = Identity.stored_in(stored)
    misreading = None if stored_identity else legacy.misread(source)
    if misreading:
        raise UserError(f"out={out} holds wrong images, since {misreading}. Choose a new folder")

    source = as_known(source, partial(_is_packed_in, out))
    if not _is_packed_in(out, source):
        if not source.has_filled(stored.get("gaps", [])):
            raise _mismatch_error(out, "another data.path")
        _delete_shards(out)  # with more images, the shuffle puts others into every shard
    elif stored_identity:
        for difference in _identify(source).differences(stored_identity):
            if difference.kind != "files":
                raise _mismatch_error(out, f"other data ({difference.text})")
    elif mismatch := legacy_packs.find_mismatch(source, out, stored):
        raise _mismatch_error(out, mismatch)
    return source


def _shards_to_write(writer: ShardWriter, identity: Identity, stored_identity: Identity | None) -> list[int]:
    is_unchanged = stored_identity is not None and identity.vouches_for_each_image(stored_identity)
    check = partial(writer.is_complete, data_is_unchanged=is_unchanged)
    results = in_processes(check, range(writer.shard_count), writer.settings.workers)
    to_write = []
    for number, is_complete in enumerate(progress(results, "checking", " shards", writer.shard_count)):
        if not is_complete:
            to_write.append(number)
    # A user's dataset also gives metadata, and comparing the images of the kept shards shows no change in that.
    if stored_identity and writer.source.plugin_names and len(to_write) < writer.shard_count:
        differences = identity.differences(stored_identity)
        if differences:
            raise _mismatch_error(writer.out, f"other data ({differences[0].text})")
    return to_write


def _write_pack(writer: ShardWriter, identity: Identity, to_write: list[int]) -> list[str]:
    """Writes the manifest, the groups, the shards `to_write` and the index. Returns lines for the summary."""
    source, out, workers = writer.source, writer.out, writer.settings.workers
    manifest = {
        "settings": _settings_to_store(writer.settings),
        "identity": identity.as_json(),
        "classes": list(map(writer.pseudonyms.of_class, source.classes)),
        "pseudonyms": writer.pseudonyms.mark(),
        "windows_and_scales": asdict(reading_of(source)),
        "gaps": list(map(os.path.realpath, source.gaps)),
    }
    write_manifest(out / PACK_MANIFEST, FORMAT, manifest)
    _mark_unfinished(out)
    write_groups(source, out, writer.pseudonyms)
    for _ in progress(in_processes(writer.write, to_write, workers), "packing", " shards", len(to_write)):
        pass
    problems = writer.read_problems()
    if len(problems) == len(source):
        raise UserError(f"none of the images could be read, such as {json.loads(problems[0])['problem']}")
    packed = open_source(str(out), "out", indexing=Indexing(anew=True, workers=workers, while_packing=True))
    (out / UNFINISHED).unlink()

    lines = []
    if problems:
        lines.append(f"{len(problems):,} unreadable images were left out; see {out / UNREADABLE}")
    lines.append(f"packed {len(packed):,} images into {writer.shard_count:,} shards in {out}")
    return lines


def _mark_unfinished(out: Path) -> None:
    write_text(out / UNFINISHED, "Run the same `dinotrain pack` again.\n")


def _delete_shards(out: Path) -> None:
    _mark_unfinished(out)
    for shard in out.glob(f"shard-{'[0-9]' * 6}.tar"):
        shard.unlink()


def _report_packed_already(source: Source, out: Path, stored: Manifest, pseudonyms: Pseudonyms) -> list[str]:
    """An older pack gets its groups brought up to date. It keeps its shards, since a run may be reading them."""
    lines = []
    if pseudonyms.mark() and not stored.get("pseudonyms"):
        lines.append(
            warning(f"the names in {out} hold patients' ids; to share the images, pack them into a new folder")
        )
    if Identity.stored_in(stored) or not legacy_packs.has_outdated_groups(source, out):
        return [*lines, f"nothing was written: {out} is packed already"]
    write_groups(source, out, Pseudonyms())
    return [*lines, f"{out} is packed already; its groups were written again, under pseudonyms"]


def _mismatch_error(out: Path, what: str) -> UserError:
    return UserError(f"out={out} was packed with {what}; choose a new folder")
