"""The public functions. Each does what its command does. They import PyTorch late, which keeps `--help` quick."""

from __future__ import annotations

import copy
import os
import signal
import sys
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dinotrain.config.fields import flattened, format_value
from dinotrain.config.schema.inference import EmbedSettings, EvalSettings
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.resolve.notices import show_notices

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from torch import Tensor

    from dinotrain.models.backbone import Backbone

Settings = TypeVar("Settings")


def load_config(*overrides: str, config_dir: str | PathLike[str] | None = None, **settings: Any) -> Config:
    """The settings that `dinotrain train OVERRIDES` would train with: `load_config("recipe=demo", "run.steps=100")`.

    As for the command, they include values from the starting weights, a teacher, or the run that is resumed.
    """
    from dinotrain.resolve.training import training_settings

    folder = os.fspath(config_dir) if config_dir else None
    config, notices = training_settings(_as_overrides(overrides, settings), folder)
    show_notices(notices)
    return config


def fit(config: Config) -> Path | str:
    """Train or resume, as `dinotrain train` does, and return the run folder. Under torchrun every rank calls it.

    After Ctrl-C or another stop signal it saves, and then passes the signal on to the caller's own handler.
    """
    from dinotrain.config.validate import check
    from dinotrain.plugins.settings import check_plugins
    from dinotrain.train.setup import run_training
    from dinotrain.utils.process_state import process_restored
    from dinotrain.utils.storage import is_url

    if not isinstance(config, Config):
        raise UserError(
            f'fit takes what load_config returns, as in fit(load_config("recipe=demo")), not {config!r:.80}'
        )
    config = copy.deepcopy(config)
    config.run.dir = os.fspath(config.run.dir or f"runs/{config.name}")
    if config.data.path:
        config.data.path = os.fspath(config.data.path)
    # The caller may have changed the settings since they were resolved.
    check_plugins(config)
    check(config)
    with process_restored():
        stop_signal = run_training(config, owns_process=False)
    if stop_signal:
        signal.raise_signal(stop_signal)
    return config.run.dir if is_url(config.run.dir) else Path(config.run.dir).expanduser()


def embed(*overrides: str, **settings: Any) -> Path:
    """Write features as `dinotrain embed` does, and return their folder: `embed(model=run, data="photos", out="f")`."""
    from dinotrain.inference.embed import embed as run_embed
    from dinotrain.utils.process_state import process_restored

    resolved = _command_settings(EmbedSettings, overrides, settings)
    with process_restored():
        run_embed(resolved)
    return Path(resolved.out).expanduser()


def evaluate(*overrides: str, **settings: Any) -> dict[str, Any]:
    """Score a model, as `dinotrain eval` does, and return what it writes to `results.json`."""
    from dinotrain.eval.evaluate import evaluate as run_eval
    from dinotrain.utils.process_state import process_restored

    resolved = _command_settings(EvalSettings, overrides, settings)
    with process_restored():
        return run_eval(resolved)


def load_backbone(model: str | PathLike[str], network: str = "teacher", heads: int | None = None) -> Backbone:
    """Open a run folder, a checkpoint, a folder or file of weights, or a Hugging Face id.

    The module is in float32, on the CPU and in eval mode. Called on [N, C, H, W] images normalised with its `.mean`
    and `.std`, it gives `.cls` [N, D] and `.patches` [N, P, D]. `preprocessing` makes such images, also for a model
    that normalises each image by its own statistics (`.standardises`).

    If there are several networks, `network` chooses one: "student", or a prefix of the tensors' names.
    `heads` is the number of attention heads, for a file that does not state it. Any assumptions are printed to stderr.
    """
    from dinotrain.weights.backbone import open_as_asked, read_backbone

    stored, remarks = open_as_asked(model, network, heads)
    for line in remarks:
        print(f"dinotrain: {line}", file=sys.stderr)
    return read_backbone(stored)


def preprocessing(
    backbone: Backbone, image_size: int | None = None, crop_share: float = 0.875
) -> Callable[[Any], Tensor]:
    """The resize, centre crop and normalisation of `embed` and `eval`, for a module from `load_backbone`.

    It takes a path, a file's bytes, a Pillow image, an [H, W, C] array or a [C, H, W] tensor, and gives [C, S, S].
    Values outside the model's range raise UnreadableImage, as does a scan that has not been through its window.
    """
    from dinotrain.inference.preprocessing import Preprocessing
    from dinotrain.inference.views import Viewing

    if not 0 < crop_share <= 1:
        raise UserError(f"crop_share={crop_share} must be above 0, and at most 1")
    size = image_size or backbone.image_size
    return Preprocessing(Viewing.of_backbone(backbone, size, crop_share), backbone.reading)


def _command_settings(kind: type[Settings], overrides: tuple[str, ...], keywords: dict[str, Any]) -> Settings:
    from dinotrain.resolve.commands import command_settings

    settings, notices = command_settings(kind, _as_overrides(overrides, keywords))
    show_notices(notices)
    return settings


def _as_overrides(positional: Sequence[Any], keywords: dict[str, Any]) -> list[str]:
    """Turns a function's arguments into overrides. A dict among the keywords is a section."""
    if len(positional) == 1 and isinstance(positional[0], list | tuple):  # the overrides were passed as one list
        positional = positional[0]
    for override in positional:
        if not isinstance(override, str):
            raise UserError(f'settings are given as "key=value", not as {override!r:.80}')

    overrides = list(positional)
    for key, value in flattened(keywords):
        if key == "data":
            overrides.append(_override("data.path", value))
        elif key in ("plugins", "compare") and isinstance(value, list | tuple):  # these keys are given by repeating
            overrides += [_override(key, item) for item in value]
        else:
            overrides.append(_override(key, value))
    return overrides


def _override(key: str, value: Any) -> str:
    if isinstance(value, PathLike):
        value = os.fspath(value)
    return f"{key}={format_value(value)}"
