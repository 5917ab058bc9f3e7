"""Mamba layers over sequences of any length: a piece at a time on one device, and across devices.

Both rest on utils/stretch.py, a layer over some of a row's tokens that takes and returns its states.

    switches.py          use_pieces and use_context_parallel
    forwards.py          how a module is given another forward
    layers.py            a Mamba layer's new forward
    pieces.py            one piece after the other, with no activation kept
    prompts.py           the same for a call that fills a cache
    checkpoints.py       keeps transformers' checkpoints from adding a pass over the pieces
    ranks.py             which rank holds which tokens, and all that ranks send each other
    across.py            a layer on one rank's tokens
    models.py            a model's marks, positions and labels on one rank's tokens
    attention.py         makes sure that attention sees the other ranks' tokens
    under_accelerate.py  what accelerate and transformers' Trainer need
"""

from mamba_ssm.long_context.ranks import own_tokens
from mamba_ssm.long_context.switches import use_context_parallel, use_pieces

__all__ = ["own_tokens", "use_context_parallel", "use_pieces"]
