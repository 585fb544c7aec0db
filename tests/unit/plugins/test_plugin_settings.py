"""A plug-in's settings are checked like any other, and its mistakes are named."""

from pathlib import Path

import pytest

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.plugins.selection import active, instance
from tests.support.plugged import write_plugin

FIELDS = """
@dinotrain.register("own")
@dataclass
class Own(dinotrain.Loss):
    size: int = dinotrain.setting(3, "How many.", least=1)
    scale: float = 1.0
    mode: Literal["a", "b"] = "a"
    text: str | None = None
    table: Path = Path("t.csv")
    pair: tuple[float, float] = (0.1, 0.2)

    def __call__(self, cls):
        return cls.mean()
"""
LOSS = '@dinotrain.register("own")\nclass Own(dinotrain.Loss):\n    def __call__(self, {}):\n        return {}\n'


def load(tmp_path, *overrides):
    return dinotrain.load_config("recipe=demo", write_plugin(tmp_path, FIELDS), *overrides)


def test_values_get_the_types_of_their_fields(tmp_path):
    overrides = (
        "ext.own.weight=1e-2",
        "ext.own.scale=2",
        "ext.own.text=1, ${2}",
        "ext.own.table=a,[b].csv",
        "ext.own.pair=[1,2]",
    )
    config = load(tmp_path, *overrides)
    loss = instance(*active(config, dinotrain.Loss), config.ext["own"])
    assert (loss.size, loss.scale, loss.text, loss.table, loss.pair) == (
        3,
        2.0,
        "1, ${2}",
        Path("a,[b].csv").absolute(),
        (1.0, 2.0),
    )
    assert config.loss_weights["own"].peak == 0.01
    assert load(tmp_path, "ext.own={weight:0.01,size:5}", "ext.own.size=4").ext["own"]["size"] == 4


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("ext.own.sise=3", "unknown setting 'ext.own.sise'; did you mean size"),
        ("ext.own.wieght=1", "did you mean weight"),
        ("ext.own.size=0", "must be at least 1"),
        ("ext.own.size=1.5", "must be a whole number"),
        ("ext.own.scale=nan", "must be finite"),
        ("ext.own.scale=1,2", "add --multirun"),
        ("ext.own.mode=c", "must be one of a, b"),
        ("ext.own.pair=[1]", "must be a list of 2"),
        ("ext.own.weight=-1", "must be at least 0"),
        ("ext.own.weight=null", "give ext.own.weight="),
        ("ext.own.weight.warmpu.steps=1", "did you mean warmup"),
        ("ext.own.group_size=100", "must be a multiple of batch.micro"),
        ("ext.own=3", "is a section"),
        ("ext.owm.weight=1", "did you mean own"),
        ("optim.name=own", "needs a UpdateRule here"),
        ("optim.name=adam", "did you mean adamw"),
        ("plugins=nothing.py", "does not exist"),
    ],
)
def test_a_bad_value_is_refused(tmp_path, word, message):
    with pytest.raises(dinotrain.UserError, match=message):
        load(tmp_path, "ext.own.weight=1", word)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def broken(:", "SyntaxError"),
        ("\nimport no_such_module", "plugin.py:8: ModuleNotFoundError"),
        (LOSS.format("features", "0"), "asks for 'features'; it can have cls, "),
        (LOSS.format("head", "0"), "must define build_head"),
        (LOSS.format("cls", "cls.mean(0)"), "must return a float tensor with no axes"),
        (LOSS.format("cls, meta", "meta['site']"), "no metadata 'site', only label, source"),
        (LOSS.format("cls", "cls @ cls"), "plugin.py:10: RuntimeError"),
        ('@dinotrain.register("own")\nclass Own: pass', "must be a subclass of"),
        ('@dinotrain.register("own")\nclass Own(dinotrain.Loss): pass', "must define __call__"),
        ("@dinotrain.register\nclass Own(dinotrain.Logger): pass", "register needs a new name"),
    ],
)
def test_a_mistake_in_a_plug_in_is_one_line(refusal, tmp_path, body, message):
    assert message in refusal("run", write_plugin(tmp_path, body), "ext.own.weight=1")


def test_a_recipe_may_name_plug_ins_and_a_file_may_import_an_earlier_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/recipe").mkdir(parents=True)
    (tmp_path / "our_helpers.py").write_text("SIZE = 7")
    write_plugin(tmp_path, "from our_helpers import SIZE\n" + FIELDS.replace("setting(3", "setting(SIZE"), "json.py")
    recipe = "defaults: [demo, _self_]\nplugins: [our_helpers.py, json.py]\next: {own: {weight: {peak: 2}, mode: b}}"
    (tmp_path / "conf/recipe/mine.yaml").write_text(recipe)
    own = dinotrain.load_config("recipe=mine", "ext.own.weight=3", config_dir="conf").ext["own"]
    assert (own["size"], own["mode"], own["weight"]["peak"]) == (7, "b", 3)
    assert hasattr(__import__("json"), "loads")
    with pytest.raises(dinotrain.UserError, match="names no known plug-in"):  # its file is not named here
        dinotrain.load_config("recipe=demo", "ext.own.weight=1")


def test_a_plug_in_that_is_off_gets_a_notice_and_its_settings_are_listed(tmp_path, capsys):
    load(tmp_path)
    assert "the plug-in 'own' is off; ext.own.weight=0.1 turns it on" in capsys.readouterr().out
    assert main(["train", write_plugin(tmp_path, FIELDS), "--settings", "own"]) == 0
    assert "ext.own.size=3" in (shown := capsys.readouterr().out) and "How many. At least 1." in shown
    assert main(["train", "--settings", "--all"]) == 0
    shown = capsys.readouterr().out
    assert not any(
        key in shown for key in ("run.recipe", "run.needs", "distill.is_shared", "init.first_step", "record.")
    )
