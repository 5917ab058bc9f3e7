"""`diff` and `undo`."""

import manual
import pytest
from support import commit, git, lines


@pytest.fixture
def rebased(fork):
    fork.start(
        {name: lines() for name in "abcd"},
        still={"a": lines(l5="still")},
        shifted={"b": lines(l5="shifted")},
        shrinks={"c": lines(l5="taken", l25="left")},
        lands={"d": lines(l5="lands")},
    )
    fork.before = fork.stored()
    fork.upstream.commit({"b": "top\n" + lines(), "c": lines(l5="taken"), "d": lines(l5="lands")}, tag="v1.1")
    fork.rebase()
    return fork


STATES = ["unchanged", "refreshed", "changed", "retired"]


def test_diff_says_what_a_rebase_did_to_each_patch(rebased):
    report = rebased.run("diff", "--json").json
    assert (report["old_base"], report["base"], report["pins_added"]) == ("1.0", "1.1", ["1.1"])
    assert [patch["state"] for patch in report["patches"]] == STATES
    text = rebased.run("diff").out
    assert "changed   s/shrinks.patch (new variant for 1.0)\n" in text
    assert "\n    -+taken\n" in text
    assert "+shifted" not in text
    assert [patch["name"] for patch in rebased.run("diff", "lands", "--json").json["patches"]] == ["s/lands.patch"]
    assert "no patch 'absent'" in rebased.run("diff", "absent", code=2).err


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_diff_since_a_commit_of_the_stacks_repository(rebased, object_format):
    assert "not in a git repository" in rebased.run("diff", "--since", "HEAD", code=2).err
    git(rebased.project.path, "init", "-q", f"--object-format={object_format}")
    rebased.run("undo")
    commit(rebased.project.path, {".gitignore": "/adding\n"})
    rebased.run("undo", "--redo")
    assert [patch["state"] for patch in rebased.run("diff", "--since", "HEAD", "--json").json["patches"]] == STATES
    assert "has no commit" in rebased.run("diff", "--since", "nowhere", code=2).err


def test_undo_goes_back_command_by_command_and_redo_forwards(rebased):
    after = rebased.stored()
    assert "would undo rebase" in rebased.run("undo", "--dry-run").out
    assert rebased.stored() == after
    for command in manual.commands(manual.block("docs/fork/rebasing.md", "patchstack undo")):
        rebased.run(*command)
    assert rebased.stored() == rebased.before
    assert rebased.run("undo", "--json").json["command"] == "export"
    assert rebased.stack.patches == []
    rebased.run("undo", "--redo")
    rebased.run("undo", "--redo")
    assert rebased.stored() == after
    assert "nothing to redo" in rebased.run("undo", "--redo", code=2).err


def test_undo_keeps_later_edits_or_refuses(rebased):
    folder = rebased.project.patches / "s"
    texts = {name: (folder / name).read_text() for name in ("still.patch", "shrinks.patch")}
    for name, text in texts.items():
        (folder / name).write_text(text.replace("Subject: ", "Subject: Better "))
    edited = rebased.stored()
    assert "shrinks.patch has been edited since" in rebased.run("undo", code=2).err
    assert rebased.stored() == edited
    (folder / "shrinks.patch").write_text(texts["shrinks.patch"])
    rebased.run("undo")
    assert rebased.stored() == rebased.before | {"s/still.patch": edited["s/still.patch"]}
