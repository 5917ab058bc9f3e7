"""Mamba-2's layer in float64."""

import torch
import torch.nn.functional as F

from helpers.reference_conv import convolution
from helpers.reference_norm import norm
from helpers.reference_ssd import NO_LIMIT, recurrence


def mamba2_mixer(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    headdim,
    initial_states=None,
    seq_idx=None,
    dt_limit=NO_LIMIT,
    activation="silu",
    rmsnorm_weight=None,
    rmsnorm_eps=1e-6,
    outproj_weight=None,
    outproj_bias=None,
    ngroups=1,
    norm_before_gate=True,
    noise=0.0,
):
    """With the arguments of mamba_split_conv1d_scan_combined. Returns out and the state after each token.

    noise stands for the rounding of the scan's output, relative to its values.
    """
    dim, conv_dim = len(A) * headdim, len(conv1d_weight)
    d_mlp = (zxbcdt.shape[-1] - dim - conv_dim - len(A)) // 2
    z0, x0, z, xBC, dt = zxbcdt.split([d_mlp, d_mlp, dim, conv_dim, len(A)], dim=-1)
    xBC = convolution(xBC, conv1d_weight, conv1d_bias, seq_idx, silu=activation is not None)
    B, C = xBC[..., dim:].unflatten(-1, (2, ngroups, -1)).unbind(2)
    y, states = recurrence(
        xBC[..., :dim].unflatten(-1, (-1, headdim)),
        dt,
        A,
        B,
        C,
        D,
        None,
        dt_bias,
        initial_states,
        seq_idx,
        True,
        dt_limit,
    )
    if noise:
        y = y + noise * y.detach() * torch.randn_like(y)
    if rmsnorm_weight is None:
        y = y.flatten(2) * F.silu(z)
    else:
        y = norm(y.flatten(2), rmsnorm_weight, None, z, rmsnorm_eps, dim // ngroups, norm_before_gate)
    y = torch.cat([F.silu(z0) * x0, y], dim=-1)
    return y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias), states
