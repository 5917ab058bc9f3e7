"""The small problems on which the fast scan's compiled kernels are checked, and their results in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.ops.triton.launcher import Buffer

NHEADS = 8
SEQLEN = 768  # Two segments of three chunks: every pipelined loop fills and drains
DOCUMENT_STARTS = (70, 71, 256, 650)
GRADIENTS = {f"d{name}": name for name in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states")}


def example(call: dict[str, Any], ragged: bool, same_stride: Sequence[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A small call with the dtypes, options, head size and state size of `call`; and what it should write.

    The tensors that `same_stride` names also have its stride from token to token.
    """
    seqlen, headdim, dstate = SEQLEN - 21 * ragged, call["x"].shape[3], call["B"].shape[3]
    state = (NHEADS, headdim, dstate)
    shapes = {
        "x dx out dout z dz gated": (1, seqlen, NHEADS, headdim),
        "dt ddt": (1, seqlen, NHEADS),
        "B C dB dC": (1, seqlen, 1, dstate),
        "A dA dt_bias ddt_bias dD": (NHEADS,),
        "D": (NHEADS, headdim)[: len(call["D"].shape) if call["D"] else 1],
        "dD_parts": (SEQLEN // 64, NHEADS, headdim),
        "initial_states dinitial_states final_states dfinal_states": (1, *state),
        "varlen_states": (len(DOCUMENT_STARTS) + 1, *state),
    }
    generator = torch.Generator().manual_seed(0)
    small: dict[str, Any] = dict(call, dt_limit=(0.002, 0.1))
    for names, shape in shapes.items():
        for name in [name for name in names.split() if call.get(name)]:
            small[name] = torch.randn(shape, generator=generator, dtype=torch.float32)
    # States last for hundreds of tokens, and each sum over tokens weighs about as much as D's term.
    rates = torch.linspace(0.05, 1, NHEADS, dtype=torch.float32)
    small["A"] = rates.log() if call.get("A_is_log") else -rates
    small["dt"] = small["dt"] - 4 if call["dt_softplus"] else small["dt"].abs() / 40
    small["dt_bias"] = None if call["dt_bias"] is None else small["dt_bias"] / 200
    small["C"] *= 4 / math.sqrt(dstate)
    if call.get("dD_parts"):
        small["dD_parts"].zero_()
    if call["seq_idx"] or call.get("cu_seqlens"):
        documents = torch.bucketize(torch.arange(seqlen), torch.tensor(DOCUMENT_STARTS), right=True)[None]
        small["seq_idx"] = documents if call["seq_idx"] else None
    if call.get("cu_seqlens"):
        ends = DOCUMENT_STARTS if call["seq_idx"] else [0] * len(DOCUMENT_STARTS)
        small["cu_seqlens"] = torch.tensor([0, *ends, seqlen])
    small |= {name: small[name].to(like.dtype) for name, like in call.items() if isinstance(like, Buffer)}
    exact = {name: t.double() if torch.is_tensor(t) and t.is_floating_point() else t for name, t in small.items()}
    expected = _gradients(exact) if "dout" in call else _outputs(exact)
    if "dout" in call and call["z"]:  # Here the output is an input
        small["out"].copy_(expected.pop("out"))
    small |= {name: _with_token_stride(small[name], call[name].strides[1]) for name in same_stride if call[name]}
    return small, {name: result for name, result in expected.items() if call[name]}


def _with_token_stride(t: Tensor, stride: int) -> Tensor:
    _, seqlen, nheads, size = t.shape
    stride_head = size if nheads * size <= stride else seqlen * stride
    return t.new_empty_strided(t.shape, (0, stride, stride_head, 1)).copy_(t)


def _scan(call: dict[str, Any], ends: list[int]) -> tuple[Tensor, Tensor]:
    """The output, and the states after ends[i] tokens, by the equations for one chunk that is the whole sequence."""
    x, dt, B, C = call["x"][0].transpose(0, 1), call["dt"][0], call["B"][0, :, 0], call["C"][0, :, 0]
    dt = dt if call["dt_bias"] is None else dt + call["dt_bias"]
    dt = (F.softplus(dt) if call["dt_softplus"] else dt).clamp(*call["dt_limit"]).T
    documents = torch.zeros(len(B), dtype=torch.long) if call["seq_idx"] is None else call["seq_idx"][0]
    reaches = (documents[:, None] == documents[None, :]).tril()
    # The decays are mild, so exp(a[t] - a[s]) can be taken apart.
    A = -call["A"].exp() if call.get("A_is_log") else call["A"]
    decay = (dt * A[:, None]).cumsum(1).exp()[..., None]
    written = x * dt[..., None] / decay
    out = ((C @ B.T) * reaches) @ written
    last = [end - 1 for end in ends]
    states = written.mT @ (reaches[last, None, :, None] * B)
    if call["initial_states"] is not None:
        out = out + (C * (documents == 0)[:, None]) @ call["initial_states"][0].mT
        states = states + call["initial_states"] * (documents[last] == 0)[:, None, None, None]
    out = out * decay if call["D"] is None else out * decay + x * call["D"].reshape(NHEADS, 1, -1)
    states = states * decay.transpose(0, 1)[last, ..., None] * torch.tensor(ends).bool()[:, None, None, None]
    return out.transpose(0, 1)[None], states


def _gated(out: Tensor, z: Tensor | None) -> Tensor:
    return out if z is None else out * F.silu(z)


def _outputs(call: dict[str, Any]) -> dict[str, Tensor]:
    ends = [call["x"].shape[1]] if call["cu_seqlens"] is None else call["cu_seqlens"][1:].tolist()
    out, states = _scan(call, ends)
    return {"out": out, "gated": _gated(out, call["z"]), "final_states": states[-1:], "varlen_states": states}


def _gradients(call: dict[str, Any]) -> dict[str, Tensor]:
    leaves = {grad: call[name].requires_grad_() for grad, name in GRADIENTS.items() if call[name] is not None}
    out, states = _scan(call, [call["x"].shape[1]])
    gated = _gated(out, call["z"])
    loss = (gated * call["dout"]).sum()
    if call["dfinal_states"] is not None:
        loss = loss + (states * call["dfinal_states"]).sum()
    grads = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()))))
    if "dD" in grads:
        grads["dD_parts"] = grads["dD"].reshape(NHEADS, -1)
    return grads | {"out": out.detach(), "gated": gated.detach()}
