"""The files that a container's images lie in: itself, its chunks, and those that it only points to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_ALTERS_PIXELS = re.compile(rb"<(?:NoDataValue|Scale|Offset|ColorInterp|ColorTable)\b|NODATA_VALUES|NBITS")


def files_behind(path: Path, root: Path) -> Iterator[str]:
    """In an order that a copy shares. `root` is the folder of the whole source."""
    if path.is_dir():
        yield from _files_in(path)
        return
    yield str(path)
    suffix = path.suffix.lower()
    if suffix in (".vms", ".vmu"):
        yield from _named_in_index(path)
    elif suffix == ".mrxs":  # only a preview; the tiles lie in the folder of its name
        yield from _files_in(path.with_suffix(""))
    elif suffix in (".parquet", ".arrow", ".feather"):
        yield from _named_in_rows(path, root)
    elif suffix in (".h5", ".hdf5", ".hdf"):
        yield from _linked_from_hdf5(path)


def is_a_viewers(path: Path) -> bool:
    """QGIS and `gdalinfo -stats` leave overviews and statistics beside a scene, which alter none of its tiles."""
    if path.name.endswith(".aux.xml"):
        return not _ALTERS_PIXELS.search(path.read_bytes())
    return path.suffix == ".ovr"


def _files_in(folder: Path) -> Iterator[str]:
    """With the hidden files that Zarr describes its arrays in, and no other hidden ones."""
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
    """An image's cell may hold a path and no bytes. It starts at the table, the data's folder or the working folder."""
    folders = list(dict.fromkeys(map(str, [path.parent.absolute(), root.absolute(), Path.cwd()])))
    columns = _parquet_columns(path) if path.suffix.lower() == ".parquet" else _arrow_columns(path)
    for column in columns:
        for name in _paths_in(column):
            places = (os.path.join(folder, name) for folder in folders)  # noqa: PTH118 (there may be millions)
            if found := next(filter(os.path.exists, places), None):
                yield found


def _parquet_columns(path: Path) -> Iterator[Any]:
    """Only the paths, and only of the row groups whose statistics allow an image without bytes."""
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as table:
        leaves = [table.schema.column(leaf).path for leaf in range(table.metadata.num_columns)]
        for leaf, name in enumerate(leaves):
            paths = name.removesuffix(".bytes") + ".path"
            if not name.endswith(".bytes") or paths not in leaves:
                continue
            for group in range(table.num_row_groups):
                counts = table.metadata.row_group(group).column(leaf).statistics
                if counts is None or not counts.has_null_count or counts.null_count or counts.min == b"":
                    yield table.read_row_group(group, [paths]).column(0).combine_chunks()


def _arrow_columns(path: Path) -> Iterator[Any]:
    import pyarrow as pa

    with pa.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            yield from batch.columns


def _paths_in(cells: Any) -> list[str]:
    """Where the column has the images' bytes too, only of those that lack them."""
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
    """External links, virtual and external data sets, and the labels that PatchCamelyon keeps in NAME_y.h5."""
    import h5py

    names = set[str]()
    with h5py.File(path) as file:

        def note(name: str, link: Any) -> None:
            if isinstance(link, h5py.ExternalLink):
                names.add(link.filename)
            elif isinstance(node := file.get(name), h5py.Dataset):
                names.update(entry[0] for entry in node.external or ())
                if node.is_virtual:
                    names.update(source.file_name for source in node.virtual_sources())

        file.visititems_links(note)
    if path.name.endswith("_x.h5"):
        names.add(path.name.removesuffix("_x.h5") + "_y.h5")
    for name in sorted(names - {"."}):
        yield str(path.parent / name)
