"""`patchstack audit --model`."""

from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from patchstack.cli import output
from patchstack.cli.audit import verdict
from patchstack.errors import PatchstackError

if TYPE_CHECKING:
    from patchstack.audit import Report
    from patchstack.audit.model import Answer

_PLOTTED_BATCHES = (1, 4, 16, 64)


def audit_model(
    config: Path,
    batch: int | None,
    seqlen: int | None,
    upstream: str | None,
    stock: bool,
    tree: Path | None,
    plot: Path | None,
    json: bool,
) -> bool:
    """Returns whether an error was found."""
    if tree and (upstream or stock):
        raise PatchstackError("--tree takes the place of --upstream and --stock", "Leave out one or the other.")
    for path in filter(None, (config, tree, plot and plot.parent)):
        path.stat()
    if plot:
        _check_plot(plot, seqlen)

    from patchstack.audit import Report
    from patchstack.audit.model import Model
    from patchstack.commands.audit_model import release
    from patchstack.stack import store

    batch = batch or 1
    with output.progress():
        stack = store.load()
        model = Model(stack, config)
        with nullcontext((str(tree), tree.resolve())) if tree else release(stack, upstream, stock) as (name, folder):
            every = model.answers(folder, sorted({batch, *(_PLOTTED_BATCHES if plot else ())}), seqlen)
    every = [replace(answer, report=_relative(answer.report, folder)) for answer in every]
    answers = [answer for answer in every if answer.batch == batch]
    reports = [answer.report for answer in answers]
    whole = Report(
        list({(f.kind, f.kernel, f.file, f.line): f for report in reports for f in report.findings}.values()),
        list(dict.fromkeys(kernel for report in reports for kernel in report.kernels)),
        [*dict.fromkeys(gap for report in reports for gap in report.not_analysed), *model.uncovered],
        list(dict.fromkeys(remark for report in reports for remark in report.assumptions)),
        min((report.first_bad for report in reports if report.first_bad), default=None),
    )
    if json:
        described = {"model": model.description, "tree": name, "batch": batch, "seqlen": seqlen}
        modes = {answer.mode: _summary(answer) | vars(answer.report) for answer in answers}
        output.emit_json({**described, **vars(whole), "modes": modes, "answers": [_summary(each) for each in every]})
    else:
        output.say("\n".join([str(whole), "", f"{model.description}; on {name}", *map(_sentence, every)]))
    if plot:
        from patchstack.audit.plot import draw

        draw(every, f"{model.description}\n{name}", plot)
    return bool(whole.errors)


def _check_plot(plot: Path, seqlen: int | None) -> None:
    if seqlen:
        raise PatchstackError("--plot draws the longest safe lengths, so it takes no --seqlen", "Leave out --seqlen.")
    if plot.suffix.lower() not in (".png", ".svg"):
        raise PatchstackError(f"cannot draw {plot}", "End the name with .png or .svg.")
    if not find_spec("matplotlib"):
        raise PatchstackError("--plot needs matplotlib", "Run: pip install matplotlib")


def _relative(report: "Report", tree: Path) -> "Report":
    """Name files from the top of the tree, which may be gone by now."""
    top = f"{tree}/"
    return replace(
        report,
        findings=[replace(finding, file=finding.file.removeprefix(top)) for finding in report.findings],
        not_analysed=[replace(gap, subject=gap.subject.replace(top, "")) for gap in report.not_analysed],
    )


def _summary(answer: "Answer") -> dict[str, object]:
    return {key: value for key, value in vars(answer).items() if key != "report"} | {"safe": answer.report.safe}


def _sentence(answer: "Answer") -> str:
    result = f"{answer.seqlen:,} tokens: {verdict(answer.report)}"
    if answer.longest_safe is not None and answer.report.first_bad:
        result = f"the longest safe length is {answer.longest_safe:,}; at {result}"
    elif answer.longest_safe is not None:
        result = f"every length up to {result}"
    return f"{answer.mode}, batch {answer.batch}, {result}"
