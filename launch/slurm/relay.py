"""A container has none of SLURM's commands. So the batch script asks before the decision about a requeue, and obeys
after it."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from dinotrain.config.schema.cluster import ClusterConfig
from dinotrain.launch.slurm import client as slurm
from dinotrain.runs.events import Event, Kind, event_line
from dinotrain.runs.folder import EVENTS
from dinotrain.runs.launches import LaunchFolder

_JOB, _PARTITION = "@JOB@", "@PARTITION@"


def script_lines(launch: LaunchFolder, cluster: ClusterConfig, decide: Sequence[str]) -> list[str]:
    """The end of the batch script. `decide` runs `dinotrain.launch.slurm.requeue` in the container."""
    hosts = filter(None, (cluster.sbatch.get(name) for name in ("exclude", "nodelist")))
    questions = [slurm.job_question(_JOB), slurm.hosts_question(_PARTITION), *map(slurm.names_question, hosts)]
    job, orders = (shlex.quote(str(path)) for path in (_answer(launch, questions[0]), _orders(launch)))
    failure = "error: job @JOB@: the container did not start; see @JOB@_0_log.out"
    lines = {
        launch.events: f"@NOW@ {failure}",
        launch.events.with_name(EVENTS): event_line(Event("@NOW@", failure, Kind.ERROR)),
    }
    telling = "; ".join(f"echo {shlex.quote(line.strip())} >>{shlex.quote(str(path))}" for path, line in lines.items())
    telling = telling.replace(_JOB, "'\"$SLURM_JOB_ID\"'").replace("@NOW@", "'\"$(date '+%F %T')\"'")
    asking = (f"patiently {shlex.join(one)} >{shlex.quote(str(_answer(launch, one)))}" for one in questions)
    return [
        "trap '' TERM  # a requeue sends it, and the exclusion can only follow that",
        f'patiently() {{ for pause in {" ".join(map(str, slurm.PATIENT))} 0; do "$@" && return; sleep $pause; done; }}',
        *(line.replace(_JOB, '"$SLURM_JOB_ID"').replace(_PARTITION, '"$SLURM_JOB_PARTITION"') for line in asking),
        f"rm -f {orders}",
        shlex.join(decide),
        "status=$?",
        f"if [ -e {orders} ]; then source {orders}",
        # SLURM starts no step in a job that has ended.
        f"elif grep -q '|TimeLimit *|' {job}; then patiently scontrol requeue \"$SLURM_JOB_ID\"",
        f"elif grep -Eq '^({'|'.join(slurm.ALLOCATED)})' {job}; then {telling}",
        "fi",
        "exit $status",
    ]


def listen(launch: LaunchFolder) -> None:
    """From now on, `slurm.ask` takes the script's answers, and leaves its orders for the script."""

    def relay(command: Sequence[str]) -> str:
        if (answer := _answer(launch, command)).exists():
            return answer.read_text(errors="surrogateescape")
        with _orders(launch).open("a") as file:
            file.write(f"patiently {shlex.join(command)}\n")
        return ""

    _orders(launch).write_text("")
    slurm.relay = relay


def _answer(launch: LaunchFolder, command: Sequence[str]) -> Path:
    about = hashlib.sha256(" ".join(command).encode()).hexdigest()[:8] if command[0] == "scontrol" else "now"
    return launch.path / f".{command[0]}.{about}"


def _orders(launch: LaunchFolder) -> Path:
    return launch.path / ".orders"
