"""Comparing results, and their gradients, with a float64 reference."""

import torch


def exact(t):
    return t if t is None else t.to(torch.complex128 if t.is_complex() else torch.float64)


def assert_close(got, expected, tolerance=1e-4):
    """No element may be off by more than that share of the largest. On a GPU, fp32 products have 10 bits."""
    tolerance = max(tolerance, 2e-2) if got.is_cuda else tolerance
    assert got.shape == expected.shape
    error, largest = (exact(got) - exact(expected)).abs().max().item(), expected.abs().max().item()
    assert error <= tolerance * largest, f"off by {error:.3g}, with values up to {largest:.3g}"


def assert_same_gradients(got, expected, leaves, tolerance=1e-4):
    """Two results of the same leaves must agree, and so must their gradients."""
    assert_close(got, expected, tolerance)
    dout = torch.randn(got.shape, device=got.device, dtype=got.dtype)
    for pair in zip(torch.autograd.grad(got, leaves, dout), torch.autograd.grad(expected, leaves, dout.to(expected))):
        assert_close(*pair, tolerance)
