"""The command line. Heavy imports wait until the settings are known to be good."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.cli import help as cli_help
from dinotrain.config.checks import check_path
from dinotrain.config.cluster import is_cluster_word
from dinotrain.config.curation import CurateSettings
from dinotrain.config.fields import walk
from dinotrain.config.groups import group_options
from dinotrain.config.inference import EmbedSettings, EvalSettings, PictureSettings, ReportSettings
from dinotrain.config.reference import markdown_reference, settings_table
from dinotrain.config.schema import Config, HealthConfig
from dinotrain.config.tools import (
    BatchPictureSettings,
    ExportSettings,
    IndexSettings,
    NoSettings,
    PackSettings,
    StatsSettings,
)
from dinotrain.errors import UserError, is_out_of_memory
from dinotrain.runs.remote import with_urls
from dinotrain.utils.open_files import raise_open_file_limit
from dinotrain.utils.signals import RESUMABLE
from dinotrain.utils.stalls import watching_alone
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
        comfort = "; the same command goes on from what was saved" * ((arguments or sys.argv[1:])[0] in RESUMABLE)
        print(f"dinotrain: interrupted{comfort}", file=sys.stderr)
        return 130


def run_command(arguments: Sequence[str] | None) -> int:
    raise_open_file_limit()
    options, later_words = _parser().parse_known_args(arguments)
    options.overrides += later_words  # those that follow a flag
    options.notices = []
    if options.settings:
        return _list_settings(options)
    if options.name == "launch" and options.overrides and "=" not in options.overrides[0]:
        return _launch_command(options)
    command = _command_for(options.name, options.overrides)
    settings = _settings(command, options)
    _show_notices(options)
    return command.run(settings, options) or 0


def _show_notices(options: argparse.Namespace) -> None:
    stream = sys.stderr if options.name == "stats" else sys.stdout  # what `stats` prints goes into other commands
    for notice in options.notices if os.environ.get("RANK", "0") == "0" else ():
        print(f"notice: {notice}", file=stream, flush=True)
    options.notices = []


def _list_settings(options: argparse.Namespace) -> int:
    name, words = options.name, options.overrides
    if name == "launch" and words and words[0] in _COMMANDS:
        name, *words = words
    kind = _command_for(name, words).settings
    search, typed = [word for word in words if "=" not in word], [word for word in words if "=" in word]
    settings = _load(Config, typed, options) if kind is Config and typed else kind()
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
    if command.settings in (BatchPictureSettings, ReportSettings, NoSettings):
        keys = {key for key, _, _ in walk(command.settings())}
        own = [word for word in own if "=" in word and word.partition("=")[0] in keys]
        options.overrides = [word for word in options.overrides if word not in own]
    return _load(command.settings, own, options)


def _load(kind: type, words: Sequence[str], options: argparse.Namespace) -> Any:
    from dinotrain.config.compose import load_config, load_settings
    from dinotrain.config.unused import without_effect
    from dinotrain.config.words import repeats
    from dinotrain.launch.stored import stored_settings

    if kind is not Config:
        # A second input reads as one more. But `curate` is made to be run again with other settings appended.
        replaceable = ("out", "model") if kind is CurateSettings else ("out",)
        inputs = [key for key, _, rule in walk(kind()) if rule.is_path and key not in replaceable]
        options.notices += repeats(words, kind(), only_once=inputs)
        return load_settings(kind, words)
    options.notices += repeats(words, Config(), only_once=["model"])
    is_launched = options.name in ("plan", "launch")
    find = partial(stored_settings, notices=options.notices, with_cluster=is_launched)
    timeouts = [
        word.partition("=")[2] for word in words if re.fullmatch(r"health\.timeout_s=[1-9][0-9]{0,8}(\.[0-9]*)?", word)
    ]
    with watching_alone(float(timeouts[-1]) if timeouts else HealthConfig().timeout_s):  # it looks at every path
        config = load_config(words, options.config_dir, _inherit, find)
    if is_launched and not options.settings and not any(word.lstrip("+").startswith("batch.micro=") for word in words):
        from dinotrain.launch.plan import fit_micro_batch

        options.notices += fit_micro_batch(config)
    options.notices += without_effect(config, words, is_launched)
    return config


def _inherit(config: Config, typed: Collection[str]) -> dict[str, Any]:
    if not (config.init.weights or config.distill.teacher or config.run.from_):
        return {}
    from dinotrain.launch.inherit import inherited_settings

    return inherited_settings(config, typed)


def _train(config: Config, options: argparse.Namespace) -> int:
    from dinotrain.train.job import run_training

    if config.cluster.nodes > 1 and "WORLD_SIZE" not in os.environ:
        print("dinotrain: `train` runs here, in one process; cluster.nodes is for `launch`", file=sys.stderr)
    stop = run_training(config)
    return 128 + stop if stop else 0


def _plan(config: Config, options: argparse.Namespace) -> None:
    from dinotrain.launch.plan import make_plan

    print(make_plan(config))


def _launch(config: Config, options: argparse.Namespace) -> None:
    from dinotrain.launch.submit import launch

    folder = ["--config-dir", options.config_dir] if options.config_dir else []
    launch(config, [*folder, *options.overrides], options.dry, options.smoke)


def _launch_command(options: argparse.Namespace) -> int:
    name, *words = every = options.overrides
    if name not in _COMMANDS:
        raise UserError(f"{name!r} is neither key=value nor a command (there are: {', '.join(_COMMANDS)})")
    if _COMMANDS[name].settings is Config:
        raise UserError(f"to launch a run, leave out the word {name!r}")
    if options.smoke:
        raise UserError(f"--smoke tests a training run, not {name}")
    options.overrides = [word for word in words if not is_cluster_word(word)]
    settings = _settings(_command_for(name, words), options)
    _show_notices(options)
    from dinotrain.launch.command import launch_command

    launch_command(__name__, every, options.config_dir, options.dry, settings)
    return 0


def _status(settings: NoSettings, options: argparse.Namespace) -> None:
    from dinotrain.launch.status import status

    print(*map(status, _named_runs(options)), sep="\n\n")


def _stop(settings: NoSettings, options: argparse.Namespace) -> None:
    from dinotrain.launch.status import stop

    for run in _named_runs(options):
        for line in stop(run):
            print(line, flush=True)


def _named_runs(options: argparse.Namespace) -> list[str]:
    if not options.overrides:
        raise UserError(f"name one or more run folders, as in: dinotrain {options.name} runs/demo")
    from dinotrain.config.words import unquoted

    runs = [unquoted(re.sub(r"^(run|run\.dir|model)=", "", word)) for word in options.overrides]
    for run in runs:
        check_path("the run folder ", run, takes_url=True)
        if re.match(r"[\w.]+=", run) and not Path(run).exists():
            raise UserError(f"{run} is neither a run folder nor a setting of {options.name}; --settings lists those")
    return runs


def _pack(settings: PackSettings, options: argparse.Namespace) -> None:
    from dinotrain.data.pack import pack

    print(pack(settings))


def _index(settings: IndexSettings, options: argparse.Namespace) -> None:
    from dinotrain.data.shards.index import Indexing
    from dinotrain.data.sources import open_source

    source = open_source(settings.data.path, "data.path", settings.data, Indexing(anew=True, workers=settings.workers))
    print(*source.notices, f"{len(source):,} images in {len(source.classes):,} classes", sep="\n")


def _stats(settings: StatsSettings, options: argparse.Namespace) -> None:
    from dinotrain.data.statistics import estimate_settings

    words, notices = estimate_settings(settings)
    print(*notices, sep="\n", file=sys.stderr)
    print(*words)


def _embed(settings: EmbedSettings, options: argparse.Namespace) -> None:
    from dinotrain.eval.embed import embed

    embed(settings)


def _eval(settings: EvalSettings, options: argparse.Namespace) -> None:
    from dinotrain.eval.evaluate import evaluate

    evaluate(settings)


def _curate(settings: CurateSettings, options: argparse.Namespace) -> None:
    from dinotrain.curate.command import curate

    curate(settings)


def _report(settings: ReportSettings, options: argparse.Namespace) -> None:
    from dinotrain.eval.report import write_report

    print(f"wrote {write_report(_named_runs(options), settings.out)}")


def _visualize(settings: PictureSettings, options: argparse.Namespace) -> None:
    from dinotrain.eval.pictures.command import visualize

    visualize(settings)


def _draw_batch(settings: BatchPictureSettings, options: argparse.Namespace) -> None:
    config = _load(Config, options.overrides, options)
    _show_notices(options)
    from dinotrain.eval.pictures.batch import write_batch_picture

    print(f"wrote {write_batch_picture(config, settings)}")


def _export(settings: ExportSettings, options: argparse.Namespace) -> None:
    from dinotrain.weights.export import export

    print(*export(settings), sep="\n")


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
}
_BATCH_PICTURE = _COMMANDS["visualize"]._replace(run=_draw_batch, settings=BatchPictureSettings)


def settings_page() -> str:
    """The text of docs/settings.md."""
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
        if name == "launch":
            own.add_argument("--dry", action="store_true", help="print the plan and the batch script, and stop")
            own.add_argument(
                "--smoke", action="store_true", help="test the nodes with a short job, and measure the days"
            )
        own.set_defaults(name=name)
    return parser
