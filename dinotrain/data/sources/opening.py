"""Opens the source that a path names: a folder, a list, shards, a mixture, a selection or a user's dataset."""

import errno
import glob
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dinotrain.config.fields import from_dict
from dinotrain.config.schema.data import DATASET_PREFIX, READING, DataConfig, SourceConfig
from dinotrain.config.schema.inference import InferenceSettings
from dinotrain.config.schema.tools import IndexSettings
from dinotrain.config.schema.training import Config
from dinotrain.data.errors import MissingData, UnclearData
from dinotrain.data.file_types import FIRST_SUFFIXES, SUFFIXES, USUAL_SUFFIXES, is_image
from dinotrain.data.folders.dinotrain_outputs import refuse_output_folder
from dinotrain.data.folders.listing import files_below
from dinotrain.data.folders.reader import FolderReader
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.discovery import READERS, is_zarr
from dinotrain.data.formats.kinds import sort_by_kind
from dinotrain.data.formats.scans.tiff_stacks import refuse_stacks
from dinotrain.data.formats.scenes.geotiffs import check_whole_geotiffs
from dinotrain.data.shards.finding import COMPRESSED, FoundShards, find_shards, is_pattern, is_shard
from dinotrain.data.shards.indexing import Indexing, open_index
from dinotrain.data.sources import selection_folder
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.dataset import open_dataset
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.lists import LIST_SUFFIXES, read_list
from dinotrain.data.sources.mixture import Mixture
from dinotrain.data.sources.mixture_file import MIXTURE_SUFFIXES, read_mixture
from dinotrain.data.sources.path_lists import path_list
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN, SampleSource
from dinotrain.data.sources.selection import Selection
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.with_metadata import add_metadata
from dinotrain.errors import UserError
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy import shard_indexes as legacy_indexes
from dinotrain.plugins.selection import WithPlugins
from dinotrain.utils.files import read_manifest
from dinotrain.utils.storage import is_url
from dinotrain.utils.terminal import progress


def open_source(
    path: str | None,
    key: str,
    settings: SourceConfig | None = None,
    indexing: Indexing | None = None,
    plugins: WithPlugins | None = None,
    is_known: Callable[[Source], bool] | None = None,
    resumes: bool = False,
) -> Source:
    """Opens `path`, which the user gave in the setting `key`.

    When stored work is continued, `is_known` says whether a source has the images that the work began with.
    `resumes` is true when that work is a training run.
    """
    if path is None:
        raise UserError(f"give a folder of images with {key}=FOLDER")
    opener = _Opener(
        settings=settings or SourceConfig(),
        indexing=indexing or Indexing(),
        plugins=plugins,
        max_missing_share=settings.max_unreadable if isinstance(settings, DataConfig) else None,
        is_main_input=key in ("data.path", "train"),
        resumes=resumes,
    )
    return opener.resolve_ambiguity(lambda candidate: candidate.open(path, key), is_known)


def open_data(
    settings: Config | IndexSettings | InferenceSettings,
    indexing: Indexing | None = None,
    is_known: Callable[[Source], bool] | None = None,
    resumes: bool = False,
) -> Source:
    """Opens a command's `data.path`."""
    return open_source(settings.data.path, "data.path", settings.data, indexing, settings, is_known, resumes)


