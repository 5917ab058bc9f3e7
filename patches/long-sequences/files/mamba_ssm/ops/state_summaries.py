"""What a stretch of tokens does to a scan's state, and to that state's gradient, at far less cost than the scan.

Both scans are linear in the state. With steps dt, and e for the stretch's last token:

    state after     = decay * state before   + sum over t of exp(A (dt[t+1] + ... + dt[e])) dt[t] x[t] B[t]^T
    gradient before = decay * gradient after + sum over t of exp(A (dt[0] + ... + dt[t]))   dy[t] C[t]^T
    decay           = exp(A (dt[0] + ... + dt[e]))

A term is left out if a document begins on its way. Padding takes no step. No gradient flows through a summary.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.ops.triton.block_edges import block_edges
from mamba_ssm.ops.triton.selective_summary import selective_summary
from mamba_ssm.ops.triton.ssd_chunk_state import _chunk_state_fwd
from mamba_ssm.utils.packing import for_each_row

CHUNK = 2048  # Tokens for each program of Mamba-2's kernel
PIECE_NUMEL = 2**24  # Bounds the memory of Mamba-1's sum in PyTorch


class Summary(NamedTuple):
    """In float32. `added` has the state's shape, and `decay` broadcasts to it."""

    added: Tensor
    decay: Tensor

    def after(self, earlier: Summary) -> Summary:
        """Of the two stretches in a row. Where the later one keeps nothing, it does not keep a NaN either."""
        added, decay = (torch.where(self.decay == 0, 0, self.decay * part) for part in earlier)
        return Summary(added.add_(self.added), decay)


@torch.no_grad()
def summarize(
    inputs: dict[str, Any], starts: Tensor | None, padding: Tensor | None, use_kernels: bool, dy: Tensor | None = None
) -> Summary:
    """For the state, or with the gradient dy (batch, seqlen, dim) of the scan's output for the state's gradient.

    `inputs` are the keyword arguments of mamba_chunk_scan_combined without z, or of selective_scan_fn.
    """
    is_mamba1 = "delta" in inputs
    like = inputs["u"].mT if is_mamba1 else inputs["x"]
    counts = torch.ones(like.shape[:2], dtype=torch.bool, device=like.device) if padding is None else ~padding
    if starts is not None:
        document = starts.cumsum(dim=1)
        counts &= document == (document[:, -1:] if dy is None else 0)
    with torch.autocast(like.device.type, enabled=False):
        if is_mamba1:
            added, decay = _mamba1(inputs, counts, dy, use_kernels)
        else:
            added, decay = _mamba2(inputs, counts, dy, use_kernels, packed=starts is not None)
    return Summary(added, decay if starts is None else decay.masked_fill(for_each_row(starts.any(dim=1), decay), 0))


def states_at_edges(summaries: Tensor, width: int, from_the_end: bool, use_kernels: bool) -> Tensor:
    """The state before each block of a row, or the gradient after it: (ranks, blocks of a rank, lines, width).

    A line of `summaries` has `width` values of `added`, and then its decay: one value, or as many.
    The row runs through the ranks' first blocks, and back through their second ones if they have any.
    """
    if use_kernels:
        return block_edges(summaries, width, from_the_end)
    ranks, each = summaries.shape[:2]
    row = [(rank, 0) for rank in range(ranks)] + [(rank, 1) for rank in reversed(range(ranks)) if each == 2]
    row, edges = row[::-1] if from_the_end else row, torch.zeros_like(summaries[..., :width])
    for earlier, later in zip(row, row[1:]):
        added, decay = summaries[earlier].tensor_split([width], dim=-1)
        edges[later] = torch.where(decay == 0, 0, decay * edges[earlier]) + added
    return edges


def _distances(steps: Tensor, to_the_end: bool) -> Tensor:
    """The sum of the steps after each token, or else up to it. Sums begin at that edge, where the terms are largest."""
    return F.pad(steps[..., 1:], (0, 1)).flip(-1).cumsum(-1).flip(-1) if to_the_end else steps.cumsum(-1)


def _mamba2(
    inputs: dict[str, Any], counts: Tensor, dy: Tensor | None, use_kernels: bool, packed: bool
) -> tuple[Tensor, Tensor]:
    A, (_, seqlen, _, headdim) = inputs["A"][:, None], inputs["x"].shape
    dt = inputs["dt"].mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    steps = (
        F.softplus(dt.add_(inputs["dt_bias"][:, None])).clamp_(*inputs["dt_limit"]).masked_fill_(~counts[:, None], 0)
    )
    weights = _distances(steps, to_the_end=dy is None).mul_(A).exp_().mul_(steps if dy is None else counts[:, None])
    x, B = (inputs["x"], inputs["B"]) if dy is None else (dy.unflatten(-1, (-1, headdim)), inputs["C"])
    if packed:  # A weight of 0 would not keep another document's NaN out
        x, B = (torch.where(counts[..., None, None], t, 0) for t in (x, B))
    if use_kernels:
        chunks = F.pad(weights, (0, -seqlen % CHUNK)).unflatten(-1, (-1, CHUNK))
        added = _chunk_state_fwd(B, x, chunks, dA_cumsum=torch.zeros_like(chunks)).sum(dim=1)
    else:
        weighted = (x * weights.mT[..., None]).unflatten(2, (B.shape[2], -1))
        added = torch.einsum("blghp,blgn->bghpn", weighted, B.float()).flatten(1, 2)
    return added, (steps.sum(-1, keepdim=True) * A).exp()[..., None]


def _mamba1(inputs: dict[str, Any], counts: Tensor, dy: Tensor | None, use_kernels: bool) -> tuple[Tensor, Tensor]:
    A, delta, bias = inputs["A"], inputs["delta"], inputs["delta_bias"]
    x, B, z = (inputs["u"], inputs["B"], None) if dy is None else (dy.mT, inputs["C"], inputs["z"])
    if use_kernels:
        return selective_summary(x, delta, bias, A, B, z, counts)
    steps = F.softplus(delta.float() + (0 if bias is None else bias[:, None])).masked_fill_(~counts[:, None], 0)
    x, B = (torch.where(counts[:, None], t, 0) for t in (x * (steps if z is None else F.silu(z.float())), B))
    length = max(PIECE_NUMEL // (len(x) * A.numel()), 1)
    added = A.new_zeros(len(x), *A.shape)
    for x_part, distance, B_part in zip(*(t.split(length, -1) for t in (x, _distances(steps, z is None), B))):
        added += (x_part[:, :, None] * (distance[:, :, None] * A[..., None]).exp() * B_part[:, None]).sum(-1)
    return added, (steps.sum(-1, keepdim=True) * A).exp()
