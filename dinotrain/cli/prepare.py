"""Resolves and checks the settings of a job without starting it, so that a sweep can check all its jobs first."""

import gc
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dinotrain.cli.commands import COMMANDS, Command, command_for
from dinotrain.cli.invocation import Invocation
from dinotrain.config.fields import walk
from dinotrain.config.overrides import is_cluster_override, values_given
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError

_ENTRY_MODULE = "dinotrain.cli"  # each rank of a launched command calls its `run_command`


@dataclass(frozen=True)
class PreparedJob:
    run: Callable[[], int]  # returns the exit status
    is_local_launch: bool = False  # `run` then replaces this process, and never returns


def prepare_job(invocation: Invocation) -> PreparedJob:
    if invocation.launched_command is not None:
        return _prepare_launched_command(invocation)
    command = command_for(invocation.name, invocation.arguments)
    settings = _resolve_settings(command, invocation)

    def run() -> int:
        invocation.show_notices()
        if command.needs_torch:
            _import_torch()
        return command.run(settings, invocation) or 0

    is_local_launch = invocation.name == "launch" and settings.cluster.launcher == "local"
    return PreparedJob(run, is_local_launch)


def _prepare_launched_command(invocation: Invocation) -> PreparedJob:
    """For `dinotrain launch COMMAND ...`."""
    all_arguments = invocation.arguments
    name, *arguments = all_arguments
    if name not in COMMANDS:
        raise UserError(f"{name!r} is neither key=value nor a command (there are: {', '.join(COMMANDS)})")
    if COMMANDS[name].settings is Config:
        raise UserError(f"to launch a run, leave out the word {name!r}")
    if invocation.smoke:
        raise UserError(f"--smoke tests a training run, not {name}")
    invocation.arguments = [argument for argument in arguments if not is_cluster_override(argument)]
    settings = _resolve_settings(command_for(name, arguments), invocation)

    from dinotrain.launch.slurm.command import launch_command, site_settings

    def run() -> int:
        invocation.show_notices()
        launch_command(_ENTRY_MODULE, all_arguments, invocation.config_dir, invocation.dry, settings)
        return 0

    cluster = site_settings(all_arguments, invocation.config_dir).cluster
    return PreparedJob(run, is_local_launch=cluster.launcher == "local")


def _resolve_settings(command: Command, invocation: Invocation) -> Any:
    if command.settings is Config:
        return _resolve_run(invocation)
    if not command.takes_other_arguments:
        return invocation.resolve_command(command.settings, invocation.arguments)
    # The command finds the arguments that are not its own settings left in `invocation.arguments`.
    prefixes = tuple(f"{key}=" for key, _, _ in walk(command.settings()))
    overrides = [argument for argument in invocation.arguments if argument.startswith(prefixes)]
    invocation.arguments = [argument for argument in invocation.arguments if argument not in overrides]
    return invocation.resolve_command(command.settings, overrides)


def _resolve_run(invocation: Invocation) -> Config:
    config = invocation.resolve_training(invocation.arguments)
    # Only `plan` and `launch` know the number of ranks in advance.
    if invocation.name in ("plan", "launch") and not values_given(invocation.arguments, "batch.micro"):
        from dinotrain.launch.plan.command import fit_micro_batch

        invocation.notices += fit_micro_batch(config)
    return config


def _import_torch() -> None:
    """Imports PyTorch with the garbage collector off. Its repeated scans would make the import 50% slower."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("torch")
        gc.freeze()
    finally:
        gc.enable()
