"""A setting is obeyed or refused; and what is past a limit is refused before any work."""

import io
import sys

import pytest

from dinotrain import UserError
from dinotrain.cli.commands import COMMANDS, VISUALIZE_BATCH
from dinotrain.cli.entry import main
from dinotrain.config import hints
from dinotrain.config.fields import assign, leaves, walk
from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.schema.curation import CurateSettings
from dinotrain.config.schema.tools import PackSettings
from dinotrain.config.validate import check_values
from dinotrain.config.yaml_limits import check_yaml
from dinotrain.data.sources.opening import open_source
from dinotrain.resolve.commands import load_settings
from dinotrain.resolve.training import load_config, training_settings

KINDS = sorted({command.settings for command in (*COMMANDS.values(), VISUALIZE_BATCH)}, key=str)
MULTIPLYING = "[&n0 [0,0]" + "".join(f", &n{n + 1} [{f'*n{n},' * 4}]" for n in range(9)) + "]"
DEEP = "[" * 2000 + "]" * 2000


def filled(kind):
    settings = kind()
    for key, _, rule in leaves(settings):
        if rule.required:
            assign(settings, key, "given")
    return settings


@pytest.fixture
def refused(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*overrides):
        assert main(list(overrides)) == 2
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_only_images_and_runs_may_have_a_url_and_no_path_may_loop(kind, tmp_path):
    images = {"data.path", "cluster.data", "eval.train", "eval.val", "train", "val", "pool"}
    images |= {"run.dir", "run.from", "init.weights", "gram.weights", "distill.teacher", "cluster.container"}
    images |= {"model", "compare", "duplicates.model", "backbone"}
    images -= {"PredictSettings": {"model"}, "SearchSettings": {"pool"}}.get(kind.__name__, set())  # our own outputs
    (loop := tmp_path / "loop").symlink_to("loop")
    for key, default, _ in (one for one in leaves(kind()) if one[2].is_path):
        for path, message in (("gs://bucket/x", "must be a local path"), (f"{loop}/x", "leads back to itself")):
            assign(settings := filled(kind), key, [path] if default == [] else path)
            if "://" in path and (key in images or default == []):
                check_values(settings)
                continue
            with pytest.raises(UserError, match=f"{key}=.* {message}"):
                check_values(settings)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_every_number_has_a_limit(kind):
    for key, default, rule in leaves(kind()):
        if type(default) in (int, float) or rule.least is not None or rule.above is not None:
            for number in (10**19, -(10**19), 1e308, float("inf"), float("nan")):
                is_list = type(default) is list or rule.length
                assign(settings := filled(kind), key, [number] * (rule.length or 1) if is_list else number)
                with pytest.raises(UserError, match=f"{key}=.* must be"):
                    check_values(settings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("batch.size=2000000", "at most 1,048,576"),
        ("model.depth=2000", "at most 1,024"),
        ("model.dim=65536 model.depth=1000", "parameters; the limit"),
        ("model.patch_size=1 crops.global_size=4096", "patches at model.patch_size=1"),
        ("batch.size=65536 batch.micro=65536 crops.global_size=1400", "pixel values"),
        ("crops.sizes=[[28,14,99999999,1]]", "sides up to"),
        ("run.epochs=1e9", "steps; the limit"),
        ("schedule.lr.peak=" + "9" * 400, "schedule.lr.peak|too large"),
        ("run.skip=" + DEEP, "nested more than"),
        ("run.needs=[init.wieghts]", "which is no setting"),
        ("run.recipe=continue", "recipe=continue"),
    ],
    ids=lambda text: text[:30],
)
def test_what_multiplies_up_or_cannot_be_obeyed_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_lengths(load_config(["recipe=demo", *overrides.split()]), 10**6)


