"""Writes the text of an export's model card."""

import html
import math
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from dinotrain.inference.heads.dense import DenseHead, DepthHead, SegmentationHead
from dinotrain.inference.heads.folder import StoredHead
from dinotrain.inference.heads.image_level import ImageHead, NeighbourHead, Output
from dinotrain.interop import hub
from dinotrain.interop.export.onnx_graphs import mask_values
from dinotrain.interop.export.run_facts import RunFacts
from dinotrain.interop.layouts.huggingface import CROP_SHARE
from dinotrain.interop.layouts.specs import shapes_of
from dinotrain.runs.history import Origin
from dinotrain.weights.stored_backbone import StoredBackbone

_LIBRARY_NAMES = {"huggingface": "transformers", "timm": "timm", "official": "pytorch", "onnx": "onnx"}
_LOADING_CODE = {
    "huggingface": "model = transformers.AutoModel.from_pretrained(FOLDER)",
    "timm": 'model = timm.create_model(f"local-dir:{FOLDER}", pretrained=True)',
    "official": 'model.load_state_dict(torch.load(f"{FOLDER}/model.pth"))  # a model built as backbone.json says',
}
_CLASSIFIER_CODE = "model = transformers.AutoModelForImageClassification.from_pretrained(FOLDER)"
_PROCESSOR_CODE = "processor = transformers.AutoImageProcessor.from_pretrained(FOLDER)  # for image.convert('RGB')"
_LOGIT_MEANINGS = {
    Output.CLASSES: "The softmax of the model's output gives each class's probability.",
    Output.LABELS: "The sigmoid of the model's output gives each label's probability.",
    Output.NUMBERS: "The model's output is the value of each target.",
}
_MAX_LISTED_NAMES = 100


class ExportedModel(NamedTuple):
    backbone: StoredBackbone
    head: StoredHead | None
    format: str
    dtype: str
    onnx_outputs: dict[str, str]  # what each holds, by its name


def model_card(model: ExportedModel, run: RunFacts, checks: list[str]) -> str:
    lineage = model.backbone.lineage
    licences = list(dict.fromkeys(origin.licence for origin in lineage if origin.licence))
    sections = {
        "Use": f"```python\n{_usage(model)}\n```",
        "Input": _input_description(model, run),
        "Outputs": "\n".join(f"- `{name}` is {_escape(meaning)}." for name, meaning in model.onnx_outputs.items()),
        "Head": _head_description(model.head, model.format) if model.head else "",
        "Lineage": "\n".join(_lineage_item(origin) for origin in lineage),
        "Scores": "\n".join(f"- {_escape(line)}" for line in run.scores) or "None were recorded.",
        "Licence": _licence_description(licences),
        "Checks": "\n".join(f"- {_escape(line)}" for line in checks),
    }
    parts = [_front_matter(model, licences), _heading(model)]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(parts) + "\n"


def _front_matter(model: ExportedModel, licences: list[str]) -> str:
    entries: dict[str, Any] = {
        "pipeline_tag": _pipeline_tag(model.head),
        "tags": ["dino", "dinotrain"],
        "library_name": _LIBRARY_NAMES[model.format],
    }
    if len(licences) == 1 and "dino" not in licences[0]:
        entries["license"] = licences[0]
    elif licences:  # the hub has no identifier for DINOv3's licence, or for a combination
        entries["license"] = "other"
        entries["license_name"] = licences[0]
    base_models = _base_models(model.backbone.lineage)
    if len(base_models) == 1:
        entries["base_model"] = base_models[0]
    elif base_models:
        entries["base_model"] = base_models
    return f"---\n{yaml.safe_dump(entries)}---"


def _pipeline_tag(head: StoredHead | None) -> str:
    if head is None:
        return "image-feature-extraction"
    if isinstance(head.module, SegmentationHead):
        return "image-segmentation"
    return "depth-estimation" if isinstance(head.module, DepthHead) else "image-classification"


def _base_models(lineage: Sequence[Origin]) -> list[str]:
    """The hub models that the weights started from or were distilled from."""
    hub_ids = [_hub_id(origin) for origin in lineage if origin.role != "Gram teacher"]
    return list(dict.fromkeys(hub_id for hub_id in hub_ids if hub_id))


def _hub_id(origin: Origin) -> str | None:
    """A lineage may also name an official trainer's folder as `outputs/run`, but that never has a licence."""
    name = origin.name.partition(" (")[0]  # The network may follow in brackets.
    if hub.has_form_of_id(name) and (origin.licence or hub.is_cached(name)):
        return name
    return None


