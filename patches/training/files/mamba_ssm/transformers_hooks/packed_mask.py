"""A padding mask that also says where documents begin.

The attention mask is the one argument that every family hands down to its layers, and gradient checkpointing replays
it with them. So documents travel in it, and nothing is remembered between a forward and a backward pass.

It holds 0 at padding, 2 at the first token of a document that follows another, and 1 elsewhere. Its type is int16,
which no tokenizer gives and which mixed precision does not cast.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

received_by: set[str] = set()  # The names of the classes that have unpacked one


def pack(real: Tensor, starts: Tensor) -> Tensor:
    return real.to(torch.int16) + starts


def as_4d(packed: Tensor) -> Tensor:
    """Hybrids pass a 4D mask on as it is. Two rows do not broadcast, so code that cannot unpack it fails."""
    return packed[:, None, None].expand(-1, 1, 2, -1)


def is_packed(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int16


def name_of(module: Any) -> str:
    """The class that its `forward` is written in. Sharding and parametrisation give a module other classes."""
    return str(type(module).forward.__qualname__).removesuffix(".forward")


def unpack(packed: Tensor, receiver: str) -> tuple[Tensor, Tensor]:
    """Which tokens are real, and seq_idx."""
    _note(receiver)
    packed = packed if packed.dim() == 2 else packed[:, 0, 0]
    return packed != 0, (packed == 2).cumsum(dim=1, dtype=torch.int32)


def _note(receiver: str) -> None:
    received_by.add(receiver)


# This is torch.compiler.assume_constant_result, without importing the compiler.
vars(_note)["_dynamo_marked_constant"] = True
