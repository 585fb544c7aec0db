"""What the user sees: a bar on a terminal, plain lines elsewhere and in the log file."""

import sys
from contextlib import suppress
from types import TracebackType

from tqdm import tqdm

from dinotrain.config.schema import Config
from dinotrain.distributed import is_main
from dinotrain.runs.events import append_line
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import with_urls
from dinotrain.train.loggers.wandb import Tracker

_SHOWN = {
    **{term: term + " {:.4f}" for term in ("loss", "dino", "ibot", "koleo", "gram")},
    "lr": "lr {:.2e}",
    "images_per_s": "{:.1f} images/s",
    "share_of_peak": "{:.0%} of peak",
    "data_wait_s": "data {:.2f} s",
    "peak_memory_mib": "{:.0f} MiB",
}
_SCORES = {
    "knn": "k-NN {:.2f}%",
    "dense_miou": "dense probe {:.2f}%",
    "cls_patch_similarity": "CLS to patch {:.3f}",
    "patch_locality": "locality {:.3f}",
}


class Console:
    """Only the main rank reports. An error that leaves its `with` block is logged, and raises an alert."""

    def __init__(self, config: Config, folder: RunFolder, name: str = "") -> None:
        """`name` tells one of several students from the others, who share the terminal and so get no bar."""
        self.folder, self.prefix, self.steps = folder, name and f"{name}: ", 0
        self.has_bar = is_main() and sys.stderr.isatty() and not name
        self.bar, self.tracker = tqdm(disable=True), Tracker(config, folder, self.say, is_main())

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.bar.close()
        if isinstance(error, Exception):
            self.fail("Run failed", str(error) or repr(error))
        self.tracker.finish()

    def begin(self, config: Config, steps_done: int) -> None:
        """`config` is settled."""
        self.steps, self.tracker.config = config.run.steps or 0, config
        self.bar = tqdm(total=self.steps, initial=steps_done, unit="step", dynamic_ncols=True, disable=not self.has_bar)

    def fail(self, title: str, cause: str) -> None:
        if is_main() and self.folder.manifest.exists():  # a folder with a log alone would not pass for a run's
            with suppress(OSError):  # a full disk may be the cause
                self._write(f"error: {cause}", show=False)
        self.tracker.fail(title, cause)

    def say(self, line: str) -> None:
        if is_main():
            self._write(line)

    def show(self, line: str) -> None:
        """Without logging it, for the time before the run folder is ready."""
        tqdm.write(self.prefix + line)
        sys.stdout.flush()

    def alert(self, title: str, text: str) -> None:
        """A warning that is worth waking someone for."""
        self.say(f"warning: {text}")
        self.tracker.alert(title, text)

    def scores(self, step: int, scores: dict[str, float]) -> None:
        self.say(f"step {step}: " + ", ".join(_SCORES[name].format(score) for name, score in scores.items()))

    def metrics(self, record: dict[str, float]) -> None:
        if not is_main():
            return
        figures = (form.format(record[name]) for name, form in _SHOWN.items() if name in record)
        line = "  ".join([f"step {record['step']}/{self.steps}", *figures])
        self.bar.set_postfix_str(f"loss {record['loss']:.4f}", refresh=False)
        self._write(line, show=not (self.has_bar and sys.stdout.isatty()))

    def _write(self, line: str, show: bool = True) -> None:
        line = append_line(self.folder.log, with_urls(line))
        if show:
            self.show(line)
