"""A case for each command."""

from benchmarks.speed.commands import inputs, plain, plain_torch
from benchmarks.speed.commands.case import Case

_IMAGES = "data.path={inputs}/images"
_MODEL = "model={inputs}/model out={out}"
_JOB = f"recipe=dinov3_vits16 {_IMAGES} run.dir={{out}} cluster=h100 cluster.nodes=1"

CASES = [
    Case(
        name="train",
        size=5,
        unit="steps",
        make=inputs.make_training_images,
        ours=f"train {inputs.DEMO} {_IMAGES} run.dir={{out}} run.steps={{size}}",
        plain=plain_torch.train,
        peer="a DINO loop on transformers",
    ),
    Case(
        "plan", 500, "images", inputs.make_images_and_model, f"plan {_JOB}", plain_torch.plan, "floor: counting FLOPs"
    ),
    Case(
        name="launch",
        size=500,
        unit="images",
        make=inputs.make_images_and_model,
        ours=f"launch --dry {_JOB}",
        plain=plain_torch.plan,
        peer="floor: counting FLOPs",
    ),
    Case("status", 5000, "records", inputs.make_long_run, "status {inputs}/run", plain.status, "json, PyYAML"),
    Case("stop", 5000, "records", inputs.make_long_run, "stop {inputs}/run", plain.stop, "floor: touching a file"),
    Case("pack", 500, "images", inputs.make_images_and_model, f"pack {_IMAGES} out={{out}}", plain.pack, "tarfile"),
    Case("index", 1000, "images", inputs.make_shards, "index data.path={inputs}/shards", plain.index, "tarfile"),
    Case(
        name="stats",
        size=500,
        unit="images",
        make=inputs.make_images_and_model,
        ours=f"stats {_IMAGES} images={{size}}",
        plain=plain.stats,
        peer="Pillow, NumPy",
    ),
    Case(
        name="curate",
        size=500,
        unit="images",
        make=inputs.make_images_and_model,
        ours=f"curate {_MODEL} {_IMAGES} size=200",
        plain=plain_torch.curate,
        peer="transformers, scikit-learn",
    ),
    Case(
        name="embed",
        size=500,
        unit="images",
        make=inputs.make_images_and_model,
        ours=f"embed {_MODEL} {_IMAGES}",
        plain=plain_torch.embed,
        peer="transformers",
    ),
    Case(
        name="eval",
        size=500,
        unit="images",
        make=inputs.make_images_and_model,
        ours=f"eval task=knn {_MODEL} {_IMAGES} holdout=0.2",
        plain=plain_torch.evaluate,
        peer="transformers",
    ),
    Case(
        name="predict",
        size=500,
        unit="images",
        make=inputs.make_heads_and_features,
        ours=f"predict model={{inputs}}/classifier {_IMAGES} out={{out}}",
        plain=plain_torch.predict,
        peer="transformers",
    ),
    Case(
        name="predict masks",
        size=500,
        unit="images",
        make=inputs.make_heads_and_features,
        ours=f"predict model={{inputs}}/segmenter {_IMAGES} out={{out}}",
        plain=plain_torch.predict_masks,
        peer="transformers",
    ),
    Case(
        name="search",
        size=500,
        unit="images",
        make=inputs.make_heads_and_features,
        ours="search model={inputs}/model pool={inputs}/features data.path={inputs}/queries/images out={out}.csv",
        plain=plain_torch.search,
        peer="transformers",
    ),
    Case(
        name="visualize",
        size=4,
        unit="images",
        make=inputs.make_images_and_model,
        ours=f"visualize task=pca model={{inputs}}/model {_IMAGES} images={{size}} out={{out}}.png",
        plain=plain_torch.visualize,
        peer="transformers",
    ),
    Case("report", 5000, "records", inputs.make_long_run, "report {inputs}/run out={out}", plain.report, "json"),
    Case("export", 2, "blocks", inputs.make_model, f"export {_MODEL}", plain_torch.export, "transformers"),
    Case(
        name="export to ONNX",
        size=2,
        unit="blocks",
        make=inputs.make_model,
        ours=f"export {_MODEL} format=onnx",
        plain=plain_torch.export_onnx,
        peer="transformers, torch.onnx",
    ),
    Case(
        name="import",
        size=1,
        unit="blocks",
        make=inputs.make_official_run,
        ours="import {inputs}/official out={out} gpus=1",
        plain=plain_torch.import_official,
        peer="torch.distributed.checkpoint",
    ),
]
