"""Mamba-3 SISO against a float64 recurrence, on seeded random problems, with new memory full of NaN.

pytest runs a quick draw. `python tests/test_mamba3_paths.py FIRST END` runs the seeds from FIRST to END.
"""

import random
import sys
import traceback
from functools import partial

import mamba3_testing as testing
import pytest
import torch
from helpers.small_layers import in_pieces
from torch.utils.checkpoint import checkpoint

pytest_plugins = ["mamba3_testing"]

ON_GPU = testing.DEVICE == "cuda"
LONGEST, CHUNK = (300, 64) if ON_GPU else (36, 16)
WIDTHS, STATES = ([48, 64], [96, 128]) if ON_GPU else ([12, 16, 24], [8, 16, 24])
SEEDS_PER_OPTIONS = 40 if ON_GPU else 1  # New options mean new kernels to compile; new lengths and documents seldom do


def cuts(draw, seqlen, most=3):
    return sorted(draw.randint(0, seqlen) for _ in range(draw.randint(0, most)))


def lengths(draw, seqlen, decoded):
    """Of pieces of any length, and then of that many single tokens."""
    edges = sorted({0, *cuts(draw, seqlen), *range(max(seqlen - decoded, 0), seqlen + 1)})
    return [end - begin for begin, end in zip(edges, edges[1:])]


def scan(options, draw):
    seqlen, packed, state = draw.randint(1, LONGEST), options.random() < 0.6, options.choice(STATES)
    begin, end = draw.choice([0, 0, seqlen // 3]), draw.choice([seqlen, seqlen, seqlen - seqlen // 3])
    inputs = testing.scan_inputs(
        batch=1 if packed else draw.randint(1, 2),
        seqlen=seqlen,
        heads=2,
        groups=options.choice([1, 2]),
        width=options.choice(WIDTHS),
        state=state,
        angles=options.choice([state // 4, state // 2, state // 2 - 1]),
        edges=[begin, *(begin + cut for cut in cuts(draw, end - begin)), end] if packed else None,
        initial=options.random() < 0.5,
    )
    if options.random() < 0.3:
        del inputs["D"], inputs["Z"]
    testing.assert_scan_right(inputs, CHUNK, final_states=options.random() < 0.7)


def drawn_layer(options, draw):
    width = options.choice(WIDTHS)
    layer = testing.small_layer(
        d_model=width,
        headdim=width,
        d_state=options.choice(STATES),
        ngroups=options.choice([1, 2]),
        rope_fraction=options.choice([0.5, 1.0]),
        is_outproj_norm=options.random() < 0.5,
        chunk_size=CHUNK,
    )
    u = testing.tokens(draw.randint(1, 2), draw.randint(2, LONGEST), width)
    if options.random() < 0.4:
        return layer, u, None, testing.layer_output
    seq_idx = torch.zeros(u.shape[:2], dtype=torch.int32)
    for row in seq_idx:
        for cut in cuts(draw, len(row) - 1):
            row[max(cut, 1) :] = draw.choice([-1, 1, 2, 3])
    return layer, u, seq_idx.to(u.device), partial(testing.by_each_document, seq_idx=seq_idx)


def training(options, draw):
    layer, u, seq_idx, reference = drawn_layer(options, draw)
    call = partial(checkpoint, use_reentrant=False) if draw.random() < 0.5 else torch.nn.Module.__call__
    testing.assert_layer_right(layer, u, partial(call, seq_idx=seq_idx), reference)


def training_in_pieces(options, draw):
    layer, u, seq_idx, reference = drawn_layer(options, draw)
    run = partial(in_pieces, lengths=lengths(draw, u.shape[1], decoded=1), seq_idx=seq_idx)
    testing.assert_layer_right(layer, u, run, reference)


@torch.no_grad()
def pieces_then_decoding(options, draw):
    layer, u, seq_idx, reference = drawn_layer(options, draw)
    out = in_pieces(layer, u, lengths(draw, u.shape[1], decoded=3), seq_idx=seq_idx)
    testing.assert_close(out, reference(testing.exact(layer), testing.exact(u)))


def run(seed):
    torch.manual_seed(seed)
    options = random.Random(f"options {seed // SEEDS_PER_OPTIONS}")
    [scan, training, pieces_then_decoding, training_in_pieces][seed % 4](options, random.Random(seed))


@pytest.mark.parametrize("seed", range(4))
def test_a_drawn_problem(mamba3_kernels, seed):
    run(seed)


def test_a_nan_stays_in_its_sequence(mamba3_kernels):
    inputs = testing.scan_inputs(heads=1, seqlen=24, edges=[0, 5, 19, 24])
    leaves = [inputs[name] for name in ("Q", "K", "V", "Z", "Angles")]
    with torch.no_grad():
        for t in *leaves, *(inputs[name].mT for name in ("ADT", "DT", "Trap")):
            t[:, 5:19] = torch.nan
    out = testing.siso(**inputs, chunk_size=16)
    for t in out, *torch.autograd.grad(out.sum(), leaves):
        assert t[:, :5].isfinite().all() and t[:, 19:].isfinite().all()


def test_a_second_derivative_is_refused(mamba3_kernels):
    layer, u = testing.small_layer(expand=1), testing.tokens(1, 3).requires_grad_()
    (gradient,) = torch.autograd.grad(layer(u).sum(), u, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()


if __name__ == "__main__":
    seeds, wrong = range(*map(int, sys.argv[1:])), 0
    with testing.kernels_running():
        for seed in seeds:
            try:
                run(seed)
                print(f"seed {seed}: right", flush=True)
            except Exception:
                wrong += 1
                print(f"seed {seed}: {traceback.format_exc(limit=-1)}", flush=True)
    print(f"{len(seeds) - wrong} of {len(seeds)} right")
    sys.exit(wrong > 0)
