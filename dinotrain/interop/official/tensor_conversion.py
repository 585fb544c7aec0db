"""Plans how each tensor of our checkpoint is made from an official checkpoint. Values are read only by `get`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dinotrain.config.network import BackboneSpec, HeadsSpec, NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import GetTensor, Tensors
from dinotrain.interop.layouts import official
from dinotrain.interop.layouts.official_heads import canonical_name, head_shapes, official_names
from dinotrain.interop.layouts.specs import shapes_of
from dinotrain.interop.layouts.tensor_layout import Converter
from dinotrain.interop.official.checkpoint import OfficialCheckpoint
from dinotrain.weights.stored_backbone import StoredBackbone

_OPTIMIZER_PREFIX = "optimizer.state.student."  # followed by a parameter's name and the kind of state
# PyTorch's names for each optimizer's moments, by our name.
_MOMENTS = {"adamw": {"mean": "exp_avg", "square": "exp_avg_sq"}, "sgd": {"mean": "momentum_buffer"}}
# The names that the official trainers give to each head's centre.
_CENTRES = {"cls": ("dino_loss.center", "ibot_loss.center"), "patch": ("ibot_loss.center2", "ibot_patch_loss.center")}
# BatchNorm's buffers, and the second name of a last layer that iBOT shares.
_NOT_A_PARAMETER = re.compile(r"running_mean$|running_var$|num_batches_tracked$|last_layer2\.")


@dataclass(frozen=True)
class _NetworkTensor:
    """One tensor of our network, and how it is made from the tensors of the official network."""

    shape: tuple[int, ...]
    convert: Converter


class TensorConversion:
    def __init__(self, checkpoint: OfficialCheckpoint, config: Config) -> None:
        self.source = checkpoint.path
        self.shapes: dict[str, tuple[int, ...]] = {}  # of our checkpoint's tensors
        self.notes: list[str] = []  # tell the user what the official checkpoint lacks
        self._config = config
        self._getters: dict[str, Callable[[], Tensor]] = {}
        self._theirs = checkpoint.tensors.rename(canonical_name)
        if "optimizer.param_groups.0.params" in self._theirs.values:
            has_fixed_gain = config.heads.cls.last_layer == "unit"
            self._theirs = _name_numbered_optimizer_state(self._theirs, has_fixed_gain, self.source)

    def get(self, name: str) -> Tensor:
        return self._getters[name]()

    def add_run(
        self, steps_done: int, frozen_teacher: NetworkSpec | None, external_teachers: dict[str, StoredBackbone]
    ) -> None:
        """`external_teachers` come from other files than the checkpoint, and are given by our name for them."""
        config = self._config
        if self._theirs.has_prefix("student."):
            self._add_network("student", "student.", config.model, config.heads)
        else:
            self._add_network("student", "teacher.", config.model, config.heads)
            self.notes.append("The checkpoint holds only the teacher, so the student starts as a copy of that.")
        self._add_network("ema", "teacher.", config.model, config.heads)
        if config.has_gram_teacher(steps_done):
            self._add_gram_teacher(external_teachers.get("gram_teacher"))
        if frozen_teacher:
            self._add_frozen_teacher(frozen_teacher, external_teachers.get("frozen_teacher"))
        self._add_optimizer()
        if config.loss.targets == "centering":
            self._add_centre("cls", config.heads.cls.prototypes)
            if config.heads.for_patches:
                self._add_centre("patch", config.heads.for_patches.prototypes)

    def _add_gram_teacher(self, external: StoredBackbone | None) -> None:
        spec = self._config.model
        if external:
            self._add_external_backbone("gram_teacher", external, spec)
        elif self._theirs.has_prefix("gram_teacher."):
            self._add_network("gram_teacher", "gram_teacher.", spec, None)
        else:
            self._add_network("gram_teacher", "teacher.", spec, None)
            self.notes.append("The checkpoint holds no Gram teacher, so that starts as a copy of the teacher.")

    def _add_frozen_teacher(self, spec: NetworkSpec, external: StoredBackbone | None) -> None:
        if not external:
            self._add_network("frozen_teacher", "frozen.", spec.backbone, spec.heads)
            return
        assert external.heads
        self._add_external_backbone("frozen_teacher", external, spec.backbone)
        for name, shape in head_shapes(spec.backbone.dim, spec.heads).items():
            self._add(f"frozen_teacher.{name}", shape, partial(external.heads.get, name))

    def _add_external_backbone(self, network: str, stored: StoredBackbone, spec: BackboneSpec) -> None:
        for name, shape in shapes_of(spec).items():
            self._add(f"{network}.backbone.{name}", shape, partial(stored.tensor_for, name, spec))

    def _add_network(self, network: str, their_prefix: str, backbone: BackboneSpec, heads: HeadsSpec | None) -> None:
        for name, tensor in _network_tensors(backbone, heads).items():
            prefix = their_prefix
            if name.endswith("mask_token") and not self._theirs.has_prefix(f"{their_prefix}backbone.mask_token"):
                prefix = "student."  # iBOT's teacher never sees a mask, and has no token for it
            found_shape = self._converted_shape(tensor, prefix)
            if found_shape != tensor.shape:
                problem = "is missing" if found_shape is None else f"has the shape {list(found_shape)}"
                raise UserError(
                    f"{self.source} does not fit the settings: {network}.{name} {problem}, "
                    f"and they need {list(tensor.shape)}"
                )
            self._add(f"{network}.{name}", tensor.shape, partial(self._convert, tensor, prefix))

    def _add_optimizer(self) -> None:
        config = self._config
        first_moment = _MOMENTS[config.optim.name]["mean"]
        has_state = self._theirs.has_prefix(_OPTIMIZER_PREFIX)
        if not has_state:
            self.notes.append("The checkpoint holds no optimizer state, so the optimizer starts anew.")
        elif not any(name.endswith(first_moment) for name in self._theirs.shapes):
            raise UserError(f"{self.source} holds the state of another optimizer than optim.name={config.optim.name}")

        for name, tensor in _network_tensors(config.model, config.heads).items():
            if _NOT_A_PARAMETER.search(name):
                continue
            is_stored = self._converted_shape(tensor, _OPTIMIZER_PREFIX, f".{first_moment}") == tensor.shape
            is_last_layer = name.endswith((".prototypes", ".gain"))  # it has no state while it is frozen
            if has_state and not is_stored and not is_last_layer:
                raise UserError(f"{self.source} lacks the optimizer's state for {name}")
            self._add_parameter_state(name, tensor, is_stored)

    def _add_parameter_state(self, name: str, tensor: _NetworkTensor, is_stored: bool) -> None:
        optimizer = self._config.optim.name
        for ours, theirs in _MOMENTS[optimizer].items():
            get_moment = partial(self._convert, tensor, _OPTIMIZER_PREFIX, f".{theirs}")
            self._add(f"optimizer.{ours}.{name}", tensor.shape, get_moment if is_stored else None)
        if optimizer == "adamw":
            # Tensors that we join into one have all had the same number of updates.
            get_steps = partial(self._step_count, f"{_OPTIMIZER_PREFIX}{_first_source_name(tensor)}.step")
            self._add(f"optimizer.steps.{name}", (), get_steps if is_stored else None)

    def _add_centre(self, head: str, prototypes: int) -> None:
        names = [name for name in _CENTRES[head] if name in self._theirs.shapes]
        if names:
            self._add(f"centre.{head}", (prototypes,), lambda: self._theirs.get(names[0]).flatten())
            return
        self._add(f"centre.{head}", (prototypes,), None)
        self.notes.append(
            f"The checkpoint holds no centre for the {head} head, which starts at 0 and converges in some 50 steps."
        )

    def _add(self, name: str, shape: tuple[int, ...], get: Callable[[], Tensor] | None) -> None:
        """Without `get`, the tensor starts as zeros."""
        self.shapes[name] = shape
        self._getters[name] = get or partial(torch.zeros, shape)

    def _convert(self, tensor: _NetworkTensor, prefix: str, suffix: str = "") -> Tensor:
        return tensor.convert(lambda name: self._theirs.get(prefix + name + suffix))

    def _converted_shape(self, tensor: _NetworkTensor, prefix: str, suffix: str = "") -> tuple[int, ...] | None:
        """The shape that `_convert` would give, or None if their tensors are missing or cannot be joined."""

        def get_template(name: str) -> Tensor:
            return torch.empty(self._theirs.shapes[prefix + name + suffix], device="meta")

        try:
            return tuple(tensor.convert(get_template).shape)
        except (KeyError, RuntimeError):
            return None

    def _step_count(self, name: str) -> Tensor:
        """Older versions of PyTorch store the count as a number, and newer ones as a tensor."""
        count = self._theirs.get(name) if name in self._theirs.shapes else self._theirs.values[name]
        return torch.tensor(float(count))


def _name_numbered_optimizer_state(tensors: Tensors, has_fixed_gain: bool, source: Path) -> Tensors:
    """Turns `optimizer.state.NUMBER` into `optimizer.state.PARAMETER`, for a checkpoint of DINO or iBOT."""
    parameters = _parameters_by_number(tensors, has_fixed_gain, source)

    def with_parameter_name(key: str) -> str:
        match = re.fullmatch(r"optimizer\.state\.(?P<number>\d+)\.(?P<kind>\w+)", key)
        if not match:
            return key
        return f"optimizer.state.{parameters.get(int(match['number']))}.{match['kind']}"

    values = {with_parameter_name(key): value for key, value in tensors.values.items()}
    return replace(tensors.rename(with_parameter_name), values=values)


def _parameters_by_number(tensors: Tensors, has_fixed_gain: bool, source: Path) -> dict[int, str]:
    """Those trainers have two groups of trained parameters: those with weight decay, and then the vectors."""
    decayed = []
    vectors = []
    for name, shape in tensors.shapes.items():
        is_fixed = has_fixed_gain and name.endswith("weight_g")
        if not name.startswith("student.") or _NOT_A_PARAMETER.search(name) or is_fixed:
            continue
        if len(shape) > 1:
            decayed.append(name)
        else:
            vectors.append(name)

    parameters: dict[int, str] = {}
    for group, names in enumerate((decayed, vectors)):
        numbers = tensors.values.get(f"optimizer.param_groups.{group}.params", [])
        if len(numbers) != len(names):
            raise UserError(f"the optimizer in {source} has other parameters than the official trainer's would have")
        parameters.update(zip(numbers, names, strict=True))
    return parameters


def _network_tensors(backbone: BackboneSpec, heads: HeadsSpec | None) -> dict[str, _NetworkTensor]:
    """The tensors of a backbone and its heads, by our name within the network."""

    def read_from_backbone(convert: Converter, get: GetTensor) -> Tensor:
        return convert(lambda name: get(f"backbone.{name}"))

    def read_unchanged(their_name: str, get: GetTensor) -> Tensor:
        return get(their_name)

    layout = official.layout_for(backbone)
    layout.link("mask_token", "mask_token")
    layout.link_module("local_norm", "local_cls_norm")
    tensors = {}
    for name, shape in layout.our_shapes.items():
        tensors[f"backbone.{name}"] = _NetworkTensor(shape, partial(read_from_backbone, layout.readers[name]))
    if heads:
        their_names = official_names(heads)
        for name, shape in head_shapes(backbone.dim, heads).items():
            tensors[name] = _NetworkTensor(shape, partial(read_unchanged, their_names[name]))
    return tensors


def _first_source_name(tensor: _NetworkTensor) -> str:
    """The name of the first official tensor that `tensor` is made from."""
    names: list[str] = []

    def record_name(name: str) -> Tensor:
        names.append(name)
        return torch.empty(1, 1)

    tensor.convert(record_name)
    return names[0]
