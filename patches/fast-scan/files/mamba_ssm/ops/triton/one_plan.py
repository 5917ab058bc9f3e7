"""An autograd Function for the usual calls, in which each pass is one plan of launcher.py.

Step by step, a pass takes dozens of views, allocations and checks of arguments, and a small model's step waits for
them. A plan makes them once for each shape. It raises NotServed for any other call, and for wrong arguments too, since
the step-by-step path has the errors for them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from mamba_ssm.ops.triton.launcher import Buffer
from mamba_ssm.ops.triton.self_check import NotServed

FLOATS, INTEGERS = (torch.bfloat16, torch.float16, torch.float32), (torch.int32, torch.int64)


class Passes(Protocol):
    """`leaves` are the tensors that get a gradient, or None. `numbers` is seq_idx as number_documents() gives it."""

    def forward(self, leaves: Sequence[Any], seq_idx: Tensor | None, numbers: Tensor | None) -> tuple[Any, list[Any]]:
        """Write `numbers`. Returns the results, and what the backward pass needs besides."""

    def backward(
        self, leaves: Sequence[Any], numbers: Tensor | None, kept: Sequence[Tensor], needed: Sequence[bool], *douts: Any
    ) -> Sequence[Tensor | None]: ...


class OnePlanFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, again: Callable[..., Any], seq_idx: Tensor | None, *leaves: Any) -> Any:
        """again(seq_idx, *leaves) gives the same results step by step. It must hold no tensor of its own."""
        numbers = None
        if seq_idx is not None:
            seq_idx, numbers = seq_idx.contiguous(), seq_idx.new_empty(seq_idx.shape, dtype=torch.int32)
        results, kept = passes.forward(leaves, seq_idx, numbers)
        ctx.save_for_backward(numbers, *leaves, *kept)
        ctx.ways = passes, again
        return results

    @staticmethod
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        (passes, again), needed, (numbers, *saved) = ctx.ways, ctx.needs_input_grad[3:], ctx.saved_tensors
        leaves, kept = saved[: len(needed)], saved[len(needed) :]
        if not torch.is_grad_enabled():  # With create_graph=True, the other path has the error for a second derivative
            with contextlib.suppress(NotServed):
                return None, None, None, *passes.backward(leaves, numbers, kept, needed, *douts)
        with torch.enable_grad(), torch.autocast(douts[0].device.type, enabled=False):
            leaves = [t if t is None else t.view_as(t) for t in leaves]  # One tensor may be two of the arguments
            results = again(numbers, *leaves)
        wanted = [t for t, is_needed in zip(leaves, needed) if is_needed]
        grads = iter(torch.autograd.grad(results, wanted, douts, create_graph=torch.is_grad_enabled()))
        return None, None, None, *(next(grads) if is_needed else None for is_needed in needed)


def check_shapes(given: dict[str, Buffer | None], **shapes: tuple[int, ...]) -> None:
    """Of those that are given. Only seq_idx may hold integers."""
    for name, buffer in given.items():
        if buffer and (
            buffer.shape != shapes.get(name, buffer.shape)
            or buffer.dtype not in (INTEGERS if name.startswith("seq_idx") else FLOATS)
        ):
            raise NotServed
