"""`check_plugin`, which tests whether a plug-in keeps the rules that make runs reproducible and resumes exact."""

import copy
import dataclasses
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.transforms import checked_crop
from dinotrain.data.decode.images import read_stored
from dinotrain.data.decode.pixels import Decoding
from dinotrain.data.metadata.tensors import gather_metadata
from dinotrain.data.sources.dataset import DatasetSource
from dinotrain.data.sources.indices import evenly_spaced
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.models.backbone import named_weights
from dinotrain.models.modified import build_student, exported_weights, make_real
from dinotrain.models.network import build_backbone
from dinotrain.objectives.group_losses import Metadata, checked_term
from dinotrain.plugins.base import Dataset, Logger, Loss, Model, Transform, UpdateRule, View
from dinotrain.plugins.fields import plain_section
from dinotrain.plugins.registry import REGISTERED, Registered, inputs_of, registry_entry
from dinotrain.plugins.selection import call_with_leading, in_plugin, instance
from dinotrain.utils.seeds import seeded
from dinotrain.utils.torch_internals import tree_leaves

__all__ = ["PluginError", "check_plugin"]

Result = TypeVar("Result")

# The sizes of the made-up inputs.
_BATCH_SIZE = 8
_FEATURE_DIM = 32
_CROP_SIZE = 32
_PATCH_SIZE = 8
_DATASET_ITEMS = 8
_BIAS_SHAPE = (6,)
_MATRIX_SHAPE = (6, 4)


class PluginError(UserError, AssertionError):
    """A plug-in breaks one of the rules."""


def check_plugin(plugin: Any, *, meta: Mapping[str, Any] | None = None, channels: int = 3) -> None:
    """Runs a plug-in on small made-up inputs, and raises PluginError if it breaks a rule.

    `plugin` is an instance, or a class whose settings all have defaults. A loss that reads metadata needs `meta`, an
    example of one image's metadata such as `{"site": 0}`. `channels` is the number of channels in the images.
    """
    try:
        registered = _registration_of(plugin)
        case = _Case(registered, _settings_of(plugin, registered), meta or {}, channels)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            _CHECKS[registered.kind](case)
    except PluginError:
        raise
    except (UserError, OSError) as error:
        raise PluginError(str(error)) from error


def _registration_of(plugin: Any) -> Registered:
    """A plug-in that is not registered is checked under the name of its class."""
    cls = plugin if isinstance(plugin, type) else type(plugin)
    for registered in REGISTERED.values():
        if registered.cls is cls:
            return registered
    return registry_entry(cls.__name__, cls)


def _settings_of(plugin: Any, registered: Registered) -> dict[str, Any]:
    """The settings of an instance, as a config would hold them. A class has only its defaults."""
    values = {}
    if not isinstance(plugin, type):
        values = {field.name: getattr(plugin, field.name) for field in dataclasses.fields(plugin) if field.init}
    return plain_section(f"ext.{registered.name}", values, registered.cls)


@dataclasses.dataclass
class _Case:
    """The plug-in under test, and the checks that all kinds of plug-in share."""

    plugin: Registered
    settings: dict[str, Any]
    meta: Mapping[str, Any]
    channels: int

    def new_instance(self) -> Any:
        with self.forbid_global_generators():
            return instance(self.plugin, self.settings)

    def call_with_inputs(self, plugin_instance: Any, available: Mapping[str, Any]) -> Any:
        """Calls a loss or an update rule with those inputs that its `__call__` names."""
        return plugin_instance(**{name: available[name] for name in inputs_of(self.plugin.cls)})

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise PluginError(f"{self.plugin.cls.__name__} {problem}")

    @contextmanager
    def forbid_global_generators(self) -> Iterator[None]:
        before = _global_generator_states()
        with in_plugin(self.plugin):
            yield
        remedy = "pass it `generator=generator`" if self.plugin.kind in (Transform, Loss) else "seed one of its own"
        for name, state in _global_generator_states().items():
            self.require(state == before[name], f"draws from {name}, which differs by rank and restart; {remedy}")

    def check_repeatable(self, make: Callable[[], Any], call: Callable[[Any, int], Result], count: int) -> list[Result]:
        """Makes `count` numbered calls to an instance, and returns their results.

        A second instance gets the same calls in reverse order, and must give the same results.
        """
        first = make()
        second = make()
        with self.forbid_global_generators():
            results = [call(first, number) for number in range(count)]
            reversed_results = [call(second, number) for number in reversed(range(count))]
        self.require(
            _are_identical(results, reversed_results[::-1]),
            "gives another result for the same input; it must keep no state and use no unseeded generator",
        )
        return results


