"""`dinotrain pack`: any source to shuffled WebDataset shards, with their index."""

import io
import json
import math
import os
import tarfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.config.schema.tools import PackSettings
from dinotrain.data.decode import Decoding, read_stored
from dinotrain.data.decode.pixels import Stored, filled
from dinotrain.data.file_types import check_empty
from dinotrain.data.identity.files import file_digest
from dinotrain.data.identity.images import Seen, changed_images, stamps
from dinotrain.data.identity.record import Identity, digest_columns, digest_groups, digest_labels, identify
from dinotrain.data.named_patients import names_with_ids
from dinotrain.data.pseudonyms import Pseudonyms, has_outdated_groups, parts_a_group, write_groups
from dinotrain.data.reading import ReadAhead
from dinotrain.data.shards.index import PACK_MANIFEST, UNFINISHED, Indexing
from dinotrain.data.shards.samples import CLASS_FIELD, KEY_FIELD
from dinotrain.data.sources import open_data, open_source
from dinotrain.data.sources.base import UNLABELLED, Source, as_known, naming_image
from dinotrain.data.sources.patients import metadata_id, patient_columns
from dinotrain.data.sources.readings import reading_of
from dinotrain.errors import UnreadableImage, UserError, warning
from dinotrain.legacy import fingerprints as legacy
from dinotrain.runs.lock import claim
from dinotrain.utils.files import read_manifest, replacing, write_manifest, write_text
from dinotrain.utils.parallel import in_processes
from dinotrain.utils.storage import is_url
from dinotrain.utils.terminal import progress

FORMAT = 2
MANIFEST = PACK_MANIFEST
UNREADABLE = "unreadable"
_SEEN, _SEEN_FORMAT = ".sources", 1
_RUN_AGAIN = "Run the same `dinotrain pack` again.\n"


def pack(settings: PackSettings) -> str:
    """Returns a summary. A shard gets its name when it is whole, so a second run writes only those that are missing,
    or that lack an image which can be read by now."""
    out = Path(settings.out).expanduser()
    _check_out(settings, out)
    source = open_data(settings, Indexing(workers=settings.workers), partial(_is_packed_in, out))
    with claim(out, key="out"):
        before = _manifest(out)
        was_whole = bool(before) and not (out / UNFINISHED).exists()
        earlier = Identity.stored_in(before)
        if before:
            source = _continued(settings, source, out, before)
        identity = _identity(source)
        is_unchanged = earlier is not None and identity.vouches_for_each_image(earlier)
        pseudonyms = Pseudonyms() if settings.keep_names else Pseudonyms(*names_with_ids(source))
        packer = _Packer(settings, source, out, is_unchanged, pseudonyms)
        shards = math.ceil(len(source) / settings.images_per_shard)
        states = progress(in_processes(packer.is_done, range(shards), settings.workers), "checking", " shards", shards)
        waiting = [number for number, is_done in enumerate(states) if not is_done]
        if earlier and source.plugin_names and len(waiting) < shards:  # comparing images shows no other metadata
            for difference in identity.differences(earlier):
                raise _packed_with(out, f"other data ({difference.text})")
        if was_whole and not waiting:
            open_source(str(out), "out", indexing=Indexing(workers=settings.workers))
            return "\n".join([*source.notices, *_packed_already(source, out, before, pseudonyms)])
        if before and before.get("pseudonyms") != pseudonyms.mark():
            _begin_anew(out)
            waiting = list(range(shards))
        manifest = {
            "settings": _chosen(settings),
            "identity": identity.as_json(),
            "classes": list(map(pseudonyms.of_class, source.classes)),
            "pseudonyms": pseudonyms.mark(),
            "windows_and_scales": asdict(reading_of(source)),
            "gaps": list(map(os.path.realpath, source.gaps)),
        }
        write_manifest(out / MANIFEST, FORMAT, manifest)
        write_text(out / UNFINISHED, _RUN_AGAIN)
        write_groups(source, out, pseudonyms)
        for _ in progress(in_processes(packer.write, waiting, settings.workers), "packing", " shards", len(waiting)):
            pass
        lists = filter(Path.exists, map(packer.problems_path, range(shards)))
        problems = [line for path in lists for line in path.read_text().splitlines()]
        if len(problems) == len(source):
            raise UserError(f"none of the images could be read, such as {json.loads(problems[0])['problem']}")
        packed = open_source(
            str(out), "out", indexing=Indexing(anew=True, workers=settings.workers, while_packing=True)
        )
        (out / UNFINISHED).unlink()
    again = [f"{len(waiting):,} shards were missing or lacked images, and were written again"] * was_whole
    left_out = [f"{len(problems):,} unreadable images were left out; see {out / UNREADABLE}"] * bool(problems)
    summary = f"packed {len(packed):,} images into {shards:,} shards in {out}"
    return "\n".join([*source.notices, *again, *left_out, summary])


