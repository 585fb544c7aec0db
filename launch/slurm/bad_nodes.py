"""Finds the host on which an attempt went wrong, and keeps the next attempts off it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.launch.slurm import client as slurm
from dinotrain.runs.launches import LaunchFolder

ATTEMPT_BEGINS = "dinotrain: the ranks start"  # the batch script says so, since all attempts share one log
_EXIT = re.compile(r"^srun: error: (\S+): tasks? (\d+)\S*: (.*)$", re.MULTILINE)
_LOST_A_PEER = re.compile(
    "Connection (closed|reset|refused)|Broken pipe|Timed out waiting|remote process exited|ncclRemoteError"
    "|DistNetworkError|DistStoreError|Watchdog caught"
)
_ENDED_BY_OTHERS = ("Terminated", "Killed", "Aborted")  # as srun and NCCL end the ranks that are left


class FailureCause(NamedTuple):
    cause: str
    hosts: Sequence[str] = ()


def find_failure_cause(launch: LaunchFolder, log: str) -> FailureCause:
    """A killed rank leaves no word of its own, but srun reports the ranks in the order of their exits."""
    if stall := launch.notes("stall"):
        return FailureCause(*stall[min(stall)])
    errors = launch.notes("error")
    for place, (host, rank, how) in enumerate(_EXIT.findall(log.rpartition(ATTEMPT_BEGINS)[2])):
        error = errors.get(int(rank), [how])[0]
        if _LOST_A_PEER.search(error) or (place and error.startswith(_ENDED_BY_OTHERS)):
            continue
        if any(text == error and hosts != [host] for text, hosts in errors.values()):
            return FailureCause(f"ranks on several hosts crashed: {error}")
        return FailureCause(f"rank {rank} on {host} crashed: {error}", [host])
    return FailureCause("a rank crashed or hung")


def hosts_to_avoid(suspects: Sequence[str], usable: set[str], needed: int) -> list[str]:
    """The latest suspects first, and only as many as leave the job its nodes."""
    return [host for host in dict.fromkeys(reversed(suspects)) if host in usable][: max(len(usable) - needed, 0)]


def plan_exclusion(launch: LaunchFolder, cluster: ClusterConfig, partition: str, blamed: Sequence[str]) -> list[str]:
    """All hosts that the next attempt excludes, with those of the user."""
    given = slurm.expand_hosts(cluster.sbatch.get("exclude", ""))
    usable = slurm.usable_hosts(partition) - set(given)
    needed = set(slurm.expand_hosts(cluster.sbatch.get("nodelist", "")))
    suspects = [host for host in launch.suspect(blamed) if host not in needed]
    return [*given, *hosts_to_avoid(suspects, usable, cluster.nodes)]
