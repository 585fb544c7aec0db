"""Settings that make a job fit its ranks and their memory. Each piece of advice is planned before it is given."""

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
from dinotrain.launch.plan.hardware import GIB, planned_gpu, ranks_per_node, requested_world
from dinotrain.launch.plan.memory import Footprint
from dinotrain.train.distill.student_groups import plan_student_groups
from dinotrain.train.infra.out_of_memory import savings

USABLE = 0.9  # of a GPU's memory; the rest goes to CUDA, NCCL and fragmentation
_MOST_NODES = 1024
Words = list[str]


@dataclass(frozen=True)
class Adviser:
    config: Config
    frozen_teacher: NetworkSpec | None = None
    has_begun: bool = False

    def fits(self, words: Words) -> bool:
        config, gpu = self._with(words), planned_gpu(self.config)
        try:
            check(config)
            student_groups = plan_student_groups(config, requested_world(config), gpu and gpu[0], here=False)
        except UserError:
            return False
        needs = (
            Footprint(student_group.config, student_group.runtime.world, gpu and gpu[0], self.frozen_teacher)
            for student_group in student_groups
        )
        return not gpu or all(sum(need.memory().values()) <= USABLE * gpu[1].gib * GIB for need in needs)

    def remedies(self) -> str:
        """For a job that does not fit, or whose ranks cannot share its batch."""
        nodes, is_slurm = self.config.cluster.nodes, self.config.cluster.launcher == "slurm"
        counts = sorted(range(1, _MOST_NODES + 1), key=lambda count: (abs(count - nodes), -count)) if is_slurm else []
        resized = [[f"cluster.nodes={count}"] for count in counts if self._shares_batch(count)]
        has_batch_norm = self.config.model.has_batch_norm  # its statistics span the ranks
        keeping = self._first([[], *resized * (not has_batch_norm)])
        advice = [f"With the same result, this fits: {' '.join(keeping)}."] if keeping else []
        for options in (self._micro_batches(), self._batch_sizes()):
            if (altering := self._first(options)) and not self.fits([one for one in altering if "batch." not in one]):
                consent = ["run.accept_changes=true"] * self.has_begun
                advice.append(f"With another result, this fits: {' '.join([*altering, *consent])}.")
        if has_batch_norm and not advice and (altering := self._first(resized)):
            advice.append(f"With another result, this fits: {' '.join(altering)}.")
        return " ".join(advice) or "No setting makes it fit; choose a smaller model="

    def working_micro_batch(self) -> int | None:
        """The largest one up to the recipe's that lets every GPU work, and needs no other change."""
        return next((self._with(words).batch.micro for words in self._micro_batches() if self.fits(words)), None)

    def _shares_batch(self, nodes: int) -> bool:
        config = self.config
        return nodes == 1 or bool(config.students) or config.micro_batches % (nodes * ranks_per_node(config)) == 0

    def _micro_batches(self) -> Iterator[Words]:
        batch, ranks = self.config.batch, self.config.cluster.nodes * ranks_per_node(self.config)
        sizes = divisors(batch.size // ranks) if batch.size % ranks == 0 and not self.config.students else []
        return ([f"batch.micro={size}"] for size in reversed(sizes) if size < batch.micro)

    def _batch_sizes(self) -> Iterator[Words]:
        """The nearest that the ranks can share, then ever smaller ones, at last with a smaller micro-batch."""
        batch, ranks = self.config.batch, self.config.cluster.nodes * ranks_per_node(self.config)
        for micro in [] if self.config.students else reversed(divisors(batch.micro)):
            most = max(batch.size // (ranks * micro), 1) if micro == batch.micro else 1
            for each in dict.fromkeys([most, *(1 << power for power in reversed(range(most.bit_length())))]):
                if (size := ranks * micro * each) != batch.size:
                    yield [f"batch.size={size}", *[f"batch.micro={micro}"] * (micro != batch.micro)]

    def _first(self, options: Iterable[Words]) -> Words | None:
        """The first that fits with the help of the settings that save memory, and as few of those as it needs."""
        for words in options:
            changed = self._with(words)
            helping = savings(changed, requested_world(changed))
            if self.fits([*words, *helping]):
                for word in reversed(helping):  # the costliest in time goes first
                    if self.fits([*words, *(rest := [other for other in helping if other != word])]):
                        helping = rest
                return [*words, *helping]
        return None

    def _with(self, words: Words) -> Config:
        config = copy.deepcopy(self.config)
        for key, _, value in (word.partition("=") for word in words):
            assign(config, key, yaml.safe_load(value))
            for name, own in config.students.items():  # a typed word holds for all of them
                config.students[name] = [word for word in own or [] if not word.startswith(f"{key}=")]
        config.batch.micro = min(config.batch.micro, config.batch.size)
        return config


def result_depends_on_micro_batch(config: Config) -> bool:
    """Through a loss's groups, BatchNorm, or masks and dropped crops that are dealt out within it."""
    has_ladder = config.heads.for_patches is not None and config.masks.kind != "independent"
    drops_subset = config.model.drop_path > 0 and config.model.drop_path_kind == "subset"
    return None in config.loss_group_sizes.values() or has_ladder or drops_subset or config.model.has_batch_norm
