"""Sends the settings, metrics and alerts to Weights & Biases, and nothing of the images unless the user asks."""

import math
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dinotrain.plugins.base import Logger
from dinotrain.runs.folder import RunFolder
from dinotrain.utils.files import write_text

_MAX_ALERT_LENGTH = 4000  # characters; wandb takes 4,096
_FIRST_PATH_AND_REST = re.compile(r"\S*/.*", re.DOTALL)


class WandbLogger(Logger):
    def start(self, run_dir: Path, settings: Mapping[str, Any], step: int) -> None:
        import wandb

        id_file = RunFolder(run_dir).wandb_id  # a resumed run logs to the same W&B run
        if not id_file.exists():
            run_dir.mkdir(parents=True, exist_ok=True)
            write_text(id_file, secrets.token_hex(6))
        options = settings["wandb"]
        self._run_dir = run_dir
        self._sends_pictures = options["pictures"]
        self._run: Any = wandb.init(
            project=options["project"],
            entity=options["entity"],
            name=options["name"] or run_dir.resolve().name,
            mode=options["mode"],
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",  # the caller of `fit` may have an open W&B run too
            dir=run_dir,
            config=dict(settings),
            # W&B's metadata has the command line, which may hold a URL's password. So may code and a git diff.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, disable_git=True, save_code=False),
        )
        # W&B's built-in step may only rise, whereas a resumed run repeats the steps since its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._run.log({"step": step} | finite)

    def log_pictures(self, step: int, pictures: Mapping[str, Path]) -> None:
        import wandb

        if self._sends_pictures:
            self._run.log({"step": step} | {name: wandb.Image(path) for name, path in pictures.items()})

    def alert(self, title: str, text: str) -> None:
        if title.endswith("failed"):  # an error may name images, and a file's name may be a patient's
            prefix = f"{self._run_dir}: "
            text = prefix + _FIRST_PATH_AND_REST.sub("... (the log has the rest)", text.removeprefix(prefix))
        self._run.alert(title, text[:_MAX_ALERT_LENGTH], level="WARN")

    def close(self, failed: bool) -> None:
        self._run.finish(int(failed))
