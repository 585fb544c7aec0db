"""What the user sees: a bar on a terminal, plain lines elsewhere and in the log file."""

import sys
import time
from pathlib import Path

from tqdm import tqdm

from dinotrain.distributed import is_main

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


class Reporter:
    """Only the main rank reports."""

    def __init__(self, log: Path, steps_done: int, steps: int, name: str = "") -> None:
        """`name` tells one of several students from the others, who share the terminal and so get no bar."""
        self.log, self.steps, self.prefix = log, steps, name and f"{name}: "
        self.has_bar = is_main() and sys.stderr.isatty() and not name
        self.bar = tqdm(total=steps, initial=steps_done, unit="step", dynamic_ncols=True, disable=not self.has_bar)

    def say(self, line: str) -> None:
        if is_main():
            self._write(line)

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
        line = line.encode(errors="backslashreplace").decode()  # a file's name need not be valid text
        with self.log.open("a", encoding="utf-8") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n")
        if show:
            tqdm.write(self.prefix + line)
            sys.stdout.flush()
