"""Random problems for test_layer_paths.py: inputs, their float64 reference, and every path that must match it.

A draw has two sources of chance. Its *family* fixes all that makes Triton compile anew: dtypes, widths and which
arguments are given. The draw itself adds lengths, documents, layouts and values.
"""

import copy
import math
import random
from dataclasses import dataclass, field
from typing import Callable

import torch
import torch.nn.functional as F
from helpers.document_edges import document_starts
from helpers.reference_mamba1 import mamba1_mixer
from helpers.reference_mamba2 import mamba2_mixer
from helpers.reference_norm import norm
from helpers.reference_scan import selective_recurrence
from helpers.reference_ssd import NO_LIMIT, recurrence
from helpers.small_layers import Cache, in_pieces

SIZES = {
    "small": {
        "headdim": [4, 7, 8, 16],
        "dstate": [4, 5, 8, 16],
        "chunk_size": [8, 12, 16],
        "ngroups": [1, 1, 2],
        "ratio": [1, 2],
        "batch": [1, 2],
        "chunks": 2,
        "steps": 3,
        "channels": [6, 16],  # These two are Mamba-1's
        "d_state": [1, 5, 16],
    },
    "full": {
        "headdim": [7, 16, 24, 32, 64, 64, 80, 128],
        "dstate": [5, 16, 24, 32, 64, 128, 128, 136, 256],
        "chunk_size": [16, 32, 48, 64, 128, 256],
        "ngroups": [1, 1, 2],
        "ratio": [1, 2, 3],
        "batch": [1, 2, 3],
        "chunks": 3,
        "steps": 6,
        "channels": [6, 16, 64, 102, 200],
        "d_state": [1, 5, 16, 16, 17, 64, 256],
    },
}
# For every third family. The fastest paths serve only such layers, which chance alone would seldom give.
AS_IN_MODELS = {"layout": "compact", "d_mlp": 0, "rmsnorm": True, "norm_before_gate": False, "D_has_hdim": False}


@dataclass
class Problem:
    """The reference and each path take the inputs and return named results. A path may leave results out."""

    inputs: dict
    reference: Callable
    paths: dict
    options: dict
    forward_only: set = field(default_factory=set)
    bit_for_bit: bool = False
    takes_noise: bool = (
        False  # A norm hides what rounded inputs do to the scan's output, so the reference rounds that too
    )


