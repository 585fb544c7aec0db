"""The activation checkpointing that `compute.recompute=auto` chooses."""

import re
from dataclasses import replace

import pytest

from dinotrain import UserError
from dinotrain.config.network import NetworkSpec
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.ranks import World
from dinotrain.launch.plan.command import make_plan
from dinotrain.launch.plan.hardware import planned_gpu_info
from dinotrain.resolve.stored import StoredRun
from dinotrain.resolve.training import load_config
from dinotrain.train import setup
from dinotrain.train.distill.student_groups import plan_student_groups
from dinotrain.train.infra.memory import GIB, MemoryEstimate, fit_checkpointing
from dinotrain.train.infra.out_of_memory import out_of_memory_advice
from tests.support.processes import torchrun

WORLD = World(size=256, local_size=8)


def h100(gib):
    return GpuInfo("H100", (9, 0), gib and round(gib * GIB))


def runtimes(config, gpu, world=WORLD, teacher=None):
    groups = plan_student_groups(config, world, gpu, here=False)
    return [fit_checkpointing(group.config, group.runtime, gpu, teacher) for group in groups]


def chosen(overrides, gpu, world=WORLD, teacher=None):
    found = runtimes(load_config(overrides.split()), gpu, world, teacher)
    return " ".join(runtime.activation_checkpointing for runtime in found)


def vit_7b():
    config = load_config(["recipe=dinov3_7b"])
    return NetworkSpec(config.model, config.heads)


@pytest.mark.parametrize(
    ("overrides", "gib", "mode"),
    [
        ("recipe=dinov3_7b", 79.2, "none"),
        ("recipe=dinov3_7b", 47.4, "selective"),
        ("recipe=dinov3_7b", 39.4, "full"),
        ("recipe=dinov3_7b", 1, "full"),
        ("recipe=dinov3_7b compute.packed=false", 79.2, "selective"),
        ("recipe=dinov3_7b_gram", 79.2, "none"),
        ("recipe=dinov3_7b_highres", 79.2, "full"),
        ("recipe=dinov3_7b_highres", 178.4, "selective"),
        ("recipe=dinov3_7b_highres crops.global_size=256", 79.2, "none"),
        ("recipe=dinov3_7b compute.recompute=none", 1, "none"),
        ("recipe=dinov3_7b compute.recompute=full", 1000, "full"),
        ("recipe=dino_resnet50 batch.size=16384", 1, "none"),
    ],
)
def test_the_least_that_fits_is_chosen_unless_a_mode_is_given(overrides, gib, mode):
    assert chosen(overrides, h100(gib)) == mode


def test_a_tenth_of_the_memory_stays_free():
    config = load_config(["recipe=dinov3_7b", "compute.recompute=none"])
    needed_gib = MemoryEstimate(config, WORLD, h100(80), None).peak_bytes() / GIB
    assert chosen("recipe=dinov3_7b", h100(needed_gib / 0.899)) == "none"
    assert chosen("recipe=dinov3_7b", h100(needed_gib / 0.901)) == "selective"


@pytest.mark.parametrize("gpu", [None, h100(None)], ids=["cpu", "gpu"])
def test_where_the_memory_is_unknown_only_the_widest_vits_recompute(gpu):
    expected = {"dinov3_7b": "full", "dinov2_vitg14_highres": "full", "dinov3_vitl16": "none", "dino_resnet50": "none"}
    assert {recipe: chosen(f"recipe={recipe}", gpu, World()) for recipe in expected} == expected


def test_a_frozen_teacher_and_a_later_gram_teacher_take_up_room():
    student = "recipe=dinov3_distill model=vit_l"
    assert chosen(student, h100(60), World()) == "none"
    assert chosen(student, h100(60), World(), vit_7b()) != "none"

    replicated = "recipe=dinov3_7b compute.sharding=replicate"
    assert chosen(replicated, h100(210)) == "none"
    assert chosen(f"{replicated} schedule.gram_weight.end=2", h100(210)) != "none"


def test_each_student_gets_its_own_mode():
    students = "students.small.model=vit_s students.large.model=vit_l students.given.model=vit_s"
    overrides = f"recipe=dinov3_distill {students} students.given.compute.recompute=selective"
    assert chosen(overrides, h100(23.5), World(size=24, local_size=8), vit_7b()) == "none full selective"


