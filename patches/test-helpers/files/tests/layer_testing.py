"""What the layers' tests share: the layers' mathematics in float64, and stand-ins for the two CUDA extensions.

The references go token by token and share no code with the package. They take float64 tensors.
"""

import contextlib
import functools
import importlib
import math
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from kernel_testing import autotuners, fill_new_memory, module, separate_imports

NO_LIMIT = (0.0, math.inf)


# References


def document_starts(seq_idx):
    """True at each token that begins a document but its row's first. Padding, with a negative number, is skipped."""
    starts = []
    for row in seq_idx.tolist():
        last = None
        for number in row:
            starts.append(number >= 0 and last not in (None, number))
            last = number if number >= 0 else last
    return torch.tensor(starts, device=seq_idx.device).view(seq_idx.shape)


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


def recurrence(
    x,
    dt,
    A,
    B,
    C,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    dt_softplus=False,
    dt_limit=NO_LIMIT,
):
    """Mamba-2's scan, with the arguments of mamba_chunk_scan_combined. Returns out and the state after each token."""
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    dt = dt if seq_idx is None else dt * (seq_idx >= 0)[..., None]
    decay = (dt * A).exp()
    decay = decay if seq_idx is None else decay * ~document_starts(seq_idx)[..., None]
    B, C = [t.repeat_interleave(x.shape[2] // t.shape[2], dim=2) for t in (B, C)]
    state, states, out = 0 if initial_states is None else initial_states, [], []
    for decay_t, x_t, B_t, C_t in zip(
        *[t.unbind(1) for t in (decay[..., None, None], (x * dt[..., None])[..., None], B[..., None, :], C[..., None])]
    ):
        state = state * decay_t + x_t * B_t
        states.append(state)
        out.append(state @ C_t)
    out = torch.stack(out, dim=1)[..., 0]
    out = out if D is None else out + x * D.reshape(len(A), -1)
    return out if z is None else out * F.silu(z), states


def selective_recurrence(
    u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, initial_states=None, seq_idx=None
):
    """Mamba-1's scan, with the arguments of selective_scan_fn. Returns out and the last state."""
    _batch, dim, seqlen = u.shape

    def per_token(t):
        if t.dim() == 2:
            return [t] * seqlen
        t = torch.complex(t[..., 0::2], t[..., 1::2]) if A.is_complex() else t
        t = t[:, None] if t.dim() == 3 else t
        return t.repeat_interleave(dim // t.shape[1], dim=1).unbind(-1)

    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = F.softplus(delta) if delta_softplus else delta
    if seq_idx is not None:
        delta, starts = delta * (seq_idx >= 0)[:, None], document_starts(seq_idx)
    state, out = 0 if initial_states is None else initial_states, []
    for t, (u_t, delta_t, B_t, C_t) in enumerate(
        zip(u[:, :, None].unbind(-1), delta[:, :, None].unbind(-1), per_token(B), per_token(C))
    ):
        state = state if seq_idx is None else state * ~starts[:, t, None, None]
        state = state * (delta_t * A).exp() + delta_t * u_t * B_t
        out.append((state * C_t).sum(-1))
    out = torch.stack(out, dim=-1)
    out = 2 * out.real if A.is_complex() else out
    out = out if D is None else out + u * D[:, None]
    return out if z is None else out * F.silu(z), state


def norm(x, weight, bias=None, z=None, eps=1e-6, group_size=None, norm_before_gate=True, is_rms_norm=True):
    gate = 1 if z is None else F.silu(z)
    x = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    x = x if is_rms_norm else x - x.mean(-1, keepdim=True)
    x = (x / (x.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2) * weight
    x = x if bias is None else x + bias
    return x * gate if norm_before_gate else x


def mamba2_mixer(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    headdim,
    initial_states=None,
    seq_idx=None,
    dt_limit=NO_LIMIT,
    activation="silu",
    rmsnorm_weight=None,
    rmsnorm_eps=1e-6,
    outproj_weight=None,
    outproj_bias=None,
    ngroups=1,
    norm_before_gate=True,
    noise=0.0,
):
    """With the arguments of mamba_split_conv1d_scan_combined. Returns out and the state after each token.

    noise stands for the rounding of the scan's output, relative to its values.
    """
    dim, conv_dim = len(A) * headdim, len(conv1d_weight)
    d_mlp = (zxbcdt.shape[-1] - dim - conv_dim - len(A)) // 2
    z0, x0, z, xBC, dt = zxbcdt.split([d_mlp, d_mlp, dim, conv_dim, len(A)], dim=-1)
    xBC = convolution(xBC, conv1d_weight, conv1d_bias, seq_idx, silu=activation is not None)
    B, C = xBC[..., dim:].unflatten(-1, (2, ngroups, -1)).unbind(2)
    y, states = recurrence(
        xBC[..., :dim].unflatten(-1, (-1, headdim)),
        dt,
        A,
        B,
        C,
        D,
        None,
        dt_bias,
        initial_states,
        seq_idx,
        True,
        dt_limit,
    )
    if noise:
        y = y + noise * y.detach() * torch.randn_like(y)
    if rmsnorm_weight is None:
        y = y.flatten(2) * F.silu(z)
    else:
        y = norm(y.flatten(2), rmsnorm_weight, None, z, rmsnorm_eps, dim // ngroups, norm_before_gate)
    y = torch.cat([F.silu(z0) * x0, y], dim=-1)
    return y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias), states


def mamba1_mixer(
    xz,
    conv1d_weight,
    conv1d_bias,
    x_proj_weight,
    delta_proj_weight,
    out_proj_weight,
    out_proj_bias,
    A,
    B=None,
    C=None,
    D=None,
    delta_bias=None,
    B_proj_bias=None,
    C_proj_bias=None,
    delta_softplus=True,
    b_rms_weight=None,
    c_rms_weight=None,
    dt_rms_weight=None,
    b_c_dt_rms_eps=1e-6,
    seq_idx=None,
):
    """With the arguments of mamba_inner_fn."""

    def finished(t, bias, rms_weight):
        t = t if bias is None else t + bias
        return (t if rms_weight is None else norm(t, rms_weight, eps=b_c_dt_rms_eps)).mT

    def interleaved(t):
        return t.unflatten(1, (-1, 2)).mT.flatten(2) if A.is_complex() else t

    x, z = xz.chunk(2, dim=1)
    x = convolution(x.mT, conv1d_weight[:, 0], conv1d_bias, seq_idx)
    rank, dstate = delta_proj_weight.shape[1], A.shape[1] * (2 if A.is_complex() else 1)
    projected = F.linear(x, x_proj_weight)
    delta = finished(F.linear(projected[..., :rank], delta_proj_weight), None, dt_rms_weight)
    B = interleaved(finished(projected[..., rank : rank + dstate], B_proj_bias, b_rms_weight)) if B is None else B
    C = interleaved(finished(projected[..., -dstate:], C_proj_bias, c_rms_weight)) if C is None else C
    y, _ = selective_recurrence(x.mT, delta, A, B, C, D, z, delta_bias, delta_softplus, seq_idx=seq_idx)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


def exact(t):
    return t if t is None else t.to(torch.complex128 if t.is_complex() else torch.float64)


def assert_close(got, expected, tolerance=1e-4):
    """No element may be off by more than that share of the largest. On a GPU, fp32 products have 10 bits."""
    tolerance = max(tolerance, 2e-2) if got.is_cuda else tolerance
    assert got.shape == expected.shape
    error, largest = (exact(got) - exact(expected)).abs().max().item(), expected.abs().max().item()
    assert error <= tolerance * largest, f"off by {error:.3g}, with values up to {largest:.3g}"


def assert_same_gradients(got, expected, leaves, tolerance=1e-4):
    """Two results of the same leaves must agree, and so must their gradients."""
    assert_close(got, expected, tolerance)
    dout = torch.randn(got.shape, device=got.device, dtype=got.dtype)
    for pair in zip(torch.autograd.grad(got, leaves, dout), torch.autograd.grad(expected, leaves, dout.to(expected))):
        assert_close(*pair, tolerance)


# Stand-ins. They compute with the references, and refuse what the real packages refuse.


def _gradients(function, inputs, dout):
    with torch.enable_grad():
        leaves = [t if t is None else exact(t.detach()).requires_grad_() for t in inputs]
        found = iter(torch.autograd.grad(function(*leaves), [t for t in leaves if t is not None], exact(dout)))
    return [t if t is None else next(found).to(t.dtype) for t in inputs]


def _check_conv(x, weight, seq_idx):
    channel_last = x.stride(1) == 1 and x.stride(2) > 1
    assert 1 in x.stride()[1:] and 2 <= weight.shape[1] <= 4
    assert not channel_last or x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == 0, "not a multiple of 8"
    assert seq_idx is None or (channel_last and seq_idx.dtype == torch.int32 and seq_idx.is_contiguous())
    if seq_idx is not None:  # The real kernel joins equal numbers even across another document
        for back in range(2, weight.shape[1]):
            same = (seq_idx[:, back:] == seq_idx[:, :-back]) & (seq_idx[:, back:] >= 0)
            between = seq_idx[:, 1 : 1 - back]
            assert ((seq_idx[:, back:] == between) | (between < 0))[same].all(), "two documents with one number"


def _conv_fwd(x, weight, bias, seq_idx, initial_states, final_states_out, silu):
    assert initial_states is final_states_out is None
    _check_conv(x, weight, seq_idx)
    return torch.empty_like(x).copy_(convolution(exact(x).mT, exact(weight), exact(bias), seq_idx, silu).mT)


def _conv_bwd(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, return_dinitial_states, silu):
    _check_conv(x, weight, seq_idx)
    dx = torch.empty_like(x) if dx is None else dx
    assert dx.stride(1 if x.stride(1) == 1 and x.stride(2) > 1 else 2) == 1
    # The real kernel knows padding only in the forward pass, and here takes it for documents
    parts = [None] if seq_idx is None else [seq_idx, ~seq_idx]
    grads = _gradients(
        lambda x, *rest: sum(convolution(x.mT, *rest, part, silu).mT for part in parts), (x, weight, bias), dout
    )
    return dx.copy_(grads[0]), *grads[1:], None


def _conv_fn(x, weight, bias=None, seq_idx=None, *, activation=None):
    _check_conv(x if 1 in x.stride()[1:] else x.contiguous(), weight, seq_idx)
    return convolution(exact(x).mT, exact(weight), exact(bias), seq_idx, activation is not None).mT.to(x.dtype)


def _conv_update(x, conv_state, weight, bias=None, activation=None):
    assert conv_state.dtype == x.dtype and len(conv_state) == len(x) and 2 <= weight.shape[1] <= 4
    conv_state.copy_(torch.cat([conv_state[..., 1:], x[..., None]], dim=-1))
    return convolution(exact(conv_state).mT, exact(weight), exact(bias), silu=activation is not None)[:, -1].to(x.dtype)


def _conv_varlen_states(x, cu_seqlens, state_len):
    return torch.stack([F.pad(part.T, (state_len, 0))[:, -state_len:] for part in x.split(cu_seqlens.diff().tolist())])


def _scan_fwd(u, delta, A, B, C, D, z, delta_bias, delta_softplus):
    assert all(t is None or t.stride(-1) == 1 or t.shape[-1] == 1 for t in (u, delta, D, z, delta_bias))
    assert all(t.dim() == 2 or (t.dim() == 4 and t.dtype == u.dtype) for t in (B, C)) and delta.dtype == u.dtype
    assert C.dim() == 2 or C.shape[1] == (B.shape[1] if B.dim() == 4 else 1), "C must have B's groups"
    out, state = selective_recurrence(*map(exact, (u, delta, A, B, C, D, None, delta_bias)), delta_softplus)
    state = state / B if B.dim() == 2 else state  # The real kernel leaves a constant B out of its states
    results = [out.to(u.dtype), state.to(A.dtype).repeat_interleave(2, dim=-1)[:, :, None]]
    return results if z is None else [*results, (out * F.silu(exact(z))).to(u.dtype)]


def _scan_bwd(u, delta, A, B, C, D, z, delta_bias, dout, x, out, dz, delta_softplus, recompute_out_z):
    assert not A.is_complex() or all(t.dim() == 2 or t.shape[1] == 1 for t in (B, C)), "it would write out of bounds"
    grads = _gradients(
        lambda *t: selective_recurrence(*t, delta_softplus)[0], (u, delta, A, B, C, D, z, delta_bias), dout
    )
    z_grad = grads.pop(6)
    if z is not None:
        grads.append(z_grad if dz is None else dz.copy_(z_grad))
    return [*grads, (exact(out) * F.silu(exact(z))).to(u.dtype)] if recompute_out_z else grads


STAND_INS = {
    name: module(name, **contents)
    for name, contents in {
        "causal_conv1d": {"__version__": "1.7.0", "causal_conv1d_fn": _conv_fn, "causal_conv1d_update": _conv_update},
        "causal_conv1d.causal_conv1d_varlen": {"causal_conv1d_varlen_states": _conv_varlen_states},
        "causal_conv1d.cpp_functions": {
            "causal_conv1d_fwd_function": _conv_fwd,
            "causal_conv1d_bwd_function": _conv_bwd,
            "causal_conv1d_update_function": None,
        },
        "causal_conv1d_cuda": {"causal_conv1d_fwd": _conv_fwd, "causal_conv1d_bwd": _conv_bwd},
        "selective_scan_cuda": {"fwd": _scan_fwd, "bwd": _scan_bwd},
    }.items()
}


# The code under test


class Code:
    """The package's public names, each imported on first use, with one config for each kernel."""

    MODULES: ClassVar = {
        "modules.mamba2": ["Mamba2"],
        "modules.mamba2_simple": ["Mamba2Simple"],
        "modules.mamba_simple": ["Mamba"],
        "modules.mha": ["MHA"],
        "ops.selective_scan_interface": ["mamba_inner_fn", "selective_scan_fn"],
        "ops.triton.layernorm_gated": ["layernorm_fn"],
        "ops.triton.selective_state_update": ["selective_state_update"],
        "ops.triton.ssd_chunk_scan": ["chunk_scan"],
        "ops.triton.ssd_combined": [
            "mamba_chunk_scan",
            "mamba_chunk_scan_combined",
            "mamba_split_conv1d_scan_combined",
        ],
    }

    def module(self, name):
        found = importlib.import_module("mamba_ssm." + name)
        for kernel in autotuners():
            if not hasattr(kernel, "all_configs"):
                kernel.all_configs = kernel.configs
                kernel.configs = [min(kernel.configs, key=lambda c: list(c.kwargs.values()))]
        return found

    def __getattr__(self, name):
        homes = [home for home, names in self.MODULES.items() if name in names]
        if not homes:
            raise AttributeError(name)
        return getattr(self.module(homes[0]), name)


@functools.lru_cache
def _imports(extensions):
    return {"stand-in": dict(STAND_INS), "missing": dict.fromkeys(STAND_INS), "installed": {}}[extensions]


@contextlib.contextmanager
def code_with(extensions):
    """The package, where causal-conv1d and selective_scan_cuda are "stand-in", "missing" or as "installed"."""
    with separate_imports(_imports(extensions)), pytest.MonkeyPatch.context() as patch:
        fill_new_memory(patch, math.nan)
        yield Code()


@pytest.fixture
def strict_code():
    torch.manual_seed(0)
    with code_with("stand-in") as found:
        yield found


@pytest.fixture
def code(monkeypatch):
    """With a convolution that takes any layout, so that a test's layer can be tiny."""
    torch.manual_seed(0)
    monkeypatch.setitem(globals(), "_check_conv", lambda *_: None)
    with code_with("stand-in") as found:
        yield found


class Cache:
    """What a layer reads of InferenceParams."""

    def __init__(self):
        self.seqlen_offset, self.key_value_memory_dict = 0, {}
        self.max_seqlen, self.batch_size_offset, self.lengths_per_sample = 16, 0, None  # For attention


def in_pieces(layer, u, lengths, cache=None, seq_idx=None):
    """The layer's output for u, fed to it in pieces of these lengths."""
    cache, outs = cache or Cache(), []
    for i, piece in enumerate(u.split(lengths, dim=1)):
        packing = {} if seq_idx is None else {"seq_idx": seq_idx.split(lengths, dim=1)[i]}
        outs.append(layer(piece, inference_params=cache, **packing))
        cache.seqlen_offset += piece.shape[1]
    return torch.cat(outs, dim=1)


def small_mamba2(Layer, device, **options):
    return Layer(
        **{"d_model": 8, "d_state": 4, "headdim": 16, "chunk_size": 16, "layer_idx": 0, "device": device} | options
    )
