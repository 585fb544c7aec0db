"""Finds the host on which an attempt failed, and keeps the next attempts off that host."""

import re
from collections.abc import Sequence

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.launch.slurm import client as slurm
from dinotrain.runs.launches import FailureCause, FailureKind, LaunchFolder

# All attempts of a job share one log, so the batch script prints this line at the start of each.
ATTEMPT_BEGINS = "dinotrain: the ranks start"
# srun's report of a failed task: the host, the rank, and how the task ended.
_TASK_EXIT = re.compile(r"^srun: error: (\S+): tasks? (\d+)\S*: (.*)$", re.MULTILINE)
# The errors of a healthy rank whose peer has died.
_LOST_A_PEER = re.compile(
    "Connection (closed|reset|refused)|Broken pipe|Timed out waiting|remote process exited|ncclRemoteError"
    "|DistNetworkError|DistStoreError|Watchdog caught"
)
# How srun and NCCL end the remaining ranks after the first has failed.
_ENDED_BY_OTHERS = ("Terminated", "Killed", "Aborted")


def find_failure_cause(launch: LaunchFolder, log: str) -> FailureCause:
    """Blames the first rank that failed by itself. A killed rank records nothing, but srun logs all exits in order."""
    if stalls := launch.failures(FailureKind.STALL):
        return stalls[min(stalls)]
    errors = launch.failures(FailureKind.ERROR)
    log_of_attempt = log.rpartition(ATTEMPT_BEGINS)[2]
    for position, (host, rank, how_it_ended) in enumerate(_TASK_EXIT.findall(log_of_attempt)):
        error = errors[int(rank)].cause if int(rank) in errors else how_it_ended
        was_ended_by_others = position > 0 and error.startswith(_ENDED_BY_OTHERS)
        if was_ended_by_others or _LOST_A_PEER.search(error):
            continue
        # The same error on another host points to the code or the data, and not to a node.
        if any(other.cause == error and other.hosts != [host] for other in errors.values()):
            return FailureCause(f"ranks on several hosts crashed: {error}")
        return FailureCause(f"rank {rank} on {host} crashed: {error}", [host])
    return FailureCause("a rank crashed or hung")


def hosts_to_avoid(suspects: Sequence[str], usable: set[str], needed: int) -> list[str]:
    """The usable hosts among `suspects`, latest first. The list is cut so that `needed` hosts remain for the job."""
    latest_first = [host for host in dict.fromkeys(reversed(suspects)) if host in usable]
    spare_hosts = max(len(usable) - needed, 0)
    return latest_first[:spare_hosts]


def plan_exclusion(launch: LaunchFolder, cluster: ClusterConfig, partition: str, blamed: Sequence[str]) -> list[str]:
    """All hosts that the next attempt excludes, including those that the user has excluded."""
    excluded_by_user = slurm.expand_hosts(cluster.sbatch.get("exclude", ""))
    usable = slurm.usable_hosts(partition) - set(excluded_by_user)
    required_by_user = set(slurm.expand_hosts(cluster.sbatch.get("nodelist", "")))
    suspects = [host for host in launch.add_suspects(blamed) if host not in required_by_user]
    return [*excluded_by_user, *hosts_to_avoid(suspects, usable, cluster.nodes)]
