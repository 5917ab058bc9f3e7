"""The causal convolution in float64, token by token."""

import torch.nn.functional as F

from helpers.document_edges import document_starts


def convolution(x, weight, bias=None, seq_idx=None, silu=True):
    """x: (batch, seqlen, dim). weight: (dim, width). Tokens with a negative seq_idx are padding, and give 0."""
    seqlen, out = x.shape[1], 0 if bias is None else bias
    document = None if seq_idx is None else document_starts(seq_idx).cumsum(1)
    x = x if seq_idx is None else x * (seq_idx >= 0)[..., None]
    for back, w in enumerate(weight.flip(1).unbind(1)):
        earlier = F.pad(x, (0, 0, back, 0))[:, :seqlen]
        if seq_idx is not None:
            earlier = earlier * (F.pad(document, (back, 0))[:, :seqlen] == document)[..., None]
        out = out + earlier * w
    out = F.silu(out) if silu else out
    return out if seq_idx is None else out * (seq_idx >= 0)[..., None]
