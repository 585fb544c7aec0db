"""Lists the files that hold a container's images: the container, its chunks, and the files that it links to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dinotrain.data.formats.tables.schema import open_arrow

_ALTERS_PIXELS = re.compile(rb"<(?:NoDataValue|Scale|Offset|ColorInterp|ColorTable)\b|NODATA_VALUES|NBITS")


def files_behind(path: Path, root: Path) -> Iterator[str]:
    """Yield the files in an order that is the same for a copy of the data. `root` is the folder of the whole source."""
    if path.is_dir():
        yield from _files_in(path)
        return
    yield str(path)
    suffix = path.suffix.lower()
    if suffix in (".vms", ".vmu"):
        yield from _named_in_index(path)
    elif suffix == ".mrxs":  # this file is only a preview, and the tiles lie in a folder of the same name
        yield from _files_in(path.with_suffix(""))
    elif suffix in (".parquet", ".arrow", ".feather"):
        yield from _named_in_rows(path, root)
    elif suffix in (".h5", ".hdf5", ".hdf"):
        yield from _linked_from_hdf5(path)


def is_viewer_sidecar(path: Path) -> bool:
    """Recognise the overviews and statistics that QGIS and `gdalinfo -stats` write, which alter no tile."""
    if path.name.endswith(".aux.xml"):
        return not _ALTERS_PIXELS.search(path.read_bytes())
    return path.suffix == ".ovr"


def labels_file_name(name: str) -> str:
    """PatchCamelyon keeps the labels of NAME_x.h5 in NAME_y.h5."""
    return name.removesuffix("_x.h5") + "_y.h5"


def _files_in(folder: Path) -> Iterator[str]:
    """Yield a folder's files. Hidden ones are left out, except for Zarr's metadata, such as `.zarray`."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") or name.startswith(".z"):
                yield f"{parent}/{name}"


def _named_in_index(path: Path) -> Iterator[str]:
    """A Hamamatsu slide is an INI file, with lines such as `ImageFile(1,0)=slide_1_0.jpg`."""
    for line in path.read_bytes().splitlines():
        key, _, name = line.partition(b"=")
        if b"File" in key:
            yield str(path.parent / os.fsdecode(name.strip()))


def _named_in_rows(path: Path, root: Path) -> Iterator[str]:
    """Yield the image files that a table names in place of their bytes.

    Such a path is relative to the table's folder, the data's folder or the working directory.
    """
    folders = list(dict.fromkeys(map(str, [path.parent.absolute(), root.absolute(), Path.cwd()])))
    columns = _parquet_columns(path) if path.suffix.lower() == ".parquet" else _arrow_columns(path)
    for column in columns:
        for name in _paths_in(column):
            for folder in folders:
                candidate = os.path.join(folder, name)  # noqa: PTH118 (there may be millions)
                if os.path.exists(candidate):  # noqa: PTH110
                    yield candidate
                    break


def _parquet_columns(path: Path) -> Iterator[Any]:
    """Yield the columns of image paths, but only for row groups whose statistics allow an image without bytes."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as table:
        leaves = [table.schema.column(leaf).path for leaf in range(table.metadata.num_columns)]
        for leaf, name in enumerate(leaves):
            path_column = name.removesuffix(".bytes") + ".path"
            if not name.endswith(".bytes") or path_column not in leaves:
                continue
            for group in range(table.num_row_groups):
                stats = table.metadata.row_group(group).column(leaf).statistics
                if stats is None or not stats.has_null_count or stats.null_count or stats.min == b"":
                    yield table.read_row_group(group, [path_column]).column(0).combine_chunks()


def _arrow_columns(path: Path) -> Iterator[Any]:
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        reader = open_arrow(file)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader
        for batch in batches:
            yield from batch.columns


def _paths_in(cells: Any) -> list[str]:
    """Return the paths of the column's images whose bytes are not in the column."""
    import pyarrow as pa
    import pyarrow.compute as pc

    while hasattr(cells.type, "value_field"):  # a list of images
        cells = cells.flatten()
    fields = {field.name for field in cells.type} if pa.types.is_struct(cells.type) else set()
    if "path" not in fields:
        return []
    names = cells.field("path")
    if "bytes" in fields:
        lengths = pc.binary_length(cells.field("bytes").cast(pa.large_binary())).fill_null(0)
        names = names.filter(pc.equal(lengths, 0))
    return [name for name in names.to_pylist() if name]


def _linked_from_hdf5(path: Path) -> Iterator[str]:
    """Yield the files behind external links and behind virtual and external datasets, and PatchCamelyon's labels."""
    import h5py

    names: set[str] = set()
    with h5py.File(path) as file:

        def note(name: str, link: Any) -> None:
            if isinstance(link, h5py.ExternalLink):
                names.add(link.filename)
                return
            node = file.get(name)
            if isinstance(node, h5py.Dataset):
                names.update(entry[0] for entry in node.external or ())
                if node.is_virtual:
                    names.update(source.file_name for source in node.virtual_sources())

        file.visititems_links(note)
    if path.name.endswith("_x.h5"):
        names.add(labels_file_name(path.name))
    for name in sorted(names - {"."}):
        yield str(path.parent / name)
