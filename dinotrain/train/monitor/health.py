"""Reads the steps' results back from the device, and judges them: skipped updates, spikes, divergence and collapse."""

import math
import shlex

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.distributed.collectives import is_main
from dinotrain.errors import UserError, warning
from dinotrain.objectives.losses import TERMS
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import last_records
from dinotrain.train.loggers.console import Console
from dinotrain.train.monitor.spikes import WINDOW, Spikes
from dinotrain.train.start.base import Start

_MAX_UNREAD_STEPS = 10
_COLLAPSED_BELOW = 0.01  # of ln K, the most that a target can say about its image
_HEAD_TERMS = {"cls": "dino", "patch": "ibot"}


class Health:
    """Results are the same on all ranks, so all reach the same verdict. A read may come some steps late, because the
    device itself skips a broken update."""

    def __init__(self, config: Config, folder: RunFolder, console: Console, start: Start) -> None:
        self.config, self.folder, self.console = config, folder, console
        self.saved_step = start.steps_done  # of the newest checkpoint, which comes before every unread step
        self._spikes = Spikes(config)
        is_comparable = is_main() and not {"data", "batch.size"}.intersection(start.changed_keys)
        for record in last_records(folder.metrics, WINDOW) if is_comparable else []:  # or a restart would begin blind
            self._spikes.judge(record["step"], record)
        self._unread: dict[int, dict[str, Tensor]] = {}
        self._skipped_in_a_row = 0
        self._collapsed_since: dict[str, int] = {}
        self._warned: set[str] = set()

    def note(self, step: int, results: dict[str, Tensor]) -> None:
        self._unread[step] = results

    @property
    def is_due(self) -> bool:
        return len(self._unread) >= _MAX_UNREAD_STEPS

    def read(self) -> dict[str, float]:
        """The loop's one wait for the device. Returns the results of the newest step."""
        unread, self._unread = self._unread, {}
        values = iter(torch.stack([value for results in unread.values() for value in results.values()]).tolist())
        for step, results in unread.items():
            numbers = {name: next(values) for name in results}
            self._check_finite(step, numbers)
            self._check_spike(step, numbers)
            self._check_collapse(step, numbers)
        return numbers

    def _check_finite(self, step: int, numbers: dict[str, float]) -> None:
        if not numbers["skipped"]:
            self._skipped_in_a_row = 0
            return
        self._skipped_in_a_row += 1
        broken = [name for name, number in numbers.items() if not math.isfinite(number)]
        # A broken term breaks the total and the gradients with it, so those are named only if it is they alone.
        terms = [name for name in broken if name in TERMS or name.startswith("ext/")]
        cause = f"{', '.join(terms or broken or ['a centre'])} not finite at step {step}"
        self.console.say(warning(f"{cause}; the update was skipped"))
        if self._skipped_in_a_row >= self.config.health.max_skips:
            raise UserError(
                f"the run diverged: {cause}, and {self._skipped_in_a_row} updates in a row were skipped. "
                "Its checkpoints are intact; try a lower schedule.lr.peak"
            )

    def _check_spike(self, step: int, numbers: dict[str, float]) -> None:
        if not is_main() or numbers["skipped"] or not (spike := self._spikes.judge(step, numbers)):
            return
        remedy = f"run.skip=[{step},{step}]"
        if self.saved_step:
            self.folder.mark_before_spike(self.saved_step)
            remedy = shlex.join([f"run.from={self.folder.checkpoint_path(self.saved_step)}", remedy])
        self.console.alert("Spike", f"spike at step {step}: {spike}. A new run.dir with {remedy} avoids its batch")

    def _check_collapse(self, step: int, numbers: dict[str, float]) -> None:
        schedule = self.config.schedule
        if step <= max(schedule.lr.warmup.steps or 0, schedule.freeze.steps or 0):
            return  # a healthy run starts out with uniform targets too
        for name, head in {"cls": self.config.heads.cls, "patch": self.config.heads.for_patches}.items():
            information, entropy = numbers.get(f"target_information_{name}"), numbers.get(f"teacher_entropy_{name}")
            if head is None or information is None or entropy is None or not numbers[_HEAD_TERMS[name]] > 0:
                continue  # not measured at this step, or no patch was masked
            most = math.log(head.prototypes)
            if information >= _COLLAPSED_BELOW * most:
                self._collapsed_since.pop(name, None)
                self._warned.discard(name)
                continue
            since = self._collapsed_since.setdefault(name, step)
            if step - since >= self.config.health.collapse_steps and name not in self._warned:
                self._warned.add(name)
                kind, remedy = ("uniform", "lower") if entropy > most / 2 else ("on the same few prototypes", "higher")
                self.console.alert(
                    "Collapse",
                    f"the {name} head has collapsed: since step {since} its targets are {kind} for all "
                    f"images (entropy {entropy:.2f}, ln K = {most:.2f}). Try a lower schedule.lr.peak, a {remedy} "
                    "schedule.temperature.peak or a larger batch.size",
                )
