"""causal-conv1d and selective_scan_cuda without a GPU. They refuse what the real packages refuse."""

import torch
import torch.nn.functional as F

from helpers.closeness import exact
from helpers.importing import module
from helpers.reference_conv import convolution
from helpers.reference_scan import selective_recurrence


def _gradients(function, inputs, dout):
    with torch.enable_grad():
        leaves = [t if t is None else exact(t.detach()).requires_grad_() for t in inputs]
        found = iter(torch.autograd.grad(function(*leaves), [t for t in leaves if t is not None], exact(dout)))
    return [t if t is None else next(found).to(t.dtype) for t in inputs]


def _check_conv(x, weight, seq_idx):
    channel_last = x.stride(1) == 1 and x.stride(2) > 1
    assert 1 in x.stride()[1:] and 2 <= weight.shape[1] <= 4
    assert not channel_last or x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0, "not a multiple of 8"
    assert seq_idx is None or (channel_last and seq_idx.dtype == torch.int32 and seq_idx.is_contiguous())
    if seq_idx is not None:  # The real kernel joins equal numbers even across another document
        for back in range(2, weight.shape[1]):
            same = (seq_idx[:, back:] == seq_idx[:, :-back]) & (seq_idx[:, back:] >= 0)
            between = seq_idx[:, 1 : 1 - back]
            assert ((seq_idx[:, back:] == between) | (between < 0))[same].all(), "two documents with one number"


def _conv_fwd(x, weight, bias, seq_idx, initial_states, final_states_out, silu):
    assert initial_states is final_states_out is None
    _check_conv(x, weight, seq_idx)
    return torch.empty_like(x).copy_(convolution(exact(x).mT, exact(weight), exact(bias), seq_idx, silu).mT)


def _conv_bwd(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, return_dinitial_states, silu):
    _check_conv(x, weight, seq_idx)
    dx = torch.empty_like(x) if dx is None else dx
    assert dx.stride(1 if x.stride(1) == 1 and x.stride(2) > 1 else 2) == 1
    # The real kernel knows padding only in the forward pass, and here takes it for documents
    parts = [None] if seq_idx is None else [seq_idx, ~seq_idx]
    grads = _gradients(
        lambda x, *rest: sum(convolution(x.mT, *rest, part, silu).mT for part in parts), (x, weight, bias), dout
    )
    return dx.copy_(grads[0]), *grads[1:], None


def _conv_fn(x, weight, bias=None, seq_idx=None, *, activation=None):
    _check_conv(x if 1 in x.stride()[1:] else x.contiguous(), weight, seq_idx)
    return convolution(exact(x).mT, exact(weight), exact(bias), seq_idx, activation is not None).mT.to(x.dtype)


def _conv_update(x, conv_state, weight, bias=None, activation=None):
    assert conv_state.dtype == x.dtype and len(conv_state) == len(x) and 2 <= weight.shape[1] <= 4
    conv_state.copy_(torch.cat([conv_state[..., 1:], x[..., None]], dim=-1))
    return convolution(exact(conv_state).mT, exact(weight), exact(bias), silu=activation is not None)[:, -1].to(x.dtype)


def _conv_varlen_states(x, cu_seqlens, state_len):
    return torch.stack([F.pad(part.T, (state_len, 0))[:, -state_len:] for part in x.split(cu_seqlens.diff().tolist())])


def _scan_fwd(u, delta, A, B, C, D, z, delta_bias, delta_softplus):
    assert all(t is None or t.stride(-1) == 1 or t.shape[-1] == 1 for t in (u, delta, D, z, delta_bias))
    assert all(t.dim() == 2 or (t.dim() == 4 and t.dtype == u.dtype) for t in (B, C)) and delta.dtype == u.dtype
    assert C.dim() == 2 or C.shape[1] == (B.shape[1] if B.dim() == 4 else 1), "C must have B's groups"
    out, state = selective_recurrence(*map(exact, (u, delta, A, B, C, D, None, delta_bias)), delta_softplus)
    state = state / B if B.dim() == 2 else state  # The real kernel leaves a constant B out of its states
    results = [out.to(u.dtype), state.to(A.dtype).repeat_interleave(2, dim=-1)[:, :, None]]
    return results if z is None else [*results, (out * F.silu(exact(z))).to(u.dtype)]


def _scan_bwd(u, delta, A, B, C, D, z, delta_bias, dout, x, out, dz, delta_softplus, recompute_out_z):
    assert not A.is_complex() or all(t.dim() == 2 or t.shape[1] == 1 for t in (B, C)), "it would write out of bounds"
    grads = _gradients(
        lambda *t: selective_recurrence(*t, delta_softplus)[0], (u, delta, A, B, C, D, z, delta_bias), dout
    )
    z_grad = grads.pop(6)
    if z is not None:
        grads.append(z_grad if dz is None else dz.copy_(z_grad))
    return [*grads, (exact(out) * F.silu(exact(z))).to(u.dtype)] if recompute_out_z else grads


STAND_INS = {
    name: module(name, **contents)
    for name, contents in {
        "causal_conv1d": {"__version__": "1.7.0", "causal_conv1d_fn": _conv_fn, "causal_conv1d_update": _conv_update},
        "causal_conv1d.causal_conv1d_varlen": {"causal_conv1d_varlen_states": _conv_varlen_states},
        "causal_conv1d.cpp_functions": {
            "causal_conv1d_fwd_function": _conv_fwd,
            "causal_conv1d_bwd_function": _conv_bwd,
            "causal_conv1d_update_function": None,
        },
        "causal_conv1d_cuda": {"causal_conv1d_fwd": _conv_fwd, "causal_conv1d_bwd": _conv_bwd},
        "selective_scan_cuda": {"fwd": _scan_fwd, "bwd": _scan_bwd},
    }.items()
}
