"""The model card of an export."""

import html
import math
import re
from pathlib import Path

import yaml

from dinotrain.interop.layouts.tensor_layout import shapes_of
from dinotrain.interop.processors import processor_obstacle
from dinotrain.runs.folder import RunFolder
from dinotrain.runs.records import iter_records
from dinotrain.runs.remote import fetch
from dinotrain.weights.stored_backbone import StoredBackbone

_USE = {
    "huggingface": "model = transformers.AutoModel.from_pretrained(FOLDER)",
    "timm": 'model = timm.create_model(f"local-dir:{FOLDER}", pretrained=True)',
    "official": 'model.load_state_dict(torch.load(f"{FOLDER}/model.pth"))  # a model built as backbone.json says',
}
_THEIR_PROCESSOR = "processor = transformers.AutoImageProcessor.from_pretrained(FOLDER)  # for image.convert('RGB')"
_OUR_TRANSFORM = "transform = dinotrain.preprocessing(dinotrain.load_backbone(FOLDER))"


def recorded_scores(model: Path, step: int) -> dict[str, float]:
    """What the run that `model` is part of scored at that step."""
    for folder in (model, *model.absolute().parents[:2]):
        if (run := RunFolder(folder)).manifest.exists():
            fetch([run.scores])
            found = [record for record in iter_records(run.scores) if record["step"] == step]
            return {
                name: value
                for record in found
                for name, value in record.items()
                if name != "step" and isinstance(value, int | float)
            }
    return {}


def model_card(stored: StoredBackbone, kind: str, dtype: str, scores: dict[str, float], checks: list[str]) -> str:
    spec, licences = stored.spec, list(dict.fromkeys(origin.licence for origin in stored.lineage if origin.licence))
    front: dict[str, object] = {"pipeline_tag": "image-feature-extraction", "tags": ["dino", "dinotrain"]}
    front |= {"library_name": {"huggingface": "transformers", "timm": "timm", "official": "pytorch"}[kind]}
    if licences:
        is_standard = len(licences) == 1 and "dino" not in licences[0]
        front |= {"license": licences[0]} if is_standard else {"license": "other", "license_name": licences[0]}
    parameters = sum(map(math.prod, shapes_of(spec).values()))
    lineage = [
        f"1. {_text(origin.name)}"
        + f", step {origin.step:,}" * bool(origin.step)
        + f", as the {origin.role}" * bool(origin.role)
        + f" (licence: {_text(origin.licence or '')})" * bool(origin.licence)
        for origin in stored.lineage
    ]
    inherited = f"It inherits the terms of {_text(', '.join(licences))}." if licences else "Its sources name none."
    has_processor = kind == "huggingface" and not processor_obstacle(stored)
    sections = {
        "Use": f"```python\n{_USE[kind]}\n{_THEIR_PROCESSOR if has_processor else _OUR_TRANSFORM}\n```",
        "Input": _input(stored),
        "Lineage": "\n".join(lineage),
        "Scores": "\n".join(f"- {name}: {value:.2f}" for name, value in scores.items()) or "None were recorded.",
        "Licence": inherited,
        "Checks": "\n".join(f"- {_text(line)}" for line in checks),
    }
    title = {"vit": f"ViT with {spec.patch_size} px patches", "convnext": "ConvNeXt", "resnet": "ResNet"}[spec.kind]
    head = f"---\n{yaml.safe_dump(front)}---\n\n# {title}\n\n{parameters:,} values in {dtype}; width {spec.dim}."
    return "\n\n".join([head, *(f"## {name}\n\n{text}" for name, text in sections.items())]) + "\n"


def _input(stored: StoredBackbone) -> str:
    statistics = f"mean {stored.mean} and deviation {stored.std}"
    if stored.standardises:
        statistics = "each image's own mean and deviation, by channel"
    sentences = [
        f"{stored.spec.channels} channels, with integer pixels scaled to 0 to 1, normalised with {statistics}.",
        f"Its usual size is {stored.image_size} px.",
    ]
    if stored.has_unit_range:
        sentences.append("Floats must lie from 0 to 1.")
    sentences += [f"It was trained with `{words}`." for words in stored.reading.words()]
    return " ".join(sentences)


def _text(name: str) -> str:
    return re.sub(r"([\\`*\[\]])", r"\\\1", html.escape(" ".join(name.split()), quote=False))
