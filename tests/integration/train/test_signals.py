"""A stop signal reaches ranks that are out of step, a rank's compilers, and torchrun."""

import os
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from dinotrain.cli.entry import main
from tests.support.paths import ROOT
from tests.support.processes import ONE_THREAD, torchrun, wait_until
from tests.support.run_outputs import losses, records, saved_steps
from tests.support.toy import AT_PEAK_LR

CTRL_C_TWICE = """
import os, signal, time
from dinotrain.utils.signals import StopRequests, stop_signals_blocked
with (requests := StopRequests()).listening(), stop_signals_blocked():
    try:
        for _ in range(3000):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)
    except KeyboardInterrupt:
        print("interrupted within the step")
"""


def test_between_logs_no_host_waits_for_another_and_all_stop_a_step_later(train, overrides_for, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    for name in ("red/0.jpg", "blue/0.jpg"):
        (data / name).write_text("no image")
    settings = *AT_PEAK_LR, "log.every=6", f"data.path={data}"
    shown = torchrun(2, "-m", "tests.support.faulty_rank", "lag", "2", *overrides_for("run", *settings), fails=True)
    assert "gave up waiting for another rank to go on" not in shown
    assert saved_steps(tmp_path / "run") == [4]
    resumed, unbroken = train("run", *settings), train("unbroken", *settings)
    assert np.allclose(losses(resumed), losses(unbroken), atol=1e-4)
    assert records(resumed / "unreadable.jsonl") == records(unbroken / "unreadable.jsonl") != []


@pytest.mark.slow
def test_student_groups_stop_together_although_only_one_saves_on_that_step(finished_run, overrides_for, tmp_path):
    """After a change of its settings, one student saves step 2, and so hears of the signal a step before the other."""
    settings = [f"distill.teacher={finished_run}", "log.every=6", "run.accept_changes=true"]
    settings += ["students.vit_s_plus=null", "students.vit_l=null", "students.vit_s.model.dim=16"]
    settings = overrides_for("run", *settings, "students.vit_b.model.dim=32", recipe="dinov3_multidistill")
    torchrun(2, "-m", "dinotrain", "train", *settings, "run.stop_at=1")
    torchrun(
        2, "-m", "tests.support.faulty_rank", "signal", "2", *settings, "students.vit_s.optim.clip=1.5", fails=True
    )
    assert [saved_steps(tmp_path / "run" / name) for name in ("vit_s", "vit_b")] == [[1, 2, 3], [1, 3]]


@pytest.mark.slow
def test_compile_workers_outlive_the_stop_signals(overrides_for, tmp_path):
    command = [sys.executable, "-m", "tests.support.faulty_rank", "compile_signal", "2", *overrides_for("run")]
    environment = os.environ | ONE_THREAD | {"TORCHINDUCTOR_COMPILE_THREADS": "2"}
    assert subprocess.run(command, cwd=ROOT, env=environment, process_group=0).returncode == 128 + signal.SIGTERM
    assert saved_steps(tmp_path / "run") == [2]


@pytest.mark.slow
@pytest.mark.parametrize(("timeout_s", "save_s", "saves"), [(600, 0, True), (1, 20, False)])
def test_a_local_launch_obeys_the_shutdown_timeout(overrides_for, tmp_path, capsys, timeout_s, save_s, saves):
    """PyTorch's own 30 s would let both saves finish."""
    assert main(["launch", "--dry", *overrides_for("run", "cluster=local", "cluster.ranks_per_node=2")]) == 0
    launcher = shlex.split(capsys.readouterr().out.splitlines()[-1].partition("--no-python")[0])
    rank = f"trap 'sleep {save_s}; touch saved$RANK; exit' INT; touch ready$RANK; while :; do sleep 0.1; done"
    environment = os.environ | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(timeout_s), "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([*launcher, "--no-python", "bash", "-c", rank], cwd=tmp_path, env=environment) as job:
        try:
            wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2, "the ranks")
        finally:
            job.send_signal(signal.SIGINT)
    assert len(list(tmp_path.glob("saved*"))) == 2 * saves


def test_a_second_ctrl_c_does_not_wait_for_the_step():
    done = subprocess.run([sys.executable, "-c", CTRL_C_TWICE], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "interrupted within the step\n"