def _check_out(settings: PackSettings, out: Path) -> None:
    if is_url(settings.out):
        raise UserError(f"out={settings.out} must be a local folder; upload it afterwards")
    if settings.data.path and out.resolve().is_relative_to(Path(settings.data.path).expanduser().resolve()):
        raise UserError(f"out={out} lies within data.path; choose a folder beside it")
    if not (out / MANIFEST).exists():
        check_empty(out)


def _manifest(out: Path) -> dict[str, Any]:
    return read_manifest(out / MANIFEST, FORMAT) if (out / MANIFEST).exists() else {}


def _is_packed_in(out: Path, source: Source) -> bool:
    """By the images' names."""
    if not (before := _manifest(out)):
        return False
    earlier = Identity.stored_in(before)
    return legacy.has_fingerprint(source, earlier.images if earlier else before["settings"]["data.path"])


def _chosen(settings: PackSettings) -> dict[str, Any]:
    names = "images_per_shard", "shorter_side", "quality", "seed", "keep_names"
    chosen = {name: getattr(settings, name) for name in names}
    return chosen | {"data.max_pixels": settings.data.max_pixels}


def _identity(source: Source) -> Identity:
    """The labels of a user's dataset cost as much as its images, and are part of its digest."""
    labels = digest_labels(source) if source.plugin_names else digest_columns(source, ["label"])
    return identify(source).with_columns(labels | digest_groups(source))


def _continued(settings: PackSettings, source: Source, out: Path, before: dict[str, Any]) -> Source:
    """Refuses other settings, images and columns. The images' bytes are compared shard by shard."""
    for name, value in _chosen(settings).items():
        if value != before["settings"].get(name, value):
            raise _packed_with(out, f"another {name}")
    earlier = Identity.stored_in(before)
    if not earlier and (misread := legacy.misread(source)):
        raise UserError(f"out={out} holds wrong images, since {misread}. Choose a new folder")

    source = as_known(source, partial(_is_packed_in, out))
    has_same_images = _is_packed_in(out, source)
    if not has_same_images and source.has_filled(before.get("gaps", [])):
        _begin_anew(out)  # the shuffle is another
    elif not has_same_images:
        raise _packed_with(out, "another data.path")
    elif earlier:
        for difference in _identity(source).differences(earlier):
            if difference.kind != "files":
                raise _packed_with(out, f"other data ({difference.text})")
    elif not legacy.has_labelling(source, before["settings"]["labelling"]):
        raise _packed_with(out, "another labelling")
    elif not (out / UNFINISHED).exists() and parts_a_group(source, out):
        raise _packed_with(out, "another data.group")
    return source


def _begin_anew(out: Path) -> None:
    write_text(out / UNFINISHED, _RUN_AGAIN)
    for shard in out.glob(f"shard-{'[0-9]' * 6}.tar"):
        shard.unlink()


def _packed_already(source: Source, out: Path, before: dict[str, Any], pseudonyms: Pseudonyms) -> list[str]:
    """An older pack keeps its shards, since a run may be reading them."""
    lines = []
    if pseudonyms.mark() and not before.get("pseudonyms"):
        lines.append(
            warning(f"the names in {out} hold patients' ids; to share the images, pack them into a new folder")
        )
    if Identity.stored_in(before) or not has_outdated_groups(source, out):
        return [*lines, f"nothing was written: {out} is packed already"]
    write_groups(source, out, Pseudonyms())
    return [*lines, f"{out} is packed already; its groups were written again, under pseudonyms"]


