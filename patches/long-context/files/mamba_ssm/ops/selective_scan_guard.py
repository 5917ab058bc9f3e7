"""Finds the calls that a selective_scan_cuda which was compiled without 64-bit offsets would get wrong."""

from __future__ import annotations

from packaging.version import Version
from torch import Tensor

import mamba_ssm
from mamba_ssm.ops.triton.indexing import reach

MAX_STATES = 2**31
MAX_DIM = 65535
# The extension is taken to be of this release. Its strides were unsigned 32-bit numbers before 2.3.2.
MAX_SPAN = 2**32 if Version(getattr(mamba_ssm, "__version__", "0")) < Version("2.3.2") else 2**63


def overflows(extension: object, u: Tensor, A: Tensor, *others: Tensor | None) -> bool:
    if getattr(extension, "HAS_64BIT_OFFSETS", False):
        return False
    batch, dim, seqlen = u.shape
    states = batch * dim * ((seqlen + 2047) // 2048) * A.shape[1]
    return dim > MAX_DIM or states > MAX_STATES or any(t is not None and reach(t) > MAX_SPAN for t in (u, *others))
