"""What `patchstack --stack causal-conv1d audit --model` runs: a Mamba layer's convolution, as transformers calls it.

The first stack's driver reads the config.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from patchstack.audit.target import load_module
from patchstack.errors import PatchstackError
from patchstack.stack import store

PACKAGE, EXTENSION = "causal_conv1d", "causal_conv1d_cuda"


class Convolution:
    def __init__(self, layer: Any, packed: int) -> None:
        self.layer, self.packed, self.lengths = layer, packed, layer.lengths
        self.description = f"{layer.conv_channels:,} convolved channels of {layer.description}"
        self.modes = {"inference": self.inference, "training": self.training}
        self.uncovered = {
            EXTENSION: "it is CUDA C++. Where it is installed, it gets only the calls that fit its 32-bit offsets",
            "the rest of the layer": "it is mamba-ssm's; audit it without --stack",
        }

    def inference(self, batch: int, seqlen: int) -> None:
        """A prompt, the states that it leaves, then one decoded token for each sequence."""
        package, packed = import_module(PACKAGE), min(self.packed, seqlen)
        with torch.no_grad():
            x, weight, bias, seq_idx = self.inputs(batch, seqlen)
            package.causal_conv1d_fn(x, weight, bias, seq_idx, activation="silu")
            if packed > 1:
                starts = torch.tensor(
                    [n * seqlen // packed for n in range(packed + 1)], dtype=torch.int32, device="meta"
                )
                varlen = import_module(f"{PACKAGE}.causal_conv1d_varlen")
                varlen.causal_conv1d_varlen_states(x[0].T, starts, self.layer.conv_width)
            token = self.inputs(batch * packed, 1)[0]
            states = token.new_empty(batch * packed, self.layer.conv_channels, self.layer.conv_width)
            package.causal_conv1d_update(token, states, weight, bias, "silu")

    def training(self, batch: int, seqlen: int) -> None:
        out = import_module(PACKAGE).causal_conv1d_fn(*self.inputs(batch, seqlen), activation="silu")
        out.backward(torch.empty_like(out))

    def inputs(self, batch: int, seqlen: int) -> tuple[Any, Any, Any, Any]:
        """x as a view of the layer's projection, the weight, the bias and seq_idx."""
        channels = self.layer.conv_channels
        projection, weight, bias = (
            torch.empty(shape, device="meta", dtype=self.layer.dtype, requires_grad=True)
            for shape in [(batch, seqlen, self.layer.width), (channels, self.layer.conv_width), (channels,)]
        )
        seq_idx = torch.empty(batch, seqlen, device="meta", dtype=torch.int32) if self.packed > 1 else None
        return projection[:, :, :channels].mT, weight, bias, seq_idx


def read(config: dict[str, Any], tp: int = 1, cp: int = 1, packed: int = 1) -> Convolution:
    # In a stack that extends this one, the main stack does not lie above this file.
    drivers = (top / "hooks/audit_model.py" for top in (Path(__file__).parents[3], store.bundled()))
    layer = load_module(next(filter(Path.is_file, drivers))).read(config, tp, cp, packed)
    if not layer.conv_channels:
        raise PatchstackError("a Mamba-3 layer has no convolution", "Leave out --stack.")
    return Convolution(layer, packed)


@contextmanager
def using(tree: Path) -> Iterator[None]:
    """Import causal_conv1d from `tree`, as it is with no extension."""
    if not (tree / PACKAGE / "triton_kernels").is_dir():
        raise PatchstackError(
            "this causal-conv1d has only its CUDA C++ kernels, which the audit cannot read",
            "Leave out --stock to audit the Triton kernels. For the length at which the stock package wraps, "
            "audit the model with --stock and without --stack.",
        )

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in (PACKAGE, EXTENSION)}

    before, wrote_bytecode = take_out(), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # The tree may be the user's checkout.
    sys.modules[EXTENSION] = None  # type: ignore[assignment]
    sys.path.insert(0, str(tree))
    try:
        yield
    finally:
        sys.path.remove(str(tree))
        take_out()
        sys.modules.update(before)
        sys.dont_write_bytecode = wrote_bytecode
