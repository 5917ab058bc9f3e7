"""`patchstack audit --model`."""

import textwrap
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from patchstack.audit import Finding, Report
from patchstack.cli import output
from patchstack.cli.audit_options import AboutModel, Wanted
from patchstack.commands.audit_model import Answer, Model, release
from patchstack.errors import PatchstackError
from patchstack.stack import store

_PLOTTED_BATCHES = (1, 4, 16, 64)


def audit_model(stack_name: str, config: Path, asked: AboutModel, wanted: Wanted) -> bool:
    """Returns whether the audit failed."""
    _check(asked)
    batch, run_as = asked.batch or 1, {"tp": asked.tp, "cp": asked.cp, "packed": asked.packed}
    batches = sorted({batch, *_PLOTTED_BATCHES}) if asked.plot else []
    with output.progress():
        stack = store.load(store.find(stack_name))
        model = Model(stack, config, {name: value for name, value in run_as.items() if value})
        given = nullcontext((str(asked.tree), asked.tree.resolve())) if asked.tree else None
        with given or release(stack, asked.upstream, asked.stock) as (name, folder), model.on(folder):
            answers, uncovered = model.answers(batch, asked.seqlen), model.uncovered
            every = sorted([*answers, *model.edges([b for b in batches if b != batch])], key=lambda a: a.batch)
            fix = wanted.fix and model.fix(folder, answers, wanted.fix, wanted.any_layout is not False)
        trees = {name: every}
        if asked.plot and not asked.tree:
            with release(stack, asked.upstream, not asked.stock) as (other, beside), model.on(beside):
                trees[other] = model.edges(batches)
    answers = [replace(answer, report=_relative(answer.report, folder)) for answer in answers]
    whole = _merged([answer.report for answer in answers])
    whole.not_analysed += uncovered
    if fix:
        fix.mended, fix.left = _from(folder, fix.mended), _from(folder, fix.left)
    if wanted.json:
        described = {"model": model.description, "tree": name, "batch": batch, "seqlen": asked.seqlen}
        modes = {answer.mode: _summary(answer) | vars(answer.report) for answer in answers}
        results = {"modes": modes, "answers": [_summary(each) for each in every], "fix": fix}
        output.emit_json({**described, **vars(whole), **results})
    else:
        output.say("\n".join([str(whole), "", f"{model.description}; on {name}", *map(_sentence, every)]))
        if fix:
            output.say(f"\n{fix}")
    if asked.plot:
        from patchstack.cli.audit_plot import draw

        draw(trees if asked.stock else dict(reversed(trees.items())), model.description, asked.plot)
    return any(answer.report.fails(wanted.strict) for answer in answers)


def _check(asked: AboutModel) -> None:
    if asked.tree and (asked.upstream or asked.stock):
        raise PatchstackError("--tree takes the place of --upstream and --stock", "Leave out one or the other.")
    for path in filter(None, (asked.model, asked.tree, asked.plot and asked.plot.parent)):
        path.stat()
    if not asked.plot:
        return
    if asked.seqlen:
        raise PatchstackError("--plot draws the longest safe lengths, so it takes no --seqlen", "Leave out --seqlen.")
    if asked.plot.suffix.lower() not in (".png", ".svg"):
        raise PatchstackError(f"cannot draw {asked.plot}", "End the name with .png or .svg.")
    if not find_spec("matplotlib"):
        raise PatchstackError("--plot needs matplotlib", "Run: pip install matplotlib")


def _merged(reports: list[Report]) -> Report:
    return Report(
        list({finding.key: finding for report in reports for finding in report.findings}.values()),
        list(dict.fromkeys(kernel for report in reports for kernel in report.kernels)),
        list(dict.fromkeys(gap for report in reports for gap in report.not_analysed)),
        list(dict.fromkeys(remark for report in reports for remark in report.assumptions)),
        min((report.first_bad for report in reports if report.first_bad), default=None),
    )


def _relative(report: Report, tree: Path) -> Report:
    gaps = [replace(gap, subject=gap.subject.replace(f"{tree}/", "")) for gap in report.not_analysed]
    return replace(report, findings=_from(tree, report.findings), not_analysed=gaps)


def _from(tree: Path, findings: list[Finding]) -> list[Finding]:
    """Name files from the top of the tree, which may be gone by now."""
    return [replace(finding, file=finding.file.removeprefix(f"{tree}/")) for finding in findings]


def _summary(answer: Answer) -> dict[str, object]:
    return {key: value for key, value in vars(answer).items() if key != "report"} | {"safe": answer.report.safe}


def _sentence(answer: Answer) -> str:
    result = f"{answer.seqlen:,} tokens: {answer.report.verdict}"
    if answer.longest_safe is not None and answer.report.first_bad:
        result = f"the longest safe length is {answer.longest_safe:,}; at {result}"
    elif answer.longest_safe is not None:
        result = f"every length up to {result}"
    if not answer.every_config:
        result += " (two autotune configs a kernel)"
    if answer.damage:
        result += "\n" + textwrap.fill(answer.damage.text, 116, initial_indent="    ", subsequent_indent="    ")
    return f"{answer.mode}, batch {answer.batch}, {result}"
