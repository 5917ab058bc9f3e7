"""The two switches. Each finds a model's Mamba layers, and changes nothing unless it can change them all."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

from torch import nn

from mamba_ssm.long_context import attention, models
from mamba_ssm.long_context.checkpoints import let_checkpoints_stop_early
from mamba_ssm.long_context.forwards import Forward, replaced_forward
from mamba_ssm.long_context.layers import LayerForward, is_mamba3
from mamba_ssm.long_context.ranks import Ranks
from mamba_ssm.long_context.under_accelerate import let_accelerate_accept
from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel
from mamba_ssm.modules.stages import stages_of
from mamba_ssm.transformers_hooks.families import family_of, is_mixer

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_KNOWN_CODE = "torch.", "transformers.", "peft.", "mamba_ssm."  # Whose attention layers are named so


def use_pieces(model: nn.Module, tokens: int = 16384) -> nn.Module:
    """From now on each Mamba layer in `model` computes at most `tokens` tokens of a row at a time.

    It keeps only its input and the states between the pieces. A training step takes pieces of half that length, since
    it holds their gradients too. `model` may be one layer, ours or transformers'. It is changed in place and returned.
    """
    if not isinstance(tokens, Integral) or isinstance(tokens, bool) or tokens < 1:
        raise ValueError(f"tokens must be a whole number above 0, not {tokens!r}.")
    for layer in _mamba_layers(model).values():
        LayerForward.of(layer).tokens = int(tokens)
    for backbone in _backbones(model):
        let_checkpoints_stop_early(backbone)
    return model


def use_context_parallel(
    model: nn.Module, mesh: DeviceMesh, layout: str = "zigzag", *, check_attention: bool = True
) -> nn.Module:
    """From now on each rank of `mesh` passes `model` its own tokens of a row, and gets their outputs.

    A rank also passes its part of the whole row's seq_idx. The parameters' gradients sum over the ranks to those of the
    whole row. Every rank must make this call, and then the same calls of the model, which is changed in place.

    layout: "contiguous", or "zigzag": of 2W equal blocks, rank r has r and 2W - 1 - r. own_tokens() cuts either.
    check_attention: raise unless all attention runs under torch's context_parallel. False if it has a way of its own.
    """
    ranks = Ranks(mesh, layout if layout in ("zigzag", "contiguous") else "zigzag")
    decays = {name: tuple(p.shape) for name, p in model.named_parameters() if name.endswith(("A_log", "dt_bias"))}
    ranks.agree("use_context_parallel", the_layout=layout, the_Mamba_layers=decays)
    ranks, layers = Ranks(mesh, layout), _mamba_layers(model)
    if any(map(is_mamba3, layers.values())):
        raise NotImplementedError("Context parallelism serves Mamba-1 and Mamba-2. For Mamba-3 there is use_pieces.")
    attending = attention.attention_layers(model)
    for module in attending if check_attention else ():
        attention.check_can_be_shared(module)
    backbones = _backbones(model)
    heads = [
        module for module in model.modules() if _is_theirs(module) and any(m in backbones for m in module.children())
    ]
    for head in heads:
        if not _author(head).__name__.endswith("ForCausalLM"):
            raise NotImplementedError(f"{type(head).__name__} would pool one rank's tokens. Use its backbone instead.")

    in_backbones = {module for backbone in backbones for module in backbone.modules()}
    for name, layer in layers.items():
        forward = LayerForward.of(layer)
        forward.given_ranks, forward.name, forward.model_finds_starts = ranks, name, layer in in_backbones
    for module in backbones + heads:
        theirs = models.TheirModelForward.of(module)
        theirs.ranks, theirs.is_head = ranks, module in heads
        theirs.has_attention = bool(attention.attention_layers(module))
        let_accelerate_accept(module, theirs.has_attention)
    for module in model.modules():
        if isinstance(module, MambaLMHeadModel):
            models.OurModelForward.of(module).ranks = ranks
    may_hide_attention = any(not _author(module).__module__.startswith(_KNOWN_CODE) for module in model.modules())
    for module in attending + [model] * (may_hide_attention and "" not in layers) if check_attention else ():
        watched = attention.WatchedForward.of(module)
        watched.ranks, watched.is_attention = ranks, module in attending
    return model


def _backbones(model: nn.Module) -> list[nn.Module]:
    """Those of transformers' families."""
    return [module for module in model.modules() if family_of(module) and not is_mixer(module)]


def _mamba_layers(model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    layers = {}
    for name, module in model.named_modules():
        known = is_mamba3(module) or stages_of(module) is not None
        if known or "A_log" in module._parameters:
            if reason := _obstacle(module, known):
                raise NotImplementedError(f"{type(module).__name__} {name}".strip() + f" {reason}")
            layers[name] = module
    if not layers:
        raise ValueError(
            f"{type(model).__name__} has no Mamba layer. Give a layer of mamba_ssm or a mixer of transformers, or a "
            "model that holds one."
        )
    return layers


def _obstacle(layer: Any, known: bool) -> str | None:
    replaced = replaced_forward(layer)
    if not known or not _author(layer).__module__.startswith(("mamba_ssm.", "transformers.models.")):
        return (
            "is a recurrent layer with a forward of its own, whose steps are unknown here. Use the class of mamba_ssm "
            "or of transformers (trust_remote_code=False)."
        )
    if replaced is not None and not isinstance(replaced, Forward):
        return "has a replaced forward, which would be skipped. Make this call before whatever replaces it."
    if getattr(layer, "is_mimo", False):
        return "is MIMO, whose kernel takes no state. Build it with is_mimo=False."
    if getattr(layer, "process_group", None) is not None and layer.sequence_parallel:
        return "gathers its tokens from other ranks. Build it with sequence_parallel=False."
    return None


def _author(module: nn.Module) -> type:
    """The class whose forward the module has."""
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def _is_theirs(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("transformers.models.") for cls in type(module).__mro__)