@dataclass(frozen=True)
class _Opener:
    """The options for opening a path. In its methods, `given` is the setting with its path, for messages."""

    settings: SourceConfig
    indexing: Indexing
    plugins: WithPlugins | None
    # In training, the share of the images whose folders may be missing. A resume notices when more have gone.
    max_missing_share: float | None
    is_main_input: bool  # false for images that are only scored, to which not all `data` settings apply
    resumes: bool
    by_first_rules: bool = False  # whether to find only the images that the first release found
    is_in_mixture: bool = False

    def resolve_ambiguity(
        self, open_with: Callable[["_Opener"], Source], is_known: Callable[[Source], bool] | None
    ) -> Source:
        """Calls `open_with`. If the data can be read in several ways, takes the way that stored work used."""
        try:
            return open_with(self)
        except UnclearData as ambiguity:
            if is_known is None:
                raise
            candidates = []
            for choice in ambiguity.choices:
                settings = replace(self.settings, **{ambiguity.section: choice})
                candidates.append(replace(self, settings=settings))
            candidates.append(self._as_first_release())
            for candidate in candidates:
                with suppress(UserError):
                    source = open_with(candidate)
                    if is_known(source):
                        return source
            raise

    def open(self, path: str, key: str) -> Source:
        """Opens the images, and adds the metadata that the settings name."""
        images = self.open_images(path, key)
        if isinstance(images, Mixture):  # its parts have their metadata already
            return images
        source = add_metadata(images, self.settings, f"{key}={path}", self.is_main_input)
        if source is not images and images.open_by_first_rules:
            source.open_by_first_rules = partial(self._as_first_release().open, path, key)
        if self.is_main_input and not isinstance(images, Selection):
            source.notices = [*source.notices, *_idle_settings(self.settings, images, f"{key}={path}")]
        return source

    def open_images(self, path: str, key: str) -> Source:
        if path.startswith(DATASET_PREFIX):
            return open_dataset(path, key, self.plugins)
        source = self._open_path(path, f"{key}={path}")
        if isinstance(source, FileSource | ShardSource):
            check_whole_geotiffs(source)
        if self.by_first_rules:
            source.by_first_rules = True
        elif not path_list(path):  # the first release took no lists
            source.open_by_first_rules = partial(self._as_first_release().open_images, path, key)
        return source

    def _as_first_release(self) -> "_Opener":
        return replace(self, indexing=replace(self.indexing, anew=False), by_first_rules=True)

    def _open_path(self, path: str, given: str) -> Source:
        if path in (SAMPLE_TRAIN, SAMPLE_TEST):
            return SampleSource(path.removeprefix("sample:"))
        if paths := path_list(path):
            paths.require_files(given)
            return self._folder_reader(given).open_listed(paths.root, paths.names)
        if is_url(path):
            return self._open_shards(find_shards(path, given), given)
        local = Path(path).expanduser()
        mode = _file_mode(local)
        if mode is None:
            if not is_pattern(path):
                raise MissingData(f"{given} does not exist")
            return self._open_pattern(local, given)
        if not self.by_first_rules:
            if not (local / selection_folder.MANIFEST).exists():
                refuse_output_folder(local, given)
            container = self._open_container(local, mode)
            if container is not None:
                return container
        if stat.S_ISDIR(mode):
            return self._open_folder(local, given)
        return self._open_file(local, given)

    def _open_pattern(self, pattern: Path, given: str) -> Source:
        if not self.by_first_rules and glob.has_magic(str(pattern)) and not is_shard(str(pattern)):
            source = self._folder_reader(given).open_pattern(pattern)
            if source is not None:
                return source
        return self._open_shards(find_shards(str(pattern), given), given)

    def _open_container(self, path: Path, mode: int) -> Source | None:
        """Opens a Zarr store, or one file that holds many images, such as a slide. None for anything else."""
        if is_zarr(path):
            return READERS["arrays"](path.absolute().parent, [path.absolute().name], self.settings)
        if stat.S_ISREG(mode):
            for kind, names in sort_by_kind(path.parent, [path.name], self.settings).items():
                if names and kind in READERS:
                    return READERS[kind](path.parent, names, self.settings)
        return None

    def _open_file(self, file: Path, given: str) -> Source:
        if is_shard(file.name) or file.name.lower().endswith(COMPRESSED):
            return self._open_shards(find_shards(str(file), given), given)
        if file.suffix.lower() in LIST_SUFFIXES:
            return self._open_list(file)
        if file.suffix.lower() in MIXTURE_SUFFIXES:
            return read_mixture(file, replace(self, is_in_mixture=True).open)
        if is_image(file.name):
            return self._folder_reader(given).open_plain_images(file.parent, [file.name])
        kinds = f"a list ({' '.join(LIST_SUFFIXES)}), a shard (.tar) or a mixture (.yaml)"
        raise UserError(f"{given} is not a folder, {kinds}")

    def _open_list(self, file: Path) -> Source:
        if self.by_first_rules:
            return read_list(file, FIRST_SUFFIXES, self.max_missing_share)
        source = read_list(file, SUFFIXES, self.max_missing_share)
        refuse_stacks(source, self.settings)
        return source

    def _open_folder(self, root: Path, given: str) -> Source:
        if (root / selection_folder.MANIFEST).exists():
            return self._open_selection(root)
        gaps: list[str] = []
        names = list(progress(files_below(root, gaps=gaps), f"listing {root}", " files"))
        if selection_folder.MANIFEST in names:  # a brief outage hid it from the check above
            return self._open_selection(root)
        return self._folder_reader(given).open_folder(root, names, gaps)

    def _folder_reader(self, given: str) -> FolderReader:
        return FolderReader(
            given=given,
            settings=self.settings,
            max_missing_share=self.max_missing_share,
            by_first_rules=self.by_first_rules,
            insists_on_kind=self.is_main_input and not self.is_in_mixture,
            open_shards=self._open_shards,
        )

    def _open_selection(self, root: Path) -> Source:
        manifest = root / selection_folder.MANIFEST

        def is_its_pool(source: Source) -> bool:
            return legacy.has_fingerprint(source, read_manifest(manifest, selection_folder.FORMAT)["pool_fingerprint"])

        def open_pool(path: str, reader_settings: dict[str, Any]) -> Source:
            """Uses the reader settings that the selection stored, and not the command's."""
            settings = from_dict(SourceConfig, reader_settings | {"cache_gib": self.settings.cache_gib})
            opener = replace(self, settings=settings, by_first_rules=False)
            key = f"{manifest}: pool"
            return opener.resolve_ambiguity(lambda candidate: candidate.open_images(path, key), is_its_pool)

        return selection_folder.read_selection(root, open_pool, self.resumes)

    def _open_shards(self, found: FoundShards, given: str) -> Source:
        index, shards = open_index(found, self.indexing, given)
        cache_bytes = int(self.settings.cache_gib * 2**30)
        if self.by_first_rules:
            index, shards = legacy_indexes.as_first_release_saw(index, shards)
            source = ShardSource(found.store, index, shards, cache_bytes)
        else:
            source = ShardSource(found.store, index, shards, cache_bytes, knows_synsets=True)
            legacy_indexes.refuse_indexed_masks(source, shards, given)
        if not len(source):
            raise UserError(f"{given} holds no images; looked in its shards for {USUAL_SUFFIXES}")
        return source


def _idle_settings(settings: SourceConfig, source: Source, given: str) -> list[str]:
    """Notices for reader settings that do not apply. They are not refused, because recipes set them for any data."""
    used = ("folder", source.SECTION if isinstance(source, Containers) else None)
    idle = [name for name in READING if name not in used and getattr(settings, name) != getattr(SourceConfig(), name)]
    return [f"data.{name}.* has no effect on {given}, whose images are read as they are" for name in idle]


def _file_mode(path: Path) -> int | None:
    """None if nothing is there. One `stat` answers every question, since two could disagree during an outage."""
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None
