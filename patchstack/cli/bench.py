from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output
from patchstack.errors import CheckFailed

if TYPE_CHECKING:
    from patchstack.commands.bench import BenchReport


def command(
    context: typer.Context,
    upstream: options.Upstream = None,
    patch: Annotated[
        list[str] | None, typer.Option(metavar="SERIES/FILE", help="Only this patch and what it needs. Repeatable.")
    ] = None,
    plot: options.Plot = None,
    python: options.Python = None,
    source: options.Source = None,
    git: options.GitUrl = None,
    json: options.Json = False,
) -> None:
    """Time stock and patched side by side, on a GPU.

    Exits 1 if the patches cost over 1% of time on average, 3% in one case, or 1% of peak memory.

    \b
    Examples:
      patchstack bench
      patchstack bench --upstream v2.3.1 --json --plot bench.png
    """
    from patchstack.cli import bench_plot
    from patchstack.commands.bench import bench
    from patchstack.upstream.sources import Choice

    stack = options.stack(context)
    if plot:
        bench_plot.check(plot)
    with output.progress():
        report = bench(stack, upstream, Choice(source, git), python, patch)
    if json:
        output.emit_json({"ok": not report.problems, **vars(report)})
    else:
        _show(report)
    if plot:
        bench_plot.draw(report, plot)
    if report.problems:
        raise CheckFailed(
            "; ".join(report.problems), "If stock against stock is as far from 1, run again on an idle machine."
        )


def _show(report: "BenchReport") -> None:
    rows = [
        [case.name, *(f"{n:.3f}" for n in (case.stock_ms, case.patched_ms, case.ratio, case.noise, case.memory_ratio))]
        for case in report.cases
    ]
    rows.append(["geometric mean", "", "", f"{report.ratio:.3f}", f"{report.noise:.3f}", ""])
    output.table(["case", "stock ms", "patched ms", "patched/stock", "stock/stock", "memory"], rows)
    if report.fast:
        rows = [
            [case.name, *(f"{n:.3f}" for n in (case.fast_ms, case.ratio, case.memory_ratio))] for case in report.fast
        ]
        output.table(["with the fast path", "ms", "fast/stock", "memory"], rows)
    output.say(f"{report.version} with {output.count(len(report.patches), 'patch')} on {report.environment}")
