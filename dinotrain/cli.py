"""The command line. Heavy imports wait until the settings are known to be good."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dinotrain.config.groups import group_options
from dinotrain.config.schema import Config
from dinotrain.errors import UserError

_TRAIN_HELP = """\
examples:
  dinotrain train recipe=demo
  dinotrain train recipe=dinov3_vits16 data.path=photos run.dir=runs/photos run.epochs=100
  torchrun --nproc-per-node 8 -m dinotrain train recipe=dinov3_vitl16 data.path=imagenet/train eval.val=imagenet/val

common settings (--settings lists all):
  recipe=NAME          {recipe}
  data.path=FOLDER     images, flat or nested
  run.dir=FOLDER       where the run is kept; the same command again resumes it
  run.steps=N          or run.epochs=N; warm-ups scale with it
  run.stop_at=N        save and stop there, with the schedules unchanged
  batch.size=N         images in a step
  batch.micro=N        images in a forward pass
  eval.val=FOLDER      class folders to score with k-NN during the run
"""
_CLUSTER_HELP = """\
examples:
  dinotrain {command} recipe=dinov3_7b cluster.nodes=32 data.path=/data/images
  dinotrain {command} recipe=dinov3_vitl16 cluster=a100 cluster.nodes=4 cluster.partition=gpu
  dinotrain {command} --config-dir ~/dinotrain-conf recipe=my_recipe cluster=my_site

common settings, beside those of `train` (--settings lists all):
  cluster=NAME         {cluster}, or a profile of your own
  cluster.nodes=N      also cluster.partition, cluster.account, cluster.qos and cluster.hours
"""


def main(arguments: Sequence[str] | None = None) -> int:
    options, later_words = _parser().parse_known_args(arguments)
    options.overrides += later_words  # those that follow a flag
    try:
        from dinotrain.config.compose import load_config
        from dinotrain.config.reference import settings_table

        if options.settings:
            print(settings_table(load_config(options.overrides, options.config_dir) if options.overrides else Config()))
            return 0
        return options.run(load_config(options.overrides, options.config_dir), options) or 0
    except (UserError, OSError) as error:
        print(f"dinotrain: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("dinotrain: interrupted; the same command goes on from what was saved", file=sys.stderr)
        return 130


def _train(config: Config, options: argparse.Namespace) -> int:
    from dinotrain.launch.job import run_training

    stop = run_training(config)
    return 128 + stop if stop else 0


def _plan(config: Config, options: argparse.Namespace) -> None:
    from dinotrain.launch.plan import make_plan

    print(make_plan(config))


def _launch(config: Config, options: argparse.Namespace) -> None:
    from dinotrain.launch.submit import launch

    folder = ["--config-dir", options.config_dir] if options.config_dir else []
    launch(config, [*folder, *options.overrides], options.dry)


class _Command(NamedTuple):
    run: Callable[[Config, argparse.Namespace], int | None]
    about: str
    help: str


_COMMANDS = {
    "train": _Command(_train, "train a recipe, or resume it if its run folder holds a checkpoint", _TRAIN_HELP),
    "plan": _Command(_plan, "show a job's batch, memory and time; needs no GPU", _CLUSTER_HELP),
    "launch": _Command(_launch, "check a job and submit it to SLURM", _CLUSTER_HELP),
}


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
    for name, (run, about, text) in _COMMANDS.items():
        epilog = text.format(command=name, **choices)
        command = commands.add_parser(name, help=about, description=about, epilog=epilog, formatter_class=formatter)
        command.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="the recipe, and changes to it")
        command.add_argument("--settings", action="store_true", help="list every setting, with its value and meaning")
        command.add_argument("--config-dir", metavar="FOLDER", help="your own recipe/ and cluster/; or DINOTRAIN_CONF")
        if name == "launch":
            command.add_argument("--dry", action="store_true", help="print the plan and the batch script, and stop")
        command.set_defaults(run=run)
    return parser
