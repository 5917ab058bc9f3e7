"""The kernels of layernorm_gated.py on tensors that reach past 2**31 elements."""

import pytest
import torch
from helpers.gpu_memory import reserve
from helpers.huge_strides import assert_same_when_spread
from helpers.importing import load
from helpers.long_inputs import assert_last_rows_same_alone, ultra_projection

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.layernorm_gated")


# Twelve rows of two groups, two rows for each program of the backward pass.
ROWS, STRIDE = 12, 2**28

KERNELS = {
    "fwd": lambda t, **options: ops._layer_norm_fwd(t.x, t.w, t.b, 1e-5, t.z, group_size=16, **options),
    "bwd": lambda t, **options: ops._layer_norm_bwd(
        t.dy,
        t.x,
        t.w,
        t.b,
        1e-5,
        torch.randn(2 * ROWS),
        torch.rand(2 * ROWS),
        t.z,
        group_size=16,
        recompute_output=True,
        **options,
    ),
}


@pytest.mark.parametrize("norm_before_gate, is_rms_norm", [(True, False), (False, True)])
@pytest.mark.parametrize("kernel", KERNELS)
def test_far_rows(interpreter, kernel, norm_before_gate, is_rms_norm):
    inputs = {name: torch.randn(ROWS, 32) for name in ("x", "z", "dy")}

    def run(t):
        return KERNELS[kernel](t, norm_before_gate=norm_before_gate, is_rms_norm=is_rms_norm)

    assert_same_when_spread(run, dict(inputs, w=torch.randn(32), b=torch.randn(32)), {ROWS: STRIDE})


@pytest.mark.parametrize("kernel", KERNELS)
def test_far_group_statistics(interpreter, kernel):
    """A group's mean and rstd start at group * M, so launch the first row of a problem with M = 2**30."""

    def run(t):
        M, (y, dx, dw) = t.rstd.stride(0), torch.randn(3, 48)
        options = {"BLOCK_N": 16, "NORM_BEFORE_GATE": True, "IS_RMS_NORM": False, "HAS_BIAS": False, "HAS_Z": False}
        if kernel == "fwd":
            ops._layer_norm_fwd_1pass_kernel[1, 3](
                t.x, y, t.w, None, None, t.mean, t.rstd, 48, 48, 0, M, 16, 1e-5, **options
            )
            return y, t.mean, t.rstd
        ops._layer_norm_bwd_kernel[1, 3](
            t.x,
            t.w,
            None,
            None,
            None,
            y,
            dx,
            dw,
            None,
            None,
            t.mean,
            t.rstd,
            48,
            0,
            0,
            48,
            48,
            0,
            48,
            0,
            M,
            16,
            1e-5,
            1,
            RECOMPUTE_OUTPUT=False,
            **options,
        )
        return dx, dw

    inputs = {"x": torch.randn(48), "w": torch.randn(48), "mean": torch.randn(3, 1), "rstd": torch.rand(3, 1)}
    assert_same_when_spread(run, inputs, {3: 2**30})


@pytest.mark.parametrize("rows", [61231, 61232, 4 * 40960])
def test_gpu_ultra(rows):
    reserve(34 if rows > 2**16 else 16)
    z, x, *_ = ultra_projection(rows)
    weight = torch.randn(16384, device="cuda")
    options = {"group_size": 2048, "norm_before_gate": False, "is_rms_norm": True}

    def run(x, z):
        y, _, rstd = ops._layer_norm_fwd(x, weight, None, 1e-5, z, **options)
        dx, _, _, dz = ops._layer_norm_bwd(z, x, weight, None, 1e-5, None, rstd, z, **options)
        return y, dx, dz

    assert_last_rows_same_alone(run, x, z)
