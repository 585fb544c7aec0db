"""Runs of the official trainers go on here with the same mathematics, and ours go back."""

import os
import pickle
import shutil

import pytest
import torch
import yaml

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.distributed.ranks import World
from dinotrain.optim.schedules import peak_lr, values_at
from tests.support import official
from tests.support.official import VECTORS, Recorded, part, resumed, write_settings
from tests.support.processes import torchrun
from tests.support.reference_case import Case
from tests.support.reference_steps import FEATURES, LOSS, SCHEDULED, STUDENT, TEACHER, check_step, check_weights
from tests.support.run_outputs import losses
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR


@pytest.fixture
def theirs(tmp_path):
    return official.unpack_run(tmp_path)


@pytest.fixture
def imported(tmp_path):
    def run(source, *more, out="run"):
        assert main(["import", str(source), f"out={tmp_path / out}", *map(str, more)]) == 0
        return tmp_path / out

    return run


@pytest.fixture
def refused(tmp_path, capsys):
    def run(source, *more, out="run"):
        capsys.readouterr()
        before = set(tmp_path.rglob("*"))
        assert main(["import", str(source), f"out={tmp_path / out}", *more]) == 2
        assert set(tmp_path.rglob("*")) == before
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def edit(folder, section, **values):
    settings = yaml.safe_load((folder / "config.yaml").read_text())
    settings[section] |= values
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))


def test_the_teacher_has_the_recorded_features_wherever_it_is_read(theirs, imported, tmp_path):
    before, recorded = files_in(theirs), Recorded(theirs, None).tensors
    teacher = torch.load(theirs / "eval/training_11/teacher_checkpoint.pth")["teacher"]
    sharded = official.write_sharded(tmp_path / "sharded_teacher_checkpoint", {"model": teacher})
    shutil.copy(theirs / "config.yaml", tmp_path)
    assert main(["export", f"model={theirs / 'ckpt/11'}", f"out={tmp_path / 'exported'}"]) == 0
    for model in (imported(theirs, "gpus=2"), theirs, theirs / "ckpt/11", sharded, tmp_path / "exported"):
        cls, patches = dinotrain.load_backbone(model)(recorded["images"])
        torch.testing.assert_close(cls, recorded["teacher_cls"], atol=FEATURES, rtol=0)
        torch.testing.assert_close(patches, recorded["teacher_patches"], atol=FEATURES, rtol=0)
    assert files_in(theirs) == before


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_next_step_is_the_recorded_one(theirs, imported, tmp_path, ranks):
    run = imported(theirs, "gpus=2")
    state, done = resumed(run)
    recorded, now = Recorded(theirs, state.config), values_at(state.config, done, 24)
    wanted = recorded.settings["step_13"]
    assert done == 12 and not now.prototypes_frozen
    for name in wanted.keys() & SCHEDULED:
        assert getattr(now, SCHEDULED[name]) == pytest.approx(wanted[name], rel=1e-9)
    if ranks == 1:
        loss, tensors = official.step_13(run, theirs, World())
    else:
        torchrun(2, "-m", "tests.support.official", run, theirs, tmp_path / "seen.pt")
        loss, tensors = torch.load(tmp_path / "seen.pt")
    print(f"the loss differs by {abs(loss - wanted['loss']):.2g}")
    assert loss == pytest.approx(wanted["loss"], abs=LOSS)
    for role, own, limit in (("student", "student", STUDENT), ("teacher", "ema", TEACHER)):
        weights = recorded.weights(f"final.{role}.")
        error = max(float((tensors[f"{own}.{name}"] - one).abs().max()) for name, one in weights.items())
        print(f"the {role} by {error:.2g}")
        assert error <= limit and len(weights) == len(state.student.state_dict())


def test_train_and_launch_resume_it(theirs, imported, photos, capsys):
    run = imported(theirs, "gpus=2", f"data.path={photos}", "log.every=1")
    shown = capsys.readouterr().out
    for text in ("carried over:", "has no effect there:", "not supported here:", "random draws cannot carry over"):
        assert text in shown and text in (run / "import.txt").read_text()
    assert main(["launch", f"run.dir={run}", "cluster.nodes=1", "cluster.gpus_per_node=2", "--dry"]) == 0
    assert main(["train", f"run.dir={run}"]) == 0
    assert [step for step, _ in losses(run)] == list(range(13, 21))


@pytest.mark.parametrize("name", ["dinov3", "dinov3_gram", "dinov3_distill"])
def test_runs_with_other_sizes_and_settings_go_on_as_recorded(imported, tmp_path, name):
    case = Case(VECTORS / f"{name}.json")
    state, _ = resumed(imported(official.write_third(tmp_path / "theirs", case), "gpus=1"))
    case.config = state.config
    for number, recorded in enumerate(case.settings["steps"], start=1):
        check_step(case, state, number, recorded)
    check_weights(case, state.student, "final.student.", STUDENT)
    check_weights(case, state.ema, "final.ema." if state.distils else "final.teacher.", TEACHER)


