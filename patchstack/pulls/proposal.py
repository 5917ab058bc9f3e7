"""What a branch's pull request says: its patches' messages, and what was measured for these very patches."""

import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any

from patchstack.forge import body, markdown
from patchstack.forge.body import Proposal
from patchstack.forge.markdown import BODY_LIMIT, clipped
from patchstack.pulls.parts import Branch, By, Part, title
from patchstack.python import runner
from patchstack.stack import upstreaming
from patchstack.stack.manifest import TestSettings
from patchstack.stack.model import Patch, Stack
from patchstack.state import records


def patch_key(patch: Patch) -> str:
    """What the `keys` of this patch start with."""
    return f"{body.digest(patch.name)}."


def keys(patch: Patch, paths: Iterable[str]) -> list[str]:
    """Short names for these files of a patch. They tie a pull request to its content, whatever its branch is called."""
    return [patch_key(patch) + body.digest(path) for path in sorted(paths) or [""]]


def propose(stack: Stack, branch: Branch, by: By) -> Proposal:
    own = branch.own
    several = len(own) > 1
    sections, measured = [], False
    for part in own:
        subject, _, message = upstreaming.public(part.variant.meta).message.partition("\n\n")
        if several:
            sections.append(f"### {markdown.inline(subject)}")
        sections.append(markdown.prose(clipped(message, BODY_LIMIT // 2)))
        if part.divided:
            sections.append(f"This is the part for {markdown.inline(', '.join(part.sources))}. It stands alone.")
        sections.append(_how_to_see(stack.manifest.test, part))
        sections.append(proof := _proof(part))
        measured |= bool(proof)
    if shared := sorted({path for part in branch.parts if part not in own for path in part.change}):
        sections.append(f"The tests use {markdown.inline(', '.join(shared))}, which a commit of its own adds.")
    sections.append(timings := _timings(branch))
    number = (stack.manifest.upstream.issues or {}).get(own[0].patch.series)
    sections.append(issue := f"Part of #{number}." if number else "")
    source = [(upstreaming.public(p.variant.meta).message, p.variant.diff.fingerprint) for p in branch.parts]
    covered = [key for part in own for key in keys(part.patch, part.change)]
    return Proposal(
        title(own),
        "\n\n".join(filter(None, sections)),
        by,
        covered,
        body.digest(ascii((source, covered, issue))),
        measured or bool(timings),
    )


def _how_to_see(settings: TestSettings, part: Part) -> str:
    if not (files := runner.test_files(settings, part.change)):
        reasons = part.patch.trailers("Test-Exempt")
        return f"It has no test: {markdown.inline(' '.join(reasons))}" if reasons else ""
    if settings.command:
        return f"To see it, run the tests in {markdown.inline(', '.join(files))} with and without the change."
    command = shlex.join(["python", "-m", "pytest", *files])
    return f"To see it, run this with and without the change:\n\n{markdown.fenced(command)}"


def _tally(states: Iterable[str | None]) -> str:
    counts = Counter(state for state in states if state not in (None, "deselected"))
    return ", ".join(f"{count} {state}" for state, count in sorted(counts.items()))


def _proof(part: Part) -> str:
    rows: dict[tuple[str, str], tuple[str, str]] = {}
    for record in records.load("test", part.variant.diff.fingerprint):
        tests = [test for test in record["tests"] if test["id"].partition("::")[0] in part.change]
        if all(test["with_fix"] in ("skipped", "deselected") for test in tests):
            continue
        # `--prove` takes out the whole patch, which says nothing about one part of it.
        without = "" if part.divided else _tally(test["without_fix"] for test in tests)
        setting = record["version"], record["environment"]
        if without or setting not in rows:
            rows[setting] = _tally(test["with_fix"] for test in tests), without
    if not rows:
        return ""
    cells = [
        [*map(markdown.inline, setting), fixed, without or "not run"] for setting, (fixed, without) in rows.items()
    ]
    table = markdown.table(["Release", "Run on", "With this change", "Without it"], sorted(cells))
    return f"Its tests, run in our patched copy of the release:\n\n{table}"


def _timings(branch: Branch) -> str:
    """The runs of `bench` with the branch's patches as they are now, and with no other that could change a time."""
    if any(part.divided for part in branch.own):
        return ""
    names = {patch.name for patch in branch.own_patches}
    helpers = {patch.name for patch in branch.patches} - names
    first, *others = (records.load("bench", part.variant.diff.fingerprint) for part in branch.own)
    shared = [r for r in first if set(r["patches"]) - helpers == names and all(r in found for found in others)]
    return "\n\n".join(map(_timing, shared))


def _timing(record: dict[str, Any]) -> str:
    rows = [
        [markdown.inline(case["name"]), f"{case['stock_ms']:.3f}", f"{case['patched_ms']:.3f}", f"{case['ratio']:.3f}"]
        for case in record["cases"]
    ]
    summary = (
        f"Time on {markdown.inline(record['environment'])}, with only this change applied"
        f" to {markdown.inline(record['version'])}: {record['ratio']:.3f} of stock, as a geometric mean."
        f" Stock against itself: {record['noise']:.3f}."
    )
    table = markdown.table(["Case", "Stock (ms)", "Patched (ms)", "Ratio"], rows)
    problems = map(markdown.inline, record["problems"])
    return "\n\n".join([summary, *problems, f"<details><summary>Each case</summary>\n\n{table}\n\n</details>"])
