"""The hooks that turn a pytest run into an audit: which cases run, and what each adds to the result."""

import gc
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pytest

from patchstack.audit import budget
from patchstack.audit.canary import doubts_about_triton
from patchstack.audit.host import gpu
from patchstack.audit.host.lower import Lowering
from patchstack.audit.host.reads import item_returns, parse_items
from patchstack.audit.host.record import recording
from patchstack.audit.launch import Launch
from patchstack.audit.report import Finding, Remark
from patchstack.audit.suite import comparisons, running, sizes
from patchstack.audit.suite.growth import Growth, OutOfTime, reaches
from patchstack.audit.suite.reporting import NO_KERNEL, REPEAT, RESULT, Reporter, test_places
from patchstack.audit.suite.results import LARGEST_GPU, Fault, TestResult, is_within

_TRIES = 3  # How often an option, or a kernel's variant, is tried when its cases come to nothing, but quickly.
_LEAST_SECONDS = 1  # That a grown run may take. A test that loops over a size in Python is stopped there.
_Hook = Generator[None, Any, None]


def start(config: pytest.Config) -> None:
    options = config.known_args_namespace
    seconds = options.triton_audit_budget or budget.Budget.seconds
    launches: list[Launch] = []
    config.pluginmanager.register(Reporter(options, launches), "triton-audit-reporter")
    stack = ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(item_returns(parse_items("--triton-audit-item", options.triton_audit_item or [])))
    stack.enter_context(budget.limited(seconds))
    stack.enter_context(gpu.pretended())
    loading = stack.enter_context(ExitStack())
    loading.enter_context(recording("loading the tests", running.TestOperators))
    kept = launches if options.triton_audit_fix else None
    config.pluginmanager.register(Auditor(loading, seconds, options.triton_audit_every_case, kept), "triton-auditor")


class Auditor:
    def __init__(self, loading: ExitStack, seconds: float, every_case: bool, launches: list[Launch] | None) -> None:
        self._loading, self._seconds, self._every_case, self._launches = loading, seconds, every_case, launches
        self._tries: Counter[object] = Counter()
        self._without_kernels: Counter[str] = Counter()  # For each function, cases in a row that launched none.
        self._shrunk: set[tuple[str, str, str]] = set()
        self._places: set[Path] = set()
        self._results: dict[pytest.Item, TestResult] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        self._places = test_places({item.path for item in items}, config.rootpath)
        for module in list(sys.modules.values()):
            file = vars(module).get("__file__") if hasattr(module, "__dict__") else None
            if isinstance(file, str) and file.endswith(".py") and is_within(Path(file), self._places):
                comparisons.set_aside(module)
        # Within a function, cases with a size of 1 go last, since an axis of 1 is never walked.
        functions = {name: n for n, name in enumerate(dict.fromkeys(sizes.function_of(item) for item in items))}
        items.sort(key=lambda item: (functions[sizes.function_of(item)], _ones(item)))

    def pytest_collection_finish(self) -> None:
        self._loading.close()
        gc.freeze()  # The libraries are imported by now, and the collector need not walk them again.

    @pytest.hookimpl(hookwrapper=True, specname="pytest_runtest_setup")
    def pytest_runtest_setup_on_meta(self) -> _Hook:
        with recording("a fixture", running.TestOperators):
            yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        options = sizes.options(item)
        if not isinstance(item, pytest.Function):
            pytest.skip("the audit runs only Python test functions")
        if not self._every_case and all(self._tries[option] >= _TRIES for option in options):
            pytest.skip(REPEAT)
        if not self._every_case and self._without_kernels[sizes.function_of(item)] >= _TRIES:
            pytest.skip(NO_KERNEL)
        vars(item)["runtest"] = partial(self._audit, item, item.runtest)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> _Hook:
        outcome = yield
        if call.when == "call" and item in self._results:
            setattr(outcome.get_result(), RESULT, msgspec.json.encode(self._results.pop(item)).decode())

    def _audit(self, item: pytest.Function, call: Callable[[], None]) -> None:
        base = running.run(item, call, {}, self._seconds / 3)
        launches = base.recorded.launches
        self._tries.update(dict.fromkeys(sizes.options(item), _TRIES if launches or not base.failures else 1))
        function = sizes.function_of(item)
        self._without_kernels[function] = 0 if launches else self._without_kernels[function] + 1 + int(base.seconds)
        limit = max(_LEAST_SECONDS, 2 * base.seconds)
        growth = Growth(base, lambda grown: running.run(item, call, grown, limit), self._seconds)
        variants = {variant: (launch.file, launch.kernel) for launch in launches for variant in _variants(launch)}
        started = time.thread_time()
        if self._every_case or any(self._tries[variant] < _TRIES for variant in variants):
            self._grow(item, growth)
        was_slow = time.thread_time() - started > self._seconds / 5
        for variant, kernel in variants.items():
            self._tries[variant] += _TRIES if kernel in growth.past_edge or was_slow else 1
        if self._launches is not None:
            self._launches += [*growth.launches, *(sighting.launch for sighting in growth.sightings.values())]
        self._results[item] = TestResult(
            [
                Fault(
                    seen.finding, item.nodeid, dict(seen.sizes), seen.launch.nbytes, seen.launch.nbytes <= LARGEST_GPU
                )
                for seen in growth.sightings.values()
            ],
            set(reaches(launches)) | growth.analysed,
            growth.analysed,
            growth.past_edge,
            [gap for gap in (*growth.gaps, *doubts_about_triton()) if not self._is_in_a_test(gap)],
            list(growth.assumptions.values()),
            next(iter(base.failures.values()), ""),
        )

    def _grow(self, item: pytest.Function, growth: Growth) -> None:
        growth.audit_as_written()
        try:
            growth.grow(sizes.in_parameters(sizes.parameters(item)))
            if not growth.past_edge:
                growth.grow(sizes.in_parameters(sizes.parameters(item)) | sizes.in_source(item))
        except OutOfTime:
            growth.gaps[Remark(item.nodeid, f"growing it was stopped after {self._seconds:g} seconds")] = None
        with suppress(OutOfTime):  # The shape is then one that fails, but not the smallest.
            growth.shrink(lambda finding: _fault(finding) not in self._shrunk)
        self._shrunk |= {_fault(s.finding) for s in growth.sightings.values() if s.launch.nbytes <= LARGEST_GPU}

    def _is_in_a_test(self, gap: Remark) -> bool:
        """A test's own lines only make inputs and compare results."""
        return is_within(Path(gap.subject.rpartition(":")[0]), self._places)


def _ones(item: pytest.Item) -> int:
    return list(sizes.in_parameters(sizes.parameters(item)).values()).count(1)


def _fault(finding: Finding) -> tuple[str, str, str]:
    return finding.kind, finding.kernel, finding.file


def _variants(launch: Launch) -> list[object]:
    """Each setting of the kernel's switches, which choose its code, and each type of its integer tensors."""
    assert isinstance(launch.lower, Lowering)
    _, signature, constants = launch.lower.inputs
    switches = [(path, value) for path, value in constants.items() if isinstance(value, bool | str | None)]
    integers = [(name, type_) for name, type_ in signature.items() if str(type_).startswith(("*i", "*u"))]
    return [(launch.file, launch.kernel, setting) for setting in (None, *switches, *integers)]
