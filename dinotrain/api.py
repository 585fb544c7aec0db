"""The public functions. Each does what its command does. They import PyTorch late, which keeps `--help` quick."""

from __future__ import annotations

import copy
import signal
import sys
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from dinotrain.config.python_values import plain_count, plain_number, plain_path, wrong_value
from dinotrain.config.schema.inference import EmbedSettings, EvalSettings, InferenceSettings, PredictSettings
from dinotrain.config.schema.search import SearchSettings
from dinotrain.config.schema.tools import ExportSettings
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.resolve.notices import show_notices

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import Tensor

    from dinotrain.inference.embeddings.loading import LoadedFeatures
    from dinotrain.models.backbone import Backbone

Settings = TypeVar("Settings")


def load_config(*overrides: str, config_dir: str | PathLike[str] | None = None, **settings: Any) -> Config:
    """The settings that `dinotrain train OVERRIDES` would train with: `load_config("recipe=demo", "run.steps=100")`.

    As for the command, they include values from the starting weights, a teacher, or the run that is resumed.
    """
    from dinotrain.resolve.arguments import as_overrides
    from dinotrain.resolve.training import training_settings

    folder = None if config_dir is None else plain_path("config_dir", config_dir)
    with ExitStack() as names:
        config, notices = training_settings(as_overrides(Config, overrides, settings, names), folder or None)
    show_notices(notices)
    return config


def fit(config: Config) -> Path | str:
    """Train or resume, as `dinotrain train` does, and return the run folder. Under torchrun every rank calls it.

    After Ctrl-C or another stop signal it saves, and then passes the signal on to the caller's own handler.
    """
    from dinotrain.config.validate import check
    from dinotrain.plugins.settings import check_plugins
    from dinotrain.resolve.arguments import make_plain
    from dinotrain.train.setup import run_training
    from dinotrain.utils.process_state import process_restored
    from dinotrain.utils.storage import is_url

    if not isinstance(config, Config):
        raise wrong_value("fit", 'what load_config returns, as in fit(load_config("recipe=demo"))', config)
    config = copy.deepcopy(config)
    # The caller may have changed the settings since they were resolved.
    make_plain(config)
    config.run.dir = config.run.dir or f"runs/{config.name}"
    check_plugins(config)
    check(config)
    with process_restored():
        stop_signal = run_training(config, owns_process=False)
    if stop_signal:
        signal.raise_signal(stop_signal)
    return config.run.dir if is_url(config.run.dir) else Path(config.run.dir).expanduser()


def embed(*overrides: str, **settings: Any) -> Path:
    """Write features as `dinotrain embed` does, and return their folder: `embed(model=run, data="photos", out="f")`.

    Here and in the other commands, a model may be a module from `load_backbone`, and data may be a list of paths.
    """
    from dinotrain.inference.embed import embed as run_embed

    with _command(EmbedSettings, overrides, settings) as resolved:
        run_embed(resolved)
    return Path(resolved.out).expanduser()


def evaluate(*overrides: str, **settings: Any) -> dict[str, Any]:
    """Score a model, as `dinotrain eval` does, and return what it writes to `results.json`."""
    from dinotrain.eval.evaluate import evaluate as run_eval

    with _command(EvalSettings, overrides, settings) as resolved:
        return run_eval(resolved)


def predict(*overrides: str, **settings: Any) -> Path:
    """Apply the head that an evaluation kept, as `dinotrain predict` does, and return the folder of predictions."""
    with _command(PredictSettings, overrides, settings) as resolved:
        from dinotrain.inference.predictions.command import predict as run_predict

        run_predict(resolved)
    return Path(resolved.out).expanduser()


def search(*overrides: str, **settings: Any) -> Path:
    """Find the nearest images among features from `embed`, as `dinotrain search` does, and return the table's path."""
    from dinotrain.similarity_search.command import search as run_search

    with _command(SearchSettings, overrides, settings) as resolved:
        run_search(resolved)
    return Path(resolved.out).expanduser()


