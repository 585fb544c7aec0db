"""Machines whose driver does not work, or that differ from the others of their job."""

import json
import shutil
import socket
import subprocess

import pytest
import torch

from benchmarks.speed.request import run_python
from dinotrain.distributed import process_groups
from dinotrain.distributed.devices import gpu_for
from dinotrain.distributed.ranks import World
from dinotrain.errors import UserError
from dinotrain.utils import stalls
from tests.support.processes import ONE_THREAD
from tests.support.run_outputs import losses

# Stands in for libcuda and NVML of a driver for CUDA 11.4 with one GPU. PyTorch and its CUDA runtime are the real ones.
OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }
"""
RANKS = """
import contextlib, io, json, os, sys
import torch._dynamo, dinotrain.train.setup  # once for all ranks
from dinotrain.cli import main

for environment, commands, out in json.loads(sys.argv[1]):
    if not os.fork():
        os.environ.update(environment)
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            statuses = [main(command) for command in commands]
        refusals = [line for line in errors.getvalue().splitlines() if line.startswith("dinotrain: ")]
        with open(out, "w") as file:
            json.dump([statuses, refusals], file)
        os._exit(0)
with contextlib.suppress(ChildProcessError):
    while True:
        assert os.wait()[1] == 0
"""


def run_ranks(folder, ranks, environment):
    """Each rank has its own variables and commands. Returns each one's exit statuses and error messages."""
    outs = [folder / f"rank_{number}.json" for number in range(len(ranks))]
    work = [(*rank, str(out)) for rank, out in zip(ranks, outs, strict=True)]
    assert run_python(["-c", RANKS, json.dumps(work)], 300, environment=ONE_THREAD | environment) is None
    return [json.loads(out.read_text()) for out in outs]


@pytest.mark.skipif(not (torch.version.cuda and shutil.which("gcc")), reason="needs gcc, and torch built for CUDA")
def test_every_command_refuses_a_driver_that_is_too_old_unless_the_cpu_is_asked_for(overrides_for, photos, tmp_path):
    for library in ("libcuda.so.1", "libnvidia-ml.so.1"):
        command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / library]
        subprocess.run(command, input=OLD_DRIVER, text=True, check=True)
    model = f"model={tmp_path / 'run'}"
    embed = ["embed", model, f"data.path={photos}", f"out={tmp_path / 'features'}"]
    refused = [
        ["train", *overrides_for("auto", "compute.device=auto")],
        ["train", *overrides_for("cuda", "compute.device=cuda")],
        ["launch", "--dry", "recipe=demo", "cluster=local"],
        embed,
        ["eval", "task=knn", model, f"train={photos}", "holdout=0.3", f"out={tmp_path / 'scores'}"],
        ["curate", model, f"data.path={photos}", f"out={tmp_path / 'curated'}"],
    ]
    commands = [["train", *overrides_for("run", "run.steps=1")], *refused, [*embed, "device=cpu"]]
    driver = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    ((statuses, refusals),) = run_ranks(tmp_path, [({}, commands)], driver)
    assert statuses == [0, *[2] * len(refused), 0]
    for refusal, key in zip(refusals, ["compute.device"] * 3 + ["device"] * 3, strict=True):
        assert "driver supports CUDA 11.4" in refusal and "update the driver" in refusal
        assert refusal.endswith(f"set {key}=cpu")


@pytest.mark.parametrize(
    ("cause", "gpus", "is_refused"),
    [
        ("Found no NVIDIA driver on your system.", 0, False),
        ("No CUDA GPUs are available", 0, False),
        ("The NVIDIA driver on your system is too old (found version 12040).", 0, False),  # its GPUs are hidden
        ("Found no NVIDIA driver on your system.", 8, True),  # a container with NVML alone
        ("Error 803: system has unsupported display driver / cuda driver combination", 0, True),
    ],
)
def test_only_a_machine_without_gpus_falls_back_to_the_cpu(monkeypatch, cause, gpus, is_refused):
    def fail():
        raise RuntimeError(cause)

    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if gpus else "")
    if is_refused:
        with pytest.raises(UserError, match="repair the NVIDIA driver"):
            gpu_for("auto", World(), "device")
    else:
        assert gpu_for("auto", World(), "device") is None


def test_an_old_driver_is_refused_on_a_mig_slice_which_nvml_does_not_count(monkeypatch):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1234")
    with pytest.raises(UserError, match="update the driver"):
        gpu_for("auto", World(), "device")


def test_unequal_machines_all_stop_and_name_the_cause_or_train_together(overrides_for, train, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "3"}
    settings = "batch.size=12", "run.steps=2"
    full = ["train", *overrides_for("run", *settings, "compute.sharding=full")]
    ranks = []
    for rank, (local_rank, local_size) in enumerate([(0, 1), (0, 2), (1, 2)]):
        place = {"RANK": str(rank), "LOCAL_RANK": str(local_rank), "LOCAL_WORLD_SIZE": str(local_size)}
        commands = [
            ["train", *overrides_for("run", *settings)],
            [*full, "compute.device=cuda"] if rank else full,
            [*full, f"compute.precision={'bf16' if rank else 'float32'}"],
            [*full, "compute.precision=float32"],
        ]
        ranks.append((place, commands))
    ends = run_ranks(tmp_path, ranks, job | {"CUDA_VISIBLE_DEVICES": ""})
    assert ends[0] == ends[1] == ends[2]
    statuses, (unequal, no_gpu, precision) = ends[0]
    assert statuses == [2, 2, 2, 0]
    assert "(rank 0) has 1 process, and" in unequal and "(rank 1) has 2 processes; start the same number" in unequal
    assert "(rank 1): this node has 0 GPUs" in no_gpu
    assert "has float32, and" in precision
    torch.testing.assert_close(
        losses(tmp_path / "run"), losses(train("alone", *settings, "compute.precision=float32")), atol=1e-4, rtol=0
    )


def test_a_machine_that_waits_for_the_others_says_so(monkeypatch, capsys):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", "0")
    monkeypatch.setattr(process_groups, "_TIMEOUT_MARGIN_S", 0)
    monkeypatch.setattr(stalls, "BEAT_S", 0.1)
    with (
        pytest.raises(torch.distributed.DistError),
        process_groups.process_group(World(size=2), torch.device("cpu"), 1),
    ):
        pass
    assert "dinotrain: still waiting for all 2 ranks to join, after" in capsys.readouterr().err
