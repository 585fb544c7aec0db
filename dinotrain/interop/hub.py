"""Downloads models from the Hugging Face hub.

`hf_hub_download` does the caching, obeys `HF_HUB_OFFLINE`, and retries after a timeout or a 429. This module adds
four rules. A cached model is used without a request, because a cluster's nodes often cannot reach the hub. A hub that
does not answer is reported at once. Files are fetched by name, because a mirror may have no listings. All ranks of a
job use the same commit.
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dinotrain.distributed.calls import on_main_rank
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.interop.model_folder import (
    ADAPTER_FILE,
    CARD_FILE,
    CONFIG_FILE,
    PIXELS_KEY,
    PROCESSOR_FILE,
    WEIGHT_FILES,
    read_json,
    refuse_adapter,
    shard_index_name,
    shard_names,
)
from dinotrain.utils.stalls import unwatched
from dinotrain.utils.url_secrets import without_secrets

# With any of these keys, a config.json of timm or of ours states the normalisation itself.
_NORMALISATION_KEYS = {"pretrained_cfg", "mean", PIXELS_KEY}
_commits: dict[str, str] = {}  # the commit that this job uses, by model id


def has_form_of_id(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None


def is_hub_id(model: str) -> bool:
    """Whether `model` looks like `owner/name`. A mistyped local path is not sent to the hub."""
    path = Path(model)
    if not has_form_of_id(model) or path.parent.exists():
        return False
    return path.parent.name != "runs" and path.suffix not in (".pth", ".pt", ".bin", ".safetensors")


def download(name: str) -> Path:
    """Returns the model's folder in the cache, which is named after its commit."""
    cached = None
    try:
        cached = _cached_folder(name)
        folder = cached if cached and not _needs_processor(name, cached) else _download_under_lock(name)
    except UserError:
        raise
    except Exception as error:  # huggingface_hub raises the types of several libraries
        if cached:
            raise UserError(
                f"{name} is cached without its {PROCESSOR_FILE}, which states its normalisation, and the hub did not "
                f"give it: {_cause(error)}. Run `hf download {name}` where the hub answers"
            ) from error
        raise UserError(
            f"{name} does not exist here, and the Hugging Face hub did not give it: {_cause(error)}"
        ) from error
    if cached and name not in _commits:
        _warn_of_missing_card(name, folder)
    _commits[name] = folder.name
    return folder


def follow_main_rank() -> None:
    """Makes nodes with separate caches load the main rank's commits. Every rank must call this."""
    _commits.update(on_main_rank(lambda: _commits))


def id_of_cached_folder(folder: Path) -> str | None:
    """The model's id, if `folder` is its snapshot in a Hugging Face cache."""
    snapshots = folder.resolve().parent
    if snapshots.name != "snapshots" or not snapshots.parent.name.startswith("models--"):
        return None
    return snapshots.parent.name.removeprefix("models--").replace("--", "/")


def is_cached(name: str) -> bool:
    """Whether the cache has that model's config.json. This sends no request."""
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, CONFIG_FILE, revision=_commits.get(name)), str)


def _cached_folder(name: str) -> Path | None:
    """The model's folder in the cache, if that has the config.json and all weights."""
    from huggingface_hub import try_to_load_from_cache

    config_file = try_to_load_from_cache(name, CONFIG_FILE, revision=_commits.get(name))
    if not isinstance(config_file, str):
        return None
    folder = Path(config_file).parent
    return folder if _has_weights(folder, lambda file: (folder / file).exists()) else None


def _has_weights(folder: Path, has_file: Callable[[str], bool]) -> bool:
    for file in WEIGHT_FILES:
        if has_file(file):
            return True
        index = shard_index_name(file)
        if has_file(index):
            return all(has_file(shard) for shard in shard_names(folder / index))
    return False


def _is_unknown_to_cache(name: str, folder: Path, file: str) -> bool:
    """True if the cache has neither the file nor a record that the hub lacks it."""
    from huggingface_hub import try_to_load_from_cache

    return try_to_load_from_cache(name, file, revision=folder.name) is None


def _needs_processor(name: str, folder: Path) -> bool:
    """Other libraries cache only the files that they read, so the one that states the normalisation may be missing."""
    if not _is_unknown_to_cache(name, folder, PROCESSOR_FILE):
        return False
    return _NORMALISATION_KEYS.isdisjoint(read_json(folder / CONFIG_FILE))


def _warn_of_missing_card(name: str, folder: Path) -> None:
    if World.from_environment().rank == 0 and _is_unknown_to_cache(name, folder, CARD_FILE):
        print(
            f"dinotrain: warning: {name} comes from the cache, without the {CARD_FILE} that may name its licence. "
            f"`hf download {name}` fetches it",
            file=sys.stderr,
        )


def _download_under_lock(name: str) -> Path:
    """Of the processes that share a cache, one asks the hub. The others wait, and then find the model in the cache."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock, disable_progress_bars

    locks = Path(constants.HF_HUB_CACHE).expanduser() / ".locks"
    locks.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(locks / f"dinotrain--{name.replace('/', '--')}.lock"), disable_progress_bars(), unwatched():
        folder = _cached_folder(name)
        if folder is None:
            _check_reachable(name)
            return _download_model(name)
        if _needs_processor(name, folder):
            _check_reachable(name)
            _download_small_files(name, folder.name)
        return folder


def _check_reachable(name: str) -> None:
    """Sends one request. Behind a firewall that drops packets, `hf_hub_download` would retry for over six minutes."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    with suppress(HfHubHTTPError):  # the hub has answered, and `hf_hub_download` deals with its status
        get_hf_file_metadata(hf_hub_url(name, CONFIG_FILE), timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _download_model(name: str) -> Path:
    config_file = _download_file(name, CONFIG_FILE, _commits.get(name))
    if config_file is None:
        if adapter_file := _download_file(name, ADAPTER_FILE, _commits.get(name)):
            refuse_adapter(adapter_file.parent, name)
        raise FileNotFoundError(f"it has no {CONFIG_FILE}")
    folder = config_file.parent
    commit = folder.name
    _download_small_files(name, commit)  # first, because the weights make the model count as cached
    if not _has_weights(folder, lambda file: _download_file(name, file, commit) is not None):
        raise FileNotFoundError(f"it has neither {' nor '.join(WEIGHT_FILES)}, whole or in shards")
    return folder


def _download_small_files(name: str, commit: str) -> None:
    # The processor comes last, because it makes cached weights count as complete.
    for file in (ADAPTER_FILE, CARD_FILE, PROCESSOR_FILE):
        _download_file(name, file, commit)


def _download_file(name: str, file: str, commit: str | None) -> Path | None:
    """Returns None if the model has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, file, revision=commit))
    except EntryNotFoundError as error:  # also raised when the hub does not answer
        if 404 in (_http_status(error), _http_status(error.__cause__)):  # a mirror's plain 404 is only the cause
            return None
        raise


def _http_status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def _cause(error: Exception) -> str:
    """huggingface_hub gives a failed request a general message, and chains the actual failure as its cause."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    failure: BaseException = error
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        failure = error.__cause__
    first_line = without_secrets(str(failure)).strip().partition("\n")[0]
    return first_line or type(failure).__name__
