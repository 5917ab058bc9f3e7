"""Tokens so far apart that one chunk spans more than 2**31 elements."""

import pytest
import torch
from helpers.equality import assert_equal
from helpers.huge_strides import spread

TOKEN = {"x": (1, 16, 1, 4), "dt": (1, 16, 1), "B": (1, 16, 1, 4), "C": (1, 16, 1, 4)}
CALLS = {
    "combined": (TOKEN, lambda code, A, **t: code.mamba_chunk_scan_combined(**t, A=A, chunk_size=16)),
    "unfused": (TOKEN, lambda code, A, **t: code.mamba_chunk_scan(**t, A=A, chunk_size=16)),
    "fused": (
        {"zxbcdt": (1, 16, 17)},
        lambda code, A, zxbcdt: code.mamba_split_conv1d_scan_combined(
            zxbcdt, torch.ones(12, 4), None, A, A, A, 16, headdim=4
        ),
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_results_do_not_depend_on_the_distance(code, interpreter, call):
    shapes, run = CALLS[call]
    inputs, results = {name: torch.rand(shape) for name, shape in shapes.items()}, []
    for strides in {}, {16: 2**28}:
        leaves = {name: spread(t, strides).requires_grad_() for name, t in inputs.items()}
        out = run(code, -torch.ones(1), **leaves)
        results.append([out, *torch.autograd.grad(out, list(leaves.values()), spread(out.detach(), strides))])
    assert_equal(*results)


def test_a_row_of_too_many_tokens_is_refused(code, interpreter):
    x = torch.empty(1, 2**31, 1, 1, device="meta")
    with pytest.raises(ValueError, match="in pieces"):
        code.mamba_chunk_scan_combined(x, x[..., 0], x[0, 0, 0], x, x, 16)
