"""A real SLURM on this machine. Its daemons listen on every address, so they live in a network namespace that has
nothing but loopback. Nodes are named by loopback addresses, because ranks find each other by the nodes' names."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dinotrain.launch.slurm.client import JobState
from tests.support.paths import ROOT
from tests.support.processes import wait_until
from tests.support.run_outputs import status_rows

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "nsenter", "ip")
TWO_NODES = ["cluster.nodes=2", "cluster.gpus_per_node=0", "cluster.cpus_per_rank=2"]
SETTINGS = """\
ClusterName=tests
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/controller.log
SlurmdLogFile={home}/%n.log
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
MailProg=/bin/true
ReturnToService=2
KillWait=15
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=127.0.1.[1-{nodes}] Port=[17001-{last_port}] CPUs=96 RealMemory=1000000 Gres=gpu:8
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1 GraceTime=20
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def obstacle():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        return f"needs {', '.join(missing)}: apt-get install slurmctld slurmd slurm-client munge iproute2"
    if os.geteuid() or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "needs root, and leave to make a network namespace"
    return None


def submitted(shown):
    return re.findall(r"submitted job (\d+)", shown)


def logs(run):
    return "".join(path.read_text() for path in sorted(run.glob("launches/*/*_log.out")))


class Cluster:
    def __init__(self, home, namespace_pid):
        self.enter = ["nsenter", f"--target={namespace_pid}", "--net"]
        self.settings = {"SLURM_CONF": str(home / "slurm.conf")}

    def run(self, *command, check=True, **options):
        done = subprocess.run(
            [*self.enter, *map(str, command)], env=os.environ | self.settings, capture_output=True, text=True, **options
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout if check else done

    def dinotrain(self, *overrides, cwd=ROOT, check=True):
        return self.run(sys.executable, "-m", "dinotrain", *overrides, cwd=cwd, check=check)

    def launch(self, *overrides, cwd=ROOT):
        """On two nodes without GPUs, unless the overrides say otherwise. Returns the job's id."""
        return submitted(self.dinotrain("launch", *overrides[:1], *TWO_NODES, *overrides[1:], cwd=cwd))[0]

    def status(self, run):
        return status_rows(self.dinotrain("status", run))

    def preempt(self, hold_s=0):
        nodes = self.run("sinfo", "--noheader", "--partition=urgent", "--format=%D").split()
        self.run(
            "sbatch",
            "--partition=urgent",
            f"--nodes={sum(map(int, nodes))}",
            "--exclusive",
            "--output=/dev/null",
            f"--wrap=sleep {hold_s}",
        )

    def wait_for_steps(self, job_id, run, attempt, restarts=None):
        """Until that attempt, counted from 1, has taken a few steps."""

        def has_trained():
            log = run / "train.log"
            starts = log.read_text().split("backbone parameters") if log.exists() else []
            return len(starts) == attempt + 1 and starts[-1].count(" loss ") >= 5

        self.wait_for(job_id, "RUNNING", restarts=attempt - 1 if restarts is None else restarts)
        wait_until(has_trained, f"steps of attempt {attempt}")

    def job(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", "--oneliner", job_id)))

    def wait_for(self, job_id, state, restarts=None, seconds=240):
        def has_come():
            job = self.job(job_id)
            assert job["JobState"] == state or JobState(job["JobState"], "", "").is_live, job
            return job["JobState"] == state and restarts in (None, int(job["Restarts"])) and job

        return wait_until(has_come, f"job {job_id} to be {state}", seconds, pause=0.3)

    def clear(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "--noheader"), "the jobs to end", pause=0.3)


@contextmanager
def slurm_cluster(nodes):
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))  # sockets: short
        home.chmod(0o755)

        def start(*command, **options):
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        holder = start("unshare", "--net", "sleep", "infinity")
        namespace = Path(f"/proc/{holder.pid}/ns/net")
        wait_until(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink(), "the namespace")
        cluster = Cluster(home, holder.pid)
        cluster.run("ip", "link", "set", "lo", "up")
        cluster.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with one address, name look-ups fail
        _write_settings(home, nodes)

        def daemon(*command):
            start(*cluster.enter, *command, env=os.environ | cluster.settings)

        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        daemon("munged", "--foreground", *(f"--{option}={home}/munge.{suffix}" for option, suffix in files.items()))
        wait_until((home / "munge.socket").exists, "munged", 30)
        daemon("slurmctld", "-D", "-c")
        for number in range(1, nodes + 1):
            daemon("slurmd", "-D", "-N", f"127.0.1.{number}")
        idle = ("sinfo", "--noheader", "--partition=normal", "--states=idle", "--format=%D")
        wait_until(lambda: cluster.run(*idle, check=False).stdout.strip() == str(nodes), "idle nodes", 60, 0.3)
        stack.callback(cluster.clear)
        yield cluster


def _write_settings(home, nodes):
    (home / "state").mkdir()
    (home / "slurm.conf").write_text(SETTINGS.format(home=home, nodes=nodes, last_port=17000 + nodes))
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
    (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for number in range(8):  # SLURM counts only GPUs that have a device file
        (home / f"gpu{number}").symlink_to(os.devnull)
    (home / "munge.key").touch(0o600)
    (home / "munge.key").write_bytes(os.urandom(128))
