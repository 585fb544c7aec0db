"""Turns an evaluation's head into the linear classifier of transformers or timm, or says what works instead."""

import torch

from dinotrain.config.network import BackboneSpec
from dinotrain.errors import UserError
from dinotrain.inference.heads.dense import DenseHead
from dinotrain.inference.heads.folder import StoredHead
from dinotrain.inference.heads.image_level import LinearHead, Output
from dinotrain.interop.layouts.classifiers import Classifier, classifier_layout
from dinotrain.interop.layouts.tensor_layout import UnsupportedArchitecture
from dinotrain.weights.folder import LAYOUTS

_LIBRARIES = {"huggingface": "transformers", "timm": "timm"}
_PROBLEM_TYPES = {
    Output.CLASSES: "single_label_classification",
    Output.LABELS: "multi_label_classification",
    Output.NUMBERS: "regression",
}


def library_classifier(head: StoredHead, spec: BackboneSpec, format_name: str) -> Classifier:
    if obstacle := _obstacle(head, spec, format_name):
        raise UserError(f"format={format_name} cannot hold this head: {obstacle}; {_advice(head, spec, format_name)}")
    module = head.module
    layout = classifier_layout(spec, format_name)
    assert isinstance(module, LinearHead) and layout

    # The libraries do not standardise features, so that step is folded into the layer.
    weight = module.weight.double() / module.scale.double()
    bias = module.bias.double() - weight @ module.centre.double()
    if layout.reads_mean_patch and not module.mean_patch:
        weight = torch.cat([weight, torch.zeros_like(weight)], 1)
    elif module.mean_patch and not layout.reads_mean_patch:  # `_obstacle` has found that the two features are equal
        weight = weight[:, : spec.dim] + weight[:, spec.dim :]
    problem_type = _PROBLEM_TYPES[module.output]
    return Classifier(layout, weight.float(), bias.float(), module.names, problem_type, head.viewing.share)


def _obstacle(head: StoredHead, spec: BackboneSpec, format_name: str) -> str | None:
    """Why that format cannot hold the head. None if it can."""
    module = head.module
    if format_name not in _LIBRARIES:
        return "the official code has no place for it"
    library = _LIBRARIES[format_name]
    if not isinstance(module, LinearHead) or module.unit_length:
        return f"{library} has no head like that of task={head.task}"
    try:
        LAYOUTS[format_name](spec)
    except UnsupportedArchitecture as error:
        return str(error)
    layout = classifier_layout(spec, format_name)
    if layout is None:
        return f"{library} has no classifier for a {'ViT with RoPE' if spec.has_attention else 'ConvNeXt'}"
    if module.blocks > 1:
        return f"it reads the last {module.blocks} blocks, and the classifier of {library} reads only the last"
    is_cls_the_mean_patch = spec.kind == "resnet" and spec.patch_size == spec.stride
    if module.mean_patch and not layout.reads_mean_patch and not is_cls_the_mean_patch:
        return f"it also reads the mean patch feature, which this backbone's classifier in {library} does not"
    return None


def _advice(head: StoredHead, spec: BackboneSpec, wanted_format: str) -> str:
    formats = [name for name in _LIBRARIES if not _obstacle(head, spec, name)]
    advice = "use " + " or ".join(f"format={name}" for name in [*formats, "onnx"])
    if formats or isinstance(head.module, DenseHead):
        return advice
    for name in (wanted_format, *_LIBRARIES):
        if name in _LIBRARIES and _has_classifier(spec, name):
            return f"{advice}, or evaluate with task=logistic and export that head with format={name}"
    return advice


def _has_classifier(spec: BackboneSpec, format_name: str) -> bool:
    try:
        LAYOUTS[format_name](spec)
    except UnsupportedArchitecture:
        return False
    return classifier_layout(spec, format_name) is not None
