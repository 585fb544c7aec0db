"""The one way in which the project calls `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from dinotrain.utils.torch_internals import guard_hooks

Function = TypeVar("Function", bound=Callable)

# Inductor writes a reused result to memory if it reads more tensors than this. The residual stream after attention
# reads six, most of them tiny, so the default of four would cost each block a pass over all tokens.
_MAX_INLINED_READS = 6


def compile_static(function: Function, tunes_products: bool = False) -> Function:
    """Compile one graph for each set of shapes. A run's shapes never change, so dynamic ones would only cost speed.

    With `tunes_products`, Inductor times its own templates against cuBLAS. A template can fuse the operators that
    follow a product into its epilogue.
    """
    guard_hooks()
    options: Any = {"realize_reads_threshold": _MAX_INLINED_READS}
    if tunes_products:
        options["max_autotune_gemm"] = True
    return cast(Function, torch.compile(function, fullgraph=True, dynamic=False, options=options))


_compile_once = functools.cache(compile_static)


def compiled_if(wanted: bool, function: Function) -> Function:
    """Return the compiled function if `wanted`. Repeated calls return the same one."""
    return cast(Function, _compile_once(function)) if wanted else function
