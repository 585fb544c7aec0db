"""Records the operator trace of a step: launches, bytes, FLOPs, memory, and whatever would make the host wait."""

import math
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import triton
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.gpu.compile.cost_model import DIAGNOSTICS, Call
from benchmarks.gpu.compile.patches import Compile

_NO_KERNEL = re.compile(
    r"prim::|profiler::|aten::(new_)?empty|aten::(_unsafe_view|record_stream|set_|resize_|sym_|is_)"
)
_UPDATES = re.compile("_fused_adam|adamw_ema")  # These operators read and write their first four lists of tensors.
# The limits of one launch of a foreach operator, from ATen's MultiTensorApply.cuh (CUDA 13).
_FOREACH_BLOCK_ELEMENTS = 65536
_FOREACH_MAX_BLOCKS = 2240
_FOREACH_MAX_TENSORS = (770, 448, 336, 252)  # for one, two, three and four lists


class Recorder:
    def __init__(self, downloads: bool = False) -> None:
        """With `downloads`, a copy to the host is expected. It counts as a wait only if no later work is queued."""
        self.downloads = downloads
        self.products = 0  # the matrix products launched since the start
        self.calls: list[Call] = []
        self.waits: list[str] = []
        self.kernels: dict[str, Compile] = {}
        self.held = 0  # bytes of GPU memory
        self.peak = 0
        self._sizes: dict[int, int] = {}  # by the id of each live storage
        self._bytes_behind_pointers = 0

    def begin_step(self) -> None:
        self.calls = []
        self.waits = []
        self.peak = self.held

    def operator(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> None:
        name = operator.name()
        tensors = _tensors((arguments, keywords, result))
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
        if name == "fsdp::all_gather_copy_in":  # This operator fills only this rank's part of the buffer
            size = 2 * _bytes(arguments[0])
        self._append(name, _launches(name, arguments), size, _flops(operator, arguments, result), tensors)

    def custom_operator(self, name: str, arguments: Sequence[Any]) -> None:
        if _UPDATES.search(name):  # Its kernel's arguments are only tables of addresses.
            self._bytes_behind_pointers = _bytes(_tensors(arguments)) + _bytes(_changed_in_place(name, arguments))

    def kernel(self, name: str, tensors: list[Tensor], most_bytes: float | None, compile: Compile) -> None:
        """Record a Triton launch with the smaller of two upper bounds on its bytes.

        Inductor's `most_bytes` counts a buffer once for each index into it, and `tensors` are counted whole.
        """
        size = _bytes(tensors)
        if "adamw_ema" in name:
            size += self._bytes_behind_pointers
        self.kernels[name] = compile
        self._append(name, 1, round(min(size, most_bytes or size)), 0, tensors)

    def storage(self, storage: UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._free, key)
        self.held += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.held)

    def synchronize(self, mark: int | None) -> None:
        """`mark` is the number of products that preceded the awaited event, or None for a wait for everything."""
        if not self.downloads or mark in (None, self.products):
            self.wait("synchronize")

    def wait(self, what: str) -> None:
        self.waits.append(f"{what} in {_current_part()}")

    def _free(self, key: int) -> None:
        self.held -= self._sizes.pop(key)

    def _append(self, name: str, launches: int, size: int, flops: int, tensors: list[Tensor]) -> None:
        largest = sorted(tensors, key=lambda tensor: -tensor.numel())[:4]
        shapes = " ".join(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in largest)
        call = Call(_current_part(), name, launches, size, flops, shapes)
        self.calls.append(call)
        if call.kind == "products":
            self.products += 1


