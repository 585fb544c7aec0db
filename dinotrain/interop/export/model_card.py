"""Writes the text of an export's model card."""

import html
import math
import re

import yaml

from dinotrain.interop.export.run_facts import RunFacts
from dinotrain.interop.layouts.specs import shapes_of
from dinotrain.runs.history import Origin
from dinotrain.weights.stored_backbone import StoredBackbone

_LIBRARY_NAMES = {"huggingface": "transformers", "timm": "timm", "official": "pytorch"}
_LOADING_CODE = {
    "huggingface": "model = transformers.AutoModel.from_pretrained(FOLDER)",
    "timm": 'model = timm.create_model(f"local-dir:{FOLDER}", pretrained=True)',
    "official": 'model.load_state_dict(torch.load(f"{FOLDER}/model.pth"))  # a model built as backbone.json says',
}
_PROCESSOR_CODE = "processor = transformers.AutoImageProcessor.from_pretrained(FOLDER)  # for image.convert('RGB')"
_TRANSFORM_CODE = "transform = dinotrain.preprocessing(dinotrain.load_backbone(FOLDER))"


def model_card(stored: StoredBackbone, layout_name: str, dtype: str, run: RunFacts, checks: list[str]) -> str:
    licences = list(dict.fromkeys(origin.licence for origin in stored.lineage if origin.licence))
    sections = {
        "Use": _usage(stored, layout_name),
        "Input": _input_description(stored, run),
        "Lineage": "\n".join(_lineage_item(origin) for origin in stored.lineage),
        "Scores": "\n".join(f"- {_escape(line)}" for line in run.scores) or "None were recorded.",
        "Licence": _licence_description(licences),
        "Checks": "\n".join(f"- {_escape(line)}" for line in checks),
    }
    parts = [_front_matter(layout_name, licences), _heading(stored, dtype)]
    parts += [f"## {title}\n\n{text}" for title, text in sections.items()]
    return "\n\n".join(parts) + "\n"


def _front_matter(layout_name: str, licences: list[str]) -> str:
    entries = {
        "pipeline_tag": "image-feature-extraction",
        "tags": ["dino", "dinotrain"],
        "library_name": _LIBRARY_NAMES[layout_name],
    }
    if len(licences) == 1 and "dino" not in licences[0]:
        entries["license"] = licences[0]
    elif licences:  # the hub has no identifier for DINOv3's licence, or for a combination
        entries["license"] = "other"
        entries["license_name"] = licences[0]
    return f"---\n{yaml.safe_dump(entries)}---"


def _heading(stored: StoredBackbone, dtype: str) -> str:
    spec = stored.spec
    titles = {"vit": f"ViT with {spec.patch_size} px patches", "convnext": "ConvNeXt", "resnet": "ResNet"}
    value_count = sum(math.prod(shape) for shape in shapes_of(spec).values())
    return f"# {titles[spec.kind]}\n\n{value_count:,} values in {dtype}; width {spec.dim}."


def _usage(stored: StoredBackbone, layout_name: str) -> str:
    has_processor = layout_name == "huggingface" and not stored.why_no_standard_processor()
    preprocessing = _PROCESSOR_CODE if has_processor else _TRANSFORM_CODE
    return f"```python\n{_LOADING_CODE[layout_name]}\n{preprocessing}\n```"


def _input_description(stored: StoredBackbone, run: RunFacts) -> str:
    if stored.standardises:
        statistics = "each image's own mean and deviation, by channel"
    else:
        statistics = f"mean {stored.mean} and deviation {stored.std}"
    sentences = [
        f"{stored.spec.channels} channels, with integer pixels scaled to 0 to 1, normalised with {statistics}.",
        f"Its usual size is {stored.image_size} px.",
        *run.sizes,
    ]
    if stored.has_unit_range:
        sentences.append("Floats must lie from 0 to 1.")
    sentences += [f"It was trained with `{override}`." for override in stored.reading.as_overrides()]
    return " ".join(sentences)


def _lineage_item(origin: Origin) -> str:
    item = f"1. {_escape(origin.name)}"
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
    line = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"([\\`*\[\]])", r"\\\1", line)