@pytest.mark.parametrize(
    ("card", "mode"), [("H100", "none"), ("A100", "none"), ("A6000", "selective"), ("A100-40GB", "full")]
)
def test_the_plan_shows_what_training_chooses(card, mode):
    config = load_config(["recipe=dinov3_7b", "cluster.nodes=32", f"cluster.card={card}"])
    shown = make_plan(config)
    assert f"activation checkpointing: {mode} (auto)" in shown
    assert "will not fit" not in shown

    (runtime,) = runtimes(config, planned_gpu_info(config))
    planned_gib = re.search(r"about ([\d.]+) GiB a rank", shown)[1]
    assert f"chose {mode}, with which a rank needs about {planned_gib} of" in runtime.notices[-1]


def test_training_uses_and_logs_the_choice(train, monkeypatch, capsys):
    modes = []
    real_job = setup.Job.run

    def run_with_a_tiny_gpus_memory(job, config):
        return real_job(replace(job, gpu=h100(1e-6)), config)

    def plan_for_the_cpu(config, world, gpu):
        return plan_student_groups(config, world, None)

    class WatchedState(setup.TrainState):
        def initialise(self, *arguments):
            modes.append(self.runtime.activation_checkpointing)
            super().initialise(*arguments)

    monkeypatch.setattr(setup.Job, "run", run_with_a_tiny_gpus_memory)
    monkeypatch.setattr(setup, "plan_student_groups", plan_for_the_cpu)
    monkeypatch.setattr(setup, "TrainState", WatchedState)
    run = train("run", "compute.recompute=auto", "run.steps=1")
    assert modes == ["full"]
    assert capsys.readouterr().out.count("compute.recompute=auto chose full") == 1
    assert "recompute: auto" in (run / "config.yaml").read_text()


def test_all_ranks_plan_for_the_smallest_gpu():
    torchrun(2, "-m", "tests.support.mixed_gpus_script")


@pytest.mark.parametrize(("gib", "advised"), [(80, ["selective", "full"]), (48, ["full"]), (24, [])])
def test_running_out_of_memory_suggests_more_than_was_chosen(gib, advised):
    config = load_config(["recipe=dinov3_7b"])
    (runtime,) = runtimes(config, h100(gib))
    with pytest.raises(UserError) as refusal, out_of_memory_advice(config, runtime):
        raise MemoryError
    assert re.findall(r"compute\.recompute=(\w+)", str(refusal.value)) == advised


def test_no_advice_leaves_the_neighbour_loss_with_one_image():
    config = load_config(["recipe=continue_pathology", "batch.size=256", "batch.micro=2"])
    with pytest.raises(UserError) as uneven:
        runtimes(config, h100(80))
    assert "batch.micro=1" not in str(uneven.value)

    config.batch.size = 512
    (runtime,) = runtimes(config, h100(80))
    with pytest.raises(UserError) as refusal, out_of_memory_advice(config, runtime):
        raise MemoryError
    assert "batch.micro" not in str(refusal.value)


@pytest.mark.parametrize(
    ("knows_auto", "recorded", "in_recipe", "resumed"),
    [
        (False, "selective", None, "full"),  # The record has the value that the built-in recipe then set.
        (False, None, "none", "full"),  # The record lacks the value that was then the default.
        (False, "selective", "none", "none"),
        (True, "selective", None, "auto"),
        (True, None, "none", "none"),
    ],
)
def test_only_an_edit_of_the_users_recipe_replaces_a_stored_mode(knows_auto, recorded, in_recipe, resumed, tmp_path):
    text = "defaults: [dinov3_7b, _self_]\n"
    if in_recipe:
        text += f"compute: {{recompute: {in_recipe}}}\n"
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(text)
    stored = load_config(["recipe=mine", "compute.recompute=full"], str(tmp_path))
    stored.record.recipe_knows_auto = knows_auto
    stored.record.recipe.pop("compute.recompute", None)
    if recorded:
        stored.record.recipe["compute.recompute"] = recorded

    config = load_config(["recipe=mine"], str(tmp_path), find_stored=lambda *unused: StoredRun(stored))
    assert config.compute.recompute == resumed
    assert config.record.recipe_knows_auto
