"""`audit --model`: audits a model from its config, through the driver that a stack keeps in `audit_model.py`.

docs/reference/formats.md says what a driver defines.
"""

import json
import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from patchstack.audit.fix import Fix, mend
from patchstack.audit.host.record import record
from patchstack.audit.report import Remark, Report
from patchstack.audit.sampling import thinned
from patchstack.audit.search import Search, doublings
from patchstack.audit.target import load_module
from patchstack.commands.audit_damage import Damage, damage_in
from patchstack.engine.replay import replaying
from patchstack.errors import PatchstackError
from patchstack.progress import log
from patchstack.stack.model import Stack
from patchstack.upstream import pins

DRIVER = "audit_model.py"


@dataclass(frozen=True)
class Answer:
    """For one mode and batch: the audit of `seqlen`, which in a search is the first bad length or the last tried."""

    mode: str
    batch: int
    seqlen: int
    report: Report
    longest_safe: int | None = None  # Set by a search in which every kernel was analysed.
    damage: Damage | None = None
    every_config: bool = True


class Model:
    def __init__(self, stack: Stack, config: Path, options: dict[str, int]) -> None:
        """`options` are those of --tp, --cp and --packed that were given."""
        if not (driver := stack.hook(DRIVER)):
            raise PatchstackError(
                f"the stack in {stack.root} has no hooks/{DRIVER}, so it does not know what a model is",
                "Audit a function instead: patchstack audit FILE.py:FUNCTION",
            )
        self._driver = load_module(driver)
        try:
            self._model = self._driver.read(_read_json(config), **options)
        except TypeError as error:
            raise PatchstackError(f"{driver}: {error}", "Leave that option out.") from None
        except ValueError as error:
            hint = "Give --model the config.json that came with the model, or add to it what it lacks."
            raise PatchstackError(f"{config}: {error}", hint) from None
        self.description: str = self._model.description

    @contextmanager
    def on(self, tree: Path) -> Iterator[None]:
        """Within this, the model runs that checkout's code."""
        with self._driver.using(tree):
            yield

    @property
    def uncovered(self) -> list[Remark]:
        return [Remark(*pair) for pair in self._model.uncovered.items()]

    def answers(self, batch: int, seqlen: int | None) -> list[Answer]:
        """With no `seqlen`, search for the longest safe one."""
        return [self._answer(mode, batch, seqlen, every_config=True) for mode in self._model.modes]

    def edges(self, batches: list[int]) -> list[Answer]:
        """The longest safe lengths, found faster: with each kernel's smallest and largest autotune config."""
        _searches[:] = [
            partial(self._answer, mode, batch, None, every_config=False)
            for batch in batches
            for mode in self._model.modes
        ]
        workers = min(len(os.sched_getaffinity(0)), len(batches))
        if workers < 2:
            return list(map(_search, range(len(_searches))))
        with multiprocessing.get_context("fork").Pool(workers) as pool:
            return pool.map(_search, range(len(_searches)), chunksize=len(self._model.modes))

    def _answer(self, mode: str, batch: int, seqlen: int | None, every_config: bool) -> Answer:
        log.info("Auditing %s at batch %d", mode, batch)
        search = Search(self._model.modes[mode], "seqlen", {"batch": batch}, every_config)
        longest, (start, end) = None, self._model.lengths(batch)
        report = search.report(seqlen) if seqlen else search.first_failure(1, start, end)
        report.not_analysed += [Remark(*pair) for pair in getattr(self._model, "not_analysed", {}).items()]
        if not seqlen:
            seqlen = report.first_bad or end
            longest = None if report.not_analysed else seqlen - bool(report.first_bad)
        assumed: dict[str, str] = getattr(self._model, "assumptions", lambda *_: {})(batch, seqlen)
        report.assumptions += [Remark(*pair) for pair in assumed.items()]
        in_tokens = getattr(self._model, "tokens_per_step", None)
        steps = in_tokens and (lambda buffer: in_tokens(buffer, batch, seqlen))
        damage = damage_in(report, search.recording(seqlen).launches, steps, batch, seqlen) if every_config else None
        return Answer(mode, batch, seqlen, report, longest, damage, every_config)

    def fix(self, tree: Path, answers: list[Answer], file: Path, any_layout: bool) -> Fix:
        """Mends the lengths that were audited and, after a search, longer ones too."""
        launches = []
        for answer in answers:
            sizes = [answer.seqlen]
            if answer.report.first_bad:
                sizes = doublings(answer.seqlen, self._model.lengths(answer.batch)[1])
            search = Search(self._model.modes[answer.mode], "seqlen", {"batch": answer.batch})
            launches += [*search.launches(sizes[:1]), *thinned(search.launches(sizes[1:]))]
        for run in getattr(self._model, "variants", []) if any_layout else []:
            launches += thinned(record(run, {"batch": answers[0].batch, "seqlen": answers[0].seqlen}).launches)
        fix = mend([launch for launch in launches if Path(launch.file).is_relative_to(tree)], file, any_layout, tree)
        outside = {
            f.key: f for answer in answers for f in answer.report.findings if not Path(f.file).is_relative_to(tree)
        }
        fix.left += [finding for finding in outside.values() if finding not in fix.left]
        return fix


_searches: list[Callable[[], Answer]] = []  # Kernels cannot be pickled, so forked workers find them here.


def _search(number: int) -> Answer:
    return _searches[number]()


@contextmanager
def release(stack: Stack, spec: str | None, stock: bool) -> Iterator[tuple[str, Path]]:
    """The name of a pinned release, patched or not, and a folder that holds it for now."""
    with TemporaryDirectory(prefix="patchstack-audit-") as folder:
        with replaying(stack) as replay:
            pin = pins.select(stack, replay.sources, spec)
            applied = replay.apply(pin, [] if stock else None)
            replay.objects.extract(applied.tree, Path(folder))
        yield f"{pin.version}, {'stock' if stock else 'patched'}", Path(folder).resolve()


def _read_json(file: Path) -> dict[str, Any]:
    config = json.loads((file / "config.json" if file.is_dir() else file).read_bytes())
    if not isinstance(config, dict):
        raise ValueError("it does not hold a JSON object")
    return config
