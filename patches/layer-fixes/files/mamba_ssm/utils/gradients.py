"""Errors for gradients that the kernels do not compute, which autograd would otherwise take for zero."""

import torch


def refuse_second_derivative(name):
    """For the start of a backward pass, where gradients are enabled only with create_graph=True."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{name} has no second derivative, so its backward pass cannot take create_graph=True")


def refuse_gradient(t, message):
    """Returns t. A backward pass that reaches it will raise."""
    def refuse(grad):
        if grad is not None:
            raise NotImplementedError(message)

    if t.requires_grad and not torch.compiler.is_compiling():
        t.register_hook(refuse)
    return t
