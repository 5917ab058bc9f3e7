"""A benchmark's report as a picture."""

from importlib.util import find_spec
from pathlib import Path

from patchstack.commands.bench import CASE_LIMIT, BenchReport
from patchstack.errors import PatchstackError


def check(path: Path) -> None:
    """Refuse now what would fail after minutes of measuring."""
    if path.suffix.lower() not in (".png", ".svg") or path.is_dir():
        raise PatchstackError(f"cannot draw into {path}", "Give --plot a file name that ends in .png or .svg.")
    if not find_spec("matplotlib"):
        raise PatchstackError("--plot needs matplotlib", "Run: pip install matplotlib")
    path.parent.mkdir(parents=True, exist_ok=True)


def draw(report: BenchReport, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = range(len(report.cases))
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(
            figsize=(13 if report.fast else 8, 1.5 + 0.26 * max(len(rows), len(report.fast))), layout="constrained"
        )
        # The fast path gets a panel of its own, or its scale would hide a cost of 1%.
        panels = figure.subplots(1, 2 if report.fast else 1, squeeze=False)[0]
        axes = panels[0]
        axes.axvline(1, color="black", linewidth=0.8)
        axes.plot([case.ratio for case in report.cases], rows, "o", label=f"patched (mean {report.ratio:.3f})")
        noise = [case.noise for case in report.cases]
        axes.plot(noise, rows, "x", color="grey", label=f"stock again (mean {report.noise:.3f})")
        axes.axvline(CASE_LIMIT, color="firebrick", linestyle="--", linewidth=0.8, label="limit")
        axes.set_yticks(rows, [case.name for case in report.cases])
        axes.invert_yaxis()
        axes.grid(axis="y", color="0.92")
        axes.set_xlabel("time as a multiple of stock's (lower is faster)")
        if report.fast:
            fast_rows, ratios = range(len(report.fast)), [case.ratio for case in report.fast]
            panels[1].set_yticks(fast_rows, [case.name for case in report.fast])
            panels[1].invert_yaxis()
            bars = panels[1].barh(fast_rows, ratios, color="seagreen", label="fast path")
            panels[1].bar_label(bars, fmt="%.2f", padding=2)
            panels[1].axvline(1, color="black", linewidth=0.8)
            panels[1].set_xlabel("the fast path's time as a multiple of stock's")
        figure.suptitle(f"{report.version} on {report.environment}")
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=130)
