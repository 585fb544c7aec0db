"""Turns the files of a folder, a pattern or a list of paths into a source, with notices of what is left out."""

import errno
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dinotrain.config.schema.data import SourceConfig
from dinotrain.data.errors import MissingData
from dinotrain.data.file_types import USUAL_SUFFIXES, is_image
from dinotrain.data.folders.splits import splits_among_classes, splits_among_files
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.discovery import READERS, Chosen, choose_files, matches
from dinotrain.data.formats.kinds import IMAGES, SHARDS
from dinotrain.data.formats.scans.tiff_stacks import Stacks, are_stacks
from dinotrain.data.formats.slides.source import Slides
from dinotrain.data.shards.finding import FoundShards, refuse_compressed
from dinotrain.data.shards.index import INDEX_FOLDER
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.files import FileSource
from dinotrain.errors import UserError
from dinotrain.legacy import first_release
from dinotrain.utils.storage import Store

# Files with these suffixes are left out without a notice.
_TEXT_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".xml", ".md", ".yaml", ".db", ".ini", ".xmp", ".py", ".log")


@dataclass(frozen=True)
class FolderReader:
    given: str  # the setting and its path, for messages
    settings: SourceConfig
    max_missing_share: float | None  # in training, the share of the images whose folders may be missing
    by_first_rules: bool  # whether to find only the images that the first release found
    insists_on_kind: bool  # whether a folder of another kind than `data.folder.kind` is refused
    open_shards: Callable[[FoundShards, str], Source]

    def open_pattern(self, pattern: Path) -> Source | None:
        """None if the pattern matches shards, or nothing."""
        root, names = matches(pattern)
        chosen = self._choose_files(root, names)
        if chosen.kind in (None, SHARDS):
            return None
        chosen.names.sort()
        return self._open_chosen(root, chosen)

    def open_listed(self, root: Path, names: list[str]) -> Source:
        """Keeps the order of `names`. A file is left out only if `data.folder.*` asks for that."""
        chosen = self._choose_files(root, names)
        kept = set(chosen.names)
        self._refuse_unused(root, chosen.others, "are of no type that dinotrain reads")
        may_leave_out = self.settings.folder.kind or self.settings.folder.masks == "drop"
        if not may_leave_out or not kept:
            advice = "" if self.settings.folder.masks == "keep" else ", or try data.folder.masks=keep"
            unused = [name for name in names if name not in kept]
            self._refuse_unused(root, unused, "are masks, thumbnails or other files that accompany images", advice)
        chosen.names = [name for name in names if name in kept]
        if chosen.kind == SHARDS:
            source = self._open_listed_shards(root, chosen.names)
            source.notices = [*source.notices, *(f"{self.given} leaves out {files}" for files in chosen.left_out)]
            return source
        source = self._open_chosen(root, chosen)
        if isinstance(source, Containers):
            self._refuse_unused(root, _without_images(source, chosen.names), "give no image")
        return source

    def _open_listed_shards(self, root: Path, names: list[str]) -> Source:
        """The folder's index may know other shards, which stay out."""
        if names != sorted(names):
            raise UserError(f"{self.given} lists shards, which are read in the order of their names; sort the list")
        return self.open_shards(FoundShards(Store(str(root)), names, set(names).__contains__), self.given)

    def _refuse_unused(self, root: Path, names: list[str], reason: str, advice: str = "") -> None:
        if names:
            raise UserError(
                f"{self.given} has {len(names):,} files that {reason}, such as {root / names[0]}; "
                f"take them out of the list{advice}"
            )

    def open_folder(self, root: Path, names: list[str], gaps: list[str]) -> Source:
        """`names` are the files below `root`. `gaps` are its dangling links, and its empty folders with a final /."""
        chosen = self._choose_files(root, names)
        if chosen.kind in (None, SHARDS):
            refuse_compressed(str(root), names)
        if chosen.kind is None and not (root / INDEX_FOLDER).exists():
            raise MissingData(f"{self.given} holds no images; looked in all its subfolders for .tar, {USUAL_SUFFIXES}")
        chosen.names.sort()
        source = self._open_chosen(root, chosen)
        if isinstance(source, FileSource):
            dangling_images = set(gaps).intersection(chosen.names) if gaps else set()
            source.note_dangling_links(sorted(dangling_images), self.given, self.max_missing_share)
        if not isinstance(source, Containers):
            self._note_left_out(source, root, chosen, sorted(name for name in gaps if not is_image(name)))
        return source

    def open_plain_images(self, root: Path, names: list[str]) -> Source:
        if not self.by_first_rules and are_stacks(root, names, self.settings):
            return Stacks(root, names, self.settings)
        return FileSource.of_folder(root, names)

    def _choose_files(self, root: Path, names: list[str]) -> Chosen:
        if self.by_first_rules:
            return first_release.choose_folder_files(names)
        chosen = choose_files(root, names, self.settings, self.given)
        wanted_kind = self.settings.folder.kind
        if wanted_kind and self.insists_on_kind and chosen.kind not in (wanted_kind, None):
            raise UserError(f"data.folder.kind={wanted_kind}, but {self.given} holds only {chosen.kind}")
        return chosen

    def _open_chosen(self, root: Path, chosen: Chosen) -> Source:
        source: Source
        if chosen.kind in READERS:
            source = READERS[chosen.kind](root, chosen.names, self.settings)
        elif chosen.kind == IMAGES:
            source = self.open_plain_images(root, chosen.names)
        else:
            source = self.open_shards(FoundShards.in_folder(str(root), chosen.names), self.given)
        source.corrections = [*source.corrections, *chosen.corrections]
        notices = [f"{self.given} leaves out {files}" for files in chosen.left_out]
        if splits := splits_among_classes(source.classes):
            notices.append(f"{self.given} holds the splits {' and '.join(splits)}; for one alone, name its folder")
        elif chosen.kind in ("parquet", "arrays", SHARDS) and (splits := splits_among_files(chosen.names)):
            notices.append(f"{self.given} holds the splits {' and '.join(splits)}; choose one like '{root}/**/*train*'")
        source.notices = [*source.notices, *notices]
        return source

    def _note_left_out(self, source: Source, root: Path, chosen: Chosen, gaps: list[str]) -> None:
        links = [name for name in gaps if not name.endswith("/")]
        empty_folders = [name for name in gaps if name.endswith("/")]
        is_training = self.max_missing_share is not None
        if not is_training:
            for link in links:
                _refuse_link_to_missing_folder(root / link)
        other_files = sorted(set(chosen.others).difference(gaps)) if chosen.kind == IMAGES else []
        left_out = _describe_left_out(other_files, links, empty_folders)
        source.notices = [*source.notices, *(f"{self.given} leaves out {files}" for files in left_out)]
        source.gaps = [*source.gaps, *(str(root / name) for name in gaps)]


