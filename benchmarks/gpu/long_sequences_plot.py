"""Plots memory against length, from what long_sequences.py wrote.

python benchmarks/gpu/long_sequences_plot.py benchmarks/results/long-sequences.jsonl docs/training/long-sequences.png
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

LINES = {
    "stock": ("stock, up to where its offsets wrap", {"color": "tab:red", "marker": "x", "markersize": 10}),
    "whole": ("patched, the whole row at once", {"color": "tab:gray", "marker": "o", "linestyle": "--"}),
    "pieces": ("patched, with use_pieces", {"color": "tab:blue", "marker": "o"}),
}


def main(results: Path, picture: Path) -> None:
    points: dict[str, dict[int, float]] = {how: {} for how in LINES}
    for result in map(json.loads, results.read_text().splitlines()):
        if case := re.fullmatch(r"Ultra, (\d+) tokens, (stock|whole|pieces)", result["case"]):
            points[case[2]][int(case[1])] = result["MiB"] / 1024
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for how, (label, style) in LINES.items():
        axes.plot(*zip(*sorted(points[how].items()), strict=True), label=label, **style)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(points["pieces"]), [f"{tokens:,}" for tokens in sorted(points["pieces"])], fontsize=8)
    axes.set(xlabel="tokens", ylabel="peak GiB beyond the inputs", ylim=(0, None))
    axes.set_title("One training step of a Nemotron 3 Ultra layer")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
