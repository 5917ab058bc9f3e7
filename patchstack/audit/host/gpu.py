"""A pretended GPU. To the audited code, `meta` tensors are on cuda:0, an H100. Only torch itself sees `meta`."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch._dynamo import device_interface
from torch.overrides import TorchFunctionMode
from torch.utils import _device, _triton

from patchstack.audit.host import blame, contents, device, dispatch, unseen
from patchstack.audit.host.device import CudaGenerator

_META = torch.device("meta")
_DRIVER = device.Driver()
_OF_THE_INTERFACE = vars(device_interface.CudaInterface).keys() & device.TORCH_CUDA.keys()
# The parts of torch that choose by a tensor's device what the audited code gets.
_TOLD_AS_USERS_ARE = ("torch.amp.", "torch._library.custom_ops", "torch.utils.checkpoint", "torch.sparse._triton_ops")


def _pretending(name: str, pretended: object) -> AbstractContextManager[object]:
    """For a property of tensors. A storage tells its real device, so a library can keep dry runs out of caches."""
    real = getattr(torch._C.TensorBase, name).__get__
    is_meta = torch._C.TensorBase.is_meta.__get__  # type: ignore[attr-defined]

    def answer(tensor: torch.Tensor) -> object:
        asker = str(sys._getframe(1).f_globals.get("__name__"))
        is_inner = asker.startswith(("torch.", "patchstack.")) and not asker.startswith(_TOLD_AS_USERS_ARE)
        with torch._C.DisableTorchFunction():
            if not is_inner and is_meta(tensor):
                return pretended
        return real(tensor)

    return patch.object(torch.Tensor, name, property(answer))


def is_cuda(place: object) -> bool:
    return type(place) is int or (isinstance(place, str | torch.device) and str(place).startswith("cuda"))


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)

    def __call__(cls, device: object = None) -> torch.Generator:
        return CudaGenerator() if is_cuda(device) else torch._C.Generator("cpu")


class _Generator(metaclass=_AnyGenerator):
    """Stands for `torch.Generator`. Underneath, each is the CPU's, which `meta` takes too."""


class _TensorType(type):
    """Stands for the likes of `torch.cuda.FloatTensor`."""

    dtype: torch.dtype

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Tensor) and instance.is_meta and instance.dtype == cls.dtype

    def __call__(cls, *args: Any, device: object = None) -> Any:
        if args and all(isinstance(size, int) for size in args):
            return torch.empty(args, dtype=cls.dtype, device=_META)
        return getattr(torch, cls.__name__)(*args).to(_META)


_TENSOR_TYPES: dict[str, Any] = {
    name: _TensorType(name, (), {"dtype": type_.dtype})
    for name, type_ in vars(torch.cuda).items()
    if type(type_) is type(torch.FloatTensor)
}


class Devices(TorchFunctionMode):
    """Makes on `meta` whatever is asked for on CUDA."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        PYTHON_KERNELS.refresh()
        if is_cuda(kwargs.get("device")):
            kwargs["device"] = _META
        elif kwargs.get("device") is None and is_cuda(_device.CURRENT_DEVICE):
            kwargs |= {"device": _META} if func in _device._device_constructors() else {}
        if name == "cuda":
            return args[0].to(_META)
        if name in ("to", "_parse_to"):
            args = [_META if is_cuda(arg) else arg for arg in args]
        if name in ("pin_memory", "record_stream"):
            return args[0]
        if name == "get_device" and args[0].is_meta:
            return 0
        if name == "__set__" and func.__self__.__name__ == "data" and args[0].is_meta != args[1].is_meta:
            # On a GPU, `weight.data = other` may move the weight. torch refuses that between the CPU and `meta`.
            return torch._C._swap_tensor_impl(args[0], args[1].detach().requires_grad_(args[0].requires_grad))
        if name == "type" and len(args) == 1 and not kwargs:
            return func(*args).replace(".meta.", ".cuda.")
        if name == "type" and isinstance(args[-1], _TensorType):
            return args[0].to(_META, args[-1].dtype)
        if name == "data_ptr" and args[0].is_meta:
            return contents.address_of(args[0])
        if name in ("numpy", "tolist"):
            if args[0].is_cpu and contents.is_random(args[0]):
                blame.note(unseen.DRAWN)
            args = [args[0].cpu()]
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        from_list = name in ("tensor", "as_tensor") and args and not isinstance(args[0], torch.Tensor)
        if from_list and str(kwargs.get("device")) == "meta" and not kwargs.get("requires_grad"):
            return func(*args, **kwargs | {"device": "cpu"}).to(_META)  # So that its values are remembered.
        return func(*args, **kwargs)


DEVICES = Devices()
PYTHON_KERNELS = dispatch.PythonKernels(DEVICES)


@contextmanager
def pretended() -> Iterator[None]:
    """Entering this again changes nothing, so what the audited code has put in place of these answers stays."""
    with nullcontext() if triton.runtime.driver._default is _DRIVER else _patched(DEVICES):
        yield


@contextmanager
def _patched(devices: Devices) -> Iterator[None]:
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def backward(*args: Any, **kwargs: Any) -> Any:
        with devices:  # torch leaves a mode while it handles a call, and a whole backward pass is one call.
            return run_backward(*args, **kwargs)

    with ExitStack() as stack:
        _forget_answers()
        stack.callback(_forget_answers)
        bound_early: dict[str, Any] = {name: staticmethod(device.TORCH_CUDA[name]) for name in _OF_THE_INTERFACE}
        for patcher in (
            patch.multiple(torch.cuda, **device.TORCH_CUDA, **_TENSOR_TYPES),
            patch.multiple(torch._C, create=True, **device.TORCH_C),
            patch.multiple(device_interface.CudaInterface, **bound_early),
            patch.dict(device_interface.caching_worker_device_properties, clear=True),
            patch.multiple(torch.cuda.nvtx, range_push=device.returning(0), range_pop=device.returning(0)),
            patch.object(torch, "Generator", _Generator),
            patch.object(torch.version, "cuda", torch.version.cuda or "12.8"),
            patch.object(torch.backends.cudnn, "is_available", device.returning(True)),
            patch.object(torch.backends.cuda, "is_flash_attention_available", device.returning(True)),
            _pretending("device", device.CUDA),
            _pretending("is_cuda", True),
            _pretending("is_meta", False),
            patch.object(torch.autograd, "_engine_run_backward", backward),
            patch.multiple(triton.runtime.driver, _active=_DRIVER, _default=_DRIVER),
            device.nvidia_smi(),
            dispatch.autocast_on_meta(),
            PYTHON_KERNELS.followed(),
            devices,
        ):
            stack.enter_context(patcher)
        yield


def _forget_answers() -> None:
    """torch remembers whether it has a GPU and Triton."""
    blame.unanswered.clear()
    for function in (torch.get_device_module, *vars(_triton).values()):
        getattr(function, "cache_clear", lambda: None)()
