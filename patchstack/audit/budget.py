"""Limits on the time and memory that one kernel may take, so that an audit always ends."""

import resource
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

_MIB = 1 << 20
_TICK = 0.1
# An exception from within these would leave a context half entered, such as torch's stack of modes.
_NOT_INTERRUPTED = ("contextlib", "torch.overrides", "torch.utils._python_dispatch", __name__)


@dataclass(frozen=True)
class Budget:
    """What each kernel may use, over all its launches. Seconds are processor time, not wall time."""

    seconds: float = 45
    mebibytes: int = 2048


class OverBudget(BaseException):
    """Not an `Exception`, which Triton and the audited code would catch on its way out."""


@dataclass(frozen=True)
class _Watch:
    budget: Budget
    last_second: float
    last_byte: int


_budget: ContextVar[Budget] = ContextVar("budget", default=Budget())  # noqa: B039  (it is frozen)
_watch: ContextVar[_Watch | None] = ContextVar("watch", default=None)


@contextmanager
def limited(seconds: float = Budget.seconds, mebibytes: int = Budget.mebibytes) -> Iterator[None]:
    """Within this, audits give each kernel that much processor time and memory."""
    token = _budget.set(Budget(seconds, mebibytes))
    try:
        yield
    finally:
        _budget.reset(token)


@contextmanager
def watched(spent: float = 0) -> Iterator[None]:
    """Raises OverBudget from within. Outside the main thread, which alone gets signals, only `check` does."""
    budget = _budget.get()
    watch = _Watch(budget, time.thread_time() + budget.seconds - spent, _resident() + budget.mebibytes * _MIB)
    starts_timer = _watch.get() is None and threading.current_thread() is threading.main_thread()
    token = _watch.set(watch)
    try:
        if starts_timer:
            signal.signal(signal.SIGVTALRM, _on_tick)
            signal.setitimer(signal.ITIMER_VIRTUAL, _TICK, _TICK)
        yield
    finally:
        _watch.reset(token)
        if starts_timer:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _on_tick(_: int, frame: FrameType | None) -> None:
    if frame and frame.f_globals.get("__name__") not in _NOT_INTERRUPTED:
        check()


def current() -> Budget:
    return _budget.get()


def check() -> None:
    if watch := _watch.get():
        if time.thread_time() > watch.last_second:
            raise OverBudget(f"it took more than its budget of {watch.budget.seconds:g} seconds")
        if _resident() > watch.last_byte:
            raise OverBudget(f"it took more than its budget of {watch.budget.mebibytes:,} MiB")


def left() -> Budget:
    """What remains, for native code that no signal interrupts."""
    check()
    watch = _watch.get()
    return Budget(watch.last_second - time.thread_time(), watch.budget.mebibytes) if watch else _budget.get()


def address_space() -> int:
    return _pages(0)


def _resident() -> int:
    return _pages(1)


def _pages(column: int) -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[column]) * resource.getpagesize()
