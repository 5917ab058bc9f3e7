"""Errors for gradients that the kernels do not compute, which autograd would otherwise take for zero.

Each error sits in a node of the graph, between a result and what it was computed from. So it is raised by exactly
those backward passes that need the missing gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=torch.autograd.Function)


class _MissingGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, results: Sequence[Tensor | None], *sources: object) -> tuple[Any, ...]:
        ctx.message = message
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(ctx.message)


def without_gradient(result: Tensor, sources: Sequence[Tensor | None], message: str) -> Tensor:
    """The result, such that a backward pass raises if it needs to get from there to one of the sources."""
    if not torch.is_grad_enabled() or not any(t is not None and t.requires_grad for t in sources):
        return result

    def mark() -> Tensor:
        return _MissingGradient.apply(message, [result], *sources)[0]

    # torch.compile would run the backward pass as it traces
    return torch.compiler.disable(mark)() if torch.compiler.is_compiling() else mark()


def _depending_on(inputs: Sequence[object], message: str) -> Tensor:
    """An empty tensor that keeps no input alive. This node of once_differentiable's costs less than a Function."""
    tensors = [torch.empty(0), *[t for t in inputs if isinstance(t, Tensor)]]
    with torch.enable_grad():
        return torch._C._functions.DelayedError(message, len(tensors))(*tensors)[0]


def first_derivative_only(name: str) -> Callable[[type[Function]], type[Function]]:
    """Decorates an autograd Function whose backward pass cannot be differentiated.

    That pass still takes create_graph=True. What raises is a later one that needs a second derivative. Unlike with
    torch's once_differentiable, it does so under torch.autograd.grad too, and where the incoming gradient is constant.
    """
    message = f"{name} has no second derivative. Use a PyTorch implementation where you need one."

    def decorate(function: type[Function]) -> type[Function]:
        forward, backward = function.forward, function.backward

        @functools.wraps(forward)
        def forward_noting_inputs(ctx: Any, *inputs: Any) -> Any:
            results = forward(ctx, *inputs)  # First, so that the GPU has work meanwhile
            # A compiled graph refuses a second derivative by itself
            if not torch.compiler.is_compiling() and ctx.next_functions:
                ctx.all_inputs = _depending_on(inputs, message)
            return results

        @functools.wraps(backward)
        def backward_once(ctx: Any, *douts: Any) -> Any:
            if torch.compiler.is_compiling() or not torch.is_grad_enabled():
                return backward(ctx, *douts)
            with torch.no_grad():
                grads = backward(ctx, *douts)
            grads = grads if isinstance(grads, tuple) else (grads,)
            return _MissingGradient.apply(message, grads, getattr(ctx, "all_inputs", None), *douts)

        function.forward = staticmethod(forward_noting_inputs)  # type: ignore[method-assign]
        function.backward = staticmethod(backward_once)  # type: ignore[method-assign]
        return function

    return decorate
