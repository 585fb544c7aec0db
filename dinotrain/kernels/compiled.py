import functools
from collections.abc import Callable
from typing import TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable)


def compile_static(function: Function) -> Function:
    """One graph for each set of shapes: a run's shapes never change, so dynamic ones would only cost speed."""
    return cast(Function, torch.compile(function, fullgraph=True, dynamic=False))


_compile_once = functools.cache(compile_static)


def compiled_if(wanted: bool, function: Function) -> Function:
    return cast(Function, _compile_once(function)) if wanted else function
