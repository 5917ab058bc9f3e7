"""A pretended GPU. To the audited code, `meta` tensors are on cuda:0, an H100; torch's own code sees the truth."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from patchstack.audit.host import contents
from patchstack.audit.host.lower import TARGET

_CUDA, _META = torch.device("cuda", 0), torch.device("meta")
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 << 20,
    gcnArchName="",
)


def _returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Idle(nullcontext[None]):
    """A device guard, stream or event, none of which has anything to do."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    synchronize = wait_stream = wait_event = record_event = record = wait = _returning(None)


_TORCH_CUDA: dict[str, Any] = {
    **dict.fromkeys(("device", "device_of", "stream", "Stream", "Event", "current_stream", "default_stream"), _Idle),
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "init"), _returning(None)),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "set_rng_state"), _returning(None)),
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), _returning(0)),
    "get_rng_state": lambda *_, **__: torch.get_rng_state(),
    "current_device": _returning(0),
    "get_device_properties": _returning(_PROPERTIES),
    "get_device_name": _returning(_PROPERTIES.name),
    "get_device_capability": _returning((_PROPERTIES.major, _PROPERTIES.minor)),
    "mem_get_info": _returning((_PROPERTIES.total_memory, _PROPERTIES.total_memory)),
    "is_bf16_supported": _returning(True),
    "is_current_stream_capturing": _returning(False),
}


def _benchmark(call: Callable[[], object], quantiles: tuple[float, ...] = (), **_: Any) -> float | list[float]:
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


_DRIVER = SimpleNamespace(
    get_current_target=_returning(TARGET),
    get_current_device=_returning(0),
    get_current_stream=_returning(0),
    set_current_device=_returning(None),
    get_device_capability=_TORCH_CUDA["get_device_capability"],
    get_active_torch_device=_returning(_CUDA),
    get_device_interface=_returning(torch.cuda),
    get_benchmarker=_returning(_benchmark),
    utils=SimpleNamespace(
        get_device_properties=_returning(
            {
                "max_shared_mem": _PROPERTIES.shared_memory_per_block_optin,
                "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
                "multiprocessor_count": _PROPERTIES.multi_processor_count,
                "warpSize": _PROPERTIES.warp_size,
                "sm_clock_rate": 1_980_000,
                "mem_clock_rate": 2_619_000,
                "mem_bus_width": 5120,
            }
        )
    ),
)


def _asked_by_torch() -> bool:
    return str(sys._getframe(2).f_globals.get("__name__")).partition(".")[0] in ("torch", "patchstack")


def _outside_torch(real: Callable[[], object], pretended: object) -> Callable[[], object]:
    return lambda: real() if _asked_by_torch() else pretended


def _tensor_property(name: str, pretended: object) -> property:
    real = getattr(torch._C.TensorBase, name)
    return property(lambda tensor: pretended if tensor.is_meta and not _asked_by_torch() else real.__get__(tensor))


def _is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: object = None) -> torch.Generator:
        return torch._C.Generator("cpu")


class _Generator(metaclass=_AnyGenerator):
    """Stands for `torch.Generator`. Whatever device is asked for, it makes the CPU's, which `meta` takes too."""


class Devices(TorchFunctionMode):
    """Makes on `meta` whatever is asked for on CUDA."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = _META
        elif kwargs.get("device") is None and _is_cuda(_device.CURRENT_DEVICE):
            kwargs |= {"device": _META} if func in _device._device_constructors() else {}
        if name == "cuda":
            return args[0].to(_META)
        if name in ("to", "_parse_to"):
            args = [_META if _is_cuda(arg) else arg for arg in args]
        if name in ("pin_memory", "record_stream"):
            return args[0]
        if name == "get_device" and args[0].is_meta:
            return 0
        if name == "__set__" and func.__self__.__name__ == "data" and args[0].is_meta != args[1].is_meta:
            # On a GPU, `weight.data = other` may move the weight. torch refuses that between the CPU and `meta`.
            return torch._C._swap_tensor_impl(args[0], args[1].detach().requires_grad_(args[0].requires_grad))
        if name == "data_ptr" and args[0].is_meta:
            return contents.address_of(args[0])
        if name in ("numpy", "tolist"):
            args = [args[0].cpu()]
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        from_list = name in ("tensor", "as_tensor") and args and not isinstance(args[0], torch.Tensor)
        if from_list and str(kwargs.get("device")) == "meta" and not kwargs.get("requires_grad"):
            return func(*args, **kwargs | {"device": "cpu"}).to(_META)  # So that its values are remembered.
        return func(*args, **kwargs)


_DEVICES = Devices()


@contextmanager
def pretended() -> Iterator[Devices]:
    """Entering this again changes nothing, so what the audited code has put in place of these answers stays."""
    with nullcontext() if triton.runtime.driver._default is _DRIVER else _patched(_DEVICES):
        yield _DEVICES


@contextmanager
def _patched(devices: Devices) -> Iterator[None]:
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def backward(*args: Any, **kwargs: Any) -> Any:
        with devices:  # torch leaves a mode while it handles a call, and a whole backward pass is one call.
            return run_backward(*args, **kwargs)

    with ExitStack() as stack:
        for patcher in (
            patch.multiple(torch.cuda, **_TORCH_CUDA),
            patch.object(torch.cuda, "is_available", _outside_torch(torch.cuda.is_available, True)),
            patch.object(torch.cuda, "device_count", _outside_torch(torch.cuda.device_count, 1)),
            patch.multiple(torch.cuda.nvtx, range_push=_returning(0), range_pop=_returning(0)),
            patch.object(torch, "Generator", _Generator),
            patch.object(torch.version, "cuda", torch.version.cuda or "12.8"),
            patch.object(torch.Tensor, "is_cuda", _tensor_property("is_cuda", True)),
            patch.object(torch.Tensor, "device", _tensor_property("device", _CUDA)),
            patch.object(torch.autograd, "_engine_run_backward", backward),
            patch.multiple(triton.runtime.driver, _active=_DRIVER, _default=_DRIVER),
            devices,
        ):
            stack.enter_context(patcher)
        yield
