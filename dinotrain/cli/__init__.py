"""The command line. Heavy imports wait until the settings are known to be good."""

import argparse
import gc
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain import __version__
from dinotrain.cli import help as cli_help
from dinotrain.config.fields import walk
from dinotrain.config.groups import group_options
from dinotrain.config.schema.cluster import is_cluster_word
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.inference import EmbedSettings, EvalSettings, PictureSettings, ReportSettings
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
from dinotrain.config.urls import words_without_secrets
from dinotrain.config.validate import check_path
from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.runs.remote import with_urls
from dinotrain.utils.host import raise_open_file_limit
from dinotrain.utils.signals import RESUMABLE
from dinotrain.utils.terminal import forgiving_output


@forgiving_output()
def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return run_command(arguments)
    except (UserError, OSError) as error:
        print(f"dinotrain: {with_urls(str(error))}", file=sys.stderr)
        return 2
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print("dinotrain: out of memory; try smaller sizes", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        comfort = "; run the same command again to resume" * ((arguments or sys.argv[1:])[0] in RESUMABLE)
        print(f"dinotrain: interrupted{comfort}", file=sys.stderr)
        return 130


def run_command(arguments: Sequence[str] | None) -> int:
    raise_open_file_limit()
    words = words_without_secrets(sys.argv[1:] if arguments is None else arguments)
    options, later_words = _parser().parse_known_args(words)
    options.overrides += later_words  # those that follow a flag
    options.notices = []
    if options.settings:
        return _list_settings(options)
    return _sweep(options) if getattr(options, "multirun", False) else _prepared(options)()


def _prepared(options: argparse.Namespace) -> Callable[[], int]:
    """Checks the settings, and returns what runs the command."""
    if _launches_a_command(options):
        return _launch_command(options)
    command = _command_for(options.name, options.overrides)
    settings = _settings(command, options)

    def run() -> int:
        _show_notices(options)
        if options.name not in _WITHOUT_TORCH:
            _import_torch()
        return command.run(settings, options) or 0

    return run


def _import_torch() -> None:
    """The garbage collector would go through its objects again and again, which adds half to the time."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("torch")
        gc.freeze()
    finally:
        gc.enable()


def _launches_a_command(options: argparse.Namespace) -> bool:
    return options.name == "launch" and bool(options.overrides) and "=" not in options.overrides[0]


def _sweep(options: argparse.Namespace) -> int:
    """All jobs' settings are checked before the first one starts."""
    from dinotrain.cli.multirun import run_apart, sweep
    from dinotrain.utils.process_state import process_restored

    name = options.overrides[0] if _launches_a_command(options) else options.name
    if name not in _SWEPT:
        raise UserError(f"--multirun is for {', '.join(_SWEPT)}, not for {name}")
    runs = []
    for job in (jobs := sweep(options.overrides, _SWEPT[name])):
        own = argparse.Namespace(**vars(options) | {"overrides": list(job.words), "notices": []})
        try:
            runs.append(_prepared(own))
        except UserError as error:
            raise UserError(f"with {' '.join(job.swept)}: {error}") from error
        if options.name == "launch" and own.is_local and not options.dry:
            flags = ["--smoke"] * options.smoke + [f"--config-dir={options.config_dir}"] * bool(options.config_dir)
            runs[-1] = partial(run_apart, ["launch", *flags, *job.words])
    for number, (job, run) in enumerate(zip(jobs, runs, strict=True), start=1):
        if os.environ.get("RANK", "0") == "0":
            print(f"job {number} of {len(jobs)}: {' '.join(job.swept)}", flush=True)
        with process_restored():
            if status := run():
                return status
        gc.collect()  # the networks' cycles would keep their memory from the next job
    return 0


def _show_notices(options: argparse.Namespace) -> None:
    if options.notices:
        from dinotrain.resolve.settings import show_notices

        # What `stats` prints goes into other commands.
        show_notices(options.notices, sys.stderr if options.name == "stats" else sys.stdout)
    options.notices = []


def _list_settings(options: argparse.Namespace) -> int:
    from dinotrain.config.reference import settings_table
    from dinotrain.plugins.selection import apply_plugin_words

    name, words = options.name, options.overrides
    if name == "launch" and words and words[0] in _COMMANDS:
        name, *words = words
    kind = _command_for(name, words).settings
    search, typed = [word for word in words if "=" not in word], [word for word in words if "=" in word]
    files = [word for word in typed if word.startswith("plugins=")]
    if kind is Config and typed != files:
        settings = _load(Config, typed, options)
    elif hasattr(settings := kind(), "ext"):
        apply_plugin_words(settings, files)
    print(settings_table(settings, search if kind is not NoSettings else ()))
    return 0


def _command_for(name: str, words: Sequence[str]) -> "_Command":
    draws_batch = name == "visualize" and any(
        re.match(r"""\+*(task=['"]?batch['"]?$|recipe=)""", word) for word in words
    )
    return _BATCH_PICTURE if draws_batch else _COMMANDS[name]


def _settings(command: "_Command", options: argparse.Namespace) -> Any:
    """A command that also takes a recipe or run folders finds those left in `options.overrides`."""
    own = options.overrides
    if command.settings in (BatchPictureSettings, ImportSettings, ReportSettings, NoSettings):
        keys = {key for key, _, _ in walk(command.settings())}
        own = [word for word in own if "=" in word and word.partition("=")[0] in keys]
        options.overrides = [word for word in options.overrides if word not in own]
    return _load(command.settings, own, options)


def _load(kind: type, words: Sequence[str], options: argparse.Namespace) -> Any:
    from dinotrain.resolve.settings import command_settings, training_settings

    if kind is Config:
        is_launched = options.name in ("plan", "launch")
        settings, notices = training_settings(words, options.config_dir, is_launched, not options.settings)
        options.is_local = settings.cluster.launcher == "local"
    else:
        settings, notices = command_settings(kind, words)
    options.notices += notices
    return settings


def _train(config: Config, options: argparse.Namespace) -> int:
    from dinotrain.train.setup import run_training

    if config.cluster.nodes > 1 and "WORLD_SIZE" not in os.environ:
        print("dinotrain: `train` runs here, in one process; cluster.nodes is for `launch`", file=sys.stderr)
    stop = run_training(config)
    return 128 + stop if stop else 0


def _plan(config: Config, options: argparse.Namespace) -> None:
    from dinotrain.launch.plan.command import make_plan

    print(make_plan(config))


def _launch(config: Config, options: argparse.Namespace) -> None:
    from dinotrain.launch.slurm.submit import launch

    folder = ["--config-dir", options.config_dir] if options.config_dir else []
    launch(config, [*folder, *options.overrides], options.dry, options.smoke)


def _launch_command(options: argparse.Namespace) -> Callable[[], int]:
    name, *words = every = options.overrides
    if name not in _COMMANDS:
        raise UserError(f"{name!r} is neither key=value nor a command (there are: {', '.join(_COMMANDS)})")
    if _COMMANDS[name].settings is Config:
        raise UserError(f"to launch a run, leave out the word {name!r}")
    if options.smoke:
        raise UserError(f"--smoke tests a training run, not {name}")
    options.overrides = [word for word in words if not is_cluster_word(word)]
    settings = _settings(_command_for(name, words), options)
    from dinotrain.launch.slurm.command import launch_command, site_settings

    options.is_local = site_settings(every, options.config_dir).cluster.launcher == "local"

    def run() -> int:
        _show_notices(options)
        launch_command(__name__, every, options.config_dir, options.dry, settings)
        return 0

    return run


def _status(settings: NoSettings, options: argparse.Namespace) -> None:
    from dinotrain.launch.status import status

    print(*map(status, _named_runs(options)), sep="\n\n")


def _stop(settings: NoSettings, options: argparse.Namespace) -> None:
    from dinotrain.launch.stop import stop

    for run in _named_runs(options):
        for line in stop(run):
            print(line, flush=True)


def _named_runs(options: argparse.Namespace) -> list[str]:
    if not options.overrides:
        raise UserError(f"name one or more run folders, as in: dinotrain {options.name} runs/demo")
    from dinotrain.config.overrides import unquoted

    runs = [unquoted(re.sub(r"^(run|run\.dir|model)=", "", word)) for word in options.overrides]
    for run in runs:
        check_path("the run folder ", run, takes_url=True)
        if re.match(r"[\w.]+=", run) and not Path(run).exists():
            raise UserError(f"{run} is neither a run folder nor a setting of {options.name}; --settings lists those")
    return runs


def _pack(settings: PackSettings, options: argparse.Namespace) -> None:
    from dinotrain.data.packing.command import pack

    print(pack(settings))


def _index(settings: IndexSettings, options: argparse.Namespace) -> None:
    from dinotrain.data.shards.indexing import Indexing
    from dinotrain.data.sources.opening import open_data

    source = open_data(settings, Indexing(anew=True, workers=settings.workers))
    print(*source.notices, f"{len(source):,} images in {len(source.classes):,} classes", sep="\n")


def _stats(settings: StatsSettings, options: argparse.Namespace) -> None:
    from dinotrain.data.statistics import estimate_settings

    words, notices = estimate_settings(settings)
    print(*notices, sep="\n", file=sys.stderr)
    print(*words)


def _embed(settings: EmbedSettings, options: argparse.Namespace) -> None:
    from dinotrain.inference.embed import embed

    embed(settings)


def _eval(settings: EvalSettings, options: argparse.Namespace) -> None:
    from dinotrain.eval.evaluate import evaluate

    evaluate(settings)


def _curate(settings: CurateSettings, options: argparse.Namespace) -> None:
    from dinotrain.curate.command import curate

    curate(settings)


def _report(settings: ReportSettings, options: argparse.Namespace) -> None:
    from dinotrain.report.command import write_report

    print(f"wrote {write_report(_named_runs(options), settings.out)}")


def _visualize(settings: PictureSettings, options: argparse.Namespace) -> None:
    from dinotrain.report.pictures.command import visualize

    visualize(settings)


def _draw_batch(settings: BatchPictureSettings, options: argparse.Namespace) -> None:
    config = _load(Config, options.overrides, options)
    _show_notices(options)
    from dinotrain.report.pictures.batch import write_batch_picture

    print(f"wrote {write_batch_picture(config, settings)}")


def _export(settings: ExportSettings, options: argparse.Namespace) -> None:
    from dinotrain.interop.export.command import export

    print(*export(settings), sep="\n")


def _import(settings: ImportSettings, options: argparse.Namespace) -> None:
    from dinotrain.config.overrides import unquoted
    from dinotrain.interop.official.import_command import import_official

    sources = [word for word in options.overrides if not re.match(r"--|\+*[\w.]+=", word) or Path(word).exists()]
    if len(sources) != 1:
        raise UserError(
            "name one output folder, checkpoint or YAML, as in: dinotrain import official out=runs/a gpus=8"
        )
    check_path("", source := unquoted(sources[0]))
    print(*import_official(source, settings, [word for word in options.overrides if word not in sources]), sep="\n")


class _Command(NamedTuple):
    run: Callable[[Any, argparse.Namespace], int | None]
    settings: type
    about: str
    help: str
    takes_recipe: bool = False


_COMMANDS = {
    "train": _Command(_train, Config, "train a recipe, or resume it from its run folder", cli_help.TRAIN, True),
    "plan": _Command(_plan, Config, "show a job's batch, memory and time; needs no GPU", cli_help.CLUSTER, True),
    "launch": _Command(_launch, Config, "check a job and submit it to SLURM", cli_help.CLUSTER, True),
    "status": _Command(_status, NoSettings, "show a run's job, progress and warnings", cli_help.WATCH),
    "stop": _Command(_stop, NoSettings, "let a run save, and end its job", cli_help.WATCH),
    "pack": _Command(_pack, PackSettings, "write images as shuffled WebDataset shards", cli_help.PACK),
    "index": _Command(_index, IndexSettings, "index shards anew, and count their images", cli_help.INDEX),
    "stats": _Command(_stats, StatsSettings, "estimate each channel's mean and deviation", cli_help.STATS),
    "curate": _Command(_curate, CurateSettings, "select a clean, balanced set from a pool", cli_help.CURATE),
    "embed": _Command(_embed, EmbedSettings, "write a model's features of images", cli_help.EMBED),
    "eval": _Command(_eval, EvalSettings, "score a model by k-NN, a probe or retrieval", cli_help.EVAL),
    "visualize": _Command(_visualize, PictureSettings, "draw a model's features, or a batch", cli_help.VISUALIZE, True),
    "report": _Command(_report, ReportSettings, "write one HTML page about runs", cli_help.REPORT),
    "export": _Command(_export, ExportSettings, "write a backbone for another library", cli_help.EXPORT),
    "import": _Command(_import, ImportSettings, "take over a run of an official trainer", cli_help.IMPORT),
}
_BATCH_PICTURE = _COMMANDS["visualize"]._replace(run=_draw_batch, settings=BatchPictureSettings)
_WITHOUT_TORCH = ("status", "stop", "pack", "index", "stats", "report")
_SWEPT = {
    "train": "run.dir",
    "plan": "run.dir",
    "launch": "run.dir",
    "embed": "out",
    "eval": "out",
}  # the key of its folder


def settings_page() -> str:
    """The text of docs/reference/settings.md."""
    from dinotrain.config.reference import markdown_reference

    commands: dict[type, list[str]] = {}
    for name, command in (*_COMMANDS.items(), ("visualize task=batch", _BATCH_PICTURE)):
        commands.setdefault(command.settings, []).append(name)
    return markdown_reference({kind: names for kind, names in commands.items() if kind is not NoSettings})


def _parser() -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="dinotrain",
        description="Train DINO, iBOT, DINOv2 and DINOv3 backbones.",
        epilog="example:\n  dinotrain train recipe=demo",
        formatter_class=formatter,
    )
    parser.add_argument("--version", action="version", version=f"dinotrain {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    choices = {group: ", ".join(group_options(group)) for group in ("recipe", "cluster")}
    for name, command in _COMMANDS.items():
        about, epilog = command.about, command.help.format(command=name, **choices)
        own = commands.add_parser(name, help=about, description=about, epilog=epilog, formatter_class=formatter)
        own.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="the settings")
        own.add_argument(
            "--settings", action="store_true", help="list the settings, or those that match a word after it"
        )
        if command.takes_recipe:
            own.add_argument("--config-dir", metavar="FOLDER", help="your own recipe/ and cluster/; or DINOTRAIN_CONF")
        if name in _SWEPT:
            own.add_argument("-m", "--multirun", action="store_true", help="a job for each value of key=a,b,c")
        if name == "launch":
            own.add_argument("--dry", action="store_true", help="print the plan and the batch script, and stop")
            own.add_argument(
                "--smoke", action="store_true", help="test the nodes with a short job, and measure the days"
            )
        own.set_defaults(name=name)
    return parser
