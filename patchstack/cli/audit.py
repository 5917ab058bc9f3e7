import atexit
import gc
import os
import re
import sys
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import typer

from patchstack.cli import output
from patchstack.cli.audit_options import AboutFunction, AboutModel, Wanted, grouped
from patchstack.errors import CheckFailed, PatchstackError

_INTEGER = r"\s*(-?\d+(?:[_,]\d+)*)\s*"


@grouped
def command(context: typer.Context, function: AboutFunction, model: AboutModel, wanted: Wanted) -> None:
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
    if (function.target is None) == (model.model is None):
        raise PatchstackError("name one thing to audit", "Give either FILE.py:FUNCTION or --model CONFIG.json.")
    unused, other = (function, "FILE.py:FUNCTION") if model.model else (model, "--model")
    if stray := [name for name, value in vars(unused).items() if value]:
        raise PatchstackError(f"--{stray[0]} goes only with {other}", "See patchstack audit --help.")
    if wanted.any_layout is not None and not wanted.fix:
        raise PatchstackError("--any-layout and --these-layouts go only with --fix", "Add --fix FILE.")
    if (fix := wanted.fix) and (fix.is_dir() or fix.suffix == ".py" or not fix.parent.is_dir()):
        raise PatchstackError(
            f"cannot write a patch to {fix}", "Give --fix a name such as wraps.patch, in a folder that exists."
        )
    for needed in ("torch", "triton", "numpy"):
        if not find_spec(needed):
            raise PatchstackError(f"the audit needs {needed}", "Run: pip install torch triton einops numpy")
    os.environ.pop("TRITON_INTERPRET", None)  # Kernels are read here, never run.
    _import_quickly()

    from patchstack.audit import item_returns, limited
    from patchstack.audit.budget import Budget
    from patchstack.audit.host.reads import parse_items
    from patchstack.cli.audit_model import audit_model

    items = parse_items("--item", wanted.item or [])
    with limited(wanted.budget or Budget.seconds, wanted.memory or Budget.mebibytes), item_returns(items):
        failed = (
            audit_model(context.obj, model.model, model, wanted) if model.model else _audit_function(function, wanted)
        )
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


def _audit_function(asked: AboutFunction, wanted: Wanted) -> bool:
    file, _, name = (asked.target or "").rpartition(":")
    if not file or not name.isidentifier():
        raise PatchstackError(f"{asked.target!r} does not name a function", "Write it as FILE.py:FUNCTION.")
    if not Path(file).is_file():
        raise PatchstackError(f"{file}: no such file", "Name what to audit as FILE.py:FUNCTION.")
    sizes = {key: value for key, (value,) in (_parse("--set", "NAME=INT", text) for text in asked.set or [])}
    key, ends = _parse("--find", "NAME=LO:HI", asked.find) if asked.find is not None else ("", [])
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
        output.say(f"{report}\n\nThe first {key} that fails is {report.first_bad:,}: {report.verdict}")
    else:
        scope = f"{key} from {ends[0]:,} to {ends[1]:,}" if key else name
        output.say(f"{report}\n\n{scope}: {report.verdict}")
    if fix and not wanted.json:
        output.say(f"\n{fix}")
    return report.fails(wanted.strict)


def _parse(flag: str, form: str, text: str) -> tuple[str, list[int]]:
    match = re.fullmatch(r"\s*(\w+)\s*=" + ":".join([_INTEGER] * (form.count(":") + 1)), text)
    if not match:
        raise PatchstackError(f"{flag} {text!r} is not {form}", f"Write it as {flag} {form}, with whole numbers.")
    return match[1], [int(number.replace(",", "")) for number in match.groups()[1:]]
