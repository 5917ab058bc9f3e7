"""state_dtype, with inputs in fp16."""

import pytest
import torch
from helpers.closeness import assert_close, assert_same_gradients, exact
from helpers.reference_mamba2 import mamba2_mixer
from helpers.reference_ssd import recurrence


def test_states_keep_fp32(code, device):
    x, dt, A = (
        torch.randn(1, 18, 1, 4, device=device).half(),
        torch.rand(1, 18, 1).to(device),
        -torch.rand(1).to(device),
    )
    cu_seqlens = torch.tensor([0, 18], dtype=torch.int32, device=device)
    options = {"cu_seqlens": cu_seqlens, "return_varlen_states": True, "state_dtype": torch.float32}
    out, states = code.mamba_chunk_scan_combined(x, dt, A, x, x, 16, **options)
    expected, expected_states = recurrence(*map(exact, (x, dt, A, x, x)))
    assert states.dtype == torch.float32
    assert_close(states, expected_states[-1], 5e-3)
    assert_close(out, expected, 5e-3)


@pytest.mark.parametrize("norm", [False, True])
def test_the_fused_call_and_its_gradients(code, device, norm):
    shapes = [(1, 18, 17), (12, 4), (12,), (1,), (1,), (1,)]
    leaves = [torch.randn(shape, device=device).half().requires_grad_() for shape in shapes]
    inputs = [*leaves[:4], -leaves[4].float().exp(), leaves[5]]
    weight = torch.ones(4, device=device) if norm else None
    options = {"headdim": 4, "rmsnorm_weight": weight, "rmsnorm_eps": 1.0}
    got = code.mamba_split_conv1d_scan_combined(*inputs, 16, state_dtype=torch.float32, **options)
    inputs[4] = -exact(leaves[4]).exp()
    assert_same_gradients(got, mamba2_mixer(*map(exact, inputs), **options)[0], leaves, 2e-2)
