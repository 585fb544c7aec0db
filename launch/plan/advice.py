"""Finds overrides that make a job fit its ranks and their memory. Each is estimated to fit before it is suggested."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import yaml

from dinotrain.config.fields import assign
from dinotrain.config.network import NetworkSpec
from dinotrain.config.ranks import divisors
from dinotrain.config.schema.training import Config
from dinotrain.config.validate import check
from dinotrain.errors import UserError
from dinotrain.launch.plan.hardware import planned_gpu_info, ranks_per_node, requested_world
from dinotrain.train.distill.student_groups import plan_student_groups
from dinotrain.train.infra.memory import MemoryEstimate
from dinotrain.train.infra.out_of_memory import memory_saving_overrides

_MAX_NODES = 1024
Overrides = list[str]


@dataclass(frozen=True)
class Adviser:
    config: Config
    frozen_teacher: NetworkSpec | None = None
    has_begun: bool = False  # whether the run has a checkpoint, so that changing its result needs consent

    def fits(self, overrides: Overrides) -> bool:
        """Whether, with these overrides, the job is valid, its ranks can share the batch, and it fits in memory."""
        config = self._apply(overrides)
        gpu = planned_gpu_info(self.config)
        try:
            check(config)
            groups = plan_student_groups(config, requested_world(config), gpu, here=False)
        except UserError:
            return False
        if gpu is None:
            return True
        for group in groups:
            estimate = MemoryEstimate(group.config, group.runtime.world, gpu, self.frozen_teacher)
            if not estimate.fits():
                return False
        return True

    def remedies(self) -> str:
        """Return the advice for a job that does not fit, or whose ranks cannot share its batch."""
        # BatchNorm's statistics span the ranks, so with it another number of nodes gives another result.
        has_batch_norm = self.config.model.has_batch_norm
        node_counts = self._other_node_counts()
        advice = []

        same_result = self._first_that_fits([[]] if has_batch_norm else [[], *node_counts])
        if same_result:
            advice.append(f"With the same result, this fits: {' '.join(same_result)}.")
        for options in (self._smaller_micro_batches(), self._other_batch_sizes()):
            overrides = self._first_that_fits(options)
            if overrides and self._needs_batch_change(overrides):
                advice.append(self.suggest_with_another_result(overrides))
        if has_batch_norm and not advice:
            overrides = self._first_that_fits(node_counts)
            if overrides:
                advice.append(f"With another result, this fits: {' '.join(overrides)}.")
        return " ".join(advice) or "No setting makes it fit; choose a smaller model="

    def suggest_with_another_result(self, overrides: Overrides) -> str:
        if self.has_begun:
            overrides = [*overrides, "run.accept_changes=true"]
        return f"With another result, this fits: {' '.join(overrides)}."

    def working_micro_batch(self) -> int | None:
        """Return the largest micro-batch below the recipe's that gives every GPU work and needs no other change."""
        for overrides in self._smaller_micro_batches():
            if self.fits(overrides):
                return self._apply(overrides).batch.micro
        return None

    @property
    def _ranks(self) -> int:
        return self.config.cluster.nodes * ranks_per_node(self.config)

    def _needs_batch_change(self, overrides: Overrides) -> bool:
        return not self.fits([override for override in overrides if "batch." not in override])

    def _other_node_counts(self) -> list[Overrides]:
        """List the numbers of nodes whose ranks can share the batch, the nearest to the requested number first."""
        cluster = self.config.cluster
        if cluster.launcher != "slurm":
            return []
        counts = sorted(range(1, _MAX_NODES + 1), key=lambda count: (abs(count - cluster.nodes), -count))
        return [[f"cluster.nodes={count}"] for count in counts if self._can_share_batch(count)]

    def _can_share_batch(self, nodes: int) -> bool:
        config = self.config
        return nodes == 1 or bool(config.students) or config.micro_batches % (nodes * ranks_per_node(config)) == 0

    def _smaller_micro_batches(self) -> list[Overrides]:
        """List the micro-batches with which the ranks can share the batch, the largest first."""
        batch = self.config.batch
        if self.config.students or batch.size % self._ranks != 0:
            return []
        sizes = divisors(batch.size // self._ranks)
        return [[f"batch.micro={size}"] for size in reversed(sizes) if size < batch.micro]

    def _other_batch_sizes(self) -> Iterator[Overrides]:
        """Yield the nearest batch size that the ranks can share, then smaller ones, and last smaller micro-batches."""
        if self.config.students:
            return
        batch = self.config.batch
        nearest = max(batch.size // (self._ranks * batch.micro), 1)  # in micro-batches for each rank
        powers_of_two = [1 << power for power in reversed(range(nearest.bit_length()))]
        for accumulated in dict.fromkeys([nearest, *powers_of_two]):
            size = self._ranks * batch.micro * accumulated
            if size != batch.size:
                yield [f"batch.size={size}"]
        for micro in reversed(divisors(batch.micro)):
            size = self._ranks * micro
            if micro != batch.micro and size != batch.size:
                yield [f"batch.size={size}", f"batch.micro={micro}"]

    def _first_that_fits(self, options: Iterable[Overrides]) -> Overrides | None:
        """Return the first option that fits, together with as few memory-saving overrides as it needs."""
        for overrides in options:
            config = self._apply(overrides)
            # Under `auto`, one of several students may still have a value of its own, which an override replaces.
            checkpointing = "none" if config.compute.recompute == "auto" else config.compute.recompute
            savings = memory_saving_overrides(config, requested_world(config), checkpointing)
            if self.fits([*overrides, *savings]):
                return [*overrides, *self._necessary_savings(overrides, savings)]
        return None

    def _necessary_savings(self, overrides: Overrides, savings: Overrides) -> Overrides:
        necessary = savings
        for saving in reversed(savings):  # Try first to do without the one that costs the most time.
            others = [other for other in necessary if other != saving]
            if self.fits([*overrides, *others]):
                necessary = others
        return necessary

    def _apply(self, overrides: Overrides) -> Config:
        """Return a copy of the config with these overrides."""
        config = copy.deepcopy(self.config)
        for override in overrides:
            key, _, value = override.partition("=")
            assign(config, key, yaml.safe_load(value))
            # An override on the command line holds for all students, so it replaces theirs.
            for name, student_overrides in config.students.items():
                config.students[name] = [other for other in student_overrides or [] if not other.startswith(f"{key}=")]
        config.batch.micro = min(config.batch.micro, config.batch.size)
        return config


def result_depends_on_micro_batch(config: Config) -> bool:
    """Whether anything in the step treats a micro-batch as a whole."""
    loss_spans_micro_batch = None in config.loss_group_sizes.values()
    shares_out_masks = config.heads.for_patches is not None and config.masks.kind != "independent"
    drops_subset = config.model.drop_path > 0 and config.model.drop_path_kind == "subset"
    return loss_spans_micro_batch or shares_out_masks or drops_subset or config.model.has_batch_norm
