"""Mamba-2's scan in float64, token by token."""

import math

import torch
import torch.nn.functional as F

from helpers.document_edges import document_starts

NO_LIMIT = (0.0, math.inf)


def recurrence(
    x,
    dt,
    A,
    B,
    C,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    dt_softplus=False,
    dt_limit=NO_LIMIT,
):
    """Mamba-2's scan, with the arguments of mamba_chunk_scan_combined. Returns out and the state after each token."""
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    dt = dt if seq_idx is None else dt * (seq_idx >= 0)[..., None]
    decay = (dt * A).exp()
    decay = decay if seq_idx is None else decay * ~document_starts(seq_idx)[..., None]
    B, C = [t.repeat_interleave(x.shape[2] // t.shape[2], dim=2) for t in (B, C)]
    state, states, out = 0 if initial_states is None else initial_states, [], []
    for decay_t, x_t, B_t, C_t in zip(
        *[t.unbind(1) for t in (decay[..., None, None], (x * dt[..., None])[..., None], B[..., None, :], C[..., None])]
    ):
        state = state * decay_t + x_t * B_t
        states.append(state)
        out.append(state @ C_t)
    out = torch.stack(out, dim=1)[..., 0]
    out = out if D is None else out + x * D.reshape(len(A), -1)
    return out if z is None else out * F.silu(z), states
