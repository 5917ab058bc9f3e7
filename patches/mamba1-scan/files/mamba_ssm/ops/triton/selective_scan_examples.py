"""The small calls with which Mamba-1's compiled kernels are checked. PyTorch computes their results in float64."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mamba_ssm.ops import selective_scan_fallback as fallback
from mamba_ssm.ops.selective_scan_fallback import CHUNK, first_states
from mamba_ssm.ops.triton.selective_scan_plans import WIDE_BLOCK, for_kernels, new_sums

# Without their guard against torch.compile, which takes seconds to import it
_fwd, _bwd = inspect.unwrap(fallback.fwd), inspect.unwrap(fallback.bwd)
SIZES = 2, WIDE_BLOCK + 3, 17  # Batch, dim and dstate


def _small_call(aligned: bool, like: dict[str, Any]) -> tuple[dict[str, Any], Callable[..., Tensor]]:
    """Inputs that pass a block, a chunk and 16 states, each by a little; and the maker of their random values."""
    batch, dim, dstate, seqlen = *SIZES, 2 * CHUNK + (8 if aligned else 5)
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int, low: float = -1.0, high: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(low, high, generator=generator)

    u, z, B, C = [uniform(batch, *size, seqlen) for size in ([dim], [dim], [1, dstate], [1, dstate])]
    B, C = [uniform(dim, dstate) if len(like[name].shape) == 2 else M for name, M in (("B", B), ("C", C))]
    marks = torch.where(uniform(batch, seqlen) > 0.9, 2, uniform(batch, seqlen) > 0.98)
    delta, delta_bias = uniform(batch, dim, seqlen, low=0.0), uniform(dim, low=0.0)
    A, D = -uniform(dim, dstate, low=-5.0).exp(), uniform(dim)
    inputs = {"u": u, "delta": delta, "A": A, "B": B, "C": C, "D": D, "z": z, "delta_bias": delta_bias, "marks": marks}
    return {name: like[name] and t.to(like[name].dtype) for name, t in inputs.items()}, uniform


def _in_float64(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: t if t is None or name == "marks" else t.double() for name, t in inputs.items()}


def forward_example(
    softplus: bool, aligned: bool, nsegments: int, **like: Any
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    inputs, uniform = _small_call(aligned, like)
    u, A = inputs["u"], inputs["A"]
    first = uniform(len(u), *A.shape)
    out, states, *gated = _fwd(**_in_float64(inputs), delta_softplus=softplus, initial_states=first)
    small = dict(for_kernels(**inputs), out=torch.zeros_like(u), states=first_states(u, A, first))
    small.update(softplus=softplus, aligned=aligned, nsegments=min(nsegments, 2), from_zero=0)
    return small, {"out": gated[0] if gated else out, "states": states}


def backward_example(
    softplus: bool, aligned: bool, block: int, **like: Any
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    inputs, uniform = _small_call(aligned, like)
    u, A, exact = inputs["u"], inputs["A"], _in_float64(inputs)
    dout, dstate = uniform(*u.shape).to(like["dout"].dtype), uniform(len(u), *A.shape).double()
    states = _fwd(**exact, delta_softplus=softplus, initial_states=uniform(len(u), *A.shape))[1]
    small = for_kernels(**inputs)
    small.update(new_sums(small, min(like["carry"].shape[0], 2), slots=None))
    small["carry"][0] = dstate.mT
    small.update(
        {name: like[name] and torch.zeros_like(u, dtype=like[name].dtype) for name in ("du", "ddelta", "dz", "out")}
    )
    small.update(states=states.float(), dout=dout, softplus=softplus, aligned=aligned, block=block)

    grads = _bwd(
        **exact,
        dout=dout,
        states=states,
        out=None,
        dz=None,
        delta_softplus=softplus,
        recompute_out_z=bool(like["out"]),
        dstate=dstate,
    )
    du, ddelta, dA, dB, dC, dD, ddelta_bias, *rest = grads
    expected = dict(zip([name for name in ("dz", "out") if like[name]], rest), du=du, ddelta=ddelta)
    expected["sums"] = torch.cat([dA.mT, *(0 * dA.mT[:1] if t is None else t[None] for t in (dD, ddelta_bias))])
    for name, grad in ("dB", dB), ("dC", dC):
        expected[name] = grad.mT if grad.dim() == 2 else F.pad(grad, (0, -u.shape[2] % CHUNK))
    return small, expected
