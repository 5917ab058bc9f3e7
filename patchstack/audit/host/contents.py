"""What is known of the values in `meta` tensors, which hold none.

Two things are kept, both by storage so that views share them. A range that the user states bounds what kernels load.
A CPU copy of a small integer tensor answers the host's `.item()` and `.tolist()`; it never narrows what a kernel is
checked for, since `zeros` or `arange` on `meta` usually stands for any indices at all.
"""

import torch
from torch.utils.weak import WeakIdKeyDictionary

from patchstack.errors import PatchstackError

_MOST_COPIED = 1 << 20

_stated = WeakIdKeyDictionary()
_copies = WeakIdKeyDictionary()


def holds(tensor: torch.Tensor, least: int, greatest: int) -> torch.Tensor:
    """State that every value in this integer tensor lies in `least..greatest`, and return the tensor."""
    if tensor.is_floating_point() or least > greatest:
        raise PatchstackError(
            f"holds() got a {tensor.dtype} tensor and the range {least}..{greatest}",
            "Give it an integer tensor, its least value, then its greatest.",
        )
    _stated[tensor.untyped_storage()] = least, greatest
    return tensor


def stated(tensor: torch.Tensor) -> tuple[int, int] | None:
    return _stated.get(tensor.untyped_storage())  # type: ignore[no-untyped-call, no-any-return]


def restate(tensor: torch.Tensor, bounds: tuple[int, int] | None) -> None:
    _stated[tensor.untyped_storage()] = bounds


def worth_copying(tensor: torch.Tensor) -> bool:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return size <= (1 if tensor.is_floating_point() or tensor.is_complex() else _MOST_COPIED)


def values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor's values on the CPU, if they are known. Writing to the result changes what is known."""
    if not tensor.is_meta:
        return tensor
    copy = _copies.get(tensor.untyped_storage())  # type: ignore[no-untyped-call]
    if copy is None or copy.dtype != tensor.dtype:
        return None
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[no-any-return]


def remember(tensor: torch.Tensor, known: torch.Tensor) -> None:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    _copies[tensor.untyped_storage()] = copy = torch.zeros(size, dtype=tensor.dtype, device="cpu")
    copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(known)


def forget(tensor: torch.Tensor) -> None:
    _copies[tensor.untyped_storage()] = None


def given_to_kernel(tensor: torch.Tensor) -> None:
    """A tensor filled with one value is taken for an output, whose values the kernel will change."""
    copy = _copies.get(tensor.untyped_storage())  # type: ignore[no-untyped-call]
    if copy is not None and copy.unique().numel() <= 1:
        forget(tensor)
