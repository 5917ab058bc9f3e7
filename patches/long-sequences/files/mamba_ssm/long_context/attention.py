"""Raises where attention would see only one rank's tokens. Sharing them is the job of torch's context parallelism."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mamba_ssm.long_context.forwards import Forward
from mamba_ssm.long_context.ranks import Ranks
from mamba_ssm.modules.mha import MHA


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """Those that their names give away, but for blocks that merely hold one."""

    def is_named_so(module: nn.Module) -> bool:
        return isinstance(module, MHA) or any(word in type(module).__name__.lower() for word in ("attention", "attn"))

    return [module for module in model.modules() if [m for m in module.modules() if is_named_so(m)] == [module]]


def check_can_be_shared(attention: nn.Module) -> None:
    if isinstance(attention, MHA) and (attention.d_conv or attention.rotary_emb_dim):
        raise NotImplementedError(
            "MHA's convolution and rotary embedding would take one rank's tokens for the whole row. Build it with "
            "d_conv=0 and rotary_emb_dim=0, or leave context parallelism out."
        )
    if getattr(getattr(attention, "config", None), "sliding_window", None):
        raise NotImplementedError(
            f"torch's context parallelism would drop {type(attention).__name__}'s sliding window. If the window is as "
            "long as your rows, set the config's sliding_window to None."
        )


class WatchedForward(Forward):
    """Of an attention layer, which must attend across the ranks. And of the whole model, for any other attention."""

    ranks: Ranks
    is_attention = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_attention and not self.ranks.paused:
            return self._attend(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self.own(*args, **kwargs)
        with _Watch(self):
            return self.own(*args, **kwargs)

    @torch.compiler.disable
    def _attend(self, *args: Any, **kwargs: Any) -> Any:
        if type(self.module).__module__.startswith("transformers.") and "attention_mask" in kwargs:
            kwargs["attention_mask"] = None  # It is merely causal: models.py has refused all else
        with _Watch(self) as watch:
            result = self.own(*args, **kwargs)
        if not watch.has_attended:
            raise self.error("does not call scaled_dot_product_attention")
        return result

    def error(self, fault: str) -> RuntimeError:
        return RuntimeError(
            f"Attention in {type(self.module).__name__} {fault}, so it would not see the other ranks' tokens rightly. "
            "Run both passes within torch.distributed.tensor.experimental.context_parallel(mesh), "
            'with attn_implementation="sdpa". If it shares the tokens in a way of its own, pass check_attention=False.'
        )


class _Watch(TorchFunctionMode):
    def __init__(self, forward: WatchedForward) -> None:
        super().__init__()
        self.forward, self.has_attended = forward, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._C._nn.scaled_dot_product_attention and not self.forward.ranks.paused:
            self._check(*args[:4], **(kwargs or {}))
            self.has_attended = True
        return func(*args, **(kwargs or {}))

    def _check(self, query: Any, key: Any, value: Any, attn_mask: Any = None, **_: Any) -> None:
        from torch.distributed.tensor import DTensor, Shard
        from torch.distributed.tensor.experimental._attention import _cp_options

        ranks = self.forward.ranks
        if not (isinstance(query, DTensor) and query.placements == (Shard(2),)):
            raise self.forward.error("runs outside torch's context parallelism")
        if not torch.equal(query.device_mesh.mesh, ranks.mesh.mesh):
            raise self.forward.error("has another mesh than the Mamba layers")
        if _cp_options.enable_load_balance != (ranks.layout == "zigzag"):
            raise self.forward.error(f"has another layout than the Mamba layers' {ranks.layout}")
        if attn_mask is not None:
            raise self.forward.error("has a mask, which torch's context parallelism cannot apply")
