"""`continue` and `continue_quick`: the memory through resumes and ranks, and what follows from the number of images."""

import shutil

import numpy as np
import pytest
import torch
import transformers

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.config.lengths import resolve_lengths
from dinotrain.errors import UserError
from dinotrain.resolve.training import load_config, training_settings
from dinotrain.runs.checkpoint import Checkpoint
from dinotrain.runs.folder import RunFolder
from tests.support.adapted import HEAD, draw_tints
from tests.support.foreign_models import SMALL
from tests.support.processes import torchrun
from tests.support.run_outputs import records, weights
from tests.support.tensors import assert_same

IMAGES = 30
IN_ROUNDS = "neighbours.memory_size=16"  # of two steps
WITH_HEADS = ("recipe=continue", f"heads.cls={HEAD}", f"heads.patch={HEAD}", "crops.local_size=8")
FROZEN_FIRST = """\
defaults:
  - /method: dinov3
  - _self_
run: {steps: 5000, needs: [init.weights]}
batch: {size: 64, micro: 32}
heads:
  cls: {prototypes: 8192}
  patch: {prototypes: 8192}
optim: {layer_decay: 0.9}
schedule:
  lr_scaling: none
  backbone_freeze: {share: 0.5, most_steps: 1000}
  head_lr: 5.0e-4
  lr: {peak: 2.0e-5, warmup: {share: 0.05}}
  weight_decay: {peak: 0.04}
  momentum: {peak: 0.97}
  temperature: {start: 0.04, peak: 0.04}
checkpoint: {every: 500}
eval: {every: 500, holdout: 0.1}
"""


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    return draw_tints(tmp_path_factory.mktemp("adapting") / "tints", IMAGES // 3)


@pytest.fixture
def command(model, tints, tmp_path):
    def arguments(folder, *more):
        overrides = [
            "recipe=continue_quick",
            f"init.weights={model}",
            f"data.path={tints}",
            f"run.dir={tmp_path / folder}",
            "crops.global_size=16",
            "batch.size=8",
            "batch.micro=4",
            "run.steps=6",
            "schedule.lr.peak=1e-3",
            "log.every=1",
            "eval.holdout=0",
            "compute.device=cpu",
            "compute.precision=float32",
            *more,
        ]
        if not any(override.startswith("recipe=") for override in more):
            overrides.insert(0, "neighbours.max_image_size=24")
        return ["train", *{override.partition("=")[0]: override for override in overrides}.values()]

    return arguments


def stored_memory(run, step, rows):
    tensors = {"memory.features": torch.empty(rows, 32)}
    Checkpoint.open(RunFolder(run).checkpoint_path(step)).load_into(tensors)
    return tensors["memory.features"]


@pytest.mark.parametrize("more", [(), (IN_ROUNDS,), (IN_ROUNDS, *WITH_HEADS)], ids=["whole", "rounds", "heads"])
def test_resumes_within_and_between_rounds_give_the_same_weights(command, model, tmp_path, more):
    assert main(command("whole", *more)) == 0
    for stop_at in (1, 4, 6):
        assert main(command("parts", *more, f"run.stop_at={stop_at}")) == 0
    assert_same(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert not torch.equal(weights(tmp_path / "whole")["norm.weight"], weights(model)["norm.weight"])
    assert all(record["neighbours"] > 0 for record in records(tmp_path / "whole/metrics.jsonl"))


def test_two_ranks_agree_with_one(command, tmp_path):
    assert main(command("one", IN_ROUNDS)) == 0
    torchrun(2, "-m", "dinotrain", *command("two", IN_ROUNDS))
    one, two = ([line["loss"] for line in records(tmp_path / run / "metrics.jsonl")] for run in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-3)
    one, two = (stored_memory(tmp_path / run, 6, 16) for run in ("one", "two"))
    torch.testing.assert_close(two, one, atol=5e-3, rtol=0)


def test_the_memory_starts_as_the_test_features_and_leaves_out_an_unreadable_image(command, model, tints, tmp_path):
    images = shutil.copytree(tints, tmp_path / "images")
    (images / "red/9.png").write_bytes((images / "red/9.png").read_bytes()[:60])
    still = "neighbours.momentum=1", "neighbours.memory_size=40", "run.steps=4", "data.max_unreadable=1"
    assert main(command("run", f"data.path={images}", *still)) == 0
    out = dinotrain.embed(model=model, data=tints, image_size=24, out=tmp_path / "features")
    expected = torch.from_numpy(np.load(out / "cls-000000.npy")).float()
    memory = stored_memory(tmp_path / "run", 4, 40)
    torch.testing.assert_close(memory[: IMAGES - 1], expected[:-1], atol=1e-2, rtol=0)
    assert not memory[IMAGES - 1 :].any()


@pytest.mark.parametrize(("most", "embedded"), [(8, 16), (30, 24), (999, 32)])
def test_the_memory_is_embedded_between_the_sizes_of_the_crops_and_the_weights(
    command, model, tints, tmp_path, most, embedded
):
    start = tmp_path / "start"
    assert main(["export", f"model={model}", "image_size=32", f"out={start}"]) == 0
    still = "neighbours.momentum=1", f"neighbours.memory_size={IMAGES}", "run.steps=1"
    assert main(command("run", f"init.weights={start}", f"neighbours.max_image_size={most}", *still)) == 0
    out = dinotrain.embed(model=start, data=tints, image_size=embedded, out=tmp_path / "features")
    expected = torch.from_numpy(np.load(out / "cls-000000.npy")).float()
    torch.testing.assert_close(stored_memory(tmp_path / "run", 1, IMAGES), expected, atol=1e-2, rtol=0)


def test_a_resume_on_other_images_embeds_those(command, tmp_path):
    still = "neighbours.momentum=1", "neighbours.memory_size=40"
    assert main(command("run", *still, "run.stop_at=2")) == 0
    others = draw_tints(tmp_path / "others", 12, seed=1)
    assert main(command("run", *still, f"data.path={others}", "run.accept_changes=true")) == 0
    assert stored_memory(tmp_path / "run", 6, 40).any(1).sum() == 36


def test_a_run_without_heads_can_be_planned_exported_and_continued(command, tmp_path, capsys):
    assert main(command("quick")) == 0
    assert main(["plan", *command("planned")[1:]]) == 0
    assert main(["export", f"model={tmp_path / 'quick'}", f"out={tmp_path / 'exported'}"]) == 0
    assert main(["export", f"model={tmp_path / 'quick'}", "format=official", f"out={tmp_path / 'official'}"]) == 0
    assert main(command("long", *WITH_HEADS, f"init.weights={tmp_path / 'quick'}", "run.steps=1")) == 0
    assert main(command("high", "recipe=highres", f"init.weights={tmp_path / 'quick'}")) == 2
    assert "set init.carry=backbone" in capsys.readouterr().err


@pytest.mark.parametrize(("patch", "sizes"), [(14, [56, 84, 112]), (16, [64, 80, 112])])
def test_the_quick_recipe_fits_its_crops_to_the_patches(tints, tmp_path, patch, sizes):
    architecture = transformers.Dinov2Config(**SMALL | {"patch_size": patch})
    transformers.Dinov2Model(architecture).save_pretrained(tmp_path / "model")
    config, _ = training_settings(["recipe=continue_quick", f"init.weights={tmp_path / 'model'}", f"data.path={tints}"])
    assert [row[0] for row in config.crops.sizes] == sizes


def test_the_quick_recipe_asks_for_its_weights(command, capsys):
    assert main([word for word in command("run") if not word.startswith(("init.", "crops."))]) == 2
    assert "needs init.weights=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "images", "steps", "prototypes"),
    [
        ("", 300, 500, 128),
        ("", 16_000, 5000, 1024),
        ("", 10**8, 50_000, 65_536),
        ("run.epochs=2 heads.cls.prototypes=50", 320, 10, 50),
        ("run.steps=7 heads.cls.prototypes=65536", 320, 7, 65_536),
    ],
)
def test_the_length_and_the_heads_follow_the_images_unless_they_are_given(overrides, images, steps, prototypes):
    config = resolve_lengths(load_config(["recipe=continue_pathology", *overrides.split()]), images)
    assert (config.run.steps, config.heads.cls.prototypes) == (steps, prototypes)
    resumed = resolve_lengths(load_config(["recipe=continue_pathology", *overrides.split()]), 50 * images, config)
    assert (resumed.run.steps, resumed.heads) == (steps, config.heads)


def test_heads_that_followed_the_images_keep_their_size_in_a_resume_and_a_fork(command, tmp_path, capsys):
    head = "{hidden:8,bottleneck:8}"
    arguments = command("run", *WITH_HEADS, f"heads.cls={head}", f"heads.patch={head}", "run.steps=2")
    assert main([*arguments, "run.stop_at=1"]) == 0
    assert main([*arguments, "heads.cls.prototypes=999"]) == 2
    assert "heads.cls.prototypes was 128 and is now 999" in capsys.readouterr().err
    assert main(["train", f"run.from={tmp_path / 'run'}", f"run.dir={tmp_path / 'fork'}"]) == 0
    assert "and is now" not in capsys.readouterr().out
    assert main(arguments) == 0
    assert_same(weights(tmp_path / "fork"), weights(tmp_path / "run"))


def test_a_head_that_is_not_given_still_follows_the_images():
    heads = resolve_lengths(load_config(["recipe=continue", "heads.cls.prototypes=64"]), 30).heads
    assert (heads.cls.prototypes, heads.patch.prototypes) == (64, 128)


def test_a_recipe_may_give_a_head_the_default_size(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("defaults: [continue, _self_]\nheads: {cls: {prototypes: 65536}}\n")
    heads = resolve_lengths(load_config(["recipe=mine"], str(tmp_path)), 30).heads
    assert (heads.cls.prototypes, heads.patch.prototypes) == (65_536, 128)


AUTO_HEADS = (*WITH_HEADS, "heads.cls={hidden:8,bottleneck:8}", "heads.patch={hidden:8,bottleneck:8}", "run.steps=1")


def test_a_later_stage_carries_the_whole_state_of_a_run_with_a_memory(command, tmp_path):
    assert main(command("first", *WITH_HEADS, IN_ROUNDS, "run.steps=1")) == 0
    carrying = f"init.weights={tmp_path / 'first'}", "init.carry=everything", "neighbours.memory_size=24"
    assert main(command("second", *WITH_HEADS, *carrying, "run.steps=1")) == 0


@pytest.mark.parametrize("role", ["init.weights={} init.carry=teacher", "distill.teacher={}"])
def test_heads_without_a_size_take_that_of_the_earlier_run(command, tmp_path, role):
    """A run that is queued behind `continue` has copied its `prototypes=0`."""
    assert main(command("first", *WITH_HEADS, "run.steps=1")) == 0
    unsized = "heads.cls.prototypes=0", "heads.patch.prototypes=0"
    assert main(command("second", *AUTO_HEADS, *unsized, *role.format(tmp_path / "first").split())) == 0
    assert RunFolder(tmp_path / "second").stored_config().heads.patch.prototypes == 20


def test_a_distillation_finds_the_fitted_heads_of_its_teacher_again(command, model, tmp_path):
    distilling = *AUTO_HEADS, f"distill.teacher={model}", "distill.head_training.steps=1"
    assert main(command("first", *distilling)) == 0
    shutil.copytree(tmp_path / "first/teacher_heads", tmp_path / "again/teacher_heads")
    assert main(command("again", *distilling)) == 0
    assert_same(weights(tmp_path / "again"), weights(tmp_path / "first"))


def test_the_plan_judges_the_memory_with_the_heads_that_the_images_get(tints, capsys):
    small_gpu = "cluster.gpus_per_node=1", "cluster.card=A100", "cluster.card_gib=6", "compute.recompute=none"
    planning = ["plan", "recipe=continue", "model=vit_s", *small_gpu]
    assert main(planning) == 0
    assert "will not fit" in capsys.readouterr().out
    assert main([*planning, f"data.path={tints}"]) == 0
    assert "will not fit" not in capsys.readouterr().out


def test_a_single_prototype_is_refused():
    with pytest.raises(UserError, match="must be 2 or more, or 0"):
        load_config(["recipe=continue", "heads.patch.prototypes=1"])


@pytest.mark.parametrize("recipe", ["continue", "mine"])
def test_a_run_begun_with_the_frozen_phase_resumes_unchanged(command, tmp_path, monkeypatch, recipe):
    """The run begins with a copy of the earlier recipe. `mine` stands for a user's recipe that built on it."""
    conf = tmp_path / "conf"
    (conf / "recipe").mkdir(parents=True)
    (conf / "recipe/mine.yaml").write_text(FROZEN_FIRST)
    monkeypatch.setenv("DINOTRAIN_CONF", str(conf))
    begun = [word for word in command("whole", *WITH_HEADS, "recipe=mine") if not word.startswith("schedule.")]
    assert main(begun) == 0
    run = tmp_path / "parts"
    begun = [word.replace("whole", "parts") for word in begun]
    assert main([*begun, "run.stop_at=2"]) == 0

    (conf / "recipe/mine.yaml").write_text("defaults: [continue, _self_]\n")
    settings = RunFolder(run).config
    settings.write_text(settings.read_text().replace("recipe: mine", f"recipe: {recipe}"))
    assert main([word.replace("recipe=mine", f"recipe={recipe}") for word in begun]) == 0
    assert_same(weights(run), weights(tmp_path / "whole"))
