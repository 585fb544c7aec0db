"""Opens the weights of transformers, timm and other trainers as a `StoredBackbone`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.data import DataConfig
from dinotrain.errors import UserError
from dinotrain.interop.architecture import (
    Architecture,
    apply_trainer_settings,
    describes_architecture,
    infer_architecture,
    is_transformers_config,
    layout_from_config,
    read_config_if_it_fits,
    read_trainer_settings,
)
from dinotrain.interop.backbone_search import find_backbone, format_prefixes
from dinotrain.interop.files.sharded import is_sharded, read_sharded
from dinotrain.interop.files.tensor_files import Tensors, read_tensors
from dinotrain.interop.layouts import huggingface, huggingface_state
from dinotrain.interop.model_folder import CONFIG_FILE, PIXELS_KEY, find_weight_files, read_folder_config, read_licence
from dinotrain.interop.processors import Normalisation, read_stated_input
from dinotrain.interop.trainer_folder import find_settings_file
from dinotrain.interop.training_arguments import TrainingArguments
from dinotrain.runs.history import Origin
from dinotrain.weights.heads import read_official_heads
from dinotrain.weights.stored_backbone import StoredBackbone

_USUAL_IMAGE_SIZE = 224


def open_third_party(path: Path, name: str, heads: int | None = None, network: str = "teacher") -> StoredBackbone:
    """`path` is a file of weights, a sharded checkpoint, or a folder with a config.json.

    `name` stands for the model in messages. `heads` applies if no file states the number of attention heads.
    """
    with _report_malformed(name):
        return backbone_from_tensors(_open_tensors(path, name), path, name, heads, network)


def backbone_from_tensors(tensors: Tensors, path: Path, name: str, heads: int | None, network: str) -> StoredBackbone:
    """Like `open_third_party`, for a caller that has already opened the tensors at `path`."""
    with _report_malformed(name):
        return _BackboneReader(tensors, path, name, network).read(heads)


def _open_tensors(path: Path, name: str) -> Tensors:
    if is_sharded(path):
        return read_sharded(path)
    config = read_folder_config(path)
    if is_transformers_config(config):
        huggingface.check_model_type(config["model_type"], name)
    return read_tensors(find_weight_files(path) if path.is_dir() else [path])


@contextmanager
def _report_malformed(name: str) -> Iterator[None]:
    """The readers index into shapes and settings without checks, so a malformed file raises one of these types."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"{name} lacks {error.args[0]}, so its architecture cannot be read") from error
    except (IndexError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{name} has odd settings or shapes ({error}), so its architecture cannot be read") from error


class _BackboneReader:
    """Gathers what the files around a backbone say about it, and keeps track of what was used or assumed."""

    def __init__(self, all_tensors: Tensors, path: Path, name: str, network: str) -> None:
        self.all_tensors = all_tensors
        self.path = path
        self.folder = path if path.is_dir() else path.parent
        self.name = name
        self.network = network
        self.notes: list[str] = []
        self.assumed: dict[str, str] = {}

        found = find_backbone(all_tensors, name, network)
        if found.other_prefixes:
            others = format_prefixes(found.other_prefixes)
            self.notes.append(f"using {format_prefixes([found.prefix])}, and not {others}")
        self.prefix = found.prefix
        self.tensors = huggingface_state.with_saved_names(found.tensors)
        self.config = self._find_config()
        self.trainer_settings = self._find_trainer_settings()
        self.arguments = self._collect_arguments()

    def read(self, heads: int | None) -> StoredBackbone:
        architecture = self._read_architecture(heads)
        spec = self._complete_spec(architecture)
        pixels = self._read_pixel_entries(spec)
        if self.arguments.used:
            self.notes.append(f"using its own {', '.join(self.arguments.used)}")
        iteration = self.all_tensors.values.get("iteration")  # the official trainers count it from 0
        readers = architecture.layout.readers
        stored = StoredBackbone(
            spec,
            mean=pixels["mean"],
            std=pixels["std"],
            image_size=pixels["image_size"],
            step=iteration + 1 if type(iteration) is int else 0,
            get=lambda name: readers[name](self.tensors.get),
            lineage=[self._origin()],
            notes=self.notes,
            assumed=self.assumed,
            heads=read_official_heads(self.all_tensors, self.prefix, spec.dim),
        )
        return stored.with_pixel_entries(pixels)

    def _find_config(self) -> dict[str, Any]:
        """The config.json that belongs to the weights. Empty if there is none."""
        if config := read_folder_config(self.path):
            return config
        config = read_config_if_it_fits(self.folder / CONFIG_FILE, self.tensors)
        if config:
            self.notes.append(f"using {self.folder / CONFIG_FILE}")
        return config

    def _find_trainer_settings(self) -> dict[str, Any]:
        """The config.yaml of an official run. It describes the student, and not a distillation's frozen teacher."""
        if self.config or self.network == "frozen":
            return {}
        settings = read_trainer_settings(self.path, self.tensors)
        if settings:
            self.notes.append(f"using {find_settings_file(self.path)}")
        return settings

    def _collect_arguments(self) -> TrainingArguments:
        values = {**self.all_tensors.values, **self.trainer_settings}
        if not describes_architecture(self.config):
            values |= {f"{CONFIG_FILE}.{key}": value for key, value in self.config.items()}
        return TrainingArguments(values, self.prefix)

    def _read_architecture(self, heads: int | None) -> Architecture:
        if describes_architecture(self.config):
            architecture = Architecture(layout_from_config(self.config, self.tensors, self.name))
        else:
            architecture = infer_architecture(self.tensors, self.name, heads, self.arguments)
        source = f"{self.name} (under {self.prefix})" if self.prefix else self.name
        architecture.layout.check(self.tensors.shapes, source)
        return architecture

    def _complete_spec(self, architecture: Architecture) -> BackboneSpec:
        layout = architecture.layout
        spec = layout.spec
        if self.trainer_settings and spec.has_attention:
            spec = apply_trainer_settings(spec, self.trainer_settings)
            if "heads" in architecture.assumed:  # the config.yaml has answered all other topics
                self.assumed["heads"] = architecture.assumed["heads"]
        else:
            self.assumed |= architecture.assumed
        if layout.left_out():
            spec = replace(spec, mask_token="mask_token" in layout.readers, local_norm=False)
        return spec

    def _read_pixel_entries(self, spec: BackboneSpec) -> dict[str, Any]:
        """The library's preprocessing comes first, then what a dinotrain export recorded, then the run's arguments."""
        # If the folder's config.json is another model's, its processor is too.
        is_other_models_folder = not self.config and (self.folder / CONFIG_FILE).exists()
        stated = read_stated_input(self.config, None if is_other_models_folder else self.folder, spec.channels)
        exported = self.config.get(PIXELS_KEY) or self.all_tensors.values.get(PIXELS_KEY, {})
        if isinstance(exported, str):  # a .pth holds the entries as JSON
            exported = json.loads(exported)

        normalisation = stated.normalisation or self._fallback_normalisation(exported, spec.channels)
        image_size = stated.image_size or exported.get("image_size") or self._fallback_image_size(spec.patch_size)
        return exported | {"mean": normalisation.mean, "std": normalisation.std, "image_size": image_size}

    def _fallback_normalisation(self, exported: dict[str, Any], channels: int) -> Normalisation:
        if "mean" in exported or "std" in exported:
            return Normalisation(exported["mean"], exported["std"])
        if from_arguments := self.arguments.normalisation(channels):
            return from_arguments
        if channels == 3:
            usual = Normalisation(DataConfig().mean, DataConfig().std)
        else:
            usual = Normalisation([0.5] * channels, [0.25] * channels)
        self.assumed["normalisation"] = f"normalisation with mean {usual.mean} and std {usual.std}"
        return usual

    def _fallback_image_size(self, patch_size: int) -> int:
        usual_patches = max(round(_USUAL_IMAGE_SIZE / patch_size), 1)
        return self.arguments.image_size(patch_size) or usual_patches * patch_size

    def _origin(self) -> Origin:
        """A local model enters the lineage without its parent folders, and a hub model with its whole id."""
        is_local = self.path.name == Path(self.name).name
        label = self.path.name if is_local else self.name
        if self.network != "teacher":
            label += f" ({self.network})"
        return Origin(label, licence=read_licence(self.folder if self.config else self.path, self.config))
