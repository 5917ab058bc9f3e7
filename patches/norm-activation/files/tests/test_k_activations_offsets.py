"""The kernels of k_activations.py on tensors that reach past 2**31 elements."""

import pytest
import torch
from helpers.gpu_memory import reserve
from helpers.huge_strides import assert_same_when_spread
from helpers.importing import load
from helpers.long_inputs import assert_last_rows_same_alone, ultra_projection

pytestmark = pytest.mark.usefixtures("smallest_config")

ops = load("ops.triton.k_activations")

KERNELS = {
    "fwd": lambda t: [ops._swiglu_fwd(t.xy)],
    "bwd": lambda t: ops._swiglu_bwd(t.xy, t.dout, recompute_output=True),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_far_rows(interpreter, kernel):
    assert_same_when_spread(KERNELS[kernel], {"xy": torch.randn(3, 32), "dout": torch.randn(3, 16)}, {3: 2**30})


@pytest.mark.parametrize("rows", [61231, 61232])
def test_gpu_ultra(rows):
    reserve(10)
    _, _, xy, _, dout = ultra_projection(rows)

    def run(xy, dout):
        return (ops._swiglu_fwd(xy), *ops._swiglu_bwd(xy, dout, recompute_output=True))

    assert_last_rows_same_alone(run, xy[:, :512], dout)
