"""fwd and bwd of the selective_scan_cuda extension in PyTorch, for the calls that no kernel serves.

The sequence is taken in segments, each by a parallel scan. One state is kept for each chunk of tokens, and the
backward pass computes a segment again from the state before it. So, unlike selective_scan_ref, it has no loop over
tokens, and never holds a state for every token.

It differs from the extension in these ways:
    states   is (nchunks + 1, batch, dstate, dim): the state before each chunk, and the last one.
    out      from before the gate is not kept for the backward pass. With z, it is None.
    marks    (batch, seqlen) has 1 where a document starts, and 2 for padding, through which the state passes.
    initial_states, dstate   are (batch, dim, dstate). bwd finds the last state's gradient in dstate, and leaves that
             of the first there.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
SEGMENT_NUMEL = 2**25  # Of the states of a segment's tokens


def before_extension(device: torch.device) -> bool:
    return False


def new_like(t: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """With contiguous tokens, and the other axes in t's order, which spares the callers a transposition."""
    batch, dim, seqlen = t.shape
    strides = (seqlen, batch * seqlen, 1) if t.stride(0) < t.stride(1) else (dim * seqlen, seqlen, 1)
    return t.new_empty_strided(t.shape, strides, dtype=dtype)


def first_states(u: Tensor, A: Tensor, initial_states: Tensor | None) -> Tensor:
    """Room for the states, with the first filled in."""
    batch, dim, seqlen = u.shape
    states = u.new_empty((seqlen + CHUNK - 1) // CHUNK + 1, batch, A.shape[1], dim, dtype=state_dtype(u, A))
    states[0] = 0 if initial_states is None else initial_states.mT
    return states


def state_dtype(u: Tensor, A: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(u.dtype, A.dtype), torch.float32)


def _decayed(decay: Tensor, h: Tensor, packed: bool) -> Tensor:
    """A decay of zero drops a NaN too, which so stays in its document."""
    return (decay * h).masked_fill_(decay == 0, 0) if packed else decay * h


def _scan_(decay: Tensor, h: Tensor, packed: bool) -> Tensor:
    """h[t] += decay[t] * h[t - 1] for t = 1, 2, ..., in place. Pairs of steps make a scan that is half as long."""
    if len(h) > 1:
        earlier, later = decay[:-1:2], decay[1::2]
        h[1::2] += _decayed(later, h[:-1:2], packed)
        both = _decayed(later, earlier, packed)
        _scan_(both.masked_fill_(earlier == 0, 0) if packed else both, h[1::2], packed)
        h[2::2] += _decayed(decay[2::2], h[1:-1:2], packed)
    return h


class _Recurrence(torch.autograd.Function):
    """The states h[t] = decay[t] * h[t - 1] + inputs[t], from h[-1] = first."""

    @staticmethod
    def forward(ctx: Any, decay: Tensor, inputs: Tensor, first: Tensor, packed: bool) -> Tensor:
        h = inputs.to(first.dtype, copy=True)
        h[0] += _decayed(decay[0], first, packed)
        ctx.save_for_backward(decay, _scan_(decay, h, packed), first)
        ctx.packed = packed
        return h

    @staticmethod
    def backward(ctx: Any, dh: Tensor) -> tuple[Tensor | None, ...]:
        decay, h, first = ctx.saved_tensors
        dinputs = _scan_(decay.conj().flip(0).roll(1, 0), dh.flip(0), ctx.packed).flip(0)
        dfirst = _decayed(decay[0].conj(), dinputs[0], ctx.packed)
        return dinputs * torch.cat([first[None], h[:-1]]).conj(), dinputs, dfirst, None


def _widened(t: Tensor) -> Tensor:
    return t.to(torch.promote_types(t.dtype, torch.float32))


def _by_token(t: Tensor) -> Tensor:
    return _widened(t).movedim(-1, 0).contiguous()


def _times(t: Tensor, M: Tensor, is_complex: bool) -> Tensor:
    """t (tokens, batch, dim, dstate or 1) times B or C, which is (dim, dstate) or (batch, [groups,] dstate, tokens)."""
    if M.dim() == 2:
        return t * M
    M = M[:, None] if M.dim() == 3 else M
    if is_complex:
        M = torch.view_as_complex(_widened(M).unflatten(-1, (-1, 2)).contiguous())
    return (t.unflatten(2, (M.shape[1], t.shape[2] // M.shape[1])) * _by_token(M)[:, :, :, None]).flatten(2, 3)


def _segment(state: Tensor, inputs: list[Any], delta_softplus: bool, marks: Tensor | None) -> tuple[Tensor, Tensor]:
    """The state after each of the segment's tokens, and its output."""
    u, delta, A, B, C, D, z, delta_bias = inputs
    u, step = _by_token(u), _by_token(delta)
    if delta_bias is not None:
        step = step + delta_bias
    if delta_softplus:
        step = F.softplus(step)
    if marks is not None:
        step = step.masked_fill(marks.T[..., None] > 1, 0)
    decay = torch.exp(step[..., None] * A).to(state.dtype)
    if marks is not None:
        decay = decay.masked_fill(marks.T[..., None, None] == 1, 0)
    fed = _times((step * u)[..., None], B, A.is_complex()).to(state.dtype)
    if marks is not None:  # A step of 0 would not keep a NaN out of the state
        fed = fed.masked_fill(marks.T[..., None, None] > 1, 0)
    h = _Recurrence.apply(decay, fed, state, marks is not None)
    out = _times(h, C, A.is_complex()).sum(-1)
    if A.is_complex():
        out = 2 * out.real
    if D is not None:
        out = out + u * D
    out = out.movedim(0, -1)
    return h, out if z is None else out * F.silu(_widened(z))


def _segments(u: Tensor, A: Tensor) -> list[slice]:
    batch, _, seqlen = u.shape
    length = max(SEGMENT_NUMEL // max(batch * A.numel() * CHUNK, 1), 1) * CHUNK
    return [slice(start, start + length) for start in range(0, seqlen, length)]


def part(t: Any, tokens: slice, seqlen: int) -> Any:
    """What these tokens have of t. That is all of a parameter; a complex B or C has two numbers a token."""
    if t is None or t.dim() < 3:
        return t
    per_token = t.shape[-1] // seqlen
    return t[..., per_token * tokens.start : per_token * tokens.stop]


@torch._disable_dynamo  # torch.compile would unroll the loops
def fwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, delta_softplus: bool, initial_states: Tensor | None = None, marks: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    out, states = new_like(delta if z is None else z, u.dtype), first_states(u, A, initial_states)
    for tokens in _segments(u, A):
        inputs, chunk = (
            [part(t, tokens, u.shape[2]) for t in (u, delta, A, B, C, D, z, delta_bias)],
            tokens.start // CHUNK,
        )
        h, out[..., tokens] = _segment(
            states[chunk].mT, inputs, delta_softplus, None if marks is None else marks[:, tokens]
        )
        ends = torch.cat([h[CHUNK - 1 : -1 : CHUNK], h[-1:]])
        states[chunk + 1 : chunk + 1 + len(ends)] = ends.mT
    return [out, states] if z is None else [None, states, out]


@torch._disable_dynamo
def bwd(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, dout: Tensor, states: Tensor, out: None, dz: Tensor | None, delta_softplus: bool,
    recompute_out_z: bool, dstate: Tensor | None = None, marks: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    seqlen, inputs = u.shape[2], (u, delta, A, B, C, D, z, delta_bias)
    grads: list[Any] = [t if t is None else torch.zeros_like(t if t.dim() >= 3 else _widened(t)) for t in inputs]
    if dz is not None:
        grads[6] = dz.zero_()
    out_z = new_like(delta, u.dtype) if recompute_out_z else None
    dstate = torch.zeros_like(states[0].mT) if dstate is None else dstate
    for tokens in reversed(_segments(u, A)):
        parts = [states[tokens.start // CHUNK].mT, *(part(t, tokens, seqlen) for t in inputs)]
        leaves: list[Any] = [t if t is None else _widened(t).detach().requires_grad_() for t in parts]
        with torch.enable_grad():
            h, y = _segment(leaves[0], leaves[1:], delta_softplus, None if marks is None else marks[:, tokens])
            results = h[-1], y
        dfirst, *part_grads = torch.autograd.grad(
            results, [t for t in leaves if t is not None], (dstate, dout[..., tokens].to(y.dtype))
        )
        dstate.copy_(dfirst)
        for grad, part_grad in zip([t for t in grads if t is not None], part_grads):
            part(grad, tokens, seqlen).add_(part_grad)
        if out_z is not None:
            out_z[..., tokens] = y.detach()
    du, ddelta, dA, dB, dC, dD, dz, ddelta_bias = [
        t if t is None else grad.to(t.dtype) for t, grad in zip(inputs, grads)
    ]
    return [du, ddelta, dA, dB, dC, dD, ddelta_bias, *(t for t in (dz, out_z) if t is not None)]
