import pytest

from dinotrain import UserError
from dinotrain.config.changes import result_changes
from dinotrain.config.groups import group_options
from dinotrain.config.lengths import resolve_lengths
from dinotrain.config.schema.schedule import Duration, Schedule
from dinotrain.optim.schedules import scaled_lr, values_at
from dinotrain.resolve.training import load_config

IMAGENET = 1_281_167
# batch, micro-batch, steps (None: epochs), peak rate, rate warm-up, temperature warm-up and freeze in steps or epochs
PUBLISHED = {
    "dino_vits16": (512, 64, None, 1e-3, 10, 0, 1),
    "dino_vits16_long": (1024, 64, None, 2e-3, 10, 30, 1),
    "dino_resnet50": (512, 64, None, 0.06, 10, 0, 1),
    "ibot_vits16": (1024, 64, None, 2e-3, 10, 30, 1),
    "dinov2_vitl16": (2048, 64, 125_000, 5.66e-3, 12_500, 37_500, 1250),
    "dinov2_vitl14": (3072, 32, 625_000, 3.46e-4, 100_000, 37_500, 1250),
    "dinov2_vitg14": (3072, 12, 625_000, 3.46e-4, 100_000, 37_500, 1250),
    "dinov3_vitl16": (2048, 64, 125_000, 5.66e-3, 12_500, 37_500, 1250),
    "dinov3_7b": (4096, 16, 1_000_000, 4e-4, 100_000, 100_000, 5000),
}


def settled(*overrides, images=IMAGENET, stored=None):
    return resolve_lengths(load_config(overrides), images, stored)


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_recipes_have_the_published_batch_rate_and_lengths(recipe):
    size, micro, steps, peak, *lengths = PUBLISHED[recipe]
    config = settled(f"recipe={recipe}")
    schedule, unit = config.schedule, 1 if steps else IMAGENET / size
    assert (config.batch.size, config.batch.micro) == (size, micro)
    assert config.run.steps == steps or steps is None
    assert values_at(config, schedule.lr.warmup.steps, IMAGENET).lr == pytest.approx(peak, rel=2e-3)
    spans = schedule.lr.warmup, schedule.temperature.warmup, schedule.freeze
    assert [span.steps or 0 for span in spans] == [round(length * unit) for length in lengths]


@pytest.mark.parametrize(("recipe", "peak"), [("dino_vits8", 1e-3), ("dino_vitb16", 1e-3), ("dinov3_vits16", 2e-3)])
def test_derived_recipes_follow_their_parents_rate_rule(recipe, peak):
    assert scaled_lr(settled(f"recipe={recipe}")).peak == pytest.approx(peak)


@pytest.mark.parametrize(
    ("recipe", "first", "last"),
    [
        ("dino_vits16", (0, 0.04, 0.996, 0.04), (1e-6, 0.4, 1, 0.04)),
        ("ibot_vits16", (0, 0.04, 0.996, 0.04), (1e-6, 0.4, 1, 0.07)),
        ("dinov2_vitg14", (0, 0.04, 0.994, 0.04), (1e-6, 0.2, 1, 0.07)),
        ("dinov3_vitl16", (0, 0.04, 0.992, 0.04), (1e-6, 0.4, 1, 0.07)),
        ("dinov3_7b", (0, 0.04, 0.994, 0.04), (4e-4, 0.04, 0.994, 0.07)),
    ],
)
def test_schedules_start_and_end_as_published(recipe, first, last):
    config = settled(f"recipe={recipe}")
    for step, wanted in ((0, first), (config.run.steps - 1, last)):
        now = values_at(config, step, IMAGENET)
        assert (now.lr, now.weight_decay, now.momentum, now.temperature) == pytest.approx(wanted, rel=1e-4)
        assert now.patch_temperature == now.temperature