def export(*overrides: str, **settings: Any) -> Path:
    """Write a model for another library, as `dinotrain export` does, and return its folder.

    Under torchrun every rank calls it. The main rank writes, and the others wait for it.
    """
    from dinotrain.distributed.calls import on_main_rank_patiently
    from dinotrain.inference.features import say, shared_process_group
    from dinotrain.interop.export.command import export as run_export
    from dinotrain.weights.backbone import resolve_on_main_rank

    with _command(ExportSettings, overrides, settings) as resolved:
        on_cpu = InferenceSettings(device="cpu")
        with shared_process_group(on_cpu):
            resolve_on_main_rank(resolved.model)
            say(*on_main_rank_patiently(lambda: run_export(resolved)))
    return Path(resolved.out).expanduser()


def load_features(folder: str | PathLike[str], kind: str = "cls") -> LoadedFeatures:
    """Read a folder that `embed` wrote. The result has `.features`, `.keys`, `.labels` and `.classes`."""
    path = plain_path("folder", folder, "the path of a folder that embed wrote")
    if not isinstance(kind, str):
        raise wrong_value("kind", 'text, like "cls"', kind)
    from dinotrain.inference.embeddings.loading import load_features as read_features

    return read_features(path, kind)


def load_backbone(model: str | PathLike[str], network: str = "teacher", heads: int | None = None) -> Backbone:
    """Open a run folder, a checkpoint, a folder or file of weights, or a Hugging Face id.

    The module is in float32, on the CPU and in eval mode. Called on [N, C, H, W] images normalised with its `.mean`
    and `.std`, it gives `.cls` [N, D] and `.patches` [N, P, D]. `preprocessing` makes such images, also for a model
    that normalises each image by its own statistics (`.standardises`).

    If there are several networks, `network` chooses one: "student", or a prefix of the tensors' names.
    `heads` is the number of attention heads, for a file that does not state it. Any assumptions are printed to stderr.
    """
    from dinotrain.weights.backbone import open_as_asked, read_backbone
    from dinotrain.weights.loaded import record_provenance

    name = plain_path("model", model, "a path or a Hugging Face id")
    if not isinstance(network, str):
        raise wrong_value("network", 'text, like "student"', network)
    stored, remarks = open_as_asked(name, network, plain_count("heads", heads))
    for line in remarks:
        print(f"dinotrain: {line}", file=sys.stderr)
    backbone = read_backbone(stored)
    record_provenance(backbone, stored)
    return backbone


def preprocessing(
    backbone: Backbone, image_size: int | None = None, crop_share: float = 0.875
) -> Callable[[Any], Tensor]:
    """The resize, centre crop and normalisation of `embed` and `eval`, for a module from `load_backbone`.

    It takes a path, a file's bytes, a Pillow image, an [H, W, C] array or a [C, H, W] tensor, and gives [C, S, S].
    Values outside the model's range raise UnreadableImage, as does a scan that has not been through its window.
    """
    from dinotrain.inference.preprocessing import Preprocessing
    from dinotrain.inference.views import Viewing
    from dinotrain.weights.module_check import unwrapped

    backbone = unwrapped(backbone)
    # An adapter library's wrapper passes these attributes on, and so serves as well.
    if not all(hasattr(backbone, name) for name in ("mean", "std", "image_size", "reading")):
        raise wrong_value("backbone", "a module from load_backbone", backbone)
    crop_share = plain_number("crop_share", crop_share)
    if not 0 < crop_share <= 1:
        raise UserError(f"crop_share={crop_share} must be above 0, and at most 1")
    size = plain_count("image_size", image_size) or backbone.image_size
    return Preprocessing(Viewing.of_backbone(backbone, size, crop_share), backbone.reading)


@contextmanager
def _command(kind: type[Settings], overrides: tuple[str, ...], keywords: dict[str, Any]) -> Iterator[Settings]:
    """Yields a command's settings. Afterwards it restores the process, and lets go of the caller's objects."""
    from dinotrain.resolve.arguments import as_overrides
    from dinotrain.resolve.commands import command_settings
    from dinotrain.utils.process_state import process_restored

    with ExitStack() as names:
        settings, notices = command_settings(kind, as_overrides(kind, overrides, keywords, names))
        show_notices(notices)
        with process_restored():
            yield settings
