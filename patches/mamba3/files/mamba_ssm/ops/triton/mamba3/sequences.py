"""Lets the SISO scan take cu_seqlens with empty sequences, or that mark only part of the row."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.utils.packing import for_each_row


def with_any_cu_seqlens(scan: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates mamba3_siso_combined, whose kernels write nothing for an empty sequence or an unmarked token.

    It does not wait for the GPU, so it cannot know whether the call has either, and treats each as if it had.
    """
    names = list(inspect.signature(scan).parameters)

    @functools.wraps(scan)
    def covering(*args: Any, **kwargs: Any) -> Any:
        call = dict(**dict(zip(names, args)), **kwargs)
        if call.get("cu_seqlens") is None:
            return scan(**call)

        # The tokens before and after the marked ones become two more sequences
        seqlen = call["V"].shape[1]
        marked = call["cu_seqlens"].to(torch.int32).clamp(0, seqlen).cummax(0).values
        call["cu_seqlens"] = F.pad(F.pad(marked, (1, 0)), (0, 1), value=seqlen)
        empty = marked[1:] == marked[:-1]

        initial = call.get("Input_States")
        if initial is not None:  # masked_fill also clears the gradients that no kernel wrote
            used = [state.masked_fill(for_each_row(empty, state), 0) for state in initial]
            call["Input_States"] = [F.pad(state, [0, 0] * (state.dim() - 1) + [1, 1]) for state in used]
        result = scan(**call)
        if isinstance(result, Tensor):
            return result
        out, *final = result
        passed_through = [0.0] * len(final) if initial is None else initial
        return out, *(
            torch.where(for_each_row(empty, state), before, state[1:-1]) for before, state in zip(passed_through, final)
        )

    return covering
