"""A small Triton model of the two-pass decoding attention in MLX, with the two faults that its design allows.

Pass one splits the keys into blocks, and stores each block's unnormalised weighted sum of values in the model's
dtype. Pass two merges the blocks. In fp16 that partial sum overflows though the result would fit, and its offset is
computed in 32 bits.

    patchstack audit examples/two_pass_attention.py:fp16
    patchstack audit examples/two_pass_attention.py:bf16 --find queries=1:100000

`one_pass` and `repaired` have neither fault. tests/audit/test_examples.py runs the kernels at both edges.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def attend(Q, K, V, first, keys, step, D: tl.constexpr):
    """The running softmax of one query over every `step`th key: the weighted sum, its weight and the top score."""
    d = tl.arange(0, D)
    q = tl.load(Q + d).to(tl.float32)
    weighted, weight, top = tl.zeros([D], tl.float32), 0.0, float("-inf")
    for key in range(first, keys, step):
        score = tl.sum(q * tl.load(K + key * D + d).to(tl.float32))
        new_top = tl.maximum(top, score)
        decay, p = tl.exp(top - new_top), tl.exp(score - new_top)
        weighted = weighted * decay + p * tl.load(V + key * D + d).to(tl.float32)
        weight = weight * decay + p
        top = new_top
    return weighted, weight, top


@triton.jit
def partial_kernel(
    Q, K, V, Partials, Weights, Tops, keys, BLOCKS: tl.constexpr, D: tl.constexpr, REPAIRED: tl.constexpr
):
    row, block = tl.program_id(0), tl.program_id(1)
    if REPAIRED:
        row = row.to(tl.int64)
    weighted, weight, top = attend(Q + row * D, K, V, block, keys, BLOCKS, D)
    if REPAIRED:
        weighted /= weight
    slot = row * BLOCKS + block
    tl.store(Partials + slot * D + tl.arange(0, D), weighted)
    tl.store(Weights + slot, weight)
    tl.store(Tops + slot, top)


@triton.jit
def merge_kernel(Partials, Weights, Tops, Out, BLOCKS: tl.constexpr, D: tl.constexpr, REPAIRED: tl.constexpr):
    row, d = tl.program_id(0), tl.arange(0, D)
    if REPAIRED:
        row = row.to(tl.int64)
    slots = row * BLOCKS + tl.arange(0, BLOCKS)
    tops, weights = tl.load(Tops + slots), tl.load(Weights + slots)
    decay = tl.exp(tops - tl.max(tops))
    partials = tl.load(Partials + slots[:, None] * D + d[None, :]).to(tl.float32)
    if REPAIRED:
        partials *= weights[:, None]
    tl.store(Out + row * D + d, tl.sum(partials * decay[:, None], axis=0) / tl.sum(weights * decay))


@triton.jit
def one_pass_kernel(Q, K, V, Out, keys, D: tl.constexpr):
    row = tl.program_id(0)
    weighted, weight, _ = attend(Q + row * D, K, V, 0, keys, 1, D)
    tl.store(Out + row * D + tl.arange(0, D), weighted / weight)


def two_pass_attention(q, k, v, blocks, repaired=False, empty=torch.empty):
    """q is (batch * heads * queries, dim)."""
    (rows, dim), keys = q.shape, len(k)
    partials = empty((rows, blocks, dim), dtype=q.dtype, device=q.device)
    weights, tops = (empty((rows, blocks), dtype=torch.float32, device=q.device) for _ in range(2))
    out = empty(q.shape, dtype=q.dtype, device=q.device)
    partial_kernel[(rows, blocks)](q, k, v, partials, weights, tops, keys, blocks, dim, repaired)
    merge_kernel[(rows,)](partials, weights, tops, out, blocks, dim, repaired)
    return out, partials


def one_pass_attention(q, k, v):
    out = torch.empty_like(q)
    one_pass_kernel[(len(q),)](q, k, v, out, len(k), q.shape[1])
    return out


# What to audit: 64 heads of 128, and by default 32 blocks of 128 keys.


def _inputs(dtype, queries, keys):
    return [torch.empty(rows, 128, dtype=dtype, device="meta") for rows in (64 * queries, keys, keys)]


def fp16(queries=1, keys=4096, blocks=32):
    two_pass_attention(*_inputs(torch.float16, queries, keys), blocks)


def bf16(queries=1, keys=4096, blocks=32):
    two_pass_attention(*_inputs(torch.bfloat16, queries, keys), blocks)


def repaired(queries=1, keys=4096, blocks=32):
    two_pass_attention(*_inputs(torch.float16, queries, keys), blocks, repaired=True)


def one_pass(queries=1, keys=4096):
    one_pass_attention(*_inputs(torch.float16, queries, keys))