class _DatasetItem(NamedTuple):
    data: bytes
    label: Any
    key: str


def _check_dataset(case: _Case) -> None:
    def open_dataset() -> DatasetSource:
        with case.forbid_global_generators():
            return DatasetSource(case.plugin, case.settings, [])

    source = open_dataset()
    indices = sorted({*evenly_spaced(len(source), _DATASET_ITEMS), len(source) - 1})

    def read_item(reader: DatasetSource, number: int) -> _DatasetItem | None:
        index = indices[number]
        try:
            return _DatasetItem(reader.fetch(index), reader.label(index), reader.key(index))
        except UnreadableImage:
            return None

    items = case.check_repeatable(open_dataset, read_item, len(indices))
    case.require(open_dataset().fingerprint == source.fingerprint, "has another fingerprint or other items each time")

    readable = []
    for index, item in zip(indices, items, strict=True):
        if item and _is_image(item.data, case.channels):
            readable.append(index)
    case.require(readable, f"has no readable image among the {len(items)} that were tried")
    gather_metadata(source, readable)  # this raises an error for metadata that cannot be batched

    # A dataset may override `label` to avoid loading the item. The base class takes the label from the item.
    for index in readable:
        with in_plugin(case.plugin):
            label = source.dataset.label(index)
            item_label = Dataset.label(source.dataset, index)
        case.require(label == item_label, f"gives item {index} the label {item_label}, but label({index}) says {label}")


def _check_transform(case: _Case) -> None:
    views = [View("global", 0), View("global", 1), View("local", 0), View("local", 1)]

    def transform_crop(transform: Any, number: int) -> Tensor:
        view = views[number % len(views)]
        size = _CROP_SIZE if view.kind == "global" else _CROP_SIZE // 2
        crop = torch.rand(case.channels, size, size, generator=_generator(number))
        result = call_with_leading(transform, crop.clone(), view, _generator(100 + number))
        return checked_crop(case.plugin.name, result, crop)

    crops = case.check_repeatable(case.new_instance, transform_crop, 32)  # enough calls to take a rare branch too
    case.require(_are_finite(crops), "returns values that are not finite")


class _LossWithHead(NamedTuple):
    loss: Any
    head: nn.Module | None


def _check_loss(case: _Case) -> None:
    results = case.check_repeatable(partial(_build_loss, case), partial(_loss_and_gradients, case), 4)
    case.require(_are_finite(results), "has a value or gradient that is not finite")
    for attribute in vars(case.new_instance()).values():
        if isinstance(attribute, nn.Module):
            case.require(
                not _trainable_parameters(attribute),
                "holds a module that would be neither trained nor saved; return it from build_head",
            )


def _build_loss(case: _Case) -> _LossWithHead:
    loss = case.new_instance()
    with seeded(0), in_plugin(case.plugin):
        head = loss.build_head(_FEATURE_DIM)
        if head is not None:
            make_real(head, case.plugin.name, [])
    return _LossWithHead(loss, head)


