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
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, create_function_from_signature

from patchstack.audit.host import contents
from patchstack.audit.host.lower import Lowering, backend
from patchstack.audit.ir import Site
from patchstack.audit.launch import Buffer, Launch

_MACHINERY = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, triton.__file__, __file__))


def is_machinery(file: str) -> bool:
    return file.startswith((*_MACHINERY, "<"))


def calling_site() -> Site:
    """The nearest line on the stack that is not torch's, Triton's or the recorder's."""
    frame = sys._getframe(1)
    while frame.f_back and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


@contextmanager
def intercepted() -> Iterator[list[Launch]]:
    recorder = _Recorder()
    with (
        patch.object(JITFunction, "run", lambda *args, **kwargs: recorder.launch(*args, **kwargs)),
        patch.object(Autotuner, "run", lambda *args, **kwargs: recorder.autotune(*args, **kwargs)),
    ):
        yield recorder.launches


class _Recorder:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._config: dict[str, str] = {}

    def autotune(self, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        for config in configs:
            tuner.best_config = config
            self._config = {name: str(value) for name, value in config.kwargs.items()} if len(configs) > 1 else {}
            if config.pre_hook:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            compiled = tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        self._config, tuner.nargs = {}, None
        return compiled

    def launch(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        bound, specialization, _ = _binder(kernel)(*args, **kwargs)
        if not warmup:
            x, y, z = (*map(operator.index, grid(bound) if callable(grid) else grid), 1, 1)[:3]
            arguments = [
                leaf
                for (name, value), (type_, _) in zip(bound.items(), specialization, strict=True)
                for leaf in _flatten(name, type_, value)
            ]
            lowered = _lowering(kernel, bound, specialization)
            if min(x, y, z) > 0:
                launch = Launch(kernel.__name__, lowered, tuple(arguments), (x, y, z), calling_site(), self._config)
                self.launches.append(launch)
        return _Compiled(kernel, bound)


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
    lowerings: dict[str, Lowering] = vars(kernel).setdefault("_audit_lowerings", {})
    key = repr((types, constants))
    if key not in lowerings:
        lowerings[key] = Lowering(kernel, dict(zip(bound, types, strict=True)), constants)
    return lowerings[key]


def _constants(path: tuple[int, ...], type_: Any, value: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    if type_ == "constexpr":
        yield path, value
    elif not isinstance(type_, str):
        for number, pair in enumerate(zip(type_, value, strict=True)):
            yield from _constants((*path, number), *pair)


def _flatten(name: str, type_: Any, value: Any) -> Iterator[Buffer | int | None]:
    if not isinstance(type_, str):
        for number, pair in enumerate(zip(type_, value, strict=True)):
            yield from _flatten(f"{name}[{number}]", *pair)
    elif type_.startswith("tensordesc"):
        yield from (_buffer(name, value.base), *value.shape, *value.strides)
    elif type_.startswith("*"):
        yield _buffer(name, value if isinstance(value, torch.Tensor) else value.base)
    elif type_ != "constexpr":
        yield int(value) if isinstance(value, int) else None


def _buffer(name: str, tensor: torch.Tensor) -> Buffer:
    contents.given_to_kernel(tensor)
    itemsize = tensor.element_size()
    start = int(tensor.storage_offset()) * itemsize
    storage = -start, tensor.untyped_storage().nbytes() - start - 1
    return Buffer(name, tuple(tensor.shape), tensor.stride(), itemsize, storage, contents.stated(tensor))
