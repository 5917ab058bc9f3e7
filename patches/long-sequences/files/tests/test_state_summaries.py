"""A summary says what the float64 recurrence does to a state, and to its gradient."""

import pytest
import torch
from helpers.closeness import assert_close, exact
from helpers.reference_scan import selective_recurrence
from helpers.reference_ssd import recurrence

SEQLEN = 37


def problem(mamba1, device):
    def normal(*shape):
        return torch.randn(shape, device=device)

    if mamba1:
        inputs = {name: normal(3, SEQLEN, 3).mT for name in ("u", "delta", "z")}
        inputs |= {name: normal(3, SEQLEN, 5).mT for name in "BC"}
        inputs |= {"A": -0.3 * normal(3, 5).abs(), "delta_bias": normal(3) - 2, "delta_softplus": True}
        inputs["delta"][1, 0, 20] = 200  # exp() of it overflows
        inputs["A"][1, [0, 3, 4]] -= 20  # These elements forget within the row
        inputs["A"][2] -= 20  # So does this whole channel
        return inputs, normal(3, 3, 5)
    inputs = {"x": normal(3, SEQLEN, 2, 16), "dt": normal(3, SEQLEN, 2), "A": -0.3 * normal(2).abs()}
    inputs |= {"B": normal(3, SEQLEN, 1, 16), "C": normal(3, SEQLEN, 1, 16), "dt_bias": normal(2) - 2}
    return inputs | {"dt_softplus": True, "dt_limit": (0.05, 0.5)}, normal(3, 2, 16, 16)


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("mamba1", [True, False])
def test_summaries(code, device, monkeypatch, mamba1, use_kernels):
    summaries = code.module("ops.state_summaries")
    monkeypatch.setattr(summaries, "CHUNK", 32)
    monkeypatch.setattr(summaries, "PIECE_NUMEL", 2**12)
    monkeypatch.setitem(code.module("ops.triton.selective_summary").SETTING, "BLOCK_T", 16)
    inputs, before = problem(mamba1, device)
    starts = torch.zeros(3, SEQLEN, dtype=torch.bool, device=device)
    starts[2, [5, 30]] = True

    leaf = exact(before).requires_grad_()
    doubles = {name: exact(t) if torch.is_tensor(t) else t for name, t in inputs.items()}
    y, after = (selective_recurrence if mamba1 else recurrence)(
        **doubles, initial_states=leaf, seq_idx=starts.cumsum(1)
    )
    y, after = (y.mT, after) if mamba1 else (y.flatten(2), after[-1])
    dy, dafter = torch.randn_like(y), torch.randn_like(after)

    added, decay = summaries.summarize(inputs, starts, None, use_kernels)
    assert_close(added + decay * before, after)
    added, decay = summaries.summarize(inputs, starts, None, use_kernels, dy.float())
    assert_close(added + decay * dafter, torch.autograd.grad([y, after], leaf, [dy, dafter])[0])


@pytest.mark.parametrize("use_kernels", [True, False])
@pytest.mark.parametrize("from_the_end", [False, True])
@pytest.mark.parametrize("row, decays", [([0, 1, 2], 5), ([0, 2, 4, 5, 3, 1], 1)], ids=["contiguous", "zigzag"])
def test_states_at_edges(code, device, row, decays, from_the_end, use_kernels):
    blocks, expected, state = torch.rand(len(row), 60, 5 + decays, device=device), {}, 0
    row = row[::-1] if from_the_end else row
    blocks[row[0], 7, :5], blocks[row[1], 7, 5:] = torch.nan, 0  # The second block forgets the first one's NaN
    for block in row:
        expected[block] = state + torch.zeros(60, 5, device=device)
        state = blocks[block, :, 5:] * expected[block].nan_to_num() + blocks[block, :, :5]
    got = code.module("ops.state_summaries").states_at_edges(blocks.unflatten(0, (3, -1)), 5, from_the_end, use_kernels)
    torch.testing.assert_close(dict(enumerate(got.flatten(0, 1))), expected, equal_nan=True)
