"""A cache that was allocated for another batch size."""

from __future__ import annotations

from typing import Any


def cache_rows(inference_params: Any, layer_idx: int, batch: int) -> tuple[Any, ...]:
    """The layer's cached tensors, as views of the rows that this batch uses."""
    cache = inference_params.key_value_memory_dict
    rows, new_prompt = len(cache[layer_idx][0]), inference_params.seqlen_offset == 0
    if rows == batch:
        return tuple(cache[layer_idx])
    if getattr(inference_params, "batch_size_offset", 0):
        raise ValueError("A layer with a recurrent state cannot use batch_size_offset. Give each batch its own cache.")
    if new_prompt and batch == 1:  # It fills every row, so that several samples can be decoded from it
        return tuple(cache[layer_idx])
    if rows < batch:
        if not new_prompt:
            raise ValueError(f"The cache holds {rows} sequences, so a batch of {batch} cannot continue from it.")
        cache[layer_idx] = tuple(t.new_zeros(batch, *t.shape[1:]) for t in cache[layer_idx])
    return tuple(t[:batch] for t in cache[layer_idx])
