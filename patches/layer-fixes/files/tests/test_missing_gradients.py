"""A gradient that the kernels do not compute must raise, not count as zero."""

import pytest
import torch

from kernel_testing import device  # noqa: F401
from layer_testing import code  # noqa: F401


@pytest.mark.parametrize("name, options", [("Mamba", dict()), ("Mamba", dict(use_fast_path=False)),
                                           ("Mamba2", dict(headdim=8)), ("Mamba2", dict(headdim=8, use_mem_eff_path=False))])
def test_second_derivative(code, device, name, options):
    layer = getattr(code, name)(4, d_state=4, device=device, **options, **dict(chunk_size=16) if name == "Mamba2" else {})
    u = torch.randn(1, 2, 4, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(layer(u).sum(), u, create_graph=True)


@pytest.mark.parametrize("name, options", [("Mamba", dict()), ("Mamba2", dict(headdim=8))])
def test_decoding_step(code, device, name, options):
    layer = getattr(code, name)(4, d_state=4, device=device, **options)
    out, _, _ = layer.step(torch.randn(1, 1, 4, device=device), *layer.allocate_inference_cache(1, 1))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_last_state(code, device):
    u, A = torch.rand(1, 4, 3, device=device, requires_grad=True), -torch.rand(4, 2, device=device)
    out, state = code.selective_scan_fn(u, u, A, A, A, return_last_state=True)
    out.sum().backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="last state"):
        (out.sum() + state.sum()).backward()
