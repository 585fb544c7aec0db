"""FSDP, NCCL, and a sharded save and resume, on this machine's GPUs. `make gpu-check` runs it.

With CPU_RANKS=2 in the environment, the same code runs with gloo. Other tests cover that ground in CI.
"""

import json
import os
import shutil

import pytest
import torch

from benchmarks.quality.soak import stored_state
from dinotrain.runs.folder import RunFolder
from tests.support.processes import torchrun
from tests.support.run_outputs import losses
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

CPU_RANKS = int(os.environ.get("CPU_RANKS", 0))
MAX_RANKS = 8
SETTINGS = [*AT_PEAK_LR, "run.steps=4", "batch.size=16", "batch.micro=2", "model.layer_scale=0.5", "data.workers=0"]
SETTINGS += ["compute.precision=bf16", "compute.compile=false", "checkpoint.every=2"]
# In bf16, a lone rank also uses FSDP when it may keep no copy of the weights.
SHARDED = ["compute.keep_weights_mib=0", "compute.deterministic=true"]
BF16_LOSS_LIMIT = 0.05


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), *["cpu"] * bool(CPU_RANKS)])
def test_a_sharded_run_saves_resumes_and_agrees_with_one_process(
    device, overrides_for, train, tmp_path, record_property
):
    available = torch.cuda.device_count() if device == "cuda" else CPU_RANKS
    ranks = max(count for count in (1, 2, 4, MAX_RANKS) if count <= available)
    shards = ranks // 2 if ranks >= 4 else ranks  # with replicas where there are enough GPUs
    record_property("ranks", ranks)
    record_property("shards", shards)
    settings = [*SETTINGS, f"compute.device={device}"]
    sharded = [*settings, *SHARDED, f"compute.shard_size={shards}"]
    runs = [
        overrides_for("unbroken", *sharded),
        overrides_for("resumed", *sharded, "run.stop_at=2"),
        overrides_for("resumed", *sharded),
    ]
    assert "resuming from step 2" in torchrun(ranks, "-m", "tests.support.sharded_script", json.dumps(runs))

    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    assert len(list(RunFolder(resumed).checkpoint_path(2).glob("*.distcp"))) >= shards
    assert losses(resumed) == losses(unbroken)
    assert_same(stored_state(resumed), stored_state(unbroken))

    plain = train("plain", *settings)
    torch.testing.assert_close(losses(unbroken), losses(plain), atol=BF16_LOSS_LIMIT, rtol=0)

    shutil.rmtree(RunFolder(resumed).checkpoint_path(4))
    train("resumed", *settings, "compute.keep_weights_mib=3072", "compute.shard_size=1", "compute.deterministic=false")
    assert (resumed / "train.log").read_text().count("resuming from step 2") == 2
    torch.testing.assert_close(losses(resumed), losses(plain), atol=BF16_LOSS_LIMIT, rtol=0)
