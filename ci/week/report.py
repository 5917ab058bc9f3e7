"""The week in Markdown, for the job summary, the pull request and the tracking issue."""

from collections import Counter
from collections.abc import Mapping

from patchstack.forge.markdown import fenced, inline, table
from week.folder import Outcome, Plan


def changes(plan: Plan, stack: str) -> str:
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
            parts.append(f"To resolve this, run `patchstack {option}rebase --onto {result.commit}`.")
    return "\n\n".join([*parts, *map(inline, plan.notes)])


def checks(outcomes: Mapping[str, Outcome]) -> str:
    rows = [[inline(name), "passed" if outcome.ok else "**failed**"] for name, outcome in outcomes.items()]
    failures = [f"#### {inline(name)}\n\n{fenced(one.output)}" for name, one in outcomes.items() if not one.ok]
    return "\n\n".join([table(["check", "result"], rows), *failures]) if rows else ""


def whole(plan: Plan, outcomes: Mapping[str, Outcome], error: str, stack: str) -> str:
    return "\n\n".join(filter(None, [fenced(error) if error else "", changes(plan, stack), checks(outcomes)]))
