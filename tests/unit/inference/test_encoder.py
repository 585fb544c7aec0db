"""The one path from images to features."""

import json

import numpy as np
import pytest
import torch

import dinotrain
from dinotrain.cli.entry import main
from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.inference import EvalSettings
from dinotrain.config.schema.operation import ComputeConfig
from dinotrain.distributed.devices import GpuInfo
from dinotrain.distributed.process_groups import process_group
from dinotrain.distributed.ranks import World
from dinotrain.inference import encoder as encoding
from dinotrain.inference.compiling import compile_encoder, should_compile
from dinotrain.inference.encoder import Encoder
from dinotrain.inference.pipeline import overlapped
from dinotrain.models.network import build_backbone
from tests.support.tensors import randomise, relative_error
from tests.support.toy import TOY_CONVNEXT

CPU = torch.device("cpu")
TINY = BackboneSpec(dim=32, depth=2, heads=2, patch_size=4, position="rope", layer_scale=0.5)


def embedded(model, photos, out, *overrides):
    assert main(["embed", f"model={model}", f"data.path={photos}", f"out={out}", "patches=true", *overrides]) == 0
    return [torch.from_numpy(np.load(out / f"{kind}-000000.npy")) for kind in ("cls", "patches")]


@pytest.mark.parametrize(
    ("recipe", "shape"),
    [("dinov3_vits16", ["model.layer_scale=0.5"]), ("dino_vits16", TOY_CONVNEXT), ("dino_resnet50", [])],
    ids=["vit", "convnext", "resnet"],
)
def test_features_equal_the_plain_backbones(train, photos, tmp_path, monkeypatch, device, recipe, shape):
    monkeypatch.setattr(encoding, "_CPU_PATCHES", 50)
    run = train("run", "run.steps=1", *shape, recipe=recipe)
    backbone = dinotrain.load_backbone(run)
    preprocess = dinotrain.preprocessing(backbone)
    for precision, limit in (("float32", 1e-4 if device == "cpu" else 1e-2), ("bf16", 0.1)):
        found = embedded(run, photos, tmp_path / precision, f"precision={precision}", f"device={device}", "batch=5")
        keys = np.load(tmp_path / precision / "keys-000000.npy")
        wanted = backbone(torch.stack([preprocess(photos / key) for key in keys]))
        assert max(map(relative_error, found, wanted)) < limit
    manifests = [json.loads((tmp_path / name / "embeddings.json").read_text()) for name in ("float32", "bf16")]
    assert manifests[0]["weights"] == manifests[1]["weights"]


def test_weights_are_cast_once_unless_they_are_trained():
    for trains, dtype in ((False, torch.bfloat16), (True, torch.float32)):
        encoder = Encoder(randomise(build_backbone(TINY)), CPU, torch.bfloat16, None, trains)
        assert {(weight.dtype, weight.requires_grad) for weight in encoder.backbone.parameters()} == {(dtype, trains)}


def test_only_a_large_job_is_compiled_unasked():
    with torch.device("meta"):
        large = build_backbone(BackboneSpec(dim=1024, depth=24, heads=16))
    encoder = Encoder(large, torch.device("meta"), torch.bfloat16, GpuInfo("H100", (9, 0)))
    assert [should_compile(encoder, None, images, 224) for images in (1000, 10**6)] == [False, True]
    assert should_compile(encoder, True, 1, 224) and not should_compile(encoder, False, 10**6, 224)


def test_a_restart_finds_its_saved_features_whether_or_not_it_compiles():
    assert "compile" not in repr(EvalSettings(compile=False))


def test_compile_is_refused_where_nothing_would_be_compiled(capsys, tmp_path):
    assert main(["eval", "task=finetune", "model=m", "train=t", "val=v", f"out={tmp_path}", "compile=true"]) == 2
    assert "compile has no effect on task=finetune" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a GPU")
def test_the_start_up_check_tries_only_what_a_forward_pass_uses():
    encoder, lines = Encoder(randomise(build_backbone(TINY)), CPU, torch.float32, None), []
    images = torch.randn(3, 3, 16, 16)
    wanted = encoder.apply(lambda own: encoder.backbone(own).cls, images)
    with process_group(World(), CPU):
        compile_encoder(encoder, World(), 4, 16, lines.append, ComputeConfig("cpu", first_contact=True, compile=False))
    verdicts = dict(line.split(", in the start-up check: ") for line in lines if ", in the start-up check: " in line)
    assert list(verdicts) == ["sdpa", "norm", "rope"]
    assert not [verdict for verdict in verdicts.values() if "differs" in verdict or "failed" in verdict]
    assert relative_error(encoder.apply(lambda own: encoder.backbone(own).cls, images), wanted) < 1e-5


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_compiled_blocks_give_the_same_features_with_one_graph_each(finished_run, photos, tmp_path, device):
    run, overrides = finished_run, [f"device={device}", "precision=float32", "batch=5"]
    wanted = embedded(run, photos, tmp_path / "eager", *overrides)
    torch._dynamo.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = embedded(run, photos, tmp_path / "compiled", *overrides, "compile=true")
    assert max(map(relative_error, found, wanted)) < 1e-3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs == 2  # an inner block, and the last


def test_results_come_in_order_and_before_a_failure_to_read(device):
    def batches():
        yield from range(5)
        raise OSError("the storage is away")

    found = []
    with pytest.raises(OSError, match="away"):
        for batch, result in overlapped(lambda n: torch.full((2,), n, device=device), batches(), torch.device(device)):
            found.append((batch, result.device, result.tolist()))
    assert found == [(number, CPU, [number] * 2) for number in range(5)]
