"""Reads the steps' results back from the device, and checks them for skipped updates, spikes and collapse."""

import math
import shlex

import torch
from torch import Tensor

from dinotrain.config.schema.training import Config
from dinotrain.distributed.ranks import is_main
from dinotrain.errors import UserError, warning
from dinotrain.objectives.terms import TERM_NAMES
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import last_records
from dinotrain.train.loggers.console import Console
from dinotrain.train.monitor.spikes import WINDOW, Spikes
from dinotrain.train.start.base import Start

_MAX_UNREAD_STEPS = 10
_COLLAPSED_BELOW = 0.01  # as a share of ln K, which is the most that a target can say about its image
_TERM_OF_HEAD = {"cls": "dino", "patch": "ibot"}


class Health:
    """Results are the same on all ranks, so all ranks reach the same verdict.

    The results may safely be read some steps late, because the step itself skips an update that is not finite.
    """

    def __init__(self, config: Config, folder: RunFolder, console: Console, start: Start) -> None:
        self.config = config
        self.folder = folder
        self.console = console
        self.saved_step = start.steps_done  # of the newest checkpoint, which comes before every unread step
        self._unread: dict[int, dict[str, Tensor]] = {}
        self._skipped_in_a_row = 0
        self._collapsed_since: dict[str, int] = {}  # by head
        self._warned_heads: set[str] = set()

        # A resumed run learns the usual values from its log, unless new data or a new batch size has changed them.
        self._spikes = Spikes(config)
        if is_main() and not {"data", "batch.size"}.intersection(start.changed_keys):
            for record in last_records(folder.metrics, WINDOW):
                self._spikes.judge(record["step"], record)

    def add(self, step: int, results: dict[str, Tensor]) -> None:
        """Keep a step's results, which are still on the device, for the next `read`."""
        self._unread[step] = results

    @property
    def is_due(self) -> bool:
        return len(self._unread) >= _MAX_UNREAD_STEPS

    def read(self) -> dict[str, float]:
        """Check all unread steps, and return the results of the newest. This is the loop's only wait for the device."""
        unread = self._unread
        self._unread = {}
        tensors: list[Tensor] = []
        for results in unread.values():
            tensors += results.values()
        values = iter(torch.stack(tensors).tolist())  # one copy for all steps

        for step, results in unread.items():
            metrics = {name: next(values) for name in results}
            self._check_finite(step, metrics)
            self._check_spike(step, metrics)
            self._check_collapse(step, metrics)
        return metrics

    def _check_finite(self, step: int, metrics: dict[str, float]) -> None:
        if not metrics["skipped"]:
            self._skipped_in_a_row = 0
            return
        self._skipped_in_a_row += 1
        not_finite = [name for name, value in metrics.items() if not math.isfinite(value)]
        # A bad term also spoils the total and the gradients, so those are named only if all terms are finite.
        bad_terms = [name for name in not_finite if name in TERM_NAMES or name.startswith("ext/")]
        names = bad_terms or not_finite or ["a centre"]
        cause = f"{', '.join(names)} not finite at step {step}"
        self.console.say(warning(f"{cause}; the update was skipped"))
        if self._skipped_in_a_row >= self.config.health.max_skips:
            raise UserError(
                f"the run diverged: {cause}, and {self._skipped_in_a_row} updates in a row were skipped. "
                "Its checkpoints are intact; try a lower schedule.lr.peak"
            )

    def _check_spike(self, step: int, metrics: dict[str, float]) -> None:
        if not is_main() or metrics["skipped"]:
            return
        spike = self._spikes.judge(step, metrics)
        if not spike:
            return
        overrides = f"run.skip=[{step},{step}]"
        if self.saved_step:
            self.folder.mark_before_spike(self.saved_step)
            overrides = shlex.join([f"run.from={self.folder.checkpoint_path(self.saved_step)}", overrides])
        self.console.alert("Spike", f"spike at step {step}: {spike}. A new run.dir with {overrides} avoids its batch")

    def _check_collapse(self, step: int, metrics: dict[str, float]) -> None:
        schedules = self.config.schedule
        if step <= max(schedules.lr.warmup.steps or 0, schedules.freeze.steps or 0):
            return  # a healthy run starts out with uniform targets too
        heads = {"cls": self.config.heads.cls, "patch": self.config.heads.for_patches}
        for head, spec in heads.items():
            is_measured = f"target_information_{head}" in metrics  # only on steps with diagnostics
            # The iBOT term is 0 if no patch was masked.
            if spec is not None and is_measured and metrics[_TERM_OF_HEAD[head]] > 0:
                self._check_head(step, head, spec.prototypes, metrics)

    def _check_head(self, step: int, head: str, prototypes: int, metrics: dict[str, float]) -> None:
        """Alert once if the head's targets have said almost nothing for `health.collapse_steps` steps."""
        max_entropy = math.log(prototypes)
        if metrics[f"target_information_{head}"] >= _COLLAPSED_BELOW * max_entropy:
            self._collapsed_since.pop(head, None)
            self._warned_heads.discard(head)
            return
        since = self._collapsed_since.setdefault(head, step)
        if step - since < self.config.health.collapse_steps or head in self._warned_heads:
            return

        self._warned_heads.add(head)
        entropy = metrics[f"teacher_entropy_{head}"]
        is_uniform = entropy > max_entropy / 2
        symptom = "uniform" if is_uniform else "on the same few prototypes"
        direction = "lower" if is_uniform else "higher"
        self.console.alert(
            "Collapse",
            f"the {head} head has collapsed: since step {since} its targets are {symptom} for all "
            f"images (entropy {entropy:.2f}, ln K = {max_entropy:.2f}). Try a lower schedule.lr.peak, a {direction} "
            "schedule.temperature.peak or a larger batch.size",
        )
