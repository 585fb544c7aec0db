"""Models from the Hugging Face hub. Its cache comes first, and files are fetched by name, as mirrors may list none."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dinotrain.distributed.calls import on_main_rank
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.utils.stalls import unwatched
from dinotrain.utils.url_secrets import without_secrets
from dinotrain.weights.stored import PIXELS_KEY

SETTINGS, PROCESSOR, CARD = "config.json", "preprocessor_config.json", "README.md"
ADAPTER = "adapter_config.json"  # of PEFT
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_EXTRAS = (PROCESSOR, CARD)  # a model need not have them, and other libraries may cache it without them
_EXTRAS_TIMEOUT_S = 5
_EXTRAS_PAUSE_S = 600  # between two requests for them, so that the ranks of a job make one in all
_commits: dict[str, str] = {}  # by model: those that this job uses


def download(name: str) -> Path:
    """The model's folder in the cache. Of the processes that share that, one asks the hub and the rest wait."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock, disable_progress_bars

    asked = Path(constants.HF_HUB_CACHE).expanduser() / ".locks" / f"dinotrain--{name.replace('/', '--')}"
    folder = None
    try:
        if not (folder := _cached(name)) or _unknown_extras(name, folder):
            asked.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(f"{asked}.lock"), disable_progress_bars(), unwatched():
                if not (folder := _cached(name)):
                    folder = _fetch_model(name)
                    asked.write_text("")
                else:
                    _fetch_extras(name, folder, asked)
    except UserError:
        raise
    except Exception as error:  # its error types come from several libraries
        cause = _cause(error)
        if not folder:
            raise UserError(f"{name} does not exist here, and the Hugging Face hub did not give it: {cause}") from error
        if _lacks_processor(name, folder):
            raise UserError(
                f"{name} is cached without its {PROCESSOR}, which states its normalisation, and the hub did not give "
                f"it: {cause}. Run `hf download {name}` where the hub answers"
            ) from error
        if CARD in _unknown_extras(name, folder):
            print(
                f"dinotrain: warning: {name} comes from the cache, without the {CARD} that may name its licence: "
                f"{cause}",
                file=sys.stderr,
            )
    _commits[name] = folder.name
    return folder


def name_of_snapshot(folder: Path) -> str | None:
    """The model's id, if this is its folder in a cache. That holds only the files that some program has asked for."""
    snapshots = folder.resolve().parent
    if snapshots.name != "snapshots" or not snapshots.parent.name.startswith("models--"):
        return None
    return snapshots.parent.name.removeprefix("models--").replace("--", "/")


def adapter_error(name: str) -> UserError:
    return UserError(
        f"{name} holds a PEFT adapter, which dinotrain does not apply. Merge it into its base with "
        "peft's merge_and_unload().save_pretrained(NEW_FOLDER), or for the base alone name its file of weights"
    )


def follow_main_rank() -> None:
    """Nodes with caches of their own then load the commits that the main rank has. Every rank calls it."""
    _commits.update(on_main_rank(lambda: _commits))


def shard_names(index: dict[str, Any]) -> list[str]:
    return [Path(part).name for part in sorted(set(index["weight_map"].values()))]


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(settings := try_to_load_from_cache(name, SETTINGS, revision=_commits.get(name)), str):
        return None
    folder = Path(settings).parent
    return folder if _has_weights(folder, lambda file: (folder / file).exists()) else None


def _unknown_extras(name: str, folder: Path) -> list[str]:
    """The cache also records which files the hub does not have."""
    from huggingface_hub import try_to_load_from_cache

    return [file for file in _EXTRAS if try_to_load_from_cache(name, file, revision=folder.name) is None]


def _lacks_processor(name: str, folder: Path) -> bool:
    """Whether it needs that file, and the hub may have it. timm's and our own config.json describe the input too."""
    if PROCESSOR not in _unknown_extras(name, folder):
        return False
    return not json.loads((folder / SETTINGS).read_bytes()).keys() & {"pretrained_cfg", "mean", PIXELS_KEY}


def _has_weights(folder: Path, has: Callable[[str], bool]) -> bool:
    for file in WEIGHT_FILES:
        if has(file):
            return True
        if has(index := f"{file}.index.json"):
            return all(map(has, shard_names(json.loads((folder / index).read_bytes()))))
    return False


def _fetch_model(name: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    try:
        _require_answer(name, constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if _status(error) == 404 and _fetch(name, None, ADAPTER):
            raise adapter_error(name) from error
        raise
    folder = Path(hf_hub_download(name, SETTINGS, revision=_commits.get(name))).parent
    for file in (*_EXTRAS, ADAPTER):  # first, because the weights make the model count as cached
        _fetch(name, folder, file)
    if not _has_weights(folder, lambda file: _fetch(name, folder, file)):
        raise FileNotFoundError(f"it has neither {' nor '.join(WEIGHT_FILES)}, whole or in shards")
    return folder


def _fetch_extras(name: str, folder: Path, asked: Path) -> None:
    """`asked` dates the last request and holds its failure, of which each later command must hear too."""
    is_recent = asked.exists() and time.time() - asked.stat().st_mtime < _EXTRAS_PAUSE_S
    if is_recent and not _lacks_processor(name, folder):
        if (cause := asked.read_text()) and name not in _commits and World.from_environment().rank == 0:
            raise ConnectionError(f"{cause} (it is asked at most once in {_EXTRAS_PAUSE_S // 60} minutes)")
        return
    asked.write_text("")
    try:
        _require_answer(name, _EXTRAS_TIMEOUT_S)
        for file in (*_unknown_extras(name, folder), ADAPTER):
            _fetch(name, folder, file)
    except Exception as error:
        asked.write_text(_cause(error))
        raise


def _require_answer(name: str, timeout_s: float) -> None:
    """Behind a firewall that drops packets, a download would go on trying for minutes."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, SETTINGS), timeout=timeout_s)
    except Exception as error:
        if _status(error) in (None, 401, 403, 404):  # a download tries again after the others, such as 429
            raise


def _fetch(name: str, folder: Path | None, file: str) -> bool:
    """False if the model has no such file. `folder` is named after its commit."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file, revision=folder.name if folder else None)
    except Exception as error:
        if 404 not in (_status(error), _status(error.__cause__)):  # the client wraps a mirror's plain 404
            raise
        return False
    return True


def _cause(error: Exception) -> str:
    return without_secrets(str(error)).strip().partition("\n")[0] or type(error).__name__


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
