"""Remembers the layout of each operator's result on `meta`. torch works most of them out in Python, which is slow."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import empty, empty_strided  # As they are now: tests replace them, to fill new tensors with NaN.

_PLAIN = (int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)
_MOST_REMEMBERED = 100_000
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]

_layouts: dict[Hashable, _Layout] = {}


def call(func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
    """`func(*args, **kwargs)`, of which `inputs` are the tensors."""
    shape = _common_shape(inputs) if torch.Tag.pointwise in func.tags and not kwargs else None
    try:
        key = func, torch.get_default_dtype(), _described((args, *kwargs.items()), with_sizes=shape is None)
    except TypeError:
        return func(*args, **kwargs)
    if layout := _layouts.get(key):
        if func._schema.is_mutable:
            return args[0]
        if shape is None:
            return empty_strided(*layout[:2], dtype=layout[2], device="meta")
        return empty(shape, dtype=layout[2], device="meta")
    result = func(*args, **kwargs)
    if _can_be_repeated(func, result, inputs, is_pointwise=shape is not None):
        if len(_layouts) > _MOST_REMEMBERED:
            _layouts.clear()
        _layouts[key] = result.shape, result.stride(), result.dtype
    return result


def _common_shape(inputs: list[torch.Tensor]) -> torch.Size | None:
    """That of the first, if all are contiguous and the others are alike or scalars. Their sizes then do not matter."""
    alike = all(each.is_contiguous() and (each.shape == inputs[0].shape or not each.dim()) for each in inputs)
    return inputs[0].shape if inputs and alike and inputs[0].dim() else None


def _described(value: Any, with_sizes: bool) -> Hashable:
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        return value.dtype, value.is_meta, (value.shape, value.stride()) if with_sizes else value.dim() == 0
    if isinstance(value, tuple | list):
        return tuple([_described(each, with_sizes) for each in value])
    if isinstance(value, _PLAIN):
        return type(value).__name__, value
    raise TypeError


def _can_be_repeated(func: Any, result: Any, inputs: list[torch.Tensor], is_pointwise: bool) -> bool:
    if not (isinstance(result, torch.Tensor) and result.is_meta and result.layout == torch.strided and inputs):
        return False
    if func._schema.is_mutable:
        return torch.Tag.pointwise in func.tags and result is inputs[0]
    is_new = not any(result.untyped_storage() is each.untyped_storage() for each in inputs)
    is_dense = result.untyped_storage().nbytes() == result.numel() * result.element_size()
    is_guess = torch.Tag.dynamic_output_shape in func.tags
    return is_new and is_dense and not is_guess and (not is_pointwise or result.is_contiguous())
