"""Checks that a user's module computes what a backbone that is rebuilt from its weights would."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dinotrain.config.python_values import type_name
from dinotrain.errors import UserError
from dinotrain.kernels.fuse import fuse_backbone
from dinotrain.models.backbone import Backbone
from dinotrain.models.network import build_backbone
from dinotrain.weights.loaded import all_weights

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")  # backward hooks do not change the features
_OUR_HOOK = ("dinotrain.weights.backbone", "_check_images")
# These attributes choose how the features are computed, and not what they are.
_FREE_ATTRIBUTES = ("training", "packed", "attention", "uses_onednn", "inplace")


def unwrapped(module: Any) -> Any:
    """The module within the wrappers of `torch.compile` and of data parallelism. A hooked wrapper stays on."""
    while isinstance(module, nn.Module) and not _has_users_hook(module):
        if type(module) in (nn.parallel.DistributedDataParallel, nn.DataParallel):
            module = module.get_submodule("module")
        elif type(module).__name__ == "OptimizedModule":  # importing that class would import the compiler
            module = module.get_submodule("_orig_mod")
        else:
            break
    return module


def plain_backbone(given: Any, key: str) -> Backbone:
    """The backbone that was given as the setting `key`, if only its weights differ from what `load_backbone` made."""
    backbone = unwrapped(given)
    if not isinstance(backbone, Backbone) or not hasattr(backbone, "mean"):
        raise _not_a_backbone(backbone, key)
    if difference := next(_differences(backbone), None):
        raise UserError(
            f"{key} is copied by its weights, and the copy would compute something else, since {difference}. "
            "Undo that, merging any adapter into the weights, or call the module yourself with dinotrain.preprocessing"
        )
    return backbone


def _not_a_backbone(given: Any, key: str) -> UserError:
    message = f"{key} takes a path, a Hugging Face id or a module from load_backbone, not {type_name(given)}"
    if not isinstance(given, nn.Module):
        return UserError(message)
    for name, layer in given.named_modules():
        if name and isinstance(layer, Backbone):
            return UserError(f"{message}; to use the backbone within it alone, give its .{name}")
    return UserError(
        f"{message}; save a model of transformers or timm with save_pretrained or save_for_hf, and give that folder"
    )


def _differences(backbone: Backbone) -> Iterator[str]:
    with torch.device("meta"):
        reference = build_backbone(backbone.spec)
    plain_types = {name: type(layer) for name, layer in reference.named_modules()}
    fuse_backbone(reference)
    expected_layers = dict(reference.named_modules())

    layers = dict(backbone.named_modules(remove_duplicate=False))
    for name, layer in layers.items():
        subject = f"its layer {name}" if name else "it"
        if name not in expected_layers:
            yield f"{subject} was added"
        elif type(layer) not in (plain_types[name], type(expected_layers[name])):
            yield f"{subject} was wrapped or replaced, and is now of the class {type(layer).__name__}"
        else:
            yield from _layer_differences(layer, expected_layers[name], subject)
    for name in expected_layers:
        if name not in layers:
            yield f"its layer {name} was removed"
    yield from _weight_differences(all_weights(backbone), all_weights(reference))


def _layer_differences(layer: nn.Module, expected: nn.Module, subject: str) -> Iterator[str]:
    if _has_users_hook(layer):
        yield f"{subject} has a forward hook"
    for name in vars(layer):
        if callable(getattr(type(layer), name, None)):
            yield f"{subject} has another method {name}"
    for name, expected_value in vars(expected).items():
        if name.startswith("_") or name in _FREE_ATTRIBUTES:
            continue
        value = vars(layer).get(name, expected_value)
        if isinstance(value, Tensor) or value != expected_value:
            yield f"{subject} has another {name} than {expected_value}"


def _weight_differences(weights: dict[str, Tensor], expected: dict[str, Tensor]) -> Iterator[str]:
    for name in sorted(weights.keys() ^ expected.keys()):
        yield f"its weight {name} was {'added' if name in weights else 'removed'}"
    for name, weight in weights.items():
        is_ordinary = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
        if weight.is_meta:
            yield f"its weight {name} is on the meta device, and has no values"
        elif not is_ordinary or not weight.is_floating_point():
            yield f"its weight {name} is sharded, sparse or quantised"
        elif name in expected and weight.shape != expected[name].shape:
            yield f"its weight {name} has the shape {list(weight.shape)}, and not {list(expected[name].shape)}"


def _has_users_hook(layer: nn.Module) -> bool:
    for table in _HOOK_TABLES:
        for hook in vars(layer)[table].values():
            if (getattr(hook, "__module__", None), getattr(hook, "__name__", None)) != _OUR_HOOK:
                return True
    return False
