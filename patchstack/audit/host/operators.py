"""Runs torch operators on `meta` tensors as far as a GPU's would run: custom operators, and reads of values."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import torch
from torch.fx.experimental import _config as meta_config
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from patchstack.audit.host import contents, overflow, shapes
from patchstack.audit.host.reads import Reads
from patchstack.audit.report import Remark

_MOST_GUESSED = 1 << 24
_READS = {"_local_scalar_dense", "equal", "is_nonzero"}
_SHAPED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_KEEP_VALUES = {"_to_copy", "clone", "index", "index_select", "gather", "repeat", "flip", "_unsafe_view"}


class Operators(TorchDispatchMode):
    def __init__(self, reads: Reads, devices: AbstractContextManager[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._reads, self._devices = reads, devices

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "prims", "profiler"):
            return self._custom(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            return self._builtin(func, args, kwargs)

    def _custom(self, func: Any, args: Any, kwargs: Any) -> Any:
        """On `meta`, torch would run the operator's shape function, and its kernels would go unseen."""
        if _is_python(func.name()):
            with self, self._devices:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs)
        self._reads.gaps.append(Remark(func.name(), "this operator is not written in Python"))
        for tensor in tensors_in((args, kwargs)) if func._schema.is_mutable else ():
            contents.forget(tensor)
        return func(*args, **kwargs)

    def _builtin(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        name, inputs = func.overloadpacket.__name__, tensors_in((args, kwargs))
        wide = overflow.in_64_bits(func, args, kwargs, inputs)
        on_meta = any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta"
        result = self._on_meta(func, args, kwargs, inputs) if on_meta else func(*args, **kwargs)
        for tensor in filter(contents.is_integer, tensors_in(result)):
            stated = contents.about(inputs[0]).stated if name in _KEEP_VALUES else None
            shape_only = name.endswith("_like") or name.startswith("new_")
            contents.computed(tensor, [] if shape_only else inputs, torch.Tag.nondeterministic_seeded in func.tags)
            contents.note(tensor, stated=stated)
            overflow.note_overflow(func, tensor, wide)
        return result

    def _on_meta(self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        name = func.overloadpacket.__name__
        known = "empty" not in name and all(contents.values(tensor) is not None for tensor in inputs)
        if name == "_to_copy" and str(kwargs.get("device")) == "cpu" and not known:
            return self._reads.value(args[0], kwargs.get("dtype"))  # Not copied, since it may be of any size.
        to_host = (name == "_to_copy" and str(kwargs.get("device")) == "cpu") or (name == "copy_" and args[0].is_cpu)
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


@cache
def _is_python(operator: str) -> bool:
    """Whether Python code serves its CUDA tensors. Native code must never get a `meta` tensor."""
    registered = dict(re.findall(r"^(\w+)(?:\[alias\])?: registered at (\S+)", torch._C._dispatch_dump(operator), re.M))
    for key in ("CUDA", "CompositeExplicitAutograd"):
        if key in registered:
            return bool(re.match(r"(.*\.py|/dev/null|<.*>):", registered[key]))
    return False


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _on_cpu(func: Any, args: Any, kwargs: Any, values: Callable[[torch.Tensor], torch.Tensor | None]) -> Any:
    args, kwargs = pytree.tree_map_only(torch.Tensor, values, (args, kwargs))
    return func(*args, **(kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})))


def to_meta(values: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty_like(values, device="meta")
    if contents.worth_copying(tensor):
        contents.remember(tensor, values)
    return tensor
