"""Compiled kernels. A binary keeps the types that it was compiled with, whatever it is given later."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, ClassVar

import triton
from triton.compiler import ASTSource
from triton.runtime.jit import create_function_from_signature

from patchstack.audit.host.lower import TARGET, Lowering, backend

Grid = tuple[int, int, int]
_REGISTERS = 32


@dataclass(frozen=True)
class Tuning:
    """The configs that an autotuner ran for some integer arguments. A GPU might have chosen any of them."""

    integers: list[int]
    tried: list[tuple[Lowering, Grid, dict[str, str]]]


class Binary:
    """What `kernel[grid](...)` and `warmup` return. Hosts read its occupancy, and launch it themselves.

    It has no `hash`, so that nothing learnt from a pretended run is stored as if it held for the real kernel.
    """

    n_regs, n_spills, n_max_threads, function, packed_metadata = _REGISTERS, 0, 1024, 0, ()
    tuning: Tuning | None = None
    launched: ClassVar[Callable[["Binary", Grid, tuple[Any, ...]], None]]  # The audit that is running sets this.

    def __init__(self, lowering: Lowering, options: dict[str, Any]) -> None:
        self.lowering, self._options, self.name = lowering, options, lowering.inputs[0].__name__

    @cached_property
    def src(self) -> Any:
        return ASTSource(*self.lowering.inputs)

    @cached_property
    def metadata(self) -> SimpleNamespace:
        chosen = vars(backend().parse_options(self._options))
        return SimpleNamespace(**chosen | {"name": self.name, "target": TARGET, "shared": 1024})

    @cached_property
    def asm(self) -> Any:
        return triton.compile(self.src, TARGET, self._options).asm

    def launch_metadata(self, *_: Any) -> None:
        """There is no binary to load, or to describe to a profiler."""

    _init_handles = launch_metadata

    def run(self, x: int, y: int, z: int, *rest: Any) -> None:
        self.launched((x, y, z), rest[6:])  # After a stream, the function, two kinds of metadata and two hooks.

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return lambda *args, stream=None: self.launched(grid, args)


def _launch_real(compiled: Any, *args: Any) -> None:
    source = compiled.src
    if not isinstance(source, ASTSource):
        raise NotImplementedError(f"{compiled.name} was compiled for CUDA from IR, and the audit reads only Python")
    types = [source.signature.get(name, "constexpr") for name in source.fn.arg_names]
    Binary(_lowering(source.fn, types, source.constants), {}).run(*args)


# What replaces these parts of Triton's CompiledKernel, so that one from `triton.compile` launches as a Binary does.
REAL_BINARIES: dict[str, Any] = {
    "run": _launch_real,
    "_init_handles": lambda compiled: compiled.__dict__.update(n_regs=_REGISTERS, n_spills=0, n_max_threads=1024),
}


def compiled_for(kernel: Any, args: Any, kwargs: Any) -> tuple[Binary, dict[str, Any]]:
    """By Triton's own rule, under which an integer's type depends on its value. Also the arguments, by name."""
    if "_audit_binder" not in vars(kernel):
        kernel._audit_binder = create_function_from_signature(kernel.signature, kernel.params, backend())
    bound, specialization, options = kernel._audit_binder(*args, **kwargs)
    types = [type_ for type_, _ in specialization]
    return Binary(_lowering(kernel, types, dict(_constants((), types, list(bound.values())))), options), bound


def _lowering(kernel: Any, types: list[Any], constants: dict[tuple[int, ...], Any]) -> Lowering:
    """One for each distinct IR: warps, stages and alignment do not change it."""
    family = repr((["i32" if type_ == "i64" else type_ for type_ in types], constants))
    kin: dict[str, Lowering] = vars(kernel).setdefault("_audit_lowerings", {}).setdefault(family, {})
    if (key := repr(types)) not in kin:
        kin[key] = Lowering(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, kin.values())
    return kin[key]


def _constants(path: tuple[int, ...], type_: Any, value: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    if type_ == "constexpr":
        yield path, value
    elif not isinstance(type_, str):
        for number, pair in enumerate(zip(type_, value, strict=True)):
            yield from _constants((*path, number), *pair)
