"""Takes the place of Triton's launcher and autotuner: each launch is written down, once for every config."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import _disable_current_modes
from triton.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from patchstack.audit.analysis.writes import makes_pointers, written_parameters
from patchstack.audit.budget import OverBudget
from patchstack.audit.host import contents
from patchstack.audit.host.binaries import REAL_BINARIES, Binary, Grid, Tuning, compiled_for
from patchstack.audit.host.blame import calling_site
from patchstack.audit.host.device import Graph
from patchstack.audit.host.lower import Lowering
from patchstack.audit.launch import Buffer, Launch, Rejected, Unsupported
from patchstack.audit.report import Remark
from patchstack.audit.sampling import extremes


class _Pointer(NamedTuple):
    tensor: torch.Tensor
    shift: int = 0  # In bytes, from the tensor's first element.


_Leaves = list[tuple[str, _Pointer | int | None]]


@contextmanager
def intercepted(gaps: list[Remark], every_config: bool) -> Iterator[list[Launch]]:
    recorder = _Recorder(gaps, every_config)
    with (
        patch.object(JITFunction, "run", lambda *args, **kwargs: recorder.launch(*args, **kwargs)),
        patch.object(Autotuner, "run", lambda *args, **kwargs: recorder.autotune(*args, **kwargs)),
        patch.object(Autotuner, "__getattribute__", _without_own_tuning),
        patch.object(Binary, "launched", lambda *args: recorder.launch_binary(*args), create=True),
        patch.multiple(CompiledKernel, **REAL_BINARIES),
    ):
        yield recorder.launches


def _without_own_tuning(tuner: Any, name: str) -> Any:
    """A subclass that tunes by itself would try only the config that it has on disk, or store pretended timings."""
    found = object.__getattribute__(tuner, name)
    if name == "run" and "configs" in (names := getattr(found, "__code__", _without_own_tuning.__code__).co_names):
        return found if "super" in names else partial(Autotuner.run, tuner)
    return found


class _Recorder:
    def __init__(self, gaps: list[Remark], every_config: bool) -> None:
        self._gaps, self._every_config = gaps, every_config
        self.launches: list[Launch] = []
        self._config: dict[str, str] = {}
        self._written: list[torch.Tensor] | None = None  # While configs are tried: each must find the same values.

    def autotune(self, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        if len(configs) > 2 and not self._every_config:
            configs = extremes(configs, lambda config: config.kwargs)
        with self._trying_configs() as tried:
            for config in configs:
                tuner.best_config = config
                self._config = {name: str(value) for name, value in config.kwargs.items()} if len(configs) > 1 else {}
                if config.pre_hook:
                    config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
                compiled = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        tuner.nargs = None
        if len(tried) > 1 and isinstance(compiled, Binary):
            integers = [value for value in tried[-1].arguments if isinstance(value, int)]
            compiled.tuning = Tuning(integers, [(each.lower, each.grid, each.config) for each in tried])  # type: ignore[misc]
        return compiled

    @contextmanager
    def _trying_configs(self) -> Iterator[list[Launch]]:
        """The list gets the launches, at the end."""
        tried: list[Launch] = []
        first, self._written = len(self.launches), []
        try:
            yield tried
        finally:
            written, self._config, self._written = self._written, {}, None
        tried += self.launches[first:]
        for tensor in written or ():
            contents.forget(tensor)

    def launch(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Binary:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        binary, bound = compiled_for(kernel, args, kwargs)
        if not warmup:
            self.launch_binary(binary, grid(bound) if callable(grid) else grid, tuple(bound.values()))
        return binary

    def launch_binary(self, binary: Binary, grid: Any, args: tuple[Any, ...]) -> None:
        signature = binary.lowering.inputs[1]
        try:
            leaves = [leaf for pair, arg in zip(signature.items(), args, strict=False) for leaf in _flatten(*pair, arg)]
        except Unsupported as error:
            self._gaps.append(Remark(binary.name, str(error)))
            return
        if binary.tuning and binary.tuning.integers == [value for _, value in leaves if isinstance(value, int)]:
            with self._trying_configs():
                for lowering, its_grid, self._config in binary.tuning.tried:
                    self._add(lowering, leaves, its_grid)
            return
        if binary.tuning:
            reason = "its autotuned binary is launched again at other sizes, where only one config is followed"
            self._gaps.append(Remark(binary.name, reason))
        x, y, z = (*map(operator.index, grid), 1, 1)[:3]
        if min(x, y, z) > 0:
            self._add(binary.lowering, leaves, (x, y, z))

    def _add(self, lowering: Lowering, leaves: _Leaves, grid: Grid) -> None:
        if Graph.capturing:
            Graph.capturing.steps.append(partial(self._add, lowering, leaves, grid))
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            self._write_down(lowering, leaves, grid)

    def _write_down(self, lowering: Lowering, leaves: _Leaves, grid: Grid) -> None:
        kernel = lowering.inputs[0]
        tensors = {number: value.tensor for number, (_, value) in enumerate(leaves) if isinstance(value, _Pointer)}
        arguments = tuple(_buffer(name, *value) if isinstance(value, _Pointer) else value for name, value in leaves)
        nbytes = sum(
            {id(storage): storage.nbytes() for storage in (t.untyped_storage() for t in tensors.values())}.values()
        )
        facts = nbytes, torch._C._current_graph_task_id() != -1, kernel.fn.__code__.co_filename
        self.launches.append(Launch(kernel.__name__, lowering, arguments, grid, calling_site(), self._config, *facts))
        for tensor in _overwritten(lowering if self._every_config else _first_alike(lowering), tensors):
            if not tensor.is_meta:
                self._gaps.append(
                    Remark(kernel.__name__, "it writes integers to the host's memory, which is not followed")
                )
            elif self._written is None:
                contents.forget(tensor)
            else:
                self._written.append(tensor)


def _first_alike(lowering: Lowering) -> Lowering:
    """Where configs are only sampled, a kernel is taken to write to the same tensors whatever its sizes are."""
    kernel, signature, constants = lowering.inputs
    switches = {path: value if type(value) is not int or value < 3 else "a size" for path, value in constants.items()}
    pointers = [type_ if str(type_).startswith(("*", "(")) else type_ == "constexpr" for type_ in signature.values()]
    first: Lowering = vars(kernel).setdefault("_audit_alike", {}).setdefault(repr((switches, pointers)), lowering)
    return lowering if isinstance(first.outcome, Unsupported) else first


def _overwritten(lowering: Lowering, tensors: dict[int, torch.Tensor]) -> list[torch.Tensor]:
    """The tensors whose known values this launch makes stale. Only if there are any must its IR be read at once."""
    known = {number: tensor for number, tensor in tensors.items() if contents.is_known(tensor)}
    may_hold_pointers = any(tensor.element_size() == 8 for tensor in tensors.values())
    if not known and not (may_hold_pointers and contents.any_known_by_address()):
        return []
    try:
        module = lowering()
    except Unsupported as error:
        return [] if isinstance(error, Rejected) else list(known.values())
    except OverBudget:
        if lowering.outcome is None:  # The budget is that of the caller, not the kernel's.
            raise
        return list(known.values())
    if makes_pointers(module):
        contents.forget_those_with_addresses()
    return [tensor for number, tensor in known.items() if number in written_parameters(module)]


def _flatten(name: str, type_: Any, value: Any) -> Iterator[tuple[str, _Pointer | int | None]]:
    """A name and a value for each parameter that the argument has in the IR."""
    if not isinstance(type_, str):
        for number, pair in enumerate(zip(type_, value, strict=True)):
            yield from _flatten(f"{name}[{number}]", *pair)
    elif type_.startswith("tensordesc"):
        yield from ((name, field) for field in (_pointer(name, value.base), *value.shape, *value.strides))
    elif type_.startswith("*"):
        yield name, _pointer(name, value)
    elif type_ != "constexpr":
        yield name, operator.index(value) if type_[0] in "iu" else None


def _pointer(name: str, value: Any) -> _Pointer:
    """Triton takes a tensor, anything else with a `data_ptr`, and in a binary's launch a bare address or None."""
    if isinstance(value, torch.Tensor):
        return _Pointer(value)
    address = value.data_ptr() if hasattr(value, "data_ptr") else value
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        found = contents.at_address(address) if address else (torch.empty(0, device="meta"), 0)
    if not found:
        raise Unsupported(f"its argument {name} points into no tensor on the GPU")
    return _Pointer(*found)


def _buffer(name: str, tensor: torch.Tensor, shift: int) -> Buffer:
    itemsize = tensor.element_size()
    start = int(tensor.storage_offset()) * itemsize + shift
    storage = -start, tensor.untyped_storage().nbytes() - start - 1
    known, is_unsigned = contents.for_kernel(tensor), not tensor.dtype.is_signed
    return Buffer(name, tuple(tensor.shape), tensor.stride(), itemsize, storage, known, is_unsigned)
