"""What is known of the values in `meta` tensors, which hold none. It is kept by storage, so that views share it."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from patchstack.audit.launch import Contents, Table
from patchstack.errors import PatchstackError

_MOST_COPIED = 1 << 20
_MOST_ANCESTORS = 64
_STORAGE_BITS = 44  # An address is a storage's number, then this many bits for the byte in it.
_numbers = itertools.count(1)


@dataclass
class _Known:
    contents: Contents
    copy: torch.Tensor | None = None  # The whole storage, on the CPU. Only small tensors have one.
    is_random: bool = False
    # The type, shape and strides of each view whose address the host has asked for, by its first byte.
    views: dict[int, tuple[torch.dtype, torch.Size, tuple[int, ...]]] = field(default_factory=dict)


_known = WeakIdKeyDictionary()
_addressed: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()


def _of(tensor: torch.Tensor) -> _Known:
    storage = tensor.untyped_storage()
    if storage not in _known:
        _known[storage] = _Known(Contents(values=next(_numbers), lineage=(next(_numbers),)))
    return _known[storage]  # type: ignore[no-any-return]


def holds(tensor: torch.Tensor, least: int, greatest: int) -> torch.Tensor:
    """State that every value in this integer tensor lies in `least..greatest`, and return the tensor."""
    if tensor.is_floating_point() or least > greatest:
        raise PatchstackError(
            f"holds() got a {tensor.dtype} tensor and the range {least}..{greatest}",
            "Give it an integer tensor, its least value, then its greatest.",
        )
    note(tensor, stated=(least, greatest))
    return tensor


def is_integer(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def about(tensor: torch.Tensor) -> Contents:
    return _of(tensor).contents


def note(tensor: torch.Tensor, **facts: object) -> None:
    known = _of(tensor)
    known.contents = replace(known.contents, **facts)  # type: ignore[arg-type]


def is_random(tensor: torch.Tensor) -> bool:
    known = _known.get(tensor.untyped_storage())  # type: ignore[no-untyped-call]
    return known is not None and known.is_random


def drawn(tensor: torch.Tensor) -> None:
    """Its values are one draw of many, or were computed from such."""
    _of(tensor).is_random = True


def computed(tensor: torch.Tensor, inputs: Iterable[torch.Tensor]) -> None:
    """An operator has put integers in `tensor`. It takes on whatever is wrong with its inputs, and its own past."""
    sources = [_of(each) for each in (tensor, *inputs) if is_integer(each)]
    own, *others = (number for source in sources for number in source.contents.lineage)
    _of(tensor).contents = Contents(
        wrapped=next(filter(None, (source.contents.wrapped for source in sources)), None),
        may_have_wrapped=any(source.contents.may_have_wrapped for source in sources),
        values=next(_numbers),
        lineage=(own, *sorted(set(others) - {own})[-_MOST_ANCESTORS:]),
    )


def for_kernel(tensor: torch.Tensor) -> Contents:
    """What a kernel that is launched now will find in it."""
    if not is_integer(tensor):
        return Contents()
    known = _of(tensor)
    if known.contents.table is None and values(tensor) is not None and known.copy is not None and known.copy.numel():
        copy = known.copy.clone()
        note(tensor, table=Table(lambda: list(map(int, copy.tolist())), known.is_random))
    return known.contents


def worth_copying(tensor: torch.Tensor) -> bool:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return size <= (_MOST_COPIED if is_integer(tensor) else 1)


def values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's values on the CPU, if they are known. Writing to the result changes what is known."""
    if not tensor.is_meta:
        return tensor
    known = _known.get(tensor.untyped_storage())  # type: ignore[no-untyped-call]
    if known is None or known.copy is None or known.copy.dtype != tensor.dtype:
        return None
    return known.copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[no-any-return]


def remember(tensor: torch.Tensor, known: torch.Tensor) -> None:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    _of(tensor).copy = copy = torch.zeros(size, dtype=tensor.dtype, device="cpu")
    copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(known)


def is_known(tensor: torch.Tensor) -> bool:
    """Whether anything is known that a write would make stale."""
    if not tensor.is_meta:
        return is_integer(tensor)
    known = _known.get(tensor.untyped_storage())  # type: ignore[no-untyped-call]
    return known is not None and (known.copy is not None or known.contents.stated is not None)


def forget(tensor: torch.Tensor) -> None:
    _forget(_of(tensor))


def address_of(tensor: torch.Tensor) -> int:
    """A `meta` tensor's own address is 0. Hosts compare addresses, and put them in tables for kernels."""
    known = _of(tensor)
    number, start = known.contents.lineage[0] % (1 << 18) + 1, int(tensor.storage_offset()) * tensor.element_size()
    known.views[start], _addressed[number] = (tensor.dtype, tensor.shape, tensor.stride()), tensor.untyped_storage()
    return (number << _STORAGE_BITS) + start


def at_address(address: int) -> tuple[torch.Tensor, int] | None:
    """The view whose address was asked for and lies nearest, and how many bytes past its start this one is."""
    number, byte = divmod(address, 1 << _STORAGE_BITS)
    if (storage := _addressed.get(number)) is None:
        return None
    start = min(_known[storage].views, key=lambda start: (start > byte, abs(byte - start)))
    dtype, shape, strides = _known[storage].views[start]
    view = torch.empty(0, dtype=dtype, device="meta").set_(storage, start // dtype.itemsize, shape, strides)
    return view, byte - start


def any_known_by_address() -> bool:
    return any(known.views and (known.copy is not None or known.contents.stated) for known in _everything())


def forget_those_with_addresses() -> None:
    for known in _everything():
        if known.views:
            _forget(known)


def _everything() -> list[_Known]:
    return list(_known.values())  # type: ignore[no-untyped-call]


def _forget(known: _Known) -> None:
    known.copy, known.contents = None, replace(known.contents, stated=None, table=None)
