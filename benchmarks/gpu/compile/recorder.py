"""Counts what a step gives the GPU: launches, bytes, FLOPs, memory, and whatever would make the host wait."""

import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import torch
import triton
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.gpu.compile.ledger import DIAGNOSTICS, Call
from benchmarks.gpu.compile.patches import Compile

_NO_KERNEL = re.compile(
    r"prim::|profiler::|aten::(new_)?empty|aten::(_unsafe_view|record_stream|set_|resize_|sym_|is_)"
)
_UPDATES = re.compile("_fused_adam|adamw_ema")  # they read and write their first four lists


class Recorder:
    def __init__(self, downloads: bool = False) -> None:
        """Where results are meant to reach the host, `downloads` are no waits while the GPU has later work queued."""
        self.downloads = downloads
        self.products = 0  # since the start
        self.calls: list[Call] = []
        self.waits: list[str] = []
        self.kernels: dict[str, Compile] = {}
        self.held = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._bytes_behind_pointers = 0

    def begin_step(self) -> None:
        self.calls, self.waits, self.peak = [], [], self.held

    def operator(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> None:
        name, tensors = operator.name(), _tensors((arguments, keywords, result))
        if not any(tensor.is_cuda for tensor in tensors):
            return
        for tensor in _tensors(result):
            if tensor.is_cuda:
                self.storage(tensor.untyped_storage())
        if _makes_the_host_wait(name, arguments, keywords, result, self.downloads):
            self.wait(name)
        if operator.is_view or _NO_KERNEL.match(name):
            return
        size = _bytes(tensors) + _bytes(_changed_in_place(name, arguments))
        if name == "fsdp::all_gather_copy_in":  # it fills only this rank's part of the buffer
            size = 2 * _bytes(arguments[0])
        self._note(name, _launches(name, arguments), size, _flops(operator, arguments, result), tensors)

    def own_operator(self, name: str, arguments: Sequence[Any]) -> None:
        if _UPDATES.search(name):  # its kernel's arguments are only tables of addresses
            self._bytes_behind_pointers = _bytes(_tensors(arguments)) + _bytes(_changed_in_place(name, arguments))

    def kernel(self, name: str, tensors: list[Tensor], most_bytes: float | None, compile: Compile) -> None:
        """Both sizes are upper bounds: Inductor counts a buffer once for each index into it, and we count all of it."""
        size = _bytes(tensors)
        if "adamw_ema" in name:
            size += self._bytes_behind_pointers
        self.kernels[name] = compile
        self._note(name, 1, round(min(size, most_bytes or size)), 0, tensors)

    def storage(self, storage: UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.held += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.held)

    def synchronize(self, mark: int | None) -> None:
        if not self.downloads or mark in (None, self.products):
            self.wait("synchronize")

    def wait(self, what: str) -> None:
        self.waits.append(f"{what} in {_part()}")

    def _free(self, key: int) -> None:
        self.held -= self._sizes.pop(key)

    def _note(self, name: str, launches: int, size: int, flops: int, tensors: list[Tensor]) -> None:
        largest = sorted(tensors, key=lambda tensor: -tensor.numel())[:4]
        shapes = " ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in largest)
        self.calls.append(Call(_part(), name, launches, size, flops, shapes))
        self.products += self.calls[-1].kind == "products"


def resources(cubin: bytes) -> dict[str, int]:
    """A thread's registers, and its bytes of stack, which is where spills go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = dict(re.findall(r"\b(REG|STACK):(\d+)", usage))
    return {"registers": int(found["REG"]), "stack_bytes": int(found["STACK"])}


def _part() -> str:
    """Of the step, by the functions that are running."""
    frame: FrameType | None = sys._getframe()
    names, files = set(), ""
    while frame:
        names.add(frame.f_code.co_name)
        files += frame.f_code.co_filename
        frame = frame.f_back
    network = "student" if "accumulate_gradients" in names and "features" not in names else "teacher"
    if "overlapped" in names:
        network = "encoder's"
    if "finish_batch" in names or "normalise" in names:
        return "augmentation"
    if "objectives/diagnostics.py" in files:
        return DIAGNOSTICS
    if "apply_gradients" in names:
        return "optimizer and EMA"
    if "_fully_shard" in files or "mixed_precision" in files:
        return "copies of weights and gradients"
    if "_engine_run_backward" in names:  # only blocks have a compiled backward pass
        return "student blocks, backward" if "_aot_autograd" in files else "heads and stem, backward"
    if "_run_blocks" in names and "_aot_autograd" in files:
        return f"{network} blocks"
    return "stem, tables and final norm" if "models/vit.py" in files else "heads and loss"


def _tensors(tree: Any) -> list[Tensor]:
    return list({id(leaf): leaf for leaf in tree_leaves(tree) if isinstance(leaf, FakeTensor)}.values())


def _bytes(tensors: Iterable[Tensor]) -> int:
    """Without the repeats of an expanded tensor."""
    return sum(
        torch.Size(size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
        * tensor.element_size()
        for tensor in tensors
    )


def _changed_in_place(name: str, arguments: Sequence[Any]) -> list[Tensor]:
    """Those that cross the bus twice."""
    if _UPDATES.search(name):
        return _tensors(arguments[:4])
    reads_and_writes = name.split(".")[0].endswith("_") and not re.search("copy_|fill_|zero_|c10d", name)
    return _tensors(arguments[:1]) if reads_and_writes else []


def _launches(name: str, arguments: Sequence[Any]) -> int:
    """After ATen's MultiTensorApply.cuh (CUDA 13) and ForeachUtils.h. Any other operator counts as one."""
    if not re.search("_foreach_|_fused_adam", name):
        return 1
    first, *others = (one for one in arguments if isinstance(one, list | tuple) and one and isinstance(one[0], Tensor))
    if "_foreach_" in name and any(a.shape != b.shape for other in others for a, b in zip(first, other, strict=True)):
        return len(first)  # the slow path
    blocks, most_tensors = sum(-(-tensor.numel() // 65536) for tensor in first), (770, 448, 336, 252)
    return max(-(-blocks // 2240), -(-len(first) // most_tensors[min(len(others), 3)]))


def _flops(operator: Any, arguments: Sequence[Any], result: Any) -> int:
    count = flop_registry.get(operator.overloadpacket)
    return count(*arguments, out_val=result) if count else 0


def _makes_the_host_wait(
    name: str, arguments: Sequence[Any], keywords: dict[str, Any], result: Any, downloads: bool
) -> bool:
    """A blocking copy, and unless there are `downloads` any to the host. Reading a value raises by itself."""
    if name == "aten::_to_copy":
        source, is_blocking = arguments[0], not keywords.get("non_blocking")
    elif name == "aten::copy_":
        source, is_blocking = arguments[1], not any(arguments[2:])
    else:
        return name.startswith("aten::lift_fresh")  # a tensor made of Python numbers
    return source.is_cuda != result.is_cuda and (is_blocking or (source.is_cuda and not downloads))
