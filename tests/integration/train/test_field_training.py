"""Other fields' augmentations and regularisers against their formulas, and training less of a model."""

import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats

import dinotrain
from benchmarks.quality.soak import stored_state
from dinotrain.cli.entry import main
from dinotrain.data.augment.colour import finish_crops
from dinotrain.data.augment.colour_draws import ColourDraws, draw_colours
from dinotrain.data.augment.crops import random_window
from dinotrain.data.augment.field_specific import STAINS, FieldDraws, draw_field, normal_noise, stain_map
from dinotrain.data.batches import draw_batch, finish_batch
from dinotrain.data.sources.opening import open_source
from dinotrain.distributed.ranks import World
from dinotrain.interop.export.runners import with_transformers
from dinotrain.models.positions import rope_angles
from dinotrain.models.randomness import draw_randomness
from dinotrain.objectives.regularisers import KernelDensity, SIGReg
from dinotrain.optim.schedules import values_at
from dinotrain.train.infra.memory import MemoryEstimate
from dinotrain.train.step import train_step
from tests.support.processes import torchrun
from tests.support.run_outputs import losses, records, weights
from tests.support.steps import batches_for, lone_state
from tests.support.tensors import assert_same, tokens
from tests.support.toy import AT_PEAK_LR, toy_config

EVERYTHING = [
    *("crops.vertical_flip=0.5", "crops.turn=0.75", "crops.aspect=[0.5,1]", "colour.stain=0.05", "colour.noise=0.05"),
    *(
        "colour.channel_brightness=0.2",
        "colour.channel_gamma=1.5",
        "colour.channel_dropout=0.2",
        "data.standardise=true",
    ),
    *("colour.blur_sigma=[1,3]", "model.rope_shift=0.2", "model.rope_jitter=1.5", "model.layer_scale=0.1"),
    *("loss.koleo_weight=0", "loss.kde_weight=0.05", "loss.sigreg_weight=0.05", "loss.koleo_group=8"),
]


def applied(x, standardise=False, **draws):
    channels, field = x.shape[1], ColourDraws(field=FieldDraws(**draws))
    return finish_crops(x, None, field, [0] * channels, [1] * channels, torch.float32, standardise=standardise)


def test_flips_and_turns():
    x, vertical, turns = torch.rand(8, 2, 5, 5), torch.arange(8) >= 4, torch.arange(8) % 4
    wanted = [np.rot90(one.numpy()[:, :: -1 if n >= 4 else 1], n % 4, (1, 2)) for n, one in enumerate(x)]
    assert np.array_equal(applied(x, vertical=vertical, turns=turns), wanted)


def test_stain_jitter_scales_and_shifts_each_stain():
    x, (scales, shifts) = torch.rand(3, 3, 4, 4) * 0.9 + 0.05, np.random.default_rng(0).uniform(-0.2, 0.2, (2, 3, 1, 3))
    amounts = -np.log(x.flatten(2).mT.numpy()) @ np.linalg.inv(STAINS)
    wanted = np.exp(-((1 + scales) * amounts + shifts) @ STAINS).clip(0, 1)
    found = applied(x, stain=torch.tensor(stain_map(1 + scales, shifts)).float())
    assert np.allclose(found.flatten(2).mT, wanted, atol=1e-5)


def test_each_channel_has_its_own_brightness_gamma_dropout_and_normalisation():
    x, (brightness, gamma), kept = torch.rand(4, 5, 6, 6), torch.rand(2, 4, 5) + 0.5, torch.rand(4, 5) < 0.7
    wanted = ((x * brightness[..., None, None]) ** gamma[..., None, None] * kept[..., None, None]).clamp(0, 1)
    torch.testing.assert_close(applied(x, brightness=brightness, gamma=gamma, kept=kept), wanted)
    assert np.allclose(applied(x, standardise=True), stats.zscore(x.flatten(2).numpy(), 2).reshape(x.shape), atol=1e-5)


def test_noise_is_normal_and_each_crops_own():
    x, seeds = torch.full((2, 3, 64, 64), 0.5), torch.tensor([5, 6])
    added = (applied(x, noise=torch.tensor([0.01, 0.05]), noise_seeds=seeds) - x).flatten(1)
    assert all(stats.kstest(row / size, "norm").pvalue > 0.01 for row, size in zip(added, (0.01, 0.05), strict=True))
    assert abs(torch.corrcoef(added)[0, 1]) < 0.03 and abs(torch.corrcoef(added[0].unfold(0, 2, 1).T)[0, 1]) < 0.03
    assert_same(normal_noise(seeds, 9)[1], normal_noise(seeds[1:], 9)[0])


