"""A stack's audit_model.py, for a model of one kernel. Its training rows are as wide as the config says."""

from contextlib import nullcontext as using  # noqa: F401
from types import SimpleNamespace

import torch
import triton
import triton.language as tl


@triton.jit
def fill(X, stride, OPAQUE: tl.constexpr):
    row = tl.program_id(0)
    if OPAQUE:
        row = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [row], tl.int32, True, 1)
    tl.store(X + row * stride, 0.0)


def read(config):
    def run(width):
        opaque = config.get("opaque", False)
        return lambda batch, seqlen: fill[(batch * seqlen,)](torch.empty(1, device="meta"), width, opaque)

    modes = {"inference": run(2), "training": run(config["width"])}
    return SimpleNamespace(description="Toy", modes=modes, uncovered={}, lengths=lambda batch: (16, 4096))
