"""Showing what no kernel writes."""

import torch


def fill_new_memory(monkeypatch, value):
    """Make torch.empty and its kin return `value`, such as NaN, so that what no kernel writes shows."""

    def filling(allocate):
        def allocate_filled(*args, **kwargs):
            t = allocate(*args, **kwargs)
            real = torch.compiler.is_dynamo_compiling() or type(t) is torch.Tensor  # Inductor allocates fake ones
            return t.fill_(value) if real and t.is_floating_point() and not t.requires_grad else t

        return allocate_filled

    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, filling(getattr(owner, name)))