def _heading(model: ExportedModel) -> str:
    spec = model.backbone.spec
    titles = {"vit": f"ViT with {spec.patch_size} px patches", "convnext": "ConvNeXt", "resnet": "ResNet"}
    value_count = sum(math.prod(shape) for shape in shapes_of(spec).values())
    size = f"{value_count:,} values in {model.dtype}; width {spec.dim}."
    if model.head:
        return f"# {titles[spec.kind]}, with a head\n\nIts backbone has {size}"
    return f"# {titles[spec.kind]}\n\n{size}"


def _usage(model: ExportedModel) -> str:
    if model.format == "onnx":
        stored = model.backbone
        shape = f"[batch, {stored.spec.channels}, {stored.image_size}, {stored.image_size}]"
        names = list(model.onnx_outputs)
        variables = ", ".join(names) if len(names) > 1 else f"({names[0]},)"
        return (
            'session = onnxruntime.InferenceSession(f"{FOLDER}/model.onnx")\n'
            f'{variables} = session.run(None, {{"images": images}})  # float32 {shape}, prepared as below'
        )
    is_for_transformers = model.format == "huggingface"
    loading = _CLASSIFIER_CODE if model.head and is_for_transformers else _LOADING_CODE[model.format]
    if is_for_transformers and not model.backbone.why_no_standard_processor():
        return f"{loading}\n{_PROCESSOR_CODE}"
    crop = f", crop_share={model.head.viewing.share}" if model.head else ""
    return f"{loading}\ntransform = dinotrain.preprocessing(dinotrain.load_backbone(FOLDER){crop})"


def _input_description(model: ExportedModel, run: RunFacts) -> str:
    stored = model.backbone
    if stored.standardises:
        statistics = "each image's own mean and deviation, by channel"
    else:
        statistics = f"mean {stored.mean} and deviation {stored.std}"
    sentences = [
        f"{stored.spec.channels} channels, with integer pixels scaled to 0 to 1, normalised with {statistics}.",
        _view_description(model),
        *run.sizes,
    ]
    if stored.has_unit_range:
        sentences.append("Floats must lie from 0 to 1.")
    sentences += [f"It was trained with `{override}`." for override in stored.reading.as_overrides()]
    if model.head and model.head.plane:
        sentences.append(f"Scans were sliced with `data.scans.plane={model.head.plane}`.")
    return " ".join(sentences)


def _view_description(model: ExportedModel) -> str:
    size = model.backbone.image_size
    if model.head is None and model.format != "onnx":
        return f"Its usual size is {size} px."
    if model.head and isinstance(model.head.module, DenseHead):
        return f"It takes square images, resized bilinearly to {size} px."
    share = model.head.viewing.share if model.head else CROP_SHARE
    return f"It takes the central square of {100 * share:g}% of the shorter side, resized bicubically to {size} px."


def _head_description(head: StoredHead, format_name: str) -> str:
    module = head.module
    sentences = [f"It was made by `dinotrain eval task={head.task}`."]
    if isinstance(module, SegmentationHead):
        sentences.append(f"The mask values, in the order of the logits, are {_escape(str(mask_values(module)))}.")
    if isinstance(module, DepthHead):
        sentences.append(f"It predicts up to {module.max_depth:g} m, as the mean for an image and its mirror image.")
    if isinstance(module, NeighbourHead):
        sentences.append(f"The file holds the features and the labels of {len(module.bank):,} training images.")
    if not isinstance(module, ImageHead):
        return " ".join(sentences)

    if format_name != "onnx":
        sentences.append(_LOGIT_MEANINGS[module.output])
    rows = [f"| {number} | {_escape(name)} |" for number, name in enumerate(module.names[:_MAX_LISTED_NAMES])]
    if len(module.names) > _MAX_LISTED_NAMES:
        place = "the file's metadata" if format_name == "onnx" else "config.json"
        sentences.append(f"These are the first of the {len(module.names):,} names in {place}.")
    return "\n".join([" ".join(sentences), "", "| Position | Name |", "|-|-|", *rows])


def _lineage_item(origin: Origin) -> str:
    name = origin.name if _hub_id(origin) else PurePosixPath(origin.name).name
    item = f"1. {_escape(name)}"
    if origin.step:
        item += f", step {origin.step:,}"
    if origin.role:
        item += f", as the {origin.role}"
    if origin.licence:
        item += f" (licence: {_escape(origin.licence)})"
    return item


def _licence_description(licences: list[str]) -> str:
    if not licences:
        return "Its sources name none."
    return f"It inherits the terms of {_escape(', '.join(licences))}."


def _escape(text: str) -> str:
    """Makes a single line in which neither HTML nor Markdown takes effect."""
    text = text.encode(errors="backslashreplace").decode()  # A class named after a folder need not be valid text.
    line = html.escape(" ".join(text.split()), quote=False)
    # An underscore within a word has no effect.
    return re.sub(r"([\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", line)
