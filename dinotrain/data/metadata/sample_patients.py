"""Finds patient ids in the images' own metadata: a plug-in's dictionary, or the JSON of a shard's sample.

Such metadata is slow to read, so it is not a column of the source. It is read only when images are split or packed.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from dinotrain.data.metadata.cells import value_of
from dinotrain.data.metadata.columns import Column
from dinotrain.data.metadata.csv_files import plain_name
from dinotrain.data.metadata.patients import merge_groups, metadata_id, names_patients, patient_columns
from dinotrain.data.shards.samples import sample_key
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.data.sources.shards import ShardSource
from dinotrain.data.sources.unwrapping import SourcePart
from dinotrain.errors import UnreadableImage
from dinotrain.utils.terminal import progress

_SHARDS_SAMPLED = 4
_FILES_SAMPLED = 16  # at the start of each sampled shard
_MAX_JSON_BYTES = 1 << 20

Ids = dict[str, str]  # by the name of their field


def stated_patients(origins: Sequence[SourcePart], count: int) -> Column | None:
    """The patient of each of `count` images, at the origins' places. None if no image names its patient."""
    cells = defaultdict[str, list[str]](lambda: [""] * count)
    for origin in origins:
        read_ids = _ids_in_shards if isinstance(origin.source, ShardSource) else _ids_in_dataset
        for place, ids in read_ids(origin):
            for name, value in ids.items():
                cells[name][place] = value
    columns = {name: Column.of(values) for name, values in cells.items()}
    patients = [column for name, column in columns.items() if names_patients(name, column)]
    return merge_groups(patients) if patients else None


def _ids_in_dataset(origin: SourcePart) -> Iterator[tuple[int, Ids]]:
    if not origin.source.plugin_names:
        return
    for place, index in zip(origin.places.tolist(), origin.indices.tolist(), strict=True):
        try:
            metadata = origin.source.metadata(index)
        except UnreadableImage:
            continue
        if not patient_columns(metadata):  # all items have the same keys
            return
        yield place, _ids_in_fields(metadata)


def _ids_in_shards(origin: SourcePart) -> Iterator[tuple[int, Ids]]:
    """Reads all shards through only if the first samples of a few shards name a patient."""
    source = origin.source
    assert isinstance(source, ShardSource)
    if source.group_column:  # a pack has its groups in one file
        return
    shards, starts = np.unique(source.shards_of(origin.indices), return_index=True)
    sampled = shards[evenly_spaced(len(shards), _SHARDS_SAMPLED)].tolist()
    if not any(_ids_by_offset(source, shard, _FILES_SAMPLED) for shard in sampled):
        return
    indices_by_shard = np.split(origin.indices, starts[1:])
    places_by_shard = np.split(origin.places, starts[1:])
    work = zip(shards.tolist(), indices_by_shard, places_by_shard, strict=True)
    for shard, indices, places in progress(work, "reading patients", " shards", len(shards)):
        ids = _ids_by_offset(source, shard)
        for index, place in zip(indices.tolist(), places.tolist(), strict=True):
            yield place, ids.get(source.offset(index), {})


def _ids_by_offset(source: ShardSource, shard: int, max_files: int | None = None) -> dict[int, Ids]:
    """Maps the offset of each file to the ids of its sample, for the samples that name a patient."""
    sample_at: dict[int, str] = {}
    ids = defaultdict[str, Ids](dict)
    with source.open_shard(shard, is_read_through=max_files is None) as tar:
        for entry in itertools.islice(tar, max_files):
            sample = sample_key(entry.name)
            sample_at[entry.offset_data] = sample
            if entry.name.lower().endswith(".json") and entry.isfile() and entry.size <= _MAX_JSON_BYTES:
                ids[sample] |= _ids_in_json(tar.extractfile(entry))
    return {offset: ids[sample] for offset, sample in sample_at.items() if ids.get(sample)}


def _ids_in_json(file: IO[bytes] | None) -> Ids:
    try:
        fields = json.load(file) if file else None
        return _ids_in_fields(fields) if isinstance(fields, dict) else {}
    except (ValueError, RecursionError):
        return {}


def _ids_in_fields(fields: Mapping[str, Any], parent: str = "") -> Ids:
    """Also searches inner dictionaries, as in {"meta": {"patient": 7}} and {"patient": {"id": 7}}."""
    ids: Ids = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            ids |= _ids_in_fields(value, name)
        elif value is not None:
            patient_names = patient_columns([name, parent + name])
            if patient_names:
                ids[plain_name(patient_names[0])] = value_of(metadata_id(value))
    return ids
