"""What the user sees: a progress bar on a terminal, and plain lines elsewhere and in the log file."""

import sys
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from tqdm import tqdm

from dinotrain.config.schema.training import Config
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import warning
from dinotrain.objectives.terms import TERM_NAMES
from dinotrain.runs.events import Kind, append_event, append_line, kind_of
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import with_urls
from dinotrain.train.loggers.dispatch import Loggers

# The metrics that a step's line shows after its losses.
_METRIC_FORMATS = {
    "lr": "lr {:.2e}",
    "images_per_s": "{:.1f} images/s",
    "share_of_peak": "MFU {:.0%}",
    "data_wait_s": "data {:.2f} s",
    "peak_memory_mib": "{:.0f} MiB",
}
_SCORE_FORMATS = {
    "score": "score {:.2f}%",
    "knn": "raw k-NN {:.2f}%",
    "dense_miou": "dense probe {:.2f}%",
    "cls_patch_similarity": "CLS to patch {:.3f}",
    "patch_locality": "locality {:.3f}",
}


class Console:
    """Only the main rank reports. An error that leaves the console's `with` block is logged and sent as an alert."""

    def __init__(self, config: Config, folder: RunFolder, student_name: str = "") -> None:
        """Several students share the terminal, so their lines begin with `student_name`, and they get no bar."""
        self.folder = folder
        self._is_main = is_main()  # stored, because a logger's thread may call `say` after the process group has gone
        self._prefix = f"{student_name}: " if student_name else ""
        self._has_bar = self._is_main and sys.stderr.isatty() and not student_name
        self._total_steps = 0
        self.bar = tqdm(disable=True)
        self._loggers = Loggers(config, folder, self.say, is_on=self._is_main)

    def __enter__(self) -> "Console":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.bar.close()
        if isinstance(error, Exception):
            self.fail("Run failed", str(error) or repr(error))
        self._loggers.close()

    def begin(self, config: Config, steps_done: int) -> None:
        """Open the progress bar, and give the loggers the final `config`, whose lengths are resolved to steps."""
        self._total_steps = config.run.steps or 0
        self._loggers.config = config
        self._loggers.steps_done = steps_done
        self.bar = tqdm(
            total=self._total_steps, initial=steps_done, unit="step", dynamic_ncols=True, disable=not self._has_bar
        )

    def say(self, line: str, kind: Kind = Kind.NOTE, step: int | None = None) -> None:
        """Show a line, and add it to the log and the events."""
        if self._is_main:
            self.show(append_event(self.folder.log, with_urls(line), kind_of(line, kind), step))

    def show(self, line: str) -> None:
        """Show a line without logging it, as is needed before the run folder is ready."""
        tqdm.write(self._prefix + line)
        sys.stdout.flush()

    def alert(self, title: str, text: str) -> None:
        """Say a warning that is urgent enough for the loggers to notify someone."""
        self.say(warning(text))
        self._loggers.alert(title, text)

    def fail(self, title: str, cause: str) -> None:
        """Log the error that ends the run, send it as an alert, and close the loggers."""
        # A folder with only a log would not be recognised as a run's folder when the user tries again.
        if is_main() and self.folder.manifest.exists():
            with suppress(OSError):  # a full disk may be the cause
                append_event(self.folder.log, with_urls(f"error: {cause}"), Kind.ERROR)
        self._loggers.fail(title, cause)

    def scores(self, step: int, scores: dict[str, float], pictures: dict[str, Path]) -> None:
        figures = [template.format(scores[name]) for name, template in _SCORE_FORMATS.items() if name in scores]
        self.show(append_line(self.folder.log, f"step {step}: {', '.join(figures)}"))
        self._loggers.log(step, scores)
        if pictures:
            self._loggers.log_pictures(step, pictures)

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        if not self._is_main:
            return
        line = append_line(self.folder.log, "  ".join([f"step {step}/{self._total_steps}", *_format_metrics(metrics)]))
        self.bar.set_postfix_str(f"loss {metrics['loss']:.4f}", refresh=False)
        bar_replaces_line = self._has_bar and sys.stdout.isatty()
        if not bar_replaces_line:
            self.show(line)
        self._loggers.log(step, metrics)


def _format_metrics(metrics: dict[str, float]) -> list[str]:
    losses = [name for name in ("loss", *TERM_NAMES) if name in metrics]
    losses += [name for name in metrics if name.startswith("ext/")]
    figures = [f"{name} {metrics[name]:.4f}" for name in losses]
    figures += [template.format(metrics[name]) for name, template in _METRIC_FORMATS.items() if name in metrics]
    return figures
