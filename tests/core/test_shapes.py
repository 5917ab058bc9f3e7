"""Awkward commits must come through import, apply and export with their tree, author and message."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Project, Upstream, commit, git, lines, snapshot, tree_id

from patchstack.stack import mail

TEXT, EDITED = lines(), lines(l9="nine")
QUOTE = "diff --git a/other b/other\n--- a/other\n+++ b/other\n@@ -1 +1 @@\n-kept\n+spoilt\n"
NOISE = bytes(n * 7 % 256 for n in range(900))


def edit(name="f", message="Edit\n", flags=(), author="Test"):
    return {name: TEXT}, {name: EDITED}, message, flags, author


def files(before, after, flags=()):
    return before, after, "Edit\n\nWith a reason.\n", flags, "Test"


SHAPES = {
    "crlf": files({"f": TEXT.replace("\n", "\r\n")}, {"f": EDITED.replace("\n", "\r\n")}),
    "control characters": files({"f": "x\ry\n\f\n\v"}, {"f": "x\rz\n\f\f\n\x85"}),
    "not utf-8": files({"f": b"\xff\xfe\n"}, {"f": b"\xff\xe9\n"}),
    "lines like a patch's": files({"f": "-- \n--\n-- a/x\n"}, {"f": "++ b/x\n" + QUOTE}),
    "no change": files({}, {}),
    "empty files": files({"gone": ""}, {"gone": None, "d/new": ""}),
    "rename": files({"f": TEXT}, {"f": None, "d/g h": TEXT}),
    "rename with an edit": files({"f": TEXT}, {"f": None, "é": EDITED}),
    "copy": files({"f": TEXT}, {"g": EDITED}, ["--find-copies-harder"]),
    "mode": files({"f": TEXT}, {"f": ("exec", TEXT)}),
    "file to link": files({"f": TEXT}, {"f": ("link", "other")}),
    "file to folder": files({"f": TEXT}, {"f": None, "f/g": "g\n"}),
    "binary": files({"f": NOISE, "g": TEXT}, {"f": NOISE[::-1], "g": EDITED, "z": NOISE[1:]}),
    "odd path": edit('d ir/"é\t\\ b/x'),
    "no prefix": edit("a/b/f", flags=["--no-prefix"]),
    "no prefix, new and renamed": files({"d/f": TEXT}, {"d/f": None, "d/g": EDITED, "e/n": "n\n"}, ["--no-prefix"]),
    "no stat": edit(message="Edit\n\nOver\n---\nunder\n", flags=["--no-stat"]),
    "attached": edit(message="Edit\n\nWhy.\n", flags=["--attach"]),
    "base commit": edit(flags=["--base=v1"]),
    "bracket subject": edit(message="[HIP] area: edit\n", flags=["--keep-subject"]),
    "long subject": edit(message="Größer " * 20 + "still\n\nÜber.\n", author="Tëst, the (2nd) one"),
    "rule in message": edit(message="Edit\n\nOver\n---\n>---\nFrom here\n# under\n"),
    "diff in message": edit(message="Edit\n\n" + QUOTE),
}


def facts(repo):
    return tree_id(repo), git(repo, "log", "-1", "--date=raw", "--format=%an <%ae> %ad%n%B")


def round_trip(upstream, project, before, after, message, flags, author):
    upstream.commit({"other": "kept\n", **before}, tag="v1")
    commit(upstream.path, after, message, GIT_AUTHOR_NAME=author, GIT_AUTHOR_DATE="2025-03-04T05:06:07-0330")
    git(upstream.path, "format-patch", "-1", "--always", "-M", *flags, "-o", project.path / "in")
    project.start(upstream, "v1").run("import", "s", "in")
    work = project.apply()
    assert facts(work) == facts(upstream.path)

    stored = snapshot(project.patches)
    git(work, "commit", "--amend", "--no-edit", "--allow-empty", "--cleanup=verbatim")
    project.run("export", "--from", work)
    assert snapshot(project.patches) == stored

    git(work, "reset", "--hard", "upstream")
    git(work, "am", "--keep-cr", "--empty=keep", *project.patches.glob("s/*.patch"))
    assert tree_id(work) == tree_id(upstream.path)


@pytest.mark.parametrize("shape", SHAPES)
def test_shape(upstream, project, shape):
    round_trip(upstream, project, *SHAPES[shape])


fragments = st.sampled_from(
    [b"a", b"\n", b"\n", b"\r\n", b"\r", b"-- ", b"--", b"++ ", b"@@", b"\\", b"\0", b"\xe9", b" "]
)
content = st.lists(fragments, max_size=12).map(b"".join)
trees = st.dictionaries(st.sampled_from(["f", "d/g", "s p", "é", 'q"', "b/x"]), content, max_size=3)
prose = st.sampled_from(
    ["word", "", "---", "> x", ">---", "From x", "Date: y", "é", "# z", " 1 file changed", "-- ", QUOTE]
)


@settings(max_examples=12)
@given(trees, trees, st.booleans())
def test_any_change_comes_through(isolated, before, after, prefix):
    folder = Path(tempfile.mkdtemp())
    change = dict.fromkeys(before) | after
    flags = [] if prefix else ["--no-prefix"]
    round_trip(Upstream(folder / "u"), Project(folder / "p"), before, change, "Edit\n", flags, "Test")
    shutil.rmtree(folder)


@settings(max_examples=300)
@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Z"]) | st.sampled_from(" [=?]"), min_size=1).filter(
        str.strip
    ),
    st.booleans(),
    st.lists(prose, max_size=6),
    st.text('aé ,."\\(', min_size=1).map(str.strip).filter(bool),
    st.sampled_from([b"", QUOTE.encode()]),
)
def test_any_message_and_author_survive_the_stored_form(subject, tagged, body, name, diff):
    message = mail.tidy("\n".join(["[PATCH] " * tagged + subject, "", *body]))
    meta = mail.Meta(message, name, "a@example.org", "1700000000 -0930")
    read = mail.parse(mail.render(meta, diff), "x.patch")
    assert (read.meta, read.diff.text) == (meta, diff)
