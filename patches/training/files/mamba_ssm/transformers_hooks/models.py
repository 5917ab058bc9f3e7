"""Keeps the documents of a packed batch apart in transformers' Mamba models, and in the hybrids' attention.

A model's forward turns whatever marks the documents into a packed mask. Mixers and attention layers unpack it.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mamba_ssm.transformers_hooks import packed_mask
from mamba_ssm.transformers_hooks.families import Family, cache_in, wrap_forward
from mamba_ssm.transformers_hooks.mixers import pads_only_the_end
from mamba_ssm.utils.documents import attention_mask, can_read_values, document_starts
from mamba_ssm.utils.submodules import is_plain

_MARKS = ("seq_idx", "cu_seqlens", "cu_seq_lens_q", "position_ids")
_FLASH_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_SERVERS = ("paged", "vllm", "sglang")  # They flatten requests into one row, and keep each one's state themselves.
_checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def prepare(family: Family) -> None:
    mask_for_each_kind = family.hybrid and "create_recurrent_attention_mask" in family.names

    def model_forward(own: Callable[..., Any], model: Any, /, **arguments: Any) -> Any:
        found = _find_documents(model, arguments)
        if found is None:
            if _caches_unasked(model, arguments) and _cache_would_harm(model, arguments.get("attention_mask")):
                arguments["use_cache"] = False
            if not family.hybrid:  # It has no use for them.
                arguments.pop("position_ids", None)
            return own(model, **arguments)
        mask = _mask_for(model, packed_mask.pack(*found), arguments.get("attention_mask"), family, mask_for_each_kind)
        dropped = (*_MARKS[:2], *_FLASH_ARGUMENTS, *(() if family.hybrid else ("position_ids",)))
        kept = {name: value for name, value in arguments.items() if name not in dropped}
        output = own(model, **{**kept, "attention_mask": mask, "use_cache": False})
        if not torch.compiler.is_compiling() and model not in _checked:
            _check_delivery(model, family, to_attention=not _is_4d(_for_attention(arguments.get("attention_mask"))))
        return output

    def head_forward(own: Callable[..., Any], model: Any, /, **arguments: Any) -> Any:
        """A hybrid's head needs the real mask for its router's loss. In older releases it passes on no other marks."""
        if any(arguments.get(name) is not None for name in _MARKS[:3]) and (found := _find_documents(model, arguments)):
            arguments["position_ids"] = _restarting(arguments.get("position_ids"), found[1])
            if arguments.get("seq_idx") is not None and arguments.get("attention_mask") is None:
                arguments["attention_mask"] = found[0].long()
        return own(model, **arguments)

    backbone = family.names[family.prefix + "Model"]
    wrap_forward(backbone, model_forward)
    if hasattr(backbone, "_update_causal_mask"):
        _let_packed_mask_through(backbone)
    for name, cls in list(family.names.items()):
        if name.startswith(family.prefix + "For") and not mask_for_each_kind:
            wrap_forward(cls, head_forward if family.hybrid else model_forward)
        elif name.startswith(family.prefix) and is_attention(name):
            wrap_forward(cls, _attention_forward)
        if name == family.prefix + "ForCausalLM":
            _name_the_marks(cls)


def _name_the_marks(head: Any) -> None:
    """Trainer drops each column of a dataset that `forward` does not name."""
    signature = inspect.signature(head.forward)
    *named, rest = signature.parameters.values()
    if rest.kind is rest.VAR_KEYWORD:
        missing = [name for name in ("seq_idx", "position_ids") if name not in signature.parameters]
        marks = [inspect.Parameter(name, rest.KEYWORD_ONLY, default=None) for name in missing]
        head.forward.__signature__ = signature.replace(parameters=[*named, *marks, rest])


def _find_documents(model: Any, arguments: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Which tokens are real and which begin a document, if some row may hold more than one."""
    if all(arguments.get(name) is None for name in _MARKS):
        return None
    tokens = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
    cache, mask = cache_in(arguments), arguments.get("attention_mask")
    route = f"{model.config._attn_implementation} {type(cache).__name__}".lower()
    if tokens is None or tokens.shape[1] == 1 or any(server in route for server in _SERVERS):
        return None

    padding = mask.get("linear_attention") if isinstance(mask, dict) else mask
    position_ids = arguments.get("position_ids")
    if isinstance(padding, Tensor) and padding.dim() == 2:
        real = padding[:, -tokens.shape[1] :].to(tokens.device) != 0
    else:
        real = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        if cache is not None and _is_4d(_for_attention(mask)):
            position_ids = None  # generate() made this mask, and the positions of its padding look like restarts.
    cu_seqlens = arguments.get("cu_seq_lens_q") if arguments.get("cu_seqlens") is None else arguments["cu_seqlens"]
    seq_idx, unmasked = arguments.get("seq_idx"), real
    if seq_idx is not None and seq_idx.shape == real.shape:
        real = real & (seq_idx.to(real.device) >= 0)
    starts = document_starts(real, seq_idx, cu_seqlens, position_ids)

    needs_cache = cache is not None or (bool(arguments.get("use_cache")) and not model.training)
    if can_read_values(starts):
        if (starts | (real != unmasked)).any():
            if needs_cache:
                raise ValueError(
                    "A row of this batch holds several documents, by its seq_idx, cu_seqlens or position_ids, but a "
                    "cache holds one. Pass use_cache=False and no cache, or give each document a row of its own."
                )
            return real, starts
    elif not needs_cache and (model.training or arguments.get("use_cache") is not None or not model.config.use_cache):
        return real, starts
    elif torch.compiler.is_compiling():  # One graph cannot both return a cache and keep documents apart.
        torch._check(starts.sum().item() == 0, lambda: "A packed batch cannot have a cache. Pass use_cache=False.")
    for name in _MARKS[:2]:  # They mark nothing, and transformers' PyTorch code refuses them.
        arguments.pop(name, None)
    return None


