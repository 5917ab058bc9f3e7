"""A layer on one rank's blocks of a row. No rank waits for another's scan.

    forward     sum up what the block does to the state  ->  trade  ->  scan from the true state before the block
    backward    sum up what it does to the gradient      ->  trade  ->  go back from the true gradient after it

With the true values at both edges, a block's own backward pass gives exact gradients. So the summaries need none.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mamba_ssm.long_context.pieces import Pieces, cut
from mamba_ssm.long_context.ranks import Ranks
from mamba_ssm.ops.state_summaries import Summary, summarize
from mamba_ssm.utils.gradients import first_derivative_only
from mamba_ssm.utils.stages import Stages
from mamba_ssm.utils.stretch import Marks, States, conv_state_after, run_stretch, scan, up_to_scan, with_ends


def at_once(stages: Stages, ranks: Ranks, u: Tensor, marks: Marks, learned: Tensor | None) -> Tensor:
    """`learned` is the state before the row, if the layer has one."""
    gate, inputs, _ = up_to_scan(stages, u, marks, functools.partial(_conv_state_before, stages, ranks, marks))
    use_kernels = stages.has_kernels(u)
    summary = summarize(inputs, marks.starts, marks.padding, use_kernels)
    y, last_state = scan(stages, inputs, marks, _state_before(ranks, summary, learned))
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    names, options = list(tensors), {name: value for name, value in inputs.items() if name not in tensors}

    def gradient_after(dy: Tensor, *saved: Tensor) -> Tensor:
        summary = summarize(dict(zip(names, saved), **options), marks.starts, marks.padding, use_kernels, dy)
        return ranks.states_at_edges(summary, from_the_end=True)

    y = _FromLaterBlocks.apply(y, last_state, gradient_after, *(tensor.detach() for tensor in tensors.values()))
    return stages.finish(y, gate)


def in_pieces(stages: Stages, ranks: Ranks, u: Tensor, marks: Marks, learned: Tensor | None, length: int) -> Tensor:
    """Nothing of a piece is kept, so in each direction a first pass over the pieces makes the summary."""
    slices = cut(u.shape[1], length)
    if len(slices) == 1:
        return Pieces(stages.layer, u).run(
            lambda u, *_: (at_once(stages, ranks, u, marks, learned), None), slices, None
        )[0]

    u, _, last = with_ends(u, max(stages.conv_width - 1, 1))
    last_marks = marks.at(slice(-last.shape[1], None))
    last = last_marks.masked(stages.project(last, last_marks.real)[1])[:, : stages.conv_width - 1]
    conv_state = _conv_state_before(stages, ranks, marks, last)
    pieces = Pieces(stages.layer, u)
    seeds = {tokens.start: int(torch.randint(2**62, (), device="cpu")) for tokens in slices}

    def sum_up(tokens: slice, conv_state: Tensor | None) -> tuple[Summary, Tensor]:
        own = marks.at(tokens)
        with torch.no_grad(), _seeded(seeds[tokens.start], u.device):
            _, inputs, after = up_to_scan(stages, u[:, tokens], own, lambda _: conv_state)
        return summarize(inputs, own.starts, own.padding, stages.has_kernels(u)), after

    summary, earlier = sum_up(slices[0], conv_state)
    reached = torch.ones((), dtype=torch.int32, device=u.device)  # How many pieces the state before the block reaches
    for tokens in slices[1:]:
        reached += (summary.decay != 0).any()
        later, earlier = sum_up(tokens, earlier)
        summary = later.after(summary)
    first_state, decay, shape = _state_before(ranks, summary, learned), summary.decay, summary.added.shape
    before: dict[int, States] = {}

    def step(piece: Tensor, tokens: slice, states: States) -> tuple[Tensor, States]:
        before.setdefault(tokens.start, States(*(None if state is None else state.detach() for state in states)))
        with _seeded(seeds[tokens.start], piece.device):
            return run_stretch(stages, piece, marks.at(tokens), states)

    out, states = pieces.run(step, slices, States(conv_state, first_state))
    device = u.device.type
    autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))

    def back_through(tokens: slice, dout: Tensor, dstate: Tensor) -> Tensor:
        """In a graph of its own. The piece's checkpoint would hold on to all that this pass does not use."""
        conv_state, state = before[tokens.start]
        assert state is not None
        piece, state = pieces.restore_input()[:, tokens].detach(), state.detach().requires_grad_()
        with torch.enable_grad(), autocast:
            out, after = step(piece, tokens, States(conv_state, state))
        assert after.scan is not None
        return torch.autograd.grad([out, after.scan], state, [dout[:, tokens], dstate])[0]

    def gradient_after(dout: Tensor) -> Tensor:
        added = decay.new_zeros(shape)
        for tokens in reversed(slices[: int(reached)]):
            added = back_through(tokens, dout, added)
        return ranks.states_at_edges(Summary(added, decay), from_the_end=True)

    return _FromLaterBlocks.apply(out, states.scan, gradient_after)


def _conv_state_before(stages: Stages, ranks: Ranks, marks: Marks, last: Tensor) -> Tensor | None:
    """Where the blocks are shorter than the filter, their tokens travel on through several."""
    state, reach = None, stages.conv_width - 1
    for _ in range(0, reach, max(last.shape[1], 1)):
        state = ranks.from_previous_block(conv_state_after(state, last, marks, reach))
    return state


def _state_before(ranks: Ranks, summary: Summary, learned: Tensor | None) -> Tensor:
    if learned is None:
        return ranks.states_at_edges(summary)
    first = learned.float() * (ranks.numbers(summary.added) == 0).view(-1, 1, 1, 1)
    return first + ranks.states_at_edges(Summary(summary.added + summary.decay * first.detach(), summary.decay))


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """An adapter's dropout must drop the same in the pass that sums up as in the one that counts."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)


@first_derivative_only("A layer under context parallelism")
class _FromLaterBlocks(torch.autograd.Function):
    """Passes y on. In the backward pass it gives the block's last state the gradient that later blocks have for it."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, last_state: Tensor, gradient_after: Callable[..., Tensor], *saved: Tensor
    ) -> Tensor:
        ctx.gradient_after = gradient_after
        ctx.save_for_backward(*saved)
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return dy, ctx.gradient_after(dy, *saved), None, *[None] * len(saved)
