"""The last state of selective_scan_fn, where B is the same for all tokens."""

import pytest
import torch
from helpers.closeness import assert_close, exact
from helpers.layer_code import code_with
from helpers.reference_scan import selective_recurrence


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_constant_B(device, dtype):
    torch.manual_seed(0)
    u, delta = torch.rand(2, 2, 4, 9, device=device)
    A, B, C = torch.rand(3, 4, 5, device=device, dtype=dtype) - 1
    with code_with("installed" if device == "cuda" else "stand-in") as code:
        results = code.selective_scan_fn(u, delta, A, B, C, return_last_state=True)
    for got, expected in zip(results, selective_recurrence(*map(exact, (u, delta, A, B, C)))):
        assert_close(got, expected)
