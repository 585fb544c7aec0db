"""What the user sees: a bar on a terminal, plain lines elsewhere and in the log file."""

import sys
from contextlib import suppress
from pathlib import Path
from types import TracebackType

from tqdm import tqdm

from dinotrain.config.schema.training import Config
from dinotrain.distributed.collectives import is_main
from dinotrain.errors import warning
from dinotrain.objectives.losses import TERMS
from dinotrain.runs.events import Kind, append_event, append_line, kind_of
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.remote import with_urls
from dinotrain.train.loggers import Loggers

_TERMS = ("loss", *TERMS)
_SHOWN = {
    "lr": "lr {:.2e}",
    "images_per_s": "{:.1f} images/s",
    "share_of_peak": "MFU {:.0%}",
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
        self._is_main = is_main()  # a logger's thread may speak after the process group has gone
        self.has_bar = is_main() and sys.stderr.isatty() and not name
        self.bar, self.loggers = tqdm(disable=True), Loggers(config, folder, self.say, is_main())

    def __enter__(self) -> "Console":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.bar.close()
        if isinstance(error, Exception):
            self.fail("Run failed", str(error) or repr(error))
        self.loggers.close()

    def begin(self, config: Config, steps_done: int) -> None:
        """`config` is settled."""
        self.steps, self.loggers.config, self.loggers.steps_done = config.run.steps or 0, config, steps_done
        self.bar = tqdm(total=self.steps, initial=steps_done, unit="step", dynamic_ncols=True, disable=not self.has_bar)

    def fail(self, title: str, cause: str) -> None:
        if is_main() and self.folder.manifest.exists():  # a folder with a log alone would not pass for a run's
            with suppress(OSError):  # a full disk may be the cause
                append_event(self.folder.log, with_urls(f"error: {cause}"), Kind.ERROR)
        self.loggers.fail(title, cause)

    def say(self, line: str, kind: Kind = Kind.NOTE, step: int | None = None) -> None:
        if self._is_main:
            self.show(append_event(self.folder.log, with_urls(line), kind_of(line, kind), step))

    def show(self, line: str) -> None:
        """Without logging it, for the time before the run folder is ready."""
        tqdm.write(self.prefix + line)
        sys.stdout.flush()

    def alert(self, title: str, text: str) -> None:
        """A warning that is worth waking someone for."""
        self.say(warning(text))
        self.loggers.alert(title, text)

    def scores(self, step: int, scores: dict[str, float], pictures: dict[str, Path]) -> None:
        line = f"step {step}: " + ", ".join(_SCORES[name].format(score) for name, score in scores.items())
        self.show(append_line(self.folder.log, line))
        self.loggers.log(step, scores)
        if pictures:
            self.loggers.log_pictures(step, pictures)

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        if not is_main():
            return
        shown = {
            name: name + " {:.4f}" for name in (*_TERMS, *(one for one in metrics if one.startswith("ext/")))
        } | _SHOWN
        figures = (form.format(metrics[name]) for name, form in shown.items() if name in metrics)
        line = append_line(self.folder.log, "  ".join([f"step {step}/{self.steps}", *figures]))
        self.bar.set_postfix_str(f"loss {metrics['loss']:.4f}", refresh=False)
        if not (self.has_bar and sys.stdout.isatty()):
            self.show(line)
        self.loggers.log(step, metrics)
