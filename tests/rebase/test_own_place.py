"""A change counts only at its own place. Git alone gets each of these conflicts wrong, or each of these merges."""

import pytest
from support import amend, git, lines

from patchstack.engine.landed import Classifier
from patchstack.git.merge import Pick
from patchstack.git.objects import REGULAR, Entry, scratch


def classify(base, patched, upstream):
    """The verdict, and the file that it gives."""
    with scratch() as objects:
        old, new, ours = (Entry(REGULAR, objects.write(text.encode())) for text in (base, patched, upstream))
        verdict = Classifier(objects, {"f": ours}).classify(Pick({"f": (old, new)}, {}))
        return verdict, objects.read(verdict.change["f"][1].blob).decode() if verdict.change else upstream


def python(*names, fixed=""):
    body = "def {}(x):\n    a()\n    b()\n    {}\n    c()\n    d()\n\n\n"
    return "".join(body.format(name, "wide()" if name == fixed else "narrow()") for name in names)


def c(*names):
    return "".join(f"static void {name}(void)\n{{\n    {name}_one();\n    {name}_two();\n}}\n\n" for name in names)


def ini(*names, fixed=""):
    return "".join(f"[{name}]\na = 1\nb = 2\nc = {4 if name == fixed else 3}\nd = 4\ne = 5\n" for name in names)


