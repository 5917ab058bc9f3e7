"""Launch several Triton kernels at little cost to the host: write them down once, then replay them.

    @planned
    def double_then_sum(plan, x, total):
        doubled = plan.scratch(*x.shape)
        plan.launch(double_kernel, grid=(x.shape[0],), x_ptr=x, out_ptr=doubled, **strides("x", x, "row"))
        plan.launch(sum_kernel, grid=(1,), settings=[dict(STAGES=3), dict(STAGES=1)], x_ptr=doubled, out_ptr=total)

    double_then_sum(x=x, total=total)

The function runs once for each set of shapes, layouts and values that it is called with. It sees a `Buffer` in place
of each tensor, so whatever else torch has to do, such as allocating the results, is the caller's work. Its kernels are
compiled side by side. Later calls only put in the tensors' addresses: Triton's own search for a compiled kernel takes
the host longer than a short scan takes the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

Setting = Mapping[str, Any]  # Constant arguments that do not change the result, and Triton's options such as num_warps
REMEMBERED = 1024  # Descriptions of a call, for each function
SCRATCH_ALIGNMENT = 512


class NoSettingWorks(Exception):
    """A kernel fails to compile, or to fit the card, with each of its settings."""

    def __init__(self, kernel: str, last_error: Exception) -> None:
        super().__init__(f"No setting of {kernel} works here. The last gave: {last_error}")
        self.last_error = last_error


@dataclass(frozen=True, eq=False)
class Buffer:
    """All that a plan may know of a tensor."""

    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # Of its address, from 16 bytes
    base: Buffer | None = None  # For a view: the buffer whose memory it shares, and the elements before its start
    offset: int = 0

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> Buffer:
        misalignment = (self.misalignment + offset * self.dtype.itemsize) % 16
        return Buffer(self.device, shape, strides, self.dtype, misalignment, self.base or self, self.offset + offset)

    def split(self, *sizes: int) -> list[Buffer]:
        """Along the last axis."""
        starts = itertools.accumulate(sizes, initial=0)
        return [self.view((*self.shape[:-1], n), self.strides, at * self.strides[-1]) for n, at in zip(sizes, starts)]

    def unflatten(self, size: int) -> Buffer:
        """The last axis as two, of which the second has that size."""
        (*shape, whole), (*strides, last) = self.shape, self.strides
        return self.view((*shape, whole // size, size), (*strides, last * size, last))

    def is_contiguous(self) -> bool:
        skipped = self.shape[:1] == (1,)
        return self.strides[skipped:] == _contiguous_strides(self.shape)[skipped:]

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        """Triton asks, and compiles for the alignment."""
        return self.misalignment


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def jit_for_all_sizes(*any_alignment: str) -> Callable[[Callable[..., None]], Any]:
    """triton.jit, but compiled once for all sizes and strides, and for the named pointers at any alignment.

    So a small example can check the very same code. Constants have names in capitals, and pointers end in _ptr.
    """

    def jit(function: Callable[..., None]) -> Any:
        names = inspect.signature(function).parameters
        varying = [name for name in names if name in any_alignment or not (name.isupper() or name.endswith("_ptr"))]
        return triton.jit(function, do_not_specialize=varying)

    return jit


def hash_callees_first(function: Any) -> None:
    """Before 3.9, Triton's hash of a kernel depends on which of its callees were hashed earlier.

    A process that met its kernels in another order would so miss the cache on disk, and the verdicts in it.
    """
    if isinstance(function, triton.JITFunction) and function.hash is None:
        for value in map(function.fn.__globals__.get, function.fn.__code__.co_names):
            if value is not function:
                hash_callees_first(value)
        function.cache_key  # noqa: B018


def strides(name: str, buffer: Buffer | None, *axes: str) -> dict[str, int]:
    """The arguments stride_NAME_AXIS for a buffer's first axes. They are 0 where there is no buffer."""
    return {f"stride_{name}_{axis}": buffer.strides[i] if buffer else 0 for i, axis in enumerate(axes)}


