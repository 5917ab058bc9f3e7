"""Runs a layer on one piece of its input after the other. The backward pass computes each piece again.

Each piece is under torch's checkpoint, in the caller's own graph, so adapters, dropout and autocast need no care.
What is added here keeps the memory down to the input, the output, their gradients and one piece:

- The pieces write their outputs into one tensor, and the input's gradient into another.
- They add up each weight's gradient in one float32 tensor. Autograd would add in the weight's dtype.
- The input is saved before anything is computed. A checkpoint around the layer therefore stops recomputing right
  there, unless something later needs the layer's output.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from mamba_ssm.ops.triton.wide_add import wide_add
from mamba_ssm.utils.gradients import first_derivative_only

# Takes a piece of the input, where it lies, and the states before it. Gives the output and the states after it.
Step = Callable[[Tensor, slice, Any], tuple[Tensor, Any]]


def cut(seqlen: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, seqlen)) for start in range(0, seqlen, length)]


class Pieces:
    """One call of a layer."""

    def __init__(self, layer: nn.Module, u: Tensor) -> None:
        self.layer, self.seqlen = layer, u.shape[1]
        self.on_device = u.new_empty(0)  # Tells checkpoint whose random numbers and autocast to restore
        self.input = _Shared(u)
        self.input_handle = _Gather.apply(self.input, u, torch.empty(0, requires_grad=True), True)
        self.weights = {}
        for weight in layer.parameters():  # Sharded and quantised weights are left to their owners
            if weight.requires_grad and type(weight) in (nn.Parameter, Tensor) and weight.numel():
                shared = _Shared(weight)
                self.weights[id(weight)] = shared, _Gather.apply(shared, weight, None, False)

    def run(self, step: Step, pieces: list[slice], states: Any) -> tuple[Tensor, Any]:
        out = None
        for tokens in pieces:
            compute = functools.partial(self._compute, step, tokens, states)
            with saved_tensors_hooks(Tensor.detach, Tensor.detach):  # Hides the pieces from a checkpoint around them
                part, states = checkpoint(compute, self.on_device, use_reentrant=False)
            if len(pieces) == 1:
                out = part
            else:
                out = part.new_empty(len(part), self.seqlen, part.shape[2]) if out is None else out
                out = _Write.apply(out, part, tokens)
            del part
        assert out is not None
        self.input.value = None
        return out, states

    def restore_input(self) -> Tensor:
        """In the backward pass. A checkpoint around the layer computes it now."""
        if self.input.value is None:
            self.input.value = self.input_handle.grad_fn.saved_tensors[0]
        return self.input.value

    def _compute(self, step: Step, tokens: slice, states: Any, _: Tensor) -> tuple[Tensor, Any]:
        self.restore_input()
        with self._weights_lent() if torch.is_grad_enabled() else contextlib.nullcontext():
            handle = self.input_handle if self.input.requires_grad else None
            return step(_Lend.apply(self.input, handle, tokens), tokens, states)

    @contextlib.contextmanager
    def _weights_lent(self) -> Iterator[None]:
        swaps = [
            (module._parameters, name, weight, _Lend.apply(*self.weights[id(weight)], None))
            for module in self.layer.modules()
            for name, weight in module._parameters.items()
            if id(weight) in self.weights
        ]
        for parameters, name, _, lent in swaps:
            parameters[name] = lent
        try:
            yield
        finally:
            for parameters, name, weight, lent in swaps:
                if parameters[name] is lent:  # FSDP may have put its shard back
                    parameters[name] = weight


class _Shared:
    """A tensor that every piece uses, and as much of its gradient as they have given so far."""

    def __init__(self, value: Tensor) -> None:
        self.value: Tensor | None = value
        self.shape, self.dtype, self.requires_grad = value.shape, value.dtype, value.requires_grad
        self.gradient: Tensor | None = None
        self.backward_pass: int | None = None

    def add(self, gradient: Tensor, tokens: slice | None) -> None:
        backward_pass = torch._C._current_graph_task_id()
        if self.gradient is None or backward_pass != self.backward_pass:  # An earlier pass may have ended in an error
            dtype = torch.promote_types(self.dtype, torch.float32) if tokens is None else self.dtype
            self.gradient, self.backward_pass = gradient.new_zeros(self.shape, dtype=dtype), backward_pass
        if tokens is not None:
            self.gradient[:, tokens] = gradient
        elif gradient.is_cuda and gradient.dtype != self.gradient.dtype:
            wide_add(self.gradient, gradient)
        else:
            self.gradient += gradient


@first_derivative_only("A layer in pieces")
class _Gather(torch.autograd.Function):
    """Gives an empty handle. Its backward pass follows that of all who took the handle, and hands on their sum."""

    @staticmethod
    def forward(ctx: Any, shared: _Shared, value: Tensor, always_in_graph: Tensor | None, save: bool) -> Tensor:
        ctx.shared, ctx.save = shared, save
        ctx.set_materialize_grads(False)
        if save:
            ctx.save_for_backward(value)
        return value.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        gradient, ctx.shared.gradient = ctx.shared.gradient, None
        if ctx.save:
            ctx.shared.value = None
        return None, None if gradient is None else gradient.to(ctx.shared.dtype), None, None


class _Lend(torch.autograd.Function):
    """Gives the shared tensor, or some of its tokens, to one piece."""

    @staticmethod
    def forward(ctx: Any, shared: _Shared, handle: Tensor | None, tokens: slice | None) -> Tensor:
        assert shared.value is not None
        ctx.shared, ctx.tokens = shared, tokens
        ctx.set_materialize_grads(False)
        return (shared.value if tokens is None else shared.value[:, tokens]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            ctx.shared.add(gradient.detach(), ctx.tokens)
        return None, None, None


class _Write(torch.autograd.Function):
    """out[:, tokens] = part, where out held nothing yet. So its gradient need not be copied and cleared there."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, part: Tensor, tokens: slice) -> Tensor:
        ctx.tokens = tokens
        ctx.mark_dirty(out)
        out[:, tokens] = part
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, None]:
        return dout, dout[:, ctx.tokens], None
