"""The kernels of layer_norm.py on tensors that reach past 2**31 elements."""

import pytest
import torch
from helpers.gpu_memory import reserve
from helpers.huge_strides import assert_same_when_spread, spread
from helpers.importing import load
from helpers.long_inputs import assert_last_rows_same_alone, ultra_projection

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.layer_norm")


# Six rows, two for each program of the backward pass. The last program starts 2**31 elements in.
ROWS, STRIDE = 6, 2**29


def forward(t, **options):
    return ops._layer_norm_fwd(t.x, t.w, t.b, 1e-5, **options)


def backward(t, **options):
    return ops._layer_norm_bwd(t.dy, t.x, t.w, t.b, 1e-5, torch.randn(ROWS), torch.rand(ROWS), **options)


KERNELS = {
    "fwd": forward,
    "fwd_residual": lambda t: forward(t, residual=t.residual, rowscale=torch.rand(ROWS), is_rms_norm=True),
    "fwd_parallel_dropout": lambda t: forward(t, x1=t.x1, weight1=t.b, bias1=t.w, dropout_p=0.5),
    "bwd": lambda t: backward(t, recompute_output=True),
    "bwd_parallel_dropout": lambda t: backward(
        t,
        dresidual=t.residual,
        dy1=t.x1,
        weight1=t.b,
        bias1=t.w,
        seeds=torch.arange(2 * ROWS),
        dropout_p=0.5,
        has_residual=True,
        has_x1=True,
    ),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_far_rows(interpreter, kernel):
    inputs = {name: torch.randn(ROWS, 16) for name in ("x", "x1", "dy", "residual")}
    assert_same_when_spread(KERNELS[kernel], dict(inputs, w=torch.randn(16), b=torch.randn(16)), {ROWS: STRIDE})


def test_far_dropout_mask(interpreter):
    """The mask has no stride of its own, so launch one program of a problem with M * N = 2**31."""
    M, N = 2**27, 16
    x, y, residual_out, w = torch.ones(N), torch.zeros(N), torch.zeros(N), torch.ones(N)
    seeds = spread(torch.tensor([[1], [1]]), {2: M})
    masks = spread(torch.zeros(2, N, dtype=torch.bool), {2: M * N})
    ops._layer_norm_fwd_1pass_kernel[(1,)](
        x,
        y,
        w,
        None,
        None,
        x,
        None,
        None,
        None,
        residual_out,
        None,
        seeds,
        masks,
        None,
        torch.zeros(1),
        N,
        N,
        0,
        N,
        N,
        0,
        M,
        N,
        1e-5,
        0.5,
        True,
        N,
        False,
        True,
        False,
        True,
        True,
        False,
    )
    assert masks[0].any() and torch.equal(masks[1], masks[0])  # x and x1 were given the same seed


@pytest.mark.parametrize("rows", [61231, 4 * 40960])
def test_gpu_ultra(rows):
    reserve(26)
    z, x, *_ = ultra_projection(rows)
    weight = torch.randn(8192, device="cuda")

    def run(x, residual):
        y, _, _, rstd, residual_out, *_ = ops._layer_norm_fwd(x, weight, None, 1e-5, residual, is_rms_norm=True)
        dx, *_ = ops._layer_norm_bwd(x, residual_out, weight, None, 1e-5, None, rstd, residual, is_rms_norm=True)
        return y, residual_out, dx

    assert_last_rows_same_alone(run, x[:, :8192], z[:, :8192])
