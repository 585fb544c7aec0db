"""The linear classifiers that transformers and timm put on a backbone: what they read, and how they are stored."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.interop.layouts import huggingface, timm


class ClassifierLayout(NamedTuple):
    layer: str  # the name of the linear layer
    backbone_prefix: str = ""
    reads_mean_patch: bool = False  # if so, the layer's input is CLS followed by the mean patch feature
    model_class: str | None = None  # in transformers


_TRANSFORMERS = {  # by model type; the library has no classifier for DINOv3
    "vit": ClassifierLayout("classifier", "vit.", False, "ViTForImageClassification"),
    "dinov2": ClassifierLayout("classifier", "dinov2.", True, "Dinov2ForImageClassification"),
    "dinov2_with_registers": ClassifierLayout(
        "classifier", "dinov2_with_registers.", True, "Dinov2WithRegistersForImageClassification"
    ),
    "resnet": ClassifierLayout("classifier.1", "resnet.", False, "ResNetForImageClassification"),
}


def classifier_layout(spec: BackboneSpec, layout_name: str) -> ClassifierLayout | None:
    """None if the library has no classifier for this backbone."""
    if layout_name == "huggingface":
        return _TRANSFORMERS.get(huggingface.model_type_for(spec))
    if layout_name == "timm":
        return ClassifierLayout(timm.CLASSIFIER_LAYERS[spec.kind])
    return None


@dataclass(frozen=True)
class Classifier:
    layout: ClassifierLayout
    weight: Tensor  # [names, the width of the library's input]
    bias: Tensor
    names: list[str]
    problem_type: str  # as in transformers
    crop_share: float

    def tensors(self) -> dict[str, Tensor]:
        return {f"{self.layout.layer}.weight": self.weight, f"{self.layout.layer}.bias": self.bias}

    def transformers_config(self) -> dict[str, Any]:
        return {
            "architectures": [self.layout.model_class],
            "id2label": dict(enumerate(self.names)),
            "label2id": {name: number for number, name in enumerate(self.names)},
            "problem_type": self.problem_type,
        }

    def timm_config(self) -> dict[str, Any]:
        return {"num_classes": len(self.names), "label_names": self.names}
