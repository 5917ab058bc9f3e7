"""fwd and bwd of the selective_scan_cuda extension in PyTorch, for where that was not built.

The sequence is taken in segments, each by a parallel scan. Only the state at the end of each segment is kept,
and the backward pass computes a segment again from the state before it. So, unlike selective_scan_ref, it has
no loop over tokens, and never holds a state for every token.
"""

import sys

import torch
import torch.nn.functional as F

from mamba_ssm.utils.warn_once import warn_once

SEGMENT_NUMEL = 2**25  # Of the states of a segment's tokens
MIN_SEGMENT = 32


def warn(reason, advice=""):
    warn_once(f"{reason}, so mamba_ssm runs Mamba-1's scan in PyTorch, which is slower. {advice}")


def _scan_(decay, h):
    """h[t] += decay[t] * h[t - 1] for t = 1, 2, ..., in place. Pairs of steps make a scan that is half as long."""
    if len(h) > 1:
        h[1::2].addcmul_(decay[1::2], h[:-1:2])
        _scan_(decay[1::2] * decay[:-1:2], h[1::2])
        h[2::2].addcmul_(decay[2::2], h[1:-1:2])
    return h


class _Recurrence(torch.autograd.Function):
    """The states h[t] = decay[t] * h[t - 1] + inputs[t], from h[-1] = first."""

    @staticmethod
    def forward(ctx, decay, inputs, first):
        h = inputs.clone()
        h[0] += decay[0] * first
        ctx.save_for_backward(decay, _scan_(decay, h), first)
        return h

    @staticmethod
    def backward(ctx, dh):
        decay, h, first = ctx.saved_tensors
        dinputs = _scan_(decay.conj().flip(0).roll(1, 0), dh.flip(0)).flip(0)
        return dinputs * torch.cat([first[None], h[:-1]]).conj(), dinputs, dinputs[0] * decay[0].conj()


def _widened(t):
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _by_token(t):
    return _widened(t).movedim(-1, 0).contiguous()


def _times(t, M, is_complex):
    """t (tokens, batch, dim, dstate or 1) times B or C, which is (dim, dstate) or (batch, groups, dstate, tokens)."""
    if M.dim() == 2:
        return t * M
    if is_complex:
        M = torch.view_as_complex(_widened(M).unflatten(-1, (-1, 2)).contiguous())
    return (t.unflatten(2, (M.shape[1], -1)) * _by_token(M)[:, :, :, None]).flatten(2, 3)


def _segment(state, u, delta, A, B, C, D, z, delta_bias, delta_softplus):
    """The segment's last state, its output before the gate, and after it."""
    u, delta = _by_token(u), _by_token(delta)
    if delta_bias is not None:
        delta = delta + delta_bias
    if delta_softplus:
        delta = F.softplus(delta)
    # As in the extension, a constant B stays out of the states
    inputs = _times((delta * u)[..., None], torch.ones_like(B) if B.dim() == 2 else B, A.is_complex())
    h = _Recurrence.apply(torch.exp(delta[..., None] * A), inputs, state)
    out = _times(h * B if B.dim() == 2 else h, C, A.is_complex()).sum(-1)
    if A.is_complex():
        out = 2 * out.real
    if D is not None:
        out = out + u * D
    out = out.movedim(0, -1)
    return h[-1], out, out if z is None else out * F.silu(_widened(z))


def _segments(u, A):
    batch, _, seqlen = u.shape
    length = max(SEGMENT_NUMEL // max(batch * A.numel(), 1), MIN_SEGMENT)
    return [(start, start + length) for start in range(0, seqlen, length)]


def _part(t, segment, seqlen):
    """What the segment has of t. That is all of a parameter; a complex B or C has two numbers a token."""
    if t is None or t.dim() < 3:
        return t
    per_token = t.shape[-1] // seqlen
    return t[..., per_token * segment[0] : per_token * segment[1]]


@torch._disable_dynamo  # torch.compile would unroll the loops
def fwd(u, delta, A, B, C, D, z, delta_bias, delta_softplus):
    if sys.modules.get("selective_scan_cuda") is None:  # Otherwise the caller has given its reason
        advice = "To get its kernels, build this version of mamba_ssm with its CUDA extension."
        warn("selective_scan_cuda cannot be imported", advice)
    (batch, dim, seqlen), segments = u.shape, _segments(u, A)
    assert delta.shape == u.shape and (z is None or z.shape == u.shape)
    assert all(M.dim() == 2 or M.shape[-1] == seqlen * (2 if A.is_complex() else 1) for M in (B, C))
    out, out_z = torch.empty_like(delta), torch.empty_like(z) if z is not None else None
    state = _widened(A).new_zeros(batch, *A.shape)
    states = state.new_zeros(batch, dim, len(segments), 2 * A.shape[1])  # The extension's layout: odd places hold them
    for i, segment in enumerate(segments):
        inputs = [_part(t, segment, seqlen) for t in (u, delta, A, B, C, D, z, delta_bias)]
        state, y, y_z = _segment(state, *inputs, delta_softplus)
        states[:, :, i, 1::2] = state
        _part(out, segment, seqlen).copy_(y)
        if z is not None:
            _part(out_z, segment, seqlen).copy_(y_z)
    return [out, states] if z is None else [out, states, out_z]


@torch._disable_dynamo
def bwd(u, delta, A, B, C, D, z, delta_bias, dout, states, out, dz, delta_softplus, recompute_out_z):
    seqlen, inputs = u.shape[-1], (u, delta, A, B, C, D, z, delta_bias)
    grads = [t if t is None else torch.zeros_like(t if t.dim() >= 3 else _widened(t)) for t in inputs]
    if dz is not None:
        grads[6] = dz.zero_()
    out_z = torch.empty_like(out) if recompute_out_z else None
    zeros = dstate = torch.zeros_like(states[:, :, 0, 1::2])
    for i, segment in reversed(list(enumerate(_segments(u, A)))):
        parts = [states[:, :, i - 1, 1::2] if i else zeros, *(_part(t, segment, seqlen) for t in inputs)]
        leaves = [t if t is None else _widened(t).detach().requires_grad_() for t in parts]
        with torch.enable_grad():
            state, _, y_z = _segment(*leaves, delta_softplus)
        dstate, *part_grads = torch.autograd.grad(
            (state, y_z), [t for t in leaves if t is not None], (dstate, _part(dout, segment, seqlen).to(y_z.dtype))
        )
        for grad, part_grad in zip([t for t in grads if t is not None], part_grads):
            _part(grad, segment, seqlen).add_(part_grad)
        if recompute_out_z:
            _part(out_z, segment, seqlen).copy_(y_z)
    du, ddelta, dA, dB, dC, dD, dz, ddelta_bias = [
        t if t is None else grad.to(t.dtype) for t, grad in zip(inputs, grads)
    ]
    return [du, ddelta, dA, dB, dC, dD, ddelta_bias, *(t for t in (dz, out_z) if t is not None)]