@dataclass
class Launch:
    kernel: Any
    grid: Callable[[Setting], tuple[int, ...]]
    settings: Sequence[Setting]  # The first is in use, and the others are to fall back on
    arguments: dict[str, Any]
    compiled: Any = None

    def keywords(self) -> dict[str, Any]:
        return {"enable_fp_fusion": True, **self.arguments, **self.settings[0]}  # Later Tritons fuse only if asked

    def compile(self) -> None:
        hash_callees_first(self.kernel)
        self.compiled = self.kernel.warmup(grid=(1,), **self.keywords())
        if isinstance(self.compiled, CompiledKernel):  # The interpreter has none
            self.compiled[1, 1, 1]  # Loads it, and raises if it does not fit the card

    def kind(self) -> Hashable:
        """Launches of one kind mostly share a compiled kernel."""
        named = {**self.arguments, **self.settings[0]}.items()
        constants = [str(v) for name, v in named if name.isupper() or isinstance(v, tl.constexpr)]
        return self.kernel.fn, *constants, *((name, v.dtype) for name, v in named if isinstance(v, Buffer))


@dataclass
class Plan:
    """The launches of one call, in order."""

    device: torch.device
    given: list[Buffer]
    temporary: list[Buffer] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    @property
    def multiprocessors(self) -> int:
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    @property
    def is_compiled(self) -> bool:
        """Triton's interpreter compiles nothing."""
        return all(isinstance(launch.compiled, CompiledKernel) for launch in self.launches)

    def scratch(self, *shape: int, dtype: torch.dtype = torch.float32, strides: tuple[int, ...] = ()) -> Buffer:
        """Memory without gaps that lasts for one call. It starts with any contents."""
        self.temporary.append(Buffer(self.device, shape, strides or _contiguous_strides(shape), dtype))
        return self.temporary[-1]

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...] | Callable[[Setting], tuple[int, ...]],
        settings: Sequence[Setting] = ({},),
        **arguments: Any,
    ) -> None:
        """Add a launch. `settings` go from the fastest to the safest. An argument NAME_ptr that is left out is None."""
        absent = {name: None for name in kernel.arg_names if name.endswith("_ptr")}
        self.launches.append(Launch(kernel, grid if callable(grid) else lambda _: grid, settings, absent | arguments))

    def include(self, launcher: Launcher, **arguments: Any) -> None:
        """Add the launches of another planned function, compiled and checked as if it were called by itself."""
        part = launcher.prepare(self.device, arguments)
        self.temporary += part.temporary
        self.launches += part.launches

    def _views(self) -> dict[Buffer, Buffer]:
        """Those that the launches take, each with its base."""
        return {
            v: v.base for each in self.launches for v in each.arguments.values() if isinstance(v, Buffer) and v.base
        }

    def run(self, tensors: Sequence[Tensor]) -> None:
        if self._replay and not _is_profiled():
            self._replay(tensors)
            return
        scratch = [tensors[0].new_empty_strided(b.shape, b.strides, dtype=b.dtype) for b in self.temporary]
        real = dict(zip(self.given + self.temporary, [*tensors, *scratch]))
        for view, base in self._views().items():
            real[view] = real[base].as_strided(view.shape, view.strides, real[base].storage_offset() + view.offset)
        for launch in self.launches:
            keywords = {name: real[v] if isinstance(v, Buffer) else v for name, v in launch.keywords().items()}
            launch.kernel[launch.grid(launch.settings[0])](**keywords)

    @functools.cached_property
    def _replay(self) -> Callable[[Sequence[Tensor]], None] | None:
        """Runs the compiled kernels on bare addresses, with all scratch memory in one allocation."""
        if not self.is_compiled:
            return None
        offsets, size = [], 0
        for buffer in self.temporary:
            offsets.append(size)
            size += -(-math.prod(buffer.shape) * buffer.dtype.itemsize // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        # Each launch picks its arguments from one list: the buffers' addresses, and after them all other values.
        places = {buffer: place for place, buffer in enumerate([*self.given, *self.temporary, *self._views()])}
        views = [(places[base], view.offset * view.dtype.itemsize) for view, base in self._views().items()]
        values: list[Any] = []
        calls = []
        for launch in self.launches:
            kernel, picks = launch.compiled, []
            # As Triton calls a loaded kernel, but with None for what only its profiler needs
            first = [kernel.function, kernel.packed_metadata, None, None, None]
            for value in [*first, *map(launch.keywords().__getitem__, launch.kernel.arg_names)]:
                picks.append(places[value] if isinstance(value, Buffer) else len(places) + len(values))
                values.append(value)
            grid = (*launch.grid(launch.settings[0]), 1, 1)[:3]
            calls.append((functools.partial(kernel.run, *grid), itemgetter(*picks)))
        current_stream, index = triton.runtime.driver.active.get_current_stream, self.device.index

        def replay(tensors: Sequence[Tensor]) -> None:
            scratch = tensors[0].new_empty(size, dtype=torch.uint8) if size else tensors[0]
            start, stream = scratch.data_ptr(), current_stream(index)
            arguments = [t.data_ptr() for t in tensors] + [start + offset for offset in offsets]
            arguments += [arguments[base] + offset for base, offset in views] + values
            for call, pick in calls:
                call(stream, *pick(arguments))

        return replay


def _is_profiled() -> bool:
    """Whether someone has asked Triton to tell them of each launch, as its profiler does."""
    hooks = triton.knobs.runtime.launch_enter_hook
    return bool(getattr(hooks, "calls", hooks))


class Launcher:
    """What @planned makes of a function. Call it with named tensors on one device, and other hashable values."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.plan_for = functools.lru_cache(REMEMBERED)(self._plan_for)
        self._kinds_seen: set[Hashable] = set()

    def __call__(self, **arguments: Any) -> None:
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        with torch.cuda.device(tensors[0].device.index):
            # A dry run, on tensors with no memory behind them, must leave nothing for a real one to find.
            plan_for = self._plan_for if tensors[0].untyped_storage().device.type == "meta" else self.plan_for
            plan_for(tuple(arguments), *map(describe, arguments.values())).run(tensors)

    def _plan_for(self, names: Sequence[str], *descriptions: tuple[Any, ...]) -> Plan:
        named = list(zip(names, descriptions))
        devices = {name: about[0] for name, about in named if isinstance(about[0], torch.device)}
        (first, device), *others = devices.items()
        for name, other in others:
            if other != device:
                raise ValueError(f"{name} is on {other}, but {first} is on {device}. Put them on one device.")
        arguments = {name: Buffer(*a) if name in devices else a[1] for name, a in named}
        return self.prepare(device, arguments)

    def write(self, device: torch.device, arguments: Mapping[str, Any]) -> Plan:
        plan = Plan(device, [value for value in arguments.values() if isinstance(value, Buffer)])
        self.function(plan, **arguments)
        return plan

    def prepare(self, device: torch.device, arguments: Mapping[str, Any]) -> Plan:
        plan = self.write(device, arguments)
        self.compile(plan)
        return plan

    def compile(self, plan: Plan) -> list[Exception]:
        """Give each launch the first of its settings that compiles and fits. Returns the errors of the others."""
        errors, waiting = [], [launch for launch in plan.launches if launch.compiled is None]
        while waiting:
            self._compile_ahead(plan.device, waiting)
            failed = []
            for launch in waiting:
                try:
                    launch.compile()
                except Exception as error:
                    if len(launch.settings) == 1:
                        raise NoSettingWorks(launch.kernel.fn.__name__, error) from error
                    launch.settings = launch.settings[1:]
                    errors.append(error)
                    failed.append(launch)
            waiting = failed
        return errors

    def _compile_ahead(self, device: torch.device, launches: Sequence[Launch]) -> None:
        """Fill Triton's cache on all cores. Its AsyncCompileMode would stay on after an error or Ctrl-C."""

        def compile_one(launch: Launch) -> None:
            with contextlib.suppress(Exception), torch.cuda.device(device.index):  # compile() meets the error again
                launch.compile()

        new = {kind: launch for launch in launches if (kind := launch.kind()) not in self._kinds_seen}
        if len(new) > 1:
            for compiling in [in_new_thread(compile_one, launch) for launch in new.values()]:
                compiling.result()
        self._kinds_seen.update(new)


def in_new_thread(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """A ThreadPoolExecutor would refuse the work once the main thread has ended, as a server's may."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run).start()
    return future


def describe(value: Any) -> tuple[Any, ...]:
    """All that a plan depends on. Triton compiles differently for 1, 1.0 and True, which compare equal."""
    if isinstance(value, Tensor):
        return value.device, value.shape, value.stride(), value.dtype, value.data_ptr() % 16
    return type(value), value


def planned(function: Callable[..., None]) -> Launcher:
    """Decorates function(plan, **arguments), which adds its launches to the plan."""
    return Launcher(function)
