"""Checkpoints that are damaged, hostile, old, too large for the disk, or opened by another number of ranks."""

import copy
import errno
import hashlib
import json
import os
import pickle
import resource
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import dinotrain
from benchmarks.quality.soak import WAYS, _moment, soak, stored_state
from dinotrain.cli.entry import main
from dinotrain.config.schema.operation import CheckpointConfig
from dinotrain.config.schema.training import Config
from dinotrain.eval.online import OnlineEvaluation
from dinotrain.resolve.training import load_config
from dinotrain.runs import checkpoint, saver
from dinotrain.runs.checkpoint import Checkpoint, manifest_checksum
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.saver import Saver
from dinotrain.train.setup import run_training
from tests.support.paths import ROOT
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records, saved_steps, weights
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR

STORED = ROOT / "tests/stored"
DATA = "__0_0.distcp"


def flip_a_bit(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place(content)] ^= 2
    path.write_bytes(content)


DAMAGE = {
    "flipped": lambda saved: flip_a_bit(saved / DATA),
    "truncated": lambda saved: os.truncate(saved / DATA, 5000),
    "torn": lambda saved: (saved / DATA).unlink(),
    "flipped-table": lambda saved: flip_a_bit(saved / "chunks.npz"),
    "flipped-index": lambda saved: flip_a_bit(saved / ".metadata"),
    "copied-without-hidden-files": lambda saved: (saved / ".metadata").unlink(),
    "flipped-format": lambda saved: flip_a_bit(saved / "checkpoint.json", lambda content: content.index(b"1")),
    "truncated-manifest": lambda saved: os.truncate(saved / "checkpoint.json", 100),
    "no-manifest": lambda saved: (saved / "checkpoint.json").unlink(),
}


def reseal(saved, **changes):
    """As a stranger could: checksums show damage, not intent."""
    manifest = json.loads((saved / "checkpoint.json").read_text()) | changes
    manifest["checksums"] = {
        name: hashlib.sha256((saved / name).read_bytes()).hexdigest() for name in manifest["checksums"]
    }
    (saved / "checkpoint.json").write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))


def test_a_damaged_checkpoint_is_named_set_aside_and_passed_over(train, capsys):
    run = train("run", *AT_PEAK_LR, "checkpoint.every=2")
    wanted, newest = (losses(run), weights(run)), run / "checkpoints/step_00000006"
    for kind, damage in DAMAGE.items():
        damage(newest)
        with pytest.raises(dinotrain.UserError):
            dinotrain.load_backbone(newest)
        capsys.readouterr()
        train("run", *AT_PEAK_LR, "checkpoint.every=2")
        shown = capsys.readouterr().out
        assert f"{newest} is damaged" in shown and "resuming from step 4" in shown, kind
        assert losses(run) == wanted[0]
        assert_same(weights(newest), wanted[1])
    assert len(list((run / "checkpoints").glob("damaged_step_00000006*"))) == len(DAMAGE)


def test_without_a_sound_checkpoint_the_run_stops_every_time(train, refusal):
    run = train("run", "checkpoint.every=3")
    shutil.rmtree(run / "backbone")
    for saved in (run / "checkpoints").iterdir():
        flip_a_bit(saved / DATA)
    for _ in range(2):
        assert "no valid checkpoint" in refusal("run")
    assert saved_steps(run) == [3, 6] and len(losses(run)) == 6


def test_a_newer_checkpoint_is_not_taken_for_a_damaged_one(train, refusal):
    run = train("run", "checkpoint.every=3")
    reseal(run / "checkpoints/step_00000006", config={"invented": 1})
    assert "a newer dinotrain" in refusal("run")
    reseal(run / "checkpoints/step_00000006", format=99)
    assert "format 99" in refusal("run")
    assert saved_steps(run) == [3, 6]


class Anonymous(dcp.FileSystemWriter):
    def storage_meta(self):
        return None


class Payload:
    def __init__(self, witness):
        self.witness = witness

    def __reduce__(self):
        return os.mkdir, (str(self.witness),)


