"""Which of an official checkpoint's tensors make each of ours. Nothing is read until it is written."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from dinotrain.config.network import BackboneSpec, HeadsSpec, NetworkSpec
from dinotrain.config.schema.training import Config
from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import Tensors
from dinotrain.interop.layouts import official
from dinotrain.interop.layouts.tensor_layout import Get, shapes_of
from dinotrain.weights.heads import canonical, head_shapes, official_names
from dinotrain.weights.stored_backbone import StoredBackbone

Reader = Callable[[Get], Tensor]
_MOMENTS = {"adamw": {"mean": "exp_avg", "square": "exp_avg_sq"}, "sgd": {"mean": "momentum_buffer"}}
_CENTRES = {"cls": ("dino_loss.center", "ibot_loss.center"), "patch": ("ibot_loss.center2", "ibot_patch_loss.center")}
_NOT_PARAMETERS = re.compile(r"running_mean$|running_var$|num_batches_tracked$|last_layer2\.")


@dataclass
class Conversion:
    """`theirs` has canonical names, with the optimizer's state under `optimizer.state.student.NAME.KIND`."""

    theirs: Tensors
    source: str
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by our name
    getters: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_run(
        self, config: Config, steps_done: int, frozen_teacher: NetworkSpec | None, others: dict[str, StoredBackbone]
    ) -> None:
        """`others` are the teachers that come from files of their own, by role."""
        has_student = self._has("student.")
        self._add_network("student", "student." if has_student else "teacher.", config.model, config.heads)
        self._add_network("ema", "teacher.", config.model, config.heads)
        self.notes += ["It holds only the teacher, so the student starts as a copy of that."] * (not has_student)
        for role, stored in others.items():
            self._add_stored(role, stored, config.model if role == "gram_teacher" else stored.spec)
        if config.has_gram_teacher(steps_done) and "gram_teacher" not in others:
            has_own = self._has("gram_teacher.")
            self._add_network("gram_teacher", "gram_teacher." if has_own else "teacher.", config.model, None)
            self.notes += ["It holds no Gram teacher, so that starts as a copy of the teacher."] * (not has_own)
        if frozen_teacher and "frozen_teacher" not in others:
            self._add_network("frozen_teacher", "frozen.", frozen_teacher.backbone, frozen_teacher.heads)
        self._add_optimizer(config)
        heads = (
            {"cls": config.heads.cls, "patch": config.heads.for_patches} if config.loss.targets == "centering" else {}
        )
        for name, head in ((name, head) for name, head in heads.items() if head):
            found = next((key for key in _CENTRES[name] if key in self.theirs.shapes), None)
            self._add(f"centre.{name}", (head.prototypes,), partial(self._flat, found) if found else None)
            self.notes += [
                f"It holds no centre for the {name} head, which starts at 0 and settles in some 50 steps."
            ] * (not found)

    def _add_network(self, role: str, prefix: str, backbone: BackboneSpec, heads: HeadsSpec | None) -> None:
        for name, (shape, reader) in _readers(backbone, heads).items():
            # iBOT's teacher never sees a mask, and has no token for it.
            own = (
                "student." if name.endswith("mask_token") and not self._has(f"{prefix}backbone.mask_token") else prefix
            )
            if (found := self._shape_of(reader, own)) != shape:
                has = f"has the shape {list(found)}" if found is not None else "is missing"
                raise UserError(
                    f"{self.source} does not fit the settings: {role}.{name} {has}, and they need {list(shape)}"
                )
            self._add(f"{role}.{name}", shape, partial(reader, partial(self._get, own, "")))

    def _add_stored(self, role: str, stored: StoredBackbone, spec: BackboneSpec) -> None:
        for name, shape in shapes_of(spec).items():
            self._add(f"{role}.backbone.{name}", shape, partial(stored.tensor_for, name, spec))
        if (heads := stored.heads) and role == "frozen_teacher":
            for name, shape in head_shapes(spec.dim, heads.spec).items():
                self._add(f"{role}.{name}", shape, partial(heads.get, name))

    def _add_optimizer(self, config: Config) -> None:
        prefix, moments = "optimizer.state.student.", _MOMENTS[config.optim.name]
        has_state = self._has(prefix)
        if has_state and not any(name.endswith(moments["mean"]) for name in self.theirs.shapes):
            raise UserError(f"{self.source} holds the state of another optimizer than optim.name={config.optim.name}")
        self.notes += ["It holds no optimizer state, so the optimizer starts anew."] * (not has_state)
        for name, (shape, reader) in _readers(config.model, config.heads).items():
            if _NOT_PARAMETERS.search(name):
                continue
            # A last layer that has been frozen so far has no state yet.
            is_there = self._shape_of(reader, prefix, f".{moments['mean']}") == shape
            if has_state and not is_there and not name.endswith((".prototypes", ".gain")):
                raise UserError(f"{self.source} lacks the optimizer's state for {name}")
            for ours, kind in moments.items():
                get = partial(reader, partial(self._get, prefix, f".{kind}"))
                self._add(f"optimizer.{ours}.{name}", shape, get if is_there else None)
            if config.optim.name == "adamw":
                count = partial(self._count, f"{prefix}{_first_name(reader)}.step")
                self._add(f"optimizer.steps.{name}", (), count if is_there else None)

    def _add(self, name: str, shape: tuple[int, ...], get: Callable[[], Tensor] | None) -> None:
        self.shapes[name], self.getters[name] = shape, get or partial(torch.zeros, shape)

    def _has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.theirs.shapes)

    def _get(self, prefix: str, suffix: str, name: str) -> Tensor:
        return self.theirs.get(prefix + name + suffix)

    def _flat(self, name: str) -> Tensor:
        return self.theirs.get(name).flatten()

    def _count(self, name: str) -> Tensor:
        """An older PyTorch keeps it as a number."""
        return torch.tensor(float(self.theirs.get(name) if name in self.theirs.shapes else self.theirs.values[name]))

    def _shape_of(self, reader: Reader, prefix: str, suffix: str = "") -> tuple[int, ...] | None:
        try:
            return tuple(
                reader(lambda name: torch.empty(self.theirs.shapes[prefix + name + suffix], device="meta")).shape
            )
        except (KeyError, RuntimeError):
            return None


