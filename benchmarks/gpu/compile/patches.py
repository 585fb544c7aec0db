"""Patches PyTorch and Triton to run as if there were a GPU, and reports to an observer what they would launch.

Tensors are fake `cuda:0` ones. FSDP, torch.compile and Inductor's wrappers run unchanged. The patches rest on private
names of torch 2.14 and cannot be undone, so apply them only in a separate process.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, UntypedStorage
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config as inductor
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from dinotrain.kernels.attention import import_xformers

_H100 = {
    "name": "NVIDIA H100 80GB HBM3",
    "gcnArchName": "",
    "major": 9,
    "minor": 0,
    "multi_processor_count": 132,
    "warp_size": 32,
    "total_memory": 80 << 30,
    "L2_cache_size": 50 << 20,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_block": 1024,
    "max_threads_per_multi_processor": 2048,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_multiprocessor": 233472,
}
_A100 = _H100 | {
    "name": "NVIDIA A100-SXM4-80GB",
    "major": 8,
    "multi_processor_count": 108,
    "L2_cache_size": 40 << 20,
    "shared_memory_per_block_optin": 166912,
    "shared_memory_per_multiprocessor": 167936,
}
GPUS = {90: SimpleNamespace(**_H100), 80: SimpleNamespace(**_A100)}
Compile = Callable[[], list[bytes]]  # a cubin for each configuration among which a GPU would choose by timing


class Observer(Protocol):
    products: int  # how many matrix products have been launched

    def operator(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any], result: Any) -> None: ...
    def custom_operator(self, name: str, arguments: Sequence[Any]) -> None: ...
    def kernel(self, name: str, tensors: list[Tensor], most_bytes: float | None, compile: Compile) -> None: ...
    def storage(self, storage: UntypedStorage) -> None: ...
    def synchronize(self, mark: int | None) -> None: ...


def pretend_gpu(sm: int, observer: Observer) -> FakeTensorMode:
    """Apply the patches, and return the mode in which to build and run the step."""
    _patch_device(GPUS[sm], observer)
    _patch_autograd()
    _patch_inductor(observer)
    _patch_triton(sm, observer)
    F.scaled_dot_product_attention = _attention  # type: ignore[assignment]
    return _ObservedMode(observer)


def patch_xformers() -> None:
    """Keep xFormers from pinning the boundaries of its mask, which needs a driver."""
    masks = import_xformers().fmha.attn_bias
    _replace(masks, _to_device_tensor=lambda values, dtype, device: torch.tensor(values, dtype=dtype).to(device))


def graph_count() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class _ObservedMode(FakeTensorMode):
    """Reports the outermost operators. It runs the code of our custom operators, to see their Triton launches."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self._observer = observer
        self._depth = 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_outermost = not self._depth and not torch._guards.CompileContext.try_get()
        if is_outermost and func.namespace == "dinotrain":
            self._observer.custom_operator(func.name(), args)
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        self._depth += 1
        try:
            has_no_meta_kernel = func is torch.ops.aten._scaled_mm.out
            result = kwargs["out"] if has_no_meta_kernel else super().dispatch(func, types, args, kwargs)
        finally:
            self._depth -= 1
        if is_outermost and result is not NotImplemented:
            self._observer.operator(func, args, kwargs, result)
        return result


