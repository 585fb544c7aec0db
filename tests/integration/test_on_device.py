"""Each command once on each device, with no library that a GPU node may lack. `make gpu-check` runs the CUDA half."""

import json
import math

import numpy as np
import pytest
import torch

from dinotrain.cli.entry import main
from dinotrain.curate.herding import kernel_herding
from dinotrain.curate.kmeans import resampled_kmeans
from tests.support.run_outputs import losses, saved_steps
from tests.support.shapes import draw_shapes
from tests.support.toy import TOY_CONVNEXT


def test_a_run_saves_in_the_background_scores_and_takes_up_gram(train, device, tmp_path):
    gram = "schedule.gram_weight.peak=1", "gram.start_step=3", "gram.anchor_step=2"
    scoring = "eval.holdout=0.3", f"eval.dense={draw_shapes(tmp_path / 'shapes', 4, 32)}"
    settings = f"compute.device={device}", "compute.compile=false", "checkpoint.every=2", *gram, *scoring
    train("run", *settings, "run.stop_at=5")
    assert saved_steps(train("run", *settings)) == [4, 5, 6]


def test_convolutional_backbones_train(train, device):
    settings = f"compute.device={device}", "compute.compile=false", "run.steps=2"
    teacher = train("teacher", *settings)
    student = train("student", *settings, *TOY_CONVNEXT, f"distill.teacher={teacher}", recipe="dinov3_distill")
    for run in (student, train("resnet", *settings, recipe="dino_resnet50")):
        assert all(math.isfinite(loss) for _, loss in losses(run)) and len(losses(run)) == 2


@pytest.mark.gpu
def test_evaluation_and_kmeans_on_a_gpu_agree_with_the_cpu(train, photos, tmp_path):
    model, shapes = train("run", "run.steps=1"), draw_shapes(tmp_path / "shapes", 8, 32)
    tasks = {"linear": "top1", "finetune": "top1", "retrieval": "mAP", "segmentation": "mIoU", "depth": "RMSE"}
    for task, score in (tasks | {"knn": "top1"}).items():
        found = []
        for device in ("cpu", "cuda"):
            out, data = tmp_path / device / task, shapes if score in ("mIoU", "RMSE") else photos
            overrides = [f"train={data}", "holdout=0.3", "image_size=16", "precision=float32"]
            if task not in ("knn", "retrieval"):  # these train nothing, and refuse a length
                overrides += ["steps=3", "step_batch=4"]
            assert main(["eval", f"task={task}", f"model={model}", f"out={out}", f"device={device}", *overrides]) == 0
            found.append(json.loads((out / "results.json").read_text())[score])
        assert found[1] == pytest.approx(found[0], rel=0.02), task
    points = torch.randn(2000, 16)
    on_cpu, on_gpu = (resampled_kmeans(points.to(name), 20, 2, np.random.default_rng(0)) for name in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu.cpu(), on_cpu)
    tops = torch.randint(5, (3, 2000))
    taken = (kernel_herding(points.to(name), tops.to(name), 100, np.random.default_rng(0)) for name in ("cpu", "cuda"))
    assert np.array_equal(*taken)
