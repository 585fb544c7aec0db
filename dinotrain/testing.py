"""Tells the author of a plug-in whether it keeps the rules on which exact resumes and equal results rest."""

import copy
import dataclasses
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dinotrain.config.network import BackboneSpec
from dinotrain.config.schema.training import Config
from dinotrain.data.augment.transforms import checked_crop
from dinotrain.data.decode import Decoding, read_stored
from dinotrain.data.metadata import gather_metadata
from dinotrain.data.sources.base import spread
from dinotrain.data.sources.dataset import DatasetSource
from dinotrain.errors import UnreadableImage, UserError
from dinotrain.models.backbone import named_weights
from dinotrain.models.modified import build_student, exported_weights, make_real
from dinotrain.models.network import build_backbone
from dinotrain.plugins.base import Dataset, Logger, Loss, Model, Transform, UpdateRule, View
from dinotrain.plugins.fields import plain_section
from dinotrain.plugins.registry import REGISTERED, Registered, described, inputs_of
from dinotrain.plugins.selection import call_with_leading, in_plugin, instance
from dinotrain.train.feature_losses import Metadata, checked_term
from dinotrain.utils.seeds import seeded
from dinotrain.utils.torch_internals import tree_leaves

__all__ = ["PluginError", "check_plugin"]

Result = TypeVar("Result")
_IMAGES, _DIM, _SIDE, _PATCH, _ITEMS = 8, 32, 32, 8, 8


class PluginError(UserError, AssertionError):
    """A rule that a plug-in breaks."""


def check_plugin(plugin: Any, *, meta: Mapping[str, Any] | None = None, channels: int = 3) -> None:
    """Runs a plug-in on small made-up inputs, and raises PluginError if it breaks a rule.

    `plugin` is an instance, or a class whose settings all have defaults. A loss that reads metadata needs `meta`, an
    example of one image's, like `{"site": 0}`. `channels` is that of the crops for a transform or a loss.
    """
    cls = plugin if isinstance(plugin, type) else type(plugin)
    try:
        known = next((one for one in REGISTERED.values() if one.cls is cls), None) or described(cls.__name__, cls)
        fields = [field.name for field in dataclasses.fields(cls) if field.init and plugin is not cls]
        values = plain_section(f"ext.{known.name}", {name: getattr(plugin, name) for name in fields}, cls)
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            _CHECKS[known.kind](_Case(known, values, meta or {}, channels))
    except PluginError:
        raise
    except (UserError, OSError) as error:
        raise PluginError(str(error)) from error


@dataclasses.dataclass
class _Case:
    plugin: Registered
    values: dict[str, Any]
    meta: Mapping[str, Any]
    channels: int

    def new(self) -> Any:
        with self.without_global_draws():
            return instance(self.plugin, self.values)

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise PluginError(f"{self.plugin.cls.__name__} {otherwise}")

    @contextmanager
    def without_global_draws(self) -> Iterator[None]:
        before = _global_states()
        with in_plugin(self.plugin):
            yield
        remedy = "pass it `generator=generator`" if self.plugin.kind in (Transform, Loss) else "seed one of its own"
        for name, state in _global_states().items():
            self.require(state == before[name], f"draws from {name}, which differs by rank and restart; {remedy}")

    def repeatable(self, make: Callable[[], Any], call: Callable[[Any, int], Result], count: int) -> list[Result]:
        """The results of so many calls, which a second instance must give too, in the opposite order."""
        first, second = make(), make()
        with self.without_global_draws():
            results = [call(first, number) for number in range(count)]
            again = [call(second, number) for number in reversed(range(count))][::-1]
        problem = "gives another result for the same input; it must keep no state and use no unseeded generator"
        self.require(_is_same(results, again), problem)
        return results


