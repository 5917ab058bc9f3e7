"""Awkward patches come through a rebase with their tree, author and message, whatever the user's git settings."""

import random
import tempfile
from pathlib import Path

import pytest
from support import commit, git, tree_id

from patchstack.git import blobs
from patchstack.git.objects import REGULAR, Entry, scratch

BYTES = bytes(n * 11 % 256 for n in range(700))
QUOTE = "diff --git a/kept b/kept\n--- a/kept\n+++ b/kept\n@@ -1 +1 @@\n-kept\n+spoilt\n"
SETTINGS = """
[core]
autocrlf = true
hooksPath = {home}
[diff]
noprefix = true
renames = false
external = false
[merge]
conflictStyle = zdiff3
renames = false
[commit]
gpgsign = true
[apply]
whitespace = fix
"""


def shapes(top=b""):
    """(before, after, message, format-patch's flags) for each shape. Every text file starts with `top`."""

    def text(name, last, end=b"\n"):
        return top + b"".join(b"%s %d%s" % (name.encode(), number, end) for number in range(20)) + last

    def edit(name, old=b"old\n", new=b"new\n", end=b"\n", message="Edit\n\nFor a reason.\n", flags=()):
        return {name: text(name, old, end)}, {name: text(name, new, end)}, message, flags

    def files(before, after):
        return before, after, "Shuffle files\n", ()

    return [
        edit("crlf", b"old\r\n", b"new\r\n", b"\r\n"),
        edit("controls", b"a\rb\n\f\n", b"a\rc\n\f\f \n"),
        edit("unended", b"old", b"new"),
        edit("latin", b"\xe8\n", b"\xe9\n"),
        edit("dashes", b"-- \n-- a/x\n", b"++ b/x\n"),
        edit("un dossier/année"),
        edit("a/b/unprefixed", flags=["--no-prefix"]),
        edit("area", message="area: edit\n\nword: not a trailer.\n"),
        edit("bracket", message="[HIP] Edit\n", flags=["--keep-subject"]),
        edit("rule", message="Edit\n\nOver\n---\nunder\n# and a heading\n"),
        edit("quote", message=f"Edit\n\n{QUOTE}"),
        ({}, {}, "Change nothing\n\nOn purpose.\n", ()),
        files({}, {"pkg/empty": b""}),
        files({}, {"link": ("link", "kept")}),
        files({"moves": text("moves", b"")}, {"moves": None, "d/moved": text("moves", b"")}),
        files({"was": text("was", b"old\n")}, {"was": None, "is": text("was", b"new\n")}),
        files({"tool": text("tool", b"")}, {"tool": ("exec", text("tool", b""))}),
        files({"bin": BYTES}, {"bin": BYTES[::-1]}),
        files({"mixed": text("mixed", b"old\n")}, {"mixed": text("mixed", b"new\n"), "mixed.bin": BYTES}),
    ]


def commits(folder, count):
    return git(folder, "log", f"-{count}", "--date=raw", "--format=%T %an <%ae> %ad%n%B")


@pytest.fixture
def shaped(fork, tmp_path, monkeypatch):
    """A stack of all shapes on v1.0, and the commits that it must give on each tag. v1.1 edits every text file."""
    upstream, fork.expected = fork.upstream.path, {}
    for tag, top in (("v1.0", b""), ("v1.1", b"top\n")):
        before = {path: data for shape in shapes(top) for path, data in shape[0].items()}
        fork.upstream.commit({"kept": "kept\n", **before}, tag=tag)
        git(upstream, "checkout", "-q", "--detach")
        for number, (_, after, message, flags) in enumerate(shapes(top)):
            commit(upstream, after, message, GIT_AUTHOR_NAME="Tëst Author")
            if not top:
                name = f"--output={tmp_path / f'{number:02}.patch'}"
                git(upstream, "format-patch", "-1", "--always", "-M", name, *flags)
        fork.expected[tag] = commits(upstream, len(shapes()))
        fork.tip = tree_id(upstream)
        git(upstream, "checkout", "-q", "main")
    fork.project.start(fork.upstream, "v1.0").run("import", "s", *sorted(tmp_path.glob("*.patch")))
    (Path.home() / ".gitconfig").write_text(SETTINGS.format(home=Path.home()))
    for hook in ("pre-commit", "post-checkout", "prepare-commit-msg", "reference-transaction"):
        (Path.home() / hook).write_text("#!/bin/sh\nexit 1\n")
        (Path.home() / hook).chmod(0o755)
    monkeypatch.setenv("GIT_DIR", tempfile.mkdtemp(dir=tmp_path))
    return fork


def test_every_shape_is_carried_and_then_lands(shaped):
    assert set(shaped.states().values()) == {"clean"}
    for tag, expected in shaped.expected.items():
        assert commits(shaped.project.apply("--upstream", tag, dest=tag), len(shapes())) == expected

    shaped.upstream.commit({path: data for shape in shapes(b"top\n") for path, data in shape[1].items()}, tag="v1.2")
    assert tree_id(shaped.upstream.path) == shaped.tip
    assert [name for name, state in shaped.states().items() if state != "landed"] == ["11"]
    assert commits(shaped.project.apply("--upstream", "1.0"), len(shapes())) == shaped.expected["v1.0"]


def test_every_shape_passes_through_the_checkout_of_a_conflict(shaped):
    theirs = shapes(b"top\n")[0][0]["crlf"].replace(b"old", b"theirs")
    shaped.upstream.commit({"crlf": theirs, "bin": BYTES[1:]})
    patches = shaped.rebase(code=3)
    assert [name for name, patch in patches.items() if patch["state"] != "clean"] == ["00", "17"]
    for path, data in (("crlf", shapes(b"top\n")[0][1]["crlf"]), ("bin", BYTES[::-1])):
        (shaped.checkout / path).write_bytes(data)
        git(shaped.checkout, "add", path)
        shaped.rebase("--continue", code=3 if path == "crlf" else 0)
    assert tree_id(shaped.project.apply()) == shaped.tip


def test_merges_in_a_batch_are_those_of_merge_file(isolated):
    chance = random.Random(4)

    def edited(rows):
        at = chance.randrange(len(rows))
        return [*rows[:at], *chance.choices([b"a\n", b"b\r\n", b"\n", b"c"], k=chance.randrange(3)), *rows[at + 1 :]]

    with scratch() as objects:

        def entry(rows):
            return Entry(REGULAR, objects.write(b"".join(rows)))

        tree, changes = {}, []
        for path in map(str, range(25)):
            rows = chance.choices([b"a\n", b"b\n", b"\n"], k=25)
            tree[path] = entry(edited(rows))
            changes += [{path: (entry(rows), entry(rows := edited(rows)))} for _ in range(3)]
        blobs.merge_ahead(objects, tree, changes)
        assert len(objects.merges) > 80
        for triple, merged in objects.merges.items():
            conflicts, text = blobs.merge_text(objects, triple)
            assert (None if conflicts else text) == (objects.read(merged) if merged else None)
        assert not all(objects.merges.values())
