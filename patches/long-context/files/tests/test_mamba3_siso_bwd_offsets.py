"""The kernels of mamba3_siso_bwd.py on tensors that reach past 2**31 elements, and on grids past 65535."""

import pytest
import torch
from helpers.importing import load
from helpers.stride_pool import assert_long_batch_ends_right, assert_same_in_pool, assert_same_past_grid_limit

ops = load("ops.triton.mamba3.mamba3_siso_bwd")


# Sizes, then the axis to spread: its third step, or its token 32, is at 2**31.
CASES = {
    "batch": ({"batch": 3}, (0, 3, 2**30)),
    "sequence": ({"seqlen": 34}, (1, 34, 2**26)),
    "packed": ({"seqlen": 34, "cu_seqlens": [0, 32, 34]}, (1, 34, 2**26)),
    "packed_states": ({"cu_seqlens": [0, 1, 2, 5]}, (0, 3, 2**30)),
    "head": ({"nheads": 3}, (1, 3, 2**30)),
}


def dzdo(x, **_):
    return ops.compute_dzdo(x, x, x)


def dqkv(x, dt, dt_sum, states, ssm_state, cu_seqlens=None, **_):
    return ops.compute_dqkv(x, x, x, dt, dt_sum, dt, states, x, ssm_state, None, None, 16, True, cu_seqlens)


def dqktheta(x, dt, bias, angles, state, cu_seqlens=None, **_):
    dq, dk, _, _, *rest = ops.compute_dqktheta(x, x, dt, dt, bias, bias, angles, x, x, dt, state, 16, cu_seqlens)
    return dq, dk, *rest  # The biases' gradients are sums in no fixed order


def ddt(dt, ssm_state, state, cu_seqlens=None, **_):
    return ops.compute_ddt_dtrap_dinput_states(dt, dt, dt, dt, ssm_state, state, state, cu_seqlens)


def small_inputs(batch=1, seqlen=5, nheads=1, cu_seqlens=None):
    nseqs = len(cu_seqlens) - 1 if cu_seqlens else batch
    nchunks = nseqs + seqlen // 16 if cu_seqlens else -(-seqlen // 16)
    inputs = {
        "x": torch.randn(batch, seqlen, nheads, 16),
        "dt": -torch.rand(batch, nheads, seqlen),
        "dt_sum": -torch.rand(batch, nheads, nchunks),
        "states": torch.randn(batch, nheads, 16, nchunks * 16),
        "bias": torch.randn(nheads, 16),
        "angles": torch.rand(batch, seqlen, nheads, 4),
        "ssm_state": torch.randn(nseqs, nheads, 16, 16),
        "state": torch.randn(nseqs, nheads, 16),
    }
    return inputs | ({"cu_seqlens": torch.tensor(cu_seqlens, dtype=torch.int32)} if cu_seqlens else {})


@pytest.mark.parametrize(
    "run, case",
    [
        *[(dzdo, case) for case in ("batch", "sequence")],
        *[(dqkv, case) for case in CASES],
        *[(dqktheta, case) for case in ("batch", "sequence", "packed")],
        *[(ddt, case) for case in ("batch", "packed_states")],
    ],
)
def test_far_offsets(pool, run, case):
    sizes, spread = CASES[case]
    assert_same_in_pool(pool, run, small_inputs(**sizes), *spread)


def test_far_rows_of_the_saved_states(pool, monkeypatch):
    """Each row holds every chunk's state, so with enough chunks the last row starts past 2**31."""
    inputs = {name: t.to(pool.device) for name, t in small_inputs(seqlen=32).items()}
    monkeypatch.setattr(torch.Tensor, "is_contiguous", lambda *_, **__: True)
    states = inputs.pop("states")
    far = pool.view(states.dtype).as_strided(states.shape, (16, 16, 9 * 2**24, 1)).copy_(states)
    torch.testing.assert_close(dqkv(states=far, **inputs), dqkv(states=states, **inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    "run, case", [(dzdo, "batch"), (dqkv, "packed_states"), (dqktheta, "batch"), (ddt, "packed_states")]
)
def test_long_grids(pool, run, case):
    assert_same_past_grid_limit(pool, run, small_inputs(**CASES[case][0]))


@pytest.mark.parametrize("pool", ["gpu"], indirect=True)
@pytest.mark.parametrize("run", [dzdo, dqkv, dqktheta, ddt])
def test_many_rows(pool, run):
    assert_long_batch_ends_right(run, small_inputs(batch=65537))
