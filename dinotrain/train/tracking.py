"""Weights & Biases. It has a thread of its own, so that neither its errors nor its waits reach the training."""

import queue
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dinotrain.config.schema import Config
from dinotrain.distributed import is_main
from dinotrain.runs.files import write_text
from dinotrain.runs.folder import RunFolder
from dinotrain.stopping import deaf_children

Record = Mapping[str, float | Path | None]  # a path is a picture
_SECONDS_TO_FINISH = 20


@contextmanager
def tracking(config: Config, folder: RunFolder, say: Callable[[str], None]) -> Iterator[Callable[[Record], None]]:
    """Yields the function that logs a record."""
    if config.wandb.project is None or not is_main():
        yield lambda record: None
        return
    if not folder.wandb_id.exists():
        write_text(folder.wandb_id, secrets.token_hex(6))
    records: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
    thread = threading.Thread(target=_send, args=(config, folder, records, say), daemon=True)
    with deaf_children():
        thread.start()
    try:
        yield lambda record: records.put(record) if thread.is_alive() else None
    finally:
        records.put(None)
        thread.join(_SECONDS_TO_FINISH)


def _send(
    config: Config, folder: RunFolder, records: queue.SimpleQueue[Record | None], say: Callable[[str], None]
) -> None:
    try:
        import wandb

        settings = wandb.Settings(console="off", silent=True)
        chosen: dict[str, Any] = asdict(config.wandb) | {"name": config.wandb.name or folder.path.resolve().name}
        run = wandb.init(
            **chosen,
            id=folder.wandb_id.read_text().strip(),
            resume="allow",
            dir=folder.path,
            config=asdict(config),
            settings=settings,
        )
        # Its own step may only rise, whereas a resumed run repeats the steps since its checkpoint.
        run.define_metric("*", step_metric="step")
        while (record := records.get()) is not None:
            run.log({name: wandb.Image(str(one)) if isinstance(one, Path) else one for name, one in record.items()})
        run.finish()
    except Exception as error:
        say(f"warning: Weights & Biases is off for the rest of this job: {error}")
