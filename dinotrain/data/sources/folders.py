"""The source that the files of a folder or a pattern make, with notices of what it leaves out."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.file_types import FIRST_SUFFIXES, USUAL_SUFFIXES, MissingData, is_image
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.discovery import READERS, Chosen, choose_files, matches
from dinotrain.data.formats.kinds import IMAGES, SHARDS
from dinotrain.data.formats.scans.tiff_stacks import Stacks, are_stacks
from dinotrain.data.shards.finding import Found, is_shard, refuse_compressed
from dinotrain.data.shards.index import INDEX_FOLDER
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.splits import splits_among_classes, splits_among_files
from dinotrain.errors import UserError

_NO_IMAGES = (".txt", ".json", ".jsonl", ".csv", ".xml", ".md", ".yaml", ".db", ".ini", ".xmp", ".py", ".log")


@dataclass(frozen=True)
class FolderReader:
    given: str  # the setting and its path, for messages
    settings: SourceConfig
    tolerated: float | None  # in training, the share of the images whose folders may be missing
    by_first_rules: bool
    insists_on_kind: bool  # `data.folder.kind` is meant for this very folder
    open_shards: Callable[[Found, str], Source]

    def pattern(self, path: Path) -> Source | None:
        """None if it matches shards, or nothing."""
        root, names = matches(path)
        chosen = self._choose(root, names)
        return None if chosen.kind in (None, SHARDS) else self._read(root, chosen)

    def folder(self, root: Path, names: list[str], gaps: list[str]) -> Source:
        """`gaps` are its empty folders, and its links that lead nowhere."""
        given = self.given
        chosen = self._choose(root, names)
        if chosen.kind in (None, SHARDS):
            refuse_compressed(str(root), names)
        if chosen.kind is None and not (root / INDEX_FOLDER).exists():
            raise MissingData(f"{given} holds no images; looked in all its subfolders for .tar, {USUAL_SUFFIXES}")
        source = self._read(root, chosen)
        if isinstance(source, Containers):
            return source
        if isinstance(source, FileSource):
            dangling = set(gaps).intersection(chosen.names) if gaps else set()
            source.note_dangling(sorted(dangling), given, self.tolerated)
        gaps = sorted(name for name in gaps if not is_image(name))
        others = sorted(set(chosen.others).difference(gaps)) if chosen.kind == IMAGES else []
        for link in (root / name for name in gaps if self.tolerated is None and not name.endswith("/")):
            if not link.suffix[1:].isalpha() and _is_dangling(link):  # it may be a folder of images
                raise MissingData(f"{link} leads nowhere; when its storage is back, run the same command, or delete it")
        source.gaps = [*source.gaps, *(str(root / name) for name in gaps)]
        source.notices = [*source.notices, *(f"{given} leaves out {one}" for one in _passed_over(others, gaps))]
        return source

    def plain_images(self, root: Path, names: list[str]) -> Source:
        if not self.by_first_rules and are_stacks(root, names, self.settings):
            return Stacks(root, sorted(names), self.settings)
        return FileSource.of_folder(root, names)

    def _choose(self, root: Path, names: list[str]) -> Chosen:
        if self.by_first_rules:
            images = [name for name in names if is_image(name, FIRST_SUFFIXES)]
            shards = list(filter(is_shard, names))
            if len(images) > len(shards):
                return Chosen(IMAGES, images, [])
            return Chosen(SHARDS if shards else None, shards, [])
        chosen = choose_files(root, names, self.settings, self.given)
        asked = self.settings.folder.kind
        if asked and chosen.kind not in (asked, None) and self.insists_on_kind:
            raise UserError(f"data.folder.kind={asked}, but {self.given} holds only {chosen.kind}")
        return chosen

    def _read(self, root: Path, chosen: Chosen) -> Source:
        source: Source
        if chosen.kind in READERS:
            source = READERS[chosen.kind](root, sorted(chosen.names), self.settings)
        elif chosen.kind == IMAGES:
            source = self.plain_images(root, chosen.names)
        else:
            source = self.open_shards(Found.in_folder(str(root), chosen.names), self.given)
        source.corrections = [*source.corrections, *chosen.corrections]
        notices = [f"{self.given} leaves out {one}" for one in chosen.left_out]
        if splits := splits_among_classes(source.classes):
            notices.append(f"{self.given} holds the splits {' and '.join(splits)}; for one alone, name its folder")
        elif chosen.kind in ("parquet", "arrays", SHARDS) and (splits := splits_among_files(chosen.names)):
            notices.append(f"{self.given} holds the splits {' and '.join(splits)}; choose one like '{root}/**/*train*'")
        source.notices = [*source.notices, *notices]
        return source


def _is_dangling(link: Path) -> bool:
    """A link that loops never led anywhere."""
    try:
        link.stat()
    except OSError as error:
        return error.errno != errno.ELOOP
    return False


def _passed_over(names: list[str], gaps: list[str]) -> Iterator[str]:
    """What may have been meant as images."""
    suffixes = Counter(os.path.splitext(name)[1].lower() for name in names)  # noqa: PTH122 (there may be millions)
    if odd := [
        f"{count:,} × {suffix or 'no suffix'}" for suffix, count in suffixes.most_common() if suffix not in _NO_IMAGES
    ]:
        yield f"files that it does not take for images: {', '.join(odd[:5])}"
    if dangling := [name for name in gaps if not name.endswith("/")]:
        yield f"{len(dangling)} links that lead nowhere, such as {dangling[0]}"
    if empty := [name for name in gaps if name.endswith("/")]:
        yield f"{len(empty)} empty folders, such as {empty[0]}"
