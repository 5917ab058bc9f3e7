"""Turning a patch's text into a change between blobs. Git applies the text; this decides on what, and checks."""

import operator
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence

from patchstack.errors import Conflict, PatchstackError
from patchstack.git.blobs import is_file
from patchstack.git.objects import GITLINK, REGULAR, SYMLINK, Change, Entry, Objects, Tree, advance, difference, parents
from patchstack.git.repo import GitError
from patchstack.stack import line_ends
from patchstack.stack.diff import Diff, Hunk
from patchstack.stack.guards import check_link


def declared_change(diff: Diff, tree: Mapping[str, Entry | None]) -> Change | None:
    """The change that the diff's `index` lines declare, if they say that it was made on these very files."""
    after: dict[str, Entry | None] = {}
    for file in diff.files:
        old = tree.get(file.old_path) if file.old_path else None
        if file.copy or (file.hunks and not file.old_blob) or bool(old) != bool(file.old_path):
            return None
        if old and file.old_blob and not (old.blob.startswith(file.old_blob) or file.old_blob.startswith(old.blob)):
            return None
        if file.old_path:
            after.setdefault(file.old_path, None)
        if file.new_path:
            mode = old.mode if old and file.old_mode == file.new_mode else file.new_mode
            blob = file.new_blob or (old and old.blob)
            if not mode or not blob or (file.new_path not in after and tree.get(file.new_path)):
                return None
            after[file.new_path] = Entry(mode, blob)
    return {path: (tree.get(path), new) for path, new in after.items() if tree.get(path) != new}


def fitting(tree: Tree, diffs: Iterable[Diff]) -> list[Change]:
    """The declared changes of the diffs, for as long as each was made on what the last one left."""
    ahead: ChainMap[str, Entry | None] = ChainMap({}, tree)  # type: ignore[arg-type]
    changes = []
    for diff in diffs:
        if diff.strip != 1 or (change := declared_change(diff, ahead)) is None:
            break
        ahead.update({path: new for path, (_, new) in change.items()})
        changes.append(change)
    return changes


def read_run(objects: Objects, tree: Tree, diffs: Sequence[Diff], changes: Sequence[Change]) -> list[Change] | None:
    """Apply a `fitting` run in one process. None if git's result is not the declared one, as after an edit by hand."""
    keys = [(diff.text, frozenset(change.items())) for diff, change in zip(diffs, changes, strict=True)]
    known = [objects.applied.get(key) for key in keys]
    if None not in known:
        return [change for change in known if change is not None]
    files = {path: tree[path] for diff in diffs for path in diff.paths if path in tree}
    try:
        filled = [diff.text for diff in diffs if diff.files]
        result = objects.apply(files, filled) if filled else files
    except GitError:
        return None
    made = objects.find_all("blob", [new.blob for change in changes for _, new in change.values() if new])
    confirmed = []
    for change in changes:
        full: Change = {}
        for path, (_, new) in change.items():
            blob = new and made.get(new.blob)
            if new and not blob:
                return None
            full[path] = (files.get(path), Entry(new.mode, blob) if new and blob else None)
        confirmed.append(full)
        advance(files, full)
    if files != result:
        return None
    objects.applied.update(zip(keys, confirmed, strict=True))
    return confirmed


def _named_files(objects: Objects, diff: Diff) -> Tree:
    """The files that the diff's `index` lines name, as far as they are at hand."""
    return {
        file.old_path: Entry(file.old_mode or REGULAR, blob)
        for file in diff.files
        if file.old_path and file.old_blob and (blob := objects.find("blob", file.old_blob))
    }


def texts(objects: Objects, tree: Tree, paths: Iterable[str]) -> dict[str, bytes]:
    return {path: objects.read(tree[path].blob) for path in paths if is_file(tree.get(path))}


def shifted_in(objects: Objects, files: Tree, diff: Diff) -> set[str]:
    """Those of the files in which some hunk is not at the line that it names."""
    lines = {path: text.split(b"\n") for path, text in texts(objects, files, diff.paths).items()}
    hunks = ((file.old_path, hunk) for file in diff.files for hunk in file.hunks)
    return {path for path, hunk in hunks if path and path in lines and not hunk.is_at_its_line(lines[path])}


def made_on(objects: Objects, diff: Diff) -> Tree:
    """The files that the diff is known to have been made on. Whoever fits a diff by hand leaves its `index` lines."""
    named = _named_files(objects, diff)
    stale = shifted_in(objects, named, diff)
    return {path: entry for path, entry in named.items() if path not in stale}


