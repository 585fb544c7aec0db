"""Weights & Biases."""

import math
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinotrain.extensions import Logger
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import write_text

_LONGEST_ALERT = 4000  # characters; wandb takes 4,096


class WandbLogger(Logger):
    def start(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        import wandb

        if not (id_file := RunFolder(run_dir).wandb_id).exists():
            run_dir.mkdir(parents=True, exist_ok=True)
            write_text(id_file, secrets.token_hex(6))
        self._run: Any = wandb.init(
            **settings["wandb"] | {"name": settings["wandb"]["name"] or run_dir.resolve().name},
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",  # the caller of `fit` may have a run of its own
            dir=run_dir,
            config=dict(settings),
            settings=wandb.Settings(console="off", silent=True),
        )
        # Its own step may only rise, whereas a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step} | {name: one if math.isfinite(one) else None for name, one in metrics.items()})

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        import wandb

        self._run.log({"step": step} | {name: wandb.Image(path) for name, path in pictures.items()})

    def alert(self, title: str, text: str) -> None:
        self._run.alert(title, text[:_LONGEST_ALERT], level="WARN")

    def close(self, failed: bool) -> None:
        self._run.finish(int(failed))
