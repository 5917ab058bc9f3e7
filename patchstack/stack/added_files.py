"""Files that patches add, stored as themselves under SERIES/files/.

On disk, a patch holds a pointer in place of such a file's lines:

    diff --git a/tests/test_new.py b/tests/test_new.py
    new file mode 100644
    --- /dev/null
    +++ b/tests/test_new.py
    @@ -0,0 stored in files/ @@

git and patch refuse that last line, so neither can apply half of a patch. In memory every patch is whole: `put_in` is
called as a stack is read and `take_out` as it is saved, and nothing else knows of the pointers.
"""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

from patchstack.errors import PatchstackError
from patchstack.stack import diff
from patchstack.stack.guards import check_path

FOLDER = "files"

_HEADER = rb"^(?P<header>diff --git (?P<names>.*)\nnew file mode 100(?:644|755)\n)(?:index .*\n)?"
_NAMES = rb"--- /dev/null\n\+\+\+ .*\n"
_POINTER = re.compile(
    _HEADER + rb"(?:%s)?@@ -0,0 stored (?P<exact>byte for byte )?in (?P<folder>\S+)/ @@ *$\n?" % _NAMES, re.MULTILINE
)
_NEW_FILE = re.compile(
    _HEADER + rb"(?:%s@@ -0,0 .*\n(?P<lines>(?:\+.*\n)+)(?P<unended>\\.*\n)?)?(?=diff |\Z)" % _NAMES, re.MULTILINE
)
_LEFT_BY_EDITORS = re.compile(r"/\.[^/]*$|/\.\w+_cache/|~$|#$")


def among_added(path: str, pins: Collection[str]) -> bool:
    """Whether a path of the stack lies in SERIES/files/ or in SERIES/PIN/files/."""
    folders = path.split("/")[1:-1]
    return folders[:1] == [FOLDER] or (folders[1:2] == [FOLDER] and folders[0] in pins)


def _as_typed(content: bytes) -> bytes:
    """A text file without what an editor, or git on Windows, may have added."""
    return content if b"\0" in content else content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")


def _name_lines(names: bytes) -> bytes:
    """The lines --- and +++ as git writes them, from the two equally long names after `diff --git`."""
    name = names[len(names) // 2 + 1 :]
    return b"--- /dev/null\n+++ %s%s\n" % (name, b"\t" if b" " in name else b"")


def _new_file(header: bytes, names: bytes, content: bytes) -> bytes:
    """The diff that adds a file, as git writes it."""
    blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False).hexdigest()
    text = header + f"index {'0' * 40}..{blob}\n".encode()
    if not content:
        return text
    lines = content.removesuffix(b"\n").split(b"\n")
    text += _name_lines(names) + b"@@ -0,0 +1%s @@\n" % (b",%d" % len(lines) if len(lines) > 1 else b"")
    text += b"".join(b"+%s\n" % line for line in lines)
    return text if content.endswith(b"\n") else text + b"\\ No newline at end of file\n"


def _path(section: re.Match[bytes], where: str) -> str:
    return diff.parse(section["header"], where).paths[0]


def put_in(root: Path, stored: Mapping[str, bytes], pins: Collection[str]) -> dict[str, bytes]:
    """The stack's files with every patch whole, and without the files that have gone into one."""
    files, used = dict(stored), set[str]()

    def whole(patch: str) -> bytes:
        def with_content(pointer: re.Match[bytes]) -> bytes:
            where = f"{root / patch}:{pointer.string.count(10, 0, pointer.start()) + 1}"
            inside = f"{pointer['folder'].decode(errors='replace')}/{_path(pointer, where)}"
            check_path(inside, where)
            if (path := f"{patch.partition('/')[0]}/{inside}") not in stored:
                raise PatchstackError(
                    f"{where}: the patch adds {root / path}, which is missing",
                    "Restore it (letter case counts, and git may be ignoring it), or delete its lines from the patch.",
                )
            used.add(path)
            content = stored[path] if pointer["exact"] else _as_typed(stored[path])
            return _new_file(pointer["header"], pointer["names"], content)

        text = stored[patch]
        return _POINTER.sub(with_content, _as_typed(text) if text.partition(b"\n")[0].endswith(b"\r") else text)

    for path, data in stored.items():
        if f"{path.partition('/')[0]}/series" in stored and not among_added(path, pins) and diff.POINTER in data:
            files[path] = whole(path)
    return {path: data for path, data in files.items() if path not in used}


def check_no_stray(root: Path, files: Mapping[str, bytes], pins: Collection[str]) -> None:
    """A file that no patch adds would be left out of every build in silence. `files` are those from `put_in`."""
    for path in sorted(files):
        series = path.partition("/")[0]
        if among_added(path, pins) and f"{series}/series" in files and not _LEFT_BY_EDITORS.search(path):
            raise PatchstackError(
                f"no patch of the series {series} adds {root / path}",
                "Move it out of the stack. To add it, run `patchstack apply`, commit it in the checkout, "
                "and run `patchstack export`.",
            )


def take_out(
    files: Mapping[str, bytes], patches: Sequence[Mapping[str, diff.Diff]], pins: Collection[str]
) -> dict[str, bytes]:
    """The stack's files as they are stored. `patches` gives each patch's diffs by path, the main variant's first.

    A variant shares a file unless its own differs, which then goes to SERIES/PIN/files/. What stays in its patch:
    links, binary files, a second patch's file of the same name, and git's own files, which would act on the stack.
    """
    stored = dict(files)
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents}

    def place(variant: str, path: str, content: bytes, shared: set[str]) -> str | None:
        series, pin = variant.split("/")[:2]
        for folder in (FOLDER, *([f"{pin}/{FOLDER}"] if pin in pins else [])):
            if (wanted := f"{series}/{folder}/{path}") in shared and stored[wanted] == content:
                return folder
            above = set(map(str, PurePosixPath(wanted).parents))
            if wanted not in stored and wanted not in folders and not any(one in stored for one in above):
                stored[wanted] = content
                shared.add(wanted)
                folders.update(above)
                return folder
        return None

    def with_pointers(variant: str, text: bytes, shared: set[str]) -> bytes:
        def pointer(section: re.Match[bytes]) -> bytes:
            content = re.sub(rb"(?m)^\+", b"", section["lines"] or b"")
            content = content[:-1] if section["unended"] else content
            path = _path(section, variant)
            unfit = re.search(r"(^|/)(\.git(ignore|attributes|modules)$|__pycache__/)", path)
            if unfit or not (folder := place(variant, path, content, shared)):
                return section[0]
            how = "in" if content == _as_typed(content) else "byte for byte in"
            return section["header"] + _name_lines(section["names"]) + f"@@ -0,0 stored {how} {folder}/ @@\n".encode()

        return _NEW_FILE.sub(pointer, text)

    for variants in patches:
        shared: set[str] = set()
        for variant, change in variants.items():
            if change.strip == 1 and any(file.old_path is None for file in change.files):
                text = files[variant] if change.text in files[variant] else _as_typed(files[variant])
                message, found, signature = text.rpartition(change.text)
                if found:
                    stored[variant] = message + with_pointers(variant, change.text, shared) + signature
    return stored