class Draw:
    def __init__(self, code, device, kind, family, index, sizes="full", compiler=None, **fixed):
        self.code, self.device, self.compiler, self.fixed = code, device, compiler, fixed
        self.family, self.chance = random.Random(f"{kind} {family}"), random.Random(f"{kind} {family} {index}")
        self.sizes, as_in_models = SIZES[sizes], family % 3 == 2
        if as_in_models:
            self.fixed = AS_IN_MODELS | fixed
        torch.manual_seed(self.chance.getrandbits(32))
        # Triton's interpreter cannot multiply in bf16
        self.dtype = self.pick(
            "dtype", torch.float32, torch.float16, torch.float32 if device == "cpu" else torch.bfloat16
        )
        self.deterministic = self.pick("deterministic", False, False, False, True)
        for name in "headdim", "dstate", "chunk_size", "ngroups":
            setattr(self, name, self.pick(name, *self.sizes[name]))
        self.nheads = self.ngroups * self.pick("ratio", *self.sizes["ratio"])
        if as_in_models:
            self.fixed.setdefault("D_shape", [self.nheads])
        self.batch = self.chance.choice(self.sizes["batch"])
        longest = self.sizes["chunks"] * self.chunk_size + 1
        edge = self.chunk_size * self.chance.randint(1, self.sizes["chunks"]) + self.chance.randint(-1, 1)
        self.seqlen = self.chance.choice(
            [self.chance.randint(1, 5), edge, edge, *self.chance.choices(range(1, longest), k=3)]
        )
        self.batch, self.seqlen = fixed.get("batch", self.batch), fixed.get("seqlen", self.seqlen)

    def pick(self, name, *choices):
        return self.fixed.get(name, self.family.choice(choices))

    def maybe(self, name, value):
        return value if self.pick(name, True, False) else None

    def normal(self, *shape, dtype=None, scale=1.0, mean=0.0):
        return self.lay_out((torch.randn(shape, device=self.device) * scale + mean).to(dtype or self.dtype))

    def lay_out(self, t):
        """The same values: compact, with their axes in another order, or as a view of a larger tensor full of NaN."""
        style = self.fixed.get(
            "layout", self.chance.choice(["compact", "compact", "rows", "swapped", "permuted", "sliced"])
        )
        order = list(range(t.dim()))
        if style == "swapped" and t.dim() > 2:
            order[:2] = 1, 0
        elif style == "permuted":
            self.chance.shuffle(order)
        shape, window = list(t.shape), [slice(None)] * t.dim()
        if style in ("rows", "sliced"):
            for axis in range(t.dim()) if style == "sliced" else [-1]:
                start, step = (
                    (self.chance.choice([0, 1, 8]), self.chance.choice([1, 1, 2])) if style == "sliced" else (8, 1)
                )
                start = start if axis in (-1, t.dim() - 1) else min(start, 1)
                shape[axis], window[axis] = start + step * shape[axis], slice(start, None, step)
        memory = t.new_full([shape[axis] for axis in order], math.nan if t.is_floating_point() else 0)
        return memory.permute([order.index(axis) for axis in range(t.dim())])[tuple(window)].copy_(t)

    def cuts(self, most):
        """Lengths that add up to seqlen. Cuts favour chunks' edges and each other's neighbourhood."""
        cuts = {0, self.seqlen}
        for _ in range(self.chance.randint(1, most)):
            near = self.chance.choice([*sorted(cuts), self.chunk_size, self.chance.randrange(self.seqlen)])
            cuts.add(min(max(near + self.chance.randint(-2, 2), 0), self.seqlen))
            cuts.add(self.chance.randrange(self.seqlen))
        return torch.tensor(sorted(cuts)).diff().tolist()

    def seq_idx(self, padding=False):
        """Documents numbered from 0, from elsewhere, or with numbers that come again; or None."""
        if not self.pick("packed", True, False):
            return None
        numberings = [lambda i: i, lambda i: i, lambda i: 3 + 2 * i, lambda i: i % 2]
        if padding:  # Between documents; or first, and within one
            numberings += [lambda i: -(i % 2) or i, lambda i: i // 4 if i % 2 else -1]
        number = self.chance.choice(numberings)
        rows = [[number(i) for i, length in enumerate(self.cuts(2)) for _ in range(length)] for _ in range(self.batch)]
        dtype = self.pick("seq_idx_dtype", torch.int32, torch.int32, torch.int64)
        return self.lay_out(torch.tensor(rows, dtype=dtype, device=self.device))

    def dt_limit(self, rounded=False):
        """A dt that is rounded may land on either side of a limit, so then the limits hold for all or for none."""
        limits = [(0.0, 100.0), (0.0, 1e-5)] if rounded else [(0.05, 0.2), (0.0, 0.1), [0.1, math.inf]]
        return self.chance.choice([NO_LIMIT, NO_LIMIT, *limits])

    def steps_and_rest(self):
        """A prompt, then a few single tokens."""
        steps = min(self.seqlen - 1, self.chance.randint(1, self.sizes["steps"]))
        return [self.seqlen - steps] + [1] * steps

    def add_compiled(self, paths, name):
        if self.compiler:
            torch._dynamo.reset()
            paths["compiled"] = torch.compile(paths[name], backend=self.compiler)


def cu_seqlens_of(seq_idx):
    starts = document_starts(seq_idx)[0].nonzero()[:, 0].tolist()
    return torch.tensor([0, *starts, seq_idx.shape[1]], dtype=torch.int32, device=seq_idx.device)


def scan_inputs(d):
    tokens, f32 = (d.batch, d.seqlen), torch.float32
    softplus = d.pick("dt_softplus", True, True, False)
    small = d.pick("parameter_dtype", f32, f32, d.dtype)
    BC = d.pick("BC_dtype", d.dtype, d.dtype, d.dtype, f32)
    dt = d.normal(*tokens, d.nheads, mean=-2.0, dtype=d.pick("dt_dtype", d.dtype, f32))
    dt = dt if softplus else dt.copy_(F.softplus(dt))
    inputs = {
        "x": d.normal(*tokens, d.nheads, d.headdim),
        "dt": dt,
        # The gradient of A sums over all tokens, and need not fit fp16
        "A": d.normal(d.nheads, dtype=f32 if small == torch.float16 else small, mean=d.chance.choice([-3.0, -1.0, 1.0]))
        .exp_()
        .neg_(),
        "B": d.normal(*tokens, d.ngroups, d.dstate, dtype=BC),
        "C": d.normal(*tokens, d.ngroups, d.dstate, dtype=BC),
        "D": d.maybe("D", d.normal(*d.pick("D_shape", [d.nheads], [d.nheads, d.headdim]), dtype=small)),
        "z": d.maybe("z", d.normal(*tokens, d.nheads, d.headdim)),
        "dt_bias": d.maybe("dt_bias", d.normal(d.nheads, dtype=small, scale=0.1).abs_()),
        "initial_states": d.maybe("initial_states", d.normal(d.batch, d.nheads, d.headdim, d.dstate, dtype=small)),
    }
    if torch.rand(()) < 0.25:  # A head whose state grows, to a few times its size
        inputs["A"][0] = 6 / (d.seqlen + 5)
    return softplus, inputs


def scan(d):
    """mamba_chunk_scan_combined whole and in pieces, its states for each document, mamba_chunk_scan, and decoding."""
    combined, unfused, update = d.code.mamba_chunk_scan_combined, d.code.mamba_chunk_scan, d.code.selective_state_update
    softplus, inputs = scan_inputs(d)
    seq_idx, limit, chunk_size = d.seq_idx(padding=True), d.dt_limit(), d.chunk_size
    options = {"dt_softplus": softplus, "dt_limit": limit}
    padded = seq_idx is not None and bool((seq_idx < 0).any())
    cu_seqlens = cu_seqlens_of(seq_idx) if seq_idx is not None and d.batch == 1 and not padded else None
    with_final, lengths, steps = d.pick("final_states", True, False), d.cuts(1), d.steps_and_rest()

    def reference(t):
        out, states = recurrence(**t, seq_idx=seq_idx, **options)
        results = {"out": out, "final_states": states[-1]}
        if cu_seqlens is not None:
            results["varlen_states"] = torch.cat([states[end - 1] for end in cu_seqlens[1:].tolist()])
        return results

    def whole(t):
        results = combined(**t, chunk_size=chunk_size, seq_idx=seq_idx, return_final_states=with_final, **options)
        return {"out": results[0], "final_states": results[1]} if with_final else {"out": results}

    def pieces(t, lengths=lengths, decode=False):
        state, outs, start = t["initial_states"], [], 0
        for length in lengths:
            part = slice(start, start + length)
            piece = {
                name: v[:, part] if v is not None and name in ("x", "dt", "B", "C", "z") else v for name, v in t.items()
            }
            if seq_idx is not None and start:
                state = state * (seq_idx[:, start] == seq_idx[:, start - 1])[:, None, None, None]
            if decode and start:
                out = step(state, **piece)
            else:
                out, state = combined(
                    **piece | {"initial_states": state},
                    chunk_size=chunk_size,
                    return_final_states=True,
                    seq_idx=None if seq_idx is None else seq_idx[:, part],
                    **options,
                )
            outs.append(out)
            start += length
        return {"out": torch.cat(outs, dim=1), "final_states": state}

    def step(state, x, dt, A, B, C, D, z, dt_bias, initial_states):
        D, dt_bias = [v if v is None else v.reshape(d.nheads, -1).expand(-1, d.headdim) for v in (D, dt_bias)]
        return update(
            state,
            x[:, 0],
            dt[:, 0, :, None].expand(-1, -1, d.headdim),
            A[:, None, None].expand(state.shape[1:]),
            B[:, 0],
            C[:, 0],
            D,
            z if z is None else z[:, 0],
            dt_bias,
            **options,
        )[:, None]

    def varlen(t):
        numbers = d.chance.choice([seq_idx, None])
        return dict(
            zip(
                ["out", "varlen_states"],
                combined(
                    **t,
                    chunk_size=chunk_size,
                    seq_idx=numbers,
                    cu_seqlens=cu_seqlens,
                    return_varlen_states=True,
                    **options,
                ),
            )
        )

    paths = {"whole": whole}
    if not padded:
        paths.update(pieces=pieces, decoding=lambda t: pieces(t, steps, decode=True))
    if cu_seqlens is not None:
        paths["varlen"] = varlen
    if seq_idx is None and inputs["initial_states"] is None and limit == NO_LIMIT:
        paths["unfused"] = lambda t: {
            "out": unfused(
                **{name: v for name, v in t.items() if name != "initial_states"},
                chunk_size=chunk_size,
                dt_softplus=softplus,
            )
        }
    d.add_compiled(paths, "whole")
    return Problem(inputs, reference, paths, dict(options, seq_idx=seq_idx, pieces=lengths), {"decoding", "varlen"})


def isolation(d):
    """Huge values in later tokens, other documents and other rows must not change one bit of a token's output."""
    combined = d.code.mamba_chunk_scan_combined
    softplus, inputs = scan_inputs(d)
    seq_idx, last = d.seq_idx(), d.chance.randrange(d.seqlen)
    watched = torch.zeros(d.batch, d.seqlen, dtype=torch.bool, device=d.device)
    watched[0, : last + 1] = True
    if seq_idx is not None:
        document = document_starts(seq_idx).cumsum(1)
        watched &= document == document[0, last]

    def run(t):
        return combined(**t, chunk_size=d.chunk_size, seq_idx=seq_idx, dt_softplus=softplus)[watched]

    def difference(t):
        huge = {name: t[name].clone() for name in "xBC"}
        for name, factor in {"x": 2e-3, "B": 2e-3, "C": 100}.items():
            huge[name][watched] *= factor
        usual = run(t | huge)
        for name, factor in {"x": 1000, "B": 1000, "C": 1e-4}.items():
            huge[name][~watched] *= factor
        return {"difference": run(t | huge) - usual}

    return Problem(
        inputs,
        lambda t: {"difference": torch.zeros_like(t["x"][watched])},
        {"whole": difference},
        {"seq_idx": seq_idx, "last": last},
        {"whole"},
        bit_for_bit=True,
    )


def fused(d):
    """mamba_split_conv1d_scan_combined."""
    function, f32 = d.code.mamba_split_conv1d_scan_combined, torch.float32
    dim, d_mlp, width = d.nheads * d.headdim, d.pick("d_mlp", 0, 0, 5, 8), d.pick("d_conv", 4, 4, 4, 3, 2, 1, 5)
    conv_dim = dim + 2 * d.ngroups * d.dstate
    outproj_weight = d.maybe("outproj", d.normal(11, d_mlp + dim, scale=dim**-0.5))
    inputs = {
        "zxbcdt": d.normal(d.batch, d.seqlen, 2 * d_mlp + dim + conv_dim + d.nheads),
        "conv1d_weight": d.normal(conv_dim, width, scale=0.5),
        "conv1d_bias": d.maybe("conv_bias", d.normal(conv_dim, scale=0.5)),
        "dt_bias": d.normal(d.nheads, mean=-2.0),
        "A": d.normal(d.nheads, dtype=f32, mean=-1.0).exp_().neg_(),
        "D": d.normal(*d.pick("D_shape", [d.nheads], [d.nheads, d.headdim]), dtype=f32),
        "initial_states": d.maybe("initial_states", d.normal(d.batch, d.nheads, d.headdim, d.dstate, dtype=f32)),
        "rmsnorm_weight": d.maybe("rmsnorm", d.normal(dim, scale=0.3, mean=1.0)),
        "outproj_weight": outproj_weight,
        "outproj_bias": d.maybe("outproj_bias", None if outproj_weight is None else d.normal(11)),
    }
    options = {
        "seq_idx": d.seq_idx(padding=True),
        "dt_limit": d.dt_limit(),
        "activation": d.pick("activation", "silu", "swish", None),
        "rmsnorm_eps": d.chance.choice([1e-5, 0.1]),
        "headdim": d.headdim,
        "ngroups": d.ngroups,
        "norm_before_gate": d.pick("norm_before_gate", True, False),
    }
    with_final, chunk_size = d.pick("final_states", True, False), d.chunk_size

    def reference(t, noise):
        out, states = mamba2_mixer(**t, **options, noise=noise)
        return {"out": out, "final_states": states[-1]}

    def whole(t):
        results = function(**t, chunk_size=chunk_size, return_final_states=with_final, **options)
        return {"out": results[0], "final_states": results[1]} if with_final else {"out": results}

    paths = {"fused": whole}
    if d.device != "cpu":  # torch.compile cannot trace the interpreter's norm kernels
        d.add_compiled(paths, "fused")
    return Problem(inputs, reference, paths, options, takes_noise=True)


class Layer:
    """A module with random parameters, in the draw's dtype or in fp32 under autocast."""

    def __init__(self, d, Module, **options):
        self.d, self.options = d, options
        self.autocast = d.pick("autocast", False, False, True) and d.device != "cpu" and d.dtype != torch.float32
        dtype = torch.float32 if self.autocast else d.dtype
        self.module = Module(**options, layer_idx=0, device=d.device, dtype=dtype)
        with torch.no_grad():
            for name, parameter in self.module.named_parameters():
                if name in ("D", "norm.weight", "init_states"):
                    parameter.normal_(1.0, 0.3)
        self.inputs = dict(
            self.module.named_parameters(), u=d.normal(d.batch, d.seqlen, options["d_model"], dtype=dtype)
        )

    def path(self, run, **attributes):
        module = copy.copy(self.module)  # It shares the parameters
        vars(module).update(attributes)
        enabled, dtype = self.autocast, self.d.dtype if self.autocast else None

        def call(t):
            with torch.autocast(t["u"].device.type, dtype, enabled):
                return {"out": run(module, t["u"])}

        return call

    def fed(self, lengths, seq_idx=None):
        def run(module, u):
            cache = Cache()
            if self.d.pick("own_cache", True, False):
                dtype = self.d.pick("cache_dtype", None, torch.float32)
                cache.key_value_memory_dict[0] = module.allocate_inference_cache(len(u), u.shape[1], dtype=dtype)
            return in_pieces(module, u, lengths, cache, seq_idx)

        return self.path(run)

    def feeding_paths(self, seq_idx=None):
        """Returns the paths through the cache, and those of them that decode, which has no backward pass."""
        cuts = {"pieces": self.d.cuts(1), "decoding": self.d.steps_and_rest()}
        self.options = dict(self.options, **cuts)
        return (
            {name: self.fed(lengths, seq_idx) for name, lengths in cuts.items()},
            {name for name, lengths in cuts.items() if 1 in lengths[1:]},
        )


def mamba2_options(d):
    return {
        "d_state": d.dstate,
        "d_conv": d.pick("d_conv", 4, 4, 4, 3, 2, 1, 5),
        "conv_init": d.chance.choice([None, 1.0]),
        "headdim": d.headdim,
        "ngroups": d.ngroups,
        "A_init_range": d.chance.choice([(1, 16), (0.1, 1)]),
        "dt_min": 0.02,
        "dt_max": 0.3,
        "dt_init_floor": d.chance.choice([1e-4, 0.1]),
        "dt_limit": d.dt_limit(rounded=d.dtype != torch.float32),
        "bias": d.pick("bias", True, False),
        "conv_bias": d.pick("conv_bias", True, False),
        "chunk_size": d.chunk_size,
    }


def mamba2_reference(options, seq_idx):
    def reference(t, noise):
        zxbcdt = F.linear(t["u"], t["in_proj.weight"], t.get("in_proj.bias"))
        return {
            "out": mamba2_mixer(
                zxbcdt,
                t["conv1d.weight"][:, 0],
                t.get("conv1d.bias"),
                t["dt_bias"],
                -t["A_log"].exp(),
                t["D"],
                options["headdim"],
                t.get("init_states"),
                seq_idx,
                options["dt_limit"],
                options.get("activation", "silu"),
                t.get("norm.weight"),
                1e-5,
                t["out_proj.weight"],
                t.get("out_proj.bias"),
                options["ngroups"],
                options.get("norm_before_gate", False),
                noise,
            )[0]
        }

    return reference


def mamba2(d):
    """Mamba2: fused, unfused, on flattened rows, in pieces, decoding, and decoding after packed prompts."""
    d_ssm, d_mlp = d.nheads * d.headdim, d.pick("d_mlp", 0, 0, 5, 8)
    expand = d.pick("expand", *[n for n in (1, 2, 3) if (d_ssm + d_mlp) % n == 0])
    options = dict(
        mamba2_options(d),
        d_model=(d_ssm + d_mlp) // expand,
        expand=expand,
        d_ssm=d_ssm if d_mlp else None,
        **{name: d.pick(name, True, False) for name in ("D_has_hdim", "rmsnorm", "norm_before_gate")},
    )
    layer, seq_idx = Layer(d, d.code.Mamba2, **options), d.seq_idx(padding=True)
    paths, forward_only = layer.feeding_paths(seq_idx)
    flat, seqlen = d.chance.random() < 0.3, d.seqlen

    def whole(module, u):
        if flat:
            return module(u.flatten(0, 1), seqlen=seqlen, seq_idx=seq_idx).unflatten(0, (-1, seqlen))
        return module(u, seq_idx=seq_idx)

    paths.update(fused=layer.path(whole), unfused=layer.path(whole, use_mem_eff_path=False))
    if seq_idx is not None and d.batch == 1 and seq_idx.min() >= 0:
        cu_seqlens = cu_seqlens_of(seq_idx)
        paths["cu_seqlens"] = layer.path(lambda module, u: module(u, cu_seqlens=cu_seqlens))

        def varlen(module, u):
            """All documents but their last tokens as one prompt, with some empty; then those tokens as a batch."""
            cache, is_last = Cache(), torch.zeros(seqlen, dtype=torch.bool, device=d.device)
            is_last[cu_seqlens[1:].long() - 1] = True
            shorter = cu_seqlens - torch.arange(len(cu_seqlens), device=d.device, dtype=torch.int32)
            prompts = module(u[:, ~is_last], cu_seqlens=shorter, inference_params=cache)
            cache.seqlen_offset = 1
            out = prompts.new_empty(u.shape)
            out[:, ~is_last], out[0, is_last] = prompts, module(u[0, is_last, None], inference_params=cache)[:, 0]
            return out

        if len(cu_seqlens) - 1 < seqlen:
            paths["varlen"] = layer.path(varlen)
    if d.device != "cpu":
        d.add_compiled(paths, d.chance.choice(["fused", "unfused"]))
    return Problem(
        layer.inputs,
        mamba2_reference(options, seq_idx),
        paths,
        dict(layer.options, seq_idx=seq_idx, flat=flat, autocast=layer.autocast),
        forward_only | {"varlen"},
        takes_noise=True,
    )


def mamba2_simple(d):
    """Mamba2Simple, fused and unfused."""
    expand, seq_idx = (
        d.pick("expand", *[n for n in (1, 2, 3) if d.nheads * d.headdim % n == 0]),
        d.seq_idx(padding=True),
    )
    options = dict(
        mamba2_options(d),
        d_model=d.nheads * d.headdim // expand,
        expand=expand,
        learnable_init_states=d.pick("init_states", True, False) and seq_idx is None,
        activation=d.pick("activation", "swish", "silu", None),
    )
    layer = Layer(d, d.code.Mamba2Simple, **options)
    paths = {
        name: layer.path(lambda module, u: module(u, seq_idx=seq_idx), use_mem_eff_path=name == "fused")
        for name in ("fused", "unfused")
    }
    if d.device != "cpu":
        d.add_compiled(paths, d.chance.choice(["fused", "unfused"]))
    return Problem(
        layer.inputs,
        mamba2_reference(options, seq_idx),
        paths,
        dict(options, seq_idx=seq_idx, autocast=layer.autocast),
        takes_noise=True,
    )


def mamba1(d):
    """Mamba: fused, unfused, in pieces and decoding."""
    d.seqlen = min(d.seqlen, 70)
    options = {
        "d_model": d.pick("d_model", 6, 16, 34),
        "d_state": d.pick("d_state", 1, 5, 16),
        "expand": d.pick("expand", 1, 1.5, 2),
        "d_conv": d.pick("d_conv", 4, 4, 4, 3, 2, 1, 5),
        "dt_rank": d.chance.choice(["auto", 3]),
        "dt_min": 0.02,
        "dt_max": 0.3,
        "dt_init": d.chance.choice(["random", "constant"]),
        "dt_scale": d.chance.choice([1.0, 2.0]),
        "conv_bias": d.pick("conv_bias", True, False),
        "bias": d.pick("bias", True, False),
    }
    layer, seq_idx = Layer(d, d.code.Mamba, **options), d.seq_idx(padding=True)

    def reference(t):
        return {
            "out": mamba1_mixer(
                F.linear(t["u"], t["in_proj.weight"], t.get("in_proj.bias")).mT,
                t["conv1d.weight"],
                t.get("conv1d.bias"),
                t["x_proj.weight"],
                t["dt_proj.weight"],
                t["out_proj.weight"],
                t.get("out_proj.bias"),
                -t["A_log"].exp(),
                D=t["D"],
                delta_bias=t["dt_proj.bias"],
                seq_idx=seq_idx,
            )
        }

    paths, forward_only = layer.feeding_paths(seq_idx)
    for name in "fused", "unfused":
        paths[name] = layer.path(lambda module, u: module(u, seq_idx=seq_idx), use_fast_path=name == "fused")
    if d.device != "cpu":
        d.add_compiled(paths, d.chance.choice(["fused", "unfused"]))
    options = dict(layer.options, seq_idx=seq_idx, autocast=layer.autocast)
    return Problem(layer.inputs, reference, paths, options, forward_only)


def mamba1_parameters(d):
    """Sizes, A, and a maker of B or C that is the same for all tokens."""
    dim, dstate = d.pick("dim", *d.sizes["channels"]), d.pick("d_state", *d.sizes["d_state"])
    is_complex, d.seqlen = d.pick("complex", False, False, False, True), min(d.seqlen, 300)

    def constant():
        return d.lay_out(
            torch.randn(dim, dstate, device=d.device, dtype=torch.complex64 if is_complex else torch.float32)
        )

    A = constant()
    (A.real if is_complex else A).exp_().neg_()
    return dim, dstate, d.seqlen, A, constant


def selective_scan(d):
    """selective_scan_fn."""
    dim, dstate, seqlen, A, constant = mamba1_parameters(d)
    softplus, groups, f32 = d.pick("softplus", True, False), d.pick("groups", [], [1], [2]), torch.float32
    B, C = [d.maybe(f"constant {name}", constant()) for name in "BC"]
    B, C = [
        d.normal(d.batch, *its_groups, dstate, seqlen * (1 + A.is_complex())) if t is None else t
        for t, its_groups in [(B, groups), (C, d.pick("groups of C", groups, groups, groups, [4 if dim % 3 else 3]))]
    ]
    inputs = {
        "u": d.normal(d.batch, dim, seqlen),
        "delta": d.normal(d.batch, dim, seqlen, scale=0.3).abs_(),
        "A": A,
        "B": B,
        "C": C,
        "D": d.maybe("D", d.normal(dim, dtype=f32)),
        "z": d.maybe("z", d.normal(d.batch, dim, seqlen)),
        "delta_bias": d.maybe("delta_bias", d.normal(dim, dtype=f32, scale=0.1).abs_()),
        "initial_states": d.maybe("initial_states", d.normal(d.batch, dim, dstate, dtype=A.dtype)),
    }
    function, names = d.code.selective_scan_fn, ["out", "last_state"]
    options = {"delta_softplus": softplus, "seq_idx": d.seq_idx(padding=True)}
    paths = {
        "whole": lambda t: {"out": function(**t, **options)},
        "last_state": lambda t: dict(zip(names, function(**t, **options, return_last_state=True))),
    }
    return Problem(inputs, lambda t: dict(zip(names, selective_recurrence(**t, **options))), paths, options)


def mamba1_fused(d):
    """mamba_inner_fn."""
    dim, dstate, seqlen, A, constant = mamba1_parameters(d)
    columns, rank, f32 = dstate * (1 + A.is_complex()), 3, torch.float32
    inputs = {
        "xz": d.normal(d.batch, 2 * dim, seqlen),
        "conv1d_weight": d.normal(dim, 1, d.pick("d_conv", 4, 3, 2), scale=0.5),
        "conv1d_bias": d.maybe("conv_bias", d.normal(dim)),
        "x_proj_weight": d.normal(rank + 2 * columns, dim, scale=dim**-0.5),
        "delta_proj_weight": d.normal(dim, rank, scale=0.5),
        "out_proj_weight": d.normal(7, dim, scale=dim**-0.5),
        "out_proj_bias": d.maybe("bias", d.normal(7)),
        "A": A,
        "D": d.maybe("D", d.normal(dim, dtype=f32)),
        "delta_bias": d.maybe("delta_bias", d.normal(dim, dtype=f32, mean=-1.0)),
        "dt_rms_weight": d.maybe("dt norm", d.normal(dim, scale=0.3, mean=1.0)),
    }
    for name in "BC":
        if d.pick(f"constant {name}", False, False, True):
            inputs[name] = constant()
        else:
            inputs[f"{name}_proj_bias"] = d.maybe(f"{name} bias", d.normal(columns, dtype=f32))
            if not A.is_complex() and dstate > 1:
                inputs[f"{name.lower()}_rms_weight"] = d.maybe(f"{name} norm", d.normal(dstate, scale=0.3, mean=1.0))
    options = {"delta_softplus": d.pick("softplus", True, True, False), "b_c_dt_rms_eps": d.chance.choice([1e-3, 0.1])}
    if not options["delta_softplus"]:  # Keep the step positive
        inputs["delta_bias"] = d.normal(dim, dtype=f32, scale=0.1, mean=6.0)
    function, options["seq_idx"] = d.code.mamba_inner_fn, d.seq_idx(padding=True)
    paths = {
        f"checkpoint {level}": lambda t, level=level: {"out": function(**t, checkpoint_lvl=level, **options)}
        for level in (0, 1)
    }
    return Problem(inputs, lambda t: {"out": mamba1_mixer(**t, **options)}, paths, options)


def state_update(d):
    """selective_state_update, with and without heads, and on chosen slots of a cache."""
    heads, groups = ([d.nheads], [d.ngroups]) if d.pick("heads", True, False) else ([], [])
    row, f32 = [*heads, d.headdim], torch.float32
    slots = d.maybe(
        "slots",
        d.lay_out(
            torch.randperm(d.batch + 2, device=d.device)[: d.batch].to(d.pick("slot_dtype", torch.int32, torch.int64))
        ),
    )
    inputs = {
        "state": d.normal(d.batch + 2 * (slots is not None), *row, d.dstate, dtype=d.pick("state_dtype", d.dtype, f32)),
        "x": d.normal(d.batch, *row),
        "dt": d.normal(d.batch, *row, scale=0.3).abs_(),
        "A": d.normal(*row, d.dstate, dtype=f32).exp_().neg_(),
        "B": d.normal(d.batch, *groups, d.dstate),
        "C": d.normal(d.batch, *groups, d.dstate),
        "D": d.maybe("D", d.normal(*row, dtype=f32)),
        "z": d.maybe("z", d.normal(d.batch, *row)),
        "dt_bias": d.maybe("dt_bias", d.normal(*row, dtype=f32, scale=0.1).abs_()),
    }
    options = dict(dt_softplus=d.pick("softplus", True, False), **d.maybe("dt_limit", {"dt_limit": (0.2, 0.8)}) or {})
    function, chosen = d.code.selective_state_update, slice(None) if slots is None else slots.long()

    def reference(t):
        dt = t["dt"] if t["dt_bias"] is None else t["dt"] + t["dt_bias"]
        dt = (F.softplus(dt) if options["dt_softplus"] else dt).clamp(*options.get("dt_limit", NO_LIMIT))[..., None]
        B, C = [
            (t[name].repeat_interleave(d.nheads // d.ngroups, dim=1) if heads else t[name])[..., None, :]
            for name in "BC"
        ]
        state = t["state"].clone()
        state[chosen] = state[chosen] * (dt * t["A"]).exp() + dt * t["x"][..., None] * B
        out = (state[chosen] * C).sum(-1) + (0 if t["D"] is None else t["D"] * t["x"])
        return {"out": out if t["z"] is None else out * F.silu(t["z"]), "state": state}

    def step(t):
        state = d.lay_out(t["state"])
        return {"out": function(**t | {"state": state}, state_batch_indices=slots, **options), "state": state}

    return Problem(inputs, reference, {"step": step}, dict(options, slots=slots), {"step"})


def gated_norm(d):
    """layernorm_fn, and with it rmsnorm_fn."""
    shape = *d.chance.choice([[d.batch], [d.batch, min(d.seqlen, 9)]]), d.ngroups * d.headdim
    small = d.pick("parameter_dtype", d.dtype, torch.float32)
    inputs = {
        "x": d.normal(*shape, mean=0.5),
        "weight": d.normal(shape[-1], dtype=small, mean=1.0),
        "bias": d.maybe("bias", d.normal(shape[-1], dtype=small)),
        "z": d.maybe("z", d.normal(*shape)),
    }
    options = {
        "eps": d.chance.choice([1e-5, 0.1]),
        "group_size": d.maybe("groups", d.headdim),
        "norm_before_gate": d.pick("norm_before_gate", True, False),
        "is_rms_norm": d.pick("rms", True, False),
    }
    function = d.code.layernorm_fn
    return Problem(
        inputs,
        lambda t: {"out": norm(**t, **options)},
        {"whole": lambda t: {"out": function(**t, **options)}},
        options,
    )


KINDS = {
    kind.__name__: kind
    for kind in (
        scan,
        isolation,
        fused,
        mamba2,
        mamba2_simple,
        mamba1,
        selective_scan,
        mamba1_fused,
        state_update,
        gated_norm,
    )
}
