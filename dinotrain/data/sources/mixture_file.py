"""Reads the YAML file that describes a mixture."""

import io
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dinotrain.config.schema.data import NAMED_SOURCES
from dinotrain.config.yaml_limits import MAX_IN_MIXTURE, check_yaml
from dinotrain.data.sources.base import Source
from dinotrain.data.sources.mixture import Mixture, Part
from dinotrain.errors import UserError
from dinotrain.utils.storage import is_url
from dinotrain.utils.url_secrets import take_secret

MIXTURE_SUFFIXES = (".yaml", ".yml")
FORMAT = 1
_EXAMPLE = "sources: {web: {path: shards, weight: 1}, clean: {path: imagenet, own_steps: 0.1}}"
_TOLERANCE = 1e-9


class _Shares(NamedTuple):
    weight: float
    own_steps: float


def read_mixture(file: Path, open_part: Callable[[str, str], Source]) -> Mixture:
    """`open_part` takes a source's path, and the name by which messages should call that path."""
    entries = _read_entries(file)
    shares = {name: _read_shares(f"{file}: sources.{name}", entry) for name, entry in entries.items()}
    _check_own_steps(file, shares.values())
    parts = []
    for name, entry in entries.items():
        path = take_secret(entry["path"])
        if not is_url(path) and not path.startswith(NAMED_SOURCES):
            path = str(file.parent / Path(path).expanduser())
        if path.lower().endswith(MIXTURE_SUFFIXES):
            raise UserError(f"{file}: sources.{name} is a mixture itself; list its sources here")
        source = open_part(path, f"{file}: sources.{name}.path")
        parts.append(Part(name, source, shares[name].weight, shares[name].own_steps))
    return Mixture(parts)


def _read_entries(file: Path) -> dict[str, Any]:
    text = file.read_bytes()
    check_yaml(text, str(file), MAX_IN_MIXTURE)
    try:
        # From a stream, PyYAML's errors quote no line, which could hold a URL's token.
        content = yaml.load(io.BytesIO(text), _StrictLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not YAML: {' '.join(str(error).split())}") from error
    entries = content.get("sources") if isinstance(content, dict) else None
    if not entries or not isinstance(entries, dict) or set(content) - {"sources", "format"}:
        raise UserError(f"{file} must describe a mixture, and only that, like: {_EXAMPLE}")
    if content.get("format", "1") != str(FORMAT):
        raise UserError(f"{file} has format {content['format']}; this dinotrain reads up to {FORMAT}: upgrade it")
    return entries


def _read_shares(where: str, entry: Any) -> _Shares:
    if not isinstance(entry, dict) or not entry.get("path") or not isinstance(entry["path"], str):
        raise UserError(f"{where} needs a path, like: {_EXAMPLE}")
    if unknown := set(entry) - {"path", "weight", "own_steps"}:
        raise UserError(f"{where} has the unknown key {min(unknown)!r}; there are path, weight and own_steps")
    default_weight = "0" if "own_steps" in entry else "1"
    weight = _parse_share(f"{where}.weight", str(entry.get("weight", default_weight)))
    own_steps = _parse_share(f"{where}.own_steps", str(entry.get("own_steps", "0")))
    return _Shares(weight, own_steps)


def _parse_share(where: str, text: str) -> float:
    """Takes a number, or a percentage such as `10%`."""
    try:
        share = float(text.removesuffix("%"))
    except ValueError:
        share = math.nan
    if not 0 <= share < math.inf:
        raise UserError(f"{where} is {text!r}, and must be a number from 0 up, like 0.1")
    return share / 100 if text.endswith("%") else share


def _check_own_steps(file: Path, shares: Collection[_Shares]) -> None:
    total = sum(share.own_steps for share in shares)
    if total > 1 + _TOLERANCE:
        raise UserError(f"{file}: own_steps add up to {total:g}, which is over 1")
    if total < 1 - _TOLERANCE and not any(share.weight for share in shares):
        raise UserError(f"{file}: own_steps add up to {total:g}, and no source has a weight for the other steps")


class _StrictLoader(yaml.BaseLoader):
    """Keeps every value as text, so that a folder may be called `2024` or `no`, and refuses a repeated key."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):  # the later entry would hide a source
            raise yaml.MarkedYAMLError(problem="a name is repeated", problem_mark=node.start_mark)
        return mapping
