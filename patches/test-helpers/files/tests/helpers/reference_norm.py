"""The gated norm in float64."""

import torch.nn.functional as F


def norm(x, weight, bias=None, z=None, eps=1e-6, group_size=None, norm_before_gate=True, is_rms_norm=True):
    gate = 1 if z is None else F.silu(z)
    x = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    x = x if is_rms_norm else x - x.mean(-1, keepdim=True)
    x = (x / (x.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2) * weight
    x = x if bias is None else x + bias
    return x * gate if norm_before_gate else x
