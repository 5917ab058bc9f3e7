"""A kernel launch as the host code made it: what `host` records and `analysis` reads."""

from collections.abc import Callable
from dataclasses import dataclass, field

from patchstack.audit.ir import Module, Site


@dataclass(frozen=True)
class Buffer:
    """A tensor that a kernel gets a pointer to."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    storage: tuple[int, int]  # The first and last byte of its storage, counted from the pointer.
    stated: tuple[int, int] | None = None  # The least and greatest value in it, where the user has said.


@dataclass(frozen=True)
class Launch:
    kernel: str
    lower: Callable[[], Module]  # Slow the first time, so it waits until this launch is analysed.
    arguments: tuple[Buffer | int | None, ...]  # One for each parameter in the IR; None for a float.
    grid: tuple[int, int, int]
    site: Site
    config: dict[str, str] = field(default_factory=dict)


class Unsupported(Exception):
    """This launch cannot be analysed, for the reason given."""


class Rejected(Unsupported):
    """A `static_assert` refuses these arguments, which an autotuner takes as a reason to skip a config."""