def resources(cubin: bytes) -> dict[str, int]:
    """Return a thread's registers and its bytes of stack, which is where spilled registers go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = dict(re.findall(r"\b(REG|STACK):(\d+)", usage))
    return {"registers": int(found["REG"]), "stack_bytes": int(found["STACK"])}


def _current_part() -> str:
    """Tell from the call stack which part of the step is running."""
    functions, files = _call_stack()
    if functions & {"finish_batch", "normalise"}:
        return "augmentation"
    if "objectives/diagnostics.py" in files:
        return DIAGNOSTICS
    if "apply_gradients" in functions:
        return "optimizer and EMA"
    if "_fully_shard" in files or "mixed_precision" in files:
        return "copies of weights and gradients"
    is_compiled = "_aot_autograd" in files
    if "_engine_run_backward" in functions:  # Only the blocks have a compiled backward pass.
        return "student blocks, backward" if is_compiled else "heads and stem, backward"
    if "_run_blocks" in functions and is_compiled:
        return f"{_current_network(functions)} blocks"
    return "stem, tables and final norm" if "models/vit.py" in files else "heads and loss"


def _current_network(functions: set[str]) -> str:
    if "overlapped" in functions:
        return "encoder's"
    is_gram_teacher = "features" in functions
    return "student" if "accumulate_gradients" in functions and not is_gram_teacher else "teacher"


def _call_stack() -> tuple[set[str], str]:
    """Return the names of the running functions, and the paths of their files as one string."""
    functions = set()
    files = ""
    frame: FrameType | None = sys._getframe()
    while frame:
        functions.add(frame.f_code.co_name)
        files += frame.f_code.co_filename
        frame = frame.f_back
    return functions, files


def _tensors(tree: Any) -> list[Tensor]:
    return list({id(leaf): leaf for leaf in tree_leaves(tree) if isinstance(leaf, FakeTensor)}.values())


def _bytes(tensors: Iterable[Tensor]) -> int:
    """An axis with stride 0 repeats the same memory, and is counted once."""
    total = 0
    for tensor in tensors:
        sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
        total += math.prod(sizes) * tensor.element_size()
    return total


def _changed_in_place(name: str, arguments: Sequence[Any]) -> list[Tensor]:
    """Return the tensors that the operator both reads and writes, whose bytes therefore count twice."""
    if _UPDATES.search(name):
        return _tensors(arguments[:4])
    reads_and_writes = name.split(".")[0].endswith("_") and not re.search("copy_|fill_|zero_|c10d", name)
    return _tensors(arguments[:1]) if reads_and_writes else []


def _launches(name: str, arguments: Sequence[Any]) -> int:
    """Count a foreach operator's launches as ATen does. Any other operator counts as one."""
    if not re.search("_foreach_|_fused_adam", name):
        return 1
    first, *others = filter(_is_tensor_list, arguments)
    shapes = [tensor.shape for tensor in first]
    if "_foreach_" in name:
        for other in others:
            if [tensor.shape for tensor in other] != shapes:
                return len(first)  # By ForeachUtils.h, ATen then takes one tensor at a time.
    blocks = sum(math.ceil(tensor.numel() / _FOREACH_BLOCK_ELEMENTS) for tensor in first)
    max_tensors = _FOREACH_MAX_TENSORS[min(len(others), 3)]
    return max(math.ceil(blocks / _FOREACH_MAX_BLOCKS), math.ceil(len(first) / max_tensors))


def _is_tensor_list(argument: Any) -> bool:
    return isinstance(argument, list | tuple) and len(argument) > 0 and isinstance(argument[0], Tensor)


def _flops(operator: Any, arguments: Sequence[Any], result: Any) -> int:
    count = flop_registry.get(operator.overloadpacket)
    return count(*arguments, out_val=result) if count else 0


def _makes_the_host_wait(
    name: str, arguments: Sequence[Any], keywords: dict[str, Any], result: Any, downloads: bool
) -> bool:
    """Whether this is a blocking copy, or an unexpected copy to the host. Reading a fake tensor's value raises."""
    if name == "aten::_to_copy":
        source = arguments[0]
        is_blocking = not keywords.get("non_blocking")
    elif name == "aten::copy_":
        source = arguments[1]
        is_blocking = not any(arguments[2:])
    else:
        return name.startswith("aten::lift_fresh")  # a tensor made of Python numbers
    if source.is_cuda == result.is_cuda:
        return False
    return is_blocking or (source.is_cuda and not downloads)