@pytest.mark.parametrize(
    ("text", "message"),
    [(DEEP, "nested more than"), (MULTIPLYING, "values, with its aliases"), ("&me [*me]", "nested more than")],
    ids=["deep", "multiplying", "endless"],
)
def test_yaml_is_limited_wherever_it_is_read(text, message, tmp_path):
    files = {
        "recipe/outer.yaml": "defaults: [demo, /parts: inner, _self_]",
        "parts/inner.yaml": f"seed: {text}",
        "recipe/sound.yaml": "defaults: [demo, _self_]\nheads: {cls: &head {hidden: 9}, patch: *head}",
        "cluster/site.yaml": f"setup: {text}",
        "mix.yaml": f"sources: {{a: {{path: {text}}}}}",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    for read in (
        lambda: load_config(["recipe=outer"], str(tmp_path)),
        lambda: load_config(["recipe=demo", "cluster=site"], str(tmp_path)),
        lambda: load_settings(CurateSettings, [f"balance.levels={text}"]),
        lambda: open_source(str(tmp_path / "mix.yaml"), "data.path"),
    ):
        with pytest.raises(UserError, match=message):
            read()
    assert load_config(["recipe=sound"], str(tmp_path)).heads.patch.hidden == 9


def test_depth_counts_through_aliases():
    with pytest.raises(UserError, match="nested"):
        check_yaml("[&n0 []" + "".join(f", &n{level + 1} [*n{level}]" for level in range(30)) + "]", "it")


def test_hydras_quotes_are_no_part_of_a_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quoted = ["recipe='demo'", "data.path='a b, (c)'", 'run.dir="it\'s"', "name='x y'", "cluster.sbatch.comment='a b'"]
    config = load_config([*quoted, "eval.val='null'", "eval.train='a' and 'b'"])
    assert (config.data.path, config.run.dir, config.name) == ("a b, (c)", "it's", "x y")
    assert (config.cluster.sbatch, config.eval.val, config.eval.train) == ({"comment": "a b"}, "null", "'a' and 'b'")
    assert load_settings(CurateSettings, ["model=m", "out=o", "seeds='a b'", "+seeds=c"]).seeds == ["a b", "c"]
    (tmp_path / "'real'").mkdir()
    assert load_settings(PackSettings, ["out='real'"]).out == "'real'"


def test_a_recipes_name_is_used(tmp_path):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text("defaults: [demo, _self_]\nname: trial")
    config = load_config(["recipe=mine"], str(tmp_path))
    assert (config.name, config.run.dir, config.run.recipe) == ("trial", "runs/trial", "mine")
    assert load_config(["recipe=mine", "name=typed"], str(tmp_path)).name == "typed"


def test_a_second_model_or_input_is_refused_and_other_repeats_are_noticed(refused, photos, capsys):
    for command in ("eval", "embed", "export", "visualize", "launch eval", "train recipe=demo"):
        assert "model is given twice" in refused(*command.split(), "model=vit_s", "model=vit_b")
    assert "data.path is given twice" in refused("pack", "data.path=a", "data.path=b", "out=shards")
    assert main(["stats", f"data.path={photos}", f"data.path={photos}", "workers=1", "images=1", "images=2"]) == 0
    shown = capsys.readouterr()
    assert "the last value holds: images\n" in shown.err and shown.out.startswith(("data.", "model."))
    later = ["recipe=demo", "heads.cls.hidden=1", "heads.cls={hidden:2}", "heads.cls.hidden=3"]
    assert load_config(later).heads.cls.hidden == 3


def test_a_false_flag_is_left_out_of_the_script(refused, capsys):
    flags = [f"cluster.sbatch.{flag}" for flag in ("exclusive=false", "requeue=False", "hold=true", "nice=null")]
    assert main(["launch", "--dry", "recipe=demo", *flags]) == 0
    options = {line[10:].partition("=")[0] for line in capsys.readouterr().out.splitlines() if "#SBATCH" in line}
    assert {"hold", "no-requeue"} <= options and not {"exclusive", "requeue", "nice"} & options
    assert "cannot turn off --mem" in refused("launch", "--dry", "recipe=demo", "cluster.sbatch.mem=false")


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ("train optim.lr=1", "schedule.lr.peak"),
        ("train --learning-rate=1", "schedule.lr.peak"),
        ("train optim.weight_decay=1", "schedule.weight_decay.peak"),
        ("train batch_size=1", "batch.size"),
        ("train optim.epochs=1", "run.epochs"),
        ("train epochs=1", "run.epochs"),
        ("train trainer.accumulate_grad_batches=2", "batch.micro"),
        ("train activation_checkpointing=true", "compute.recompute"),
        ("train student.arch=vit_b", "model"),
        ("train checkpoint.keep_evry=1", "checkpoint.keep_every"),
        ("embed batch_size=1", "batch"),
        ("eval learning_rate=1", "lr"),
        ("pack output_dir=x", "out"),
    ],
)
def test_hints_know_the_usual_names(overrides, meant, refused):
    assert refused(*overrides.split()).endswith(f"did you mean {meant}?")


