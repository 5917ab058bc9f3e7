"""Which function a Mamba-3 layer applies to its projection to get A. Weights are right only under their own.

softplus:    A = -log(1 + exp(x))                         release 2.3.2
heavy_tail:  A = -(1 + x) if x >= 0, else -1 / (1 - x)    later versions
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba_ssm.utils.warn_once import warn_once

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": F.softplus,
    "heavy_tail": lambda x: torch.where(x >= 0, 1 + x, 1 / (1 + x.abs())),
}


class ActivationOfA:
    """A layer's choice. It goes into the metadata of the state dict, whose keys stay as they are."""

    def __init__(self, layer: nn.Module, asked: str | None, built_in: str) -> None:
        if asked is not None and asked not in FUNCTIONS:
            raise ValueError(f"A_activation is {asked!r}, but must be one of {list(FUNCTIONS)}")
        self.asked, self.built_in, self.name = asked, built_in, asked or built_in
        layer._register_state_dict_hook(_note)
        layer._register_load_state_dict_pre_hook(_follow, with_module=True)

    def as_asked(self, built_in_A: Tensor, projection: Tensor, floor: float) -> Tensor:
        if self.name == self.built_in:
            return built_in_A
        return -FUNCTIONS[self.name](projection.float()).clamp(min=floor)


def _note(layer: Any, state_dict: object, prefix: str, metadata: dict[str, Any]) -> None:
    metadata["A_activation"] = layer.A_activation.name


def _follow(layer: Any, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object) -> None:
    choice, trained_with = layer.A_activation, metadata.get("A_activation")
    if f"{prefix}in_proj.weight" not in state_dict:
        return
    if trained_with is None and choice.asked is None:
        warn_once(
            f"These Mamba-3 weights do not say which activation of A they were trained with, and get {choice.name!r}. "
            "Pass Mamba3(A_activation='softplus') for weights from release 2.3.2, and 'heavy_tail' for weights from "
            "a later version. Under the wrong one, the results are wrong."
        )
    elif trained_with is not None and choice.asked not in (None, trained_with):
        raise ValueError(
            f"These Mamba-3 weights were saved with A_activation={trained_with!r}, but the layer was made with "
            f"{choice.asked!r}. Leave A_activation out, and the layer follows the weights."
        )
    choice.name = trained_with or choice.name
