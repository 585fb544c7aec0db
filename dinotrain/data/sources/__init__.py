"""Where images come from. The kind of source follows from the path."""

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
from dinotrain.data.file_types import FIRST_SUFFIXES, SUFFIXES, USUAL_SUFFIXES, MissingData, files_below, is_image
from dinotrain.data.formats.containers import Containers
from dinotrain.data.formats.finding import READERS, is_zarr
from dinotrain.data.formats.kinds import sort_by_kind
from dinotrain.data.formats.scans.stacks import refuse_stacks
from dinotrain.data.formats.scenes.geotiffs import check_whole_geotiffs
from dinotrain.data.shards.finding import COMPRESSED, Found, find_shards, is_pattern, is_shard
from dinotrain.data.shards.index import Indexing, indexed
from dinotrain.data.sources import selection
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.dataset import open_dataset
from dinotrain.data.sources.described import described
from dinotrain.data.sources.files import FileSource
from dinotrain.data.sources.folders import FolderReader
from dinotrain.data.sources.lists import LIST_SUFFIXES, read_list
from dinotrain.data.sources.mixture import MIXTURE_SUFFIXES, Mixture, read_mixture
from dinotrain.data.sources.outputs import refuse_our_folder
from dinotrain.data.sources.sample import SAMPLE_TEST, SAMPLE_TRAIN, SampleSource
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.unclear import UnclearData
from dinotrain.errors import UserError
from dinotrain.legacy import fingerprints as legacy
from dinotrain.legacy.shard_indexes import refuse_indexed_masks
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
    """`key` is the setting that gave the path. `is_known` recognises the images that stored work began with."""
    if path is None:
        raise UserError(f"give a folder of images with {key}=FOLDER")
    tolerated = settings.max_unreadable if isinstance(settings, DataConfig) else None
    is_main_input = key in ("data.path", "train")
    opener = _Opener(settings or SourceConfig(), indexing or Indexing(), tolerated, plugins, is_main_input)
    opener = replace(opener, resumes=resumes)
    return opener.settling_doubts(lambda own: own.open(path, key), is_known)


def open_data(
    settings: Config | IndexSettings | InferenceSettings,
    indexing: Indexing | None = None,
    is_known: Callable[[Source], bool] | None = None,
    resumes: bool = False,
) -> Source:
    """The images of a command's `data.path`."""
    return open_source(settings.data.path, "data.path", settings.data, indexing, settings, is_known, resumes)


