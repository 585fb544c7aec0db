"""The commands that take a recipe: `train`, `plan`, `launch` and `visualize task=batch`."""

import os
import sys

from dinotrain.cli.invocation import Invocation
from dinotrain.config.schema.tools import BatchPictureSettings
from dinotrain.config.schema.training import Config


def run_train(config: Config, invocation: Invocation) -> int:
    from dinotrain.train.setup import run_training

    if config.cluster.nodes > 1 and "WORLD_SIZE" not in os.environ:
        print("dinotrain: `train` runs here, in one process; cluster.nodes is for `launch`", file=sys.stderr)
    stop_signal = run_training(config)
    return 128 + stop_signal if stop_signal else 0


def run_plan(config: Config, invocation: Invocation) -> None:
    from dinotrain.launch.plan.command import make_plan

    print(make_plan(config))


def run_launch(config: Config, invocation: Invocation) -> None:
    from dinotrain.launch.slurm.submit import launch

    flags = ["--config-dir", invocation.config_dir] if invocation.config_dir else []
    launch(config, [*flags, *invocation.arguments], invocation.dry, invocation.smoke)


def run_visualize_batch(settings: BatchPictureSettings, invocation: Invocation) -> None:
    config = invocation.resolve_training(invocation.arguments)
    invocation.show_notices()
    from dinotrain.report.pictures.batch import write_batch_picture

    print(f"wrote {write_batch_picture(config, settings)}")
