"""Three-way merges of single files, remembered and done in batches, and the edits between two versions of a file."""

import math
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from patchstack.git.objects import Change, Entry, Objects

Triple = tuple[str, str, str]
"""The blobs of a merge: base, ours, theirs."""

REGULAR = "100644"
_SMALLEST_BATCH = 100
_LARGEST_BATCH = 1000  # git holds a batch's files in memory
_FEW = 4  # merges that cost less one by one than the processes of a batch
_CONFLICT = ""  # in place of a remembered result
_BINARY = 255
_MARKER = 41  # longer than any marker that a file holds itself


@dataclass(frozen=True)
class Edit:
    """A run of changed lines. `start` counts the old lines before it; `hunk` is its hunk in a patch, from 1."""

    hunk: int
    start: int
    removed: list[bytes]
    added: list[bytes]


def is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.mode.startswith("100")


def _lines(text: bytes) -> list[bytes]:
    return re.findall(rb"[^\n]*\n|[^\n]+", text)


def merge_text(objects: Objects, triple: Triple, *options: str) -> tuple[int, bytes]:
    """The number of conflicts, and the merged text with their markers."""
    for name, blob in zip(("base", "ours", "theirs"), triple, strict=True):
        (objects.git_dir / name).write_bytes(objects.read(blob))
    return objects.call("merge-file", "-p", *options, "ours", "base", "theirs", ok=(*range(128), _BINARY))


def _known(objects: Objects, base: str, ours: str, theirs: str) -> str | None:
    if ours == base:
        return theirs
    return ours if theirs in (base, ours) else objects.merges.get((base, ours, theirs))


def merge(objects: Objects, base: str, ours: str, theirs: str) -> str | None:
    """The merged blob, or None on a conflict."""
    if (known := _known(objects, base, ours, theirs)) is None:
        conflicts, text = merge_text(objects, (base, ours, theirs))
        known = objects.merges[base, ours, theirs] = _CONFLICT if conflicts else objects.write(text)
    return known or None


def disputes(objects: Objects, triple: Triple) -> list[tuple[list[bytes], list[bytes]]]:
    """For each conflict of a merge, our lines and the base's."""
    _, text = merge_text(objects, triple, "--diff3", f"--marker-size={_MARKER}")
    region = rb"(?ms)^<{%d} ours\r?\n(.*?)^\|{%d} base\r?\n(.*?)^={%d}\r?$" % ((_MARKER,) * 3)
    return [(_lines(ours), _lines(base)) for ours, base in re.findall(region, text)]


def _merge_all(objects: Objects, triples: Iterable[Triple]) -> None:
    """Do these merges ahead of time. `git apply --3way` has merge-file's engine, and takes many files at once."""
    todo = [triple for triple in dict.fromkeys(triples) if len(set(triple)) == 3 and triple not in objects.merges]
    if len(todo) <= _FEW:
        for triple in todo:
            merge(objects, *triple)
        return
    workers = min(os.cpu_count() or 1, 8)
    size = min(max(_SMALLEST_BATCH, math.ceil(len(todo) / workers)), _LARGEST_BATCH)
    with ThreadPoolExecutor(workers) as pool:
        for results in pool.map(partial(_batch, objects), (todo[at : at + size] for at in range(0, len(todo), size))):
            objects.merges.update(results)


def _batch(objects: Objects, triples: Sequence[Triple]) -> dict[Triple, str]:
    named = {f"{number:04}": triple for number, triple in enumerate(triples)}
    base, ours, theirs = ({name: blobs[at] for name, blobs in named.items()} for at in range(3))
    theirs["done"] = theirs["0000"]  # Git exits alike when it finds conflicts and when it gives up.
    diff = objects.run("diff-tree", "-p", "--text", "--full-index", _flat(objects, base), _flat(objects, theirs))
    with tempfile.TemporaryDirectory(dir=objects.git_dir) as folder:
        env = {"GIT_INDEX_FILE": f"{folder}/index"}
        objects.run("update-index", "--index-info", stdin=_listing(ours), env=env)
        command = ("-c", "core.compression=0", "apply", "--cached", "--3way", "--whitespace=nowarn")
        objects.call(*command, stdin=diff, env=env, ok=(0, 1))
        rows = objects.run("ls-files", "--stage", env=env).decode().splitlines()
    results = {name: blob if stage == "0" else _CONFLICT for _, blob, stage, name in map(str.split, rows)}
    return {named[name]: blob for name, blob in results.items()} if results.pop("done", None) else {}


def _listing(files: Mapping[str, str]) -> bytes:
    return "".join(f"{REGULAR} blob {blob}\t{name}\n" for name, blob in files.items()).encode()


def _flat(objects: Objects, files: Mapping[str, str]) -> str:
    return objects.run("mktree", "--missing", stdin=_listing(files)).decode().strip()


def merge_ahead(objects: Objects, tree: Mapping[str, Entry], changes: Sequence[Change], *, back: bool = False) -> None:
    """Do the merges that taking `changes` in turn on `tree` will ask for; with `back`, also those that carry each back.

    Each merge needs the result of the one before. Those results are guessed, all at once, by merging a file's changes
    up to each point. A wrong guess only leaves a merge undone.
    """
    now: dict[str, str] = {}
    guesses: list[tuple[str, str, Triple]] = []
    first: dict[str, tuple[str, str]] = {}
    for change in changes:
        for path, (old, new) in change.items():
            if not (old and new and is_file(old) and is_file(new) and is_file(tree.get(path))):
                continue
            ours = now.setdefault(path, tree[path].blob)
            if path not in first and (known := _known(objects, old.blob, ours, new.blob)):
                now[path] = known
            else:
                guesses.append((path, old.blob, (*first.setdefault(path, (old.blob, ours)), new.blob)))
    _merge_all(objects, [guess for _, _, guess in guesses])
    triples: list[Triple] = []
    for path, old_blob, guess in guesses:
        if merged := _known(objects, *guess):
            triples += [(old_blob, now[path], guess[2]), *([(now[path], old_blob, merged)] if back else [])]
            now[path] = merged
    _merge_all(objects, triples)


def edits(objects: Objects, old: str, new: str) -> list[Edit]:
    """The edits that turn one blob into another. A binary file has none."""
    before, after = _lines(objects.read(old)), _lines(objects.read(new))
    found: list[Edit] = []
    for match in re.finditer(rb"(?m)^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", objects.run("diff", "-U0", old, new)):
        line, removed, new_line, added = (int(number or 1) for number in match.groups())
        start = line - 1 if removed else line
        # Git joins edits into one hunk where their three lines of context meet.
        joined = found and start - found[-1].start - len(found[-1].removed) <= 6
        hunk = (found[-1].hunk if found else 0) + (not joined)
        found.append(Edit(hunk, start, before[start : start + removed], after[new_line - 1 : new_line - 1 + added]))
    return found


def with_edits(objects: Objects, old: str, chosen: Sequence[Edit]) -> str:
    """The blob with some of its `edits` made."""
    lines = _lines(objects.read(old))
    for edit in reversed(chosen):
        lines[edit.start : edit.start + len(edit.removed)] = edit.added
    return objects.write(b"".join(lines))
