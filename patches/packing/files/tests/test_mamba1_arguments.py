"""A wrong shape or dtype for Mamba-1's scan gets an error that names the argument."""

import pytest
import torch
from helpers.layer_code import code_with
from mamba1_testing import scan_inputs

FUSED = {
    "xz": (2, 12, 9),
    "conv1d_weight": (6, 1, 4),
    "conv1d_bias": (6,),
    "x_proj_weight": (8, 6),
    "delta_proj_weight": (6, 2),
    "out_proj_weight": (7, 6),
    "A": (6, 3),
    "D": (6,),
    "delta_bias": (6,),
}


@pytest.fixture(params=["missing", "stand-in"])
def code(request):
    with code_with(request.param) as found:
        yield found


@pytest.fixture
def inputs():
    return scan_inputs("cpu", 2, 6, 9, 3) | {"seq_idx": torch.zeros(2, 9, dtype=torch.int64)}


@pytest.mark.parametrize("name", ["delta", "A", "B", "C", "D", "z", "delta_bias", "initial_states", "seq_idx"])
def test_one_row_where_there_should_be_several(code, inputs, name):
    """PyTorch would broadcast it, and a kernel would read past its end."""
    with pytest.raises(ValueError, match=rf"^{name} has shape \(1,"):
        code.selective_scan_fn(**inputs | {name: inputs[name][:1]})


@pytest.mark.parametrize("name", ["u", "delta", "A", "B", "C", "D", "z", "delta_bias", "initial_states", "seq_idx"])
def test_another_kind_of_number(code, inputs, name):
    dtype = torch.float32 if name == "seq_idx" else torch.int32
    with pytest.raises(TypeError, match=f"^{name} is {dtype}"):
        code.selective_scan_fn(**inputs | {name: inputs[name].to(dtype)})


@pytest.mark.parametrize(
    "wrong, message",
    [
        ({"u": torch.zeros(6, 9)}, "^u has shape"),
        ({"B": torch.zeros(2, 4, 3, 9)}, "^B has 4 groups"),
        ({"C": torch.zeros(2, 9, 3)}, r"^C has shape \(2, 9, 3\), but must be \(batch, dstate, seqlen\)"),
        ({"D": torch.zeros(6, device="meta")}, "^D is on meta"),
        ({"B": None}, "^B is NoneType"),
    ],
)
def test_other_mistakes(code, inputs, wrong, message):
    with pytest.raises((ValueError, TypeError), match=message):
        code.selective_scan_fn(**inputs | wrong)


@pytest.mark.parametrize("name", FUSED)
def test_the_fused_call(code, name):
    inputs = {name: torch.zeros(shape) for name, shape in FUSED.items()}
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        code.mamba_inner_fn(**inputs | {name: inputs[name][None], "out_proj_bias": None})
