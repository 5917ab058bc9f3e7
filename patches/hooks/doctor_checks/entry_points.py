"""Would a model raise? Calls each function that transformers and Megatron call, on tiny CPU tensors.

No kernel is launched, so this needs no GPU and compiles nothing. All the Python around the kernels runs as in training.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

from doctor_checks.packages import import_cure
from doctor_checks.protocol import Answer, brief, cure, load_error, unpatched


def _calls() -> dict[str, Callable[[], object]]:
    import torch

    from mamba_ssm.ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined

    ones = torch.ones
    tokens, heads, head_dim, state = 32, 8, 16, 16
    width = heads * head_dim
    conv_width = width + 2 * state
    per_head, per_state = ones(heads), ones(1, tokens, 1, state)
    channels, decay = ones(1, width, tokens), -ones(width, state)
    return {
        "mamba_chunk_scan_combined": lambda: mamba_chunk_scan_combined(
            ones(1, tokens, heads, head_dim), ones(1, tokens, heads), -per_head, per_state, per_state, 16
        ),
        "mamba_split_conv1d_scan_combined": lambda: mamba_split_conv1d_scan_combined(
            ones(1, tokens, width + conv_width + heads),
            *(ones(conv_width, 4), ones(conv_width), per_head, -per_head, per_head, 16),
            headdim=head_dim,
        ),
        "selective_state_update": lambda: selective_state_update(
            *(ones(1, width, state), ones(1, width), ones(1, width), decay, ones(1, state), ones(1, state)),
            D=ones(width),
            dt_bias=ones(width),
        ),
        "selective_scan_fn": lambda: selective_scan_fn(
            channels, channels, decay, ones(1, state, tokens), ones(1, state, tokens)
        ),
        "mamba_inner_fn": lambda: mamba_inner_fn(
            *(ones(1, 2 * width, tokens), ones(width, 1, 4), ones(width), ones(4 + 2 * state, width), ones(width, 4)),
            *(ones(8, width), None, decay),
        ),
    }


def check_import() -> Answer:
    if error := load_error("mamba_ssm", "mamba_ssm.ops.triton.ssd_combined"):
        return "fail", f"mamba_ssm does not load: {error}", import_cure("mamba_ssm")
    import torch
    from triton.runtime import KernelInterface

    os.environ.pop("MAMBA_FAST_SCAN", None)  # With 1, our kernels would be compiled and run on these CPU tensors.
    with mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None):
        properties = SimpleNamespace(multi_processor_count=1)
        with mock.patch.multiple(torch.cuda, device=nullcontext, get_device_properties=lambda *_: properties):
            raised = [f"{name}: {error}" for name, call in _calls().items() if (error := _error_of(call))]
    if raised:
        stock = unpatched()
        return "fail", f"a model would raise, in {raised[0]}", cure(stock) if stock else ""
    return "ok", "mamba_ssm and its Mamba-2 kernels load, and its five entry points can be called", ""


def check_fast_scan() -> Answer:
    """Which scan Mamba-2 takes here."""
    if load_error("mamba_ssm.ops.triton.self_check"):
        return "warn", "no fast scan loads", import_cure("mamba_ssm")
    import torch

    from mamba_ssm.ops.triton import self_check

    try:
        self_check._asked(setting := os.environ.get("MAMBA_FAST_SCAN", ""))
    except ValueError as error:
        return "fail", str(error), "unset MAMBA_FAST_SCAN"
    if not torch.cuda.is_available():
        return "ok", "the fast scan or upstream's kernels, as the card and MAMBA_FAST_SCAN decide", ""
    if self_check.is_on(torch.empty(0, device="cuda")):
        return "ok", "the fast scan", ""
    with_setting = f"MAMBA_FAST_SCAN={setting}" if setting else "no MAMBA_FAST_SCAN"
    return "ok", f"upstream's kernels, with this card, this Triton and {with_setting}", ""


def _error_of(call: Callable[[], object]) -> str:
    try:
        call()
    except Exception as error:
        # A kernel that asks for a GPU has accepted the arguments. No more can be seen here.
        return "" if isinstance(error, RuntimeError) and re.search("is_cuda|on a GPU", str(error)) else brief(error)
    return ""
