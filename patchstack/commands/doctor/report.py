"""What `doctor` finds."""

from dataclasses import dataclass, field
from pathlib import Path

UNSAFE = ("fail", "wrong", "crashed")
SOUND = ("ok", "right")


@dataclass(frozen=True)
class Check:
    """A check is ok, warn or fail; a probe is right, wrong, crashed or skipped.

    `fix` is a shell command. An `advisory` probe is about something that the package does not use.
    """

    name: str
    state: str
    detail: str = ""
    fix: str = ""
    advisory: bool = False


@dataclass
class DoctorReport:
    python: str
    location: Path | None = None
    version: str | None = None
    missing: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    probes: list[Check] = field(default_factory=list)

    @property
    def faults(self) -> list[Check]:
        """What makes the install unsafe."""
        return [check for check in self.checks + self.probes if check.state in UNSAFE and not check.advisory]

    @property
    def doubts(self) -> list[Check]:
        """What is unknown, or only a warning."""
        return [check for check in self.checks + self.probes if check.state not in SOUND and check not in self.faults]