def _loss_and_gradients(case: _Case, built: _LossWithHead, number: int) -> list[Tensor]:
    """The loss of the made-up batch with this number, followed by its gradients for the features and the head."""
    loss, head = built
    features, inputs = _make_loss_inputs(case, loss.group_size or _BATCH_SIZE, number)
    buffers_before = [buffer.clone() for buffer in _buffers(head)]
    try:
        term = checked_term(case.plugin.name, case.call_with_inputs(loss, {**inputs, "head": head}))
    except KeyError as error:
        raise KeyError(f"{error.args[0]}; give check_plugin an example with meta={{...}}") from error
    has_same_buffers = _are_identical(buffers_before, _buffers(head))
    case.require(has_same_buffers, "changes its head's buffers, which would then differ by rank")
    case.require(term.requires_grad, "returns a value without a gradient; look for .item(), .detach() or NumPy")
    gradients = torch.autograd.grad(term, [*features, *_trainable_parameters(head)], materialize_grads=True)
    return [term.detach(), *gradients]


def _make_loss_inputs(case: _Case, batch_size: int, number: int) -> tuple[list[Tensor], dict[str, Any]]:
    """Returns the student's features as leaf tensors, and by name the inputs that a loss may ask for."""
    generator = _generator(number)
    patches = (_CROP_SIZE // _PATCH_SIZE) ** 2
    shapes = {  # [crops, images, ...]
        "cls": (2, batch_size, _FEATURE_DIM),
        "local_cls": (4, batch_size, _FEATURE_DIM),
        "patches": (2, batch_size, patches, _FEATURE_DIM),
        "bottleneck": (2, batch_size, _FEATURE_DIM // 2),
    }
    features = {name: torch.randn(shape, generator=generator).requires_grad_() for name, shape in shapes.items()}
    example = {"label": 0, "source": 0, **case.meta}
    meta = {name: torch.stack([torch.as_tensor(value)] * batch_size) for name, value in example.items()}
    # The loss gets copies of the features, because it may change them in place, which a leaf tensor does not allow.
    inputs: dict[str, Any] = {name: tensor.clone() for name, tensor in features.items()}
    inputs["mask"] = torch.rand(2, batch_size, patches, generator=generator) < 0.3
    inputs["teacher_cls"] = torch.randn(shapes["cls"], generator=generator)
    inputs["images"] = torch.randn(2, batch_size, case.channels, _CROP_SIZE, _CROP_SIZE, generator=generator)
    inputs["meta"] = Metadata(meta)
    inputs["generator"] = _generator(100 + number)
    return list(features.values()), inputs


def _buffers(module: nn.Module | None) -> list[Tensor]:
    return [] if module is None else list(module.buffers())


def _trainable_parameters(module: nn.Module | None) -> list[nn.Parameter]:
    if module is None:
        return []
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class _Update(NamedTuple):
    """A parameter and its optimizer state after some steps."""

    weight: Tensor
    state: list[Tensor]


def _check_update_rule(case: _Case) -> None:
    shapes = [_BIAS_SHAPE, _MATRIX_SHAPE]

    def update_parameter(rule: Any, number: int) -> _Update:
        return _run_update_rule(case, rule, shapes[number])

    bias, matrix = case.check_repeatable(case.new_instance, update_parameter, len(shapes))
    case.require(_are_finite([bias, matrix]), "makes weights that are not finite")
    has_changed = not torch.equal(matrix.weight, _random_tensor(_MATRIX_SHAPE, seed=0))
    case.require(has_changed, "leaves the weight as it is; change it in place, as by `-=`")

    rule = case.new_instance()
    if rule.elementwise:
        row_ranges = [slice(0, 2), slice(2, 6), slice(6, 6)]  # a rank's shard may be empty
        with in_plugin(case.plugin):
            shards = [_run_update_rule(case, rule, _MATRIX_SHAPE, rows).weight for rows in row_ranges]
        is_same = torch.allclose(torch.cat(shards), matrix.weight, atol=1e-6)
        case.require(is_same, "gives other results on a shard than on the whole tensor; set elementwise = False")


def _run_update_rule(case: _Case, rule: Any, shape: tuple[int, ...], rows: slice = slice(None)) -> _Update:
    """Applies three steps to some rows of a random parameter."""
    weight = _random_tensor(shape, seed=0)[rows]
    state = {name: torch.zeros_like(weight) for name in rule.state_names}
    for step in (1, 2, 3):
        inputs = {
            "weight": weight,
            "grad": _random_tensor(shape, seed=step)[rows],
            "state": state,
            "lr": 0.1,
            "weight_decay": 0.04,
            "step": torch.tensor(float(step)),
            "name": "backbone.norm.bias" if shape == _BIAS_SHAPE else "backbone.norm.weight",
        }
        new_weight = case.call_with_inputs(rule, inputs)
        if new_weight is not None:
            weight = new_weight
        case.require(set(state) == set(rule.state_names), "has state that `state_names` does not list")
    return _Update(weight, list(state.values()))


def _check_model(case: _Case) -> None:
    spec = BackboneSpec(_FEATURE_DIM, 2, 2, _PATCH_SIZE, case.channels)
    config = Config(model=spec, ext={case.plugin.name: case.settings})
    with _register_temporarily(case.plugin):
        modified = build_student(config, with_heads=False).backbone.to_empty(device="cpu")
        # All weights are random, because an adapter that starts at zero would hide a wrong export.
        weights = {name: weight.detach() for name, weight in named_weights(modified).items()}
        for number, weight in enumerate(weights.values()):
            weight.copy_(0.2 * _random_tensor(weight.shape, seed=number))
        exported = build_backbone(config.model)
        exported.load_state_dict(exported_weights(config, weights))

    images = _random_tensor((2, case.channels, _CROP_SIZE, _CROP_SIZE), seed=0)
    case.check_repeatable(lambda: copy.copy(modified), lambda backbone, number: backbone(images).cls.detach(), 2)
    is_same = torch.allclose(modified.eval()(images).cls, exported.eval()(images).cls, atol=1e-4)
    case.require(is_same, "computes other features after export(); the saved backbone would not be the trained one")


@contextmanager
def _register_temporarily(plugin: Registered) -> Iterator[None]:
    before = dict(REGISTERED)
    REGISTERED[plugin.name] = plugin
    try:
        yield
    finally:
        REGISTERED.clear()
        REGISTERED.update(before)


def _check_logger(case: _Case) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for step in (0, 10):  # a fresh start, and then a resume
            logger = instance(case.plugin, case.settings)
            with in_plugin(case.plugin):
                call_with_leading(logger.start, Path(folder), dataclasses.asdict(Config()), step)
                call_with_leading(logger.log, step, {"knn": 50.0})
                call_with_leading(logger.log, step + 10, {"loss": 1.0, "lr": 1e-3, "grad_norm_backbone": float("nan")})
                call_with_leading(logger.alert, "Test", "check_plugin is trying this logger")
                call_with_leading(logger.close, False)


_CHECKS: dict[type, Callable[[_Case], None]] = {
    Dataset: _check_dataset,
    Transform: _check_transform,
    Loss: _check_loss,
    Logger: _check_logger,
    Model: _check_model,
    UpdateRule: _check_update_rule,
}


def _global_generator_states() -> dict[str, object]:
    """The state of each global random generator, in a form that `==` can compare."""
    numpy_state: Any = np.random.get_state()
    _, numpy_keys, *numpy_position = numpy_state
    return {
        "PyTorch's global generator": torch.get_rng_state().numpy().tobytes(),
        "NumPy's global generator": (numpy_keys.tobytes(), numpy_position),
        "Python's `random`": random.getstate(),
    }


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _random_tensor(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=_generator(seed))


def _is_image(data: bytes, channels: int) -> bool:
    try:
        read_stored(data, Decoding(channels))
    except UnreadableImage:
        return False
    return True


def _are_finite(tensors: Any) -> bool:
    """`tensors` may be nested in lists and tuples."""
    return all(tensor.isfinite().all() for tensor in tree_leaves(tensors))


def _are_identical(first: Any, second: Any) -> bool:
    """Compares two nested structures exactly. A NaN equals a NaN."""
    for a, b in zip(tree_leaves(first), tree_leaves(second), strict=True):
        is_equal = torch.allclose(a, b, rtol=0, atol=0, equal_nan=True) if isinstance(a, Tensor) else a == b
        if not is_equal:
            return False
    return True
