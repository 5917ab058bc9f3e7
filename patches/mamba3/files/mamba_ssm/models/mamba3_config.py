"""Mamba-3 layers in a language model's config. They are imported only for a model that has them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from mamba_ssm.utils.warn_once import warn_once


def _has_mamba3(config: Any) -> bool:
    return (config.ssm_cfg or {}).get("layer") == "Mamba3"


def mixer_class(ssm_cfg: dict[str, Any], **options: Any) -> Callable[..., nn.Module]:
    from mamba_ssm.modules.mamba3 import Mamba3

    return partial(Mamba3, **{key: value for key, value in ssm_cfg.items() if key != "layer"}, **options)


def note_activation(model: Any) -> None:
    """Put the layers' activation of A into the config, which is about to be saved."""
    if _has_mamba3(model.config):
        for layer in model.modules():
            if hasattr(layer, "A_activation"):
                model.config.ssm_cfg = {**model.config.ssm_cfg, "A_activation": layer.A_activation.name}


def choose_activation(config: Any, asked: str | None) -> None:
    """Settle the activation of A in a config that has just been loaded."""
    if not _has_mamba3(config):
        return
    saved = config.ssm_cfg.get("A_activation")
    if saved and asked not in (None, saved):
        raise ValueError(f"This model was saved with A_activation={saved!r}, not {asked!r}. Leave the argument out.")
    if not saved and not asked:
        warn_once(
            "This Mamba-3 model's config does not say which activation of A it was trained with. It gets 'heavy_tail', "
            "as in every upstream version that can load it. To say so, or to choose 'softplus', pass "
            "from_pretrained(..., A_activation=...)."
        )
    config.ssm_cfg["A_activation"] = saved or asked or "heavy_tail"
