"""Reads the images that a Parquet or Arrow file names by their paths."""

from pathlib import Path

from dinotrain.data.local_files import read_file
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.utils.storage import is_url


class ImagePaths:
    """A relative path may start at the table, at the data's folder, or, as for the datasets library, at the working
    directory. The first image that is found settles that for its table."""

    def __init__(self, root: Path) -> None:
        self._starts = [root.absolute(), Path.cwd()]
        self._found: dict[Path, Path] = {}  # by table

    def read(self, table: Path, name: str) -> bytes:
        if is_url(name):
            raise UnreadableImage("its cell holds a URL, and only local images are read")
        return read_file(str(self.locate(table, name)))

    def locate(self, table: Path, name: str) -> Path:
        if Path(name).is_absolute():
            return Path(name)
        if table not in self._found:
            self._found[table] = self._start_of(table, name)
        return self._found[table] / name

    def _start_of(self, table: Path, name: str) -> Path:
        starts = list(dict.fromkeys([table.absolute().parent, *self._starts]))
        fitting = {(start / name).resolve(): start for start in starts if (start / name).exists()}
        if not fitting:
            raise UnreadableImage(f"its image {name} is not in {' or '.join(map(str, starts))}")
        if len(fitting) > 1:
            raise UserError(
                f"{table} names {name}, which could be {' or '.join(map(str, fitting))}; "
                "start the command in another folder, or name that table alone in data.path"
            )
        return next(iter(fitting.values()))
