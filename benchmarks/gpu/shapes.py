"""The models' widths, and inputs laid out as Mamba2 lays them out."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Model:
    d_model: int
    nheads: int
    headdim: int
    ngroups: int
    dstate: int
    chunk_size: int

    @property
    def widths(self) -> list[int]:
        """Of z, x, B, C and dt in the fused projection."""
        return [self.nheads * self.headdim] * 2 + [self.ngroups * self.dstate] * 2 + [self.nheads]

    def split(self, projection: Tensor) -> dict[str, Tensor]:
        z, x, b, c, dt = projection.split(self.widths, dim=-1)
        heads, groups = (self.nheads, self.headdim), (self.ngroups, self.dstate)
        views = {"z": (z, heads), "x": (x, heads), "B": (b, groups), "C": (c, groups)}
        return {name: view.unflatten(-1, shape) for name, (view, shape) in views.items()} | {"dt": dt}

    def layer(self, mamba: SimpleNamespace, device: str) -> Any:
        return mamba.Mamba2(
            self.d_model,
            d_state=self.dstate,
            expand=self.nheads * self.headdim // self.d_model,
            headdim=self.headdim,
            ngroups=self.ngroups,
            chunk_size=self.chunk_size,
            dt_min=0.1,  # A state is gone within a thousand tokens
            dt_max=0.2,
            device=device,
            dtype=torch.bfloat16,
        )


ULTRA = Model(8192, 256, 64, 8, 128, 128)
MAMBA2_1_3B = Model(2048, 64, 64, 1, 128, 256)
WIDE_STATE = Model(384, 24, 64, 1, 256, 256)
NARROW = Model(64, 8, 16, 8, 16, 128)


def scan_inputs(model: Model, batch: int, seqlen: int, device: str, dtype: torch.dtype) -> dict[str, Tensor]:
    """Arguments of mamba_chunk_scan_combined, all but A, D and dt_bias being views of one projection."""
    inputs = model.split(torch.randn(batch, seqlen, sum(model.widths), device=device, dtype=dtype))
    a, d, dt_bias = torch.rand(3, model.nheads, device=device)
    return inputs | {"A": -8 - 8 * a, "D": d, "dt_bias": dt_bias - 7}


def scan_results(
    mamba: SimpleNamespace, model: Model, inputs: dict[str, Tensor], dout: Tensor, **options: Any
) -> dict[str, Tensor]:
    """The scan's output, and its gradient for each input."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    scan = mamba.ssd_combined.mamba_chunk_scan_combined
    out = scan(**leaves, chunk_size=model.chunk_size, dt_softplus=True, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    return {"out": out.detach()} | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def layer_results(layer: Any, u: Tensor, dout: Tensor) -> dict[str, Tensor]:
    leaves = {"u": u.detach().requires_grad_(), **dict(layer.named_parameters())}
    out = layer(leaves["u"])
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    return {"out": out.detach()} | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