@pytest.mark.parametrize("name", ["dino", "ibot"])
def test_the_first_trainers_go_on_with_heads_centres_and_moments(imported, refused, photos, tmp_path, name):
    case, images = Case(VECTORS / f"{name}.json"), tmp_path / "images"
    images.mkdir()
    for file in sorted(photos.glob("red/*"))[:4]:
        shutil.copy(file, images)
    file = official.write_first(tmp_path / "checkpoint.pth", case, images)
    assert "model.heads=" in refused(file)
    state, done = resumed(imported(file, "model.heads=2", "crops.local_size=8"))
    case.config = state.config
    assert done == 1
    check_step(case, state, 2, case.settings["steps"][1])
    check_weights(case, state.student, "final.student.", STUDENT)
    check_weights(case, state.ema, "final.teacher.", TEACHER)


@pytest.mark.parametrize("name", ["dinov2", "dinov2_centering"])
def test_dinov2s_teacher_comes_with_its_heads_and_schedules(imported, tmp_path, name):
    case = Case(VECTORS / f"{name}.json")
    folder = write_settings(tmp_path / "theirs", official.settings_of(case, 2))
    (evaluated := folder / "eval/training_0").mkdir(parents=True)
    chunked = {key.replace("blocks.", "blocks.0."): one for key, one in part(case, "final.teacher.").items()}
    torch.save({"teacher": chunked}, evaluated / "teacher_checkpoint.pth")
    state, done = resumed(imported(folder, "gpus=1", "model.heads=2"))
    check_weights(case, state.student, "final.teacher.", 0)
    check_weights(case, state.ema, "final.teacher.", 0)
    now, recorded = values_at(state.config, done, case.images), case.settings["steps"][1]
    for key in recorded.keys() & SCHEDULED:
        assert getattr(now, SCHEDULED[key]) == pytest.approx(recorded[key], rel=1e-9), key
    assert state.config.loss.targets == case.config.loss.targets
    assert state.config.heads.patch_mode == case.config.heads.patch_mode


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_damage_code_and_unknown_settings_are_refused_in_one_line(theirs, refused, imported, tmp_path):
    assert "gpus=N" in refused(theirs)
    assert "never changes" in refused(theirs, "gpus=2", out="official_run/ours")
    assert "never changes" in refused(theirs / "ckpt/11", "gpus=2", out="official_run/ckpt/99")
    for typed, stored in {"depth=1": "depth=2", "registers=0": "registers=2", "heads=4": "heads=2"}.items():
        assert f"they need model.{stored}" in refused(theirs, "gpus=2", f"model.{typed}")
    assert "Give gpus=2" in refused(theirs, "gpus=1")
    imported(theirs, "gpus=1", "accept=[gpus]", out="one")
    (theirs / "ckpt/23").mkdir()
    (theirs / "ckpt/23/__0_0.distcp").touch()
    assert f"name {theirs / 'ckpt/11'}" in refused(theirs, "gpus=2")
    shutil.rmtree(theirs / "ckpt/23")
    edit(theirs, "student", proj_bias=False)
    assert "student.proj_bias=false cannot be imported" in refused(theirs, "gpus=2")
    edit(theirs, "student", proj_bias=True)
    edit(theirs, "optim", lookahead=5)
    edit(theirs, "crops", share_color_jitter=True)
    line = refused(theirs, "gpus=2", "accept=[optim.lookahead]")
    assert "crops.share_color_jitter=true" in line and "optim.lookahead=5" not in line
    assert "optim.lookahead=5 (it is unknown" in refused(theirs, "gpus=2")
    overrides = "gpus=2", "accept=[optim.lookahead,crops.share_color_jitter]"
    assert "accepted: it is unknown" in (imported(theirs, *overrides, out="accepted") / "import.txt").read_text()
    assert "empty" in refused(theirs, *overrides, out="accepted")

    shard, index = theirs / "ckpt/11/__1_0.distcp", theirs / "ckpt/11/.metadata"
    size = shard.stat().st_size
    shard.write_bytes(bytes(size))
    assert "__1_0.distcp is damaged" in refused(theirs, *overrides)
    os.truncate(shard, size - 1)
    assert "__1_0.distcp is cut short" in refused(theirs, *overrides)
    shard.unlink()
    assert "__1_0.distcp is missing" in refused(theirs, *overrides)
    index.write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert "mkdir" in refused(theirs, *overrides)