def _packed_with(out: Path, what: str) -> UserError:
    return UserError(f"out={out} was packed with {what}; choose a new folder")


@dataclass(frozen=True)
class _Packer:
    settings: PackSettings
    source: Source
    out: Path
    is_unchanged: bool  # the data, since the shards in `out` were written
    pseudonyms: Pseudonyms

    def path(self, number: int) -> Path:
        return self.out / f"shard-{number:06d}.tar"

    def problems_path(self, number: int) -> Path:
        return self.out / UNREADABLE / f"shard-{number:06d}.jsonl"

    def seen_path(self, number: int) -> Path:
        return self.out / _SEEN / f"shard-{number:06d}.json"

    def indices(self, number: int) -> dict[int, int]:
        """By their positions in the pack."""
        first, each = number * self.settings.images_per_shard, self.settings.images_per_shard
        indices = self.source.stream(self.settings.seed, first, min(each, len(self.source) - first))
        return dict(enumerate(indices.tolist(), first))

    def is_done(self, number: int) -> bool:
        if not self.path(number).exists():
            return False
        indices = self.indices(number)
        seen = {indices[position]: one for position, one in self._seen(number).items()}
        doubtful = [index for index in indices.values() if not (self.is_unchanged and index in seen)]
        replaced, returned = changed_images(self.source, doubtful, seen, self._decode)
        if self.settings.shorter_side and not self.seen_path(number).exists():
            replaced = [index for index in replaced if not self._scales_to(index, seen[index].digest)]
        if replaced:
            changed = f"{self.source.locate(replaced[0])} has changed since it was packed"
            raise UserError(f"{changed} into out={self.out}; choose a new folder")
        return not returned

    def _seen(self, number: int) -> dict[int, Seen]:
        """By position."""
        if self.seen_path(number).exists():
            rows = read_manifest(self.seen_path(number), _SEEN_FORMAT)["images"]
            return {row[0]: Seen(*row[1:]) for row in rows}
        return _seen_in_shard(self.path(number))

    def _scales_to(self, index: int, digest: int) -> bool:
        with suppress(UnreadableImage):
            fields = self._fields(index, UNLABELLED, self.source.fetch(index))
            return digest in map(file_digest, fields.values())
        return False

    def write(self, number: int) -> None:
        source, (positions, indices) = self.source, zip(*self.indices(number).items(), strict=True)
        about = zip(positions, source.labels(indices), stamps(source, indices), strict=True)
        problems, seen, listed = [], [], self.problems_path(number)
        with replacing(self.path(number)) as file:
            with tarfile.open(fileobj=file, mode="w") as shard:
                for (position, label, stamp), (index, fetch) in zip(
                    about, ReadAhead(source).fetches(indices), strict=True
                ):
                    try:
                        with naming_image(source, index):
                            fields = self._fields(index, label, data := fetch.result())
                    except UnreadableImage as error:
                        problems.append(json.dumps({"problem": self._problem(index, error)}) + "\n")
                    else:
                        _add_sample(shard, f"{position:010d}", fields)
                        seen.append((position, file_digest(data), stamp))
            self.path(number).unlink(missing_ok=True)  # the notes below must never describe an earlier shard
            listed.unlink(missing_ok=True)
            if problems:
                listed.parent.mkdir(exist_ok=True)
                write_text(listed, "".join(problems))
            self.seen_path(number).parent.mkdir(exist_ok=True)
            write_manifest(self.seen_path(number), _SEEN_FORMAT, {"images": seen}, indent=None)

    def _problem(self, index: int, error: UnreadableImage) -> str:
        place = self.source.locate(index)
        shown = self.pseudonyms.in_path(place)
        return f"{shown}: {error}" if shown == place else f"{shown}: unreadable"  # an error may repeat the path

    def _metadata(self, index: int) -> dict[str, Any]:
        metadata = self.source.metadata(index)
        found = {name: np.asarray(value).tolist() for name, value in metadata.items() if name != "label"}
        for name in patient_columns(found):
            found[name] = self.pseudonyms.of(metadata_id(found[name]))
        return found

    def _decode(self, data: bytes) -> Stored:
        """It is decoded even if its bytes are kept, to leave out what training could not read."""
        side, max_pixels = self.settings.shorter_side, self.settings.data.max_pixels
        return read_stored(data, Decoding(max_pixels=max_pixels, least_pixels=1, least_side=2 * (side or 1)))

    def _fields(self, index: int, label: int, data: bytes) -> dict[str, bytes]:
        side, stored = self.settings.shorter_side, self._decode(data)
        suffix = stored.suffix
        if side and min(stored.values.shape[:2]) > side:
            suffix, data = _encode(stored._replace(values=_scale_down(stored.values, side)), self.settings.quality)
        about: dict[str, Any] = {
            KEY_FIELD: self.pseudonyms.in_path(self.source.key(index)),
            CLASS_FIELD: "" if label == UNLABELLED else self.pseudonyms.of_class(self.source.classes[label]),
        }
        if self.source.plugin_names:
            about["metadata"] = self._metadata(index)
        fields = {suffix.removeprefix("."): data, "json": json.dumps(about).encode()}
        return fields if label == UNLABELLED else fields | {"cls": str(label).encode()}


