"""Draws the longest safe length against the batch size, one panel for each tree."""

import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from patchstack.commands.audit_model import Answer

_STYLES = (("o-", 9), ("x--", -15), ("s:", 21))  # A mode's line, and how far above a point its label goes.


def draw(trees: dict[str, list[Answer]], title: str, file: Path) -> None:
    figure = Figure(figsize=(5.5 * len(trees), 4.8), layout="constrained")
    panels = figure.subplots(1, len(trees), sharey=True, squeeze=False)[0]
    for axes, (name, answers) in zip(panels, trees.items(), strict=True):
        _panel(axes, sorted(answers, key=lambda answer: answer.batch))
        axes.set_title(name, fontsize="medium", parse_math=False)
    panels[0].set_ylabel("longest safe length (tokens)")
    figure.suptitle(textwrap.fill(title, 65 * len(trees)), fontsize="medium", parse_math=False)
    figure.savefig(file, dpi=150)


def _panel(axes: Axes, answers: list[Answer]) -> None:
    labelled = set()
    for mode, (style, rise) in zip(dict.fromkeys(answer.mode for answer in answers), _STYLES, strict=False):
        known = [(answer, answer.longest_safe) for answer in answers if answer.mode == mode and answer.longest_safe]
        axes.plot([answer.batch for answer, _ in known], [length for _, length in known], style, label=mode)
        for answer, length in known:
            label = f"{length:,}" if answer.report.first_bad else f"\N{GREATER-THAN OR EQUAL TO} {length:,}"
            if (answer.batch, label) not in labelled:
                labelled.add((answer.batch, label))
                axes.annotate(label, (answer.batch, length), (0, rise), textcoords="offset points", ha="center", size=8)
    if unknown := sorted({answer.batch for answer in answers if answer.longest_safe is None}):
        note = f"not everything was analysed at batch {', '.join(map(str, unknown))}"
        axes.text(0.5, 0.5, note, transform=axes.transAxes, ha="center", size=8)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.set_xticks(sorted({answer.batch for answer in answers}))
    axes.margins(0.12)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_minor_locator(NullLocator())
    axes.set_xlabel("batch")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