def test_draws_keep_to_their_settings_and_are_off_by_default():
    config, rng = toy_config("dinov3_vits16", *EVERYTHING), np.random.default_rng(0)
    draws = draw_field(config, 4000, rng)
    assert draws.turns.bincount().min() > 900 and 1900 < draws.vertical.sum() < 2100 and draws.kept.any(1).all()
    ranges = [(float(one.min()), float(one.max())) for one in (draws.brightness, draws.gamma, draws.noise)]
    assert np.allclose(ranges, [(0.8, 1.2), (1 / 1.5, 1.5), (0, 0.05)], atol=0.003)
    assert float(draws.kept.float().mean()) == pytest.approx(0.8, abs=0.02)
    windows = [random_window(900, 900, [0.1, 0.2], rng, [0.5, 1]) for _ in range(300)]
    aspects = [(across.stop - across.start) / (down.stop - down.start) for down, across in windows]
    assert (min(aspects), max(aspects)) == pytest.approx((0.5, 1), abs=0.02)
    assert draw_field(toy_config("dinov3_vits16"), 4, rng) == FieldDraws()


def test_a_wide_blur_is_that_gaussian():
    colour, x = toy_config("dinov3_vits16", "colour.blur_sigma=[3,3]").colour, torch.rand(1, 3, 16, 16)
    taps = draw_colours(colour, np.ones(1), np.zeros(1), np.random.default_rng(0)).blur_taps
    found = finish_crops(x, None, ColourDraws(blur_taps=taps), [0] * 3, [1] * 3, torch.float32)
    assert np.allclose(found, ndimage.gaussian_filter(x, 3, mode="mirror", truncate=2, axes=(2, 3)), atol=1e-5)


def test_the_gram_teachers_crops_turn_with_the_students(photos):
    plain = "colour.jitter=0", "colour.grey=0", "colour.blur=[0,0,0]", "colour.solarise=0", "gram.crop_size=16"
    config = toy_config("dinov3_vits16", *EVERYTHING[:2], *plain, "schedule.gram_weight.peak=1")
    raw = draw_batch(config, open_source(str(photos), "data.path"), 0, 0)
    batch = finish_batch(raw, config, torch.device("cpu"), torch.float32, False)
    assert raw.global_crops.colours.field.turns.any()
    assert_same(batch.gram_crops, batch.global_crops)


def test_rope_is_shifted_and_then_jittered_along_each_axis():
    spec = toy_config("dinov3_vits16", "model.rope_shift=0.3", "model.rope_jitter=2").model
    moves = draw_randomness(spec, [4, 4], np.random.default_rng(0)).rope_moves
    assert moves[:, :, 0].abs().max() <= 0.3 and moves[:, :, 1].log2().abs().max() <= 1 and len(moves.unique()) == 16
    found, (shift, factor) = rope_angles((2, 4), spec, "cpu", moves[:, 0])[1], moves[1, 0].tolist()
    y, x = ((place + shift[axis]) * factor[axis] for axis, place in enumerate((0.5, -0.25)))  # row 1, column 1
    wanted = [2 * math.pi * place / 100 ** (n / 4) for place in (y, x) for n in range(4)]
    assert found[spec.prefix_tokens + 5].tolist() == pytest.approx(wanted, abs=1e-5) and not found[0].any()


def test_the_regularisers_equal_their_formulas():
    z = torch.randn(2, 6, 5)
    units = [[row / row.norm() for row in view] for view in z]
    density = np.mean([math.log(sum(math.exp(5 * a @ b) for b in view)) for view in units for a in view])
    assert float(KernelDensity(5)(z)) == pytest.approx(density, rel=1e-5)
    directions, t = torch.randn(5, 1024, generator=torch.Generator().manual_seed(1)), np.linspace(-5, 5, 17)
    projected, normal = (z @ (directions / directions.norm(dim=0))).double().numpy(), np.exp(-(t**2) / 2)
    distances = 6 * np.trapezoid(abs(np.exp(1j * projected[..., None] * t).mean(1) - normal) ** 2 * normal, t)
    assert float(SIGReg()(z, torch.Generator().manual_seed(1))) == pytest.approx(distances.mean(), rel=1e-5)


def test_with_all_of_them_a_resume_is_exact_and_two_ranks_agree(train, overrides_for, tmp_path):
    start = train("start", "run.steps=1", "model.layer_scale=0.1")
    own = *EVERYTHING, *AT_PEAK_LR, f"init.weights={start}", "adapt.lora_rank=2", "adapt.last_blocks=1"
    whole = train("whole", *own)
    train("parts", *own, "run.stop_at=3")
    assert_same(stored_state(train("parts", *own)), stored_state(whole))
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *own))
    assert np.allclose(losses(tmp_path / "two"), losses(whole), atol=1e-4)
    torch.testing.assert_close(weights(tmp_path / "two"), weights(whole), atol=1e-4, rtol=0)
    last = records(whole / "metrics.jsonl")[-1]
    assert last["loss"] == pytest.approx(last["dino"] + last["ibot"] + 0.05 * last["kde"] + 0.1 * last["sigreg"])


