"""Runs torch operators on `meta` tensors as far as a GPU's would run: custom operators, and reads of values."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.fx.experimental import _config as meta_config
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from patchstack.audit.host import blame, contents, gpu, overflow, shapes
from patchstack.audit.host.device import Graph
from patchstack.audit.host.dispatch import callers_autocast, has_kernel
from patchstack.audit.host.reads import Reads
from patchstack.audit.report import Remark

_MOST_GUESSED = 1 << 24
_BY_ITS_PARTS = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
_READS = {"_local_scalar_dense", "equal", "is_nonzero"}
_SHAPED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_KEEP_VALUES = {"_to_copy", "clone", "index", "index_select", "gather", "repeat", "flip", "_unsafe_view"}


class Operators(TorchDispatchMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads = reads

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kwargs |= {"device": torch.device("meta")} if gpu.is_cuda(kwargs.get("device")) else {}
        with torch._C.DisableTorchFunction():
            inputs = tensors_in((args, kwargs))
            on_gpu = any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta"
            is_transfer = str(kwargs.get("device")) == "cpu" or any(t.is_cpu and t.dim() for t in inputs)
            is_transfer &= func.overloadpacket.__name__ in ("_to_copy", "copy_")
        is_builtin = func.namespace in ("aten", "prims", "profiler")
        if on_gpu and not is_transfer and gpu.PYTHON_KERNELS.serves(func):
            with self, callers_autocast():  # On `meta`, torch would run only the operator's shape function.
                return gpu.PYTHON_KERNELS.call(func, *args, **kwargs)
        if on_gpu and has_kernel(func, "CompositeImplicitAutograd"):  # It arrives whole where autograd is off.
            with self:
                return gpu.PYTHON_KERNELS.decompose(func, *args, **kwargs)
        if not is_builtin:
            return self._native(func, args, kwargs) if on_gpu else func(*args, **kwargs)
        if on_gpu and not is_transfer and gpu.PYTHON_KERNELS.replace_torchs and _is_made_of_others(func):
            with self:
                result = func.redispatch(_BY_ITS_PARTS, *args, **kwargs)
            if func._schema.is_mutable:
                return result
        elif on_gpu and inputs and not is_transfer:
            gpu.PYTHON_KERNELS.note_if_it_may_call_them(func)
        with torch._C.DisableTorchFunction():
            try:
                return self._builtin(func, args, kwargs)
            except NotImplementedError as error:
                raise NotImplementedError(blame.lacking(f"{func} for `meta` tensors")) if on_gpu else error from error

    def _native(self, func: Any, args: Any, kwargs: Any) -> Any:
        self._reads.gaps.append(Remark(func.name(), "this operator is not written in Python"))
        for tensor in tensors_in((args, kwargs)) if func._schema.is_mutable else ():
            contents.forget(tensor)
        return func(*args, **kwargs)

    def _builtin(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        name, inputs = func.overloadpacket.__name__, tensors_in((args, kwargs))
        if name in _READS and all(tensor.is_cpu for tensor in inputs) and any(map(contents.is_random, inputs)):
            return _on_cpu(func, args, kwargs, self._reads.value)
        wide = overflow.in_64_bits(func, args, kwargs, inputs)
        on_meta = any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta"
        result = self._on_meta(func, args, kwargs, inputs) if on_meta else func(*args, **kwargs)
        sources = [] if name.endswith("_like") or name.startswith("new_") else inputs
        is_random = torch.Tag.nondeterministic_seeded in func.tags or any(map(contents.is_random, sources))
        for tensor in tensors_in(result) if is_random else ():
            contents.drawn(tensor)
        for tensor in filter(contents.is_integer, tensors_in(result)):
            if Graph.capturing and inputs:
                Graph.capturing.steps.append(partial(contents.forget, tensor))
            contents.computed(tensor, sources)
            if name in _KEEP_VALUES:
                kept = contents.about(inputs[0])
                contents.note(tensor, stated=kept.stated, values=kept.values)
            overflow.note_overflow(func, tensor, wide)
        return result

    def _on_meta(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        name = func.overloadpacket.__name__
        known = "empty" not in name and all(contents.values(tensor) is not None for tensor in inputs)
        if name == "_to_copy" and str(kwargs.get("device")) == "cpu" and not known:
            return self._reads.value(args[0], kwargs.get("dtype"))  # Not copied, since it may be of any size.
        to_host = (name == "_to_copy" and str(kwargs.get("device")) == "cpu") or (name == "copy_" and args[0].is_cpu)
        if name == "allclose":  # A guess is one value, expanded to any size.
            return _on_cpu(func, args, kwargs, lambda tensor: _unexpanded(self._reads.value(tensor)))
        if name in _READS or to_host:
            return _on_cpu(func, args, kwargs, self._reads.value)
        try:
            result = shapes.call(func, args, kwargs, inputs)
        except (RuntimeError, NotImplementedError):
            if not _SHAPED_BY_DATA & set(func.tags):
                raise
            return self._shaped_by_data(func, args, kwargs, known)
        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        if known and outputs and all(map(contents.worth_copying, outputs)):
            with suppress(RuntimeError, IndexError):  # Stand-in values, such as zeros, need not make sense.
                computed = tensors_in(_on_cpu(func, args, kwargs, contents.values))
                for tensor, values in zip(outputs, computed, strict=True) if not func._schema.is_mutable else ():
                    contents.remember(tensor, values)
                return result
        for tensor in (outputs or tensors_in(args[:1])) if func._schema.is_mutable else ():
            contents.forget(tensor)
        return result

    def _shaped_by_data(self, func: Any, args: Any, kwargs: Any, known: bool) -> Any:
        if not known and func.overloadpacket.__name__ in ("nonzero", "index", "masked_select"):
            self._reads.guessed("every element of a mask was taken to be true")
            with meta_config.patch(meta_nonzero_assume_all_nonzero=True):  # type: ignore[attr-defined]
                return func(*args, **kwargs)
        if any(tensor.numel() > _MOST_GUESSED for tensor in tensors_in(args)):
            raise NotImplementedError(f"the shape of {func}'s result depends on the values of a large tensor")
        return pytree.tree_map_only(torch.Tensor, to_meta, _on_cpu(func, args, kwargs, self._reads.value))


def _is_made_of_others(func: Any) -> bool:
    """As `clone` is of `copy_`, which may have been replaced."""
    is_for_any_device = has_kernel(func, "CompositeExplicitAutograd") and not has_kernel(func, "CPU")
    is_for_any_device &= "convolution" not in func.name()  # It goes to cuDNN.
    return is_for_any_device and not func.is_view and torch.Tag.inplace_view not in func.tags


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _on_cpu(func: Any, args: Any, kwargs: Any, values: Callable[[torch.Tensor], torch.Tensor | None]) -> Any:
    args, kwargs = pytree.tree_map_only(torch.Tensor, values, (args, kwargs))
    return func(*args, **(kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})))


def to_meta(values: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_like(values, device="meta")
    if contents.worth_copying(tensor):
        contents.remember(tensor, values)
    return tensor
