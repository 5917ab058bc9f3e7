"""A kernel's IR, from Triton's own front end.

No pass is run on it: the canonicaliser folds `x * a * b` to `x * (a * b)` in 32 bits, which would hide a wrap.
"""

import inspect
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton._C.libtriton import ir as native
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, code_generator, make_backend

from patchstack.audit import budget, ir
from patchstack.audit.host.widening import with_wide_parameters
from patchstack.audit.launch import Launch, Rejected, Unsupported

TARGET = GPUTarget("cuda", 90, 32)
_Outcome = ir.Module | Unsupported | budget.OverBudget


@cache
def backend() -> Any:
    return make_backend(TARGET)


class Lowering:
    """The IR of a kernel for one set of argument types and constants, made when first called for."""

    def __init__(
        self,
        kernel: Any,
        signature: dict[str, Any],
        constants: dict[tuple[int, ...], Any],
        kin: Iterable["Lowering"] = (),
    ) -> None:
        """`kin` are those that differ from this one only in which integers have 64 bits."""
        self._kin = kin
        self.inputs = kernel, signature, constants
        self.outcome: _Outcome | None = None
        self._budget = budget.current()
        self.ahead: Future[_Outcome] | None = None

    def attempt(self) -> _Outcome:
        try:
            with budget.watched(), _less_bookkeeping():
                return _lower(*self.inputs)
        except budget.OverBudget as error:
            return budget.OverBudget(str(error))
        except Unsupported as error:
            return type(error)(str(error))  # Without the traceback, which holds Triton's native objects.
        except Exception as error:
            return Unsupported(f"its IR could not be read: {error!r}")

    def is_ready(self) -> bool:
        """Whether it has its outcome, if need be from one of its kin."""
        types = [type_ for type_ in self.inputs[1].values() if type_ != "constexpr"]
        for other in self._kin if self.outcome is None else ():
            if isinstance(other.outcome, ir.Module) and len(types) == len(other.outcome.parameters):
                theirs = [type_ for type_ in other.inputs[1].values() if type_ != "constexpr"]
                differing = {number: type_ for number, type_ in enumerate(types) if type_ != theirs[number]}
                if set(differing.values()) == {"i64"}:
                    self.outcome = self.outcome or with_wide_parameters(other.outcome, set(differing))
        return self.outcome is not None

    def __call__(self) -> ir.Module:
        if not self.is_ready() or (isinstance(self.outcome, budget.OverBudget) and self._budget != budget.current()):
            self.outcome, self._budget = self.ahead.result() if self.ahead else self.attempt(), budget.current()
        assert self.outcome
        if not isinstance(self.outcome, ir.Module):
            raise type(self.outcome)(str(self.outcome))
        return self.outcome


_pending: list[Lowering] = []  # Kernels cannot be pickled, so forked workers find them here.


@contextmanager
def lowering_ahead(launches: Iterable[Launch]) -> Iterator[None]:
    """Triton's front end takes most of an audit's time, so it runs on all cores while the analysis follows."""
    lowerings = dict.fromkeys(launch.lower for launch in launches)
    _pending[:] = [each for each in lowerings if isinstance(each, Lowering) and not each.is_ready()]
    workers = min(len(os.sched_getaffinity(0)), len(_pending) // 8, 8)
    if workers < 2 or multiprocessing.current_process().daemon:
        yield
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        for number, lowering in enumerate(_pending):
            lowering.ahead = pool.submit(_attempt, number)
        yield
    finally:
        pool.shutdown(cancel_futures=True)
        for lowering in _pending:
            lowering.ahead = None


def _attempt(number: int) -> _Outcome:
    return _pending[number].attempt()


@contextmanager
def _less_bookkeeping() -> Iterator[None]:
    """Triton 3.6 spends a sixth of its time on warning filters at each syntax node and signatures at each call."""
    quiet = SimpleNamespace(**vars(warnings) | {"catch_warnings": nullcontext, "simplefilter": lambda *_: None})
    with (
        warnings.catch_warnings(),
        mock.patch.object(code_generator, "warnings", quiet),
        mock.patch.object(code_generator, "inspect", SimpleNamespace(**vars(inspect) | {"signature": _signature})),
    ):
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Triton asks only which parameters there are, so a method may stand for its function."""
    return _known_signature(getattr(function, "__func__", function))


_known_signature = cache(inspect.signature)


def _lower(kernel: Any, signature: dict[str, Any], constants: dict[tuple[int, ...], Any]) -> ir.Module:
    if kernel.is_gluon():
        raise Unsupported("it is a Gluon kernel")
    options = backend().parse_options({"sanitize_overflow": False, "enable_fp_fusion": True})
    context = native.context()
    native.load_dialects(context)
    backend().load_dialects(context)
    try:
        module = ASTSource(kernel, signature, constants).make_ir(
            TARGET, options, backend().get_codegen_implementation(options), backend().get_module_map(), context
        )
    except Exception as error:  # The front end runs the kernel's constexpr code, which can raise anything.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = (getattr(cause, "error_message", None) or str(cause) or repr(cause)).strip().splitlines()[-1]
        kind = Rejected if isinstance(cause, triton.compiler.errors.CompileTimeAssertionFailure) else Unsupported
        raise kind(f"Triton {triton.__version__} does not compile it: {reason}") from error
    types: list[str] = []
    module.walk(lambda op: types.extend([str(op.get_result(n).get_type()) for n in range(op.get_num_results())]))
    return ir.parse(module.str(), types, library=str(Path(triton.__file__).parent / "language"))
