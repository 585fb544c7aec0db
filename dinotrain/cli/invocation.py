"""A parsed command line, and the resolving of its settings."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from dinotrain.config.schema.training import Config
from dinotrain.resolve.notices import show_notices

Settings = TypeVar("Settings")


@dataclass
class Invocation:
    name: str  # of the command
    arguments: list[str]  # all but the flags: overrides, and for some commands run folders or another command
    config_dir: str | None = None
    lists_settings: bool = False
    lists_all: bool = False
    multirun: bool = False
    dry: bool = False
    smoke: bool = False
    notices: list[str] = field(default_factory=list)  # about the settings; they are shown when the command starts

    @property
    def launched_command(self) -> str | None:
        """The word `embed` in `dinotrain launch embed ...`."""
        if self.name == "launch" and self.arguments and "=" not in self.arguments[0]:
            return self.arguments[0]
        return None

    def resolve_training(self, overrides: Sequence[str]) -> Config:
        from dinotrain.resolve.training import training_settings

        config, notices = training_settings(overrides, self.config_dir, is_launched=self.name in ("plan", "launch"))
        self.notices += notices
        return config

    def resolve_command(self, kind: type[Settings], overrides: Sequence[str]) -> Settings:
        from dinotrain.resolve.commands import command_settings

        settings, notices = command_settings(kind, overrides)
        self.notices += notices
        return settings

    def show_notices(self) -> None:
        # The output of `stats` is passed to other commands.
        show_notices(self.notices, sys.stderr if self.name == "stats" else sys.stdout)
        self.notices = []