def _check_dataset(case: _Case) -> None:
    def opened() -> DatasetSource:
        with case.without_global_draws():
            return DatasetSource(case.plugin, case.values, [])

    def read(own: DatasetSource, number: int) -> Any:
        try:
            return own.fetch(indices[number]), own.label(indices[number]), own.key(indices[number])
        except UnreadableImage:
            return None

    source = opened()
    indices = sorted({*spread(len(source), _ITEMS), len(source) - 1})
    items = dict(zip(indices, case.repeatable(opened, read, len(indices)), strict=True))
    case.require(opened().fingerprint == source.fingerprint, "has another fingerprint or other items each time")
    readable = [index for index, item in items.items() if item and _is_image(item[0], case.channels)]
    case.require(readable, f"has no readable image among the {len(items)} that were tried")
    gather_metadata(source, readable)
    for index in readable:
        with in_plugin(case.plugin):
            quick, whole = source.dataset.label(index), Dataset.label(source.dataset, index)
        case.require(quick == whole, f"gives item {index} the label {whole}, but label({index}) says {quick}")


def _check_transform(case: _Case) -> None:
    def apply(transform: Any, number: int) -> Tensor:
        view = View("global" if number % 4 < 2 else "local", number % 2)
        crop = torch.rand(case.channels, *[_SIDE // (1 + (view.kind == "local"))] * 2, generator=_generator(number))
        changed = call_with_leading(transform, crop.clone(), view, _generator(100 + number))
        return checked_crop(case.plugin.name, changed, crop)

    crops = case.repeatable(case.new, apply, 32)  # so many that a rare branch is taken too
    case.require(all(crop.isfinite().all() for crop in crops), "returns values that are not finite")


def _check_loss(case: _Case) -> None:
    def with_head() -> tuple[Any, Any]:
        loss = case.new()
        with seeded(0), in_plugin(case.plugin):
            if (head := loss.build_head(_DIM)) is not None:
                make_real(head, case.plugin.name, [])
        return loss, head

    def apply(made: tuple[Any, Any], number: int) -> list[Tensor]:
        (loss, head), rng, patches = made, _generator(number), (_SIDE // _PATCH) ** 2
        images = loss.group_size or _IMAGES
        shapes = {"cls": (2, images, _DIM), "local_cls": (4, images, _DIM), "patches": (2, images, patches, _DIM)}
        shapes["bottleneck"] = (2, images, _DIM // 2)
        live = {name: torch.randn(shape, generator=rng).requires_grad_() for name, shape in shapes.items()}
        meta = {name: torch.as_tensor(one) for name, one in {"label": 0, "source": 0, **case.meta}.items()}
        offered = {name: one.clone() for name, one in live.items()} | {
            "mask": torch.rand(2, images, patches, generator=rng) < 0.3,
            "teacher_cls": torch.randn(shapes["cls"], generator=rng),
            "images": torch.randn(2, images, case.channels, _SIDE, _SIDE, generator=rng),
            "meta": Metadata({name: torch.stack([one] * images) for name, one in meta.items()}),
            "head": head,
            "generator": _generator(100 + number),
        }
        buffers = [one.clone() for one in head.buffers()] if head is not None else []
        try:
            term = checked_term(case.plugin.name, loss(**{name: offered[name] for name in inputs_of(case.plugin.cls)}))
        except KeyError as error:
            raise KeyError(f"{error.args[0]}; give check_plugin an example with meta={{...}}") from error
        is_stateless = head is None or _is_same(buffers, list(head.buffers()))
        case.require(is_stateless, "changes its head's buffers, which would then differ by rank")
        case.require(term.requires_grad, "returns a value without a gradient; look for .item(), .detach() or NumPy")
        weights = [one for one in head.parameters() if one.requires_grad] if head is not None else []
        return [term.detach(), *torch.autograd.grad(term, [*live.values(), *weights], materialize_grads=True)]

    results = case.repeatable(with_head, apply, 4)
    case.require(
        all(one.isfinite().all() for one in tree_leaves(results)), "has a value or gradient that is not finite"
    )
    held = [one for one in vars(case.new()).values() if isinstance(one, torch.nn.Module) and list(one.parameters())]
    is_lost = any(weight.requires_grad for module in held for weight in module.parameters())
    case.require(not is_lost, "holds a module that would be neither trained nor saved; return it from build_head")


def _check_update_rule(case: _Case) -> None:
    def apply(rule: Any, number: int, rows: slice = slice(None)) -> list[Tensor]:
        weight, *grads = (torch.randn((6, 4)[: 1 + number], generator=_generator(seed))[rows] for seed in range(4))
        state = {name: torch.zeros_like(weight) for name in rule.state_names}
        for step, grad in enumerate(grads, start=1):
            offered = {"weight": weight, "grad": grad, "state": state, "lr": 0.1, "weight_decay": 0.04}
            offered |= {"step": torch.tensor(float(step)), "name": f"backbone.norm.{('bias', 'weight')[number]}"}
            returned = rule(**{name: offered[name] for name in inputs_of(case.plugin.cls)})
            weight = weight if returned is None else returned
            case.require(set(state) == set(rule.state_names), "has state that `state_names` does not list")
        return [weight, *state.values()]

    results = case.repeatable(case.new, apply, 2)
    case.require(all(one.isfinite().all() for one in tree_leaves(results)), "makes weights that are not finite")
    start = torch.randn(6, 4, generator=_generator(0))
    case.require(not torch.equal(results[1][0], start), "leaves the weight as it is; change it in place, as by `-=`")
    if (rule := case.new()).elementwise:
        with in_plugin(case.plugin):
            shards = [apply(rule, 1, rows)[0] for rows in (slice(2), slice(2, 6), slice(6, 6))]
        is_same = torch.allclose(torch.cat(shards), results[1][0], atol=1e-6)
        case.require(is_same, "gives other results on a shard than on the whole tensor; set elementwise = False")


def _check_model(case: _Case) -> None:
    config = Config(model=BackboneSpec(_DIM, 2, 2, _PATCH, case.channels), ext={case.plugin.name: case.values})
    before, REGISTERED[case.plugin.name] = dict(REGISTERED), case.plugin
    try:
        changed = build_student(config, with_heads=False).backbone.to_empty(device="cpu")
        weights = {name: weight.detach() for name, weight in named_weights(changed).items()}
        for number, weight in enumerate(weights.values()):
            weight.copy_(0.2 * torch.randn(weight.shape, generator=_generator(number)))
        (plain := build_backbone(config.model)).load_state_dict(exported_weights(config, weights))
    finally:
        REGISTERED.clear()
        REGISTERED.update(before)
    images = torch.randn(2, case.channels, _SIDE, _SIDE, generator=_generator(0))
    case.repeatable(lambda: copy.copy(changed), lambda backbone, number: backbone(images).cls.detach(), 2)
    is_same = torch.allclose(changed.eval()(images).cls, plain.eval()(images).cls, atol=1e-4)
    case.require(is_same, "computes other features after export(); the saved backbone would not be the trained one")


def _check_logger(case: _Case) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for done in (0, 10):  # a start and a resume
            logger = instance(case.plugin, case.values)
            with in_plugin(case.plugin):
                call_with_leading(logger.start, Path(folder), dataclasses.asdict(Config()), done)
                call_with_leading(logger.log, done, {"knn": 50.0})
                call_with_leading(logger.log, done + 10, {"loss": 1.0, "lr": 1e-3, "grad_norm_backbone": float("nan")})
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


def _global_states() -> dict[str, object]:
    numpy_state: Any = np.random.get_state()
    return {
        "PyTorch's global generator": torch.get_rng_state().numpy().tobytes(),
        "NumPy's global generator": (numpy_state[1].tobytes(), numpy_state[2:]),
        "Python's `random`": random.getstate(),
    }


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def _is_image(data: bytes, channels: int) -> bool:
    try:
        read_stored(data, Decoding(channels))
    except UnreadableImage:
        return False
    return True


def _is_same(one: Any, other: Any) -> bool:
    return all(
        torch.allclose(a, b, 0, 0, equal_nan=True) if isinstance(a, Tensor) else a == b
        for a, b in zip(tree_leaves(one), tree_leaves(other), strict=True)
    )
