"""Sends each call of Mamba-1's scan to the selective_scan_cuda extension, or to a scan of the package's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mamba_ssm.ops import selective_scan_fallback


class Routes:
    """Stands in for the extension, with the fwd and bwd that selective_scan_fallback describes.

    extension  is None where it was not built.
    own        takes every call. Its before_extension(device) says whether it wants the extension's calls too.
    overflows  takes the extension, u, A and the other tensors, and says whether they are too large for it.
    """

    def __init__(
        self, extension: Any, own: Any = selective_scan_fallback, overflows: Callable[..., bool] = lambda *_: False
    ) -> None:
        self.extension, self.own, self.overflows = extension, own, overflows

    def _extension_takes(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, *others: Any) -> bool:
        if self.extension is None or (not A.is_complex() and self.own.before_extension(u.device)):
            return False
        if _groups(C) not in (None, _groups(B) or 1):  # It takes the number of groups from B alone
            return False
        return not self.overflows(self.extension, u, A, delta, B, C, *others)

    def fwd(
        self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
        delta_bias: Tensor | None, delta_softplus: bool, initial_states: Tensor | None = None,
        marks: Tensor | None = None,
    ) -> list[Any]:  # fmt: skip
        inputs = u, delta, A, B, C, D, z, delta_bias
        if marks is None and initial_states is None and self._extension_takes(u, delta, A, B, C, z):
            out, states, *gated = self.extension.fwd(*inputs, delta_softplus)
            return [out, states[None], *gated]  # One more axis tells its states from our own
        return list(self.own.fwd(*inputs, delta_softplus, initial_states, marks))

    def bwd(
        self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None, z: Tensor | None,
        delta_bias: Tensor | None, dout: Tensor, states: Tensor, out: Tensor | None, dz: Tensor | None,
        delta_softplus: bool, recompute_out_z: bool, dstate: Tensor | None = None, marks: Tensor | None = None,
    ) -> list[Any]:  # fmt: skip
        inputs = u, delta, A, B, C, D, z, delta_bias
        if _from_extension(states):
            # With a complex A and several groups, it writes past the ends of dB and dC
            wrong = A.is_complex() and any((_groups(M) or 1) > 1 for M in (B, C))
            if not wrong and dstate is None and self._extension_takes(u, delta, A, B, C, z, dout, out, dz):
                return list(self.extension.bwd(*inputs, dout, states[0], out, dz, delta_softplus, recompute_out_z))
            states = self.own.fwd(*inputs, delta_softplus)[1]
        return list(self.own.bwd(*inputs, dout, states, None, dz, delta_softplus, recompute_out_z, dstate, marks))

    def last_state(self, states: Tensor, B: Tensor) -> Tensor:
        """(batch, dim, dstate), from the states that fwd gave."""
        if not _from_extension(states):
            return states[-1].mT.clone(memory_format=torch.contiguous_format)
        last = states[0, :, :, -1, 1::2]
        return last * B if B.dim() == 2 else last  # It applies a constant B together with C, not to its states


def _from_extension(states: Tensor) -> bool:
    return states.dim() == 5


def _groups(M: Tensor) -> int | None:
    """Of a B or C that varies with the token."""
    return M.shape[1] if M.dim() == 4 else None
