"""`bench`: the stack's workload on stock and on the patched tree, judged against the limits.

The workload is `bench.py` beside stack.toml. It is given the two folders, and prints its samples as JSON.
"""

import subprocess
import tempfile
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated, Literal

import msgspec

from patchstack.engine.replay import replaying
from patchstack.errors import CheckFailed, PatchstackError
from patchstack.progress import log
from patchstack.python import interpreter
from patchstack.stack.model import Stack
from patchstack.state import records
from patchstack.upstream import pins
from patchstack.upstream.running import environment
from patchstack.upstream.sources import Choice

SCRIPT = "bench.py"

# The most that the patches may cost, as multiples of stock.
MEAN_LIMIT = 1.01
CASE_LIMIT = 1.03
MEMORY_LIMIT = 1.01

Times = Annotated[list[Annotated[float, msgspec.Meta(gt=0)]], msgspec.Meta(min_length=1)]
Bytes = Annotated[int, msgspec.Meta(gt=0)]


class Samples(msgspec.Struct):
    """One case as the workload measured it: a time per round for each of three copies.

    Where the patches add a fast path, the patched copy is timed with it too. Then stock may be the only other copy.
    """

    name: str
    stock_ms: Times
    stock_bytes: Bytes
    stock_again_ms: Times | None = None
    patched_ms: Times | None = None
    patched_bytes: Bytes | None = None
    fast_ms: Times | None = None
    fast_bytes: Bytes | None = None

    def __post_init__(self) -> None:
        if (self.fast_ms is None) != (self.fast_bytes is None):
            raise ValueError("fast_ms and fast_bytes go together")
        patched = [self.stock_again_ms, self.patched_ms, self.patched_bytes]
        if not all(patched) and (any(patched) or not self.fast_ms):
            raise ValueError(
                "a case needs stock_again_ms, patched_ms and patched_bytes, unless it times only a fast path"
            )
        if any(
            times and len(times) != len(self.stock_ms) for times in [self.stock_again_ms, self.patched_ms, self.fast_ms]
        ):
            raise ValueError("each copy needs one time per round")

    def over_stock(self, times: list[float]) -> float:
        """Round by round, so that a drift of the clock or of the load cancels out."""
        return median(time / stock for time, stock in zip(times, self.stock_ms, strict=True))


class Measurement(msgspec.Struct):
    format: Literal[1]
    environment: str
    cases: Annotated[list[Samples], msgspec.Meta(min_length=1)]

    def __post_init__(self) -> None:
        if not any(case.patched_ms for case in self.cases):
            raise ValueError("no case has patched_ms")


@dataclass(frozen=True)
class Case:
    """`ratio` is patched over stock, and `noise` a second copy of stock over the first."""

    name: str
    stock_ms: float
    patched_ms: float
    ratio: float
    noise: float
    stock_bytes: int
    memory_ratio: float


@dataclass(frozen=True)
class FastCase:
    """A case with the fast path on. The ratios are over stock."""

    name: str
    fast_ms: float
    ratio: float
    memory_ratio: float


@dataclass(frozen=True)
class BenchReport:
    """`ratio` and `noise` are geometric means over the cases. `problems` names each limit that was passed."""

    version: str
    environment: str
    patches: list[str]
    cases: list[Case]
    ratio: float
    noise: float
    problems: list[str]
    fast: list[FastCase]


def bench(
    stack: Stack, spec: str | None, choice: Choice, python: Path | None, only: Sequence[str] | None = None
) -> BenchReport:
    """Time the whole stack, or the patches in `only` with those that they need."""
    if not (script := stack.hook(SCRIPT)):
        raise PatchstackError(
            f"this stack has no workload: hooks/{SCRIPT} is missing", "docs/reference/benchmark.md describes one."
        )
    executable, patches = interpreter.find(python), stack.chosen(None, only)
    with replaying(stack, choice) as replay, tempfile.TemporaryDirectory(prefix="patchstack-") as temporary:
        pin = pins.select(stack, replay.sources, spec)
        applied = replay.apply(pin, stack.with_needs(patches, pin) if patches else None)
        stock = replay.objects.extract(applied.base.tree, Path(temporary, "stock"))
        patched = replay.objects.extract(applied.tree, Path(temporary, "patched"))
        measurement = _measure(executable, script, stock, patched)
    report = judge(measurement, pin.version, [step.patch.name for step in applied.steps])
    for step in applied.steps:
        setting = f"{report.version} {report.environment}"
        records.save("bench", step.variant.diff.fingerprint, setting, msgspec.to_builtins(report))
    return report


def judge(measurement: Measurement, version: str, patches: list[str]) -> BenchReport:
    cases = [case for samples in measurement.cases if (case := _summarise(samples))]
    ratio, noise = geometric_mean(case.ratio for case in cases), geometric_mean(case.noise for case in cases)
    checks = [
        ("the mean time", ratio, MEAN_LIMIT),
        *((f"the time of {case.name}", case.ratio, CASE_LIMIT) for case in cases),
        *((f"the memory of {case.name}", case.memory_ratio, MEMORY_LIMIT) for case in cases),
    ]
    problems = [f"{what} is {value:.3f} x stock's, over {limit}" for what, value, limit in checks if value > limit]
    fast = [
        FastCase(case.name, median(case.fast_ms), case.over_stock(case.fast_ms), case.fast_bytes / case.stock_bytes)
        for case in measurement.cases
        if case.fast_ms and case.fast_bytes
    ]
    return BenchReport(version, measurement.environment, patches, cases, ratio, noise, problems, fast)


def _summarise(samples: Samples) -> Case | None:
    if not (samples.patched_ms and samples.stock_again_ms and samples.patched_bytes):
        return None
    return Case(
        name=samples.name,
        stock_ms=median(samples.stock_ms),
        patched_ms=median(samples.patched_ms),
        ratio=samples.over_stock(samples.patched_ms),
        noise=samples.over_stock(samples.stock_again_ms),
        stock_bytes=samples.stock_bytes,
        memory_ratio=samples.patched_bytes / samples.stock_bytes,
    )


def _measure(python: str, script: Path, stock: Path, patched: Path) -> Measurement:
    last: deque[str] = deque(maxlen=1)
    with tempfile.TemporaryFile() as out:
        with subprocess.Popen(
            [python, script.absolute(), stock, patched],
            cwd=stock.parent,
            env=environment({}),
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process:
            try:
                for line in filter(None, map(str.rstrip, process.stderr or [])):
                    log.info("%s", line)
                    last.append(line)
            except BaseException:
                process.terminate()
                raise
        out.seek(0)
        printed = out.read()
    if process.returncode == PatchstackError.exit_code:
        raise PatchstackError(f"{script} cannot run here: {''.join(last)}", "Try another machine, or another --python.")
    if process.returncode:
        raise CheckFailed(
            f"{script} failed with status {process.returncode}: {''.join(last)}",
            "To look closer, run it on the folders of a stock and a patched tree.",
        )
    try:
        return msgspec.json.decode(printed, type=Measurement)
    except msgspec.DecodeError as error:
        raise PatchstackError(
            f"{script} printed no result: {error}", "docs/reference/benchmark.md has the format."
        ) from None
