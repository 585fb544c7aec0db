"""Writes metrics, pictures and alerts as TensorBoard files in the run folder."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.plugins.base import Logger
from dinotrain.runs.folder import RunFolder


def require_tensorboard(config: Config) -> None:
    if config.log.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UserError("log.tensorboard=true needs the package's `tensorboard` extra: pip install tensorboard")


class TensorBoardLogger(Logger):
    def start(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides what an earlier job logged from `purge_step` on, which this job will log again.
        purge_step = step + 1 if step else 0
        self._writer = SummaryWriter(str(RunFolder(run_dir).tensorboard), purge_step=purge_step, flush_secs=30)
        self._step = step

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._step = step
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        import numpy as np
        from PIL import Image

        for name, path in pictures.items():
            with Image.open(path) as picture:
                self._writer.add_image(name, np.asarray(picture.convert("RGB")), step, dataformats="HWC")

    def alert(self, title: str, text: str) -> None:
        self._writer.add_text(f"alerts/{title}", text, self._step)

    def close(self, failed: bool) -> None:
        self._writer.close()