def _patch_device(gpu: SimpleNamespace, observer: Observer) -> None:
    """`torch.cuda.is_available()` stays false, or fake tensors and Inductor would call the driver."""

    class Stream:
        """Replaces both a CUDA stream and an event. Only `synchronize` makes the host wait."""

        def __init__(self, *_: Any, **__: Any) -> None:
            self.mark: int | None = None  # for an event, how many products were queued before it

        def record(self, *_: Any, **__: Any) -> "Stream":
            return self

        def synchronize(self) -> None:
            observer.synchronize(self.mark)

        def record_event(self, *_: Any) -> "Stream":
            event = Stream()
            event.mark = observer.products
            return event

        wait_stream = wait_event = wait = record

    answers = {
        "get_device_properties": gpu,
        "get_device_capability": (gpu.major, gpu.minor),
        "get_device_name": gpu.name,
        "current_device": 0,
        "device_count": 1,
        "is_bf16_supported": True,
        "set_device": None,
        "_lazy_init": None,
        "current_stream": Stream(),
        **dict.fromkeys(("stream", "device", "_DeviceGuard"), contextlib.nullcontext()),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    resize = UntypedStorage.resize_

    def observed_resize(storage: UntypedStorage, size: int) -> None:  # FSDP frees and refills weights this way.
        resize(storage, size)
        observer.storage(storage)

    _replace(UntypedStorage, resize_=observed_resize)
    _replace(torch.cuda, Stream=Stream, Event=Stream, synchronize=lambda *_: Stream().synchronize())
    # Dynamo refuses one function under two names.
    _replace(torch.accelerator, current_stream=lambda *_: Stream(), synchronize=lambda *_: Stream().synchronize())
    _replace(CudaInterface, is_available=staticmethod(lambda: True))
    _replace(Tensor, pin_memory=lambda tensor: tensor)
    _replace(torch.utils, weakref=SimpleNamespace(getweakrefs=lambda _: ()))  # `to_empty` would refuse fake weights
    _replace(FakeTensor, data_ptr=lambda tensor: tensor.storage_offset() * tensor.element_size())


@functools.cache  # The cache keeps the table and the callback alive.
def _patch_autograd() -> tuple[Any, Any]:
    """Before each backward pass, the C++ engine asks the driver which devices have a context.

    Python cannot reach that call, so the CUDA hooks get a copy of their table of virtual methods that says "none".
    """
    torch.autograd.set_multithreading_enabled(False)
    get_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = get_hooks()
    header = 2 * ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * 128).from_buffer_copy((ctypes.c_void_p * 128).from_address(hooks[0] - header))
    deny = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda hooks, device: False)
    table[2 + 4] = ctypes.cast(deny, ctypes.c_void_p)  # after the header, two destructors, isBuilt and isAvailable
    hooks[0] = ctypes.addressof(table) + header
    return table, deny


def _patch_inductor(observer: Observer) -> None:
    _replace(inductor, compile_threads=1, fx_graph_cache=False, use_static_triton_launcher=False)
    _replace(inductor, shape_padding=False, joint_graph_constant_folding=False)  # Both would make real tensors.
    _replace(inductor, benchmark_combo_kernel=True)  # Here it only makes each kernel carry its bytes.
    _replace(torch._functorch.config, enable_autograd_cache=False, force_non_lazy_backward_lowering=True)
    # The generated wrappers call these C++ functions, which need real memory.
    _replace(torch._C, _cuda_getCurrentRawStream=lambda index: 0)
    _replace(
        torch._C._dynamo.guards,
        _empty_strided_cuda=lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda:0"),
        _reinterpret_tensor=lambda x, size, stride, offset=0: x.as_strided(size, stride, x.storage_offset() + offset),
    )

    def launch(kernel: Any, *arguments: Any, **_: Any) -> None:
        def compile() -> list[bytes]:
            return [kernel._precompile_config(config).kernel.asm["cubin"] for config in kernel.configs]

        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        in_place = tensors[: sum(name.startswith("in_out_ptr") for name in kernel.fn.arg_names)]
        most_bytes = kernel.inductor_meta.get("kernel_num_gb", 0) * 1e9 or None
        observer.kernel(f"{kernel.fn.__name__}@{kernel.kernel_hash[:5]}", tensors + in_place, most_bytes, compile)

    _replace(CachingAutotuner, precompile=lambda *_, **__: None, run=launch)


def _patch_triton(sm: int, observer: Observer) -> None:
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        is_active=lambda: True,
    )
    triton.runtime.driver.set_active(driver)
    _replace(triton_helpers, set_driver_to_gpu=lambda: None)
    run = JITFunction.run

    def launch(kernel: Any, *arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        binary = run(kernel, *arguments, grid=grid, warmup=True, **keywords)
        cubins = [binary.asm["cubin"]]
        tensors = [argument for argument in tree_leaves(arguments) if isinstance(argument, Tensor)]
        observer.kernel(f"{kernel.__name__}@{binary.hash[:5]}", tensors, None, lambda: cubins)

    _replace(JITFunction, run=launch)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """PyTorch's choice of kernel needs a driver. It would be cuDNN on an H100, FlashAttention on an A100."""
    if torch.cuda.get_device_capability()[0] < 9:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[0]
    has_backward = torch.is_grad_enabled() and q.requires_grad
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, has_backward)[0]


def _replace(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)
