"""Lets the SISO kernels, which need powers of two, serve any size of head, state and chunk."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
import triton
from torch import Tensor

SMALLEST = 16  # That tl.dot takes


def _served(size: int) -> int:
    return max(SMALLEST, triton.next_power_of_2(size))


def _resized(t: Tensor, *sizes: int) -> Tensor:
    """t with these sizes on its last axes: cut, or filled up with zeros."""
    changes = [size - has for size, has in zip(reversed(sizes), reversed(t.shape))]
    return F.pad(t, [amount for change in changes for amount in (0, change)]) if any(changes) else t


def _state_sizes(angles: int, value: int, key: int) -> list[tuple[int, ...]]:
    """The last axes of the angle, SSM, key and value states."""
    return [(angles,), (value, key), (key,), (value,)]


def _resized_states(states: Sequence[Tensor], *sizes: int) -> list[Tensor]:
    return [_resized(state, *last) for state, last in zip(states, _state_sizes(*sizes))]


def padded_to_powers_of_two(scan: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates mamba3_siso_combined and mamba3_siso_step."""
    names = list(inspect.signature(scan).parameters)

    @functools.wraps(scan)
    def padding(*args: Any, **kwargs: Any) -> Any:
        call = dict(**dict(zip(names, args)), **kwargs)
        if "chunk_size" in call:  # It decides only how the work is divided
            call["chunk_size"] = _served(call["chunk_size"])
        angles, value, key = given = tuple(call[name].shape[-1] for name in ("Angles", "V", "Q"))
        served = (angles + angles % 2, _served(value), _served(key))
        if served == given:
            return scan(**call)

        # Padding must not hide a wrong shape
        sizes = {"Q": key, "K": key, "Q_bias": key, "K_bias": key, "V": value, "Z": value, "Angles": angles}
        states = call.get("Input_States") or ()
        expected: list[tuple[str, Any, tuple[int, ...]]] = [
            (name, call.get(name), (size,)) for name, size in sizes.items()
        ]
        expected += [("Input_States", state, last) for state, last in zip(states, _state_sizes(*given))]
        for name, t, last in expected:
            if t is not None and t.shape[-len(last) :] != last:
                raise ValueError(f"{name} has the shape {tuple(t.shape)}, which should end in {last}")
        if 2 * angles > key:
            raise ValueError(f"Angles has {angles} angles, but Q has only {key // 2} pairs to rotate")

        for names_of_size, size in zip((["Angles"], ["V", "Z"], ["Q", "K", "Q_bias", "K_bias"]), served):
            call.update({name: _resized(call[name], size) for name in names_of_size if call.get(name) is not None})
        if states:
            call["Input_States"] = _resized_states(states, *served)
        result = scan(**call)
        if isinstance(result, Tensor):
            return _resized(result, value)
        out, *final = result
        if len(final) == 1:  # The step gives its states as one list
            return _resized(out, value), _resized_states(final[0], *given)
        return _resized(out, value), *_resized_states(final, *given)

    return padding