def test_the_usual_names_are_of_real_settings():
    keys = {key for kind in KINDS for key, _, _ in walk(kind())}
    assert set(hints._ALIASES) <= keys


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ("train --settings accumulation", "batch.micro=64"),
        ("launch --settings Activation-Checkpointing recipe=dinov3_7b", "compute.recompute=auto"),
        ("launch eval --settings holdout", "holdout=0.0"),
        ("pack --settings jpeg", "quality=95"),
    ],
)
def test_settings_are_searched(arguments, found, capsys, refused):
    assert main(arguments.split()) == 0
    shown = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert found in shown and len(shown) < 5
    assert "no setting matches" in refused(arguments.split()[0], "--settings", "zebra")


def test_a_setting_that_others_leave_without_effect_is_named(capsys):
    idle = ["model.table_grid=3", "loss.centre_momentum=0.5", "schedule.head_lr=1", "cluster.partition=gpu"]
    overrides = ["recipe=demo", "model.rope_base=10", "schedule.lr.start=1e-6", *idle]
    _, notices = training_settings(overrides)
    assert sorted(notice.split()[0] for notice in notices) == sorted(word.partition("=")[0] for word in idle)
    assert main(["plan", *overrides]) == 0
    assert "notice: model.table_grid has no effect with model.position=rope" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train recipe=demo eval.ignore=[0]", "eval.ignore has no effect without eval.dense"),
        ("train recipe=demo eval.overlap=drop", "eval.overlap has no effect without eval.val"),
        ("train recipe=demo compute.sharding=full compute.shard_size=2", "without compute.sharding=hybrid"),
        ("stats data.path=absent data.table_key=row", "data.table_key has no effect without data.table"),
        ("embed model=absent out=out maps=true", "maps has no effect without patches=true"),
        ("eval model=absent out=out task=depth data.tiles.size=64", "data.tiles.size has no effect on task=depth"),
        ("visualize model=absent crop_share=1", "crop_share has no effect on task=attention, only on neighbours"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused_before_anything_is_opened(overrides, message, refused):
    assert message in refused(*overrides.split())


def test_the_short_list_has_the_common_settings_and_the_overrides(capsys, refused):
    def listed(*flags):
        assert main(["train", "recipe=demo", "optim.eps=1e-6", "--settings", *flags]) == 0
        lines = capsys.readouterr().out.splitlines()
        return {line.split("=")[0].strip() for line in lines if line.startswith("  ")}

    short, full = listed(), listed("--all")
    assert {"batch.size", "schedule.lr.peak", "optim.eps"} <= short < full
    assert len(short) < 50 and "optim.betas" in full - short
    assert "--settings" in refused("train", "recipe=demo", "--all")


@pytest.mark.parametrize("arguments", ["train --settings --all", "curate --settings", "plan recipe=demo"])
def test_an_ascii_terminal_is_enough(arguments, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(arguments.split()) == 0
    assert rb"\xd7" in terminal.buffer.getvalue()
