"""Finds the backbones among a file's tensors, under any prefix, and chooses the one that `network=` names."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import Tensors
from dinotrain.interop.wrappers import strip_compute_wrappers, strip_wrappers

# For each architecture and library, a tensor that occurs once in a backbone. What precedes its name is the prefix.
_MARKER_TENSORS = (
    r"(embeddings\.)?cls_token",  # any ViT
    r"embedder\.embedder\.convolution\.weight",  # the ResNet of transformers
    r"(layer1|4)\.0\.conv1\.weight",  # the ResNet of torchvision, whole or as an nn.Sequential
    r"downsample_layers\.0\.0\.weight",  # the official ConvNeXt
    r"stages\.0\.blocks\.0\.conv_dw\.weight",  # the ConvNeXt of timm
    r"(model\.)?stages\.0\.downsample_layers\.0\.weight",  # the ConvNeXt of transformers
)
_PREFIXED_MARKER = re.compile(rf"(?P<prefix>|.*?\.)({'|'.join(_MARKER_TENSORS)})")
_HEAD_TENSOR = re.compile(r"head\.(?!norm)|(dino_head|ibot_head|fc|classifier|pooler|projectors|linear_head)\.")
# A ResNet without its head is often saved as nn.Sequential(*children[:-1]), which numbers its modules.
_RESNET_MODULES = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_MAX_LISTED = 12


@dataclass(frozen=True)
class FoundBackbone:
    tensors: Tensors  # without the prefix, wrappers and heads
    prefix: str
    other_prefixes: list[str]  # of the file's other backbones


def find_backbone(tensors: Tensors, source: str, network: str) -> FoundBackbone:
    """`source` names the file in messages."""
    tensors = tensors.rename(strip_compute_wrappers)
    prefixes = _backbone_prefixes(tensors.shapes)
    if not prefixes:
        raise UserError(
            f"{source} holds no backbone that dinotrain knows (a ViT, ConvNeXt or ResNet, with the official names or "
            f"those of timm or transformers); {_describe_contents(tensors.shapes)}"
        )
    prefix = _choose_prefix(prefixes, source, network)
    other_prefixes = [other for other in prefixes if other != prefix]
    nested_prefixes = tuple(other for other in other_prefixes if other.startswith(prefix))
    is_sequential = f"{prefix}4.0.conv1.weight" in tensors.shapes

    def name_in_backbone(name: str) -> str | None:
        if not name.startswith(prefix) or name.startswith(nested_prefixes):
            return None
        name = strip_wrappers(name.removeprefix(prefix).removeprefix("model."))
        if is_sequential:
            module, dot, rest = name.partition(".")
            name = _RESNET_MODULES.get(module, module) + dot + rest
        if _HEAD_TENSOR.match(name) or name == "masked_embed":
            return None
        return name

    return FoundBackbone(tensors.rename(name_in_backbone), prefix, other_prefixes)


def format_prefixes(prefixes: Collection[str]) -> str:
    """The empty prefix is shown as a dot, which is also how `network=` names it."""
    shown = [prefix or "." for prefix in prefixes][:_MAX_LISTED]
    text = ", ".join(shown)
    if len(prefixes) > len(shown):
        text += f" and {len(prefixes) - len(shown)} more"
    return text


def has_word(prefix: str, word: str) -> bool:
    """Whether `word` is in the prefix, set off by dots or underscores."""
    return bool(re.search(rf"(^|[._]){re.escape(word)}[._]", prefix))


def _backbone_prefixes(names: Collection[str]) -> list[str]:
    prefixes = []
    for name in names:
        match = _PREFIXED_MARKER.fullmatch(name)
        if match and match["prefix"] not in prefixes:
            prefixes.append(match["prefix"])
    return prefixes


def _choose_prefix(prefixes: list[str], source: str, network: str) -> str:
    matching = _matching_prefixes(prefixes, network)
    if len(matching) == 1:
        return matching[0]
    if network == "teacher" and len(prefixes) == 1:  # "teacher" is the default, so it also means the only network
        if not has_word(prefixes[0], "student"):
            return prefixes[0]
        problem = "holds no teacher"
    elif matching or network == "teacher":
        problem = "holds several networks"
    else:
        problem = f"has no network {network!r}"
    raise UserError(
        f"{source} {problem}; give network= one of the prefixes of its backbones: {format_prefixes(prefixes)}"
    )


def _matching_prefixes(prefixes: list[str], network: str) -> list[str]:
    """`network` is a whole prefix, or else some of its dotted parts, or else a word within a part."""
    wanted = strip_compute_wrappers(network.strip(".") + ".").removesuffix(".")
    if whole := [prefix for prefix in prefixes if prefix.removesuffix(".") == wanted]:
        return whole
    if by_parts := [prefix for prefix in prefixes if f".{wanted}." in f".{prefix}"]:
        return by_parts
    return [prefix for prefix in prefixes if wanted and has_word(prefix, wanted)]


def _describe_contents(names: Collection[str]) -> str:
    """Lists the longest prefixes, of up to five parts, that are still few enough to list."""
    if not names:
        return "it has no tensors"
    prefixes = _prefixes_of_depth(names, 1)
    for depth in range(2, 6):
        longer = _prefixes_of_depth(names, depth)
        if len(longer) <= _MAX_LISTED:
            prefixes = longer
    return f"the names of its {len(names)} tensors begin with {format_prefixes(prefixes)}"


def _prefixes_of_depth(names: Collection[str], depth: int) -> list[str]:
    prefixes = []
    for name in names:
        parts_with_dots = re.findall(r"[^.]*\.?", name)
        prefixes.append("".join(parts_with_dots[:depth]))
    return list(dict.fromkeys(prefixes))
