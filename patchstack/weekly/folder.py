"""What the steps hand to each other. In a workflow they run on different machines, and this travels as artifacts."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from patchstack.commands.rebase import RebaseResult
from patchstack.errors import PatchstackError
from patchstack.stack import manifest, store
from patchstack.stack.model import Stack

FORMAT = 1


class WeekPlan(msgspec.Struct):
    """One stack's week. `before` holds the SHA-256 that each changed file of the stack had, or None for a new one."""

    format: int = FORMAT
    git: str | None = None
    model: str | None = None
    extends: str = ""  # the stack from which this one was updated, in place of a rebase
    pinned: list[str] = []
    rebase: RebaseResult | None = None
    before: dict[str, str | None] = {}
    checks: list[str] = []
    gpu_checks: list[str] = []
    notes: list[str] = []
    status: str = ""
    error: str = ""

    def fail(self, error: PatchstackError) -> None:
        """Make the week red. The work that does not depend on what failed still goes on."""
        self.error = "\n\n".join(filter(None, [self.error, described(error)]))


class Outcome(msgspec.Struct):
    """`patch` would mend what the check has found."""

    ok: bool
    output: str
    patch: str = ""


def described(error: PatchstackError) -> str:
    return f"{error.problem}\n{error.hint}".strip()


def sha256(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


def stacks_in(top: Path) -> list[str]:
    """The names of the stacks in a patches/ folder. The main stack's is empty."""
    return [*([""] if (top / manifest.FILE).exists() else []), *store.names(top)]


@dataclass(frozen=True)
class Folder:
    """The week's folder, as the stack `name` uses it. All stacks share one."""

    path: Path
    name: str = ""

    @property
    def project(self) -> Path:
        """Holds each stack's plan, and the rebased copy of patches/."""
        return self.path / "plan"

    @property
    def _plan_file(self) -> Path:
        return self.project / f"{self.suffixed('plan')}.json"

    def suffixed(self, text: str) -> str:
        """A name that differs from stack to stack. The main stack has the plain one."""
        return f"{text}-{self.name}" if self.name else text

    def check_name(self, check: str) -> str:
        return f"{self.name}.{check}" if self.name else check

    def planned(self) -> list["Folder"]:
        """The stacks that have a plan. If none has, the main one, whose `plan` then says so."""
        every = (Folder(self.path, name) for name in stacks_in(self.project / store.FOLDER))
        return [folder for folder in every if folder._plan_file.exists()] or [Folder(self.path)]

    def check(self, name: str) -> Path:
        """Holds a check's outcome, reports and wheel."""
        return self.path / "checks" / name

    def stack(self) -> Stack:
        return store.load(store.folder_of(self.project / store.FOLDER, self.name))

    def write_plan(self, plan: WeekPlan) -> None:
        self._plan_file.write_bytes(msgspec.json.format(msgspec.json.encode(plan)))

    def plan(self) -> WeekPlan:
        try:
            plan = msgspec.json.decode(self._plan_file.read_bytes(), type=WeekPlan)
        except (OSError, msgspec.DecodeError):
            plan = None
        if not plan or plan.format != FORMAT:
            raise PatchstackError(f"{self.project} holds no plan: that step did not finish", "Run: ci/weekly plan")
        return plan

    def digest(self) -> str:
        """Stands for all plans and their stacks, which pass by jobs that run upstream's code."""
        files = [*(self.project / store.FOLDER).rglob("*"), *self.project.glob("plan*.json")]
        names = {str(path.relative_to(self.project)): path for path in files if path.is_file()}
        # A check on this machine may leave Python's caches.
        kept = [(name, path.read_bytes()) for name, path in sorted(names.items()) if "/__pycache__/" not in name]
        return hashlib.sha256(ascii(kept).encode()).hexdigest()

    def write_outcome(self, name: str, outcome: Outcome) -> None:
        (self.check(name) / "outcome.json").write_bytes(msgspec.json.encode(outcome))

    def outcome(self, name: str) -> Outcome:
        try:
            return msgspec.json.decode((self.check(name) / "outcome.json").read_bytes(), type=Outcome)
        except (OSError, msgspec.DecodeError):
            return Outcome(False, "This check did not finish.")
