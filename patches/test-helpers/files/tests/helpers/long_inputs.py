"""Inputs of a real model's size, whose last rows lie past 2**31 elements."""

import math
from types import SimpleNamespace

import torch

from helpers.equality import assert_equal, integers


def ultra_projection(*rows):
    """z, x, B, C, dt as views of Nemotron 3 Ultra's projection, with live data where a wrapped read lands."""
    memory = integers(2**31 + math.prod(rows) * 35072, dtype=torch.bfloat16, device="cuda")
    return memory[2**31 :].view(*rows, 35072).split([16384, 16384, 1024, 1024, 256], dim=-1)


def assert_tail_same_alone(run, inputs, seqlen, chunk_size=128):
    """The last two chunks of the last batch rows must equal those chunks computed alone. Needs exact sums."""
    nchunks = math.ceil(seqlen / chunk_size)
    start = {seqlen: (nchunks - 2) * chunk_size, nchunks: nchunks - 2}

    def tail(t):
        t = t[tuple(slice(start.get(size), None) for size in t.shape)]
        return t[-2:] if t.dim() > 1 else t

    whole = run(SimpleNamespace(**inputs))
    alone = run(SimpleNamespace(**{name: tail(t) for name, t in inputs.items()}))
    for got, expected in zip(whole, alone):
        if got.dim() > 1:  # The others are sums over all tokens
            assert torch.equal(tail(got), expected)


def assert_last_rows_same_alone(run, *inputs):
    alone = run(*[t[-16:].contiguous() for t in inputs])
    assert_equal([t[-16:] for t in run(*inputs)], alone)
