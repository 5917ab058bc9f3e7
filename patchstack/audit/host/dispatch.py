"""What torch's dispatcher does for CUDA tensors and not for `meta` ones: autocast, and kernels written in Python."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial, reduce
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

from patchstack.audit.host import blame
from patchstack.audit.host.device import CUDA

_Key, _Keys = torch._C.DispatchKey, torch._C.DispatchKeySet
# As in ATen/autocast_mode.h. Every other operator that autocast knows runs in float32.
_IN_LOWER_PRECISION = re.compile(
    r"_?conv.*|.*mm|.*mv|.*matmul|.*_cell|.*_attention|addr|einsum|linear|prelu|linalg_(vecdot|multi_dot)"
)
_IN_THE_WIDEST = re.compile(r"addc(div|mul)|atan2|bilinear|cross|(v|tensor)?dot|grid_sampler|index_put|scatter_add")
# These are made of other operators, but on a GPU of others than on `meta`.
_CHOOSE_BY_DEVICE = (
    *("dropout", "scaled_dot_product_attention", "rms_norm", "batch_norm", "instance_norm", "lstm.input", "gru.input"),
    *("ctc_loss.Tensor", "ctc_loss.IntList", "grid_sampler"),
)
_CALL_NO_OTHERS = re.compile(r".*empty.*|(fill|zero|copy|resize|set|normal|uniform|random)_|_local_scalar_dense")


def _operator(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def _register(stack: ExitStack, operators: list[Any], kernel: Any, key: str) -> None:
    """Until the stack is closed, `kernel(operator, ...)` serves each of them at that key."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for namespace in {operator.namespace for operator in operators}:
            library = stack.enter_context(torch.library._scoped_library(namespace, "IMPL"))
            for operator in (each for each in operators if each.namespace == namespace):
                library.impl(operator, partial(kernel, operator), key)


@cache
def _choosing_by_device() -> set[Any]:
    return {_operator("aten", name) for name in _CHOOSE_BY_DEVICE}


@cache
def _autocast_operators() -> list[Any]:
    names = (name.split("::") for name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))
    return [operator for space, name in names if space == "aten" and (operator := _operator(space, name))]


def _autocast(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's own kernels for this key cast only tensors that are really on a GPU."""

    def is_cast(leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and leaf.is_meta and leaf.is_floating_point() and leaf.element_size() < 8

    name, dtype = operator.overloadpacket.__name__, torch.float32
    if _IN_LOWER_PRECISION.fullmatch(name):
        dtype = torch.get_autocast_dtype("cuda")
    elif _IN_THE_WIDEST.fullmatch(name):
        dtypes = (leaf.dtype for leaf in pytree.tree_leaves((args, kwargs)) if is_cast(leaf))
        dtype = reduce(torch.promote_types, dtypes, torch.get_autocast_dtype("cuda"))
    with torch._C._ExcludeDispatchKeyGuard(_Keys(_Key.AutocastCUDA)):
        args, kwargs = pytree.tree_map_only(is_cast, lambda tensor: tensor.to(dtype), (args, kwargs))
        return operator(*args, **kwargs)


@contextmanager
def autocast_on_meta() -> Iterator[None]:
    """`torch.autocast` turns this key on by ceasing to exclude it. CUDA tensors carry it; here every call does."""
    with ExitStack() as stack, torch._C._IncludeDispatchKeyGuard(_Key.AutocastCUDA):
        _register(stack, _autocast_operators(), _autocast, "AutocastCUDA")
        yield


def callers_autocast() -> AbstractContextManager[object]:
    """torch turns autocast off around a dispatch mode's work. An operator's kernel would find it as it was."""
    with torch.overrides.enable_reentrant_dispatch():
        is_off = not torch.is_autocast_enabled("cuda")
    return torch._C._SetExcludeDispatchKeyGuard(_Key.AutocastCUDA, is_off)


def _python_kernels(operator: Any) -> set[str]:
    """The keys at which it has a kernel in Python, but for torch's own, which hand most calls on to native code."""
    kernels = re.findall(
        r"^(\w+)(?:\[alias\])?: registered at (.+?):\d+", torch._C._dispatch_dump(operator.name()), re.M
    )
    return {
        key for key, file in kernels if re.fullmatch(r".*\.py|/dev/null|<.*>", file) and "torch/_native" not in file
    }


def has_kernel(operator: Any, key: str) -> bool:
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


class PythonKernels:
    """Follows which operators have their CUDA kernel in Python. Native kernels must never get a `meta` tensor."""

    def __init__(self, devices: AbstractContextManager[object]) -> None:
        self.replace_torchs = False  # Whether some of them serve torch's own operators.
        self._devices, self._twins = devices, ExitStack()
        self._count: int | None = None
        self._serves: dict[Any, bool] = {}

    @contextmanager
    def followed(self) -> Iterator[None]:
        register: Any = torch.library.Library.impl

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._count = None
            return register(*args, **kwargs)

        self._count = None
        with self._twins, patch.object(torch.library.Library, "impl", noted):
            yield

    def serves(self, operator: Any) -> bool:
        self.refresh()
        if operator not in self._serves:
            is_shared = operator.namespace not in ("aten", "prims") and not has_kernel(operator, "CUDA")
            self._serves[operator] = ("CompositeExplicitAutograd" if is_shared else "CUDA") in _python_kernels(operator)
        return self._serves[operator]

    def call(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"device": CUDA} if str(kwargs.get("device")) == "meta" else {}
        with self._devices:
            return operator.redispatch(_Keys(_Key.CUDA), *args, **kwargs)

    def refresh(self) -> None:
        """A call on `meta` would miss a kernel at AutogradCUDA, or one that replaces a composite of other operators.

        So each of those gets a twin at AutogradMeta.
        """
        if self._count == len(torch.library._impls):
            return
        self._twins.close()
        self._serves, self.replace_torchs, missed = {}, False, set()
        for space, name, key in [each.split("/") for each in torch.library._impls if each.endswith("CUDA")]:
            operator = _operator(space, name) if key in ("CUDA", "AutogradCUDA") else None
            if operator and key in _python_kernels(operator):
                self.replace_torchs |= space == "aten"
                is_missed = key == "AutogradCUDA" or has_kernel(operator, "CompositeImplicitAutograd")
                if is_missed and f"{space}/{name}/AutogradMeta" not in torch.library._impls:
                    missed.add(operator)
        _register(self._twins, list(missed), self._twin, "AutogradMeta")
        if self.replace_torchs:
            _register(self._twins, list(_choosing_by_device() - missed), self.decompose, "AutogradMeta")
        self._count = len(torch.library._impls)

    def decompose(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if operator in _choosing_by_device():
            self.note_if_it_may_call_them(operator)
        with torch._C.DisableTorchFunction():
            return operator._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)

    def note_if_it_may_call_them(self, operator: Any) -> None:
        """For an operator of torch's that was not replaced. What its native code calls cannot be seen."""
        is_simple = operator.is_view or {torch.Tag.pointwise, torch.Tag.inplace_view} & set(operator.tags)
        if self.replace_torchs and not is_simple and not _CALL_NO_OTHERS.fullmatch(operator.overloadpacket.__name__):
            blame.note(f"on a GPU, torch's own code for {operator.name()} may call operators that were replaced")

    def _twin(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "AutogradCUDA" not in _python_kernels(operator):
            return self.call(operator, *args, **kwargs)
        with self._devices:
            return operator.redispatch(_Keys(_Key.AutogradCUDA), *args, **kwargs)
