"""A kernel launch as the host code made it: what `host` records and `analysis` reads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from patchstack.audit.ir import Module, Site
from patchstack.audit.report import Finding


class Table:
    """Every value in the storage of a small integer tensor."""

    def __init__(self, read: Callable[[], list[int]], is_random: bool) -> None:
        self._read, self._is_random = read, is_random

    @cached_property
    def values(self) -> list[int]:
        return self._read()

    @cached_property
    def ends(self) -> tuple[int, int]:
        return min(self.values), max(self.values)

    @cached_property
    def longest_step(self) -> int | None:
        """For boundaries such as `cu_seqlens`, which climb from 0: the greatest difference between neighbours."""
        steps = [after - before for before, after in pairwise(self.values)]
        climbs = self.values[0] == 0 and any(steps) and min(steps) >= 0
        return max(steps) if climbs and not self._is_random else None

    @property
    def is_placeholder(self) -> bool:
        """Whether it looks made to stand for any indices at all, as `zeros`, `arange` and `randint` usually are."""
        lo, hi = self.ends
        return self._is_random or self.longest_step == 1 or (lo == hi and abs(lo) <= 1)


@dataclass(frozen=True)
class Contents:
    """What is known of the integers in a tensor."""

    stated: tuple[int, int] | None = None  # The least and the greatest, where the user has said.
    table: Table | None = None
    greatest: int = 0  # The greatest that a kernel is known to have stored.
    wrapped: Finding | None = None  # A wrap in the arithmetic that made them.
    may_have_wrapped: bool = False  # They come from 32-bit arithmetic that could not be followed.
    values: int = 0  # A number for these values, which copies and casts of the tensor share.
    most: int | None = None  # The most that earlier kernels stored there, or took them to be as indices.
    lineage: tuple[int, ...] = ()  # A number for this storage, then those of the storages that it was computed from.


@dataclass(frozen=True)
class Buffer:
    """A tensor that a kernel gets a pointer to."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    storage: tuple[int, int]  # The first and last byte of its storage, counted from the pointer.
    contents: Contents = field(default_factory=Contents)
    is_unsigned: bool = False

    @property
    def reach(self) -> int:
        """How many elements lie between its first and its last, both included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class Launch:
    kernel: str
    lower: Callable[[], Module]  # Slow the first time, so it waits until this launch is analysed.
    arguments: tuple[Buffer | int | None, ...]  # One for each parameter in the IR; None for a float.
    grid: tuple[int, int, int]
    site: Site
    config: dict[str, str] = field(default_factory=dict)
    nbytes: int = 0  # The memory that its tensors take together.
    in_backward: bool = False
    file: str = ""  # Where the kernel is defined.

    @property
    def buffers(self) -> list[Buffer]:
        return [argument for argument in self.arguments if isinstance(argument, Buffer)]

    @property
    def reach(self) -> int:
        """The most elements that one of its tensors spans."""
        return max((buffer.reach for buffer in self.buffers), default=1)


class Unsupported(Exception):
    """This launch cannot be analysed, for the reason given."""


class Rejected(Unsupported):
    """A `static_assert` refuses these arguments, which an autotuner takes as a reason to skip a config."""
