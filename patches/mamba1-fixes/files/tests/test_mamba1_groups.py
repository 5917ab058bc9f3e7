"""selective_scan_fn with a C whose groups are not B's, which the extension refuses."""

import pytest
import torch
from layer_testing import assert_same_gradients, code_with, exact, selective_recurrence


@pytest.mark.parametrize("B_shape", [(4, 5), (2, 5, 9), (2, 4, 5, 9)], ids=str)
def test_two_groups_in_C(device, B_shape):
    torch.manual_seed(0)
    leaves = [torch.rand(shape, device=device) for shape in [(2, 4, 9), (2, 4, 9), (4, 5), B_shape, (2, 2, 5, 9)]]
    leaves[2].neg_()
    with code_with("installed" if device == "cuda" else "stand-in") as code:
        got = code.selective_scan_fn(*[t.requires_grad_() for t in leaves])
        assert_same_gradients(got, selective_recurrence(*map(exact, leaves))[0], leaves)
