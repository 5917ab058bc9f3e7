"""Two long audits of the patches. Each takes minutes, and exits 1 on an error or on what it cannot analyse.

python benchmarks/audit_sweep.py pins [PIN]...   every patched pin is free of errors, at every shape below
python benchmarks/audit_sweep.py widenings       each 64-bit cast is caught when taken out, or listed as needless
"""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import audit_calls

from patchstack.audit.analysis.check import check
from patchstack.audit.host.lower import Lowering
from patchstack.audit.host.record import Recording, record
from patchstack.audit.search import report_on
from patchstack.audit.target import load_module
from patchstack.commands.audit_model import DRIVER, release
from patchstack.stack import store

# A stride of 2**31 or more is passed in 64 bits, which hides a missing cast. So the largest shape is not enough.
SHAPES = (
    [(64, 4**power) for power in range(5, 12)] + [(1, 4**power) for power in (9, 10, 11)] + [(3, 40_001), (65_537, 128)]
)


@contextmanager
def launches_of(stack, version):
    """Every launch of every call at every shape, on a patched pin."""
    with release(stack, version, stock=False) as (_, tree), load_module(stack.hook(DRIVER)).using(tree):
        has_mamba3 = (tree / "mamba_ssm/ops/triton/mamba3").is_dir()

        def calls(batch, seqlen):
            for call in audit_calls.MAMBA1 + audit_calls.MAMBA2 + (audit_calls.MAMBA3 if has_mamba3 else ()):
                call(batch, seqlen)

        recordings = [record(calls, {"batch": batch, "seqlen": seqlen}) for batch, seqlen in SHAPES]
        yield Recording(*([item for each in recordings for item in getattr(each, key)] for key in ("launches", "gaps")))


def pins(stack, versions):
    clean, failed = set(), False
    for version in versions or [pin.version for pin in reversed(stack.manifest.pins)]:
        with launches_of(stack, version) as recorded:
            # Most kernels are the same in several pins, and need not be read again.
            fresh = {}
            for launch in recorded.launches:
                kernel, *types = launch.lower.inputs
                fresh[kernel.src, repr(types), launch.arguments, launch.grid] = launch
            report = report_on(Recording([fresh[key] for key in fresh if key not in clean], recorded.gaps))
        gaps = [gap for gap in report.not_analysed if gap.subject != "everything"]
        faulty = {finding.kernel for finding in report.errors} | {gap.subject.split(",")[0] for gap in gaps}
        clean |= {key for key, launch in fresh.items() if launch.kernel not in faulty}
        kernels = {launch.lower.inputs[0].fn for launch in recorded.launches}
        print(*report.errors, *gaps, sep="\n")
        print(
            f"{version}: {len(kernels)} kernels, {len(fresh)} launches, {len(report.errors)} errors, {len(gaps)} gaps"
        )
        failed |= bool(faulty)
    return failed


def narrowed(source: str) -> Iterator[tuple[str, str]]:
    """Each cast to 64 bits in turn: the call that it is in, and the source with tl.int32 there."""
    lines = source.splitlines(keepends=True)
    for call in ast.walk(ast.parse(source)):
        for node in call.args if isinstance(call, ast.Call) else ():
            if ast.unparse(node) in ("tl.int64", "INDEX_DTYPE"):
                line = lines[node.lineno - 1]
                changed = line[: node.col_offset] + "tl.int32" + line[node.end_col_offset :]
                yield ast.unparse(call), "".join([*lines[: node.lineno - 1], changed, *lines[node.lineno :]])


def widenings(stack):
    caught = needless = gaps = 0
    with launches_of(stack, None) as recorded:
        by_kernel = {}
        for launch in recorded.launches:
            by_kernel.setdefault(launch.lower.inputs[0], []).append(launch)
        for kernel, launches in by_kernel.items():
            # One config at every shape first, which is nearly always enough.
            launches.sort(key=lambda launch, first=launches[0].config: launch.config != first)
            original = kernel.src
            for cast, source in narrowed(original):
                kernel._unsafe_update_src(source)
                lowerings = {launch.lower: Lowering(*launch.lower.inputs) for launch in launches}
                report = check((replace(each, lower=lowerings[each.lower]) for each in launches), until=["offset-wrap"])
                if any(finding.kind == "offset-wrap" for finding in report.findings):
                    caught += 1
                else:
                    needless += 1
                    gaps += len(report.not_analysed)
                    print(f"{kernel.module} {kernel.__name__}: {cast} is not needed", *report.not_analysed, flush=True)
            kernel._unsafe_update_src(original)
    print(f"{caught + needless} casts in {len(by_kernel)} kernels: {caught} caught when taken out, {needless} not")
    return gaps > 0 or not caught


if __name__ == "__main__":
    if sys.argv[1:2] not in (["pins"], ["widenings"]):
        sys.exit(__doc__)
    sys.exit(pins(store.load(), sys.argv[2:]) if sys.argv[1] == "pins" else widenings(store.load()))
