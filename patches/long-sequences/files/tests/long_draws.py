"""Seeded random layers and rows for the tests of long sequences, and what float64 makes of the whole row."""

import contextlib
import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import INTERPRET
from helpers.closeness import exact
from helpers.devices import stand_in_for_gpu
from helpers.public_names import Code
from helpers.reference_mamba1 import mamba1_mixer
from helpers.reference_mamba2 import mamba2_mixer
from torch.utils.checkpoint import checkpoint

from mamba_ssm.utils import stages

MANY_DRAWS = os.environ.get("MAMBA_TEST_THOROUGHLY") == "1"  # On a GPU, each compiles kernels for some seconds
THOROUGH = MANY_DRAWS or not INTERPRET
DEVICE = "cpu" if INTERPRET else "cuda"
KINDS = "Mamba2", "Mamba", "Mamba2Simple"


@contextlib.contextmanager
def running(kernels=True):
    """The interpreter is slow, so most draws on a CPU take the scans in PyTorch."""
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRET:
            stand_in_for_gpu(patch)
        Code().module("modules.mamba2")  # One config for each kernel
        if INTERPRET:
            patch.setattr(stages, "_INTERPRETED", kernels)
        yield


def remembering(model):
    """Slow decays, so that a state that is lost or misplaced shows many tokens later."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.uniform_(weight, -4, 0)
        elif name.endswith(("dt_bias", "dt_proj.bias", "init_states")):
            torch.nn.init.uniform_(weight, -2, 0)
    return model


def draw_documents(pick, batch, seqlen, padding):
    """Numbers that come back, documents of one token, and padding anywhere."""
    rows = []
    for _ in range(batch):
        row = []
        while len(row) < seqlen:
            number = -1 if padding and pick.random() < 0.3 else pick.randrange(3)
            row += [number] * pick.choice([1, 2, 3, seqlen // 3 + 1, seqlen // 2 + 1])
        rows.append(row[:seqlen])
    return torch.tensor(rows, dtype=torch.int32, device=DEVICE)


class Draw:
    """`blocks` divides the row's length. The first three seeds take the kernels on a CPU too."""

    def __init__(self, seed, blocks=1):
        pick = random.Random(seed)
        torch.manual_seed(seed)
        self.seed, self.kind, self.kernels = seed, KINDS[seed % 3], seed < 3 or not INTERPRET
        self.options = self._options(pick)
        lengths = [5, 6] if seed < 3 else [1, 2, 3, 5, 9] if INTERPRET else [1, 2, 7, 40, 150]
        self.batch, self.seqlen = (
            1 if seed < 3 else pick.choice([1, 2]),
            pick.choice(lengths) * max(blocks, 3 * (blocks == 1)),
        )
        self.tokens = pick.choice([self.seqlen] if seed < 3 else [max(self.seqlen // 4, 1), self.seqlen // 2 + 3, 999])
        self.reentrant = pick.choice([None, None, False, True]) if seed >= 3 else None
        self.autocast = seed >= 3 and pick.random() < 0.2
        packed = pick.random() < 0.7 and not self.options.get("learnable_init_states")
        self.seq_idx = draw_documents(pick, self.batch, self.seqlen, pick.random() < 0.5) if packed else None
        self.layer = remembering(getattr(Code(), self.kind)(16, **self.options)).to(DEVICE)
        self.u, self.dout = torch.randn(2, self.batch, self.seqlen, 16).to(DEVICE)

    def _options(self, pick):
        options = {"d_conv": pick.choice([4, 4, 4, 2, 1, 5]), "bias": pick.random() < 0.3}
        if self.kind == "Mamba":
            return options | {"d_state": pick.choice([4, 16, 20]), "expand": 1}
        heads, groups = pick.choice([(3, 1), (2, 2)] if self.seed >= 3 else [(1, 1)])
        options |= {"expand": heads, "ngroups": groups, "headdim": 16, "d_state": 16, "chunk_size": 16}
        options["dt_limit"] = pick.choice([(0.0, float("inf")), (0.2, 0.5)])
        if self.kind == "Mamba2Simple":
            return options | {"learnable_init_states": pick.random() < 0.5}
        options |= {name: pick.random() < 0.3 for name in ("D_has_hdim", "norm_before_gate")}
        return options | {"rmsnorm": pick.random() < 0.4, "d_ssm": 32 if heads == 3 and pick.random() < 0.3 else None}

    def __repr__(self):
        shown = {name: value for name, value in vars(self).items() if name not in ("layer", "u", "dout")}
        return f"Draw({shown})"

    def expected(self):
        layer = copy.deepcopy(self.layer).double()
        u = exact(self.u).requires_grad_()
        return results(layer, u, whole_row(layer, u, self.seq_idx), exact(self.dout))

    def got(self, layer, part=lambda tensor: tensor):
        """Of a layer that was made from this draw's, on some of the tokens."""
        u, seq_idx = part(self.u).clone().requires_grad_(), None if self.seq_idx is None else part(self.seq_idx)

        def block(u):  # What follows the layer needs its output again, or does not
            out = layer(u * 1, seq_idx=seq_idx)
            return out * torch.ones_like(out) if self.seed % 2 else out

        with running(self.kernels):
            with torch.autocast(DEVICE, torch.bfloat16, self.autocast):
                out = block(u) if self.reentrant is None else checkpoint(block, u, use_reentrant=self.reentrant)
            return results(layer, u, out, part(self.dout))

    def compare(self, got, expected):
        """On a GPU the kernels' float32 products have 10 bits, unless TRITON_F32_DEFAULT is ieee."""
        if self.autocast:
            assert_same(got, expected, 0.15, self, small=5e-2)
        elif INTERPRET or os.environ.get("TRITON_F32_DEFAULT") == "ieee":
            assert_same(got, expected, 2e-4, self)
        else:
            assert_same(got, expected, 2e-2, self, cancelling=("D", "dt_bias"))


def results(model, u, out, dout):
    model.zero_grad()
    out.backward(dout.to(out.dtype))
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"out": out.detach(), **({"u": u.grad} if u.requires_grad else {}), **gradients}


def assert_same(got, expected, tolerance, case="", small=1e-2, cancelling=()):
    """A gradient that is all but 0 is measured against the largest. `cancelling` names small sums of large terms."""
    assert got.keys() == expected.keys(), case
    floor = small * max(t.abs().max() for t in expected.values())
    for name, wanted in expected.items():
        assert got[name].shape == wanted.shape, (name, case)
        error = (got[name] - wanted).abs().max() / wanted.abs().max().clamp(min=floor)
        assert error < tolerance * (3 if name in cancelling else 1), f"{name} is off by {error:.3g} in {case}"


def whole_row(layer, u, seq_idx):
    """Token by token, with none of the package's code."""
    projected, A = F.linear(u, layer.in_proj.weight, layer.in_proj.bias), -layer.A_log.exp()
    conv, out_proj = (layer.conv1d.weight, layer.conv1d.bias), (layer.out_proj.weight, layer.out_proj.bias)
    if hasattr(layer, "x_proj"):
        inner = layer.x_proj.weight, layer.dt_proj.weight
        return mamba1_mixer(
            projected.mT, *conv, *inner, *out_proj, A, D=layer.D, delta_bias=layer.dt_proj.bias, seq_idx=seq_idx
        )
    norm = getattr(layer, "norm", None)
    return mamba2_mixer(
        *(projected, conv[0][:, 0], conv[1], layer.dt_bias, A, layer.D, layer.headdim),
        initial_states=getattr(layer, "init_states", None),
        seq_idx=seq_idx,
        dt_limit=layer.dt_limit,
        rmsnorm_weight=norm and norm.weight,
        rmsnorm_eps=1e-5,
        outproj_weight=out_proj[0],
        outproj_bias=out_proj[1],
        ngroups=layer.ngroups,
        norm_before_gate=norm is not None and norm.norm_before_gate,
    )[0]
