"""Finds wraps in the host's own arithmetic on integer tensors, by doing it again in 64 bits."""

from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from patchstack.audit.host import contents
from patchstack.audit.host.blame import calling_site
from patchstack.audit.report import Finding

_NARROW = (torch.int16, torch.int32)
_CAN_OVERFLOW = {
    *("add", "sub", "rsub", "mul", "addcmul", "pow", "lshift", "ilshift", "bitwise_left_shift"),
    *("sum", "cumsum", "prod", "cumprod", "arange", "to_copy", "copy"),
}


def in_64_bits(func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> torch.Tensor | None:
    """What an operator that may overflow would give with room enough, if its inputs are known. It changes none."""
    is_narrow = kwargs.get("dtype") in _NARROW or any(tensor.dtype in _NARROW for tensor in inputs)
    if not is_narrow or _name(func) not in _CAN_OVERFLOW:
        return None
    if any(contents.values(tensor) is None or not contents.worth_copying(tensor) for tensor in inputs):
        return None
    wide = {"device": torch.device("cpu"), "dtype": torch.int64}
    args, kwargs = pytree.tree_map_only(torch.Tensor, _widened, (args, kwargs))
    with suppress(RuntimeError):
        if _name(func) != "arange" or func(*args, **kwargs | {"device": torch.device("meta")}).numel() <= 1 << 20:
            return func(*args, **{key: wide.get(key, value) for key, value in kwargs.items()})  # type: ignore[no-any-return]
    return None


def note_overflow(func: Any, output: torch.Tensor, wide: torch.Tensor | None) -> None:
    if output.dtype not in _NARROW:
        return
    if wide is None:
        if _name(func) in _CAN_OVERFLOW:
            contents.note(output, may_have_wrapped=True)
        return
    room = torch.iinfo(output.dtype)
    outside = wide[(wide < room.min) | (wide > room.max)]
    if outside.numel():
        site, value = calling_site(), int(outside[0])
        message = f"{value:,} does not fit int{room.bits} in the host's {_name(func).replace('to_copy', 'cast')}"
        contents.note(output, wrapped=Finding("data-wrap", "", *site, message, site.source, value=value))


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__).strip("_")


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    values = contents.values(tensor)
    assert values is not None
    return values.to(torch.int64 if contents.is_integer(values) else values.dtype, copy=True)
