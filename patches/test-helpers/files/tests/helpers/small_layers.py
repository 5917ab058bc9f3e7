"""Tiny layers, and feeding them a sequence in pieces."""

import torch


class Cache:
    """What a layer reads of InferenceParams."""

    def __init__(self):
        self.seqlen_offset, self.key_value_memory_dict = 0, {}
        self.max_seqlen, self.batch_size_offset, self.lengths_per_sample = 16, 0, None  # For attention


def in_pieces(layer, u, lengths, cache=None, seq_idx=None):
    """The layer's output for u, fed to it in pieces of these lengths."""
    cache, outs = cache or Cache(), []
    for i, piece in enumerate(u.split(lengths, dim=1)):
        packing = {} if seq_idx is None else {"seq_idx": seq_idx.split(lengths, dim=1)[i]}
        outs.append(layer(piece, inference_params=cache, **packing))
        cache.seqlen_offset += piece.shape[1]
    return torch.cat(outs, dim=1)


def small_mamba2(Layer, device, **options):
    return Layer(
        **{"d_model": 8, "d_state": 4, "headdim": 16, "chunk_size": 16, "layer_idx": 0, "device": device} | options
    )
