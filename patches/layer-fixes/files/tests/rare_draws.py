"""Problems for test_layer_paths.py near the calls that are refused: on either side, the result must be right or absent.

Each has several paths and the smallest sizes, since it is the call that varies and not the kernels' tiles.
"""

import itertools
import math

import torch
from helpers.reference_norm import norm
from helpers.reference_ssd import NO_LIMIT, recurrence
from helpers.small_layers import Cache, in_pieces
from layer_draws import Layer, Problem, mamba2_reference

SEQLEN = 4
OPTIONS = {"d_model": 8, "d_state": 4, "headdim": 16, "chunk_size": 16, "ngroups": 1, "dt_limit": NO_LIMIT}
SLOW_DECAY = {"A_init_range": (0.1, 1), "dt_min": 0.2, "dt_max": 0.5}  # So that what leaks shows


def numbers(d, *rows):
    return torch.tensor(rows, dtype=torch.int32, device=d.device)


def layer_of(d, name, batch=1, **options):
    d.batch, d.seqlen = batch, SEQLEN
    return Layer(d, getattr(d.code, name), **OPTIONS, **SLOW_DECAY, **options)


def forward_problem(layer, calls, references):
    """Each call is a path with a result of its own name. references: the same names, each to (t, noise) -> output."""

    def path(name):
        return lambda t: {name: layer.path(calls[name])(t)["out"]}

    def reference(t, noise):
        return {name: references[name](t, noise) for name in calls}

    return Problem(layer.inputs, reference, {name: path(name) for name in calls}, {}, set(calls), takes_noise=True)


def whole_rows(seq_idx):
    return lambda t, noise: mamba2_reference(OPTIONS, seq_idx)(t, noise)["out"]


def cu_seqlens_of_rows(d):
    """cu_seqlens alone, on two rows."""
    meanings = {
        (0, 4, 8): None,
        (0, 4): None,
        (0, 8): None,
        (0, 4, 6, 8): numbers(d, [0, 0, 0, 0], [0, 0, 1, 1]),
        (0, 2, 4): numbers(d, [0, 0, 1, 1], [0, 0, 1, 1]),
    }
    calls = {str(edges): lambda m, u, edges=edges: m(u, cu_seqlens=numbers(d, *edges)) for edges in meanings}
    references = {str(edges): whole_rows(seq_idx) for edges, seq_idx in meanings.items()}
    return forward_problem(layer_of(d, "Mamba2", batch=2), calls, references)


def decoding_with_numbers(d):
    """A prompt, then a token with a seq_idx, in a cache that has more rows."""

    def decode(module, u, row):
        cache = Cache()
        cache.key_value_memory_dict[0] = module.allocate_inference_cache(1 + (row[0] > 0), SEQLEN)
        return in_pieces(module, u, [SEQLEN - 1, 1], cache, numbers(d, row))

    rows = [[0, 0, 0, 0], [-1, -1, 0, 0], [3, 3, 3, 3], [0, 0, 0, 1], [0, 1, 1, 0]]
    calls = {str(row): lambda m, u, row=row: decode(m, u, row) for row in rows}
    return forward_problem(layer_of(d, "Mamba2"), calls, {str(row): whole_rows(numbers(d, row)) for row in rows})


def learned_state(d):
    """Mamba2Simple with a learned initial state, from which each document should start."""

    def documents_alone(row):
        lengths = [len(list(run)) for _, run in itertools.groupby(row)]
        return lambda t, noise: torch.cat([whole_rows(None)(t | {"u": u}, noise) for u in t["u"].split(lengths, 1)], 1)

    padded = [[-1, 0, 0, 0], [0, 0, 0, -1]]
    references = {str(row): documents_alone(row) for row in ([0, 0, 0, 0], [2, 2, 2, 2], [0, 0, 1, 1])}
    references |= {str(row): whole_rows(numbers(d, row)) for row in padded}
    rows = [[0, 0, 0, 0], [2, 2, 2, 2], [0, 0, 1, 1], *padded]
    calls = {str(row): lambda m, u, row=row: m(u, seq_idx=numbers(d, row)) for row in rows}
    return forward_problem(layer_of(d, "Mamba2Simple", learnable_init_states=True), calls, references)


def derivatives(d):
    """Through the norm, whose backward pass is a kernel as the scans' are."""

    def slope(norm, t):
        with torch.enable_grad():
            return torch.autograd.grad(norm(**t).exp().sum(), t["x"], create_graph=True)[0]

    def curvature(norm, t):
        with torch.enable_grad():
            return torch.autograd.grad(slope(norm, t).square().sum() + norm(**t).sum(), t["weight"])[0]

    def kernel(x, weight):
        return d.code.layernorm_fn(x, weight, None, is_rms_norm=True)

    return Problem(
        {"x": d.normal(2, 8), "weight": d.normal(8, scale=0.3)},
        lambda t: {"first": slope(norm, t), "second": curvature(norm, t)},
        {"first": lambda t: {"first": slope(kernel, t)}, "second": lambda t: {"second": curvature(kernel, t)}},
        {},
        {"first", "second"},
    )


def signed_steps(d):
    """A dt of either sign, with no decay or with some, after left padding that has a dt of 0."""
    inputs = {name: d.normal(1, SEQLEN, 2, 4) for name in "xBC"}
    inputs |= {"dt": d.normal(1, SEQLEN, 2), "A": torch.tensor([0.0, -0.5 * d.pick("decays", 0, 1)], device=d.device)}
    inputs["initial_states"], inputs["dt"][:, 0] = d.normal(1, 2, 4, 4), 0
    options = {"dt_limit": (-math.inf, math.inf), "seq_idx": numbers(d, [-1, 0, 0, 0])}
    return Problem(
        inputs,
        lambda t: {"out": recurrence(**t, **options)[0][:, 1:]},
        {"whole": lambda t: {"out": d.code.mamba_chunk_scan_combined(**t, chunk_size=16, **options)[:, 1:]}},
        options,
        {"whole"},
    )


RARE_KINDS = {
    kind.__name__: kind
    for kind in (cu_seqlens_of_rows, decoding_with_numbers, learned_state, derivatives, signed_steps)
}
