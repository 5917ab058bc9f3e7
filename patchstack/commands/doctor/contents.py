"""Which patches an installed copy holds, judged by its files' content."""

import ast
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

from patchstack.engine.landed import Classifier
from patchstack.engine.replay import Applied, Replay
from patchstack.errors import PatchstackError
from patchstack.git.merge import Pick
from patchstack.git.objects import Change, Entry, Tree
from patchstack.python.environment import declared_version
from patchstack.python.installed import Copy
from patchstack.stack.manifest import Pin
from patchstack.stack.model import Stack
from patchstack.state import receipt

FILE_MODE = "100644"  # Installers do not keep a file's mode, so no mode is compared.


@dataclass(frozen=True)
class Contents:
    """`held` and `missing` name patches; `foreign` names files that no stage of the stack has, and no build made.

    Those that are `overriding` may run in place of patched code.
    """

    pin: Pin
    held: list[str]
    missing: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    overriding: list[str] = field(default_factory=list)

    @property
    def patched(self) -> bool:
        return not self.missing and not self.overriding


def examine(replay: Replay, copy: Copy) -> Contents:
    return _as_recorded(replay.stack, copy) or _compared(replay, copy)


def _as_recorded(stack: Stack, copy: Copy) -> Contents | None:
    """The answer that needs no download: every file is as `build` recorded it, with today's patches."""
    if not copy.record or not copy.as_built:
        return None
    pin = stack.manifest.find(copy.record["upstream"]) or Pin(copy.record["upstream"], copy.record["commit"])
    built = {patch["fingerprint"] for patch in copy.record["patches"] + copy.record.get("landed", [])}
    diffs = {patch.name: variant.diff for patch in stack.patches if (variant := patch.variant(pin))}
    if any(diff.fingerprint not in built for diff in diffs.values()):
        return None
    inside = (f"{copy.folder.name}/", f"src/{copy.folder.name}/")
    return Contents(pin, [name for name, diff in diffs.items() if any(path.startswith(inside) for path in diff.paths)])


def _source(applied: Applied, copy: Copy) -> str:
    """The tree's folder that holds the package: "", "src/" or another."""
    marker = f"{copy.folder.name}/__init__.py"
    return min((path for path in applied.tree if f"/{path}".endswith(f"/{marker}")), key=len, default="")[
        : -len(marker)
    ]


def _foreign(applied: Applied, copy: Copy) -> list[str]:
    source = _source(applied, copy)
    known = {(path, entry.blob) for path, entry in applied.base.tree.items()}
    known |= {(path, new.blob) for step in applied.steps for path, (_, new) in step.change.items() if new}
    return [path for path in copy.changed if (source + path, copy.blobs[path]) not in known]


def _module(path: str) -> str | None:
    """The module that a file is imported as, if any."""
    found = re.fullmatch(r"([\w/]+?)(/__init__)?(\.pyc?|(\.[\w-]+)?\.so)", path)
    return found[1] if found else None


def _overriding(applied: Applied, copy: Copy, foreign: Sequence[str]) -> list[str]:
    """A patched file with other code in it, a file that is imported in its place, or its stock code under a new name.

    That a patch's own lines are still there proves nothing: a line beside them can undo it.
    """
    source, tree = _source(applied, copy), applied.tree
    patched = {path.removeprefix(source) for step in applied.steps for path in step.change if path in tree}
    modules = set(map(_module, patched))

    @cache
    def replaced() -> set[str | bytes]:
        """Upstream's files, functions and classes that the patches have changed."""
        ours = [source + path for path in patched if path.startswith(f"{copy.folder.name}/")]
        before, after = (
            {part for path in ours if path in one for part in _parts(applied.objects.read(one[path].blob))}
            for one in (applied.base.tree, tree)
        )
        return before - after

    def overrides(path: str) -> bool:
        if path in patched:
            return _parts(copy.files[path]) != _parts(applied.objects.read(tree[source + path].blob))
        if not _module(path):
            return False
        upstreams = applied.base.tree.get(source + path)  # It may have a twin of a function that we changed elsewhere.
        new = _parts(copy.files[path]) - (_parts(applied.objects.read(upstreams.blob)) if upstreams else set())
        return _module(path) in modules or bool(new & replaced())

    return list(filter(overrides, foreign))


def _parts(source: bytes) -> set[str | bytes]:
    """A file's code as a whole, and each function and class at its top level, without comments and layout."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return {source}
    definitions = (node for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return set(map(ast.dump, [module, *definitions])) if module.body else set()


def _closest(replay: Replay, copy: Copy) -> Applied:
    """The pin that explains the most files. Version strings only say which to try first."""
    checkout = receipt.read(copy.folder.parent)
    made_from = copy.record["upstream"] if copy.record else checkout.version if checkout else ""
    if snapshot := re.fullmatch(r".*\+git\..*\.g([0-9a-f]+)", made_from):
        pinned = replay.stack.manifest.find(snapshot[0])
        return replay.apply(pinned or Pin(snapshot[0], replay.sources.mirror.resolve(snapshot[1])))
    declared = declared_version(copy.files.get(f"{copy.folder.name}/__init__.py", b""))
    claims = [declared, *(version.partition("+")[0] for version in copy.versions)]
    pins = [pin for pin in reversed(replay.stack.manifest.pins) if not pin.snapshot] or [replay.stack.manifest.pin()]
    tried = []
    for pin in sorted(pins, key=lambda pin: pin.version not in claims):
        try:
            tried.append(replay.apply(pin))
        except PatchstackError:
            if not tried:
                raise
            break  # With no network, only some releases are at hand.
        if not _foreign(tried[-1], copy):
            break
    return min(tried, key=lambda applied: len(_foreign(applied, copy)))


def _compared(replay: Replay, copy: Copy) -> Contents:
    applied = _closest(replay, copy)
    source = _source(applied, copy)
    tree: Tree = {source + path: Entry(FILE_MODE, replay.objects.write(data)) for path, data in copy.files.items()}

    # A file that is just as a patch or a later one leaves it needs no judging. The classifier is asked about the rest.
    picks: dict[str, Pick] = {}
    later: dict[str, set[Entry | None]] = defaultdict(set)
    for step in reversed(applied.steps):
        change = _within(step.change, f"{source}{copy.folder.name}/")
        for path, (_, new) in change.items():
            later[path].add(new)
        if change:
            unsure = {path: entries for path, entries in change.items() if tree.get(path) not in later[path]}
            picks = {step.patch.name: Pick(unsure, tree), **picks}
    classifier = Classifier(replay.objects, tree, list(picks.values()))
    missing = [name for name, pick in picks.items() if pick.change and classifier.classify(pick).state != "landed"]
    held, foreign = [name for name in picks if name not in missing], _foreign(applied, copy)
    return Contents(applied.pin, held, missing, foreign, _overriding(applied, copy, foreign))


def _within(change: Change, folder: str) -> Change:
    return {
        path: (old and Entry(FILE_MODE, old.blob), new and Entry(FILE_MODE, new.blob))
        for path, (old, new) in change.items()
        if path.startswith(folder)
    }
