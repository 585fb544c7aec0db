"""Sends metrics and alerts to every `Logger`. Each runs in a thread, so that its errors and waits spare training."""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import warning
from dinotrain.plugins.base import Logger
from dinotrain.plugins.selection import active, call_with_leading, in_plugin, instance
from dinotrain.runs.folder import RunFolder
from dinotrain.train.loggers.tensorboard import TensorBoardLogger
from dinotrain.train.loggers.wandb import WandbLogger
from dinotrain.utils.signals import stop_signals_blocked
from dinotrain.utils.url_secrets import without_secrets

_SECONDS_TO_FINISH = 20


@dataclass(frozen=True)
class _LoggerSpec:
    title: str  # for messages
    logger_class: Any
    build: Callable[[], Logger]
    call_context: Callable[[], AbstractContextManager] = nullcontext


class _LoggerThread(threading.Thread):
    """Builds one logger, and makes the queued calls to it until it is closed or fails."""

    def __init__(self, spec: _LoggerSpec, say: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self.spec = spec
        self._say = say
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def call(self, method: str, *arguments: Any) -> None:
        self._calls.put((method, arguments))

    def run(self) -> None:
        try:
            logger = self.spec.build()
            while True:
                method, arguments = self._calls.get()
                with self.spec.call_context():
                    call_with_leading(getattr(logger, method), *arguments)
                if method == "close":
                    return
        except (Exception, SystemExit) as error:
            self._say(warning(f"{self.spec.title} is off for the rest of this job: {error}"))


class Loggers:
    """The loggers that the settings switch on. They start when there is first something to send."""

    def __init__(self, config: Config, folder: RunFolder, say: Callable[[str], None], is_on: bool = True) -> None:
        self.config = config
        self.steps_done = 0
        self._folder = folder
        self._say = say
        self._not_started = _logger_specs(config) if is_on else []
        self._threads: list[_LoggerThread] = []

    def only_for_alerts(self) -> "Loggers":
        """Drop the loggers that send no alerts to anyone. A process that does not train has no use for them."""
        self._not_started = [spec for spec in self._not_started if _sends_alerts(spec.logger_class)]
        return self

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for thread in self._live_threads():
            thread.call("log", step, dict(metrics))  # each gets a copy, which it may change

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        for thread in self._live_threads():
            thread.call("log_pictures", step, dict(pictures))

    def alert(self, title: str, text: str) -> None:
        text = f"{self._folder.path}: {without_secrets(text)}"
        for thread in self._live_threads():
            thread.call("alert", title, text)

    def fail(self, title: str, text: str) -> None:
        """Send a last alert, and wait until it has gone out."""
        self.alert(title, text)
        self.close(failed=True)

    def close(self, failed: bool = False) -> None:
        threads = self._threads
        self._threads = []
        self._not_started = []
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for thread in threads:
            thread.call("close", failed)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                text = (
                    f"{thread.spec.title} has not finished within {_SECONDS_TO_FINISH} s, and may lack the last steps"
                )
                self._say(warning(text))

    def _live_threads(self) -> list[_LoggerThread]:
        """Start the loggers that have not started, and return those that have not failed."""
        while self._not_started:
            thread = _LoggerThread(self._not_started.pop(0), self._say)
            settings = asdict(replace(self.config, cluster=ClusterConfig()))  # the cluster's environment may hold keys
            thread.call("start", self._folder.path, settings, self.steps_done)
            with stop_signals_blocked():
                thread.start()
            self._threads.append(thread)
        return [thread for thread in self._threads if thread.is_alive()]


def _logger_specs(config: Config) -> list[_LoggerSpec]:
    specs = []
    if config.wandb.project is not None:
        specs.append(_LoggerSpec("Weights & Biases", WandbLogger, build=WandbLogger))
    if config.log.tensorboard:
        specs.append(_LoggerSpec("TensorBoard", TensorBoardLogger, build=TensorBoardLogger))
    for plugin in active(config, Logger):
        build = partial(instance, plugin, config.ext[plugin.name])
        specs.append(_LoggerSpec(f"the logger {plugin.name!r}", plugin.cls, build, partial(in_plugin, plugin)))
    return specs


def _sends_alerts(logger_class: Any) -> bool:
    """TensorBoard only writes alerts into its files, and the base class ignores them."""
    return logger_class is not TensorBoardLogger and logger_class.alert is not Logger.alert