@dataclass(frozen=True)
class _Opener:
    settings: SourceConfig
    indexing: Indexing
    # In training, the share of the images whose folders may be missing; a resume notices when more have gone.
    tolerated: float | None
    plugins: WithPlugins | None
    is_main_input: bool  # the other settings of `data` are meant for it above all
    by_first_rules: bool = False
    is_in_mixture: bool = False
    resumes: bool = False  # a run

    @property
    def suffixes(self) -> tuple[str, ...]:
        return FIRST_SUFFIXES if self.by_first_rules else SUFFIXES

    def settling_doubts(
        self, open_with: Callable[["_Opener"], Source], is_known: Callable[[Source], bool] | None
    ) -> Source:
        """Stored work shows how unclear data was meant."""
        try:
            return open_with(self)
        except UnclearData as doubt:
            if is_known is None:
                raise
            readings = [replace(self.settings, **{doubt.section: choice}) for choice in doubt.choices]
            openers = [replace(self, settings=reading) for reading in readings]
            for opener in [*openers, self._as_at_first()]:
                with suppress(UserError):
                    source = open_with(opener)
                    if is_known(source):
                        return source
            raise

    def open(self, path: str, key: str) -> Source:
        source = self.undescribed(path, key)
        if isinstance(source, Mixture):  # its parts have been described
            return source
        whole = described(source, self.settings, f"{key}={path}", self.is_main_input)
        if whole is not source and source.open_by_first_rules:
            whole.open_by_first_rules = partial(self._as_at_first().open, path, key)
        if self.is_main_input and not isinstance(source, selection.Selection):
            whole.notices = [*whole.notices, *_idle_settings(self.settings, source, f"{key}={path}")]
        return whole

    def _as_at_first(self) -> "_Opener":
        return replace(self, indexing=replace(self.indexing, anew=False), by_first_rules=True)

    def undescribed(self, path: str, key: str) -> Source:
        if path.startswith(DATASET_PREFIX):
            return open_dataset(path, key, self.plugins)
        source = self._open(path, key)
        if isinstance(source, FileSource | ShardSource):
            check_whole_geotiffs(source)
        if self.by_first_rules:
            source.by_first_rules = True
        else:
            source.open_by_first_rules = partial(self._as_at_first().undescribed, path, key)
        return source

    def _open(self, path: str, key: str) -> Source:
        if path in (SAMPLE_TRAIN, SAMPLE_TEST):
            return SampleSource(path.removeprefix("sample:"))
        given, local = f"{key}={path}", Path(path).expanduser()
        if is_url(path):
            return self._shards(find_shards(path, given), given)
        if (mode := _mode(local)) is None and not is_pattern(path):
            raise MissingData(f"{given} does not exist")
        if not self.by_first_rules and (found := self._own_files(local, mode, given)) is not None:
            return found
        if mode is not None and stat.S_ISDIR(mode):
            return self._folder(local, given)
        if mode is None or is_shard(path) or path.lower().endswith(COMPRESSED):
            return self._shards(find_shards(str(local), given), given)
        if local.suffix.lower() in LIST_SUFFIXES:
            listed = read_list(local, self.suffixes, self.tolerated)
            if not self.by_first_rules:
                refuse_stacks(listed, self.settings)
            return listed
        if local.suffix.lower() in MIXTURE_SUFFIXES:
            return read_mixture(local, replace(self, is_in_mixture=True).open)
        if is_image(local.name):
            return self._reader(given).plain_images(local.parent, [local.name])
        kinds = f"a list ({' '.join(LIST_SUFFIXES)}), a shard (.tar) or a mixture (.yaml)"
        raise UserError(f"{given} is not a folder, {kinds}")

    def _own_files(self, path: Path, mode: int | None, given: str) -> Source | None:
        """A Zarr store, one of a field's files, or the matches of a pattern. None for anything else."""
        if mode is None:
            if not glob.has_magic(str(path)) or is_shard(str(path)):
                return None
            return self._reader(given).pattern(path)
        if not (path / selection.MANIFEST).exists():
            refuse_our_folder(path, given)
        if is_zarr(path):
            return READERS["arrays"](path.absolute().parent, [path.absolute().name], self.settings)
        if stat.S_ISREG(mode):
            for kind, names in sort_by_kind(path.parent, [path.name], self.settings).items():
                if names and kind in READERS:
                    return READERS[kind](path.parent, names, self.settings)
        return None

    def _folder(self, root: Path, given: str) -> Source:
        if (root / selection.MANIFEST).exists():
            return self._selection(root)
        gaps: list[str] = []
        names = list(progress(files_below(root, gaps=gaps), f"listing {root}", " files"))
        if selection.MANIFEST in names:  # the folder was away at the first look
            return self._selection(root)
        return self._reader(given).folder(root, names, gaps)

    def _reader(self, given: str) -> FolderReader:
        insists_on_kind = self.is_main_input and not self.is_in_mixture
        return FolderReader(given, self.settings, self.tolerated, self.by_first_rules, insists_on_kind, self._shards)

    def _selection(self, root: Path) -> Source:
        manifest = root / selection.MANIFEST

        def is_its_pool(source: Source) -> bool:
            return legacy.has_fingerprint(source, read_manifest(manifest, selection.FORMAT)["pool_fingerprint"])

        def open_pool(pool: str, reading: dict[str, Any]) -> Source:
            """The selection knows its pool's rules itself."""
            own = from_dict(SourceConfig, reading | {"cache_gib": self.settings.cache_gib})
            opener = replace(self, settings=own, by_first_rules=False)
            return opener.settling_doubts(lambda one: one.undescribed(pool, f"{manifest}: pool"), is_its_pool)

        return selection.read_selection(root, open_pool, self.resumes)

    def _shards(self, found: Found, given: str) -> Source:
        index, shards = indexed(found, self.indexing, given)
        if self.by_first_rules:
            index, shards = replace(index, unused=set()), [index.first.get(shard.name, shard) for shard in shards]
        source = ShardSource(
            found.store, index, shards, int(self.settings.cache_gib * 2**30), knows_synsets=not self.by_first_rules
        )
        if not self.by_first_rules:
            refuse_indexed_masks(source, shards, given)
        if not len(source):
            raise UserError(f"{given} holds no images; looked in its shards for {USUAL_SUFFIXES}")
        return source


def _idle_settings(settings: SourceConfig, source: Source, given: str) -> list[str]:
    """They are not refused, because a recipe sets them for whatever images it is given."""
    used = ("folder", source.SECTION if isinstance(source, Containers) else None)
    idle = [name for name in READING if name not in used and getattr(settings, name) != getattr(SourceConfig(), name)]
    return [f"data.{name}.* has no effect on {given}, whose images are read as they are" for name in idle]


def _mode(path: Path) -> int | None:
    """One look, since a folder that is away for a moment would answer two differently."""
    try:
        return path.stat().st_mode
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return None
