"""What `install` shows before it changes anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name


def key(project: str) -> str:
    """One spelling for mamba_ssm and Mamba-SSM."""
    return canonicalize_name(project)


@dataclass(frozen=True)
class Step:
    """One project's part in a plan. `old` is the version that is there, and `new` the one that will be."""

    action: Literal["add", "replace", "remove", "restore", "leave", "edit"]
    name: str
    role: Literal["foundation", "dependency", "patched", "guard", "project"]
    old: str | None
    new: str | None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class InstallPlan:
    python: str
    site: Path
    steps: list[Step]

    @property
    def changes(self) -> list[Step]:
        return [step for step in self.steps if step.action != "leave"]

    @property
    def missing(self) -> dict[str, str]:
        """The version of each dependency to add."""
        return {step.name: step.new for step in self.changes if step.role == "dependency" and step.new}