@pytest.mark.parametrize(
    ("recipe", "wanted"),
    [
        ("dino_vits16", "table full 0 False 0.1 bernoulli centering none unit 65536 1.0 tensor"),
        ("dino_vits16_long", "table full 0 False 0.1 bernoulli centering none gain 65536 1.0 tensor"),
        ("ibot_vits16", "table full 0 False 0.1 bernoulli centering shared gain 8192 1.0 tensor"),
        ("dinov2_vitl16", "table full 0 False 0.3 subset centering shared gain 65536 0.9 module"),
        ("dinov2_vitl14", "table full 0 False 0.4 subset sinkhorn separate gain 131072 1.0 module"),
        ("dinov2_vitg14", "table full 0 False 0.4 subset sinkhorn separate gain 131072 1.0 module"),
        ("dinov3_vitl16", "rope full 0 False 0.3 subset sinkhorn separate plain 65536 0.9 module"),
        ("dinov3_7b", "rope none 4 True 0.4 subset sinkhorn separate plain 262144 0.98 module"),
    ],
)
def test_recipes_have_the_published_networks_and_losses(recipe, wanted):
    config = settled(f"recipe={recipe}")
    model, heads = config.model, config.heads
    found = [model.position, model.qkv_bias, model.registers, model.local_norm, model.drop_path, model.drop_path_kind]
    found += [config.loss.targets, heads.patch_mode, heads.cls.last_layer, heads.cls.prototypes]
    assert " ".join(map(str, [*found, config.optim.layer_decay, config.optim.clip_scope])) == wanted


@pytest.mark.parametrize(
    ("recipe", "step", "wanted"),
    [
        (
            "dinov3_7b_gram",
            0,
            {"lr": 2.4e-4, "momentum": 0.999, "temperature": 0.07, "local_weight": 1, "gram_weight": 0},
        ),
        ("dinov3_7b_gram", 999, {"lr": 2.4e-4, "local_weight": 0.5, "gram_weight": 2, "prototypes_frozen": False}),
        ("dinov3_7b_gram", 9999, {"refreshes_gram": True}),
        ("dinov3_7b_gram", 39_999, {"refreshes_gram": False}),
        ("dinov3_7b_highres", 0, {"lr": 0, "local_weight": 0.5, "gram_weight": 1.5, "prototypes_frozen": False}),
        ("dinov3_7b_highres", 9999, {"lr": 7.07e-5, "momentum": 0.999, "refreshes_gram": False}),
        ("dinov3_distill", 12_499, {"lr": 5e-5 * 4 * (1920 / 1024) ** 0.5, "temperature": 0.07, "weight_decay": 0.04}),
        ("dinov2_distill", 100_000, {"lr": 1e-3}),
    ],
)
def test_later_stages_have_the_published_schedules(recipe, step, wanted):
    now = values_at(settled(f"recipe={recipe}"), step, IMAGENET)
    assert {name: getattr(now, name) for name in wanted} == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize("steps", [625_000, 1_000_000, 3_000_000])
def test_long_runs_keep_snapshots_at_100k_and_200k(steps):
    config = settled("recipe=dinov3_7b", f"run.steps={steps}")
    assert [config.takes_snapshot(step) for step in (1000, 100_000, 200_000)] == [False, True, True]


def test_ibot_changes_its_temperature_once_an_epoch():
    config = settled("recipe=ibot_vits16", images=10_240)
    temperatures = [values_at(config, step, 10_240).temperature for step in (0, 9, 10, 289, 290)]
    assert temperatures == pytest.approx([0.04, 0.04, 0.04 + 0.03 / 29, 0.07 - 0.03 / 29, 0.07])


def test_a_decay_shorter_than_the_run_then_stays():
    config = settled("recipe=dinov3_7b")
    config.schedule.local_weight = Schedule(1, 1, 0.5, warmup=Duration(10), decay=Duration(5))
    weights = [values_at(config, step, IMAGENET).local_weight for step in (9, 10, 12, 14, 15, 999)]
    assert weights == pytest.approx([1, 1, 0.75, 0.5, 0.5, 0.5])


@pytest.mark.parametrize(
    ("first", "most", "wanted"),
    [(25, 3, [30, 40, 50]), (20, 2, [20, 30]), (0, 1, [10]), (50, "null", [50, 60, 70]), (0, 0, [])],
)
def test_gram_refreshes(first, most, wanted):
    config = settled(
        "recipe=demo",
        "schedule.gram_weight.peak=1",
        "gram.refresh_every=10",
        f"gram.first_refresh={first}",
        f"gram.max_refreshes={most}",
    )
    assert [step + 1 for step in range(75) if values_at(config, step, IMAGENET).refreshes_gram] == wanted


