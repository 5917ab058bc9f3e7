"""Mamba-1's scan in float64, token by token."""

import torch
import torch.nn.functional as F

from helpers.document_edges import document_starts


def selective_recurrence(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, initial_states=None, seq_idx=None
):
    """Mamba-1's scan, with the arguments of selective_scan_fn. Returns out and the last state."""
    _batch, dim, seqlen = u.shape

    def per_token(t):
        if t.dim() == 2:
            return [t] * seqlen
        t = torch.complex(t[..., 0::2], t[..., 1::2]) if A.is_complex() else t
        t = t[:, None] if t.dim() == 3 else t
        return t.repeat_interleave(dim // t.shape[1], dim=1).unbind(-1)

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    if seq_idx is not None:
        delta, starts = delta * (seq_idx >= 0)[:, None], document_starts(seq_idx)
    state, out = 0 if initial_states is None else initial_states, []
    for t, (u_t, delta_t, B_t, C_t) in enumerate(
        zip(u[:, :, None].unbind(-1), delta[:, :, None].unbind(-1), per_token(B), per_token(C))
    ):
        state = state if seq_idx is None else state * ~starts[:, t, None, None]
        state = state * (delta_t * A).exp() + delta_t * u_t * B_t
        out.append((state * C_t).sum(-1))
    out = torch.stack(out, dim=-1)
    out = 2 * out.real if A.is_complex() else out
    out = out if D is None else out + u * D[:, None]
    return out if z is None else out * F.silu(z), state