def _without_images(source: Containers, names: list[str]) -> list[str]:
    has_images = dict(zip(source.names, source.starts[1:] > source.starts[:-1], strict=True))
    is_part_of_another = isinstance(source, Slides)  # one file stands for all the files of a DICOM slide
    return [name for name in names if not has_images.get(name, is_part_of_another)]


def _refuse_link_to_missing_folder(link: Path) -> None:
    """A dangling link without a file suffix may stand for a folder of images on an unmounted share."""
    if link.suffix[1:].isalpha():
        return
    try:
        link.stat()
    except OSError as error:
        if error.errno != errno.ELOOP:  # a link that loops never led anywhere
            raise MissingData(
                f"{link} leads nowhere; when its storage is back, run the same command, or delete it"
            ) from error


def _describe_left_out(other_files: list[str], links: list[str], empty_folders: list[str]) -> Iterator[str]:
    """Phrases for whatever the user may have meant as images."""
    suffixes = Counter(os.path.splitext(name)[1].lower() for name in other_files)  # noqa: PTH122 (may be millions)
    counts = []
    for suffix, count in suffixes.most_common():
        if suffix not in _TEXT_SUFFIXES:
            counts.append(f"{count:,} × {suffix or 'no suffix'}")
    if counts:
        yield f"files that it does not take for images: {', '.join(counts[:5])}"
    if links:
        yield f"{len(links)} links that lead nowhere, such as {links[0]}"
    if empty_folders:
        yield f"{len(empty_folders)} empty folders, such as {empty_folders[0]}"
