"""The convolution within ssd_fast_layer.py: channels last, a width of up to 4, and no states.

    y[t] = activation(bias + the sum over lag of w[lag] x[t - lag]), of the tokens in t's own document

causal_conv1d has kernels for every case, but that package may be missing, and its launches cannot be part of a plan.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mamba_ssm.ops.triton.launcher import Buffer, Plan, jit_for_all_sizes
from mamba_ssm.ops.triton.layernorm_gated_fast import sum_shares
from mamba_ssm.ops.triton.self_check import checked

MAX_WIDTH = 4
FORWARD = [{"BLOCK": 256, "STEPS": 8, "STAGES": n, "num_warps": 1} for n in (3, 1)]
BACKWARD = [{"BLOCK": 128, "STEPS": 4, "STAGES": n, "num_warps": 1} for n in (5, 1)]


@triton.jit
def _token(ptr, stride, seq_idx_ptr, t, first, end, in_width):
    """A token's channels and its document's number. Outside the row they are zeros."""
    values = tl.load(ptr + t * stride, mask=(first <= t) & (t < end) & in_width, other=0.0)
    document = 0 * t if seq_idx_ptr is None else tl.load(seq_idx_ptr + tl.minimum(tl.maximum(t, first), end - 1))
    return values.to(tl.float32), document


@triton.jit
def _weight(weight_ptrs, in_width, LAG: tl.constexpr, TAPS: tl.constexpr):
    return tl.load(weight_ptrs + TAPS - 1 - LAG, mask=in_width & (LAG < TAPS), other=0.0).to(tl.float32)


@jit_for_all_sizes("weight_ptr", "bias_ptr", "seq_idx_ptr")
def conv_kernel(
    x_ptr, weight_ptr, bias_ptr, seq_idx_ptr, y_ptr, dy_ptr, dx_ptr, weight_shares_ptr, bias_shares_ptr,
    seqlen, width, span, stride_x,
    TAPS: tl.constexpr, SILU: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Walk BLOCK channels along `span` tokens. Write y; or, given dy, dx and a share of the parameters' gradients.

    The last three tokens stay in registers. The digit in a name says how many tokens back it is.
    """
    blocks, spans = tl.cdiv(width, BLOCK), tl.cdiv(seqlen, span)
    part, channels = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    start = part % spans * span
    origin, first, end = (part // spans).to(tl.int64) * seqlen + start, -start, seqlen - start
    width, stride_x = width // ALIGN * ALIGN, stride_x // ALIGN * ALIGN  # So that Triton knows it
    in_width, length = channels < width, tl.minimum(span, end)
    in_x, in_y = origin * stride_x + channels, origin * width + channels
    if seq_idx_ptr is not None:
        seq_idx_ptr += origin
    weights, zeros = weight_ptr + channels * TAPS, tl.zeros((BLOCK,), tl.float32)
    w0, w1 = _weight(weights, in_width, 0, TAPS), _weight(weights, in_width, 1, TAPS)
    w2, w3 = _weight(weights, in_width, 2, TAPS), _weight(weights, in_width, 3, TAPS)
    bias = zeros if bias_ptr is None else tl.load(bias_ptr + channels, mask=in_width, other=0.0).to(tl.float32)
    x1, document1 = _token(x_ptr + in_x, stride_x, seq_idx_ptr, -1, first, end, in_width)
    x2, document2 = _token(x_ptr + in_x, stride_x, seq_idx_ptr, -2, first, end, in_width)
    x3, document3 = _token(x_ptr + in_x, stride_x, seq_idx_ptr, -3, first, end, in_width)
    dx1, dx2, dx3, dw0, dw1, dw2, dw3, dbias = zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros

    # A token's gradient is whole only after the three next ones.
    for some in tl.range(0, length if dy_ptr is None else length + 3, STEPS, num_stages=STAGES):
        for step in tl.static_range(STEPS):
            t = some + step
            x0, document = _token(x_ptr + in_x, stride_x, seq_idx_ptr, t, first, end, in_width)
            sees1, sees2 = (document1 == document) & (TAPS > 1), (document2 == document) & (TAPS > 2)
            sees3 = (document3 == document) & (TAPS > 3)
            seen1, seen2, seen3 = tl.where(sees1, x1, 0.0), tl.where(sees2, x2, 0.0), tl.where(sees3, x3, 0.0)
            total = bias + w3 * seen3 + w2 * seen2 + w1 * seen1 + w0 * x0
            root = tl.rsqrt(1 + tl.exp2(-1.4426950408889634 * total))  # Of the sigmoid, with no division
            opening = root * root
            if dy_ptr is None:
                y = tl.where(document >= 0, total * opening if SILU else total, 0.0)
                tl.store(y_ptr + in_y + t * width, y, mask=(t < length) & in_width)
            else:
                dtotal = _token(dy_ptr + in_y, width, None, t, first, end, in_width)[0]
                if SILU:
                    dtotal *= opening + opening * (total - total * opening)
                dtotal = tl.where(document >= 0, dtotal, 0.0)
                own = tl.where(t < length, dtotal, 0.0)
                dw0, dw1, dw2, dw3 = dw0 + own * x0, dw1 + own * seen1, dw2 + own * seen2, dw3 + own * seen3
                dbias += own
                whole = tl.where(sees3, dx3 + w3 * dtotal, dx3)
                tl.store(dx_ptr + in_x + (t - 3) * stride_x, whole, mask=(t >= 3) & (t - 3 < length) & in_width)
                dx3, dx2 = tl.where(sees2, dx2 + w2 * dtotal, dx2), tl.where(sees1, dx1 + w1 * dtotal, dx1)
                dx1 = w0 * dtotal
            x1, x2, x3 = x0, x1, x2
            document1, document2, document3 = document, document1, document2

    if dy_ptr is not None:
        shares, taps = part.to(tl.int64) * width + channels, tl.arange(0, 4)[None, :] - (4 - TAPS)
        dweight = tl.reshape(tl.join(tl.join(dw3, dw1), tl.join(dw2, dw0)), (BLOCK, 4))
        tl.store(weight_shares_ptr + shares[:, None] * TAPS + taps, dweight, mask=in_width[:, None] & (taps >= 0))
        if bias_ptr is not None:
            tl.store(bias_shares_ptr + shares, dbias, mask=in_width)


def _example(**call: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Two rows of several spans, with padding and documents of all the shortest lengths."""
    seqlen, width, taps, generator = 75, 264, call["weight"].shape[1], torch.Generator().manual_seed(0)
    small = dict(call)
    for name, like in call.items():
        if isinstance(like, Buffer):
            shape = (width, taps) if "weight" in name else (width,) if "bias" in name else (2, seqlen, width)
            small[name] = torch.randn(shape, generator=generator, dtype=torch.float32).to(like.dtype)
    documents = torch.zeros(2, seqlen, dtype=torch.int32)
    if call["seq_idx"]:
        documents[0] = torch.bucketize(torch.arange(seqlen), torch.tensor([20, 21, 23, 26, 33]), right=True)
        documents[1, 60:66] = -1
        small["seq_idx"] = documents
    leaves = {name: small[name].double().requires_grad_() for name in ("x", "weight", "bias") if call[name]}
    sees = F.pad(documents, (taps - 1, 0)).unfold(1, taps, 1) == documents[..., None]
    windows = F.pad(leaves["x"], (0, 0, taps - 1, 0)).unfold(1, taps, 1) * sees[:, :, None]
    total = (windows * leaves["weight"]).sum(-1) + leaves.get("bias", 0)
    y = (F.silu(total) if call["silu"] else total) * (documents >= 0)[..., None]
    if "dy" not in call:
        return small, {"y": y.detach()}
    grads = torch.autograd.grad((y * small["dy"]).sum(), list(leaves.values()))
    return small, {f"d{name}": grad for name, grad in zip(leaves, grads)}


@checked(_example)
def convolve(
    plan: Plan,
    x: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    seq_idx: Buffer | None,
    silu: bool,
    align: int,
    y: Buffer | None = None,
    dy: Buffer | None = None,
    dx: Buffer | None = None,
    dweight: Buffer | None = None,
    dbias: Buffer | None = None,
) -> None:
    """Write y; or, given dy, the three gradients. `align` divides the width and the stride of x's rows.

    x and dx (batch, seqlen, width) are columns of contiguous tensors of one shape. All else is contiguous.
    """
    (batch, seqlen, width), taps = x.shape, weight.shape[1]
    # A long span repeats less work at its ends and has fewer shares, but a small call needs many programs.
    span = min(max(triton.next_power_of_2(batch * seqlen * width >> 20), 32), 256) if dy else 32
    parts = batch * -(-seqlen // span)
    shares = {total: plan.scratch(parts, *total.shape) for total in (dweight, dbias) if total}
    plan.launch(
        conv_kernel,
        grid=lambda setting: (parts * -(-width // setting["BLOCK"]),),
        settings=BACKWARD if dy else FORWARD,
        x_ptr=x,
        weight_ptr=weight,
        bias_ptr=bias,
        seq_idx_ptr=seq_idx,
        y_ptr=y,
        dy_ptr=dy,
        dx_ptr=dx,
        weight_shares_ptr=dweight and shares[dweight],
        bias_shares_ptr=dbias and shares[dbias],
        seqlen=seqlen,
        width=width,
        span=span,
        stride_x=x.strides[1],
        TAPS=taps,
        SILU=silu,
        ALIGN=align,
    )
    for total, its_shares in shares.items():
        sum_shares(plan, its_shares, total)
