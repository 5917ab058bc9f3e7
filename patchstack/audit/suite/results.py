"""What the tests of a run add up to. One test's share travels as plain data, so that pytest-xdist can send it."""

from dataclasses import dataclass, field
from pathlib import Path

from patchstack.audit.packages import package_of, short_path
from patchstack.audit.report import Finding, Remark
from patchstack.audit.suite.growth import Kernel
from patchstack.audit.suite.library import defined_kernels

LARGEST_GPU = 288 * 10**9  # Bytes: NVIDIA's B300 and AMD's MI355X.


@dataclass
class Fault:
    """A finding, with the smallest shape that was seen to show it."""

    finding: Finding
    test: str
    sizes: dict[str, int]
    nbytes: int  # Of the tensors that the launch was given, so the run as a whole takes more.
    fits_a_gpu: bool
    accepted: bool = False

    @property
    def shape(self) -> str:
        sizes = ", ".join(f"{name}={size:,}" for name, size in self.sizes.items()) or "its own sizes"
        amount = f"{self.nbytes / 2**30:,.1f} GiB" if self.nbytes >= 2**30 else f"{self.nbytes / 2**20:,.1f} MiB"
        memory = f"the launch's tensors take {amount}"
        return f"{self.test} with {sizes}; {memory}{'' if self.fits_a_gpu else ', which fits no GPU'}"

    @property
    def is_error(self) -> bool:
        return self.finding.is_error and self.fits_a_gpu


@dataclass
class TestResult:
    faults: list[Fault] = field(default_factory=list)
    launched: set[Kernel] = field(default_factory=set)
    analysed: set[Kernel] = field(default_factory=set)
    past_edge: set[Kernel] = field(default_factory=set)
    not_analysed: list[Remark] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)
    failure: str = ""


@dataclass
class Summary:
    """The keys of --triton-audit-json. Each kernel, as "FILE:NAME", is in one of the four lists."""

    faults: list[Fault]
    past_edge: list[str]
    only_small: list[str]
    launched_but_not_analysed: list[str]
    never_launched: list[str]
    not_analysed: list[Remark]
    assumptions: list[Remark]
    failed_tests: list[Remark]

    def fails(self, strict: bool) -> bool:
        new = [fault for fault in self.faults if not fault.accepted]
        unknown = self.not_analysed or self.only_small or self.launched_but_not_analysed or self.never_launched
        return any(fault.is_error for fault in new) or (strict and bool(new or unknown))


def summarise(results: dict[str, TestResult], source: Path | None, tests: set[Path]) -> Summary:
    def union(kernels: list[set[Kernel]]) -> set[Kernel]:
        return {(str(Path(file).resolve()), name) for each in kernels for file, name in each}

    def names(kernels: set[Kernel]) -> list[str]:
        return sorted(f"{short_path(file)}:{name}" for file, name in kernels)

    every = results.values()
    launched, analysed = union([r.launched for r in every]), union([r.analysed for r in every])
    past_edge = union([result.past_edge for result in every])
    files = {Path(file) for file, _ in launched}
    roots = {source.resolve()} if source else {package_of(file) for file in files if not is_within(file, tests)}
    smallest: dict[object, Fault] = {}
    for fault in sorted((fault for result in every for fault in result.faults), key=lambda fault: fault.nbytes):
        smallest.setdefault(fault.finding.key, fault)
    return Summary(
        sorted(smallest.values(), key=lambda fault: (fault.finding.file, fault.finding.line, fault.finding.kind)),
        names(past_edge),
        names(analysed - past_edge),
        names(launched - analysed),
        names(defined_kernels(roots) - launched),
        list({gap.subject: gap for result in every for gap in result.not_analysed}.values()),
        list({remark.subject: remark for result in every for remark in result.assumptions}.values()),
        [Remark(test, result.failure) for test, result in results.items() if result.failure],
    )


def is_within(file: Path, places: set[Path]) -> bool:
    return not places.isdisjoint((file, *file.parents))


def text_of(summary: Summary, verbose: bool) -> str:
    new = [fault for fault in summary.faults if not fault.accepted]
    parts = [f"{fault.finding}\n    in {fault.shape}" for fault in new]
    by_file: dict[str, list[str]] = {}
    for kernel in summary.never_launched:
        by_file.setdefault(kernel.rpartition(":")[0], []).append(kernel.rpartition(":")[2])
    reasons = {failure.reason: failure for failure in summary.failed_tests}
    lists: dict[str, list[object]] = {
        "Never launched": [f"{file}: {', '.join(kernels)}" for file, kernels in by_file.items()],
        "Analysed, but no test could be grown to give them 2^31 elements": [*summary.only_small],
        "Not analysed": [*summary.not_analysed],
        "Tests that did not run to their end (one for each cause)": [*reasons.values()],
        "Assumed": [*summary.assumptions] if verbose else [],
    }
    parts += ["\n    ".join([f"{title}:", *map(str, items)]) for title, items in lists.items() if items]
    analysed = len(summary.past_edge) + len(summary.only_small)
    total = analysed + len(summary.launched_but_not_analysed) + len(summary.never_launched)
    errors = [fault for fault in new if fault.is_error]
    counts = {
        "Errors": len(errors),
        "errors at shapes that fit no GPU": sum(f.finding.is_error and not f.fits_a_gpu for f in new),
        "warnings": sum(not fault.finding.is_error for fault in new),
        "accepted": len(summary.faults) - len(new),
        "assumptions" + ("" if verbose else " (-v lists them)"): len(summary.assumptions),
    }
    share = f" ({analysed / total:.0%})" if total else ""
    parts.append(
        f"Kernels analysed: {analysed} of {total}{share}, {len(summary.past_edge)} of them past 2^31 elements.\n"
        + "; ".join(f"{title}: {count}" for title, count in counts.items())
    )
    return "\n\n".join(parts)
