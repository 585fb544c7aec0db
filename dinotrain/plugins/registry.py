"""`register`, which checks a plug-in's class and records it under a name, with digests of its code."""

import dataclasses
import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dinotrain.errors import UserError
from dinotrain.plugins.base import LOSS_INPUTS, RULE_INPUTS, Dataset, Logger, Loss, Model, Transform, UpdateRule

Class = TypeVar("Class", bound=type)

BUILT_IN_OPTIMIZERS = ("adamw", "sgd")
_BASE_CLASSES: tuple[type, ...] = (Dataset, Transform, Loss, Logger, Model, UpdateRule)


class Registered(NamedTuple):
    name: str
    cls: type
    kind: type  # the base class
    file: str | None
    digests: dict[str, str]  # SHA-256, by the code that it covers; a resume notices edits by them


REGISTERED: dict[str, Registered] = {}


def register(name: str) -> Callable[[Class], Class]:
    """A class decorator. Settings refer to the class by `name`. A later class of the same name replaces it."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in BUILT_IN_OPTIMIZERS:
        raise UserError(f'register needs a new name of letters, digits and _, like @register("my_loss"), not {name!r}')

    def add(cls: Class) -> Class:
        REGISTERED[name] = registry_entry(name, cls)
        return cls

    return add


def registry_entry(name: str, cls: type) -> Registered:
    """Checks a plug-in's class, makes it a dataclass if it is none, and returns its entry for the registry."""
    kind = _base_class(name, cls)
    if "__dataclass_fields__" not in vars(cls):
        dataclasses.dataclass(cls, eq=False)
    _check_interface(cls, kind)
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Registered(name, cls, kind, file, _code_digests(cls, file))


def inputs_of(cls: type) -> tuple[str, ...]:
    """The inputs that the `__call__` of a loss or an update rule asks for."""
    offered = LOSS_INPUTS if issubclass(cls, Loss) else RULE_INPUTS
    parameters = list(inspect.signature(cls.__call__).parameters.values())[1:]  # without `self`
    for parameter in parameters:
        if parameter.name not in offered and parameter.default is parameter.empty:
            raise UserError(f"{cls.__name__}.__call__ asks for {parameter.name!r}; it can have {', '.join(offered)}")
    return tuple(parameter.name for parameter in parameters if parameter.name in offered)


def text_digest(text: bytes) -> str:
    """The SHA-256 of a text. Line endings do not count, since git may convert them."""
    return hashlib.sha256(b"\n".join(text.splitlines())).hexdigest()


def _base_class(name: str, cls: type) -> type:
    bases = [base for base in _BASE_CLASSES if isinstance(cls, type) and issubclass(cls, base)]
    if len(bases) != 1:
        names = ", ".join(base.__name__ for base in _BASE_CLASSES)
        raise UserError(f"{name} must be a subclass of one of dinotrain's {names}")
    return bases[0]


def _check_interface(cls: Any, kind: type) -> None:
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise UserError(f"{cls.__name__} must define {' and '.join(missing)}")
    # A loss is recognised in stored settings by having both `weight` and `group_size`.
    reserved = ("enabled", "weight") if kind is Loss else ("enabled", "group_size")
    for field in dataclasses.fields(cls):
        if field.name in reserved:
            raise UserError(f"{cls.__name__} cannot have a field {field.name!r}: dinotrain reserves that name")
    if kind in (Loss, UpdateRule):
        inputs = inputs_of(cls)
        if "head" in inputs and cls.build_head is Loss.build_head:
            raise UserError(f"{cls.__name__} asks for `head`, so it must define build_head(self, dim)")


def _code_digests(cls: type, file: str | None) -> dict[str, str]:
    try:
        digests = {"class": text_digest(inspect.getsource(cls).encode())}
    except (OSError, TypeError):  # there is no source, as in an interactive session
        digests = {f"bytecode of {sys.implementation.cache_tag}": _bytecode_digest(cls)}
    # In a script or a notebook only the class counts, because the rest of it holds the settings of one start.
    if file and cls.__module__ != "__main__" and Path(file).is_file():
        digests["file"] = text_digest(Path(file).read_bytes())
    return digests


def _bytecode_digest(cls: type) -> str:
    methods = []
    for member in vars(cls).values():
        if inspect.isfunction(member):
            code = member.__code__
            constants = [constant for constant in code.co_consts if _has_stable_repr(constant)]
            methods.append((code.co_code, code.co_names, constants))
    return text_digest(repr(methods).encode())


def _has_stable_repr(constant: object) -> bool:
    """The `repr` of a code object or a set differs from process to process."""
    return not (inspect.iscode(constant) or isinstance(constant, frozenset))