def read_one(objects: Objects, tree: Tree, diff: Diff, where: str) -> Change:
    """Apply one diff to the files that it was made on or, where those are unknown, to `tree` by its exact context."""
    known, sources = made_on(objects, diff), {file.old_path for file in diff.files} - {None}
    if known.keys() == sources:
        return _applied(objects, known, diff, where)
    files = {path: tree[path] for path in diff.paths if path in tree and path in sources} | known
    try:
        return _applied(objects, files, line_ends.fitted(diff, texts(objects, files, diff.paths)) or diff, where)
    except Conflict:
        # If only lines of its context have changed, putting them back gives the very file that the diff names.
        there = texts(objects, files, diff.paths)
        for file in diff.files:
            objects.write(_sides(there.get(file.old_path or "", b""), file.hunks)[0])
        if (named := _named_files(objects, diff)) == known:
            raise
        return _applied(objects, files | named, diff, where)


def sketch(objects: Objects, tree: Tree, diff: Diff) -> Change:
    """For a diff that cannot be read, a change with the same edits, so that git can show a person a conflict.

    It starts from the files of `tree`, with each hunk's old lines in place of the lines that look most like them.
    """
    change: Change = {}
    for file in diff.files:
        try:
            change |= read_one(objects, tree, diff.only(file), "")
            continue
        except Conflict:
            ours = tree.get(file.old_path or "")
        old, new = _sides(objects.read(ours.blob) if ours and is_file(ours) else b"", file.hunks)
        if not file.hunks:
            old, new = b"unknown\n", diff.only(file).text
        mode = file.old_mode or (ours.mode if ours else REGULAR)
        before = {file.old_path: Entry(mode, objects.write(old))} if file.old_path else {}
        after = {file.new_path: Entry(file.new_mode or mode, objects.write(new))} if file.new_path else {}
        change |= difference(before, after)
    return change


def _sides(text: bytes, hunks: Sequence[Hunk]) -> tuple[bytes, bytes]:
    lines, done = text.removesuffix(b"\n").split(b"\n") if text else [], 0
    old: list[bytes] = []
    new: list[bytes] = []
    for hunk in hunks:
        before = hunk.before
        likeness = {
            at: (sum(map(operator.eq, lines[at : at + len(before)], before)), -abs(at + 1 - hunk.start))
            for at in range(done, max(done, len(lines) - len(before)) + 1)
        }
        at = max(likeness, key=likeness.__getitem__)
        old += [*lines[done:at], *before]
        new += [*lines[done:at], *hunk.after]
        done = at + len(before)
    return b"\n".join([*old, *lines[done:], b""]), b"\n".join([*new, *lines[done:], b""])


def _applied(objects: Objects, files: Tree, diff: Diff, where: str) -> Change:
    _check_places(objects, files, diff, where)
    try:
        return difference(files, objects.apply(files, [diff.text], diff.strip)) if diff.files else {}
    except GitError as error:
        detail = error.detail.replace("error: ", "").replace("\n", "; ")
        if not re.search("does not apply|does not exist|already exists|removal patch|wrong type", detail):
            raise PatchstackError(
                f"{where} cannot be applied: {detail}", "Write it again with git format-patch."
            ) from None
        raise Conflict(f"{where} does not apply: {detail}") from None


def _check_places(objects: Objects, files: Tree, diff: Diff, where: str) -> None:
    """Git moves a hunk to the nearest lines that match. Among look-alike functions those may be the wrong ones."""
    for file in diff.files:
        if file.old_path not in files or not file.hunks or files[file.old_path].mode == GITLINK:
            continue
        text = b"\n" + objects.read(files[file.old_path].blob) + b"\n"
        lines = text.split(b"\n")[1:]
        for hunk in file.hunks:
            wanted = b"\n".join([b"", *hunk.before, b""])
            if not hunk.is_at_its_line(lines) and text.find(wanted) != text.rfind(wanted):
                raise Conflict(f"{where}: the hunk for line {hunk.start} of {file.old_path} fits several other places")


def check_links(objects: Objects, tree: Tree, change: Change, where: str) -> None:
    for path, (old, new) in change.items():
        if new and new.mode == SYMLINK:
            check_link(path, objects.read(new.blob).decode(errors="replace"), where)
        for folder in parents(path) if not old else ():
            entry = change[folder][1] if folder in change else tree.get(folder)
            if entry and entry.mode == SYMLINK:
                raise PatchstackError(
                    f"{where}: {path!r} lies behind the link {folder!r}", "Name the file's real path."
                )
