"""What became of a test, whichever program ran it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

SECONDS_PER_TEST = 1200
DETAIL_CHARACTERS = 4000

FAILURES = ("failed", "crashed")


@dataclass(frozen=True)
class Outcome:
    """`state` is passed, failed, crashed, skipped, deselected, or error: the test did not get to run its check."""

    id: str
    state: str
    seconds: float = 0
    detail: str = ""

    @property
    def reason(self) -> str:
        """The line of `detail` that says the most."""
        raised = re.search(r"(?m)^E +(\S.*)", self.detail)
        return raised[1] if raised else self.detail.strip().partition("\n")[0]


def all_pass(outcomes: Sequence[Outcome]) -> bool:
    """Whether some test passed and none went wrong."""
    states = {outcome.state for outcome in outcomes}
    return "passed" in states and states <= {"passed", "skipped", "deselected"}
