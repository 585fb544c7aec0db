"""`dinotrain pack`: any source to shuffled WebDataset shards, with their index."""

import io
import json
import os
import tarfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.config.tools import PackSettings
from dinotrain.data.decode import Decoding, read_stored
from dinotrain.data.decode.pixels import Stored, filled
from dinotrain.data.formats import UnreadableImage, check_empty
from dinotrain.data.reading import ReadAhead
from dinotrain.data.shards.index import UNFINISHED, Indexing
from dinotrain.data.shards.samples import CLASS_FIELD, KEY_FIELD
from dinotrain.data.sources import open_data, open_source
from dinotrain.data.sources.base import UNLABELLED, Source, as_known, file_of, naming_image
from dinotrain.data.sources.contents import Seen, differences, file_digest, stamps
from dinotrain.data.sources.readings import reading_of
from dinotrain.data.sources.shards import GROUPS
from dinotrain.errors import UserError
from dinotrain.runs.claim import claim
from dinotrain.utils.files import read_manifest, replacing, write_manifest, write_text
from dinotrain.utils.processes import in_processes, progress
from dinotrain.utils.storage import is_url

FORMAT = 1
MANIFEST, UNREADABLE = "pack.json", "unreadable"
_SEEN = ".sources"


def pack(settings: PackSettings) -> str:
    """Returns a summary. A shard gets its name when it is whole, so a second run writes only those that are missing,
    or that lack an image which can be read by now."""
    out = Path(settings.out).expanduser()
    _check_out(settings, out)
    source = open_data(settings, Indexing(workers=settings.workers))
    with claim(out, key="out"):
        was_whole = (out / MANIFEST).exists() and not (out / UNFINISHED).exists()
        source = _continued(settings, source, out) if (out / MANIFEST).exists() else source
        packer, shards = _Packer(settings, source, out), -(-len(source) // settings.images_per_shard)
        states = progress(in_processes(packer.is_done, range(shards), settings.workers), "checking", " shards", shards)
        waiting = [number for number, is_done in enumerate(states) if not is_done]
        if was_whole and not waiting:
            open_source(str(out), "out", indexing=Indexing(workers=settings.workers))
            is_old = source.has_files and not (out / _SEEN).exists()
            unchecked = "; it records no checksums, so images that were replaced since are not noticed" * is_old
            return "\n".join([*source.notices, f"nothing was written: {out} is packed already{unchecked}"])
        write_manifest(
            out / MANIFEST,
            FORMAT,
            {
                "settings": _chosen(settings, source),
                "classes": source.classes,
                "windows_and_scales": asdict(reading_of(source)),
                "gaps": list(map(os.path.realpath, source.gaps)),
            },
        )
        write_text(out / UNFINISHED, "Run the same `dinotrain pack` again.\n")
        _write_groups(source, out)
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


def _write_groups(source: Source, out: Path) -> None:
    """So that a holdout still keeps a slide or a patient whole."""
    if not (column := source.groups()):
        return
    groups: dict[str, str] = {}
    for index, code in enumerate(column.codes.tolist()):
        key, group = source.key(index), "" if code == UNLABELLED else column.values[code]
        if groups.setdefault(file_of(key), group) != group:
            groups[key] = group
    write_manifest(out / GROUPS, FORMAT, {"groups": groups}, indent=None)


def _check_out(settings: PackSettings, out: Path) -> None:
    if is_url(settings.out):
        raise UserError(f"out={settings.out} must be a local folder; upload it afterwards")
    if settings.data.path and out.resolve().is_relative_to(Path(settings.data.path).expanduser().resolve()):
        raise UserError(f"out={out} lies within data.path; choose a folder beside it")
    if not (out / MANIFEST).exists():
        check_empty(out)


def _chosen(settings: PackSettings, source: Source) -> dict[str, Any]:
    chosen = {name: getattr(settings, name) for name in ("images_per_shard", "shorter_side", "quality", "seed")}
    chosen |= {"data.max_pixels": settings.data.max_pixels, "data.path": source.fingerprint}
    return chosen | {"labelling": source.labelling()}


def _continued(settings: PackSettings, source: Source, out: Path) -> Source:
    stored = read_manifest(out / MANIFEST, FORMAT)
    before = stored["settings"]
    source = as_known(source, lambda one: one.fingerprint == before["data.path"])
    changed = [name for name, value in _chosen(settings, source).items() if value != before[name]]
    if changed[:1] == ["data.path"] and source.has_filled(stored.get("gaps", [])):
        write_text(out / UNFINISHED, "Run the same `dinotrain pack` again.\n")
        for shard in out.glob(f"shard-{'[0-9]' * 6}.tar"):  # the shuffle is another
            shard.unlink()
    elif changed:
        raise UserError(f"out={out} was packed with another {changed[0]}; choose a new folder")
    return source


@dataclass(frozen=True)
class _Packer:
    settings: PackSettings
    source: Source
    out: Path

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
        seen = {indices[position]: one for position, one in self._seen(number, indices).items()}
        replaced, returned = differences(self.source, list(indices.values()), seen, self._decode)
        if replaced:
            changed = f"{self.source.locate(replaced[0])} has changed since it was packed"
            raise UserError(f"{changed} into out={self.out}; choose a new folder")
        return not returned

    def _seen(self, number: int, positions: Iterable[int]) -> dict[int, Seen]:
        """By position. Older packs tell only which images they hold."""
        if self.seen_path(number).exists():
            return {row[0]: Seen(*row[1:]) for row in read_manifest(self.seen_path(number), FORMAT)["images"]}
        if self.problems_path(number).exists():
            with tarfile.open(self.path(number), "r:") as tar:
                positions = [int(name.partition(".")[0]) for name in tar.getnames()]
        return dict.fromkeys(positions, Seen())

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
                        problems.append(json.dumps({"problem": f"{source.locate(index)}: {error}"}) + "\n")
                    else:
                        _add_sample(shard, f"{position:010d}", fields)
                        seen.append((position, file_digest(data), stamp))
            self.path(number).unlink(missing_ok=True)  # the notes below must never describe an earlier shard
            listed.unlink(missing_ok=True)
            if problems:
                listed.parent.mkdir(exist_ok=True)
                write_text(listed, "".join(problems))
            if source.has_files:
                self.seen_path(number).parent.mkdir(exist_ok=True)
                write_manifest(self.seen_path(number), FORMAT, {"images": seen}, indent=None)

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
            KEY_FIELD: self.source.key(index),
            CLASS_FIELD: "" if label == UNLABELLED else self.source.classes[label],
        }
        if self.source.plugin_names:
            metadata = self.source.metadata(index).items()
            about["metadata"] = {name: np.asarray(value).tolist() for name, value in metadata if name != "label"}
        fields = {suffix.removeprefix("."): data, "json": json.dumps(about).encode()}
        return fields if label == UNLABELLED else fields | {"cls": str(label).encode()}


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
