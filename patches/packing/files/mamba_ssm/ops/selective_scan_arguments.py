"""Errors that name the argument, for calls of Mamba-1's scan that a kernel would misread."""

from __future__ import annotations

from torch import Tensor


def _check(
    name: str, t: Tensor | None, axes: str, shape: tuple[int, ...], first: Tensor, complex: bool = False
) -> None:
    if t is None:
        return
    if not isinstance(t, Tensor):
        raise TypeError(f"{name} is a {type(t).__name__}, but must be a tensor of shape ({axes}).")
    if t.shape != shape:
        raise ValueError(f"{name} has shape {tuple(t.shape)}, but must be ({axes}), which here is {shape}.")
    if t.device != first.device:
        raise ValueError(f"{name} is on {t.device}, but the input is on {first.device}. Put them on one device.")
    if name == "seq_idx":
        if t.is_floating_point() or t.is_complex():
            raise TypeError(f"seq_idx is {t.dtype}, but must hold whole numbers, such as torch.int32.")
    elif not ((t.is_floating_point() and t.element_size() > 1) or (complex and t.is_complex())):
        raise TypeError(f"{name} is {t.dtype}, but must be torch.bfloat16, torch.float16 or torch.float32.")


def _check_parameters(
    u: Tensor, A: Tensor, B: Tensor | None, C: Tensor | None, D: Tensor | None, delta_bias: Tensor | None,
    seq_idx: Tensor | None,
) -> None:  # fmt: skip
    batch, dim, seqlen = u.shape
    if A.dim() != 2 or A.shape[0] != dim:
        raise ValueError(f"A has shape {tuple(A.shape)}, but must be (dim, dstate), and the input has a dim of {dim}.")
    dstate, is_complex = A.shape[1], A.is_complex()
    _check("A", A, "dim, dstate", (dim, dstate), u, is_complex)
    tokens, numbers = ("2 * seqlen", 2 * seqlen) if is_complex else ("seqlen", seqlen)
    for name, t in ("B", B), ("C", C):
        if t is None or t.dim() == 2:
            _check(name, t, "dim, dstate", (dim, dstate), u, is_complex)
        elif t.dim() == 4:
            _check(name, t, f"batch, groups, dstate, {tokens}", (batch, t.shape[1], dstate, numbers), u)
            if t.shape[1] == 0 or dim % t.shape[1]:
                raise ValueError(f"{name} has {t.shape[1]} groups, which do not divide the input's dim of {dim}.")
        else:
            _check(name, t, f"batch, dstate, {tokens}", (batch, dstate, numbers), u)
    _check("D", D, "dim,", (dim,), u)
    _check("delta_bias", delta_bias, "dim,", (dim,), u)
    _check("seq_idx", seq_idx, "batch, seqlen", (batch, seqlen), u)


def check_scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
    delta_bias: Tensor | None, seq_idx: Tensor | None, initial_states: Tensor | None,
) -> None:  # fmt: skip
    """The arguments of selective_scan_fn."""
    for name, t in ("u", u), ("delta", delta), ("A", A), ("B", B), ("C", C):
        if not isinstance(t, Tensor):
            raise TypeError(f"{name} is {type(t).__name__}, but must be a tensor.")
    if u.dim() != 3:
        raise ValueError(f"u has shape {tuple(u.shape)}, but must be (batch, dim, seqlen).")
    for name, activation in ("u", u), ("delta", delta), ("z", z):
        _check(name, activation, "batch, dim, seqlen", tuple(u.shape), u)
    _check_parameters(u, A, B, C, D, delta_bias, seq_idx)
    _check("initial_states", initial_states, "batch, dim, dstate", (u.shape[0], *A.shape), u, A.is_complex())


def check_fused(
    xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor, delta_proj_weight: Tensor,
    out_proj_weight: Tensor, A: Tensor, B: Tensor | None, C: Tensor | None, D: Tensor | None,
    delta_bias: Tensor | None, seq_idx: Tensor | None,
) -> None:  # fmt: skip
    """The arguments of mamba_inner_fn."""
    if xz.dim() != 3 or xz.shape[1] % 2:
        raise ValueError(f"xz has shape {tuple(xz.shape)}, but must be (batch, 2 * dim, seqlen).")
    dim = xz.shape[1] // 2
    _check("xz", xz, "batch, 2 * dim, seqlen", tuple(xz.shape), xz)
    _check_parameters(xz[:, :dim], A, B, C, D, delta_bias, seq_idx)
    _check("conv1d_weight", conv1d_weight, "dim, 1, width", (dim, 1, conv1d_weight.shape[-1]), xz)
    _check("conv1d_bias", conv1d_bias, "dim,", (dim,), xz)
    _check("delta_proj_weight", delta_proj_weight, "dim, rank", (dim, delta_proj_weight.shape[-1]), xz)
    _check("out_proj_weight", out_proj_weight, "width, dim", (out_proj_weight.shape[0], dim), xz)
    projected = ((B is None) + (C is None)) * A.shape[1] * (2 if A.is_complex() else 1)
    rows = max(delta_proj_weight.shape[1] + projected, x_proj_weight.shape[0])  # It may have rows that nothing reads
    _check("x_proj_weight", x_proj_weight, "rank + 2 * dstate, dim", (rows, dim), xz)
