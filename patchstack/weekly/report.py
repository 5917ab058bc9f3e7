"""The week in Markdown, for the job summary, the pull request and the tracking issue."""

from collections import Counter
from collections.abc import Mapping

from patchstack.forge.markdown import fenced, inline, table
from patchstack.weekly.folder import Outcome, WeekPlan

_SHOWN = 30_000  # characters of a patch; an issue holds 65,536 in all


def changes(plan: WeekPlan, stack: str) -> str:
    """What the plan does to the stack. Patches that are simply clean are only counted."""
    parts = [inline(f"Pinned: {', '.join(plan.pinned)}.")] if plan.pinned else []
    if result := plan.rebase:
        tally = ", ".join(f"{count} {state}" for state, count in Counter(p.state for p in result.patches).items())
        parts.append(inline(f"From {result.old_base} onto {result.onto}: {tally or 'no patch is left'}."))
        rows = [
            [inline(patch.name), patch.state, "<br>".join(map(inline, patch.remarks()))]
            for patch in result.patches
            if patch.state != "clean" or patch.restored
        ]
        parts += [table(["patch", "state", "details"], rows)] if rows else []
        if result.conflicts:
            option = f"--stack {stack} " if stack else ""
            command = "update" if plan.extends else f"rebase --onto {result.commit}"
            parts.append(f"To resolve this, run `patchstack {option}{command}`.")
    return "\n\n".join([*parts, *map(inline, plan.notes)])


def _patch(check: str, text: str) -> str:
    where = inline(f"The check {check} has written a patch that mends this. It is in the artifact check-{check}.")
    shown = f"<details><summary>The patch</summary>\n\n{fenced(text)}\n\n</details>" if len(text) <= _SHOWN else ""
    return f"{where} Review it, then add it with `patchstack import`.\n\n{shown}".strip()


def checks(outcomes: Mapping[str, Outcome]) -> str:
    rows = [[inline(name), "passed" if outcome.ok else "**failed**"] for name, outcome in outcomes.items()]
    failures = [f"#### {inline(name)}\n\n{fenced(one.output)}" for name, one in outcomes.items() if not one.ok]
    patches = [_patch(name, one.patch) for name, one in outcomes.items() if one.patch]
    return "\n\n".join([table(["check", "result"], rows), *failures, *patches]) if rows else ""


def whole(plan: WeekPlan, outcomes: Mapping[str, Outcome], error: str, stack: str) -> str:
    return "\n\n".join(filter(None, [fenced(error) if error else "", changes(plan, stack), checks(outcomes)]))
