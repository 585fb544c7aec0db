"""Jobs in containers and behind other interpreters; shared memory; the cores near a GPU."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.quality.soak import stored_state
from dinotrain.cli.entry import main
from dinotrain.data import loader
from dinotrain.data.sources.opening import open_source
from dinotrain.utils import host
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.run_outputs import losses
from tests.support.slurm_cluster import logs
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

PYTHON = "/opt/environment/bin/python"


@pytest.fixture
def script(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.joinpath("work").mkdir() or tmp_path / "work")
    (tmp_path / "image.sif").touch()

    def dry(*overrides, status=0):
        assert main(["launch", "--dry", *overrides]) == status
        shown = capsys.readouterr()
        text = shown.out[shown.out.find("#!") :]
        assert status or not subprocess.run(["bash", "-n"], input=text, text=True).returncode
        return shown.err if status else text

    return dry


def test_another_interpreter_and_srun_arguments_replace_the_submitting_python(script):
    text = script("recipe=demo", f"cluster.python={PYTHON}", "cluster.srun_args=['--mpi=pmix','--comment=a b']")
    assert sys.executable not in text and text.count(f"{PYTHON} -P") == 2 and "--mpi=pmix '--comment=a b'" in text


@pytest.mark.parametrize("runtime", ["apptainer", "pyxis"])
@pytest.mark.parametrize("command", [["recipe=demo"], ["embed", "model=a/b", "out=features"]], ids=["train", "embed"])
def test_a_container_gets_the_data_and_the_run(script, photos, tmp_path, runtime, command):
    site = f"cluster={runtime}", f"cluster.container={tmp_path}/image.sif", "cluster.container_mounts=[/site]"
    text = script(*command, f"data.path={photos}", *site)
    assert sys.executable not in text
    assert all(f"{path}:{path}" in text for path in (photos, tmp_path / "work", "/site"))
    assert {"apptainer": "apptainer exec --no-eval", "pyxis": f"--container-image={tmp_path}"}[runtime] in text


def test_the_image_asks_for_the_nvidia_driver():
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    assert "ENV NVIDIA_VISIBLE_DEVICES=all" in lines and "ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility" in lines


@pytest.mark.parametrize(
    ("word", "devices"),
    [("seed=0", "all"), ("cluster.gpus_per_node=0", "void"), ("+cluster.environment.NVIDIA_VISIBLE_DEVICES=1", "1")],
)
def test_pyxis_asks_enroot_for_the_driver_with_any_image(script, tmp_path, word, devices):
    text = script("recipe=demo", "cluster=pyxis", f"cluster.container={tmp_path}/image.sif", word)
    exports = [line for line in text.splitlines() if line.startswith("export NVIDIA_")]
    program = "\n".join([*exports, "printenv NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES"])
    shown = subprocess.check_output(["bash", "-c", program], env={"PATH": os.environ["PATH"]}, text=True)
    assert shown.split() == [devices, "compute,utility"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster=pyxis", "name the image"),
        ("cluster.container=image", "needs cluster=apptainer"),
        ("cluster=apptainer cluster.container=absent.sif", "does not exist"),
        ("cluster.container_mounts=[/site]", "no effect without"),
        ("cluster=local cluster.wrapper=[env]", "is for SLURM"),
    ],
)
def test_container_settings_that_cannot_be_obeyed_are_refused(script, overrides, message):
    assert message in script("recipe=demo", *overrides.split(), status=2)


def test_the_folders_of_a_mixture_and_behind_links_are_found(photos, tmp_path):
    (tmp_path / "links").mkdir()
    for path in photos.glob("*/0.jpg"):
        (tmp_path / f"links/{path.parent.name}.jpg").symlink_to(path)
    assert main(["pack", f"data.path={photos}", f"out={tmp_path / 'shards'}", "workers=1"]) == 0
    (tmp_path / "mix.yaml").write_text("sources: {a: {path: links}, b: {path: shards}}")
    assert {photos, tmp_path / "links", tmp_path / "shards"} <= set(open_source(f"{tmp_path}/mix.yaml", "").folders())


@pytest.mark.skipif(bool(os.geteuid()), reason="needs root, to mount")
def test_too_little_shared_memory_is_refused_at_the_start(overrides_for, tmp_path):
    program = f'mount -t tmpfs -o size=1M tmpfs {loader.SHARED_MEMORY} && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", program, "sh", sys.executable, "-m", "dinotrain", "train"]
    if subprocess.run([*command[:6], "true"], capture_output=True).returncode:
        pytest.skip("needs leave to make a mount namespace")
    settings = overrides_for("run", "crops.global_size=224", "data.workers=2")
    done = subprocess.run([*command, *settings], capture_output=True, text=True)
    assert done.returncode == 2 and "--shm-size=1g" in done.stderr and not (tmp_path / "run").exists()


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_rank_is_bound_near_its_gpu_unless_slurm_has_bound_it_or_it_would_starve(tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for address, core in zip("ab", sorted(allowed), strict=False):
        (tmp_path / address).mkdir()
        (tmp_path / address / "local_cpulist").write_text(f"{core},9000-9003\n")
    monkeypatch.setattr(host, "PCI_DEVICES", tmp_path)

    def cores(addresses, needed=1):
        with host.bound_near_gpu(addresses, 1, needed):
            assert host.cores_for_rank(2) == int(os.environ.get("SLURM_CPUS_PER_TASK", len(allowed) // 2))
            return os.sched_getaffinity(0)

    assert cores("ab") == {sorted(allowed)[1]}
    assert cores("ab", needed=2) == cores("bb") == cores("az") == allowed
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(len(allowed)))
    assert cores("ab") == allowed


@pytest.fixture
def apptainer(tmp_path):
    """An image with nothing but the host's /usr and this environment, at another path. No checkout is in it."""
    if not shutil.which("apptainer"):
        pytest.skip("needs Apptainer: micromamba install -c conda-forge apptainer")
    for name in ("etc", "tmp", "usr", "opt/environment"):
        (tmp_path / "root" / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (tmp_path / "root" / name).symlink_to(f"usr/{name}")
    shutil.copy("/etc/ld.so.cache", tmp_path / "root/etc")
    subprocess.run(["apptainer", "--silent", "build", tmp_path / "image.sif", tmp_path / "root"], check=True)
    mounts = ["/usr", sys.base_prefix, f"{sys.prefix}:/opt/environment"]
    return [
        *("cluster=apptainer", f"cluster.container={tmp_path / 'image.sif'}", f"cluster.python={PYTHON}"),
        f"cluster.container_mounts={list(dict.fromkeys(mounts))}",
        "cluster.container_args=['--cleanenv','--no-home','--no-mount=tmp','--writable-tmpfs','--no-privs']",
    ]


@pytest.mark.slow
def test_a_job_in_apptainer_is_preempted_crashes_and_ends_as_an_unbroken_one(
    cluster, apptainer, overrides_for, tmp_path
):
    settings, run = [*AT_PEAK_LR, "run.steps=100", "checkpoint.every=20", "data.workers=1"], tmp_path / "runs/it's"
    settings.append("compute.sharding=full")  # so that two nodes are laid out as torchrun's two ranks
    (tmp_path / "work").mkdir()
    job = cluster.launch(*overrides_for("runs/it's", *settings), *apptainer, cwd=tmp_path / "work")
    cluster.wait_for_steps(job, run, attempt=1)
    assert cluster.status(run)["state"] == "running"
    cluster.preempt()
    cluster.wait_for_steps(job, run, attempt=2)
    cluster.run("scancel", "--signal=USR2", job)
    cluster.wait_for_steps(job, run, attempt=3)
    rank = int((run / ".claim").read_text().split()[1])
    assert Path(f"/proc/{rank}/ns/mnt").readlink() != Path("/proc/self/ns/mnt").readlink()
    os.kill(rank, signal.SIGKILL)
    assert "127.0.1." in cluster.wait_for(job, "COMPLETED", restarts=3)["ExcNodeList"]

    for line in ("SIGTERM: saved", "is preempted", "SIGUSR2: saved", "time limit is near", "crashed"):
        assert line in logs(run)
    assert cluster.status(run)["state"] == "finished" and not list(run.glob("launches/*/.environment*"))
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("unbroken", *settings))
    assert losses(run) == losses(tmp_path / "unbroken")
    assert_same(stored_state(run), stored_state(tmp_path / "unbroken"))
