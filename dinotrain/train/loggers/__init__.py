"""Where metrics and alerts go. Each `Logger` has a thread, so that neither its errors nor its waits reach training."""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.config.schema.training import Config
from dinotrain.errors import warning
from dinotrain.plugins.base import Logger
from dinotrain.plugins.selection import active, call_with_leading, in_plugin, instance
from dinotrain.runs.folder import RunFolder
from dinotrain.train.loggers.tensorboard import TensorBoardLogger
from dinotrain.train.loggers.wandb import WandbLogger
from dinotrain.utils.signals import deaf_children
from dinotrain.utils.url_secrets import without_secrets

_SECONDS_TO_FINISH = 20


class _Chosen(NamedTuple):
    title: str
    kind: Any
    make: Callable[[], Logger]
    guard: Callable[[], AbstractContextManager] = nullcontext


class Loggers:
    """They start when there is first something to send."""

    def __init__(self, config: Config, folder: RunFolder, say: Callable[[str], None], is_on: bool = True) -> None:
        self.config, self.steps_done, self._folder, self._say = config, 0, folder, say
        self._waiting = _chosen(config) if is_on else []
        self._running: list[tuple[str, threading.Thread, queue.SimpleQueue[tuple[Any, ...]]]] = []

    def only_for_alerts(self) -> "Loggers":
        """For a process that does not train, in which the others have no reason to start."""
        self._waiting = [
            one for one in self._waiting if one.kind.alert is not Logger.alert and one.kind is not TensorBoardLogger
        ]
        return self

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._put("log", step, metrics)

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        self._put("log_pictures", step, pictures)

    def alert(self, title: str, text: str) -> None:
        self._put("alert", title, f"{self._folder.path}: {without_secrets(text)}")

    def fail(self, title: str, text: str) -> None:
        """A last alert. It waits until that is sent."""
        self.alert(title, text)
        self.close(failed=True)

    def close(self, failed: bool = False) -> None:
        running, self._running, self._waiting = self._running, [], []
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        for _, _, messages in running:
            messages.put(("close", failed))
        for title, thread, _ in running:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                self._say(
                    warning(f"{title} has not finished within {_SECONDS_TO_FINISH} s, and may lack the last steps")
                )

    def _put(self, method: str, *arguments: Any) -> None:
        while self._waiting:
            chosen, messages = self._waiting.pop(0), queue.SimpleQueue[tuple[Any, ...]]()
            settings = asdict(replace(self.config, cluster=ClusterConfig()))  # a site's environment may hold keys
            messages.put(("start", self._folder.path, settings, self.steps_done))
            thread = threading.Thread(target=self._serve, args=(chosen, messages), daemon=True)
            with deaf_children():
                thread.start()
            self._running.append((chosen.title, thread, messages))
        for _, thread, messages in self._running:
            if thread.is_alive():
                messages.put((method, *(dict(one) if isinstance(one, Mapping) else one for one in arguments)))

    def _serve(self, chosen: _Chosen, messages: queue.SimpleQueue[tuple[Any, ...]]) -> None:
        try:
            logger, method = chosen.make(), ""
            while method != "close":
                method, *arguments = messages.get()
                with chosen.guard():
                    call_with_leading(getattr(logger, method), *arguments)
        except (Exception, SystemExit) as error:
            self._say(warning(f"{chosen.title} is off for the rest of this job: {error}"))


def _chosen(config: Config) -> list[_Chosen]:
    chosen = [_Chosen("Weights & Biases", WandbLogger, WandbLogger)] * (config.wandb.project is not None)
    chosen += [_Chosen("TensorBoard", TensorBoardLogger, TensorBoardLogger)] * config.log.tensorboard
    for plugin in active(config, Logger):
        make = partial(instance, plugin, config.ext[plugin.name])
        chosen.append(_Chosen(f"the logger {plugin.name!r}", plugin.cls, make, partial(in_plugin, plugin)))
    return chosen
