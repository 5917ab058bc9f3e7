"""Keeps a selective_scan_cuda that was compiled without 64-bit offsets from the calls that it would get wrong."""

from types import SimpleNamespace

import torch
from packaging.version import Version

import mamba_ssm
from mamba_ssm.ops import selective_scan_fallback as fallback
from mamba_ssm.ops.triton.indexing import reach

MAX_STATES = 2**31
MAX_DIM = 65535
# The extension is taken to be of this release. Its strides were unsigned 32-bit numbers before 2.3.2.
MAX_SPAN = 2**32 if Version(getattr(mamba_ssm, "__version__", "0")) < Version("2.3.2") else 2**63


def _nchunks(u):
    return (u.shape[2] + 2047) // 2048


def _fits(u, delta, A, *others):
    batch, dim, _ = u.shape
    return (
        dim <= MAX_DIM
        and batch * dim * _nchunks(u) * A.shape[1] <= MAX_STATES
        and all(reach(t) <= MAX_SPAN for t in (u, delta, *others) if torch.is_tensor(t) and t.dim() > 2)
    )


def guarded(extension):
    if getattr(extension, "HAS_64BIT_OFFSETS", False):
        return extension

    def fwd_in_pytorch(*args):
        fallback.warn("selective_scan_cuda was compiled with 32-bit offsets, which these sizes overflow")
        return fallback.fwd(*args)

    def fwd(*args):
        if _fits(*args):
            return extension.fwd(*args)
        out, states, *rest = fwd_in_pytorch(*args)
        # Only the last state, in a shape that the extension's states never have, so that bwd knows
        return [out, states[:, :, -1:].clone().expand(-1, -1, _nchunks(args[0]) + 1, -1), *rest]

    def bwd(*args):
        *inputs, dout, states, out, dz, delta_softplus, recompute_out_z = args
        if states.shape[2] == _nchunks(inputs[0]) and _fits(*inputs, dout, out, dz):
            return extension.bwd(*args)
        states = fwd_in_pytorch(*inputs, delta_softplus)[1]
        return fallback.bwd(*inputs, dout, states, out, dz, delta_softplus, recompute_out_z)

    return SimpleNamespace(fwd=fwd, bwd=bwd)
