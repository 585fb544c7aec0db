"""Pictures of features, what a run records of them, and its report."""

import pytest
import torch
import transformers
from PIL import Image

import dinotrain
from benchmarks.quality.soak import stored_state
from dinotrain.cli.entry import main
from dinotrain.eval.online import dense_diagnostics
from dinotrain.inference.inside import cls_attention
from dinotrain.models.backbone import Features
from dinotrain.report.pictures.drawing import GAP, HEADER
from dinotrain.report.pictures.features import foreground, similarity_map, top_mass
from tests.support.foreign_models import saved
from tests.support.pages import Page
from tests.support.processes import torchrun
from tests.support.run_outputs import records
from tests.support.shapes import draw_shapes
from tests.support.tensors import assert_same
from tests.support.toy import AT_PEAK_LR


@pytest.mark.parametrize("kind", ["v2 registers", "v3 gated"])
@torch.no_grad()
def test_attention_is_that_of_transformers(kind, tmp_path):
    ours, images = dinotrain.load_backbone(saved(kind, tmp_path)), torch.randn(2, 3, 24, 40)
    theirs = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
    with cls_attention(ours) as maps:
        ours(images)
    torch.testing.assert_close(maps[0], theirs(images, output_attentions=True).attentions[-1][:, :, 0, 5:])


def test_masks_foreground_and_similarity_on_a_planted_object():
    assert top_mass(torch.tensor([[0.1, 0.5], [0.3, 0.1]]), 0.6).tolist() == [[False, True], [True, False]]
    inside = torch.zeros(6, 10, dtype=torch.bool)
    inside[1:4, 5:9] = True
    for sign in (1, -1):
        patches = sign * torch.eye(8)[inside.long()] + 0.01 * torch.randn(6, 10, 8)
        assert torch.equal(foreground(patches), inside) and torch.equal(
            similarity_map(patches, [0.7, 0.3]) > 0.5, inside
        )


def test_the_signs_of_dense_decay_by_hand():
    halves = torch.eye(2)[torch.tensor([0, 0, 1, 1] * 4)]
    diagnostics = dense_diagnostics(
        Features(torch.tensor([[1.0, 0], [1, 0]]), torch.stack([halves, halves[:1].expand(16, 2)]))
    )
    torch.testing.assert_close(diagnostics, torch.tensor([[0.5, (2 / 3 + 1) / 2 - 0.5], [1, 0]]))


def test_each_picture_keeps_the_images_aspect(train, tmp_path):
    run = train("run", "checkpoint.every=2")
    Image.effect_noise((90, 30), 60).save(tmp_path / "wide.png")
    for task, (columns, rows) in {"attention": (4, 2), "pca": (1, 2), "similarity": (4, 1)}.items():
        overrides = f"model={run}", f"data.path={tmp_path / 'wide.png'}", "image_size=28", f"out={tmp_path / 'out.png'}"
        assert (
            main(
                ["visualize", f"task={task}", *overrides, *["history=true"] * (task == "similarity"), "precision=bf16"]
            )
            == 0
        )
        assert Image.open(tmp_path / "out.png").size == (GAP + columns * (336 + GAP), HEADER + rows * (112 + GAP))


@pytest.mark.slow
def test_scoring_on_two_ranks_gives_the_same_scores_and_changes_no_weight(train, overrides_for, tmp_path):
    scoring = (
        "eval.every=2",
        "eval.holdout=0.3",
        f"eval.dense={draw_shapes(tmp_path / 'shapes', 21, 32)}",
        *AT_PEAK_LR,
    )
    scored = train("scored", *scoring, "model.layer_scale=0.1")
    assert_same(stored_state(scored), stored_state(train("plain", *AT_PEAK_LR, "model.layer_scale=0.1")))
    torchrun(2, "-m", "dinotrain", "train", *overrides_for("two", *scoring, "model.layer_scale=0.1"))
    for one, two in zip(records(scored / "eval.jsonl"), records(tmp_path / "two/eval.jsonl"), strict=True):
        assert set(one) > {"step", "score", "knn", "dense_miou", "cls_patch_similarity", "patch_locality"}
        assert two == pytest.approx(one, abs=0.05)


def test_the_report_of_two_runs_one_still_going_keeps_names_as_text(train, tmp_path):
    name = '<script>"a" & b'
    train(name, "run.stop_at=3", "eval.holdout=0.3")
    first, second = train(name, "eval.holdout=0.3", "log.report=true"), train("second", "seed=7", "run.stop_at=1")
    with (second / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "loss": null}\n{"step": 3, "lo')
    assert main(["report", str(first), f"run={second}", f"out={tmp_path / 'both.html'}"]) == 0
    for page in (Page(first / "report.html"), Page(tmp_path / "both.html")):
        assert name in page.text and "script" not in page.tags and "resuming from step 3" in page.text
        assert page.tags.count("svg") > 20 and page.sources and all(one.startswith("data:") for one in page.sources)
    assert "seed07" in page.text.partition("All settings")[0]
    assert main(["report", str(tmp_path / "nowhere")]) == 2