def _seen_in_shard(path: Path) -> dict[int, Seen]:
    """Older packs kept no digests, so these are of the images as they were packed."""
    seen = {}
    with tarfile.open(path, "r:") as shard:
        for member in shard:
            position, _, suffix = member.name.partition(".")
            if suffix not in ("json", "cls") and (file := shard.extractfile(member)):
                seen[int(position)] = Seen(file_digest(file.read()))
    return seen


def _add_sample(shard: tarfile.TarFile, key: str, fields: dict[str, bytes]) -> None:
    """The bytes that webdataset's `TarWriter` writes. Importing that library would import PyTorch."""
    for suffix, data in sorted(fields.items()):
        member = tarfile.TarInfo(f"{key}.{suffix}")
        member.size = len(data)
        member.mode = 0o444
        member.uname = member.gname = "bigdata"
        shard.addfile(member, io.BytesIO(data))


def _scale_down(values: np.ndarray, shorter_side: int) -> np.ndarray:
    height, width = (round(side * shorter_side / min(values.shape[:2])) for side in values.shape[:2])
    planes = np.moveaxis(values if values.dtype == np.uint8 else filled(values.astype(np.float32)), 2, 0)
    resized = (Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC) for plane in planes)
    scaled = np.stack([np.asarray(plane) for plane in resized], axis=2)
    if values.dtype == np.uint8:
        return scaled
    scaled = scaled.clip(planes.min((1, 2)), planes.max((1, 2)))  # the cubic overshoots
    return scaled if values.dtype.kind == "f" else scaled.round().astype(values.dtype)


def _encode(stored: Stored, quality: int) -> tuple[str, bytes]:
    """Only what was lossy becomes a JPEG."""
    file, values = io.BytesIO(), stored.values
    if values.dtype == np.uint8 and stored.channels in (1, 3):
        is_lossy = stored.suffix in (".jpg", ".webp", ".avif") and not stored.ends_in_alpha
        options: dict[str, Any] = {"format": "JPEG", "quality": quality} if is_lossy else {"format": "PNG"}
        Image.fromarray(values[..., 0] if values.shape[2] == 1 else values).save(file, **options)
        return ".jpg" if is_lossy else ".png", file.getvalue()
    import tifffile

    kind = "rgb" if stored.starts_with_rgb or (stored.ends_in_alpha and stored.channels == 3) else "minisblack"
    bands: dict[str, Any] = {"planarconfig": "contig"} if values.shape[2] > 1 else {}
    if extra := values.shape[2] - (3 if kind == "rgb" else 1):
        bands["extrasamples"] = ["unassalpha" if stored.ends_in_alpha else "unspecified"] * extra
    tifffile.imwrite(file, values if bands else values[..., 0], photometric=kind, compression="zlib", **bands)
    return ".tif", file.getvalue()
