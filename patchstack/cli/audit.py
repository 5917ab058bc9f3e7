import atexit
import gc
import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from patchstack.cli import options, output
from patchstack.errors import CheckFailed, PatchstackError

if TYPE_CHECKING:
    from patchstack.audit import Report

_INTEGER = r"\s*(-?\d+(?:[_,]\d+)*)\s*"


@dataclass(frozen=True)
class Wanted:
    """What is asked of the result, whatever is audited."""

    json: bool
    strict: bool
    fix: Path | None
    any_layout: bool | None


def command(
    target: Annotated[str | None, typer.Argument(metavar="[FILE.py:FUNCTION]", show_default=False)] = None,
    set_: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=INT", help="An argument of the function. Repeatable.")
    ] = None,
    find: Annotated[
        str | None, typer.Option(metavar="NAME=LO:HI", help="Search for the first value of an argument that fails.")
    ] = None,
    model: Annotated[Path | None, typer.Option(metavar="CONFIG.json", help="Audit this model instead.")] = None,
    batch: Annotated[int | None, typer.Option(metavar="N", min=1, help="The model's batch size. Default: 1.")] = None,
    seqlen: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The model's length. Default: find the longest safe one.")
    ] = None,
    tp: Annotated[int | None, typer.Option(metavar="N", min=1, help="The model's tensor-parallel ranks.")] = None,
    cp: Annotated[int | None, typer.Option(metavar="N", min=1, help="The model's context-parallel ranks.")] = None,
    packed: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How many sequences are packed into each row of the batch.")
    ] = None,
    upstream: options.Upstream = None,
    stock: Annotated[bool, typer.Option("--stock", help="Audit the model on upstream without the patches.")] = False,
    tree: Annotated[Path | None, typer.Option(metavar="DIR", help="Audit the model on this checkout.")] = None,
    plot: options.Plot = None,
    fix: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a patch that mends the wraps.")] = None,
    any_layout: Annotated[
        bool | None,
        typer.Option(
            "--any-layout/--these-layouts",
            help="Whether --fix also widens offsets that only other strides would wrap. Default: for a model, it does.",
            show_default=False,
        ),
    ] = None,
    item: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE:LINE=N", help="What the host gets when it reads a tensor there. Repeatable."),
    ] = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0.1, help="Processor time for each kernel. Default: 45.")
    ] = None,
    memory: Annotated[
        int | None, typer.Option(metavar="MIB", min=1, help="Memory for each kernel. Default: 2048.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on a warning or on UNKNOWN too.")] = False,
    json: options.Json = False,
) -> None:
    """Find 32-bit overflows in Triton kernels, without a GPU.

    FUNCTION makes its tensors on the `meta` device and calls any Triton code. Exits 1 on an offset-wrap or a
    grid-limit; a narrowing and a data-wrap are warnings. What could not be analysed is listed, and is never called
    safe. To audit a whole library through its tests, run `pytest --triton-audit`.

    \b
    Examples:
      patchstack audit train_step.py:run --set batch=4 --set seqlen=40960
      patchstack audit train_step.py:run --set batch=1 --find seqlen=1:4194304 --fix wraps.patch
      patchstack audit --model config.json --batch 4 --seqlen 40960 --stock
      patchstack audit --model config.json --stock --plot lengths.png
    """
    for_function = {"--set": set_, "--find": find}
    for_model = {"--batch": batch, "--seqlen": seqlen, "--upstream": upstream, "--stock": stock, "--tree": tree}
    run_as = {name: value for name, value in {"tp": tp, "cp": cp, "packed": packed}.items() if value}
    for_model |= {f"--{name}": value for name, value in run_as.items()}
    if (target is None) == (model is None):
        raise PatchstackError("name one thing to audit", "Give either FILE.py:FUNCTION or --model CONFIG.json.")
    for flag, value in (for_function if model else for_model | {"--plot": plot}).items():
        if value:
            raise PatchstackError(
                f"{flag} goes only with {'FILE.py:FUNCTION' if model else '--model'}", "See patchstack audit --help."
            )
    if any_layout is not None and not fix:
        raise PatchstackError("--any-layout and --these-layouts go only with --fix", "Add --fix FILE.")
    if fix and (fix.is_dir() or fix.suffix == ".py" or not fix.parent.is_dir()):
        raise PatchstackError(
            f"cannot write a patch to {fix}", "Give --fix a name such as wraps.patch, in a folder that exists."
        )
    for needed in ("torch", "triton"):
        if not find_spec(needed):
            raise PatchstackError(f"the audit needs {needed}", "Run: pip install torch triton einops numpy")
    os.environ.pop("TRITON_INTERPRET", None)  # Kernels are read here, never run.
    _import_quickly()

    from patchstack.audit import item_returns, limited
    from patchstack.audit.budget import Budget
    from patchstack.audit.host.reads import parse_items
    from patchstack.cli.audit_model import Question, audit_model

    wanted = Wanted(json, strict, fix, any_layout)
    with limited(budget or Budget.seconds, memory or Budget.mebibytes), item_returns(parse_items("--item", item or [])):
        if model:
            failed = audit_model(Question(model, run_as, batch or 1, seqlen, upstream, stock, tree, plot), wanted)
        else:
            failed = _audit_function(target or "", set_ or [], find, wanted)
    if failed:
        raise typer.Exit(CheckFailed.exit_code)