def _mask_for(model: Any, packed: Tensor, given: Any, family: Family, mask_for_each_kind: bool) -> Any:
    """The attention_mask that makes this model hand `packed` to its layers. A caller's own 4D mask is kept."""
    if not family.hybrid:
        return packed
    callers = _for_attention(given)
    if mask_for_each_kind:
        return {"linear_attention": packed, "full_attention": callers if _is_4d(callers) else packed_mask.as_4d(packed)}
    if _is_4d(callers):
        raise ValueError(
            f"In this release of transformers, {type(model).__name__} cannot take a 4D attention_mask with a packed "
            "batch. Leave the mask out, since attention is kept within each document anyway, or upgrade transformers."
        )
    return packed_mask.as_4d(packed)


def _for_attention(mask: Any) -> Any:
    return mask.get("full_attention") if isinstance(mask, dict) else mask


def _is_4d(mask: Any) -> bool:
    return mask is not None and len(mask.shape) == 4


def _restarting(position_ids: Tensor | None, starts: Tensor) -> Tensor:
    """Positions from 0 in each document that follows another. Distances within a document stay as they were."""
    places = torch.arange(starts.shape[1], device=starts.device).expand_as(starts)
    positions = places if position_ids is None else position_ids.to(starts.device).expand_as(starts)
    first = torch.where(starts, places, 0).cummax(dim=1).values
    return positions - torch.where(first > 0, positions.gather(1, first), 0)


def _caches_unasked(model: Any, arguments: dict[str, Any]) -> bool:
    """A training step gets a cache from the config's default."""
    return bool(model.training) and arguments.get("use_cache") is None and cache_in(arguments) is None


def _cache_would_harm(model: Any, mask: Any) -> bool:
    """With one, a mixer runs its own forward, which calls no conv1d and can make something of left padding."""
    if isinstance(mask, Tensor) and mask.dim() == 2 and can_read_values(mask) and not pads_only_the_end(mask, mask):
        return True
    return not all(is_plain(conv1d, nn.Conv1d) for conv1d in _convolutions(model))