@pytest.mark.parametrize("place", ["index", "value", "tensor"])
def test_a_strangers_checkpoint_runs_no_code(train, refusal, tmp_path, place):
    run = train("run", "run.stop_at=1")
    saved, payload = run / "checkpoints/step_00000001", Payload(tmp_path / "ran")
    if place == "index":
        (saved / ".metadata").write_bytes(pickle.dumps(payload))
    elif place == "value":
        state = stored_state(run) | {"ema.backbone.cls_token": payload}
        dcp.save(state, storage_writer=Anonymous(saved), no_dist=True)
    else:
        index = pickle.loads((saved / ".metadata").read_bytes())
        torch.save(payload, saved / DATA)
        for where in index.storage_data.values():
            where.offset, where.length = 0, (saved / DATA).stat().st_size
        (saved / ".metadata").write_bytes(pickle.dumps(index))
    reseal(saved, checksums=[".metadata", DATA])  # without our table, so that the pickle is read
    assert "cannot load" in refusal("run")
    with pytest.raises(dinotrain.UserError, match="cannot load"):
        dinotrain.load_backbone(saved)
    assert not payload.witness.exists()


def test_pytorchs_own_reader_opens_a_checkpoint_of_replicas_and_uneven_shards(overrides_for, tmp_path):
    settings = "run.steps=1", "batch.size=16", "compute.shard_size=2", "heads.cls.prototypes=51"
    torchrun(4, "-m", "dinotrain", "train", *overrides_for("run", *settings))
    dcp_to_torch_save(tmp_path / "run/checkpoints/step_00000001", tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt"), stored_state(tmp_path / "run"))
    assert_same(weights(tmp_path / "run/checkpoints/step_00000001"), weights(tmp_path / "run/backbone"))


def test_loading_is_strict(train, refusal):
    train("plain", "run.stop_at=1")
    assert "lacks centre.cls" in refusal("plain", "loss.targets=centering", "run.accept_changes=true")
    train("centred", "run.stop_at=1", "loss.targets=centering")
    assert "holds centre.cls" in refusal("centred", "loss.targets=sinkhorn", "run.accept_changes=true")


@pytest.mark.parametrize("every", [1, 100], ids=["in-the-background", "at-the-end"])
def test_a_full_disk_leaves_earlier_checkpoints_whole(train, refusal, finished_run, every):
    run = train("run", "run.stop_at=2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # writes past it fail as on a full disk
    try:
        message = refusal("run", f"checkpoint.every={every}", "checkpoint.keep=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in message and "File too large" in message
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step_00000002"]
    assert_same(weights(train("run")), weights(finished_run))


def test_the_last_few_and_every_mth_stay(train):
    run = train("run", "run.steps=12", "checkpoint.every=2", "checkpoint.keep=2", "checkpoint.keep_every=3")
    assert saved_steps(run) == [3, 6, 9, 10, 12]
    assert str(run).encode() not in (run / "checkpoints/step_00000012/.metadata").read_bytes()


def test_a_background_save_holds_the_values_of_its_moment(tmp_path):
    folder, tensors = RunFolder(tmp_path), {"counter": torch.zeros(1 << 20)}
    with Saver(folder, CheckpointConfig(), torch.device("cpu")) as saver:
        saver.save(Checkpoint(folder.checkpoint_path(1), 1, Config(), 0, ""), tensors)
        tensors["counter"] += 1
    assert not stored_state(tmp_path)["counter"].any()


@pytest.mark.slow
def test_saved_on_two_ranks_and_resumed_on_one_two_and_four(train, overrides_for, tmp_path):
    settings = [*AT_PEAK_LR, "model.layer_scale=0.1", "batch.size=16", "run.steps=14", "checkpoint.every=2"]
    settings += ["checkpoint.keep=null", "eval.holdout=0.3", "eval.every=7"]
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("unbroken", *settings))
    unbroken = tmp_path / "unbroken"
    for ranks in (1, 2, 4):
        run = shutil.copytree(unbroken, tmp_path / str(ranks))
        for step in range(8, 15, 2):
            shutil.rmtree(RunFolder(run).checkpoint_path(step))
        flip_a_bit(run / "checkpoints/step_00000006/__1_0.distcp")  # only one of the ranks will read this file
        if ranks == 1:
            train("1", *settings)
        else:
            assert "resuming from step 4" in torchrun(
                ranks, "-m", "dinotrain", "train", *overrides_for(str(ranks), *settings)
            )
        tolerance = {"atol": 0 if ranks == 2 else 1e-4, "rtol": 0}
        torch.testing.assert_close(losses(run), losses(unbroken), **tolerance)
        torch.testing.assert_close(stored_state(run), stored_state(unbroken), **tolerance)
        torch.testing.assert_close(records(run / "eval.jsonl"), records(unbroken / "eval.jsonl"), **tolerance)


def test_the_soak_waits_for_metrics_that_follow_the_first_line_of_the_log(tmp_path):
    has_come = _moment(run := RunFolder(tmp_path), step=1, delay_s=-1)
    run.log.write_text("step 1/150  loss 4.1391\n")
    assert not has_come()
    run.metrics.write_text('{"step": 1}\n')
    assert has_come()


@pytest.mark.slow
def test_killed_at_random_moments_and_across_the_freeze(overrides_for, tmp_path):
    settings = overrides_for("unused", *AT_PEAK_LR, "run.steps=150", "schedule.freeze.steps=75", recipe="ibot_vits16")
    kills = soak(settings, tmp_path, kills=5, ranks=1, seed=1, ways=WAYS)
    assert len({kill.way for kill in kills}) == 5 and kills[0].saved_step < 75 < kills[-1].logged_step


def test_a_run_stored_in_format_1_resumes(tmp_path):
    run = shutil.copytree(STORED / "run_format_1", tmp_path / "run")
    recorded = json.loads((STORED / "run_format_1.json").read_text())
    assert_same(weights(run / "backbone"), weights(run / "checkpoints/step_00000003"))
    assert main(["train", *recorded["words"], f"run.dir={run}"]) == 0
    assert [loss for _, loss in losses(run)] == pytest.approx(recorded["losses"], abs=1e-4)


def test_a_storage_fault_that_may_pass_is_no_mistake_of_the_users(overrides_for, monkeypatch):
    def stale(*arguments):
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(checkpoint, "publish_folder", stale)
    with pytest.raises(OSError, match=r"cannot write .* Stale file handle"):
        run_training(load_config(overrides_for("run", "run.steps=1")))


def test_the_staging_buffers_that_a_gpu_keeps_make_room_for_a_gram_teacher(train, monkeypatch):
    stager = saver.BlockingAsyncStager
    monkeypatch.setattr(saver, "BlockingAsyncStager", lambda **unused: stager(cache_staged_state_dict=True))
    monkeypatch.setattr(
        "torch.distributed.checkpoint.staging._create_cpu_state_dict", lambda state, **unused: copy.deepcopy(state)
    )
    assert saved_steps(train("run", "schedule.gram_weight.peak=1", "gram.start_step=3", "checkpoint.every=2")) == [
        2,
        4,
        6,
    ]


def test_a_step_is_saved_before_it_is_scored_and_damaged_metrics_block_no_resume(train, refusal, tmp_path, monkeypatch):
    train("run", "run.stop_at=2")
    with (tmp_path / "run/metrics.jsonl").open("ab") as file:
        file.write(b'\0\0\0"loss": 1}\n')
    with monkeypatch.context() as patch:
        patch.setattr(OnlineEvaluation, "look", lambda *arguments: open(tmp_path))  # noqa: PTH123, SIM115
        refusal("run")
    assert saved_steps(tmp_path / "run") == [2, 6]
    assert [record["step"] for record in records(train("run") / "eval.jsonl")] == [0, 6]
