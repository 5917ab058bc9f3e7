"""The scan of a Mamba-3 SISO layer: the step kernel where it can serve, else the chunked one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined
from mamba_ssm.ops.triton.mamba3.mamba3_siso_step import mamba3_siso_step

_TOKEN_AXIS = {"Q": 1, "K": 1, "V": 1, "Z": 1, "Angles": 1, "ADT": 2, "DT": 2, "Trap": 2}


def siso_scan(
    Input_States: Sequence[Tensor] | None,
    chunk_size: int,
    return_final_states: bool,
    cu_seqlens: Tensor | None,
    **inputs: Any,
) -> Any:
    """As mamba3_siso_combined. The caller may overwrite Input_States afterwards."""
    tensors = [*inputs.values(), *(Input_States or ())]
    needs_gradients = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if Input_States is not None and needs_gradients:  # Which the step kernel does not give
        Input_States = [state.clone() for state in Input_States]
    elif Input_States is not None and cu_seqlens is None and inputs["V"].shape[1] == 1:
        token = {name: inputs[name].squeeze(axis) for name, axis in _TOKEN_AXIS.items() if inputs[name] is not None}
        out, states = mamba3_siso_step(**{**inputs, **token}, Input_States=Input_States)
        return (out.unsqueeze(1), *states) if return_final_states else out.unsqueeze(1)
    return mamba3_siso_combined(
        **inputs,
        Input_States=Input_States,
        chunk_size=chunk_size,
        return_final_states=return_final_states,
        cu_seqlens=cu_seqlens,
    )