def with_canonical_names(tensors: Tensors, has_fixed_gain: bool, source: str) -> Tensors:
    """DINO's and iBOT's optimizer numbers the parameters that learn: first the decayed ones, then the vectors."""
    tensors = tensors.renamed(canonical)._replace(values=tensors.values)
    if "optimizer.param_groups.0.params" not in tensors.values:
        return tensors
    names = [name for name in tensors.shapes if name.startswith("student.") and not _NOT_PARAMETERS.search(name)]
    names = [name for name in names if not (has_fixed_gain and name.endswith("weight_g"))]
    groups = [[name for name in names if (len(tensors.shapes[name]) > 1) == decays] for decays in (True, False)]
    numbers = [tensors.values.get(f"optimizer.param_groups.{group}.params", []) for group in range(2)]
    if list(map(len, groups)) != list(map(len, numbers)):
        raise UserError(f"the optimizer in {source} has other parameters than the official trainer's would have")
    by_number = dict(zip(map(str, (*numbers[0], *numbers[1])), (*groups[0], *groups[1]), strict=True))

    def named(key: str) -> str:
        found = re.fullmatch(r"optimizer\.state\.(\d+)\.(\w+)", key)
        return f"optimizer.state.{by_number.get(found[1])}.{found[2]}" if found else key

    return tensors.renamed(named)._replace(values={named(key): value for key, value in tensors.values.items()})


def _readers(backbone: BackboneSpec, heads: HeadsSpec | None) -> dict[str, tuple[tuple[int, ...], Reader]]:
    """By our name within a network: its shape, and how to make it from their tensors of that network."""

    def of_backbone(reader: Reader, get: Get) -> Tensor:
        return reader(lambda name: get(f"backbone.{name}"))

    def renamed(name: str, get: Get) -> Tensor:
        return get(name)

    layout = official.layout_for(backbone)
    layout.link("mask_token", "mask_token")
    layout.module("local_norm", "local_cls_norm")
    readers = {
        f"backbone.{name}": (shape, partial(of_backbone, layout.readers[name]))
        for name, shape in shapes_of(backbone).items()
    }
    for name, shape in head_shapes(backbone.dim, heads).items() if heads else ():
        readers[name] = shape, partial(renamed, official_names(heads or HeadsSpec())[name])
    return dict(readers)


def _first_name(reader: Reader) -> str:
    """Of the tensors that it reads. Those that we join have had the same number of updates."""
    names: list[str] = []

    def note(name: str) -> Tensor:
        names.append(name)
        return torch.empty(1, 1)

    reader(note)
    return names[0]
