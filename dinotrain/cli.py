"""The command line. Heavy imports wait until the settings are known to be good."""

import argparse
import sys
from collections.abc import Sequence

from dinotrain.errors import UserError

_TRAIN_EXAMPLES = """\
examples:
  dinotrain train recipe=demo
  dinotrain train recipe=dinov3_vits16 data.path=photos run.dir=runs/photos run.epochs=100
  torchrun --nproc-per-node 8 -m dinotrain train recipe=dinov3_vitl16 data.path=imagenet/train eval.val=imagenet/val

common settings (--settings lists all):
  recipe=NAME          {recipes}
  data.path=FOLDER     images, flat or nested
  run.dir=FOLDER       where the run is kept; the same command again resumes it
  run.steps=N          or run.epochs=N; warm-ups scale with it
  run.stop_at=N        save and stop there, with the schedules unchanged
  batch.size=N         images in a step
  batch.micro=N        images in a forward pass
  eval.val=FOLDER      class folders to score with k-NN during the run
"""


def main(arguments: Sequence[str] | None = None) -> int:
    options, later_words = _parser().parse_known_args(arguments)
    options.overrides += later_words  # those that follow a flag
    try:
        options.run(options)
    except (UserError, OSError) as error:
        print(f"dinotrain: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("dinotrain: interrupted; the same command resumes from the last checkpoint", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    from dinotrain.config.groups import group_options

    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="dinotrain",
        description="Train DINO, iBOT, DINOv2 and DINOv3 backbones.",
        epilog="example:\n  dinotrain train recipe=demo",
        formatter_class=formatter,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "train a recipe, or resume it if its run folder holds a checkpoint"
    examples = _TRAIN_EXAMPLES.format(recipes=", ".join(group_options("recipe")))
    train = commands.add_parser("train", help=about, description=about, epilog=examples, formatter_class=formatter)
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="the recipe, and changes to it")
    train.add_argument("--settings", action="store_true", help="list every setting, with the recipe's values if given")
    train.set_defaults(run=_train)
    return parser


def _train(options: argparse.Namespace) -> None:
    from dinotrain.config.compose import load_config
    from dinotrain.config.reference import settings_table
    from dinotrain.config.schema import Config

    if options.settings:
        print(settings_table(load_config(options.overrides) if options.overrides else Config()))
        return
    config = load_config(options.overrides)
    from dinotrain.launch.job import run_training

    run_training(config)
