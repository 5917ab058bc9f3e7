"""A model's forward on one rank's tokens. What a model works out from neighbouring tokens needs the other ranks:
where documents begin, each token's position, and which label comes next."""

from __future__ import annotations

import inspect
import traceback
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.long_context.forwards import Forward
from mamba_ssm.long_context.ranks import Ranks, torchs_mesh
from mamba_ssm.long_context.under_accelerate import accelerate_cuts_rows
from mamba_ssm.transformers_hooks import packed_mask
from mamba_ssm.transformers_hooks.families import cache_in
from mamba_ssm.utils.documents import document_starts

_CU_SEQLENS = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class _ModelForward(Forward, ABC):
    ranks: Ranks

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.ranks.paused:
            return self.own(*args, **kwargs)
        arguments = self.by_name(args, kwargs)
        if not self._row_is_uncut(arguments):
            return self.own(**self._for_own_tokens(arguments))
        if torch.is_grad_enabled():  # A checkpoint would compute the layers again after the pause
            raise ValueError(
                "Every rank was given the same tokens, so the row was not cut. Run both passes within "
                "accelerator.maybe_context_parallel(), or this call within torch.no_grad()."
            )
        with self.ranks.pause():
            return self.own(**arguments)

    @abstractmethod
    def _for_own_tokens(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments with which the model's own forward is right on this rank's tokens."""

    @torch.compiler.disable
    def _row_is_uncut(self, arguments: dict[str, Any]) -> bool:
        """As when Trainer predicts or generates, and in older releases when it evaluates."""
        if torchs_mesh() is not None or not accelerate_cuts_rows():
            return False
        embedded = arguments.get("inputs_embeds")
        return self.ranks.all_have((arguments["input_ids"] if embedded is None else embedded[..., 0]).tolist())

    def _check(self, arguments: dict[str, Any]) -> Tensor:
        """The tokens, once all ranks were given the same kinds and shapes of arguments."""
        given = {name: tuple(value.shape) for name, value in sorted(arguments.items()) if isinstance(value, Tensor)}
        has_cache = cache_in(arguments) is not None or bool(arguments.get("use_cache"))
        self.ranks.agree(type(self.module).__name__, the_shapes_of_the_arguments=given, having_a_cache=has_cache)
        tokens: Tensor = arguments["inputs_embeds" if "inputs_embeds" in given else "input_ids"]
        self.ranks.check_cut(tokens.shape[1])
        if has_cache:
            raise ValueError("A model under context parallelism cannot fill a cache. Pass none, and use_cache=False.")
        if given.keys() & _CU_SEQLENS and not given.keys() & {"seq_idx", "position_ids"}:
            raise ValueError("cu_seqlens cannot describe one rank's tokens. Pass its part of the whole row's seq_idx.")
        if "inputs_embeds" in given and _called_with_learned_prompt():
            raise ValueError(
                "PEFT puts its learned prompt before each rank's tokens, and not before the row. Under context "
                "parallelism, use an adapter that adds no tokens, such as LoRA."
            )
        for name in given.keys() & {"seq_idx", "position_ids", "attention_mask", "labels"}:
            if given[name] not in (tokens.shape[:2], (1, tokens.shape[1])):
                raise ValueError(
                    f"{name} has the shape {given[name]}, but this rank has {tuple(tokens.shape[:2])} tokens. Give it "
                    "the same part of each, as own_tokens() does."
                )
        return tokens

    def _starts(self, real: Tensor, **marks: Tensor | None) -> Tensor:
        """As document_starts on the whole row."""
        blocks = self.ranks.as_blocks(real)
        starts = torch.zeros_like(blocks)
        for name, mark in marks.items():
            if mark is not None:
                mark, is_real = self.ranks.with_earlier_marks(self.ranks.as_blocks(mark.expand_as(real)), blocks)
                starts |= document_starts(is_real, **{name: mark})[:, 1:]
        return self.ranks.as_rows(starts)

    def _on_any_rank(self, flags: Tensor) -> bool:
        return bool(self.ranks.gather(flags.any().int()).any())

    def _count_so_far(self, flags: Tensor) -> Tensor:
        """As a cumulative sum along the whole row."""
        counts = self.ranks.as_blocks(flags).cumsum(dim=1)
        before = self.ranks.of_own_blocks(self.ranks.of_all_blocks(counts[:, -1]).cumsum(dim=0)) - counts[:, -1]
        return self.ranks.as_rows(counts + before[:, None])


class OurModelForward(_ModelForward):
    """Of MambaLMHeadModel, which would find documents in this rank's position_ids alone."""

    @torch.compiler.disable
    def _for_own_tokens(self, arguments: dict[str, Any]) -> dict[str, Any]:
        tokens, position_ids = self._check(arguments), arguments.pop("position_ids", None)
        if position_ids is not None and arguments.get("seq_idx") is None:
            starts = self._starts(torch.ones_like(tokens, dtype=torch.bool), position_ids=position_ids)
            if self._on_any_rank(starts):
                arguments["seq_idx"] = self._count_so_far(starts).int()
        if arguments.get("seq_idx") is not None:
            arguments.pop("cu_seqlens", None)
        return arguments


class TheirModelForward(_ModelForward):
    """Of a backbone of transformers, and of the head around it."""

    has_attention: bool
    is_head: bool

    @torch.compiler.disable
    def _for_own_tokens(self, arguments: dict[str, Any]) -> dict[str, Any]:
        mask = arguments.get("attention_mask")
        if packed_mask.is_packed(mask):  # The head has seen to it
            return arguments
        tokens = self._check(arguments)
        arguments = {name: value for name, value in arguments.items() if name not in _CU_SEQLENS} | {"use_cache": False}
        if arguments.get("labels") is not None:
            self._prepare_loss(arguments)

        seq_idx, position_ids = arguments.pop("seq_idx", None), arguments.pop("position_ids", None)
        everywhere = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        real = everywhere if mask is None else everywhere & (mask != 0)
        real = real if seq_idx is None else real & (seq_idx >= 0)
        starts = self._starts(real, seq_idx=seq_idx, position_ids=position_ids)
        packed = (seq_idx is not None or position_ids is not None) and self._on_any_rank(starts)
        padded = mask is not None or seq_idx is not None
        follows_padding = padded and self._on_any_rank(real & (self._count_so_far(~real) > 0))

        if self.has_attention:
            if packed or follows_padding:
                raise ValueError(
                    f"torch's context parallelism lets {type(self.module).__name__}'s attention see all before it, "
                    "but this batch has several documents in a row, or padding before a token. Give each document a "
                    "row of its own, and pad at the end."
                )
            arguments["position_ids"] = self._count_so_far(everywhere) - 1 if position_ids is None else position_ids
            # Without a mask, transformers takes a jump in the positions for a new document, and builds a square mask
            arguments["attention_mask"] = (real if self.is_head else everywhere).long()
        elif packed:
            arguments["attention_mask"] = packed_mask.pack(real, starts)
        else:  # As on one device, padding at the end is ignored
            arguments["attention_mask"] = real.long() if follows_padding else None
        return arguments

    def _prepare_loss(self, arguments: dict[str, Any]) -> None:
        """The mean of the ranks' losses is then the whole row's, however the labels are spread."""
        if "loss_function" not in inspect.unwrap(type(self.module).forward).__code__.co_names:
            raise ValueError(
                f"In this release of transformers, {type(self.module).__name__} shifts the labels within one rank's "
                "tokens. Pass no labels, and compute the loss from the logits."
            )
        if arguments.get("shift_labels") is None:
            labels = self.ranks.as_blocks(arguments["labels"])
            next_firsts = F.pad(self.ranks.of_all_blocks(labels[:, 0]), (0, 0, -1, 1), value=-100)
            shifted = torch.cat([labels[:, 1:], self.ranks.of_own_blocks(next_firsts)[:, None]], dim=1)
            arguments["shift_labels"] = self.ranks.as_rows(shifted)
        if arguments.get("num_items_in_batch") is None:
            counted = arguments["shift_labels"] != arguments.get("ignore_index", -100)
            arguments["num_items_in_batch"] = self.ranks.gather(counted.sum()).sum() / self.ranks.size


def _called_with_learned_prompt() -> bool:
    """Asked of the callers, since PEFT may wrap a model at any time and leaves no mark on it."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "peft.peft_model")
    configs = (getattr(frame.f_locals.get("self"), "active_peft_config", None) for frame in frames)
    return any(config is not None and config.is_prompt_learning for config in configs)
