"""Runs the files that `plugins=` names. Only a command line, a recipe or a launch can name one, never a run folder."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from dinotrain.config.validate import check_path
from dinotrain.errors import UnreadableImage, UserError, is_out_of_memory
from dinotrain.plugins.base import REGISTERED, Logger, Registered, text_digest

_MOST_BYTES = 16 << 20


class _Loaded(NamedTuple):
    source: bytes
    module: ModuleType
    plugins: dict[str, Registered]


_loaded: dict[Path, _Loaded] = {}


def load_files(files: Sequence[str]) -> list[str]:
    """Runs those that are new to this process or have changed, and returns their absolute paths."""
    paths, is_stale = list(dict.fromkeys(map(_checked, files))), False
    for path in paths:
        source = path.read_bytes()
        if is_stale := is_stale or path not in _loaded or _loaded[path].source != source:  # later ones may import it
            _loaded[path] = _run(path, source)
    return list(map(str, paths))


def available(files: Sequence[str]) -> dict[str, Registered]:
    """The plug-ins of these files as they were when they were loaded, and those that the program has registered."""
    paths = [Path(file).expanduser().absolute() for file in files]
    if any(path not in _loaded for path in paths):
        load_files(files)
    found: dict[str, Registered] = {}
    for place, path in enumerate(paths := list(dict.fromkeys(paths))):
        kinds = {other: {one.kind for one in _loaded[other].plugins.values()} for other in paths}
        imported = [
            other for other in paths if not kinds[other] or (other in paths[:place] and kinds[other] != {Logger})
        ]
        helpers = text_digest(b"\n".join(_loaded[other].source for other in imported))  # those that it may import
        for name, one in _loaded[path].plugins.items():
            if name in found:
                raise UserError(f"{found[name].file} and {one.file} both register {name!r}; rename one")
            found[name] = one._replace(digests=one.digests | {"helpers": helpers})
    return REGISTERED | found


def source_of(file: str) -> bytes:
    """As it was loaded."""
    return _loaded[Path(file).expanduser().absolute()].source


@contextmanager
def running(name: str, file: str | None) -> Iterator[None]:
    """Around a user's code. An error in it becomes one line that names the place, with the original as its cause."""
    try:
        yield
    except (UserError, UnreadableImage):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f" at {file}:{frames[-1].lineno}" if frames else ""
        problem = f"{name} failed{place}: {type(error).__name__}: {' '.join(str(error).split())}"
        is_passing = isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError)
        raise (OSError if is_passing else UserError)(problem) from error  # after the former, a job is requeued


def _checked(file: str) -> Path:
    check_path("plugins=", file)
    path = Path(file).expanduser().absolute()
    if not path.is_file() or path.suffix != ".py":
        problem = "is not a .py file" if path.exists() else "does not exist"
        raise UserError(f"plugins={file} {problem}; name Python files, like plugins=[my_plugins.py]")
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"plugins={file} is larger than {_MOST_BYTES >> 20} MiB")
    return path


def _run(path: Path, source: bytes) -> _Loaded:
    module, before = ModuleType(_module_name(path)), dict(REGISTERED)
    module.__file__, sys.modules[module.__name__] = str(path), module
    vars(module)["__plugin__"] = True
    try:
        with running(f"the plug-in file {path.name}", str(path)):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:  # they count only for settings that name this file
        own = {name: one for name, one in REGISTERED.items() if one is not before.get(name) and one.file == str(path)}
        for name in own:
            del REGISTERED[name]
        REGISTERED.update({name: before[name] for name in own if name in before})
    return _Loaded(source, module, own)


def _module_name(path: Path) -> str:
    """The file's own name lets a later file import it, but must not hide an installed module."""
    name = path.stem
    if name in sys.modules:
        is_free = hasattr(sys.modules[name], "__plugin__")
    else:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
        is_free = not (spec and spec.origin) or Path(spec.origin).parent in (path.parent, Path.cwd())
    return name if is_free and name.isidentifier() else f"dinotrain_plugin_{text_digest(os.fsencode(path))[:12]}"
