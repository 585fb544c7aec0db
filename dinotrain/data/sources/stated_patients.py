"""The patients that images name in metadata of their own: a plug-in's dictionary, or the JSON of a shard's sample.

Such metadata is slow to read, so it is no column of the source. It is read where images are split.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from dinotrain.data.sources.base import Column, spread
from dinotrain.data.sources.cells import value_of
from dinotrain.data.sources.delimited import plain_name
from dinotrain.data.sources.origins import Origin
from dinotrain.data.sources.patients import joined_groups, metadata_id, names_patients, patient_columns
from dinotrain.data.sources.shards import ShardSource
from dinotrain.errors import UnreadableImage
from dinotrain.utils.terminal import progress

_SHARDS_SAMPLED = 4
_FILES_SAMPLED = 16  # at the start of such a shard
_MOST_JSON_BYTES = 1 << 20

Ids = dict[str, str]  # by the name of their field


def stated_patients(origins: Sequence[Origin], count: int) -> Column | None:
    """By the origins' places. None if no image names its patient."""
    cells = defaultdict[str, list[str]](lambda: [""] * count)
    for origin in origins:
        for place, ids in _of_shards(origin) if isinstance(origin.source, ShardSource) else _of_dataset(origin):
            for name, value in ids.items():
                cells[name][place] = value
    columns = {name: Column.of(own) for name, own in cells.items()}
    patients = [column for name, column in columns.items() if names_patients(name, column)]
    return joined_groups(patients) if patients else None


def _of_dataset(origin: Origin) -> Iterator[tuple[int, Ids]]:
    if not origin.source.plugin_names:
        return
    for place, index in zip(origin.places.tolist(), origin.indices.tolist(), strict=True):
        try:
            metadata = origin.source.metadata(index)
        except UnreadableImage:
            continue
        if not patient_columns(metadata):  # all items have the same keys
            return
        yield place, _ids_in(metadata)


def _of_shards(origin: Origin) -> Iterator[tuple[int, Ids]]:
    """The shards are read through only if the first samples of some name a patient."""
    source, indices, places = origin
    assert isinstance(source, ShardSource)
    if source.group_column:  # a pack has its groups in one file
        return
    shards, starts = np.unique(source.shards_of(indices), return_index=True)
    sampled = shards[spread(len(shards), _SHARDS_SAMPLED)].tolist()
    if not any(_ids_by_offset(source, shard, _FILES_SAMPLED) for shard in sampled):
        return
    parts = zip(shards.tolist(), np.split(indices, starts[1:]), np.split(places, starts[1:]), strict=True)
    for shard, own_indices, own_places in progress(parts, "reading patients", " shards", len(shards)):
        ids = _ids_by_offset(source, shard)
        for index, place in zip(own_indices.tolist(), own_places.tolist(), strict=True):
            yield place, ids.get(source.offset(index), {})


def _ids_by_offset(source: ShardSource, shard: int, most_files: int | None = None) -> dict[int, Ids]:
    """For each file of the samples that name a patient. A sample's names agree up to the first dot."""
    samples: dict[int, str] = {}
    ids = defaultdict[str, Ids](dict)
    with source.open_shard(shard, is_read_through=most_files is None) as tar:
        for entry in itertools.islice(tar, most_files):
            folder, _, name = entry.name.rpartition("/")
            sample = samples[entry.offset_data] = f"{folder}/{name.partition('.')[0]}"
            if name.lower().endswith(".json") and entry.isfile() and entry.size <= _MOST_JSON_BYTES:
                ids[sample] |= _ids_in_json(tar.extractfile(entry))
    return {offset: ids[sample] for offset, sample in samples.items() if ids.get(sample)}


def _ids_in_json(file: IO[bytes] | None) -> Ids:
    try:
        fields = json.load(file) if file else None
        return _ids_in(fields) if isinstance(fields, dict) else {}
    except (ValueError, RecursionError):
        return {}


def _ids_in(fields: Mapping[str, Any], prefix: str = "") -> Ids:
    """Also of inner dictionaries, as in {"meta": {"patient": 7}} and {"patient": {"id": 7}}."""
    ids: Ids = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            ids |= _ids_in(value, name)
        elif value is not None and (names := patient_columns([name, prefix + name])):
            ids[plain_name(names[0])] = value_of(metadata_id(value))
    return ids
