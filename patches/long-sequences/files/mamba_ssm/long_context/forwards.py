"""Gives one module another `forward`. Its class, its hooks and its state dict stay as they are."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

Self = TypeVar("Self", bound="Forward")


class Forward:
    """An object and not a closure, so that a copy or a pickle of the module gets a forward of its own."""

    def __init__(self, module: nn.Module, earlier: Callable[..., Any] | None) -> None:
        self.module: Any = module
        self.earlier = earlier

    @classmethod
    def of(cls: type[Self], module: nn.Module) -> Self:
        """The module's forward of this class, which is put in place if it has none yet."""
        found = outermost = replaced_forward(module)
        while isinstance(found, Forward):
            if isinstance(found, cls):
                return found
            found = found.earlier
        vars(module)[_slot(module)] = forward = cls(module, outermost)
        return forward

    def own(self, *args: Any, **kwargs: Any) -> Any:
        """What the module did before."""
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = self.__signature__.bind(*args, **kwargs)
        return {**dict(zip(self.__signature__.parameters, bound.args[: len(args)])), **kwargs}

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        """transformers chooses a model's inputs by it."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "__signature__"}


def replaced_forward(module: nn.Module) -> Callable[..., Any] | None:
    """What stands in for the class's forward on this module, if anything does."""
    found = vars(module).get(_slot(module))
    own = getattr(found, "__func__", None)
    return None if own is not None and inspect.unwrap(own) is inspect.unwrap(type(module).forward) else found


def _slot(module: nn.Module) -> str:
    """accelerate's device_map moves the inputs and fetches the weights in `forward`, and then calls `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"
