"""Finds out whether a call goes to the extension or to the Triton kernels, without running either."""

from unittest import mock

import torch
from reference import randn

from causal_conv1d import cpp_functions, triton_kernels

OPTIONAL = {
    "fwd": ["bias", "seq_idx", "initial_states", "final_states_out"],
    "bwd": ["bias", "seq_idx", "initial_states", "dfinal_states", "dbias", "dinitial_states"],
    "update": ["bias", "cache_seqlens", "conv_state_indices"],
}
LIKE_X = {"fwd": ["x", "out"], "bwd": ["x", "dout", "dx"], "update": ["x", "conv_state", "out"]}


def who_runs(operator, **given):
    """Returns "extension" or "triton". What is not given is None, or else a small fp16 tensor in x's layout."""
    arguments = dict.fromkeys(OPTIONAL[operator]) | {"weight": torch.zeros(8, 4), "silu_activation": True}
    arguments |= dict.fromkeys(LIKE_X[operator], randn(2, 8, 3, dtype=torch.float16))
    if "x" in given and given["x"].stride(2) == 1:
        arguments |= dict.fromkeys(LIKE_X[operator], randn(2, 8, 3, channel_last=False, dtype=torch.float16))
    if operator == "bwd":
        arguments["dweight"] = torch.zeros(8, 4)
    with (
        mock.patch.object(cpp_functions, "causal_conv1d_cuda") as extension,
        mock.patch.object(triton_kernels, f"causal_conv1d_{operator}") as triton_function,
    ):
        getattr(cpp_functions, f"_causal_conv1d_{operator}_cpp")(**arguments | given)
    assert len(extension.method_calls) + triton_function.call_count == 1
    return "triton" if triton_function.called else "extension"
