"""Runs one test at given sizes, with nothing large ever allocated, and records its launches."""

import resource
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any
from unittest.mock import patch

import pytest
import torch
from torch.utils import _pytree as pytree

from patchstack.audit import budget
from patchstack.audit.host import contents
from patchstack.audit.host.blame import is_machinery
from patchstack.audit.host.operators import Operators, tensors_in, to_meta
from patchstack.audit.host.record import Recording, recording
from patchstack.audit.suite import comparisons
from patchstack.audit.suite.sizes import Sizes, resized

_MOST_FLOATS = 1 << 14
_SPARE_ADDRESS_SPACE = 4 << 30
_META = torch.device("meta")


class TestOperators(Operators):  # type: ignore[no-untyped-call]
    """Tests make inputs and references on the CPU too. Large ones are kept on `meta`, where they cost nothing."""

    def _builtin(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func.is_view:
            return func(*args, **kwargs)
        name, inputs = func.overloadpacket.__name__, tensors_in((args, kwargs))
        if str(kwargs.get("device")) == "cpu":
            if not inputs or name.startswith("new_"):
                is_large = _is_large(func(*args, **kwargs | {"device": _META}))
            else:
                is_large = inputs[0].is_meta and _is_large(inputs[0])
            kwargs = kwargs | {"device": _META} if is_large else kwargs
        elif name != "copy_" and any(tensor.is_meta for tensor in inputs):
            args, kwargs = pytree.tree_map_only(torch.Tensor, _beside_meta, (args, kwargs))
        return super()._builtin(func, args, kwargs)


def _is_large(tensor: torch.Tensor) -> bool:
    return not contents.worth_copying(tensor) if contents.is_integer(tensor) else tensor.numel() > _MOST_FLOATS


def _beside_meta(tensor: torch.Tensor) -> torch.Tensor:
    return to_meta(tensor) if tensor.is_cpu and tensor.dim() else tensor


@dataclass
class Run:
    recorded: Recording
    failures: dict[tuple[str, int], str]  # What went wrong, by the line that raised it.
    seconds: float


def run(item: pytest.Function, call: Callable[[], None], sizes: Sizes, seconds: float) -> Run:
    """A test that fails still counts for what it launched. One that skips at its own sizes is skipped."""
    failures = comparisons.failures
    failures.clear()
    started = time.thread_time()
    with (
        resized(item, sizes),
        recording(item.name, TestOperators, every_config=False) as recorded,
        _capped_memory(),
        _one_process(),
    ):
        try:
            with budget.limited(seconds), budget.watched():
                call()
        except pytest.skip.Exception as skipped:
            if not (sizes or recorded.launches):
                raise
            failures.append(skipped)
        except (Exception, SystemExit, budget.OverBudget, pytest.fail.Exception) as error:
            failures.append(error)
    failures += [info.value for info in vars(item).pop("_excinfo", None) or ()]  # Where unittest's end up.
    described = dict(reversed([_described(error) for error in failures]))
    failures.clear()
    return Run(recorded, dict(reversed(described.items())), time.thread_time() - started)


def _described(error: BaseException) -> tuple[tuple[str, int], str]:
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    file, line = next((place for place in reversed(lines) if not is_machinery(place[0])), ("", 0))
    return (file, line), f"{file}:{line}: {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


@contextmanager
def _one_process() -> Iterator[None]:
    """Another Python process would find no GPU, and its launches would not be seen."""
    start = subprocess.Popen.__init__

    def refuse(*_: object) -> None:
        raise RuntimeError("it starts another Python process, which the audit does not follow")

    def unless_python(process: Any, args: Any, *rest: Any, **options: Any) -> None:
        if sys.executable in str(args):
            refuse()
        start(process, args, *rest, **options)

    with (
        patch.object(BaseProcess, "start", refuse),
        patch.object(subprocess.Popen, "__init__", unless_python),
    ):
        yield


@contextmanager
def _capped_memory() -> Iterator[None]:
    """A list or a numpy array as long as a grown size raises MemoryError, and does not take the machine down."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = budget.address_space() + _SPARE_ADDRESS_SPACE
    resource.setrlimit(resource.RLIMIT_AS, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
