"""Mamba-1's layer in float64."""

import torch.nn.functional as F

from helpers.reference_conv import convolution
from helpers.reference_norm import norm
from helpers.reference_scan import selective_recurrence


def mamba1_mixer(
    xz,
    conv1d_weight,
    conv1d_bias,
    x_proj_weight,
    delta_proj_weight,
    out_proj_weight,
    out_proj_bias,
    A,
    B=None,
    C=None,
    D=None,
    delta_bias=None,
    B_proj_bias=None,
    C_proj_bias=None,
    delta_softplus=True,
    b_rms_weight=None,
    c_rms_weight=None,
    dt_rms_weight=None,
    b_c_dt_rms_eps=1e-6,
    seq_idx=None,
):
    """With the arguments of mamba_inner_fn."""

    def finished(t, bias, rms_weight):
        t = t if bias is None else t + bias
        return (t if rms_weight is None else norm(t, rms_weight, eps=b_c_dt_rms_eps)).mT

    def interleaved(t):
        return t.unflatten(1, (-1, 2)).mT.flatten(2) if A.is_complex() else t

    x, z = xz.chunk(2, dim=1)
    x = convolution(x.mT, conv1d_weight[:, 0], conv1d_bias, seq_idx)
    rank, dstate = delta_proj_weight.shape[1], A.shape[1] * (2 if A.is_complex() else 1)
    projected = F.linear(x, x_proj_weight)
    delta = finished(F.linear(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    B = interleaved(finished(projected[..., rank : rank + dstate], B_proj_bias, b_rms_weight)) if B is None else B
    C = interleaved(finished(projected[..., -dstate:], C_proj_bias, c_rms_weight)) if C is None else C
    y, _ = selective_recurrence(x.mT, delta, A, B, C, D, z, delta_bias, delta_softplus, seq_idx=seq_idx)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)
