"""`dinotrain pack`: any source to shuffled WebDataset shards, with their index."""

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dinotrain.config.tools import PackSettings
from dinotrain.data.decode import Decoding, read_stored
from dinotrain.data.formats import UnreadableImage
from dinotrain.data.pixels import Stored, filled
from dinotrain.data.reading import ReadAhead
from dinotrain.data.shards.index import UNFINISHED, Indexing
from dinotrain.data.shards.scan import CLASS_FIELD, KEY_FIELD
from dinotrain.data.shards.storage import is_url
from dinotrain.data.sources import open_source
from dinotrain.data.sources.base import UNLABELLED, Source
from dinotrain.errors import UserError
from dinotrain.parallel import in_processes, progress
from dinotrain.runs.claim import claim
from dinotrain.runs.files import read_manifest, staging_path, write_manifest, write_text

FORMAT = 1
MANIFEST, UNREADABLE = "pack.json", "unreadable"


def pack(settings: PackSettings) -> str:
    """Returns a summary. A shard gets its name when it is whole, so a second run writes only those that are missing."""
    out = Path(settings.out).expanduser()
    _check_out(settings, out)
    source = open_source(settings.data.path, "data.path", settings.data, Indexing(workers=settings.workers))
    packer = _Packer(settings, source, out)
    with claim(out, key="out"):
        was_whole = (out / MANIFEST).exists() and not (out / UNFINISHED).exists()
        _begin(settings, source, out)
        shards = -(-len(source) // settings.images_per_shard)
        waiting = [number for number in range(shards) if not packer.path(number).exists()]
        for _ in progress(in_processes(packer.write, waiting, settings.workers), "packing", " shards", len(waiting)):
            pass
        problems = [line for path in sorted(out.glob(f"{UNREADABLE}/*")) for line in path.read_text().splitlines()]
        if len(problems) == len(source):
            raise UserError(f"none of the images could be read, such as {json.loads(problems[0])['problem']}")
        packed = open_source(str(out), "out", indexing=Indexing(workers=settings.workers, while_packing=True))
        (out / UNFINISHED).unlink()
    if was_whole and not waiting:
        return f"nothing was written: {out} is packed already. For images that have changed, choose a new folder"
    left_out = [f"{len(problems):,} unreadable images were left out; see {out / UNREADABLE}"] * bool(problems)
    return "\n".join([*source.notices, *left_out, f"packed {len(packed):,} images into {shards:,} shards in {out}"])


def _check_out(settings: PackSettings, out: Path) -> None:
    if is_url(settings.out):
        raise UserError(f"out={settings.out} must be a local folder; upload it afterwards")
    if settings.data.path and out.resolve().is_relative_to(Path(settings.data.path).expanduser().resolve()):
        raise UserError(f"out={out} lies within data.path; choose a folder beside it")
    if out.exists() and not (out / MANIFEST).exists() and (out.is_file() or any(out.glob("[!.]*"))):
        raise UserError(f"out={out} is not an empty folder; choose another")


def _begin(settings: PackSettings, source: Source, out: Path) -> None:
    chosen = {name: getattr(settings, name) for name in ("images_per_shard", "shorter_side", "quality", "seed")}
    chosen |= {"data.max_pixels": settings.data.max_pixels, "data.path": source.fingerprint}
    chosen["labelling"] = source.labelling()
    if (out / MANIFEST).exists():
        before = read_manifest(out / MANIFEST, FORMAT)["settings"]
        if changed := [name for name in chosen if chosen[name] != before[name]]:
            raise UserError(f"out={out} was packed with another {changed[0]}; choose a new folder")
    write_manifest(out / MANIFEST, FORMAT, {"settings": chosen, "classes": source.classes})
    write_text(out / UNFINISHED, "Run the same `dinotrain pack` again.\n")


@dataclass(frozen=True)
class _Packer:
    settings: PackSettings
    source: Source
    out: Path

    def path(self, number: int) -> Path:
        return self.out / f"shard-{number:06d}.tar"

    def write(self, number: int) -> None:
        from webdataset import TarWriter

        source, path, first = self.source, self.path(number), number * self.settings.images_per_shard
        indices = source.stream(self.settings.seed, first, min(self.settings.images_per_shard, len(source) - first))
        fetches, labels, problems = ReadAhead(source).fetches(indices.tolist()), source.labels(indices), []
        with staging_path(path).open("wb") as file:
            with TarWriter(file, encoder=False, compress=False, mtime=0) as shard:
                for position, ((index, fetch), label) in enumerate(zip(fetches, labels, strict=True), first):
                    try:
                        shard.write({"__key__": f"{position:010d}", **self._fields(index, label, fetch.result())})
                    except UnreadableImage as error:
                        problems.append(json.dumps({"problem": f"{source.locate(index)}: {error}"}) + "\n")
            file.flush()
            os.fsync(file.fileno())
        listed = self.out / UNREADABLE / f"{path.stem}.jsonl"
        listed.unlink(missing_ok=True)
        if problems:
            listed.parent.mkdir(exist_ok=True)
            listed.write_text("".join(problems))
        staging_path(path).replace(path)

    def _fields(self, index: int, label: int, data: bytes) -> dict[str, bytes]:
        side = self.settings.shorter_side
        # It is decoded even if its bytes are kept, to leave out what training could not read.
        decoding = Decoding(max_pixels=self.settings.data.max_pixels, least_pixels=1, least_side=2 * (side or 1))
        stored = read_stored(data, decoding)
        suffix = stored.suffix
        if side and min(stored.values.shape[:2]) > side:
            suffix, data = _encode(stored._replace(values=_scale_down(stored.values, side)), self.settings.quality)
        about = {
            KEY_FIELD: self.source.key(index),
            CLASS_FIELD: "" if label == UNLABELLED else self.source.classes[label],
        }
        fields = {suffix.removeprefix("."): data, "json": json.dumps(about).encode()}
        return fields if label == UNLABELLED else fields | {"cls": str(label).encode()}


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
        is_lossy = stored.suffix in (".jpg", ".webp") and not stored.ends_in_alpha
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