@pytest.mark.parametrize("recipe", ["dinov3_vits16", "dinov3_7b", "dinov2_vitl16", "dino_vits16", "ibot_vits16"])
def test_an_export_for_the_official_code_comes_back_as_it_was(train, imported, tmp_path, recipe):
    run, out = train("ours", *AT_PEAK_LR, "run.steps=3", "schedule.freeze.steps=0", recipe=recipe), tmp_path / "theirs"
    assert main(["export", f"model={run}", f"out={out}", "format=official_teacher"]) == 0
    (before, _), (after, done) = resumed(run), resumed(imported(out, "gpus=2", "model.heads=2"))
    assert_same(after.ema.state_dict(), before.ema.state_dict())
    images = torch.randn(2, 3, 24, 24)
    assert_same(after.ema.features(images).cls, before.ema.features(images).cls)
    assert done == 3 and peak_lr(after.config) == pytest.approx(peak_lr(before.config))


def test_an_export_of_an_import_has_the_official_files_tensors(theirs, imported, tmp_path):
    model, out = imported(theirs, "gpus=2"), tmp_path / "back"
    assert main(["export", f"model={model}", f"out={out}", "format=official_teacher"]) == 0
    found, wanted = (torch.load(at / "teacher_checkpoint.pth")["teacher"] for at in (out, theirs / "eval/training_11"))
    assert found.keys() == wanted.keys()
    for name, one in wanted.items():
        torch.testing.assert_close(found[name].to(one.dtype), one, atol=0, rtol=0, msg=name)


@pytest.mark.parametrize("source", ["ckpt/11", "eval/training_11/teacher_checkpoint.pth"])
def test_later_stages_use_the_official_heads(theirs, photos, tmp_path, source):
    def stage(name, *more):
        overrides = f"data.path={photos}", "batch.size=4", "batch.micro=4", "run.steps=1", "compute.first_contact=false"
        sizes = "crops.global_size=28", "crops.local_size=14", "crops.local_count=2", "data.workers=0"
        assert main(["train", *more, *overrides, *sizes, f"run.dir={tmp_path / name}"]) == 0
        return resumed(tmp_path / name)[0]

    file = theirs / "eval/training_11/teacher_checkpoint.pth"
    prototypes = torch.load(file)["teacher"]["ibot_head.last_layer.weight"]
    continued = stage("continued", "recipe=continue", f"init.weights={theirs / source}", "schedule.momentum.peak=1")
    assert_same(continued.ema.patch_head.prototypes, prototypes)
    small = "model.dim=16", "model.depth=1", "model.heads=1"
    distilled = stage("distilled", "recipe=dinov3_distill", f"distill.teacher={theirs / source}", *small)
    assert_same(distilled.teacher.patch_head.prototypes, prototypes)
    assert not (tmp_path / "distilled/teacher_heads").exists()
    anchor = f"gram.weights={theirs / source}", "schedule.gram_weight.peak=1"
    anchored = stage("anchored", "recipe=continue", f"init.weights={theirs / source}", *anchor)
    assert_same(anchored.gram_teacher.backbone.cls_token, continued.ema.backbone.cls_token)


def test_teachers_that_the_checkpoint_lacks_come_from_their_files(theirs, imported, refused, tmp_path):
    weights = torch.load(theirs / "eval/training_11/teacher_checkpoint.pth")["teacher"]
    weights["backbone.cls_token"] += 1
    file, token = tmp_path / "early.pth", weights["backbone.cls_token"][0]
    edit(theirs, "gram", use_loss=True, img_level=True, ckpt=str(file))
    edit(theirs, "crops", gram_teacher_no_distortions=True)
    edit(theirs, "distillation", enabled=True)
    assert "give it as gram.weights=" in refused(theirs, "gpus=2")
    torch.save({"teacher": weights}, file)
    state, _ = resumed(imported(theirs, "gpus=2", f"distill.teacher={file}"))
    assert_same([state.gram_teacher.backbone.cls_token, state.teacher.backbone.cls_token], [token, token])
    weights["backbone.rope_embed.periods"] /= 2
    torch.save({"teacher": weights}, file)
    assert "RoPE periods from 0.5" in refused(theirs, "gpus=2", out="other")


def test_a_yaml_alone_becomes_a_recipe(imported, refused, tmp_path):
    short = {"student.arch": "vit_base", "train.batch_size_per_gpu": 32, "optim.epochs": 10}
    file = write_settings(tmp_path / "theirs", short) / "config.yaml"
    assert "version=2 or version=3" in refused(file, "gpus=8", out="conf/recipe/mine.yaml")
    for version, rate, position in ((2, 0.004 / 2, "table"), (3, 4 * 0.001 / 2, "rope")):
        imported(file, "gpus=8", f"version={version}", out=f"conf/recipe/v{version}.yaml")
        config = dinotrain.load_config(f"recipe=v{version}", config_dir=tmp_path / "conf")
        assert (config.model.dim, config.model.position, config.batch.size) == (768, position, 256)
        assert config.run.steps == 12500 and peak_lr(config) == pytest.approx(rate)
