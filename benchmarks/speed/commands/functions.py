"""A case for each public function."""

from typing import Any

from benchmarks.speed.commands import inputs, plain, plain_torch
from benchmarks.speed.commands.case import Case, Workload


def load_config(workload: Workload) -> None:
    import dinotrain

    for seed in range(workload.size):
        dinotrain.load_config("recipe=demo", seed=seed)


def fit(workload: Workload) -> None:
    import dinotrain

    run = {"dir": workload.out, "steps": workload.size}
    dinotrain.fit(dinotrain.load_config(*inputs.DEMO.split(), data=workload.inputs / "images", run=run))


def embed(workload: Workload) -> None:
    import dinotrain

    dinotrain.embed(model=workload.inputs / "model", data=workload.inputs / "images", out=workload.out)


def evaluate(workload: Workload) -> None:
    import dinotrain

    dinotrain.evaluate(model=workload.inputs / "model", data=workload.inputs / "images", holdout=0.2, out=workload.out)


def predict(workload: Workload) -> None:
    import dinotrain

    dinotrain.predict(model=workload.inputs / "classifier", data=workload.inputs / "images", out=workload.out)


def search(workload: Workload) -> None:
    import dinotrain

    folder = workload.inputs
    out = workload.out.with_suffix(".csv")
    dinotrain.search(model=folder / "model", pool=folder / "features", data=folder / "queries/images", out=out)


def export(workload: Workload) -> None:
    import dinotrain

    dinotrain.export(model=workload.inputs / "model", out=workload.out)


def load_features(workload: Workload) -> Any:
    import dinotrain

    return dinotrain.load_features(workload.inputs / "features")


def load_backbone(workload: Workload) -> Any:
    import dinotrain

    return dinotrain.load_backbone(workload.inputs / "model")


def preprocess(workload: Workload) -> Any:
    import dinotrain

    view = dinotrain.preprocessing(load_backbone(workload))
    return [view(path) for path in workload.inputs.glob("images/*/*.jpg")]


def register(workload: Workload) -> None:
    import dinotrain

    for number in range(workload.size):
        dinotrain.register(f"dim{number}")(_new_transform())


def check_plugin(workload: Workload) -> None:
    from dinotrain.testing import check_plugin

    for _ in range(workload.size):
        check_plugin(_new_transform())


def _new_transform() -> type:
    import dinotrain

    class Dim(dinotrain.Transform):
        share: float = dinotrain.setting(0.5, "The most that a crop is dimmed by.")

        def __call__(self, crop: Any, view: dinotrain.View, generator: Any) -> Any:
            import torch

            return crop * (1 - self.share * torch.rand((), generator=generator))

    return Dim


_BOTH = inputs.make_images_and_model
_HEADS = inputs.make_heads_and_features
CASES = [
    Case("load_config()", 1, "calls", inputs.make_nothing, load_config, plain.load_config, "Hydra"),
    Case("fit()", 5, "steps", inputs.make_training_images, fit, plain_torch.train, "a DINO loop on transformers"),
    Case("embed()", 500, "images", _BOTH, embed, plain_torch.embed, "transformers"),
    Case("evaluate()", 500, "images", _BOTH, evaluate, plain_torch.evaluate, "transformers"),
    Case("predict()", 500, "images", _HEADS, predict, plain_torch.predict, "transformers"),
    Case("search()", 500, "images", _HEADS, search, plain_torch.search, "transformers"),
    Case("export()", 2, "blocks", inputs.make_model, export, plain_torch.export, "transformers"),
    Case("load_features()", 500, "images", _HEADS, load_features, plain.load_features, "NumPy"),
    Case("load_backbone()", 2, "blocks", inputs.make_model, load_backbone, plain_torch.load_backbone, "transformers"),
    Case("preprocessing()", 500, "images", _BOTH, preprocess, plain_torch.preprocess, "torchvision"),
    Case("register()", 10, "plug-ins", inputs.make_nothing, register, plain.register, "floor: a dataclass"),
    Case(
        "check_plugin()", 5, "plug-ins", inputs.make_nothing, check_plugin, plain_torch.check_plugin, "floor: the calls"
    ),
]
