import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from dinotrain.utils.torch_internals import guard_hooks

Function = TypeVar("Function", bound=Callable)


def compile_static(function: Function, tunes_products: bool = False) -> Function:
    """One graph for each set of shapes: a run's shapes never change, so dynamic ones would only cost speed.

    With `tunes_products`, Inductor times its own templates against cuBLAS, with what follows fused into their epilogue.
    """
    guard_hooks()
    options: Any = {"max_autotune_gemm": True} if tunes_products else None
    return cast(Function, torch.compile(function, fullgraph=True, dynamic=False, options=options))


_compile_once = functools.cache(compile_static)


def compiled_if(wanted: bool, function: Function) -> Function:
    return cast(Function, _compile_once(function)) if wanted else function
