"""Small inputs for the chunked scan's kernels, and a comparison of their results."""

from types import SimpleNamespace

import torch


def assert_all_close(results, expected, rtol, atol):
    if isinstance(expected, tuple):
        assert len(results) == len(expected)
        for pair in zip(results, expected):
            assert_all_close(*pair, rtol, atol)
    elif expected is None:
        assert results is None
    else:
        assert results.shape == expected.shape and torch.allclose(results, expected, rtol, atol)


def one_chunk(device):
    """One chunk of 64 tokens, with one head of 64 and a state of 64."""
    torch.manual_seed(0)
    x, z, out, dout, B = torch.randn(5, 1, 64, 1, 64, device=device).unbind()
    cb, states = torch.randn(2, 1, 1, 1, 64, 64, device=device).unbind()
    dt = torch.rand(1, 1, 1, 64, device=device)
    return SimpleNamespace(
        x=x,
        z=z,
        out=out,
        dout=dout,
        B=B,
        cb=cb,
        states=states,
        dt=dt,
        dA=-0.1 * dt.cumsum(-1),
        D=torch.randn(1, device=device),
    )
