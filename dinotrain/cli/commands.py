"""The table of all commands."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dinotrain.cli import data, models, runs, training
from dinotrain.cli import help as help_texts
from dinotrain.cli.invocation import Invocation
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.inference import (
    EmbedSettings,
    EvalSettings,
    PictureSettings,
    PredictSettings,
    ReportSettings,
)
from dinotrain.config.schema.search import SearchSettings
from dinotrain.config.schema.tools import (
    BatchPictureSettings,
    ExportSettings,
    ImportSettings,
    IndexSettings,
    NoSettings,
    PackSettings,
    StatsSettings,
)
from dinotrain.config.schema.training import Config


@dataclass(frozen=True)
class Command:
    run: Callable[[Any, Invocation], int | None]  # takes the settings, and may return an exit status
    settings: type
    summary: str
    help: str
    takes_recipe: bool = False
    takes_other_arguments: bool = False  # besides its settings: run folders, a file, or the overrides of a recipe
    needs_torch: bool = True
    sweep_folder_key: str | None = None  # for `--multirun`: the setting that gives each job its folder


COMMANDS = {
    "train": Command(
        training.run_train,
        Config,
        "train a recipe, or resume a run from its folder",
        help_texts.TRAIN,
        takes_recipe=True,
        sweep_folder_key="run.dir",
    ),
    "plan": Command(
        training.run_plan,
        Config,
        "show a job's batch, memory and time; needs no GPU",
        help_texts.CLUSTER,
        takes_recipe=True,
        sweep_folder_key="run.dir",
    ),
    "launch": Command(
        training.run_launch,
        Config,
        "check a job and submit it to SLURM",
        help_texts.CLUSTER,
        takes_recipe=True,
        sweep_folder_key="run.dir",
    ),
    "status": Command(
        runs.run_status,
        NoSettings,
        "show a run's job, progress and warnings",
        help_texts.WATCH,
        takes_other_arguments=True,
        needs_torch=False,
    ),
    "stop": Command(
        runs.run_stop,
        NoSettings,
        "make a run save a checkpoint and end its job",
        help_texts.WATCH,
        takes_other_arguments=True,
        needs_torch=False,
    ),
    "pack": Command(
        data.run_pack, PackSettings, "write images as shuffled WebDataset shards", help_texts.PACK, needs_torch=False
    ),
    "index": Command(
        data.run_index,
        IndexSettings,
        "rebuild the index of shards, and count their images",
        help_texts.INDEX,
        needs_torch=False,
    ),
    "stats": Command(
        data.run_stats,
        StatsSettings,
        "estimate each channel's mean and standard deviation",
        help_texts.STATS,
        needs_torch=False,
    ),
    "curate": Command(
        data.run_curate, CurateSettings, "select a deduplicated, balanced set from a pool", help_texts.CURATE
    ),
    "embed": Command(
        models.run_embed, EmbedSettings, "write a model's features of images", help_texts.EMBED, sweep_folder_key="out"
    ),
    "eval": Command(
        models.run_eval,
        EvalSettings,
        "score a model by k-NN, a probe or retrieval",
        help_texts.EVAL,
        sweep_folder_key="out",
    ),
    "predict": Command(
        models.run_predict,
        PredictSettings,
        "apply the head that an evaluation kept",
        help_texts.PREDICT,
        sweep_folder_key="out",
    ),
    "search": Command(models.run_search, SearchSettings, "find similar images among features", help_texts.SEARCH),
    "visualize": Command(
        models.run_visualize,
        PictureSettings,
        "draw a model's features, or a training batch",
        help_texts.VISUALIZE,
        takes_recipe=True,
    ),
    "report": Command(
        runs.run_report,
        ReportSettings,
        "write one HTML page about runs",
        help_texts.REPORT,
        takes_other_arguments=True,
        needs_torch=False,
    ),
    "export": Command(models.run_export, ExportSettings, "write a model for another library", help_texts.EXPORT),
    "import": Command(
        runs.run_import,
        ImportSettings,
        "convert a run of an official trainer",
        help_texts.IMPORT,
        takes_other_arguments=True,
    ),
}
# `visualize task=batch` takes a recipe in place of a model, and so has other settings.
VISUALIZE_BATCH = replace(
    COMMANDS["visualize"], run=training.run_visualize_batch, settings=BatchPictureSettings, takes_other_arguments=True
)
_SELECTS_BATCH_PICTURE = re.compile(r"""\+*(task=['"]?batch['"]?$|recipe=)""")


def command_for(name: str, arguments: Sequence[str]) -> Command:
    if name == "visualize" and any(_SELECTS_BATCH_PICTURE.match(argument) for argument in arguments):
        return VISUALIZE_BATCH
    return COMMANDS[name]
