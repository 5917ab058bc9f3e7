"""Takes the place of Triton's launcher and autotuner: each launch is written down, once for every config."""

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, create_function_from_signature

from patchstack.audit import ir
from patchstack.audit.analysis.writes import makes_pointers, written_parameters
from patchstack.audit.budget import OverBudget
from patchstack.audit.host import contents
from patchstack.audit.host.lower import Lowering, backend
from patchstack.audit.ir import Site
from patchstack.audit.launch import Buffer, Launch, Rejected, Unsupported
from patchstack.audit.report import Remark
from patchstack.audit.sampling import extremes

_MACHINERY = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, triton.__file__, ir.__file__))


def is_machinery(file: str) -> bool:
    return file.startswith((*_MACHINERY, "<"))


def calling_site() -> Site:
    """The nearest line on the stack that is not torch's, Triton's or the audit's."""
    frame = sys._getframe(1)
    while frame.f_back and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


@contextmanager
def intercepted(gaps: list[Remark], every_config: bool) -> Iterator[list[Launch]]:
    recorder = _Recorder(gaps, every_config)
    with (
        patch.object(JITFunction, "run", lambda *args, **kwargs: recorder.launch(*args, **kwargs)),
        patch.object(Autotuner, "run", lambda *args, **kwargs: recorder.autotune(*args, **kwargs)),
    ):
        yield recorder.launches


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
        written: list[torch.Tensor] = []
        self._written = written
        for config in configs:
            tuner.best_config = config
            self._config = {name: str(value) for name, value in config.kwargs.items()} if len(configs) > 1 else {}
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            compiled = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        self._config, self._written, tuner.nargs = {}, None, None
        for tensor in written:
            contents.forget(tensor)
        return compiled

    def launch(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        bound, specialization, _ = _binder(kernel)(*args, **kwargs)
        if not warmup:
            x, y, z = (*map(operator.index, grid(bound) if callable(grid) else grid), 1, 1)[:3]
            leaves = [
                leaf
                for (name, value), (type_, _) in zip(bound.items(), specialization, strict=True)
                for leaf in _flatten(name, type_, value)
            ]
            if min(x, y, z) > 0:
                with torch._C.DisableTorchFunction(), _disable_current_modes():
                    self._add(kernel, _lowering(kernel, bound, specialization), leaves, (x, y, z))
        return _Compiled(kernel, bound)

    def _add(self, kernel: Any, lowering: Lowering, leaves: list[tuple[str, Any]], grid: tuple[int, int, int]) -> None:
        tensors = {number: value for number, (_, value) in enumerate(leaves) if isinstance(value, torch.Tensor)}
        arguments = tuple(_buffer(*leaf) if number in tensors else leaf[1] for number, leaf in enumerate(leaves))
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


class _Compiled:
    """What a launch returns. Some hosts read its occupancy, and then launch it themselves."""

    n_regs, n_spills = 32, 0
    metadata = SimpleNamespace(shared=1024, num_warps=4, num_ctas=1)

    def __init__(self, kernel: Any, bound: dict[str, Any]) -> None:
        self._kernel, self._bound = kernel, bound

    def _init_handles(self) -> None:
        """There is no binary to load."""

    def __getitem__(self, grid: Any) -> Any:
        def launch(*args: Any, stream: Any = None) -> None:
            self._kernel[grid](**(self._bound | dict(zip(self._bound, args, strict=False))))

        return launch


def _binder(kernel: Any) -> Any:
    """Triton's own rule for the type of each argument, which for an integer depends on its value."""
    if "_audit_binder" not in vars(kernel):
        kernel._audit_binder = create_function_from_signature(kernel.signature, kernel.params, backend())
    return kernel._audit_binder


def _lowering(kernel: Any, bound: dict[str, Any], specialization: list[Any]) -> Lowering:
    """One for each distinct IR: warps, stages and alignment do not change it."""
    types = [type_ for type_, _ in specialization]
    constants = dict(_constants((), types, list(bound.values())))
    family = repr((["i32" if type_ == "i64" else type_ for type_ in types], constants))
    kin: dict[str, Lowering] = vars(kernel).setdefault("_audit_lowerings", {}).setdefault(family, {})
    if (key := repr(types)) not in kin:
        kin[key] = Lowering(kernel, dict(zip(bound, types, strict=True)), constants, kin.values())
    return kin[key]


def _constants(path: tuple[int, ...], type_: Any, value: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    if type_ == "constexpr":
        yield path, value
    elif not isinstance(type_, str):
        for number, pair in enumerate(zip(type_, value, strict=True)):
            yield from _constants((*path, number), *pair)


def _flatten(name: str, type_: Any, value: Any) -> Iterator[tuple[str, torch.Tensor | int | None]]:
    """A name and a value for each parameter that the argument has in the IR."""
    if not isinstance(type_, str):
        for number, pair in enumerate(zip(type_, value, strict=True)):
            yield from _flatten(f"{name}[{number}]", *pair)
    elif type_.startswith("tensordesc"):
        yield from ((name, field) for field in (value.base, *value.shape, *value.strides))
    elif type_.startswith("*"):
        yield name, value if isinstance(value, torch.Tensor) else value.base
    elif type_ != "constexpr":
        yield name, int(value) if isinstance(value, int) else None


def _buffer(name: str, tensor: torch.Tensor) -> Buffer:
    itemsize = tensor.element_size()
    start = int(tensor.storage_offset()) * itemsize
    storage = -start, tensor.untyped_storage().nbytes() - start - 1
    known, is_unsigned = contents.for_kernel(tensor), not tensor.dtype.is_signed
    return Buffer(name, tuple(tensor.shape), tensor.stride(), itemsize, storage, known, is_unsigned)
