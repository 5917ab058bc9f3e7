"""The scan's usual call as one plan for each pass. test_ssd_fast.py has the kernels' own tests."""

import importlib

import pytest
import torch
from helpers.equality import assert_equal
from test_ssd_fast import assert_right, problem, results, scan_of

pytestmark = pytest.mark.filterwarnings("error:MAMBA_FAST_SCAN", "error:With Triton")


@pytest.fixture
def usual(code, monkeypatch):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "1")
    return importlib.import_module("mamba_ssm.ops.triton.ssd_fast_usual")


def packed(device):
    leaves, others = problem(device, 9, batch=2)
    seq_idx = torch.tensor([[-1, 7, 7, -1, 7, 3, 7, 7, -1], [0] * 9], device=device)
    return leaves | {"initial_states": torch.randn(2, 1, 16, 16, device=device)}, others | {"seq_idx": seq_idx}


def refuse(usual):
    def call(**arguments):
        raise usual.NotServed

    return call


@pytest.mark.parametrize("refused", ["_forward", "_backward"])
def test_it_gives_the_bits_of_the_other_path(device, code, usual, monkeypatch, refused):
    call = scan_of(code), *packed(device)
    found = results(*call)
    assert found[0].grad_fn.name() == "OnePlanFnBackward"
    monkeypatch.setattr(usual, refused, refuse(usual))
    assert_equal(found, results(*call))


@pytest.mark.parametrize("name", ["x", "B", "initial_states"])
def test_another_layout_is_right(device, code, usual, name):
    leaves, others = packed(device)
    assert_right(code, leaves | {name: leaves[name].repeat_interleave(2, -1)[..., ::2]}, others)


@pytest.mark.parametrize("name", ["dt", "A", "B", "C", "D", "initial_states"])
def test_a_wrong_shape_is_refused(device, code, usual, name):
    leaves, others = packed(device)
    with pytest.raises(AssertionError):
        scan_of(code)(**leaves | {name: torch.cat([leaves[name]] * 2)}, **others)
