"""The combined scan's forward and backward as custom ops, which torch.compile calls without tracing them.

A compiled scan thus runs the same kernels, autotuned the same way, as an eager one.
An op cannot return None, so an empty tensor stands for each absent result.
"""

import functools
from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import Tensor


def when_compiling(traced: Callable[..., Any], eager: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `traced` for torch.compile, and otherwise `eager`, which so pays for no dispatch."""

    @functools.wraps(eager)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (traced if torch.compiler.is_dynamo_compiling() else eager)(*args, **kwargs)

    return either


def _if_given(state_dtype: Optional[torch.dtype]) -> dict[str, torch.dtype]:
    """Only later versions of the scan take this argument."""
    return {} if state_dtype is None else {"state_dtype": state_dtype}


@torch.library.custom_op("mamba_ssm::chunk_scan_combined_fwd", mutates_args=())
def _fwd_op(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Optional[Tensor],
    z: Optional[Tensor],
    dt_bias: Optional[Tensor],
    initial_states: Optional[Tensor],
    seq_idx: Optional[Tensor],
    cu_seqlens: Optional[Tensor],
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
    state_dtype: Optional[torch.dtype],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from mamba_ssm.ops.triton.ssd_combined import _mamba_chunk_scan_combined_fwd

    out, out_x, _, _, _, final_states, *rest = _mamba_chunk_scan_combined_fwd(
        x,
        dt,
        A,
        B,
        C,
        chunk_size,
        D,
        z,
        dt_bias,
        initial_states,
        seq_idx,
        cu_seqlens,
        dt_softplus,
        (dt_min, dt_max),
        **_if_given(state_dtype),
    )
    return out, x.new_empty(0) if out_x is None else out_x, final_states, rest[0] if rest else x.new_empty(0)


@_fwd_op.register_fake
def _(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _chunk_size, _D, z, _dt_bias, _initial_states, _seq_idx, cu_seqlens, *_, state_dtype = rest
    batch, _, nheads, headdim = x.shape
    state = (nheads, headdim, B.shape[-1])
    out = x.new_empty(x.shape)
    out_x = x.new_empty(0 if z is None else x.shape)
    final_states = x.new_empty(batch, *state, dtype=torch.float32)
    varlen_states = (
        x.new_empty(0) if cu_seqlens is None else C.new_empty(cu_seqlens.shape[0] - 1, *state, dtype=state_dtype)
    )
    return out, out_x, final_states, varlen_states


def scan_fwd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    dt_bias: Optional[Tensor] = None,
    initial_states: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    cu_seqlens: Optional[Tensor] = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    state_dtype: Optional[torch.dtype] = None,
) -> tuple[Optional[Tensor], ...]:
    """Takes and returns what _mamba_chunk_scan_combined_fwd does, but None for the intermediates that nobody reads."""
    out, out_x, *rest = _fwd_op(
        x,
        dt,
        A,
        B,
        C,
        chunk_size,
        D,
        z,
        dt_bias,
        initial_states,
        seq_idx,
        cu_seqlens,
        dt_softplus,
        *dt_limit,
        state_dtype,
    )
    return (out, None if z is None else out_x, None, None, None, *(rest[:-1] if cu_seqlens is None else rest))


@torch.library.custom_op("mamba_ssm::chunk_scan_combined_bwd", mutates_args=("dx", "ddt", "dB", "dC", "dz"))
def _bwd_op(
    dout: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    out: Tensor,
    chunk_size: int,
    D: Optional[Tensor],
    z: Optional[Tensor],
    dt_bias: Optional[Tensor],
    initial_states: Optional[Tensor],
    dfinal_states: Optional[Tensor],
    seq_idx: Optional[Tensor],
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
    dx: Tensor,
    ddt: Tensor,
    dB: Tensor,
    dC: Tensor,
    dz: Optional[Tensor],
    recompute_output: bool,
    state_dtype: Optional[torch.dtype],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    from mamba_ssm.ops.triton.ssd_combined import _mamba_chunk_scan_combined_bwd

    _, _, dA, _, _, dD, _, ddt_bias, dinitial_states, *rest = _mamba_chunk_scan_combined_bwd(
        dout,
        x,
        dt,
        A,
        B,
        C,
        out,
        chunk_size,
        D,
        z,
        dt_bias,
        initial_states,
        dfinal_states,
        seq_idx,
        dt_softplus,
        (dt_min, dt_max),
        dx,
        ddt,
        dB,
        dC,
        dz,
        recompute_output,
        **_if_given(state_dtype),
    )

    def like(given: Optional[Tensor], result: Optional[Tensor]) -> Tensor:
        return x.new_empty(0) if given is None or result is None else result.to(given.dtype).contiguous()

    out_again = rest[0] if recompute_output else None
    return like(A, dA), like(D, dD), like(dt_bias, ddt_bias), like(initial_states, dinitial_states), like(x, out_again)


@_bwd_op.register_fake
def _(dout: Tensor, x: Tensor, dt: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _B, _C, _out, _chunk_size, D, _z, dt_bias, initial_states, *_, recompute_output, _state_dtype = rest
    return tuple(
        x.new_empty(0) if like is None else like.new_empty(like.shape)
        for like in (A, D, dt_bias, initial_states, x if recompute_output else None)
    )


def scan_bwd(
    dout: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    out: Tensor,
    chunk_size: int,
    D: Optional[Tensor] = None,
    z: Optional[Tensor] = None,
    dt_bias: Optional[Tensor] = None,
    initial_states: Optional[Tensor] = None,
    dfinal_states: Optional[Tensor] = None,
    seq_idx: Optional[Tensor] = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    dx: Optional[Tensor] = None,
    ddt: Optional[Tensor] = None,
    dB: Optional[Tensor] = None,
    dC: Optional[Tensor] = None,
    dz: Optional[Tensor] = None,
    recompute_output: bool = False,
    state_dtype: Optional[torch.dtype] = None,
) -> tuple[Optional[Tensor], ...]:
    """Takes and returns what _mamba_chunk_scan_combined_bwd does."""
    dx, ddt, dB, dC, dz = [
        torch.empty_like(t) if grad is None and t is not None else grad
        for t, grad in ((x, dx), (dt, ddt), (B, dB), (C, dC), (z, dz))
    ]
    dA, dD, ddt_bias, dinitial_states, outz = _bwd_op(
        dout,
        x,
        dt,
        A,
        B,
        C,
        out,
        chunk_size,
        D,
        z,
        dt_bias,
        initial_states,
        dfinal_states,
        seq_idx,
        dt_softplus,
        *dt_limit,
        dx,
        ddt,
        dB,
        dC,
        dz,
        recompute_output and z is not None,
        state_dtype,
    )
    grads = (
        dx,
        ddt,
        dA,
        dB,
        dC,
        None if D is None else dD,
        dz,
        None if dt_bias is None else ddt_bias,
        None if initial_states is None else dinitial_states,
    )
    return (*grads, out if z is None else outz) if recompute_output else grads
