"""Weights & Biases. It gets the settings and the numbers, and nothing of the images unless asked."""

import math
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinotrain.plugins.base import Logger
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import write_text

_LONGEST_ALERT = 4000  # characters; wandb takes 4,096
_FROM_A_PATH_ON = re.compile(r"\S*/.*", re.DOTALL)


class WandbLogger(Logger):
    def start(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        import wandb

        if not (id_file := RunFolder(run_dir).wandb_id).exists():
            run_dir.mkdir(parents=True, exist_ok=True)
            write_text(id_file, secrets.token_hex(6))
        own = settings["wandb"]
        self._run_dir, self._sends_pictures = run_dir, own["pictures"]
        self._run: Any = wandb.init(
            project=own["project"],
            entity=own["entity"],
            name=own["name"] or run_dir.resolve().name,
            mode=own["mode"],
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",  # the caller of `fit` may have a run of its own
            dir=run_dir,
            config=dict(settings),
            # Its metadata has the command line, and with that a URL's password. Code and a git diff may too.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, disable_git=True, save_code=False),
        )
        # Its own step may only rise, whereas a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step} | {name: one if math.isfinite(one) else None for name, one in metrics.items()})

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        import wandb

        if self._sends_pictures:
            self._run.log({"step": step} | {name: wandb.Image(path) for name, path in pictures.items()})

    def alert(self, title: str, text: str) -> None:
        if title.endswith("failed"):  # an error may name images, and a file's name may be a patient's
            start = f"{self._run_dir}: "
            text = start + _FROM_A_PATH_ON.sub("... (the log has the rest)", text.removeprefix(start))
        self._run.alert(title, text[:_LONGEST_ALERT], level="WARN")

    def close(self, failed: bool) -> None:
        self._run.finish(int(failed))
