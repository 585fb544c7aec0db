"""Weights & Biases. It has a thread of its own, so that neither its errors nor its waits reach the training."""

import queue
import secrets
import threading
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from dinotrain.config.cluster import ClusterConfig
from dinotrain.config.schema import Config
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import write_text
from dinotrain.utils.signals import deaf_children

Record = Mapping[str, float | Path | None]  # a path is a picture
_SECONDS_TO_FINISH = 20
_LONGEST_ALERT = 4000  # characters; wandb takes 4,096


class _Alert(NamedTuple):
    title: str
    text: str


class Tracker:
    """It connects when it first has something to send."""

    def __init__(self, config: Config, folder: RunFolder, say: Callable[[str], None], is_on: bool = True) -> None:
        self.config, self.folder, self.say = config, folder, say
        self._is_on = is_on and config.wandb.project is not None
        self._messages: queue.SimpleQueue[Record | _Alert | int] = queue.SimpleQueue()  # a number is the exit code
        self._thread: threading.Thread | None = None

    def log(self, record: Record) -> None:
        self._put(record)

    def alert(self, title: str, text: str) -> None:
        self._put(_Alert(title, f"{self.folder.path}: {text}"[:_LONGEST_ALERT]))

    def fail(self, title: str, text: str) -> None:
        """A last alert. It waits until that is sent."""
        self.alert(title, text)
        self.finish(1)

    def _put(self, message: Record | _Alert) -> None:
        if self._is_on and self._thread is None:
            self._thread = threading.Thread(target=self._send, daemon=True)
            with deaf_children():
                self._thread.start()
        if self._thread and self._thread.is_alive():
            self._messages.put(message)

    def finish(self, exit_code: int = 0) -> None:
        if self._is_on and self._thread:
            self._messages.put(exit_code)
            self._thread.join(_SECONDS_TO_FINISH)
        self._is_on = False

    def _send(self) -> None:
        try:
            import wandb

            run = self._connect(wandb)
            while not isinstance(message := self._messages.get(), int):
                if isinstance(message, _Alert):
                    run.alert(*message, level="WARN")
                else:
                    run.log({key: wandb.Image(one) if isinstance(one, Path) else one for key, one in message.items()})
            run.finish(message)
        except Exception as error:
            self.say(f"warning: Weights & Biases is off for the rest of this job: {error}")

    def _connect(self, wandb: Any) -> Any:
        config, folder = self.config, self.folder
        if not folder.wandb_id.exists():
            folder.path.mkdir(parents=True, exist_ok=True)
            write_text(folder.wandb_id, secrets.token_hex(6))
        run = wandb.init(
            **asdict(config.wandb) | {"name": config.wandb.name or folder.path.resolve().name},
            id=folder.wandb_id.read_text().strip(),
            resume="allow",
            dir=folder.path,
            config=asdict(replace(config, cluster=ClusterConfig())),  # a site's environment may hold keys
            settings=wandb.Settings(console="off", silent=True),
        )
        # Its own step may only rise, whereas a resumed run repeats the steps since its checkpoint.
        run.define_metric("*", step_metric="step")
        return run
