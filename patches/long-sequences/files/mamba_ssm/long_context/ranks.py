"""Which rank holds which blocks of a row, and all that the ranks send each other. None of it grows with the row.

With 3 ranks, the row's blocks belong to:       contiguous  0 1 2       zigzag  0 1 2 2 1 0

A rank treats its blocks as rows of a larger batch: `as_blocks` makes (batch * blocks of a rank, block's length, ...).
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.ops.state_summaries import Summary, states_at_edges

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

LAYOUTS = ("zigzag", "contiguous")


def own_tokens(tensor: Tensor, mesh: DeviceMesh, layout: str = "zigzag", dim: int = 1) -> Tensor:
    """This rank's part of a tensor that has the whole row along `dim`."""
    ranks = Ranks(mesh, layout)
    if tensor.shape[dim] % len(ranks.owners):
        raise ValueError(
            f"The {layout} layout cuts a row into {len(ranks.owners)} equal blocks, which {tensor.shape[dim]} tokens "
            f"do not make. Pad the row to a multiple of {len(ranks.owners)}."
        )
    blocks = tensor.tensor_split(len(ranks.owners), dim)
    return torch.cat([blocks[block] for block in ranks.own], dim)


class Ranks:
    paused = False  # While each rank computes a whole row by itself

    def __init__(self, mesh: DeviceMesh, layout: str) -> None:
        if getattr(mesh, "ndim", None) != 1:
            raise ValueError(f'Give a DeviceMesh of one dimension, such as mesh["cp"], not {mesh!r}.')
        if layout not in LAYOUTS:
            raise ValueError(f'The layout must be "zigzag" or "contiguous", not {layout!r}.')
        self.mesh, self.layout, self.size = mesh, layout, mesh.size()
        self.owners = [*range(self.size), *(reversed(range(self.size)) if layout == "zigzag" else ())]
        self.own = [block for block, owner in enumerate(self.owners) if owner == mesh.get_local_rank()]

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        self.paused = True
        try:
            yield
        finally:
            self.paused = False

    def as_blocks(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(len(tokens) * len(self.own), -1, *tokens.shape[2:])

    def as_rows(self, blocks: Tensor) -> Tensor:
        return blocks.reshape(len(blocks) // len(self.own), -1, *blocks.shape[2:])

    def numbers(self, blocks: Tensor) -> Tensor:
        """For each of the blocks, its place in the row."""
        steps = torch.arange(len(blocks), device=blocks.device) % len(self.own)
        return self.own[0] + steps * (self.own[-1] - self.own[0])

    def all_have(self, value: Any) -> bool:
        digest = int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")
        return set(self.gather(torch.tensor([digest], device=self.mesh.device_type)).flatten().tolist()) == {digest}

    def agree(self, subject: str, **facts: Any) -> None:
        """Raise on every rank unless all have the same facts. What follows from those alone then happens on all."""
        said = {"the call": subject, **{name.replace("_", " "): repr(fact) for name, fact in facts.items()}}
        if self.all_have(said):
            return
        everyone: list[Any] = [None] * self.size
        dist.all_gather_object(everyone, said, group=self.mesh.get_group())
        rank, other = next((rank, other) for rank, other in enumerate(everyone) if other != everyone[0])
        name = next(name for name in everyone[0] if everyone[0][name] != other.get(name))
        raise ValueError(
            f"The ranks disagree on {name} in {subject}: rank 0 has {everyone[0][name]}, and rank {rank} has "
            f"{other.get(name)}. Give all the same model, and each an equal part of one batch, as own_tokens() does."
        )

    def check_cut(self, seqlen: int) -> None:
        """That a rank's tokens can be what the layout says."""
        if seqlen % len(self.own) or not seqlen:
            raise ValueError(
                f"In the {self.layout} layout a rank holds {len(self.own)} of {len(self.owners)} equal blocks, which "
                f"its {seqlen} tokens do not make. Pad the whole row to a multiple of {len(self.owners)}."
            )
        if (mesh := torchs_mesh()) is None:
            return
        if mesh.mesh.tolist() != self.mesh.mesh.tolist():
            raise ValueError(
                f"torch's context_parallel cuts the row across the ranks {mesh.mesh.tolist()}, but the Mamba layers "
                f"have {self.mesh.mesh.tolist()}. Give use_context_parallel the same mesh."
            )
        options = sys.modules[F.scaled_dot_product_attention.__module__]._cp_options
        if (torchs := "zigzag" if options.enable_load_balance else "contiguous") != self.layout:
            raise ValueError(
                f"torch's context_parallel has another layout than the Mamba layers' {self.layout}. Pass "
                f'layout="{torchs}" to use_context_parallel.'
            )

    def gather(self, small: Tensor) -> Tensor:
        everyone = small.new_empty(self.size, *small.shape)
        dist.all_gather(list(everyone), small.contiguous(), group=self.mesh.get_group())
        return everyone

    def of_all_blocks(self, small: Tensor) -> Tensor:
        """From something about each own block, that of every block in the row's order: (blocks, batch, ...)."""
        return self._in_order(self.gather(self._by_block(small)))

    def of_own_blocks(self, of_all: Tensor) -> Tensor:
        return torch.stack([of_all[block] for block in self.own], dim=1).flatten(0, 1)

    def with_earlier_marks(self, marks: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Puts the last real token before each block in front of it, or padding if there is none."""
        places = torch.arange(real.shape[1], device=real.device)
        last = torch.where(real, places, 0).amax(dim=1, keepdim=True)
        ends = torch.cat([marks.gather(1, last).long(), real.any(dim=1, keepdim=True)], dim=1)
        last_mark, has_real = F.pad(self.of_all_blocks(ends), (0, 0, 0, 0, 1, -1)).unbind(-1)
        blocks = torch.arange(len(self.owners), device=real.device)[:, None]
        source = (blocks * has_real).cummax(dim=0).values
        mark, is_real = (self.of_own_blocks(t)[:, None] for t in (last_mark.gather(0, source), source > 0))
        return torch.cat([mark, marks], dim=1), torch.cat([is_real, real], dim=1)

    def from_previous_block(self, tensor: Tensor) -> Tensor:
        """With a gradient. The row's first block gets zeros."""
        return _FromPreviousBlock.apply(tensor, self)

    def states_at_edges(self, summary: Summary, from_the_end: bool = False) -> Tensor:
        """The state before each own block. Or, from the gradients' summaries, the gradient of the state after it.

        Each rank works out a 1/size share of the states for all blocks. So it sends and receives its own states'
        size twice, however many ranks there are.
        """
        shape, width = summary.added.shape, summary.added.shape[-1]
        both = torch.cat([summary.added, summary.decay.expand(*shape[:-1], -1)], dim=-1)
        lines = self._by_block(both).flatten(1, -2)
        shares = F.pad(lines, (0, 0, 0, -lines.shape[1] % self.size)).unflatten(1, (self.size, -1)).transpose(0, 1)
        edges = states_at_edges(self._all_to_all(shares), width, from_the_end, use_kernels=shares.is_cuda)
        own = self._all_to_all(edges).transpose(0, 1).flatten(1, 2)[:, : lines.shape[1]]
        return own.unflatten(1, (-1, *shape[1:-1])).transpose(0, 1).reshape(shape)

    def _by_block(self, blocks: Tensor) -> Tensor:
        return blocks.unflatten(0, (-1, len(self.own))).transpose(0, 1)

    def _in_order(self, by_rank: Tensor) -> Tensor:
        return torch.cat([by_rank[:, 0], by_rank[:, 1].flip(0)]) if self.layout == "zigzag" else by_rank[:, 0]

    def _all_to_all(self, sent: Tensor, takes: list[int] | None = None, gives: list[int] | None = None) -> Tensor:
        received = sent.new_empty(sent.shape)
        dist.all_to_all_single(received, sent.contiguous(), takes, gives, group=self.mesh.get_group())
        return received

    def _shift(self, tensor: Tensor, by: int) -> Tensor:
        """Each block's tensor goes to the next block, or to the one before. What would leave the row becomes zeros."""
        count, own = len(self.owners), dict(zip(self.own, self._by_block(tensor)))
        # Both sides sort the messages by the other's rank, and then by the block that sends
        sends = sorted((self.owners[(block + by) % count], block) for block in own)
        receives = sorted((self.owners[(block - by) % count], (block - by) % count, block) for block in own)
        counts = [[sum(m[0] == rank for m in messages) for rank in range(self.size)] for messages in (receives, sends)]
        received = self._all_to_all(torch.stack([own[block] for _, block in sends]), *counts)
        got = {
            block: part if 0 <= block - by < count else part.zero_() for (*_, block), part in zip(receives, received)
        }
        return torch.stack([got[block] for block in own], dim=1).flatten(0, 1)


def torchs_mesh() -> DeviceMesh | None:
    """None outside torch's context_parallel, which puts a function of its own in the place of attention."""
    module = getattr(F.scaled_dot_product_attention, "__module__", None) or ""
    if not module.startswith("torch.distributed."):
        return None
    return inspect.getclosurevars(F.scaled_dot_product_attention).nonlocals["device_mesh"]


class _FromPreviousBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks._shift(tensor, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks._shift(gradient, -1), None
