"""Turning a patch's text into a change between blobs. Git applies the text; this decides on what, and checks."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence

from patchstack.errors import Conflict, PatchstackError
from patchstack.git.blobs import is_file
from patchstack.git.objects import GITLINK, SYMLINK, Change, Entry, Objects, Tree, advance, difference, parents
from patchstack.git.repo import GitError
from patchstack.stack import line_ends
from patchstack.stack.diff import Diff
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
        texts = [diff.text for diff in diffs if diff.files]
        result = objects.apply(files, texts) if texts else files
    except GitError:
        return None
    made = objects.find_blobs([new.blob for change in changes for _, new in change.values() if new])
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


def preimage(objects: Objects, tree: Tree, diff: Diff) -> Tree | None:
    """The files that the diff was made on, if it names them and they are at hand."""
    files = {}
    for file in diff.files:
        if not file.old_path:
            continue
        if not file.hunks and not file.old_blob and file.old_path in tree:
            files[file.old_path] = tree[file.old_path]
        elif blob := file.old_blob and objects.find("blob", file.old_blob):
            files[file.old_path] = Entry(file.old_mode or "100644", blob)
        else:
            return None
    return files


def read_one(objects: Objects, tree: Tree, diff: Diff, where: str) -> Change:
    """Apply one diff to the files that it was made on or, where those are unknown, to `tree` by its exact context."""
    files = preimage(objects, tree, diff)
    if files is None:
        files = {path: tree[path] for path in diff.paths if path in tree}
        texts = {path: objects.read(entry.blob) for path, entry in files.items() if is_file(entry)}
        diff = line_ends.fitted(diff, texts) or diff
    _check_places(objects, files, diff, where)
    try:
        return difference(files, objects.apply(files, [diff.text], diff.strip)) if diff.files else {}
    except GitError as error:
        detail = error.detail.replace("error: ", "").replace("\n", "; ")
        if not any(
            words in detail for words in ("does not apply", "does not exist", "already exists", "removal patch")
        ):
            raise PatchstackError(
                f"{where} cannot be applied: {detail}", "Write it again with git format-patch."
            ) from None
        raise Conflict(
            f"{where} does not apply: {detail}",
            "Make the change as a commit in a checkout from `patchstack apply`, then run `patchstack export`.",
        ) from None


def _check_places(objects: Objects, files: Tree, diff: Diff, where: str) -> None:
    """Git moves a hunk to the nearest lines that match. Among look-alike functions those may be the wrong ones."""
    for file in diff.files:
        if file.old_path not in files or not file.hunks or files[file.old_path].mode == GITLINK:
            continue
        text = b"\n" + objects.read(files[file.old_path].blob) + b"\n"
        lines = text.split(b"\n")
        for hunk in file.hunks:
            before = hunk.before
            wanted = b"\n" + b"\n".join(before) + b"\n"
            if lines[hunk.start : hunk.start + len(before)] != before and text.find(wanted) != text.rfind(wanted):
                raise Conflict(
                    f"{where}: the hunk for line {hunk.start} of {file.old_path} fits several other places",
                    "Make the change as a commit in a checkout from `patchstack apply`, then run `patchstack export`.",
                )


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
