"""Turns the finished shards of `predict` into `predictions.csv`, and into maps of slides and scenes."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from dinotrain.data.metadata.columns import Column
from dinotrain.data.sources.base import Source
from dinotrain.inference.embeddings.folder import Embeddings
from dinotrain.inference.heads.dense import DenseHead, SegmentationHead
from dinotrain.inference.heads.image_level import ImageHead, Output
from dinotrain.inference.maps.writing import MapLayer, write_maps
from dinotrain.inference.pooling import mean_by_pool
from dinotrain.inference.predictions.jobs import ANSWERS
from dinotrain.inference.predictions.pixel_files import MAX_UINT16, PixelFiles
from dinotrain.inference.predictions.table import TABLE, answer_cells, answer_header
from dinotrain.utils.spreadsheets import key_cell, name_cell, write_csv

MAPS = "maps"
UNREADABLE = "unreadable.csv"
_POOLS_AT_ONCE = 256

Row = list[str | float]


def write_image_table(out: Path, shards: Embeddings, head: ImageHead) -> None:
    def rows() -> Iterator[Row]:
        for shard in range(shards.shards):
            keys = shards.read("keys", shard).tolist()
            for key, answers in zip(keys, shards.read(ANSWERS, shard).tolist(), strict=True):
                yield [key_cell(key), *answer_cells(head, answers)]

    write_csv(out / TABLE, answer_header(head), rows())


def write_pool_table(out: Path, shards: Embeddings, head: ImageHead, pools: Column, device: torch.device) -> None:
    """Writes a row for each value of `pools`, which is predicted from the mean feature of its images."""
    parts = ((pools.codes[shards.read("index", shard)], shards.read("cls", shard)) for shard in range(shards.shards))
    codes, means = mean_by_pool(parts, len(pools.values), shards.read("cls", 0).shape[1])

    def rows() -> Iterator[Row]:
        for start in range(0, len(codes), _POOLS_AT_ONCE):
            batch = slice(start, start + _POOLS_AT_ONCE)
            all_answers = head.answers(torch.from_numpy(means[batch]).to(device)).tolist()
            for code, answers in zip(codes[batch], all_answers, strict=True):
                yield [name_cell(pools.values[code]), *answer_cells(head, answers)]

    write_csv(out / TABLE, answer_header(head), rows())


def write_file_table(out: Path, shards: Embeddings, files: PixelFiles) -> None:
    """Lists the file of each image's mask or depths."""

    def rows() -> Iterator[Row]:
        for shard in range(shards.shards):
            keys = shards.read("keys", shard).tolist()
            for index, key in zip(shards.read("index", shard).tolist(), keys, strict=True):
                yield [key_cell(key), files.name(index, key)]

    write_csv(out / TABLE, ["key", files.kind], rows())


def write_unreadable(out: Path, shards: Embeddings) -> str | None:
    """Lists the errors of the images that have no prediction, and returns the first."""

    def errors() -> Iterator[str]:
        for shard in range(shards.shards):
            if shards.path("unreadable", shard).exists():
                yield from shards.read("unreadable", shard).tolist()

    first_error = next(errors(), None)
    if first_error is None:
        (out / UNREADABLE).unlink(missing_ok=True)
    else:
        write_csv(out / UNREADABLE, ["error"], ([name_cell(error)] for error in errors()))
    return first_error


def write_image_maps(out: Path, source: Source, shards: Embeddings, images_per_shard: int, head: ImageHead) -> int:
    """Writes maps with one pixel for each tile, and returns their number."""
    find_row = _row_finder(shards, images_per_shard)
    shard_answers = functools.lru_cache(1)(functools.partial(shards.read, ANSWERS))

    def read(index: int) -> np.ndarray | None:
        row = find_row(index)
        return None if row is None else shard_answers(index // images_per_shard)[row][None, None]

    classes = head.names if head.output == Output.CLASSES else []
    layer = MapLayer(head.columns, np.dtype(np.float32), math.nan, is_dense=False, classes=classes)
    return write_maps(source, out / MAPS, layer, read)


def write_dense_maps(
    out: Path, source: Source, shards: Embeddings, images_per_shard: int, head: DenseHead, files: PixelFiles
) -> int:
    """Writes maps with the values of the tiles' files, and returns their number."""
    find_row = _row_finder(shards, images_per_shard)

    def read(index: int) -> np.ndarray | None:
        return None if find_row(index) is None else files.read(index, source.key(index))[..., None]

    dtype, nodata = _dtype_and_nodata(head, files.dtype)
    return write_maps(source, out / MAPS, MapLayer([files.kind], dtype, nodata, is_dense=True), read)


def _dtype_and_nodata(head: DenseHead, file_dtype: np.dtype) -> tuple[np.dtype, float]:
    """Where no tile was predicted, a map holds a value that no prediction has."""
    if not isinstance(head, SegmentationHead):
        return file_dtype, 0
    if file_dtype.kind == "f":
        return file_dtype, math.nan
    unused = set(range(np.iinfo(file_dtype).max + 1)).difference(head.values)
    if not unused:
        return np.dtype(np.uint16), MAX_UINT16
    return file_dtype, max(unused)


def _row_finder(shards: Embeddings, images_per_shard: int) -> Callable[[int], int | None]:
    """Returns a function from an image's index to its row in its shard. An unreadable image has none."""

    @functools.lru_cache(1)
    def shard_rows(shard: int) -> dict[int, int]:
        return {index: row for row, index in enumerate(shards.read("index", shard).tolist())}

    return lambda index: shard_rows(index // images_per_shard).get(index)
