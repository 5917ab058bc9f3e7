"""Draws the longest safe length against the batch size."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from patchstack.audit.model import Answer


def draw(answers: list[Answer], title: str, file: Path) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for mode, style in zip(dict.fromkeys(answer.mode for answer in answers), ("o-", "x--", "s:"), strict=False):
        known = [(answer, answer.longest_safe) for answer in answers if answer.mode == mode and answer.longest_safe]
        axes.plot([answer.batch for answer, _ in known], [length for _, length in known], style, label=mode)
    if unbounded := [answer for answer in answers if answer.longest_safe and not answer.report.first_bad]:
        points = [answer.batch for answer in unbounded], [answer.seqlen * 1.12 for answer in unbounded]
        axes.plot(*points, "k^", label="no limit found up to here")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_minor_locator(NullLocator())
    axes.set(xlabel="batch", ylabel="longest safe length (tokens)")
    axes.set_title(title, fontsize="medium", parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=150)
