"""What Mamba-3's tests share: its mathematics in float64, and a way to run its SISO kernels anywhere.

For each head, with R(a) the rotation of neighbouring pairs by the angles a, and s = sigmoid(trap):

    a[t] = a[t-1] + pi * tanh(angles[t]) * dt[t]
    k[t] = R(a[t]) (K[t] + K_bias),  q[t] = R(a[t]) (Q[t] + Q_bias)
    h[t] = exp(A[t] dt[t]) (h[t-1] + (1 - s[t]) dt[t] v[t-1] k[t-1]') + s[t] dt[t] v[t] k[t]'
    y[t] = (h[t] q[t] + D v[t]) * silu(z[t])
"""

import contextlib
import copy
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import INTERPRET
from helpers.autotuning import autotuners
from helpers.devices import stand_in_for_gpu
from helpers.importing import load, separate_imports
from helpers.new_memory import fill_new_memory

import triton.language as tl  # isort: skip

DEVICE = "cpu" if INTERPRET else "cuda"
TOLERANCE = 1e-3 if INTERPRET else 6e-2  # On a GPU the kernels compute in bfloat16
KERNELS = {
    name: load(f"ops.triton.mamba3.{name}")
    for name in ("angle_dt", "mamba3_siso_fwd", "mamba3_siso_bwd", "mamba3_siso_step", "mamba3_siso_combined")
}
siso = KERNELS["mamba3_siso_combined"].mamba3_siso_combined
Mamba3 = load("modules.mamba3").Mamba3


# Running the kernels


def _tanh(x):
    return 1 - 2 / (1 + tl.exp(2 * x))


WITHOUT_PTX = {
    "cos_approx": lambda x: tl.cos(x),
    "sin_approx": lambda x: tl.sin(x),
    "tanh_approx": _tanh,
    "sech2_approx": lambda x: 1 - _tanh(x) * _tanh(x),
}


class Float32Torch:
    """torch for the kernels' host code in the interpreter, which cannot compute in bfloat16."""

    bfloat16 = torch.float32

    def __getattr__(self, name):
        return getattr(torch, name)


@contextlib.contextmanager
def kernels_running():
    """One config for each kernel, and new memory full of NaN."""
    with pytest.MonkeyPatch.context() as patch:
        torch.manual_seed(0)
        fill_new_memory(patch, math.nan)
        for kernel in autotuners():
            patch.setattr(kernel, "configs", [next((c for c in kernel.configs if c.num_warps == 4), kernel.configs[0])])
        if INTERPRET:
            stand_in_for_gpu(patch)
            patch.setattr(torch.Tensor, "is_cuda", True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
            for module in KERNELS.values():
                for name, replacement in {**WITHOUT_PTX, "torch": Float32Torch()}.items():
                    patch.setattr(module, name, replacement, raising=False)
        yield


@pytest.fixture(params=["interpreter", "gpu"])
def mamba3_kernels(request):
    if (request.param == "interpreter") != INTERPRET:
        pytest.skip("needs a GPU" if INTERPRET else "needs TRITON_INTERPRET=1")
    with kernels_running():
        yield


class BackwardKernelReached(Exception):
    pass


@contextlib.contextmanager
def mimo_without_tilelang():
    """MIMO's host code, with stand-ins for its kernels. The forward ones give zeros."""

    def forward(Q, K, V, *_, cu_seqlens=None, **__):
        count = len(V) if cu_seqlens is None else len(cu_seqlens) - 1
        return torch.zeros_like(V), V.new_zeros(count, 1, 1, 1), V.new_zeros(count, 1)

    package = "mamba_ssm.ops.tilelang.mamba3.mamba3_mimo"
    stand_ins = {f"{package}_{part}": mock.Mock() for part in ("fwd", "fwd_varlen", "bwd", "bwd_varlen")}
    with separate_imports(stand_ins):
        mimo = load(package.partition(".")[2])
        mimo.mamba_mimo_forward = mimo.mamba_mimo_forward_varlen = forward
        mimo.mamba_mimo_bwd_combined = mock.Mock(side_effect=BackwardKernelReached)
        mimo.angle_dt_fwd = lambda angles, *_, **__: (angles, angles[:, 0])
        mimo.compute_dacs_segsum_triton = mimo.compute_dacs_segsum_triton_varlen = lambda *_, **__: [None] * 3
        yield SimpleNamespace(call=lambda *args, **kwargs: _call_mimo(mimo, *args, **kwargs), modules=sys.modules)


def _call_mimo(mimo, V, state=16, **options):
    Q = V.new_zeros(*V.shape[:2], 4, 1, state)
    unused = dict.fromkeys(("ADT", "DT", "Trap", "Q_bias", "K_bias", "MIMO_V", "MIMO_Z", "MIMO_Out", "D", "Z"))
    return mimo.mamba3_mimo(
        Q=Q, K=Q, V=V, Angles=V, **unused, chunk_size=16, rotary_dim_divisor=4, dtype=V.dtype, **options
    )


# References


def rotated(x, angles):
    pairs = angles.shape[-1]
    even, odd = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    turned = torch.stack([even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()], dim=-1)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], dim=-1)


