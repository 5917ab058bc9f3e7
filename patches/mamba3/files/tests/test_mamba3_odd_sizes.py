"""Heads, states and chunks whose sizes are no power of two."""

import pytest
import torch
from mamba3_testing import KERNELS, assert_close, assert_scan_right, scan_inputs, siso

pytest_plugins = ["mamba3_testing"]


def test_a_packed_row_with_an_odd_state(mamba3_kernels):
    assert_scan_right(scan_inputs(state=24, heads=1, seqlen=36, edges=[0, 17, 36], initial=True))


def test_an_odd_head_an_odd_number_of_angles_and_an_odd_chunk(mamba3_kernels):
    assert_scan_right(scan_inputs(width=12, angles=3, seqlen=5, initial=True), chunk_size=12)


@torch.no_grad()
def test_the_step_agrees(mamba3_kernels):
    inputs = scan_inputs(seqlen=1, width=12, state=24, angles=3, initial=True)
    out, *states = siso(**inputs, chunk_size=16, return_final_states=True)
    inputs |= {name: inputs[name][:, 0] for name in ("Q", "K", "V", "Z", "Angles")}
    inputs |= {name: inputs[name][..., 0] for name in ("ADT", "DT", "Trap")}
    stepped, new_states = KERNELS["mamba3_siso_step"].mamba3_siso_step(**inputs)
    assert stepped.shape == out[:, 0].shape
    for got, expected in zip(new_states[1:], states[1:]):
        assert_close(got, expected.cpu().float())


def test_padding_hides_no_wrong_shape(mamba3_kernels):
    inputs = scan_inputs(state=24)
    with pytest.raises(ValueError, match="K_bias"):
        siso(**inputs | {"K_bias": inputs["K_bias"][:, :20]})
