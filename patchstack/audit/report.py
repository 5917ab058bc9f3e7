"""What an audit says. These values are public, and their fields are the keys of `audit --json`."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["offset-wrap", "grid-limit", "narrowing", "data-wrap"]
Key = tuple[Kind, str, str, int]


@dataclass(frozen=True)
class Finding:
    """One fault, at the line that causes it. A `narrowing` or a `data-wrap` is a warning; the others are errors."""

    kind: Kind
    kernel: str
    file: str
    line: int
    message: str
    source: str = ""
    program_id: tuple[int, int, int] | None = None
    value: int | None = None
    magnitude: float | None = None
    config: dict[str, str] = field(default_factory=dict, hash=False)

    @property
    def is_error(self) -> bool:
        return self.kind in ("offset-wrap", "grid-limit")

    @property
    def key(self) -> Key:
        return self.kind, self.kernel, self.file, self.line

    def __str__(self) -> str:
        level = "error" if self.is_error else "warning"
        lines = [f"{self.file}:{self.line}: {level}: {self.kind} in {self.kernel}", self.source, self.message]
        if self.config:
            lines.append("with autotune config " + ", ".join(f"{name}={value}" for name, value in self.config.items()))
        return "\n    ".join(filter(None, lines))


@dataclass(frozen=True)
class Remark:
    """Something about `subject` (a kernel, an operator, a line) that limits what the audit can say."""

    subject: str
    reason: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.reason}"


@dataclass
class Report:
    """The audit of one call. `first_bad` is set by a search, and the rest then describes that size."""

    findings: list[Finding] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    not_analysed: list[Remark] = field(default_factory=list)
    assumptions: list[Remark] = field(default_factory=list)
    first_bad: int | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_error]

    @property
    def safe(self) -> bool:
        """Whether kernels ran, all were analysed in full, and none has an error."""
        return bool(self.kernels) and not self.errors and not self.not_analysed

    def fails(self, strict: bool = False) -> bool:
        """Whether it has an error or, if `strict`, a warning or anything that is unknown."""
        return bool(self.errors) or (strict and (bool(self.findings) or not self.safe))

    @property
    def verdict(self) -> str:
        kernels, warnings = _count(len(self.kernels), "Triton kernel"), len(self.findings) - len(self.errors)
        warned = f", with {_count(warnings, 'warning')}" if warnings else ""
        if self.errors:
            faulty = len({finding.kernel for finding in self.errors})
            return f"UNSAFE, {_count(len(self.errors), 'error')} in {faulty} of {kernels}{warned}"
        if self.not_analysed:
            return f"UNKNOWN, no error in {kernels}{warned}, but not everything was analysed"
        return f"safe in the {kernels} covered{warned}"

    def __str__(self) -> str:
        parts = [str(finding) for finding in self.findings]
        for title, items in (
            ("Kernels covered", self.kernels),
            ("Assumed", self.assumptions),
            ("Not analysed", self.not_analysed),
        ):
            if items:
                parts.append("\n    ".join([f"{title} ({len(items)}):", *map(str, items)]))
        return "\n\n".join(parts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
