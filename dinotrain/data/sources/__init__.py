"""Where images come from. The kind of source follows from the path."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dinotrain.config.data import SourceConfig
from dinotrain.data.formats import SUFFIXES, MissingData, files_below, is_image
from dinotrain.data.shards.finding import COMPRESSED, Found, find_shards, is_pattern, is_shard, refuse_compressed
from dinotrain.data.shards.index import INDEX_FOLDER, Indexing, indexed
from dinotrain.data.shards.storage import is_url
from dinotrain.data.sources import selection
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.lists import LIST_SUFFIXES, read_list
from dinotrain.data.sources.mixture import MIXTURE_SUFFIXES, read_mixture
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN, SampleSource
from dinotrain.data.sources.shards import ShardSource
from dinotrain.errors import UserError
from dinotrain.parallel import progress

_NO_IMAGES = (".txt", ".json", ".jsonl", ".csv", ".xml", ".md", ".yaml", ".db", ".ini", ".xmp", ".py", ".log")


def open_source(
    path: str | None, key: str, settings: SourceConfig | None = None, indexing: Indexing | None = None
) -> Source:
    """`key` is the setting that gave the path."""
    if path is None:
        raise UserError(f"give a folder of images with {key}=FOLDER")
    return _Opener(int((settings or SourceConfig()).cache_gib * 2**30), indexing or Indexing()).open(path, key)


@dataclass(frozen=True)
class _Opener:
    cache_bytes: int
    indexing: Indexing

    def open(self, path: str, key: str) -> Source:
        if path in (SAMPLE_TRAIN, SAMPLE_TEST):
            return SampleSource(path.removeprefix("sample:"))
        given, local = f"{key}={path}", Path(path).expanduser()
        if is_url(path):
            return self._shards(find_shards(path, given), given)
        if local.is_dir():
            return self._folder(local, given)
        if not local.exists() and not is_pattern(path):
            raise MissingData(f"{given} does not exist")
        if not local.exists() or is_shard(path) or path.lower().endswith(COMPRESSED):
            return self._shards(find_shards(str(local), given), given)
        if local.suffix.lower() in LIST_SUFFIXES:
            return read_list(local)
        if local.suffix.lower() in MIXTURE_SUFFIXES:
            return read_mixture(local, self.open)
        if is_image(local.name):
            return FileSource(local.parent, [local.name], [""])
        kinds = f"a list ({' '.join(LIST_SUFFIXES)}), a shard (.tar) or a mixture (.yaml)"
        raise UserError(f"{given} is not a folder, {kinds}")

    def _folder(self, root: Path, given: str) -> Source:
        if (root / selection.MANIFEST).exists():
            return selection.read_selection(root, lambda pool: self.open(pool, f"{root / selection.MANIFEST}: pool"))
        names = list(progress(files_below(root), f"listing {root}", " files"))
        images, shards = list(filter(is_image, names)), list(filter(is_shard, names))
        source: Source
        if len(images) > len(shards):
            source = FileSource.of_folder(root, images)
            left_out = f"{len(shards)} tar files; for those, end the path in /**/*.tar" * bool(shards)
        elif shards or (root / INDEX_FOLDER).exists():
            refuse_compressed(str(root), names)
            source = self._shards(Found.in_folder(str(root), shards), given)
            left_out = f"{len(images)} loose images" * bool(images)
        else:
            refuse_compressed(str(root), names)
            looked = f"looked in all its subfolders for {' '.join(SUFFIXES)} and .tar"
            raise MissingData(f"{given} holds no images; {looked}")
        others = (
            [name for name in names if not is_image(name) and not is_shard(name)] if len(images) > len(shards) else []
        )
        source.notices = [
            *source.notices,
            *(f"{given} leaves out {one}" for one in (left_out, *_passed_over(root, others)) if one),
        ]
        return source

    def _shards(self, found: Found, given: str) -> Source:
        source = ShardSource(found.store, *indexed(found, self.indexing, given), self.cache_bytes)
        if not len(source):
            raise UserError(f"{given} holds no images; looked in its shards for {' '.join(SUFFIXES)}")
        return source


def _passed_over(root: Path, names: list[str]) -> Iterator[str]:
    """What may have been meant as images."""
    suffixes = Counter(os.path.splitext(name)[1].lower() for name in names)  # noqa: PTH122 (there may be millions)
    if odd := [
        f"{count:,} × {suffix or 'no suffix'}" for suffix, count in suffixes.most_common() if suffix not in _NO_IMAGES
    ]:
        yield f"files that it does not take for images: {', '.join(odd[:5])}"
    if dangling := [name for name in names if "." not in name.rpartition("/")[2] and not (root / name).exists()]:
        yield f"{len(dangling)} links that lead nowhere, such as {dangling[0]}"
