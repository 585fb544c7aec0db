"""Finds the backbones among a file's tensors, under whatever wrappers, and chooses one of them."""

import re
from collections.abc import Collection

from dinotrain.errors import UserError
from dinotrain.interop.files.tensor_files import Tensors

# For each architecture and library, a tensor that only the top of a backbone has.
_MARKS = (
    *(r"(embeddings\.)?cls_token", r"embedder\.embedder\.convolution\.weight", r"(layer1|4)\.0\.conv1\.weight"),
    *(r"downsample_layers\.0\.0\.weight", r"stages\.0\.blocks\.0\.conv_dw\.weight"),
    r"(model\.)?stages\.0\.downsample_layers\.0\.weight",
)
_MARKED = re.compile(rf"(|.*?\.)({'|'.join(_MARKS)})")
_TRANSPARENT = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_HEADS = re.compile(r"(head\.(?!norm)|(dino_|ibot_)head\.|fc\.|classifier\.|pooler\.|projectors\.|linear_head\.)")
# A ResNet without its head is often nn.Sequential(*children[:-1]).
_SEQUENTIAL = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_MOST_LISTED = 12


def find_network(tensors: Tensors, name: str, network: str) -> tuple[Tensors, str, list[str]]:
    """The chosen backbone's tensors without wrappers and heads, its prefix, and the prefixes of the others."""
    tensors = tensors.renamed(lambda key: _TRANSPARENT.sub("", key))
    prefixes = list(dict.fromkeys(found[1] for key in tensors.shapes if (found := _MARKED.fullmatch(key))))
    if not prefixes:
        raise UserError(
            f"{name} holds no backbone that dinotrain knows (a ViT, ConvNeXt or ResNet, with the official names or "
            f"those of timm or transformers); {_contents(tensors.shapes)}"
        )
    prefix = _choose(prefixes, name, network)
    others = [other for other in prefixes if other != prefix]
    within = tuple(other for other in others if other.startswith(prefix))
    is_sequential = f"{prefix}4.0.conv1.weight" in tensors.shapes

    def plain(key: str) -> str | None:
        if not key.startswith(prefix) or key.startswith(within):
            return None
        key = re.sub(r"\bmodule\.|^model\.", "", key.removeprefix(prefix))
        key = re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", key)  # DINOv2 shards its blocks in chunks
        first, dot, rest = key.partition(".")
        key = _SEQUENTIAL.get(first, first) + dot + rest if is_sequential else key
        return None if _HEADS.match(key) or key == "masked_embed" else key

    return tensors.renamed(plain), prefix, others


def listed(prefixes: Collection[str]) -> str:
    shown = [prefix or "." for prefix in prefixes][:_MOST_LISTED]
    return ", ".join(shown) + f" and {len(prefixes) - len(shown)} more" * (len(prefixes) > len(shown))


def has_word(prefix: str, word: str) -> bool:
    return bool(re.search(rf"(^|[._]){re.escape(word)}[._]", prefix))


def _choose(prefixes: list[str], name: str, network: str) -> str:
    """By the whole prefix, or else by some of its parts, or else by a word in one."""
    wanted = _TRANSPARENT.sub("", f"{network.strip('.')}.")[:-1]
    fitting = (
        [prefix for prefix in prefixes if prefix[:-1] == wanted]
        or [prefix for prefix in prefixes if f".{wanted}." in f".{prefix}"]
        or [prefix for prefix in prefixes if wanted and has_word(prefix, wanted)]
    )
    if len(fitting) == 1:
        return fitting[0]
    if network == "teacher" and len(prefixes) == 1 and not has_word(prefixes[0], "student"):  # the default
        return prefixes[0]
    problem = f"has no network {network!r}" if not fitting and network != "teacher" else "holds several networks"
    problem = "holds no teacher" if network == "teacher" and len(prefixes) == 1 else problem
    raise UserError(f"{name} {problem}; give network= one of the prefixes of its backbones: {listed(prefixes)}")


def _contents(names: Collection[str]) -> str:
    """The prefixes, down to the level at which the names first fan out."""
    if not names:
        return "it has no tensors"
    levels = [dict.fromkeys("".join(re.findall(r"[^.]*\.?", name)[:depth]) for name in names) for depth in range(1, 6)]
    few = [level for level in levels if len(level) <= _MOST_LISTED]
    return f"the names of its {len(names)} tensors begin with {listed((few or levels[:1])[-1])}"