def _convolutions(model: Any) -> Iterator[nn.Module]:
    for layer in getattr(model, "layers", ()):
        layer = getattr(layer, "mamba_decoder", layer)  # Zamba2
        mixer: Any = layer.mixer if hasattr(layer, "mixer") else getattr(layer, "mamba", None)
        if hasattr(mixer, "conv1d"):
            yield mixer.conv1d


def _let_packed_mask_through(backbone: Any) -> None:
    """Older releases build the attention's mask in this method, and some drop a 4D one there."""
    own = backbone._update_causal_mask

    def _update_causal_mask(self: Any, mask: Any, *args: Any) -> Any:
        return mask if packed_mask.is_packed(mask) and _is_4d(mask) else own(self, mask, *args)

    backbone._update_causal_mask = _update_causal_mask


def _check_delivery(model: Any, family: Family, to_attention: bool) -> None:
    """After a model's first packed batch. A release that loses the mask on its way must not leak in silence."""
    for module in model.modules():
        name = packed_mask.name_of(module)
        attends = to_attention and is_attention(name) and hasattr(module, "q_proj")
        if (attends or isinstance(module, family.names[family.mixer])) and name not in packed_mask.received_by:
            raise NotImplementedError(
                f"{type(model).__name__} does not tell its {name} where documents begin, so they would see each other. "
                "Give each document a row of its own, or install a transformers that `patchstack doctor` accepts."
            )
    _checked.add(model)


# Attention


def is_attention(class_name: str) -> bool:
    return class_name.endswith(("Attention", "Attention2"))


def _attention_forward(own: Callable[..., Any], attention: Any, /, **arguments: Any) -> Any:
    mask = arguments.get("attention_mask")
    if mask is None or not (packed_mask.is_packed(mask) and _is_4d(mask)):
        return own(attention, **arguments)
    name, implementation = packed_mask.name_of(attention), attention.config._attn_implementation
    real, seq_idx = packed_mask.unpack(mask, name)
    if implementation in ("eager", "sdpa"):
        arguments["attention_mask"] = _additive_mask(real, seq_idx, arguments["hidden_states"].dtype)
    elif implementation == "flex_attention":
        arguments["attention_mask"] = _block_mask(real, seq_idx)
    elif "flash" in implementation and "Flash" not in name:  # The older classes for one kernel drop these arguments.
        arguments.update(_flash_arguments(real, seq_idx), attention_mask=None)
    else:
        raise NotImplementedError(
            f"{name} cannot keep packed documents apart with {implementation!r} in this release of transformers. "
            'Load the model with attn_implementation="sdpa".'
        )
    return own(attention, **arguments)


def _additive_mask(real: Tensor, seq_idx: Tensor, dtype: torch.dtype) -> Tensor:
    seen = attention_mask(real, seq_idx)
    return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)


def _block_mask(real: Tensor, seq_idx: Tensor) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key == query) | ((key < query) & real[row, key] & (seq_idx[row, key] == seq_idx[row, query]))

    return create_block_mask(sees, len(real), None, real.shape[1], real.shape[1], device=real.device)


def _flash_arguments(real: Tensor, seq_idx: Tensor) -> dict[str, Any]:
    """Flash attention takes the rows as one. Padding after a document joins it, and padding before one stands alone."""
    starts = F.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
    first_real = real & (real.cumsum(dim=1) == 1)
    if (real[:, 1:] & ~real[:, :-1] & ~(starts | first_real)[:, 1:]).any():
        raise ValueError(
            "Flash attention cannot skip padding in the middle of a packed document. Remove that padding, or load the "
            'model with attn_implementation="sdpa".'
        )
    cu_seqlens = F.pad((starts | first_real).flatten().nonzero()[:, 0], (0, 1), value=real.numel()).int()
    longest = int(cu_seqlens.diff().max())
    return dict(zip(_FLASH_ARGUMENTS, (cu_seqlens, cu_seqlens, longest, longest)))
