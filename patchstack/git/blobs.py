"""Three-way merges of single files, remembered and done in batches."""

import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from patchstack.git.batches import in_batches
from patchstack.git.edits import diff_ahead
from patchstack.git.objects import Change, Entry, Objects, listing, split_lines

Triple = tuple[str, str, str]
"""The blobs of a merge: base, ours, theirs."""

_FEW = 4  # merges that cost less one by one than the processes of a batch
_CONFLICT = ""  # in place of a remembered result
_BINARY = 255
_MARKER = 41  # longer than any marker that a file holds itself


def is_file(entry: Entry | None) -> bool:
    return entry is not None and entry.mode.startswith("100")


def merge_text(objects: Objects, triple: Triple, *options: str) -> tuple[int, bytes]:
    """The number of conflicts, and the merged text with their markers."""
    for name, blob in zip(("base", "ours", "theirs"), triple, strict=True):
        (objects.git_dir / name).write_bytes(objects.read(blob))
    return objects.call("merge-file", "-p", *options, "ours", "base", "theirs", ok=(*range(128), _BINARY))


def _known(objects: Objects, base: str, ours: str, theirs: str) -> str | None:
    if ours == base:
        return theirs
    return ours if theirs in (base, ours) else objects.merges.get((base, ours, theirs))


def is_known(objects: Objects, base: str, ours: str, theirs: str) -> bool:
    return _known(objects, base, ours, theirs) is not None


def merge(objects: Objects, base: str, ours: str, theirs: str) -> str | None:
    """The merged blob, or None on a conflict."""
    if (known := _known(objects, base, ours, theirs)) is None:
        conflicts, text = merge_text(objects, (base, ours, theirs))
        known = objects.merges[base, ours, theirs] = _CONFLICT if conflicts else objects.write(text)
    return known or None


def conflict_sides(objects: Objects, triple: Triple) -> list[list[list[bytes]]]:
    """For each conflict of a merge, the lines of the base, ours and theirs."""
    _, text = merge_text(objects, triple, "--diff3", f"--marker-size={_MARKER}")
    region = rb"(?ms)^<{%d} ours\r?\n(.*?)^\|{%d} base\r?\n(.*?)^={%d}\r?\n(.*?)^>{%d} " % ((_MARKER,) * 4)
    return [[split_lines(side) for side in (base, ours, theirs)] for ours, base, theirs in re.findall(region, text)]


def merge_all(objects: Objects, triples: Iterable[Triple]) -> None:
    """Do these merges ahead of time. `git apply --3way` has merge-file's engine, and takes many files at once."""
    todo = [triple for triple in dict.fromkeys(triples) if len(set(triple)) == 3 and triple not in objects.merges]
    if len(todo) <= _FEW:
        for triple in todo:
            merge(objects, *triple)
    else:
        objects.merges.update(in_batches(partial(_batch, objects), todo))


def _batch(objects: Objects, triples: Sequence[Triple]) -> dict[Triple, str]:
    named = {f"{number:04}": triple for number, triple in enumerate(triples)}
    base, ours, theirs = ({name: blobs[at] for name, blobs in named.items()} for at in range(3))
    theirs["done"] = theirs["0000"]  # Git exits alike when it finds conflicts and when it gives up.
    diff = objects.run("diff-tree", "-p", "--text", "--full-index", objects.flat_tree(base), objects.flat_tree(theirs))
    with tempfile.TemporaryDirectory(dir=objects.git_dir) as folder:
        env = {"GIT_INDEX_FILE": f"{folder}/index"}
        objects.run("update-index", "--index-info", stdin=listing(ours), env=env)
        command = ("-c", "core.compression=0", "apply", "--cached", "--3way", "--whitespace=nowarn")
        objects.call(*command, stdin=diff, env=env, ok=(0, 1))
        rows = objects.run("ls-files", "--stage", env=env).decode().splitlines()
    results = {name: blob if stage == "0" else _CONFLICT for _, blob, stage, name in map(str.split, rows)}
    return {named[name]: blob for name, blob in results.items()} if results.pop("done", None) else {}


def merge_ahead(objects: Objects, tree: Mapping[str, Entry], changes: Sequence[Change]) -> None:
    """Do the merges that taking `changes` in turn on `tree` will ask for.

    Each merge needs the result of the one before. Those results are guessed, all at once, by merging a file's changes
    up to each point. A wrong guess only leaves a merge undone. The edits that each merge makes are found too.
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
    merge_all(objects, [guess for _, _, guess in guesses])
    triples: list[Triple] = []
    for path, old_blob, guess in guesses:
        triples.append((old_blob, now[path], guess[2]))
        now[path] = _known(objects, *guess) or now[path]
    merge_all(objects, triples)
    done = [(base, ours, theirs, _known(objects, base, ours, theirs)) for base, ours, theirs in triples]
    pairs = [pair for base, ours, theirs, merged in done for pair in ((base, theirs), (ours, merged or ours))]
    diff_ahead(objects, pairs)
