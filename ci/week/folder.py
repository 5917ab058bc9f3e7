"""What the steps hand to each other. In a workflow they run on different machines, and this travels as artifacts."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from patchstack.commands.rebase import Result
from patchstack.errors import PatchstackError
from patchstack.stack import store
from patchstack.stack.model import Stack

FORMAT = 1


class Plan(msgspec.Struct):
    """`before` holds the SHA-256 that each changed file of the stack had, or None for a new one."""

    format: int = FORMAT
    git: str | None = None
    model: str | None = None
    pinned: list[str] = []
    rebase: Result | None = None
    before: dict[str, str | None] = {}
    checks: list[str] = []
    gpu_checks: list[str] = []
    notes: list[str] = []
    status: str = ""
    error: str = ""


class Outcome(msgspec.Struct):
    ok: bool
    output: str


def sha256(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def project(self) -> Path:
        """Holds plan.json and the rebased copy of patches/."""
        return self.path / "plan"

    def check(self, name: str) -> Path:
        """Holds a check's outcome, reports and wheel."""
        return self.path / "checks" / name

    def stack(self) -> Stack:
        return store.load(self.project / store.FOLDER)

    def write_plan(self, plan: Plan) -> None:
        (self.project / "plan.json").write_bytes(msgspec.json.format(msgspec.json.encode(plan)))

    def plan(self) -> Plan:
        try:
            plan = msgspec.json.decode((self.project / "plan.json").read_bytes(), type=Plan)
        except (OSError, msgspec.DecodeError):
            plan = None
        if not plan or plan.format != FORMAT:
            raise PatchstackError(f"{self.project} holds no plan: that step did not finish", "Run: ci/weekly plan")
        return plan

    def digest(self) -> str:
        """Stands for the plan and its stack, which pass by jobs that run upstream's code."""
        files = {**self.stack().files, "/plan": (self.project / "plan.json").read_bytes()}
        return hashlib.sha256(ascii(sorted(files.items())).encode()).hexdigest()

    def write_outcome(self, name: str, outcome: Outcome) -> None:
        (self.check(name) / "outcome.json").write_bytes(msgspec.json.encode(outcome))

    def outcome(self, name: str) -> Outcome:
        try:
            return msgspec.json.decode((self.check(name) / "outcome.json").read_bytes(), type=Outcome)
        except (OSError, msgspec.DecodeError):
            return Outcome(False, "This check did not finish.")