def _import_quickly() -> None:
    """torch makes millions of lasting objects, which the collector would walk again and again, and at exit."""
    if "patchstack.audit" not in sys.modules:
        gc.disable()
        import_module("patchstack.audit")
        gc.freeze()
        gc.enable()
        if not sys.modules["triton"].__version__.startswith("3.6."):  # 3.9 prints each object left at exit as a leak.
            atexit.unregister(gc.freeze)
            atexit.register(gc.unfreeze)


def _audit_function(target: str, settings: list[str], search: str | None, wanted: Wanted) -> bool:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise PatchstackError(f"{target!r} does not name a function", "Write it as FILE.py:FUNCTION.")
    if not Path(file).is_file():
        raise PatchstackError(f"{file}: no such file", "Name what to audit as FILE.py:FUNCTION.")
    sizes = {key: value for key, (value,) in (_parse("--set", "NAME=INT", text) for text in settings)}
    key, ends = _parse("--find", "NAME=LO:HI", search) if search is not None else ("", [])
    if key in sizes:
        raise PatchstackError(f"{key} is given to both --set and --find", f"Leave out --set {key}={sizes[key]}.")

    from patchstack.audit.fix import mend
    from patchstack.audit.host.record import record
    from patchstack.audit.search import Search, doublings, report_on
    from patchstack.audit.target import loaded_function

    given = [*sizes, key] if key else sizes
    with output.progress(), redirect_stdout(sys.stderr), loaded_function(Path(file), name, given) as function:
        if key:
            searched = Search(function, key, sizes)
            report = searched.first_failure(ends[0], ends[0], ends[1])
            first = ends[1] if report.first_bad is None else report.first_bad
            launches = searched.launches(doublings(first, ends[1])) if wanted.fix else []
        else:
            recorded = record(function, sizes)
            report, launches = report_on(recorded), recorded.launches
        fix = wanted.fix and mend(launches, wanted.fix, bool(wanted.any_layout))
    if wanted.json:
        output.emit_json({"safe": report.safe, **vars(report), **({"fix": fix} if fix else {})})
    elif report.first_bad is not None:
        output.say(f"{report}\n\nThe first {key} that fails is {report.first_bad:,}: {verdict(report)}")
    else:
        scope = f"{key} from {ends[0]:,} to {ends[1]:,}" if key else name
        output.say(f"{report}\n\n{scope}: {verdict(report)}")
    if fix and not wanted.json:
        output.say(f"\n{fix}")
    return report.fails(wanted.strict)


def _parse(flag: str, form: str, text: str) -> tuple[str, list[int]]:
    match = re.fullmatch(r"\s*(\w+)\s*=" + ":".join([_INTEGER] * (form.count(":") + 1)), text)
    if not match:
        raise PatchstackError(f"{flag} {text!r} is not {form}", f"Write it as {flag} {form}, with whole numbers.")
    return match[1], [int(number.replace(",", "")) for number in match.groups()[1:]]


def verdict(report: "Report") -> str:
    kernels = output.count(len(report.kernels), "Triton kernel")
    warnings = len(report.findings) - len(report.errors)
    warned = f", with {output.count(warnings, 'warning')}" if warnings else ""
    if report.errors:
        faulty = len({finding.kernel for finding in report.errors})
        return f"UNSAFE, {output.count(len(report.errors), 'error')} in {faulty} of {kernels}{warned}"
    if report.not_analysed:
        return f"UNKNOWN, no error in {kernels}{warned}, but not everything was analysed"
    return f"safe in the {kernels} covered{warned}"
