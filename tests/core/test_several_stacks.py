"""--stack NAME: a further stack in patches/NAME, beside the main one."""

import pytest
from support import Upstream, commit, lines, snapshot

SECOND = ("--stack", "second")


@pytest.fixture
def both(forked, tmp_path):
    other = Upstream(tmp_path / "other")
    other.commit({"c.txt": lines()}, tag="v7")
    other.commit({"c.txt": lines(l20="new")}, tag="v8")
    forked.run(*SECOND, "init", "--git", other.path)
    forked.run(*SECOND, "pin", "v7")
    forked.run(*SECOND, "apply", "--dest", "other-work")
    commit(forked.path / "other-work", {"c.txt": lines(l3="mine")}, "Mine")
    return forked


def own_files(project):
    return {name: data for name, data in snapshot(project.patches).items() if not name.startswith("second/")}


def test_each_stack_is_changed_alone(both):
    main = own_files(both)
    both.run(*SECOND, "export", "--from", "other-work", "--series", "one")
    both.run(*SECOND, "rebase", "--onto", "v8")
    assert own_files(both) == main

    second = snapshot(both.patches / "second")
    both.add("one", ("More", {"d.txt": ""}))
    both.run("unpin", "1.0")
    assert snapshot(both.patches / "second") == second
    assert [one["name"] for one in both.run(*SECOND, "apply", "--json").json["patches"]] == ["one/mine.patch"]


def test_a_broken_stack_does_not_stop_the_other(both):
    (both.patches / "second/stack.toml").write_text("not toml")
    (both.patches / "second/outside").symlink_to(both.path.parent / "other/c.txt")
    both.add("one", ("More", {"d.txt": ""}))
    assert (both.patches / "second/outside").is_symlink()


def test_a_checkout_never_goes_into_the_wrong_stack(both):
    main = own_files(both)
    both.run("export", "--from", "other-work", "--series", "one", code=None)
    assert own_files(both) == main


def test_a_series_and_a_stack_cannot_share_a_name(both, upstream):
    before = snapshot(both.patches)
    commit(work := both.apply(), {"d.txt": ""})
    assert "holds another stack" in both.run("export", "--from", work, "--series", "second", code=2).err
    assert "is a series" in both.run("--stack", "one", "init", "--git", upstream.path, code=2).err
    assert snapshot(both.patches) == before


def test_names_and_hints(both):
    assert "there is second" in both.run("--stack", "third", "apply", code=2).err
    both.run("--stack", "../patches", "apply", code=2)
    assert "patchstack --stack second pin TAG" in both.run(*SECOND, "apply", "--upstream", "9", code=2).err
    assert "patchstack pin TAG" in both.run("apply", "--upstream", "9", code=2).err
    assert both.run("--stack", "upstream", "apply", "--json").json["version"] == "2.0"  # by its upstream's name


def test_the_bundled_second_stack_is_there_anywhere(project, real_sdists):
    assert "causal-conv1d-" in project.run("--stack", "causal-conv1d", "apply", "--json").json["dest"]
    assert "read-only" in project.run("--stack", "causal-conv1d", "unpin", "1.6.0", code=2).err


def test_other_stacks_may_be_gathered_in_one_folder(both):
    both.run(*SECOND, "export", "--from", "other-work", "--series", "one")
    (both.patches / "stacks").mkdir()
    (both.patches / "second").rename(both.patches / "stacks/second")
    assert [one["name"] for one in both.run(*SECOND, "apply", "--json").json["patches"]] == ["one/mine.patch"]
    both.run("--stack", "third", "init", "--git", both.path.parent / "other")
    assert (both.patches / "stacks/third/stack.toml").is_file()
    assert "second, third" in both.run("--stack", "fourth", "apply", code=2).err
    (both.patches / "stacks/second/outside").symlink_to(both.path.parent / "other/c.txt")
    assert "holds another stack" in both.run("move", "first", "--to", "stacks", code=2).err


def test_advice_names_the_folder_and_the_stack_that_were_given(project, upstream):
    upstream.commit({"a": "a\n"})
    (folder := project.path / "our team").mkdir()
    said = project.run("-C", folder.name, "--stack", "other", "init", "--git", upstream.path).out
    assert f"patchstack -C '{folder}' --stack other pin TAG" in said