SAVE = "def save(f):\n    lock.acquire()\n    f.write()\n"
RELEASE = "    lock.release()\n"
SWITCH = "int f(int x)\n{{\n    switch (x) {{\n    case 1:\n        one();\n{}    }}\n}}\n"
CALLS_NEW = python("f", "g").replace("narrow", "new", 1)
DOUBTFUL = {
    "a function taken into another file": (
        python("f", "g"),
        CALLS_NEW + python("new"),
        "from helpers import new\n" + CALLS_NEW,
    ),
    "a new function ends alike": (SAVE, SAVE + RELEASE, SAVE + "\n\n" + SAVE.replace("save", "load") + RELEASE),
    "more of the function ends alike": (SAVE, SAVE + RELEASE, SAVE + "    lock.acquire()\n    f.flush()\n" + RELEASE),
    "a new case ends alike": tuple(map(SWITCH.format, ("", "        break;\n", "    case 2:\n        break;\n"))),
    "a new function starts alike": (SAVE, "@retry\n" + SAVE, "@retry\ndef load(f):\n    pass\n\n\n" + SAVE),
    "functions swapped": (python("f", "g"), python("f", "g", fixed="g"), python("g", "f")),
    "swapped, and the other fixed": (python("f", "g"), python("f", "g", fixed="g"), python("g", "f", fixed="f")),
    "sections swapped": (ini("f", "g"), ini("f", "g", fixed="g"), ini("g", "f")),
    "a function taken elsewhere": (c("a", "b", "main"), c("a", "b", "new", "main"), c("a", "new", "main")),
    "a function taken and edited": (c("a", "b"), c("a", "b", "new"), c("new", "a", "b").replace("new_", "own_")),
    "a line taken elsewhere": (lines(), lines(l3="import os\nline 3"), lines(l9="import os\nline 9")),
}
SETTLED = {
    "a look-alike added": (python("f"), python("f", fixed="f"), python("g", "f"), python("g", "f", fixed="f")),
    "a new function's name in a comment": (
        python("f"),
        python("f", "new"),
        "# new\n" + python("f"),
        "# new\n" + python("f", "new"),
    ),
    "renamed": (python("f", "g"), python("f", "g", fixed="g"), python("f", "h"), python("f", "h", fixed="h")),
    "renamed and fixed": (python("f"), python("f", fixed="f"), python("g", fixed="g"), None),
    "taken, and a function added": (SAVE, SAVE + RELEASE, SAVE + RELEASE + "\n\n" + python("load"), None),
    "taken among imports": ("import a\n", "import a\nimport c\n", "import a\nimport b\nimport c\n", None),
    "taken among calls": ("  run(a);\n", "  run(a);\n  run(c);\n", "  run(a);\n  run(b);\n  run(c);\n", None),
    "blanks beside": ("a\nb \nc\n", "a\nb \nC\n", "a\nb\nc\n", "a\nb\nC\n"),
    "blanks under, with CRLF": ("a\r\nb\r\n", "a\r\nB\r\n", "a \r\nb\t\r\n", "a \r\nB\r\n"),
    "taken without its blanks": ("a\nb\n", "a\nB \n", "a\nB\n", None),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_in_doubt_it_is_a_conflict(isolated, case):
    assert classify(*DOUBTFUL[case])[0].state == "conflict"


@pytest.mark.parametrize("case", SETTLED)
def test_what_is_not_in_doubt_is_settled(isolated, case):
    *versions, merged = SETTLED[case]
    verdict, text = classify(*versions)
    assert (verdict.state, text) == (("clean", merged) if merged else ("landed", versions[2]))


def test_every_command_gives_the_same_verdict_and_a_person_can_mend_it(fork):
    base, patched, upstream = DOUBTFUL["functions swapped"]
    fork.start({"k.py": base}, one={"k.py": patched})
    fork.upstream.commit({"k.py": upstream}, tag="v1.1")
    fork.run("pin", "v1.1")
    assert "git would put it into f, but it is meant for g" in fork.run("apply", code=3).err
    assert [held["state"] for held in fork.run("split", "--json", code=None).json["held"]] == ["conflict"]
    assert fork.rebase(code=3)["one"]["doubts"]
    fork.resolve({"k.py": python("g", "f", fixed="g")})
    fork.rebase("--continue")
    assert (fork.files("1.0"), fork.files("1.1")) == ({"k.py": patched}, {"k.py": python("g", "f", fixed="g")})


@pytest.mark.parametrize("case", ["functions swapped", "a line taken elsewhere", "a function taken elsewhere"])
def test_what_git_merges_behind_a_mended_conflict_is_checked_too(fork, case):
    base, patched, upstream = DOUBTFUL[case]
    fork.start({"a": lines(), "k": base}, one={"a": lines(l5="one")}, two={"k": patched})
    fork.upstream.commit({"a": lines(l5="theirs"), "k": upstream}, tag="v1.1")
    fork.run("pin", "v1.1")
    fork.run("apply", "--mend", "--dest", "work", code=3)
    work, stored = fork.project.path / "work", fork.stored()
    git(work, "checkout", "--theirs", "a")
    git(work, "add", "a")
    git(work, "cherry-pick", "--continue")
    assert "git merged s/two.patch by itself" in fork.run("export", "--from", work, code=2).err
    assert fork.stored() == stored
    amend(work, {"k": "as a person resolved it\n"})
    fork.run("export", "--from", work)
    assert fork.files("1.1") == {"a": lines(l5="one"), "k": "as a person resolved it\n"}


def test_a_person_can_accept_a_doubted_merge(fork):
    base, patched, upstream = DOUBTFUL["functions swapped"]
    fork.start({"k": base}, one={"k": patched})
    fork.upstream.commit({"k": upstream}, tag="v1.1")
    fork.run("pin", "v1.1")
    assert "Git merged it" in fork.run("apply", "--mend", "--dest", "work", code=3).err
    fork.run("export", "--from", "work", "--yes")
    assert fork.files("1.1") == {"k": (fork.project.path / "work/k").read_text()} != {"k": upstream}


def test_trailing_blanks_are_reported(fork):
    fork.start({"a": lines(l4="blank ")}, one={"a": lines(l4="blank ", l5="fix")})
    fork.upstream.commit({"a": lines(l4="blank")})
    assert "trailing blanks at a:5 (hunk 1)" in fork.run("rebase").out
    assert fork.files()["a"] == lines(l4="blank", l5="fix")


def test_a_patch_that_undoes_lines_of_a_conflicting_one_has_not_landed(fork):
    fork.start({"a": lines()}, one={"a": lines(l5="one", l25="one")}, two={"a": lines(l5="one")})
    fork.upstream.commit({"a": lines(l5="theirs")})
    assert fork.rebase("--dry-run", "--no-explain", code=3)["two"]["waits_for"] == ["s/one.patch"]


def test_a_revert_beside_another_change_is_not_taken_for_a_rewrite(fork):
    fork.start({"a": lines()}, one={"a": lines(l5="fix")})
    fork.upstream.commit({"a": lines(l5="fix")}, tag="v1.1")
    fork.rebase()
    fork.upstream.commit({"a": lines(l6="beside it")})
    one = fork.rebase("--no-explain", code=3)["one"]
    assert (one["state"], one["restored"]) == ("conflict", True)


@pytest.mark.parametrize("left", [SAVE + RELEASE, SAVE + "\n\n" + python("load")], ids=["function", "line"])
def test_a_revert_of_part_of_a_hunk_is_seen(fork, left):
    fixed = {"a.py": SAVE + RELEASE + "\n\n" + python("load")}
    fork.start({"a.py": SAVE}, one=fixed)
    fork.upstream.commit(fixed, tag="v1.1")
    fork.rebase()
    fork.upstream.commit({"a.py": left})
    assert fork.rebase("--dry-run", "--no-explain", code=3)["one"]["restored"]


def test_each_conflict_is_explained_once_or_not_at_all(fork):
    fork.start({"a": lines(), "b": lines()}, one={"a": lines(l5="one")}, two={"b": lines(l5="two")})
    bad = fork.upstream.commit({"a": lines(l5="theirs"), "b": lines(l5="theirs")})
    assert "bisecting" not in fork.run("rebase", "--no-explain", code=3).err
    assert "bisecting" not in fork.run("rebase", "--skip", code=3).err
    fork.run("rebase", "--abort")
    assert fork.run("rebase", code=3).err.count("bisecting") == 2
    ran = fork.run("rebase", "--skip", "--json", code=3)
    assert "bisecting" not in ran.err
    assert ran.json["patches"][1]["first_bad"] == bad
