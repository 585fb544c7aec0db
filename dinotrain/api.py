"""The public functions. Each does what its command does. They import PyTorch late, which keeps `--help` quick."""

from __future__ import annotations

import copy
import os
import signal
import sys
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dinotrain.config.fields import as_typed, flattened
from dinotrain.config.schema.inference import EmbedSettings, EvalSettings
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from dinotrain.models.backbone import Backbone


def load_config(*words: str, config_dir: str | PathLike[str] | None = None, **settings: Any) -> Config:
    """The settings that `dinotrain train WORDS` would train with: `load_config("recipe=demo", "run.steps=100")`.

    It takes what the command takes from starting weights, a teacher, an earlier stage or the run that it resumes.
    """
    from dinotrain.resolve.settings import show_notices, training_settings

    config, notices = training_settings(_words(words, settings), os.fspath(config_dir) if config_dir else None)
    show_notices(notices)
    return config


def fit(config: Config) -> Path | str:
    """Train or resume, as `dinotrain train` does, and return the run folder. Under torchrun every rank calls it.

    After Ctrl-C or another stop signal it saves, and then passes the signal on to the caller's own handler.
    """
    from dinotrain.config.validate import check
    from dinotrain.plugins.selection import check_plugins
    from dinotrain.train.setup import run_training
    from dinotrain.utils.process_state import process_restored
    from dinotrain.utils.storage import is_url

    if not isinstance(config, Config):
        raise UserError(
            f'fit takes what load_config returns, as in fit(load_config("recipe=demo")), not {config!r:.80}'
        )
    config = copy.deepcopy(config)
    config.run.dir = os.fspath(config.run.dir or f"runs/{config.name}")
    config.data.path = config.data.path and os.fspath(config.data.path)
    check_plugins(config)  # the caller may have changed it
    check(config)
    with process_restored():
        stop = run_training(config, owns_process=False)
    if stop:
        signal.raise_signal(stop)
    return config.run.dir if is_url(config.run.dir) else Path(config.run.dir).expanduser()


def embed(*words: str, **settings: Any) -> Path:
    """Write features as `dinotrain embed` does, and return their folder: `embed(model=run, data="photos", out="f")`."""
    from dinotrain.inference.embed import embed as run
    from dinotrain.utils.process_state import process_restored

    checked = _settings(EmbedSettings, words, settings)
    with process_restored():
        run(checked)
    return Path(checked.out).expanduser()


def evaluate(*words: str, **settings: Any) -> dict[str, Any]:
    """Score a model, as `dinotrain eval` does, and return what it writes to `results.json`."""
    from dinotrain.eval.evaluate import evaluate as run
    from dinotrain.utils.process_state import process_restored

    checked = _settings(EvalSettings, words, settings)
    with process_restored():
        return run(checked)


def load_backbone(model: str | PathLike[str], network: str = "teacher", heads: int | None = None) -> Backbone:
    """Open a run folder, a checkpoint, a folder or file of weights, or a Hugging Face id.

    The module is in float32, on the CPU and in eval mode. Called on [N, C, H, W] images normalised with its `.mean`
    and `.std`, it gives `.cls` [N, D] and `.patches` [N, P, D]. `preprocessing` makes such images, also for a model
    that `.standardises` each by itself.

    Of several networks, `network` chooses one: "student", or a prefix of the tensors' names. `heads` is the number of
    attention heads, for a file that does not say. What had to be assumed is printed to stderr.
    """
    from dinotrain.weights.backbone import open_as_asked, read_backbone

    stored, remarks = open_as_asked(model, network, heads)
    for line in remarks:
        print(f"dinotrain: {line}", file=sys.stderr)
    return read_backbone(stored)


def preprocessing(
    backbone: Backbone, image_size: int | None = None, crop_share: float = 0.875
) -> Callable[[Any], Tensor]:
    """The test view of `embed` and `eval` as a transform, for a module from `load_backbone`.

    It takes a path, a file's bytes, a Pillow image, an [H, W, C] array or a [C, H, W] tensor, and gives [C, S, S].
    Values outside the model's range raise UnreadableImage, as does a scan that has not been through its window.
    """
    from dinotrain.inference.preprocessing import Preprocessing
    from dinotrain.inference.views import Viewing

    if not 0 < crop_share <= 1:
        raise UserError(f"crop_share={crop_share} must be above 0, and at most 1")
    size = image_size or backbone.image_size
    return Preprocessing(Viewing.of_backbone(backbone, size, crop_share), backbone.reading)


def _settings(kind: type, words: tuple[str, ...], named: dict[str, Any]) -> Any:
    from dinotrain.resolve.settings import command_settings, show_notices

    settings, notices = command_settings(kind, _words(words, named))
    show_notices(notices)
    return settings


def _words(words: tuple[Any, ...], named: dict[str, Any]) -> list[str]:
    """One list of words is as good as the words themselves. A dict among `named` is a section."""
    every = list(words[0] if len(words) == 1 and isinstance(words[0], list | tuple) else words)
    for word in (word for word in every if not isinstance(word, str)):
        raise UserError(f'settings are given as "key=value", not as {word!r:.80}')
    for key, value in flattened(named):
        for one in value if key in ("plugins", "compare") and isinstance(value, list | tuple) else [value]:
            text = as_typed(os.fspath(one) if isinstance(one, PathLike) else one)
            every.append(f"{'data.path' if key == 'data' else key}={text}")
    return every