@pytest.mark.parametrize(
    ("adapt", "learning"),
    [
        (["adapt.last_blocks=1"], ("blocks.1.", "norm.")),
        (["adapt.lora_rank=2", "adapt.lora_alpha=8"], ("attn.qkv.weight", "attn.proj.weight")),
        (
            ["adapt.lora_rank=2", "adapt.lora_layers=all", "adapt.last_blocks=1", "adapt.patch_embed=true"],
            ("patch_embed", "1.attn.qkv.weight", "1.attn.proj.weight", "1.ffn.up.weight", "1.ffn.down.weight"),
        ),
    ],
)
@pytest.mark.parametrize("recipe", ["dinov3_vits16", "dinov2_vitl16"])
def test_frozen_weights_stay_as_they_are_and_the_export_is_what_was_trained(train, tmp_path, recipe, adapt, learning):
    common = *AT_PEAK_LR, "model.layer_scale=0.5", "schedule.momentum.peak=0.5", "run.steps=3"
    start = train("start", *common, recipe=recipe)
    run = train("run", *common, f"init.weights={start}", *adapt, recipe=recipe)
    before, state = weights(start), stored_state(run)
    for after in (
        weights(run),
        weights(run / "checkpoints/step_00000003"),
        dinotrain.load_backbone(run, "student").state_dict(),
    ):
        moved = {name for name in before if not torch.equal(before[name], after[name])}
        assert moved == {name for name in before if any(map(f" {name}".__contains__, learning))} - {"local_norm.weight"}
    assert not any(name.startswith("optimizer.") and "blocks.0.norm1" in name for name in state)
    with lone_state(dinotrain.load_config(f"run.dir={run}")) as trained:
        trained.ema.load_state_dict({name[4:]: one for name, one in state.items() if name.startswith("ema.")})
        wanted = tokens(trained.ema.backbone, images := torch.randn(2, 3, 16, 16))
    assert main(["export", f"model={run / 'checkpoints/step_00000003'}", f"out={tmp_path / 'out'}"]) == 0
    for folder in (tmp_path / "out", run / "backbone"):
        torch.testing.assert_close(with_transformers(folder)(images), wanted, atol=1e-4, rtol=0)


def test_no_gradient_goes_below_the_last_blocks_and_the_plan_knows(photos):
    config, passed = toy_config("dinov3_vits16", "adapt.last_blocks=1", "run.needs=[init.weights]"), []
    with lone_state(config) as state:
        for block in state.student.backbone.blocks:
            block.register_forward_hook(lambda _, __, output: passed.append(output.requires_grad))
        train_step(state, batches_for(state, photos, 0), values_at(config, 0, 24))
        held = sum(one.nbytes for one in state.tensors().values() if one.ndim)
    less, full = (MemoryEstimate(one, World(), None, None) for one in (config, toy_config("dinov3_vits16")))
    assert passed == [False, True] * 2 and less.checkpoint_bytes() == held
    assert all(less.memory()[part] < full.memory()[part] for part in ("state", "activations"))


def test_the_patch_embedding_can_learn_while_the_heads_warm_up(train):
    start = train("start", "run.steps=1", "model.layer_scale=0.5")
    own = f"init.weights={start}", "schedule.backbone_freeze.steps=6", "model.layer_scale=0.5", "adapt.patch_embed=true"
    before, after = weights(start), weights(train("run", *own, recipe="continue"))
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "patch_embed.weight",
        "patch_embed.bias",
    }


@pytest.mark.parametrize("standardise", [False, True])
def test_the_ready_transform_and_intermediate_layers_are_those_of_embed(train, photos, tmp_path, standardise):
    run = train("run", "run.steps=1", "model.layer_scale=0.5", f"data.standardise={standardise}")
    out = dinotrain.embed(model=run, data=photos, layers=[0, -1], patches=True, maps=True, out=tmp_path / "out")
    backbone, file = dinotrain.load_backbone(run / "backbone"), photos / np.load(out / "keys-000000.npy")[0]
    view = dinotrain.preprocessing(backbone)(Image.open(file))[None]
    assert (view.mean((2, 3)).abs().max() < 1e-5) == standardise
    for layer, found in enumerate(backbone.intermediate(view, [0, 1], as_maps=True)):
        for kind, tensor in found._asdict().items():
            assert np.allclose(np.load(out / f"layer{layer}_{kind}-000000.npy")[:1], tensor.detach(), atol=1e-4)
    from transformers import AutoModel

    theirs = AutoModel.from_pretrained(run / "backbone")(view, output_hidden_states=True).hidden_states
    for wanted, found in zip(theirs[1:2], backbone.intermediate(view, [0], norm=False), strict=True):
        torch.testing.assert_close([found.cls, found.patches], [wanted[:, 0], wanted[:, 5:]], atol=1e-4, rtol=0)
    assert_same(tuple(backbone.intermediate(view, [-1])[0]), tuple(backbone(view)))
