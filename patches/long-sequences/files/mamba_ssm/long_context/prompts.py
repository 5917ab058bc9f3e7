"""A long prompt in pieces, where the call also fills a cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mamba_ssm.long_context.forwards import Forward
from mamba_ssm.transformers_hooks.families import cache_in
from mamba_ssm.utils.cached_documents import forget_ended_documents
from mamba_ssm.utils.stretch import States


def with_our_cache(forward: Forward, input_name: str, arguments: dict[str, Any], tokens: int) -> Tensor:
    """Our layers go on from their cache by themselves. Meanwhile it is float32, so that no piece rounds the state."""
    layer, u = forward.module, arguments[input_name]
    cache, seq_idx = arguments["inference_params"], arguments.get("seq_idx")
    if arguments.get("cu_seqlens") is not None:  # Its sequences have a cache each, which no piece can go on from
        return forward.own(**arguments)
    states = layer._get_states_from_cache(cache, len(u))  # One new prompt gets all rows, and fills them
    stored, offset = cache.key_value_memory_dict[layer.layer_idx], cache.seqlen_offset
    cache.key_value_memory_dict[layer.layer_idx] = widened = tuple(state[: len(u)].float() for state in states)
    try:
        out, start = None, 0
        for piece in u.tensor_split(-(-u.shape[1] // tokens), dim=1):  # Even pieces: a lone token would be decoded
            end, cache.seqlen_offset = start + piece.shape[1], offset + start
            marks = {} if seq_idx is None else {"seq_idx": seq_idx[:, start:end]}
            part = forward.own(piece, inference_params=cache, **marks)
            out = part.new_empty(*u.shape[:2], part.shape[2]) if out is None else out
            out[:, start:end], start = part, end
    finally:
        cache.key_value_memory_dict[layer.layer_idx], cache.seqlen_offset = stored, offset
    for state, wide in zip(states, widened):
        state.copy_(wide if len(state) == len(wide) else wide.clone())
    if offset == 0:
        forget_ended_documents(cache, layer.layer_idx, seq_idx, *states)  # Notes the last document for each row
    assert out is not None
    return out


def is_empty(cache: Any, layer_idx: int) -> bool:
    """Of transformers' cache. Older releases have a flag, and the oldest start anew at each call of several tokens."""
    used = getattr(cache, "has_previous_state", False)
    return not (used(layer_idx) or getattr(cache.layers[layer_idx], "record_past", False) if callable(used) else used)


def fill_their_cache(forward: Forward, arguments: dict[str, Any], states: States) -> None:
    """The mixer sets its cache up, in its release's way, from the last tokens. Then the scan's state is put right."""
    mixer, u, mask, cache = (
        forward.module,
        arguments["hidden_states"],
        arguments.get("attention_mask"),
        cache_in(arguments),
    )
    last = slice(-mixer.conv_kernel_size - 1, None)
    forward.own(**{**arguments, "hidden_states": u[:, last], "attention_mask": None if mask is None else mask[:, last]})
    if hasattr(cache, "update_recurrent_state"):
        cache.update_recurrent_state(states.scan, mixer.layer_idx)
        if torch.is_tensor(counted := getattr(cache.layers[mixer.layer_idx], "cumulative_length_linear", None)):
            counted.fill_(u.shape[1])
    else:
        cache.ssm_states[mixer.layer_idx].copy_(states.scan)
