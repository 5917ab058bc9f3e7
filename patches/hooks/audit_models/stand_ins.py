"""Stand-ins for the compiled code that a layer calls. They give results of the right shape and layout."""

import sys
from typing import Any

import torch
import triton
import triton.language as tl

# Those that ran in place of a layer's own scan, which was therefore not audited; each with the reason.
scans_not_read: dict[str, str] = {}


# causal-conv1d. On a stock tree, a model of its addressing is audited.


def convolution_is_stock() -> bool:
    """It is taken to be patched where mamba-ssm is."""
    return "mamba_ssm.ops.conv1d_guard" not in sys.modules


@triton.jit
def causal_conv1d_addressing(x, seqlen, batch_stride, token_stride):  # type: ignore[no-untyped-def]
    """Its CUDA kernels hold strides as uint32_t. A block takes 64 tokens, in four loads of 16."""
    row = tl.program_id(0).to(tl.uint32)
    token = (tl.program_id(1) * 64 + tl.arange(0, 16)[None, :]).to(tl.uint32)
    step = (tl.arange(0, 4)[:, None] * 16).to(tl.uint32)
    x += row * tl.cast(batch_stride, tl.uint32)
    x += token * tl.cast(token_stride, tl.uint32)
    tl.load(x + step * tl.cast(token_stride, tl.uint32), mask=token + step < seqlen)


@triton.jit
def causal_conv1d_addressing_by_channel(x, batch_stride, channel_stride):  # type: ignore[no-untyped-def]
    """Where the tokens lie side by side, as in Mamba-1, a block takes one channel of one row."""
    x += tl.program_id(0).to(tl.uint32) * tl.cast(batch_stride, tl.uint32)
    tl.load(x + tl.program_id(1).to(tl.uint32) * tl.cast(channel_stride, tl.uint32))


def _address(*tensors: torch.Tensor) -> None:
    for x in tensors if convolution_is_stock() else ():
        batch, channels, seqlen = x.shape
        if x.stride(1) > 1:
            causal_conv1d_addressing_by_channel[batch, channels](x, x.stride(0), x.stride(1))
        else:
            causal_conv1d_addressing[batch, triton.cdiv(seqlen, 64)](x, seqlen, x.stride(0), x.stride(2))


def _forward(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    _address(x, out := x.clone())
    return out


def _update(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x.clone()


def _backward(x: torch.Tensor, weight: torch.Tensor, bias: Any, *rest: Any) -> tuple[Any, ...]:
    dx = torch.empty_like(x) if rest[4] is None else rest[4]
    _address(x, dx)
    return dx, torch.empty_like(weight), None if bias is None else torch.empty_like(bias), None


def _varlen_states(x: torch.Tensor, cu_seqlens: torch.Tensor, state_len: int) -> torch.Tensor:
    return x.new_empty(len(cu_seqlens) - 1, state_len, x.shape[1]).transpose(1, 2)


# Mamba-1's CUDA extension


def _scan_forward(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, z: Any, *_: Any) -> list[Any]:
    scans_not_read["selective_scan_cuda"] = (
        "it is CUDA C++. The stock one can wrap once a tensor spans 2^32 elements (before release 2.3.2),"
        " or its states, one for every 2,048 tokens, pass 2^31 numbers"
    )
    states = A.new_empty(*u.shape[:2], triton.cdiv(u.shape[2], 2048), 2 * A.shape[1])
    return [torch.empty_like(delta), states, torch.empty_like(z)]


def _scan_backward(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, z: Any, bias: Any, *rest: Any) -> list[Any]:
    recomputed = [torch.empty_like(z)] if rest[-1] else []
    return [*map(torch.empty_like, (u, delta, A, B, C, D, bias, z)), *recomputed]


# Mamba-3's MIMO kernels


def _mimo_scan(V: Any, Q: Any, MIMO_Out: Any, **_: Any) -> Any:
    scans_not_read["Mamba-3's MIMO scan"] = "it is written in TileLang and CuTe"
    out = V + Q.sum().to(V.dtype)  # So that the backward pass reaches the norm before it.
    return out if MIMO_Out is not None else out[:, :, None].repeat(1, 1, Q.shape[2], 1, 1)


MODULES: dict[str, dict[str, Any]] = {
    "huggingface_hub": {"PyTorchModelHubMixin": type("PyTorchModelHubMixin", (), {})},
    "causal_conv1d": {"causal_conv1d_fn": _forward, "causal_conv1d_update": _update, "HAS_64BIT_OFFSETS": True},
    "causal_conv1d.causal_conv1d_varlen": {"causal_conv1d_varlen_states": _varlen_states},
    "causal_conv1d.cpp_functions": {
        "causal_conv1d_fwd_function": _forward,
        "causal_conv1d_bwd_function": _backward,
        "causal_conv1d_update_function": _update,
    },
    "causal_conv1d_cuda": {"causal_conv1d_fwd": _forward, "causal_conv1d_bwd": _backward},
    "selective_scan_cuda": {"fwd": _scan_forward, "bwd": _scan_backward, "HAS_64BIT_OFFSETS": True},
    "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo": {"mamba3_mimo": _mimo_scan},
}
