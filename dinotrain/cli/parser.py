"""The parser of the command line. It knows the commands and their flags, and leaves the overrides as text."""

import argparse
from collections.abc import Sequence

from dinotrain import __version__
from dinotrain.cli.commands import COMMANDS, Command
from dinotrain.cli.invocation import Invocation
from dinotrain.config.groups import group_options
from dinotrain.errors import UserError


def parse_arguments(arguments: Sequence[str]) -> Invocation:
    options, after_flags = _build_parser().parse_known_args(arguments)
    invocation = Invocation(**vars(options))
    invocation.arguments += after_flags  # argparse collects only the first run of positional arguments
    if invocation.lists_all and not invocation.lists_settings:
        raise UserError("--all belongs to --settings; give both to list every setting")
    return invocation


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dinotrain",
        description="Train DINO, iBOT, DINOv2 and DINOv3 backbones.",
        epilog="example:\n  dinotrain train recipe=demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dinotrain {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    recipes = ", ".join(group_options("recipe"))
    clusters = ", ".join(group_options("cluster"))
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            epilog=command.help.format(command=name, recipe=recipes, cluster=clusters),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        _add_arguments(subparser, name, command)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, name: str, command: Command) -> None:
    """Each argument is stored under the name of its field in `Invocation`."""
    parser.set_defaults(name=name)
    parser.add_argument("arguments", nargs="*", metavar="KEY=VALUE", help="overrides of the settings")
    parser.add_argument(
        "--settings", dest="lists_settings", action="store_true", help="list the settings, or search them for a word"
    )
    parser.add_argument("--all", dest="lists_all", action="store_true", help="with --settings: also the rare settings")
    if command.takes_recipe:
        parser.add_argument(
            "--config-dir", metavar="FOLDER", help="a folder with your recipe/ and cluster/; default: $DINOTRAIN_CONF"
        )
    if command.sweep_folder_key:
        parser.add_argument("-m", "--multirun", action="store_true", help="run a job for each value of key=a,b,c")
    if name == "launch":
        parser.add_argument("--dry", action="store_true", help="print the plan and the batch script, and stop")
        parser.add_argument(
            "--smoke", action="store_true", help="test the nodes with a short job, which also measures the run's time"
        )
