"""Audits a model from its config, through the driver that a stack keeps in `audit_model.py`.

The driver defines `read(config: dict) -> model`, which raises ValueError for a config that it cannot use, and
`using(tree: Path)`, a context in which that checkout is the one imported. A model has `description`, `modes` (names
to functions of `batch` and `seqlen`), `uncovered` (subjects to reasons) and `lengths(batch)`: where a search for the
longest safe length starts and ends.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchstack.audit.report import Remark, Report
from patchstack.audit.search import audit, find_from
from patchstack.audit.target import load_module
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack.model import Stack

DRIVER = "audit_model.py"


@dataclass(frozen=True)
class Answer:
    """For one mode and batch: the audit of `seqlen`, which in a search is the first bad length or the last tried."""

    mode: str
    batch: int
    seqlen: int
    report: Report
    longest_safe: int | None = None  # Set by a search in which every kernel was analysed.


class Model:
    def __init__(self, stack: Stack, config: Path) -> None:
        if not (stack.root / DRIVER).is_file():
            raise PatchstackError(
                f"the stack in {stack.root} has no {DRIVER}, so it does not know what a model is",
                "Audit a function instead: patchstack audit FILE.py:FUNCTION",
            )
        self._driver = load_module(stack.root / DRIVER)
        try:
            self._model = self._driver.read(_read_json(config))
        except ValueError as error:
            raise PatchstackError(
                f"{config}: {error}", "Give --model the config.json that came with the model."
            ) from None
        self.description: str = self._model.description
        self.uncovered = [Remark(*pair) for pair in self._model.uncovered.items()]

    def answers(self, tree: Path, batches: list[int], seqlen: int | None) -> list[Answer]:
        """With no `seqlen`, search for the longest safe one."""
        with self._driver.using(tree):
            return [self._answer(mode, batch, seqlen) for batch in batches for mode in self._model.modes]

    def _answer(self, mode: str, batch: int, seqlen: int | None) -> Answer:
        log.info("Auditing %s at batch %d", mode, batch)
        run = self._model.modes[mode]
        if seqlen:
            return Answer(mode, batch, seqlen, audit(run, batch=batch, seqlen=seqlen))
        start, end = self._model.lengths(batch)
        report = find_from(start, run, "seqlen", 1, end, {"batch": batch})
        longest = report.first_bad - 1 if report.first_bad else end
        return Answer(mode, batch, report.first_bad or end, report, None if report.not_analysed else longest)


def _read_json(file: Path) -> dict[str, Any]:
    config = json.loads((file / "config.json" if file.is_dir() else file).read_bytes())
    if not isinstance(config, dict):
        raise ValueError("it does not hold a JSON object")
    return config
