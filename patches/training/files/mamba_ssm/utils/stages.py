"""A Mamba layer as five stages, whoever wrote its class:

    project -> convolve -> scan_inputs -> scan -> finish

Only `convolve` and `scan` look at earlier tokens. Each stage calls the submodules that are not plain.

Tensors are (batch, seqlen, ...). `real` is 0 at padding, and may be None if no token follows any padding.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba_ssm.ops.conv1d import causal_conv1d_fn
from mamba_ssm.ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn
from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from mamba_ssm.utils.submodules import call_conv1d, is_plain

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def kernels_take(x: Tensor) -> bool:
    return x.is_cuda or _INTERPRETED


@dataclass
class Stages(ABC):
    """Holds no state of its own. Make one for each call, since hooks and adapters come and go."""

    layer: Any  # Has in_proj, conv1d, act, activation, A_log, D and out_proj
    conv_width: int
    conv_dim: int
    d_state: int
    use_kernels: bool

    @abstractmethod
    def project(self, u: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The gate, the convolution's input, and dt if it does not pass through the convolution."""

    def convolve(self, x: Tensor, real: Tensor | None, seq_idx: Tensor | None) -> Tensor:
        """With the activation. Biases before and in the convolution must not make anything of the padding."""
        conv1d, x = self.layer.conv1d, _without_padding(x, real).transpose(1, 2)
        if self.has_kernels(x) and self._can_fuse_conv1d():
            x = causal_conv1d_fn(x, conv1d.weight.squeeze(1), conv1d.bias, seq_idx=seq_idx, activation="silu")
        else:
            x = self.layer.act(call_conv1d(conv1d, x, self.conv_width, seq_idx))
        return _without_padding(x.transpose(1, 2), real)

    @abstractmethod
    def scan_inputs(self, gate: Tensor, x: Tensor, dt: Tensor | None) -> dict[str, Any]:
        """The keyword arguments of selective_scan_fn or mamba_chunk_scan_combined, in that function's layout."""

    @abstractmethod
    def scan(
        self,
        inputs: dict[str, Any],
        seq_idx: Tensor | None,
        initial_states: Tensor | None = None,
        return_final_states: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the state after the last token."""

    @abstractmethod
    def finish(self, y: Tensor, gate: Tensor) -> Tensor:
        """The layer's output."""

    def forward(self, u: Tensor, real: Tensor | None, seq_idx: Tensor | None) -> Tensor:
        gate, x, dt = self.project(u, real)
        inputs = self.scan_inputs(gate, self.convolve(x, real, seq_idx), dt)
        return self.finish(self.scan(inputs, seq_idx, return_final_states=False)[0], gate)

    @abstractmethod
    def can_fuse(self) -> bool:
        """Whether `fused_forward` computes what the submodules would."""

    @abstractmethod
    def fused_forward(self, u: Tensor, seq_idx: Tensor | None) -> Tensor:
        """As `forward` without padding, in one call that keeps fewer activations."""

    def has_kernels(self, x: Tensor) -> bool:
        return self.use_kernels and kernels_take(x)

    def _can_fuse_conv1d(self) -> bool:
        return is_plain(self.layer.conv1d, nn.Conv1d) and self.layer.activation in ("silu", "swish")

    def _decay(self) -> Tensor:
        return -torch.exp(self.layer.A_log.float())


@dataclass
class Mamba1Stages(Stages):
    """The layer also has x_proj and dt_proj. Its state is (batch, dim, dstate)."""

    dt_rank: int
    norms: tuple[Callable[[Tensor], Tensor], ...] = ()  # On dt, B and C, as they leave x_proj

    def project(self, u: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, None]:
        in_proj, u = self.layer.in_proj, _without_padding(u, real)
        if is_plain(in_proj, nn.Linear) and in_proj.bias is None:  # Joining two gradients would transpose them
            x, gate = (_channels_first_linear(u, half) for half in in_proj.weight.chunk(2))
        else:
            x, gate = in_proj(u).chunk(2, dim=-1)
        return gate, x, None

    def scan_inputs(self, gate: Tensor, x: Tensor, dt: Tensor | None) -> dict[str, Any]:
        parts, dt_proj = self.layer.x_proj(x).split([self.dt_rank, self.d_state, self.d_state], -1), self.layer.dt_proj
        low_rank_dt, B, C = [norm(part) for norm, part in zip(self.norms, parts)] if self.norms else parts
        if is_plain(dt_proj, nn.Linear):  # The scan adds the bias in float32.
            delta, delta_bias = _channels_first_linear(low_rank_dt, dt_proj.weight), dt_proj.bias.float()
        else:
            delta, delta_bias = dt_proj(low_rank_dt), None
        for_each_token = {"u": x, "delta": delta, "B": B, "C": C, "z": gate}
        inputs = {name: t.transpose(1, 2).to(x.dtype) for name, t in for_each_token.items()}
        return dict(inputs, A=self._decay(), D=self.layer.D.float(), delta_bias=delta_bias, delta_softplus=True)

    def scan(
        self,
        inputs: dict[str, Any],
        seq_idx: Tensor | None,
        initial_states: Tensor | None = None,
        return_final_states: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        y, states = selective_scan_fn(**inputs, seq_idx=seq_idx, initial_states=initial_states, return_last_state=True)
        return y.transpose(1, 2), states if return_final_states else None

    def finish(self, y: Tensor, gate: Tensor) -> Tensor:
        return self.layer.out_proj(y.to(gate.dtype))

    def can_fuse(self) -> bool:
        """Not with norms: the fused call has the first one after dt_proj, and the models have it before."""
        linears = self.layer.x_proj, self.layer.dt_proj, self.layer.out_proj
        return not self.norms and self._can_fuse_conv1d() and all(is_plain(linear, nn.Linear) for linear in linears)

    def fused_forward(self, u: Tensor, seq_idx: Tensor | None) -> Tensor:
        layer = self.layer
        return mamba_inner_fn(
            layer.in_proj(u).transpose(1, 2),
            layer.conv1d.weight,
            layer.conv1d.bias,
            layer.x_proj.weight,
            layer.dt_proj.weight,
            layer.out_proj.weight,
            layer.out_proj.bias,
            self._decay(),
            D=layer.D.float(),
            delta_bias=layer.dt_proj.bias.float(),
            delta_softplus=True,
            seq_idx=seq_idx,
        )


class KernelNorm(NamedTuple):
    """The settings with which the kernels' RMS norm, on each group of heads, equals a norm module."""

    eps: float
    before_gate: bool


@dataclass
class Mamba2Stages(Stages):
    """The layer also has dt_bias and chunk_size. Its state is (batch, nheads, headdim, dstate)."""

    nheads: int
    headdim: int
    ngroups: int
    dt_limit: tuple[float, float]
    norm: Any  # Called with y and the gate. None if there is only the gate
    kernel_norm: KernelNorm | None  # None if the module must be called
    multipliers: tuple[float, Tensor] | None = None  # Of in_proj's input and output

    def project(self, u: Tensor, real: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """If part of the layer is a gated MLP, its two inputs lie at the front of the gate."""
        zxbcdt = self._in_proj(_without_padding(u, real))
        gate, x, dt = zxbcdt.split([zxbcdt.shape[-1] - self.conv_dim - self.nheads, self.conv_dim, self.nheads], dim=-1)
        return gate, x, dt

    def scan_inputs(self, gate: Tensor, x: Tensor, dt: Tensor | None) -> dict[str, Any]:
        x, B, C = x.split([self.nheads * self.headdim, self.ngroups * self.d_state, self.ngroups * self.d_state], -1)
        return {
            "x": x.unflatten(-1, (self.nheads, self.headdim)),
            "dt": dt,
            "A": self._decay(),
            "B": B.unflatten(-1, (self.ngroups, self.d_state)),
            "C": C.unflatten(-1, (self.ngroups, self.d_state)),
            "chunk_size": self.layer.chunk_size,
            "D": self._skip(),
            "dt_bias": self.layer.dt_bias,
            "dt_softplus": True,
            "dt_limit": self.dt_limit,
        }

    def scan(
        self,
        inputs: dict[str, Any],
        seq_idx: Tensor | None,
        initial_states: Tensor | None = None,
        return_final_states: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        if not self.has_kernels(inputs["x"]):
            y, states = self._scan_as_mamba1(inputs, seq_idx, initial_states)
            return y, states if return_final_states else None
        result = mamba_chunk_scan_combined(
            **inputs, seq_idx=seq_idx, initial_states=initial_states, return_final_states=return_final_states
        )
        return (result[0].flatten(-2), result[1]) if return_final_states else (result.flatten(-2), None)

    def finish(self, y: Tensor, gate: Tensor) -> Tensor:
        d_mlp = (gate.shape[-1] - y.shape[-1]) // 2
        z = gate[..., 2 * d_mlp :]
        if self.norm is None:
            y = y * F.silu(z)
        elif self.kernel_norm is not None and self.has_kernels(y) and not torch.compiler.is_compiling():
            eps, before_gate = self.kernel_norm
            y = rmsnorm_fn(y, self.norm.weight, None, z, eps, y.shape[-1] // self.ngroups, before_gate)
        else:  # A compiler fuses the module by itself.
            y = self.norm(y, z)
        if d_mlp:
            y = torch.cat([F.silu(gate[..., :d_mlp]) * gate[..., d_mlp : 2 * d_mlp], y], dim=-1)
        return self.layer.out_proj(y.to(gate.dtype))

    def can_fuse(self) -> bool:
        return self._can_fuse_conv1d() and (self.norm is None or self.kernel_norm is not None)

    def fused_forward(self, u: Tensor, seq_idx: Tensor | None) -> Tensor:
        layer, fuse_out_proj = self.layer, is_plain(self.layer.out_proj, nn.Linear)
        eps, before_gate = self.kernel_norm or KernelNorm(eps=1e-6, before_gate=False)
        y: Tensor = mamba_split_conv1d_scan_combined(
            self._in_proj(u),
            layer.conv1d.weight.squeeze(1),
            layer.conv1d.bias,
            layer.dt_bias,
            layer.A_log,
            A_is_log=True,
            D=self._skip(),
            chunk_size=layer.chunk_size,
            seq_idx=seq_idx,
            dt_limit=self.dt_limit,
            activation=layer.activation,
            rmsnorm_weight=None if self.norm is None else self.norm.weight,
            rmsnorm_eps=eps,
            outproj_weight=layer.out_proj.weight if fuse_out_proj else None,
            outproj_bias=layer.out_proj.bias if fuse_out_proj else None,
            headdim=self.headdim,
            ngroups=self.ngroups,
            norm_before_gate=before_gate,
        )
        return y if fuse_out_proj else layer.out_proj(y)

    def _in_proj(self, u: Tensor) -> Tensor:
        if self.multipliers is None:
            return self.layer.in_proj(u)
        zxbcdt: Tensor = self.layer.in_proj(u * self.multipliers[0])
        return (zxbcdt * self.multipliers[1]).to(zxbcdt.dtype)

    def _skip(self) -> Tensor:
        D: Tensor = self.layer.D
        return D if len(D) == self.nheads else D.view(self.nheads, self.headdim)

    def _scan_as_mamba1(
        self, inputs: dict[str, Any], seq_idx: Tensor | None, initial_states: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Mamba-2's scan is Mamba-1's with one decay for each head. Only Mamba-1's runs without a GPU."""
        heads = self.nheads, self.headdim
        dt = F.softplus(inputs["dt"].float() + inputs["dt_bias"]).clamp(*self.dt_limit)
        x, dt = inputs["x"].flatten(-2), dt.repeat_interleave(self.headdim, dim=-1)
        u, dt, B, C = (t.float().movedim(1, -1) for t in (x, dt, inputs["B"], inputs["C"]))
        A = inputs["A"].repeat_interleave(self.headdim)[:, None].repeat(1, self.d_state)
        D = inputs["D"].float().view(self.nheads, -1).expand(heads).flatten()
        earlier = None if initial_states is None else initial_states.flatten(1, 2)
        y, states = selective_scan_fn(
            u, dt, A, B, C, D, return_last_state=True, seq_idx=seq_idx, initial_states=earlier
        )
        return y.transpose(1, 2).to(x.dtype), states.unflatten(1, heads)


def _channels_first_linear(x: Tensor, weight: Tensor) -> Tensor:
    """F.linear, with each channel's tokens side by side in memory, as Mamba-1's scan reads them."""
    return (weight @ x.flatten(0, 1).T).unflatten(1, x.shape[:2]).permute(1, 2, 0)


def _without_padding(x: Tensor, real: Tensor | None) -> Tensor:
    return x if real is None else torch.where(real[..., None] != 0, x, 0)
