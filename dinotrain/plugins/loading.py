"""Runs the Python files that `plugins=` names.

Only a command line, a recipe or a launch can name such a file. A run folder never causes code to be loaded.
"""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from dinotrain.config.paths import check_path
from dinotrain.errors import UnreadableImage, UserError, is_out_of_memory
from dinotrain.plugins.base import Logger
from dinotrain.plugins.registry import REGISTERED, Registered, text_digest

_MAX_FILE_MIB = 16


class _LoadedFile(NamedTuple):
    source: bytes
    module: ModuleType
    plugins: dict[str, Registered]


_loaded: dict[Path, _LoadedFile] = {}


def load_files(files: Sequence[str]) -> list[str]:
    """Runs the files that are new to this process or have changed, and returns the absolute paths of all."""
    paths = list(dict.fromkeys(map(_check_file, files)))
    must_run = False
    for path in paths:
        source = path.read_bytes()
        if path not in _loaded or _loaded[path].source != source:
            must_run = True  # for all later files too, because they may import this one
        if must_run:
            _loaded[path] = _run_file(path, source)
    return [str(path) for path in paths]


def available_plugins(files: Sequence[str]) -> dict[str, Registered]:
    """The plug-ins of these files, as they were when they were loaded, and those that the program has registered."""
    paths = list(dict.fromkeys(map(_absolute, files)))
    if any(path not in _loaded for path in paths):
        load_files(files)
    found: dict[str, Registered] = {}
    for path in paths:
        helpers = _helpers_digest(path, paths)
        for name, plugin in _loaded[path].plugins.items():
            if name in found:
                raise UserError(f"{found[name].file} and {plugin.file} both register {name!r}; rename one")
            found[name] = plugin._replace(digests=plugin.digests | {"helpers": helpers})
    return REGISTERED | found


def source_of(file: str) -> bytes:
    """The text of a plug-in file as it was when it was loaded."""
    return _loaded[_absolute(file)].source


@contextmanager
def user_code(name: str, file: str | None) -> Iterator[None]:
    """Turns an error in a user's code into one line that names the place in `file`. The original is its cause."""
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
        # A storage error may be temporary. It stays an OSError, after which a job is requeued.
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | PermissionError):
            raise OSError(problem) from error
        raise UserError(problem) from error


def _absolute(file: str) -> Path:
    return Path(file).expanduser().absolute()


def _helpers_digest(path: Path, paths: list[Path]) -> str:
    """A digest of the other files whose code the plug-ins in `path` may use.

    Those are the files without any plug-in, and the earlier files unless they hold only loggers.
    """
    earlier = paths[: paths.index(path)]
    sources = []
    for other in paths:
        kinds = {plugin.kind for plugin in _loaded[other].plugins.values()}
        if not kinds or (other in earlier and kinds != {Logger}):
            sources.append(_loaded[other].source)
    return text_digest(b"\n".join(sources))


def _check_file(file: str) -> Path:
    check_path("plugins=", file)
    path = _absolute(file)
    if not path.is_file() or path.suffix != ".py":
        problem = "is not a .py file" if path.exists() else "does not exist"
        raise UserError(f"plugins={file} {problem}; name Python files, like plugins=[my_plugins.py]")
    if path.stat().st_size > _MAX_FILE_MIB * 2**20:
        raise UserError(f"plugins={file} is larger than {_MAX_FILE_MIB} MiB")
    return path


def _run_file(path: Path, source: bytes) -> _LoadedFile:
    module = ModuleType(_module_name(path))
    module.__file__ = str(path)
    vars(module)["__plugin__"] = True
    sys.modules[module.__name__] = module
    registry_before = dict(REGISTERED)
    try:
        with user_code(f"the plug-in file {path.name}", str(path)):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        plugins = _take_from_registry(path, registry_before)
    return _LoadedFile(source, module, plugins)


def _take_from_registry(path: Path, registry_before: dict[str, Registered]) -> dict[str, Registered]:
    """Removes what a file has just registered, since its plug-ins count only for settings that name the file."""
    plugins = {
        name: plugin
        for name, plugin in REGISTERED.items()
        if plugin.file == str(path) and plugin is not registry_before.get(name)
    }
    for name in plugins:
        del REGISTERED[name]
        if name in registry_before:
            REGISTERED[name] = registry_before[name]
    return plugins


def _module_name(path: Path) -> str:
    """The file's own name, by which a later file can import it, unless that would hide an installed module."""
    if path.stem.isidentifier() and not _hides_a_module(path):
        return path.stem
    return f"dinotrain_plugin_{text_digest(os.fsencode(path))[:12]}"


def _hides_a_module(path: Path) -> bool:
    if path.stem in sys.modules:
        return not hasattr(sys.modules[path.stem], "__plugin__")
    spec = importlib.util.find_spec(path.stem)
    if not spec or not spec.origin:
        return False
    return Path(spec.origin).parent not in (path.parent, Path.cwd())
