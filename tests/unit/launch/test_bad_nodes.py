"""Which host is named as slow, and which is blamed for a crash. `test_slurm.py` has the exclusion itself."""

import socket

import numpy as np
import pytest

from dinotrain.launch.slurm.bad_nodes import ATTEMPT_BEGINS, find_failure_cause, hosts_to_avoid
from dinotrain.runs.launches import LaunchFolder
from dinotrain.train.monitor.stragglers import TIMINGS_PER_VERDICT, RankTiming, slow_ranks
from tests.support.processes import torchrun
from tests.support.run_outputs import records


@pytest.mark.slow
def test_a_rank_that_is_slowed_is_named_and_none_in_an_even_run(overrides_for, tmp_path):
    slowed = ",".join(map(str, range(TIMINGS_PER_VERDICT + 1, 2 * TIMINGS_PER_VERDICT + 1)))
    torchrun(
        2,
        "-m",
        "tests.support.faulty_rank",
        "slow",
        slowed,
        *overrides_for("run", f"run.steps={2 * TIMINGS_PER_VERDICT}"),
    )
    even, later = (tmp_path / "run/train.log").read_text().split(f"step {TIMINGS_PER_VERDICT + 1}/")
    assert "slow" not in even and f"warning: {socket.gethostname()} is steadily slow: rank 1 has its batch" in later
    first, second = records(tmp_path / "run/ranks.jsonl")
    assert len(first["hosts"]) == len(first["product_s"]) == 2 and second["before_collectives_s"][1] >= 0.3


def readings(rng, late=0.0, slower=1.0):
    before, product = rng.lognormal(0, 0.05, (2, TIMINGS_PER_VERDICT))
    rows = zip(
        0.02 * before + np.resize(late, TIMINGS_PER_VERDICT),
        0.001 * product * np.resize(slower, TIMINGS_PER_VERDICT),
        strict=True,
    )
    return [RankTiming(1.0, *row) for row in rows]


def test_only_steady_slowness_counts():
    rng = np.random.default_rng(0)
    ranks = [readings(rng) for _ in range(256)]
    assert not slow_ranks(ranks, 1.25)
    ranks[3], ranks[4] = readings(rng, late=0.3), readings(rng, late=[30, 0])
    ranks[7], ranks[8] = readings(rng, slower=1.6), readings(rng, slower=[9, 1])
    found = slow_ranks(ranks, 1.25)
    assert list(found) == [3, 7] and "batch ready" in found[3] and "matrix product" in found[7]


LOST = "RuntimeError: [gloo] Connection closed by peer"
EXITS = "srun: error: a: task 0: Exited with exit code 1\nsrun: error: b: tasks 8-9,11: Killed\n"


@pytest.mark.parametrize(
    ("notes", "hosts", "cause"),
    [
        ([], ["a"], "rank 0 on a crashed: Exited with exit code 1"),
        ([("error", 0, LOST, "a")], [], "a rank crashed"),
        ([("error", 0, LOST, "a"), ("error", 8, "CUDA error: the launch timed out", "b")], ["b"], "rank 8 on b"),
        ([("error", 0, "DistBackendError: NCCL error in: x.cpp, remote process exited", "a")], [], "a rank crashed"),
        ([("error", 0, "CUDA error: ECC", "a")], ["a"], "rank 0 on a crashed: CUDA error: ECC"),
        ([("error", 0, "OSError: stale", "a"), ("error", 8, "OSError: stale", "b")], [], "on several hosts"),
        ([("stall", 0, "no answer from rank 9 on c", "c")], ["c"], "no answer"),
    ],
)
def test_who_is_blamed_for_a_crash(tmp_path, monkeypatch, notes, hosts, cause):
    launch = LaunchFolder(tmp_path)
    launch.record_failure("error", "of the attempt before", ["z"])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    for kind, rank, text, host in notes:
        monkeypatch.setenv("RANK", str(rank))
        launch.record_failure(kind, text, [host])
    failure = find_failure_cause(launch, f"{ATTEMPT_BEGINS}\nsrun: error: z: task 3: Killed\n{ATTEMPT_BEGINS}\n{EXITS}")
    assert list(failure.hosts) == hosts and cause in failure.cause


@pytest.mark.parametrize(("needed", "avoided"), [(1, "acb"), (3, "ac"), (5, ""), (6, "")])
def test_exclusions_leave_the_job_its_nodes(needed, avoided):
    assert hosts_to_avoid([*"abcxa"], set("abcde"), needed) == list(avoided)
