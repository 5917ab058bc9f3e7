"""A Mamba-1 or Mamba-2 layer over a stretch of a row's tokens, from the states before it to those after it.

Nothing is changed in place that a caller can see, and gradients flow through the states at both ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba_ssm.utils.documents import document_starts
from mamba_ssm.utils.packing import for_each_row
from mamba_ssm.utils.stages import Stages
from mamba_ssm.utils.submodules import is_plain


class Marks(NamedTuple):
    """What the whole row says of each token. Unlike seq_idx, any slice of these has its meaning by itself."""

    starts: Tensor | None = None  # True where a document follows another
    padding: Tensor | None = None  # True where seq_idx is negative. Given together with `starts`
    real: Tensor | None = None  # transformers' attention_mask: 0 where a token counts as zeros

    @staticmethod
    def of(seq_idx: Tensor | None, real: Tensor | None = None) -> Marks:
        return Marks(real=real) if seq_idx is None else Marks(document_starts(seq_idx >= 0, seq_idx), seq_idx < 0, real)

    def map(self, function: Callable[[Tensor], Tensor]) -> Marks:
        return Marks(*(None if marks is None else function(marks) for marks in self))

    def at(self, tokens: slice) -> Marks:
        return self.map(lambda marks: marks[:, tokens])

    def seq_idx(self, earlier_tokens: int = 0) -> Tensor | None:
        """Number 0 is the document that was under way before the stretch."""
        if self.starts is None or self.padding is None:
            return None
        return F.pad(self.starts.cumsum(dim=1, dtype=torch.int32).masked_fill(self.padding, -1), (earlier_tokens, 0))

    def inherited(self, state: Tensor) -> Tensor:
        """The state, but zeros in each row whose first real token begins a document."""
        if self.starts is None or self.padding is None:
            return state
        ended = (self.starts & ((~self.padding).cumsum(dim=1) == 1)).any(dim=1)
        return state.masked_fill(for_each_row(ended, state), 0)

    def masked(self, x: Tensor) -> Tensor:
        return x if self.real is None else torch.where(self.real[..., None] != 0, x, 0)


class States(NamedTuple):
    """None stands for zeros."""

    conv: Tensor | None = None  # The convolution's last inputs: (batch, width - 1, channels)
    scan: Tensor | None = None


def run_stretch(stages: Stages, u: Tensor, marks: Marks, before: States) -> tuple[Tensor, States]:
    gate, inputs, conv_state = up_to_scan(stages, u, marks, lambda _: before.conv)
    y, scan_state = scan(stages, inputs, marks, before.scan)
    return stages.finish(y, gate), States(conv_state, scan_state)


def up_to_scan(
    stages: Stages, u: Tensor, marks: Marks, conv_state: Callable[[Tensor], Tensor | None]
) -> tuple[Tensor, dict[str, Any], Tensor]:
    """The gate, the scan's arguments, and the convolution's state after the stretch.

    `conv_state` gives the state before it. It gets the stretch's own last inputs, to trade with its neighbours.
    """
    reach = stages.conv_width - 1
    gate, x, dt = stages.project(u, marks.real)
    x, first, last = with_ends(marks.masked(x), reach)
    earlier = conv_state(last)
    after = conv_state_after(earlier, last, marks, reach)

    def convolved(tokens: Tensor, after_earlier: bool) -> Tensor:
        count = reach if after_earlier else 0
        seq_idx = marks.at(slice(tokens.shape[1])).seq_idx(count)
        if earlier is not None and after_earlier:
            tokens = torch.cat([earlier, tokens], dim=1)
        return stages.convolve(tokens, None, seq_idx)[:, count:]

    if earlier is None or reach == 0:
        x = convolved(x, after_earlier=False)
    elif is_plain(stages.layer.conv1d, nn.Conv1d) and stages.has_kernels(x):  # Saves two copies of x
        x = _ReplaceFirst.apply(convolved(x, after_earlier=False), convolved(first, after_earlier=True))
    else:
        x = convolved(x, after_earlier=True)
    return gate, stages.scan_inputs(gate, marks.masked(x), dt), after


def scan(stages: Stages, inputs: dict[str, Any], marks: Marks, state: Tensor | None) -> tuple[Tensor, Tensor]:
    y, state = stages.scan(inputs, marks.seq_idx(), None if state is None else marks.inherited(state))
    assert state is not None
    return y, state


def conv_state_after(earlier: Tensor | None, last: Tensor, marks: Marks, reach: int) -> Tensor:
    """Of the earlier state and a stretch's last inputs, those that the next token may see."""
    count = last.shape[1]
    tokens = F.pad(last, (0, 0, reach, 0)) if earlier is None else torch.cat([earlier, last], dim=1)
    seq_idx = marks.at(slice(-count, None)).seq_idx(reach) if count else None
    if seq_idx is not None:
        tokens = torch.where((seq_idx == seq_idx.amax(dim=1, keepdim=True))[..., None], tokens, 0)
    return tokens[:, count:]


def with_ends(x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """x, and copies of its first and last tokens. What uses this x must give it a gradient that nothing else holds."""
    return _WithEnds.apply(x, min(count, x.shape[1]))


# For a few tokens of a large tensor, autograd would fill, copy and add tensors of the whole size. These two do not.


class _WithEnds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        ctx.first, ctx.last = slice(count), slice(x.shape[1] - count, None)
        return x.detach(), x[:, ctx.first].clone(), x[:, ctx.last].clone()

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dfirst: Tensor, dlast: Tensor) -> tuple[Tensor, None]:
        dx[:, ctx.first] += dfirst
        dx[:, ctx.last] += dlast
        return dx, None


class _ReplaceFirst(torch.autograd.Function):
    """Writes into x and into its gradient. Both are this module's own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, first: Tensor) -> Tensor:
        ctx.first, x = slice(first.shape[1]), x.detach()
        x[:, ctx.first] = first
        return x

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, Tensor]:
        dfirst = dx[:, ctx.first].clone()
        dx[:, ctx.first] = 0
        return dx, dfirst
