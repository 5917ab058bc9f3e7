"""The families of transformers that are built on Mamba layers, and the one way in which their classes are changed.

torch reports each submodule that is given to a module. At the first such report after a family's code was imported, the
`forward` of its classes is wrapped. So no model's class, attributes or hooks change, and copies, replicas, sharding and
state dicts need no care.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

SWITCH = "MAMBA_TRANSFORMERS_HOOKS"
CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # By family and release


@dataclass(frozen=True)
class Family:
    folder: str
    prefix: str
    mixer: str
    hybrid: bool

    @property
    def module_name(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    @property
    def names(self) -> dict[str, Any]:
        """What the family's code defines and imports."""
        return vars(sys.modules[self.module_name])


FAMILIES = (
    Family("mamba", "Mamba", "MambaMixer", hybrid=False),
    Family("falcon_mamba", "FalconMamba", "FalconMambaMixer", hybrid=False),
    Family("mamba2", "Mamba2", "Mamba2Mixer", hybrid=False),
    Family("jamba", "Jamba", "JambaMambaMixer", hybrid=True),
    Family("bamba", "Bamba", "BambaMixer", hybrid=True),
    Family("falcon_h1", "FalconH1", "FalconH1Mixer", hybrid=True),
    Family("granitemoehybrid", "GraniteMoeHybrid", "GraniteMoeHybridMambaLayer", hybrid=True),
    Family("nemotron_h", "NemotronH", "NemotronHMamba2Mixer", hybrid=True),
    Family("zamba2", "Zamba2", "Zamba2MambaMixer", hybrid=True),
)


def family_of(module: nn.Module) -> Family | None:
    """For a family's mixer or backbone. A repository's own class of the same name is neither."""
    for family in FAMILIES:
        names = family.names if family.module_name in sys.modules else {}
        if isinstance(module, tuple(names[name] for name in (family.mixer, family.prefix + "Model") if name in names)):
            return family
    return None


def is_mixer(module: nn.Module) -> bool:
    family = family_of(module)
    return family is not None and isinstance(module, family.names[family.mixer])


def is_on() -> bool:
    value = os.environ.get(SWITCH, "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} is {value!r}. Set it to 0 to leave transformers' models as they are, or unset it.")
    return value != "0"


def before_first_model(*steps: Callable[[Family], None]) -> None:
    """Have the steps called once for each family that gets imported, by the time that a model of it is built."""
    waiting = {family.module_name: family for family in FAMILIES}

    def on_submodule(parent: nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # transformers imports this package in the middle of a family's code, whose last line sets __all__.
        for name in [name for name in tuple(waiting) if hasattr(sys.modules.get(name), "__all__")]:
            family = waiting.pop(name, None)
            if family and {family.mixer, family.prefix + "Model"} <= family.names.keys():
                for step in steps:
                    step(family)
            elif family:  # The module at hand may belong to any model, so this must not raise.
                warnings.warn(f"mamba_ssm does not know this release's {name}. Run `patchstack doctor`.", stacklevel=1)
        if any(type(parent).__name__ == family.prefix + "Model" for family in FAMILIES):
            vars(parent).setdefault("_on_unpickling", _BuildsAModule())

    if is_on():
        nn.modules.module.register_module_module_registration_hook(on_submodule)
        on_submodule(nn.Module())  # For models that exist already


class _BuildsAModule:
    """Unpickling a model, as a spawned process does, builds no module. This builds one, from torch's classes alone."""

    def __reduce__(self) -> tuple[Any, ...]:
        return nn.Sequential, (nn.Identity(),)

    def __deepcopy__(self, memo: Any) -> _BuildsAModule:
        return self


def parameter_names(cls: Any) -> tuple[str, ...]:
    return tuple(_signature(cls.forward).parameters)[1:]


def _signature(forward: Callable[..., Any]) -> inspect.Signature:
    """As it was written. A decorator without functools.wraps, as in release 5.15, shows only *args and **kwargs."""
    signature = inspect.signature(forward)
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
        for held in inspect.getclosurevars(inspect.unwrap(forward)).nonlocals.values():
            if inspect.isfunction(held):
                return _signature(held)
    return signature


def wrap_forward(cls: Any, wrapper: Callable[..., Any]) -> None:
    """Send the class's calls to wrapper(its own forward, module, **arguments), with every argument by its name."""
    own, names = cls.forward, parameter_names(cls)

    @functools.wraps(own)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An exported model must hold PyTorch's operations only. is_exporting() is also true under some torch.compiles.
        if len(args) > len(names) or getattr(torch.compiler, "_is_exporting_flag", False):
            return own(self, *args, **kwargs)
        return wrapper(own, self, **{names[place]: value for place, value in enumerate(args)}, **kwargs)

    vars(forward)["__signature__"] = _signature(own)
    cls.forward = forward
    # torch.compile keeps its graphs, and counts its recompilations, by code object.
    cls.forward.__code__ = cls.forward.__code__.replace()


def cache_in(arguments: dict[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if arguments.get(name) is not None:
            return arguments[name]
    return None
