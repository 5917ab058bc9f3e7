"""The forward of a Mamba layer that runs in pieces, across ranks, or both."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from mamba_ssm.long_context import across, prompts
from mamba_ssm.long_context.forwards import Forward
from mamba_ssm.long_context.pieces import Pieces, cut
from mamba_ssm.long_context.ranks import Ranks
from mamba_ssm.modules.stages import stages_of
from mamba_ssm.transformers_hooks import mixers, packed_mask
from mamba_ssm.transformers_hooks.families import cache_in, is_mixer
from mamba_ssm.utils.packing import seq_idx_from_cu_seqlens
from mamba_ssm.utils.stretch import Marks, States, run_stretch


def is_mamba3(module: nn.Module) -> bool:
    """Older releases have no such module, and others import it only on demand."""
    return isinstance(module, getattr(sys.modules.get("mamba_ssm.modules.mamba3"), "Mamba3", ()))


class LayerForward(Forward):
    tokens: int | None = None
    given_ranks: Ranks | None = None
    name = ""  # In the model
    model_finds_starts = False  # Whether a packed mask tells of the whole row, as models.py sees to

    def __init__(self, module: nn.Module, earlier: None) -> None:
        super().__init__(module, earlier)
        self.is_mixer = is_mixer(module)

    @property
    def ranks(self) -> Ranks | None:
        return None if self.given_ranks is None or self.given_ranks.paused else self.given_ranks

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.ranks is None and self.tokens is None:
            return self.own(*args, **kwargs)
        u = args[0] if args else kwargs.get("hidden_states", kwargs.get("u"))
        if self.ranks is None and self.tokens is not None and u is not None and u.dim() == 3:
            has_cache = kwargs.get("inference_params") is not None or cache_in(kwargs) is not None
            if u.shape[1] == 0 or (u.shape[1] <= self.tokens and (has_cache or not self._trains())):
                return self.own(*args, **kwargs)
        return self._long(self.by_name(args, kwargs))

    def _trains(self) -> bool:
        """Also in the first pass of a reentrant checkpoint, which must draw its dropout as the second will."""
        return bool(self.module.training) or torch.is_grad_enabled()

    def _piece_length(self) -> int:
        """The backward pass holds a gradient beside each value, so half as many tokens take the same memory."""
        assert self.tokens is not None
        return -(-self.tokens // 2) if self._trains() else self.tokens

    @torch.compiler.disable
    def _long(self, arguments: dict[str, Any]) -> Tensor:
        input_name = next(iter(self.__signature__.parameters))
        u, seqlen = arguments[input_name], arguments.get("seqlen")
        if seqlen is not None:  # Mamba2 takes the rows as one
            return self._long({**arguments, input_name: u.unflatten(0, (-1, seqlen)), "seqlen": None}).flatten(0, 1)
        if self.ranks is not None:
            return self._across(self.ranks, u, arguments)
        assert self.tokens is not None
        if arguments.get("inference_params") is not None:
            return prompts.with_our_cache(self, input_name, arguments, self.tokens)
        marks, cache = self._marks(u, arguments), cache_in(arguments)
        if cache is not None and (marks.starts is not None or not prompts.is_empty(cache, self.module.layer_idx)):
            return self.own(**arguments)
        out, states = self._in_pieces(u, marks)
        if cache is not None:
            prompts.fill_their_cache(self, arguments, states)
        return out

    def _marks(self, u: Tensor, arguments: dict[str, Any]) -> Marks:
        seq_idx, cu_seqlens, real = arguments.get("seq_idx"), arguments.get("cu_seqlens"), None
        _check_shapes(u, seq_idx)
        if self.is_mixer:
            _, real, seq_idx, cache = mixers.read_call(self.module, (), arguments)
            if real is not None and cache is None and mixers.pads_only_the_end(arguments["attention_mask"], real):
                real = None
        elif seq_idx is None and cu_seqlens is not None:
            seq_idx = seq_idx_from_cu_seqlens(cu_seqlens, *u.shape[:2])
            if is_mamba3(self.module):  # It leaves out what lies beyond cu_seqlens
                seq_idx = seq_idx.masked_fill((seq_idx == 0) | (seq_idx == len(cu_seqlens)), -1)
        return Marks.of(seq_idx, real)

    def _in_pieces(self, u: Tensor, marks: Marks) -> tuple[Tensor, Any]:
        layer, stages = self.module, stages_of(self.module)
        slices = cut(u.shape[1], self._piece_length())
        if stages is None:
            return Pieces(layer, u).run(
                lambda u, at, states: _mamba3_stretch(layer, u, marks.at(at), states), slices, None
            )
        first = States(scan=self._learned_state(len(u), marks.starts))
        return Pieces(layer, u).run(lambda u, at, states: run_stretch(stages, u, marks.at(at), states), slices, first)

    def _across(self, ranks: Ranks, u: Tensor, arguments: dict[str, Any]) -> Tensor:
        seq_idx, mask, stages = arguments.get("seq_idx"), arguments.get("attention_mask"), stages_of(self.module)
        assert stages is not None
        has_cache = cache_in(arguments) is not None or arguments.get("inference_params") is not None
        only_cu_seqlens = seq_idx is None and arguments.get("cu_seqlens") is not None
        marked_alone = packed_mask.is_packed(mask) and not self.model_finds_starts
        ranks.agree(
            f"{type(self.module).__name__} {self.name}".strip(),
            the_shape_of_the_input=tuple(u.shape),
            the_shape_of_the_document_numbers=None if seq_idx is None else tuple(seq_idx.shape),
            the_dtype=(u.dtype, torch.is_autocast_enabled(u.device.type) and torch.get_autocast_dtype(u.device.type)),
            what_needs_a_gradient=torch.is_grad_enabled() and [t.requires_grad for t in (u, *self.module.parameters())],
            the_length_of_a_piece=self.tokens and self._piece_length(),
            having_a_cache=has_cache,
            having_only_cumulative_lengths=only_cu_seqlens,
            having_documents_that_one_rank_marked=marked_alone,
        )
        _check_shapes(u, seq_idx)
        ranks.check_cut(u.shape[1])
        if has_cache:
            raise ValueError("A layer under context parallelism cannot fill a cache. Pass none, and use_cache=False.")
        if only_cu_seqlens:
            raise ValueError("cu_seqlens cannot describe one rank's tokens. Pass its part of the whole row's seq_idx.")
        if marked_alone:
            raise ValueError("The model marked documents from one rank's tokens. Give use_context_parallel all of it.")

        real, numbers = mixers.read_call(self.module, (), arguments)[1:3] if self.is_mixer else (None, None)
        if packed_mask.is_packed(mask) and numbers is not None:  # A rank where it marks nothing may get none
            starts = numbers.diff(dim=1, prepend=torch.zeros_like(numbers[:, :1])) > 0
            marks = Marks(starts, torch.zeros_like(starts), real).map(ranks.as_blocks)
        elif seq_idx is not None:
            numbers, is_real = ranks.with_earlier_marks(ranks.as_blocks(seq_idx), ranks.as_blocks(seq_idx) >= 0)
            marks = Marks.of(numbers.masked_fill(~is_real, -1)).at(slice(1, None))
            marks = marks._replace(real=None if real is None else ranks.as_blocks(real))
        else:
            marks = Marks(real=real).map(ranks.as_blocks)

        u = ranks.as_blocks(u)
        learned = self._learned_state(len(u), marks.starts)
        if self.tokens is None:
            return ranks.as_rows(across.at_once(stages, ranks, u, marks, learned))
        length = -(-self._piece_length() // len(ranks.own))
        return ranks.as_rows(across.in_pieces(stages, ranks, u, marks, learned, length))

    def _learned_state(self, batch: int, starts: Tensor | None) -> Tensor | None:
        """Mamba2Simple's."""
        if not getattr(self.module, "learnable_init_states", False):
            return None
        if starts is not None and (starts if self.ranks is None else self.ranks.gather(starts.any().int())).any():
            raise ValueError(
                "Only a row's first document could start from the learned state. Give each a row of its own."
            )
        return self.module.init_states.expand(batch, -1, -1, -1)


def _check_shapes(u: Tensor, seq_idx: Tensor | None) -> None:
    if u.dim() != 3 or (seq_idx is not None and seq_idx.shape != u.shape[:2]):
        raise ValueError(
            f"The input must be (batch, seqlen, width) and seq_idx (batch, seqlen), but they are {tuple(u.shape)} and "
            f"{None if seq_idx is None else tuple(seq_idx.shape)}."
        )


def _mamba3_stretch(layer: Any, u: Tensor, marks: Marks, before: list[Tensor] | None) -> tuple[Tensor, list[Tensor]]:
    """Mamba-3 updates its states in place, which autograd follows. So it gets copies."""
    zeros_or_before = before or layer.allocate_inference_cache(len(u), u.shape[1], u.device, torch.float32)
    states, seq_idx = [marks.inherited(state).clone() for state in zeros_or_before], marks.seq_idx()
    if seq_idx is None:
        return layer._mix(u, None, states, True), states
    by_documents = sys.modules["mamba_ssm.modules.mamba3"].by_documents
    return by_documents(layer, u, seq_idx, states, resuming=True), states
