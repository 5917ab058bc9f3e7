"""`move` and `quilt`, on a stack with two series and two pins."""

import subprocess

import pytest
from support import git, lines, snapshot, tree_id

from patchstack.stack import store


def names(project):
    return [patch.name for patch in store.load(project.patches).patches]


def trees(project, dest):
    return [tree_id(project.apply("--upstream", pin, dest=f"{dest}-{pin}")) for pin in ("1.0", "2.0")]


def test_a_moved_patch_takes_its_variant_comment_and_dependants_along(forked):
    forked.add("two", ("Needy\n\nDepends-On: one/second.patch, third", {"c.txt": "c\n"}))
    (forked.patches / "one/series").write_text("# Heading\nfirst.patch\n# Why\nsecond.patch # beside\n")
    (forked.patches / "one/1.0").mkdir()
    (forked.patches / "one/1.0/second.patch").write_bytes((forked.patches / "one/second.patch").read_bytes())
    before = trees(forked, "before")
    assert forked.run("move", "second", "--before", "two/third", "--json").json["name"] == "two/second.patch"
    assert (forked.patches / "one/series").read_text() == "# Heading\nfirst.patch\n"
    assert (forked.patches / "two/series").read_text() == "# Why\nsecond.patch # beside\nthird.patch\nneedy.patch\n"
    forked.run("move", "needy", "--to", "three")
    stack = store.load(forked.patches)
    assert [need.name for need in stack.needs(stack.patches[-1])] == ["two/second.patch", "two/third.patch"]
    assert len(stack.by_name["two/second.patch"].variants) == 2
    assert trees(forked, "after") == before


def test_the_files_of_reordered_patches_apply_as_they_are(forked):
    forked.run("move", "two/third.patch", "--before", "one/first.patch")
    assert names(forked) == ["one/third.patch", "one/first.patch", "one/second.patch"]
    work = forked.apply()
    whole = tree_id(work)
    git(work, "reset", "-q", "--hard", "upstream")
    git(work, "am", *(forked.patches / name for name in names(forked)))
    assert tree_id(work) == whole


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["atop", "--before", "first"], 3, "in the new order"),
        (["undo", "--before", "second"], 3, "would change b.txt"),
        (["needy", "--before", "third"], 2, "depends on two/third.patch"),
        (["first", "--after", "first"], 2, "beside itself"),
        (["first", "--to", "one", "--after", "third"], 2, "is not in one"),
        (["first", "--to", "../x"], 2, "cannot name a series"),
        (["first"], 2, "needs one place"),
    ],
)
def test_a_move_that_would_change_or_break_anything_is_refused(forked, args, code, said):
    forked.add(
        "two",
        ("Atop", {"a.txt": lines(l10="again", l8="third")}),
        ("Undo", {"b.txt": lines(l25="new")}),
        ("Needy\n\nDepends-On: third", {"c.txt": "c\n"}),
    )
    before = snapshot(forked.patches)
    assert said in forked.run("move", *args, code=code).err
    assert snapshot(forked.patches) == before


def test_a_flat_series_applies_to_its_pin_with_plain_patch(forked):
    forked.add("two", ("Nothing", {}), ("Rename", {"b.txt": None, "c.txt": lines(l5="second")}))
    (forked.patches / "one/series").write_text("# Heading\nfirst.patch\nsecond.patch # beside\n")
    for pin in ("2.0", "1.0"):  # The second run replaces the first.
        files = forked.run("quilt", "--upstream", pin, "--dest", "flat", "--json").json["patches"]
    flat, work = forked.path / "flat", forked.apply("--upstream", "1.0")
    assert (flat / "series").read_text().startswith("# Heading\nfirst.patch\nsecond.patch # beside\nthird.patch\n")
    whole = tree_id(work)
    git(work, "reset", "-q", "--hard", "upstream")
    for file in files:
        said = subprocess.check_output(["patch", "-p1", "--fuzz=0", "-i", flat / file], cwd=work, text=True)
        assert "offset" not in said
    git(work, "add", "-A")
    assert git(work, "write-tree") == whole

    (flat / "first.patch").write_text("mine")
    assert "were edited" in forked.run("quilt", "--dest", "flat", code=2).err
    assert (flat / "first.patch").read_text() == "mine"


@pytest.mark.parametrize("name", ["second", "second.patch", "one/second", "./patches/one/second.patch"])
def test_a_patch_has_the_same_names_everywhere(forked, name):
    forked.add("two", (f"Fourth\n\nDepends-On: {name}", {"c.txt": "c\n"}))
    answers = [
        forked.run("apply", "--series", "two", "--json"),
        forked.run("test", "--patch", name, "--json", code=1),
        forked.run("split", "--patch", name, "--json"),
        forked.run("diff", name, "--json"),
        forked.run("move", name, "--before", "first", "--json"),
    ]
    assert all("one/second.patch" in answer.out and "one/first.patch" not in answer.out for answer in answers[:4])
    assert answers[4].json["position"] == 1