def recurrence(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D=None, Z=None, Input_States=None, cu_seqlens=None):
    """As mamba3_siso_combined with final states. Tokens that cu_seqlens does not mark give 0."""
    batch, seqlen, heads, width = V.shape
    Q, K = (t.repeat_interleave(heads // t.shape[2], dim=2) + bias for t, bias in ((Q, Q_bias), (K, K_bias)))
    edges = [0, seqlen] if cu_seqlens is None else cu_seqlens.tolist()
    sequences = [(row, begin, end) for row in range(batch) for begin, end in zip(edges, edges[1:])]
    shapes = (Angles.shape[-1],), (width, K.shape[-1]), (K.shape[-1],), (width,)
    initial = Input_States or [V.new_zeros(len(sequences), heads, *shape) for shape in shapes]
    by_token = [t.flatten(0, 1).unbind() for t in (Q, K, V, Angles, ADT.mT, DT.mT, Trap.mT.sigmoid())]
    outputs, final = [V.new_zeros(heads, width)] * (batch * seqlen), []
    for (row, begin, end), angle, h, k, v in zip(sequences, *initial):
        for t in range(row * seqlen + begin, row * seqlen + end):
            q, next_k, next_v, rate, adt, dt, share = (tokens[t].view(heads, -1) for tokens in by_token)
            h = adt.exp()[..., None] * (h + ((1 - share) * dt * v)[..., None] * k[:, None])
            angle = angle + math.pi * rate.tanh() * dt
            k, v = rotated(next_k, angle), next_v
            h = h + (share * dt * v)[..., None] * k[:, None]
            outputs[t] = (h * rotated(q, angle)[:, None]).sum(-1) + (0 if D is None else D[:, None] * v)
        final.append((angle, h, k, v))
    out = torch.stack(outputs).view_as(V)
    return out if Z is None else out * F.silu(Z), *map(torch.stack, zip(*final))


ACTIVATIONS_OF_A = {"softplus": F.softplus, "heavy_tail": lambda x: (1 + x.abs()) ** x.sign()}
BUILT_IN = "heavy_tail" if hasattr(load("modules.mamba3"), "heavy_tail_activation") else "softplus"


def layer_output(layer, u, activation=BUILT_IN):
    """A SISO layer on whole rows, from its parameters alone."""

    def normed(x, weight):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weight

    heads, keys = layer.nheads, layer.num_bc_heads * layer.d_state
    sizes = [layer.d_inner, layer.d_inner, keys, keys, heads, heads, heads, layer.num_rope_angles]
    z, x, B, C, dt, A, trap, angles = (u @ layer.in_proj.weight.T).split(sizes, dim=-1)
    dt = F.softplus(dt + layer.dt_bias).mT
    y, *_ = recurrence(
        Q=normed(C.unflatten(-1, (-1, layer.d_state)), layer.C_norm.weight),
        K=normed(B.unflatten(-1, (-1, layer.d_state)), layer.B_norm.weight),
        V=x.unflatten(-1, (heads, -1)),
        ADT=-ACTIVATIONS_OF_A[activation](A).clamp(min=layer.A_floor).mT * dt,
        DT=dt,
        Trap=trap.mT,
        Q_bias=layer.C_bias[:, 0],
        K_bias=layer.B_bias[:, 0],
        Angles=angles[:, :, None].expand(-1, -1, heads, -1),
        D=layer.D,
    )
    if layer.is_outproj_norm:
        y = normed(y, layer.norm.weight.view(heads, -1))
    return (y.flatten(-2) * F.silu(z)) @ layer.out_proj.weight.T


def by_each_document(layer, u, seq_idx):
    out = torch.zeros_like(u)
    for row, numbers in enumerate(seq_idx):
        (tokens,) = (numbers >= 0).nonzero(as_tuple=True)
        for document in tokens.split(numbers[tokens].unique_consecutive(return_counts=True)[1].tolist()):
            if len(document):
                out[row, document] = layer_output(layer, u[row, document][None])[0]
    return out


# Problems and comparisons


def exact(thing):
    """A tensor or a layer in float64 on the CPU."""
    if isinstance(thing, torch.nn.Module):
        return copy.deepcopy(thing).to("cpu", torch.float64)
    return thing.detach().to("cpu", torch.float64).requires_grad_(thing.requires_grad)


def small_layer(**options):
    sizes = {"d_model": 16, "d_state": 16, "headdim": 16, "chunk_size": 16}
    return Mamba3(**sizes | options, layer_idx=0, device=DEVICE)


def tokens(batch, seqlen, width=16):
    return torch.randn(batch, seqlen, width, device=DEVICE)


def assert_close(got, expected, name="output"):
    assert got.shape == expected.shape, name
    error = (got.detach().cpu() - expected).abs().max() / expected.abs().max().clamp(min=1e-2)
    cancels = not INTERPRET and name in ("dt_bias", "B_bias", "C_bias", "D")  # Small sums of large, rounded terms
    assert error < TOLERANCE * (2 if cancels else 1), f"{name} is off by {error:.3g}"


def scan_inputs(batch=1, seqlen=20, heads=2, groups=1, width=16, state=16, angles=4, edges=None, initial=False):
    def normal(*shape):  # Values that bfloat16 holds
        return torch.randn(shape, device=DEVICE).bfloat16().float().requires_grad_()

    dt = 0.02 + 0.2 * torch.rand(batch, heads, seqlen, device=DEVICE)
    inputs = {
        **{name: normal(batch, seqlen, groups, state) for name in ("Q", "K")},
        **{name: normal(batch, seqlen, heads, width) for name in ("V", "Z")},
        **{name: normal(heads, state) for name in ("Q_bias", "K_bias")},
        "ADT": (-dt * torch.rand_like(dt)).requires_grad_(),
        "DT": dt.requires_grad_(),
        "Trap": normal(batch, heads, seqlen),
        "Angles": normal(batch, seqlen, heads, angles),
        "D": normal(heads),
    }
    if edges:
        inputs["cu_seqlens"] = torch.tensor(edges, dtype=torch.int32, device=DEVICE)
    if initial:
        count = len(edges) - 1 if edges else batch
        inputs["Input_States"] = [normal(count, heads, *last) for last in ([angles], [width, state], [state], [width])]
    return inputs


def assert_scan_right(inputs, chunk_size=16, final_states=True):
    """The output at the marked tokens, the final states, and every gradient."""
    leaves = {name: t for name, t in inputs.items() if torch.is_tensor(t) and t.requires_grad}
    leaves |= {f"initial state {i}": t for i, t in enumerate(inputs.get("Input_States", ()))}
    doubles = {name: exact(t) for name, t in leaves.items()}
    initial = [t for name, t in doubles.items() if name not in inputs]
    expected = recurrence(**{name: doubles.get(name, t) for name, t in inputs.items()} | {"Input_States": initial})
    got = siso(**inputs, chunk_size=chunk_size, return_final_states=final_states)
    edges = inputs["cu_seqlens"].tolist() if "cu_seqlens" in inputs else [0, None]

    def compared(out, *states):  # Angles count only up to whole turns
        angles = [torch.stack([state.double().cos(), state.double().sin()]) for state in states[:1]]
        return [out[:, edges[0] : edges[-1]], *angles, *states[1:]]

    got = compared(*got) if final_states else compared(got)
    expected = compared(*expected)[: len(got)]
    for name, result, wanted in zip(("output", "angle", "state", "key", "value"), got, expected):
        assert_close(result, wanted, name)
    weights = [torch.randn(t.shape).bfloat16().double() for t in got]
    gradients = [
        torch.autograd.grad(sum((t.cpu() * w).sum() for t, w in zip(results, weights)), list(sources.values()))
        for results, sources in ((got, leaves), (expected, doubles))
    ]
    for name, result, wanted in zip(leaves, *gradients):
        assert_close(result, wanted, f"gradient of {name}")


def assert_layer_right(layer, u, run, reference=layer_output):
    """run(layer, u) against reference(layer, u), with the gradients of u and of every parameter."""
    sides = []
    for function, model, x in ((run, layer, u.requires_grad_()), (reference, exact(layer), exact(u))):
        out = function(model, x)
        weight = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        sides.append([out, *torch.autograd.grad((out * weight).sum(), [x, *model.parameters()])])
    for name, got, expected in zip(["output", "u", *dict(layer.named_parameters())], *sides):
        assert_close(got, expected, name)
