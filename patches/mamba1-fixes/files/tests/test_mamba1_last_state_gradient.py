"""Gradients flow through selective_scan_fn's last state, and into the state that it starts from."""

import pytest
from helpers.closeness import assert_same_gradients, exact
from helpers.reference_scan import selective_recurrence
from mamba1_testing import assert_scan_right, scan_inputs


def test_a_loss_on_the_last_state(code, device):
    inputs = scan_inputs(device, seqlen=9, without=["D", "z", "delta_bias", "initial_states", "C"])
    leaves = [t.requires_grad_() for t in inputs.values()]
    _, state = code.selective_scan_fn(*leaves, leaves[3].detach(), return_last_state=True)
    assert_same_gradients(state, selective_recurrence(*map(exact, leaves), exact(leaves[3]))[1], leaves)


@pytest.mark.parametrize("B", [(), "constant"])
@pytest.mark.parametrize("without", [[], ["z"], ["initial_states"]], ids=str)
def test_both_ends(code, device, B, without):
    assert_scan_right(code, scan_inputs(device, B=B, without=without))


def test_an_unused_last_state_leaves_the_backward_pass_to_the_extension(code, monkeypatch):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "0")
    monkeypatch.delattr(code.module("ops.selective_scan_fallback"), "bwd")
    inputs = scan_inputs("cpu", seqlen=9, without=["initial_states"])
    u = inputs["u"].requires_grad_()
    out, _ = code.selective_scan_fn(**inputs, return_last_state=True)
    assert_same_gradients(out, selective_recurrence(**{name: exact(t) for name, t in inputs.items()})[0], [u])
