"""selective_scan_fn with a delta_bias that is not contiguous."""

import torch
from helpers.closeness import assert_close


def test_strided_bias(code, device):
    u, A, bias = torch.rand(1, 4, 3, device=device), -torch.rand(4, 2, device=device), torch.rand(8, device=device)[::2]
    assert_close(*[code.selective_scan_fn(u, u, A, A, A, delta_bias=t) for t in (bias, bias.contiguous())])
