"""Plans, batch scripts, profiles and requeue decisions. `test_slurm.py` has what needs a real SLURM."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from benchmarks.quality.soak import stored_state
from benchmarks.speed.pretend import pretend_world
from benchmarks.speed.traced import trace
from dinotrain import UserError
from dinotrain.cli.entry import main
from dinotrain.config.groups import group_options
from dinotrain.config.network import NetworkSpec
from dinotrain.config.parse_errors import DEFAULTS_EXAMPLE
from dinotrain.data.loader import usual_workers
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.launch.plan.command import make_plan
from dinotrain.launch.slurm.client import JobState
from dinotrain.launch.slurm.requeue import decide
from dinotrain.launch.slurm.script import build_executor
from dinotrain.resolve.training import load_config
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.launches import Ending, LaunchFolder, launches_of
from dinotrain.train.infra.memory import MemoryEstimate
from tests.support.paths import ROOT
from tests.support.run_outputs import losses

AWKWARD = "my photos; $(touch gotcha) `touch gotcha` 'a' \"b\" #c"


def plan(*overrides):
    return make_plan(load_config(overrides))


def test_a_dry_launch_of_the_7b_needs_neither_slurm_nor_data(tmp_path):
    command = ["make", "-s", "launch", "RECIPE=dinov3_7b", "NODES=32", "DRY=1", f"PYTHON={sys.executable}"]
    command += [f"DATA={AWKWARD} $(shell touch gotcha)", f"ARGS=run.dir={tmp_path / 'run'}"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    for part in ("4096 images = 256 ranks × 1 accumulated × 16", "3.70M patch tokens", "6.7B parameters", " days "):
        assert part in shown
    for option in ("nodes=32", "gpus-per-node=8", "ntasks-per-node=8", "signal=USR2@300", "requeue"):
        assert f"\n#SBATCH --{option}\n" in shown
    assert f"data.path={AWKWARD} $(shell touch gotcha) does not exist" in shown
    assert "will not fit" not in shown
    assert not (ROOT / "gotcha").exists() and not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", group_options("recipe"))
def test_every_recipe_has_a_plan(recipe):
    shown = plan(f"recipe={recipe}", f"cluster.nodes={32 if '7b' in recipe else 1}")
    assert "checkpoint" in shown and "will not fit" not in shown


def test_a_job_that_cannot_fit_is_told_what_would():
    overrides = ["recipe=dinov3_7b", "cluster=a100", "cluster.card_gib=24", "cluster.nodes=1"]
    shown = plan(*overrides)
    assert "will not fit" in shown and "linear maps are in bf16" in shown
    remedies = re.findall(r"this fits: (.*?)\.(?: |$)", shown)
    assert remedies and "batch." not in remedies[0]
    for remedy in remedies:
        assert "will not fit" not in plan(*overrides, *remedy.split())


def test_a_number_of_nodes_that_cannot_share_the_batch_is_refused():
    with pytest.raises(UserError, match=r"248 ranks cannot share.*batch\.size=3968"):
        plan("recipe=dinov3_7b", "cluster.nodes=31")
    assert "248 ranks × 1 accumulated" in plan("recipe=dinov3_7b", "cluster.nodes=31", "batch.size=3968")


def test_mail_a_smoke_test_and_an_awaited_job_reach_the_script():
    command = ["make", "-s", "launch", "RECIPE=demo", "DRY=1", "SMOKE=1", "AFTER=12", f"PYTHON={sys.executable}"]
    shown = subprocess.check_output([*command, "ARGS=cluster.mail=me@example.org"], cwd=ROOT, text=True)
    for option in ("dependency=afterok:12", "mail-user=me@example.org", "mail-type=END,FAIL,REQUEUE", "time=60"):
        assert f"\n#SBATCH --{option}\n" in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [
        (["recipe=dinov3_7b"], 256),
        (["recipe=dinov3_7b", "compute.recompute=selective"], 256),
        (["recipe=dinov3_7b", "compute.recompute=full", "compute.sharding=hybrid", "batch.size=512"], 16),
        (["recipe=dinov3_vitl16"], 32),
        (["recipe=ibot_vits16"], 8),
        (["recipe=dinov3_7b_gram"], 256),
        (["recipe=dinov3_7b_highres"], 256),
        (["recipe=dinov2_vitg14_highres"], 256),
        (["recipe=dinov3_distill"], 48),
    ],
    ids=["7b", "7b-selective", "7b-accumulating", "vitl", "ibot", "gram", "highres", "vitg-highres", "distill"],
)
def test_the_plan_agrees_with_the_traced_step(overrides, ranks, photos):
    large = load_config(["recipe=dinov3_7b"])
    teacher = NetworkSpec(large.model, large.heads) if "distill" in overrides[0] else None
    row = trace(load_config(overrides), open_source(str(photos), "data.path"), pretend_world(ranks), teacher)
    assert row["peak_memory_mib"] < 0.9 * 80e9 / 2**20
    assert row["planned_memory_mib"] == pytest.approx(row["peak_memory_mib"], rel=0.1)
    assert row["planned_sent_mib"] == pytest.approx(row["sent_mib"], rel=0.03)


def test_the_planned_checkpoint_size_is_the_real_one(train, overrides_for):
    stored = stored_state(train("run", "run.steps=1", "schedule.gram_weight.peak=1"), 1)
    planned = MemoryEstimate(load_config(overrides_for("run", "schedule.gram_weight.peak=1")), World(), None, None)
    assert planned.checkpoint_bytes() == sum(tensor.nbytes for tensor in stored.values() if tensor.ndim)


@pytest.fixture
def own(tmp_path):
    """A user's folder, with files as an editor on Windows saves them."""
    folder = tmp_path / "my conf, v2"
    files = {
        "recipe/mine.yaml": "defaults: [dinov3_vits16, _self_]\nbatch: {size: 128}\n",
        "cluster/site.yaml": "defaults: [a100, _self_]\npartition: gpu\naccount: 1234\ndata: /site/images\n"
        "setup:\n  - export CACHE=${HOME}/cache\nenvironment: {NCCL_DEBUG: WARN, THREADS: 4}\n"
        "sbatch: {exclusive: true, mail-type: END}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    return folder


def test_the_suggested_way_to_choose_a_size_in_a_recipe_works(own):
    (own / "recipe/mine.yaml").write_text(DEFAULTS_EXAMPLE)
    assert load_config(["recipe=mine"], str(own)).model.dim == 768


def test_the_plan_counts_a_teacher_that_another_job_has_yet_to_train(tmp_path, capsys):
    LaunchFolder.create(RunFolder(tmp_path), load_config(["recipe=dinov3_7b"])).record_job("7")
    assert (
        main(["plan", "recipe=dinov3_distill", "cluster.nodes=6", f"distill.teacher={tmp_path}", "cluster.after=7"])
        == 0
    )
    assert float(re.search(r"([\d.]+) TFLOP a step", capsys.readouterr().out)[1]) > 2 * 6.7e9 * 2 * 256 * 40 / 1e12
    launches_of(RunFolder(tmp_path))[0].record_job("7", "failed")
    assert main(["plan", "recipe=dinov3_distill", f"distill.teacher={tmp_path}", "cluster.after=7"]) == 2


def test_a_dry_scaling_benchmark_submits_nothing(tmp_path):
    command = ["make", "-s", "bench", "NODES=12", "DRY=1", f"PYTHON={sys.executable}", f"ARGS=--out={tmp_path}"]
    assert "[1, 2, 4, 8, 12] nodes" in subprocess.check_output(command, cwd=ROOT, text=True)
    assert not list(tmp_path.iterdir())


def test_recipes_and_profiles_come_from_the_users_folder(own, tmp_path, monkeypatch):
    config = load_config(["recipe=mine", "cluster=site", "cluster.environment.NOTE=a b,$c"], str(own))
    assert (config.name, config.batch.size, config.model.registers, config.cluster.card) == ("mine", 128, 4, "A100")
    lines = build_executor(config, LaunchFolder(tmp_path), 8).script().splitlines()
    for option in ("partition=gpu", "account=1234", "exclusive", "mail-type=END"):
        assert f"#SBATCH --{option}" in lines
    assert {"export CACHE=${HOME}/cache", "export THREADS=4", "export NOTE='a b,$c'"} <= set(lines)
    monkeypatch.setenv("DINOTRAIN_CONF", str(own))
    monkeypatch.setenv("DINOTRAIN_DATA", "/from/environment")
    choices = ([], ["cluster=site"], ["cluster=site", "data.path=given"])
    paths = [load_config(["recipe=mine", *overrides]).data.path for overrides in choices]
    assert paths == ["/from/environment", "/site/images", "given"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("recipe/demo.yaml", "seed: 1", "name of a built-in recipe"),
        ("recipe/other.yml", "seed: 1", "must end in .yaml"),
        ("recipe/mine.yaml", "defaults: [demo, _self_]\nbatch: {sise: 1}", "sise"),
        ("recipe/mine.yaml", "defaults: [demo, _self_]\nrun: {epochs: 3}", "both run.steps and run.epochs"),
        ("recipe/mine.yaml", "batch:\n\tsize: 1", "mine.yaml"),
        ("recipe/mine.yaml", "defaults: demo", "must list other files"),
        ("recipe/mine.yaml", "defaults: [mine, _self_]", "must list other files"),
        ("recipe/mine.yaml", "defaults: [demoo, _self_]", "did you mean demo"),
        ("recipe/mine.yaml", "defaults: [demo, _self_]\nrun: {stepz: 2}", "did you mean run.steps"),
        ("recipe/mine.yaml", "defaults: [demo, _self_]\nrun.steps: 2", "a file nests its parts"),
        ("recipe/mine.yaml", "defaults: [demo, _self_]\nmodel: vit_b", "override /model: vit_b"),
        ("cluster/site.yaml", "setup: module load cuda", "setup"),
    ],
)
def test_mistakes_in_the_users_folder_are_named(own, name, text, message):
    (own / name).write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(["recipe=mine", "cluster=site"], str(own))


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("run.dir=runs/100%", "holds '%'"),
        ("run.dir=runs/a\nb", r"holds '\n'"),
        ("cluster.sbatch.comment=a\ntouch b", "one line"),
        ("cluster.environment.A;B=1", "A;B"),
        ("cluster.hours=0.05", "leaves no time"),
    ],
)
def test_what_slurm_would_misread_is_refused(word, message, capsys):
    assert main(["launch", "--dry", "recipe=dinov3_vitl16", word]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_without_sbatch_the_local_command_is_given_and_works(overrides_for, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert main(["launch", *overrides_for(AWKWARD, "cluster.nodes=1", "cluster.gpus_per_node=2")]) == 2
    message = capsys.readouterr().err
    assert "no sbatch" in message and not (tmp_path / AWKWARD).exists()
    command = [sys.executable, "-m", *shlex.split(message.partition("machine: ")[2]), "cluster.ranks_per_node=2"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"2 \xc3\x97 cpu" in done.stdout and len(losses(tmp_path / AWKWARD)) == 6
    assert not (tmp_path / "gotcha").exists() and (tmp_path / AWKWARD / "compile_cache/node_0").exists()


RUNNING, CANCELLED = JobState("RUNNING", "None", "N/A"), JobState("COMPLETING", "None", "N/A")
PREEMPTED, TIMED_OUT = JobState("RUNNING", "None", "2026-01-01T10:00:00"), JobState("COMPLETING", "TimeLimit", "N/A")


@pytest.mark.parametrize(
    ("ending", "job", "crashes", "requeues"),
    [
        (Ending.TIME_LIMIT, RUNNING, 0, True),
        (Ending.TIME_LIMIT, CANCELLED, 0, False),
        (Ending.TERMINATED, TIMED_OUT, 0, True),
        (Ending.TERMINATED, PREEMPTED, 0, True),
        (Ending.TERMINATED, CANCELLED, 0, False),
        (Ending.TERMINATED, RUNNING, 0, False),
        (Ending.CRASHED, RUNNING, 3, True),
        (Ending.CRASHED, RUNNING, 4, False),
        (Ending.CRASHED, CANCELLED, 1, False),
        (Ending.REFUSED, PREEMPTED, 0, False),
        (Ending.FINISHED, PREEMPTED, 0, False),
        (Ending.INTERRUPTED, RUNNING, 0, False),
    ],
)
def test_when_a_job_is_requeued(ending, job, crashes, requeues):
    assert decide(ending, job, crashes, max_crashes=3).requeue == requeues


@pytest.mark.parametrize("state", ["SIGNALING", "STOPPED", "SUSPENDED", "RESIZING", "CONFIGURING"])
def test_a_flag_on_a_running_job_does_not_end_it(state):
    job = RUNNING._replace(state=state)
    assert job.is_live and not job.is_waiting
    assert decide(Ending.TERMINATED, PREEMPTED._replace(state=state), 0, max_crashes=3).requeue
    assert decide(Ending.TIME_LIMIT, job, 0, max_crashes=3).requeue
    assert decide(Ending.CRASHED, job, 1, max_crashes=3).requeue


@pytest.mark.parametrize(
    ("states", "is_live", "is_waiting"),
    [
        ("PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT", True, True),
        ("COMPLETING STAGE_OUT", True, False),
        (
            "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT",
            False,
            False,
        ),
    ],
)
def test_a_job_that_slurm_has_ended_or_requeued_is_left_alone(states, is_live, is_waiting):
    for job in (PREEMPTED._replace(state=state) for state in states.split()):
        assert (job.is_live, job.is_waiting) == (is_live, is_waiting)
        assert not decide(Ending.TERMINATED, job, 0, max_crashes=3).requeue


def test_a_new_checkpoint_resets_the_count_of_crashes(tmp_path):
    assert [LaunchFolder(tmp_path).count_crash(step) for step in (0, 0, 500, 500, 500)] == [1, 2, 1, 2, 3]


def test_a_slurm_task_has_its_cores_to_itself(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(10))
    assert usual_workers(None, World(size=8, local_size=8), on_gpu=True).count == 1
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "10")
    assert usual_workers(None, World(size=8, local_size=8), on_gpu=True).count == 9