@pytest.mark.parametrize(
    ("overrides", "steps", "warmup", "freeze"),
    [
        (["recipe=dinov3_vits16", "run.steps=1000"], 1000, 100, 10),
        (["recipe=dinov3_vits16", "run.epochs=50"], 500, 50, 5),
        (["recipe=dino_vits16", "run.steps=1000"], 1000, 100, 10),
        (["recipe=dino_vits16", "run.epochs=0.01"], 1, 0, 0),
        (
            ["recipe=dino_vits16", "run.steps=1000", "schedule.lr.warmup.steps=7", "schedule.freeze.epochs=3"],
            1000,
            7,
            15,
        ),
    ],
)
def test_warm_up_and_freeze_scale_with_the_length_unless_set(overrides, steps, warmup, freeze):
    config = settled(*overrides, images=2560)
    assert (config.run.steps, config.schedule.lr.warmup.steps, config.schedule.freeze.steps) == (steps, warmup, freeze)


def test_an_extended_run_keeps_its_warm_up_and_only_a_cosine_minds():
    for recipe, changes in (("dinov3_7b", []), ("dinov3_vitl16", ["run.steps"])):
        stored = settled(f"recipe={recipe}", "run.steps=1000")
        longer = settled(f"recipe={recipe}", "run.steps=5000", "compute.recompute=full", "log.every=3", stored=stored)
        assert longer.schedule.lr.warmup.steps == 100
        assert list(result_changes(stored, longer)) == changes


@pytest.mark.parametrize(
    "path", ["my photos (2024)", "a,b=c", "${HOME}/[x]", "été/写真", "007", "it's", "C:\\data", "???"]
)
def test_paths_are_taken_letter_for_letter(path):
    config = load_config(["recipe=demo", f"data.path={path}", f"run.dir={path}"])
    assert config.data.path == config.run.dir == path


@pytest.mark.parametrize("model", group_options("model"))
def test_a_model_size_replaces_the_recipes(model):
    assert (
        load_config(
            ["recipe=demo", f"model={model}", "heads.patch_mode=none", "crops.global_size=56", "crops.local_count=0"]
        ).model.dim
        == 64
    ) == (model == "vit_demo")


@pytest.mark.parametrize(
    ("overrides", "patch"), [("seed=1", 14), ("crops.global_size=35", 7), ("crops.local_size=21", 7)]
)
def test_the_demo_takes_every_crop_size_that_it_ever_took(overrides, patch):
    assert settled("recipe=demo", overrides).model.patch_size == patch


def test_a_small_batch_caps_the_micro_batch():
    assert load_config(["recipe=dinov3_vits16", "batch.size=4"]).batch.micro == 4


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("batch.sise=3", "did you mean batch.size?"),
        ("+run.step=3", "did you mean run.steps?"),
        ("steps=3", "run.steps"),
        ("recipe=dinov3_vits", "did you mean dinov3_vits16?"),
        ("data=photos", "data.path=photos"),
        ("photos", "not of the form key=value"),
        ("data.path=", "data.path is empty"),
        ("batch.size=many", "batch.size=many"),
        ("batch.size=0", "batch.size=0 must be at least 1"),
        ("batch.size=100", "try batch.micro=50"),
        ("batch.size=1", "KoLeo needs neighbours"),
        ("seed=-1", "must be at least 0"),
        ("schedule.lr.peak=nan", "must be finite"),
        ("schedule.momentum.peak=99", "at most 1"),
        ("schedule.temperature.peak=0", "above 0"),
        ("crops.global_size=30", "such as 35"),
        ("crops.global_area=[0.9,0.2]", "smaller value first"),
        ("crops.global_area=[0.9]", "a list of 2 numbers"),
        ("crops.global_area=[0.9", "a list is written like"),
        ("compute.precision=fp16", "one of auto, bf16, float32"),
        ("model.heads=3", "multiple of model.heads"),
        ("model.dim=64 model.heads=32", "RoPE needs"),
        ("model.mask_token=false", "needs model.mask_token=true"),
        ("model.channels=1", "data.mean and data.std"),
        ("gram.weights=somewhere", "no effect until schedule.gram_weight"),
        ("gram.crop_size=56", "no effect until schedule.gram_weight"),
        ("schedule.patch_temperature.end=0.07", "no effect until its peak"),
        ("schedule.lr=1e-3", "schedule.lr.peak"),
        ("schedule.lr.warmup=100", "schedule.lr.warmup.steps"),
        ("run.steps=null", "give the run a length"),
        ("run.steps=5 run.epochs=5", "give only one"),
        ("run.stop_at=99999", "after the run's last step"),
    ],
)
def test_bad_settings_get_one_line_that_names_the_cause(word, message):
    with pytest.raises(UserError) as caught:
        settled("recipe=demo", *word.split())
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)
