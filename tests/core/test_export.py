from support import Project, amend, commit, git, lines, snapshot, tree_id


def rebase_i(work, script):
    git(work, "rebase", "-i", "upstream", GIT_SEQUENCE_EDITOR=f"sed -i '{script}'")


def export(project, work, *args):
    return project.run("export", "--from", work, "--json", *args).json


def listed(project, series):
    return (project.patches / series / "series").read_text()


def test_unchanged_commits_change_no_byte(forked):
    before = snapshot(forked.patches)
    for args in ([], ["--upstream", "1.0"], ["--series", "two"]):
        work = forked.apply(*args)
        git(work, "rebase", "--force-rebase", "upstream")
        assert export(forked, work)["files"] == []
    assert snapshot(forked.patches) == before


def test_an_amended_commit_changes_its_patch_and_refreshes_those_on_the_same_file(forked):
    work = forked.apply()
    rebase_i(work, "1s/pick/edit/")
    amend(work, {"a.txt": "top\n" + lines(l10="first")})
    git(work, "rebase", "--continue")
    result = export(forked, work)
    assert (result["edited"], result["files"]) == (["one/first.patch"], ["one/first.patch", "two/third.patch"])
    assert tree_id(forked.apply(dest="again")) == tree_id(work)
    assert export(forked, work)["files"] == []


def test_a_reworded_commit_keeps_its_file(forked):
    work = forked.apply()
    git(work, "commit", "--amend", "-m", "Quite another subject")
    assert export(forked, work)["files"] == ["two/third.patch"]
    assert "Subject: Quite another subject\n" in (forked.patches / "two/third.patch").read_text()


def test_reordering_and_dropping_keep_the_series_comments(forked):
    (forked.patches / "one/series").write_text("# top\nfirst.patch # why\n# about the second\nsecond.patch\n")
    work = forked.apply()
    rebase_i(work, "1{h;d};2G;3d")
    assert export(forked, work)["removed"] == ["two/third.patch"]
    assert listed(forked, "one") == "# top\n# about the second\nsecond.patch\nfirst.patch # why\n"
    assert listed(forked, "two") == ""
    assert not (forked.patches / "two/third.patch").exists()


def test_a_new_commit_joins_the_series_asked_for(forked):
    work = forked.apply()
    commit(work, {"a.txt": lines(l10="first", l8="third", l6="fourth")}, "Fourth: a/b $(x)")
    assert export(forked, work, "--series", "one")["added"] == ["one/fourth-a-b-x.patch"]
    assert (forked.apply("--series", "one", dest="again") / "a.txt").read_text() == lines(l10="first", l6="fourth")


def test_a_checkout_of_one_series_leaves_the_others_alone(forked):
    work = forked.apply("--series", "two")
    amend(work, {"a.txt": lines(l8="better")})
    assert export(forked, work)["files"] == ["two/third.patch"]
    assert (forked.apply(dest="again") / "a.txt").read_text() == lines(l10="first", l8="better")


def test_a_variant_follows_an_edit_to_the_patch_before_it(forked):
    old = forked.apply("--upstream", "1.0", dest="old")
    amend(old, {"a.txt": lines(l12="old", l10="first", l8="variant")})
    assert export(forked, old)["files"] == ["two/1.0/third.patch"]
    work = forked.apply("--series", "one")
    rebase_i(work, "1s/pick/edit/")
    amend(work, {"a.txt": lines(l10="edited")})
    git(work, "rebase", "--continue")
    export(forked, work)
    assert (forked.apply("--upstream", "1.0", dest="old") / "a.txt").read_text() == lines(
        l12="old", l10="edited", l8="variant"
    )


def test_an_older_checkout_does_not_undo_anothers_export(forked):
    mine, theirs = forked.apply(dest="mine"), forked.apply(dest="theirs")
    amend(theirs, {"theirs.txt": "theirs\n"})
    commit(theirs, {"new.txt": "new\n"}, "New")
    export(forked, theirs)
    rebase_i(mine, "2s/pick/edit/")
    amend(mine, {"mine.txt": "mine\n"})
    git(mine, "rebase", "--continue")
    assert export(forked, mine)["edited"] == ["one/second.patch"]
    assert {"mine.txt", "theirs.txt", "new.txt"} <= set(git(forked.apply(), "ls-files").split())

    amend(mine, {"clash.txt": "mine\n"})
    before = snapshot(forked.patches)
    assert "two/third.patch has changed both" in forked.run("export", "--from", mine, code=3).err
    assert snapshot(forked.patches) == before


def test_unfinished_work_is_refused(forked):
    work = forked.apply()
    (work / "a.txt").write_text("unsaved")
    assert "uncommitted" in forked.run("export", "--from", work, code=2).err
    git(work, "commit", "-a", "--fixup", "HEAD")
    assert "--autosquash" in forked.run("export", "--from", work, code=2).err


def test_a_patch_cannot_be_dropped_from_another_pin(forked):
    work = forked.apply("--upstream", "1.0")
    git(work, "reset", "--hard", "HEAD~")
    assert "Applies-To" in forked.run("export", "--from", work, code=2).err


def test_export_finds_the_stack_from_a_checkout_elsewhere(forked, tmp_path):
    work = forked.apply(dest=tmp_path / "elsewhere")
    amend(work, {"c.txt": "c\n"})
    assert Project(work).run("export", "--json").json["edited"] == ["two/third.patch"]


def test_a_pull_request_recorded_since_apply_survives_an_edit(forked):
    work = forked.apply()
    path = forked.patches / "two/third.patch"
    path.write_text(path.read_text().replace("\n---\n", "\nUpstream-PR: #7\n---\n"))
    for name in ("c.txt", "d.txt"):
        amend(work, {name: "more\n"})
        assert export(forked, work)["edited"] == ["two/third.patch"]
        assert "\nUpstream-PR: #7\n" in path.read_text()


def test_an_export_killed_before_its_receipt_can_be_run_again(forked):
    work = forked.apply()
    receipt = (work / ".git/patchstack.json").read_bytes()
    amend(work, {"c.txt": "c\n"})
    commit(work, {"d.txt": "d\n"}, "New")
    export(forked, work)
    (work / ".git/patchstack.json").write_bytes(receipt)
    assert export(forked, work)["files"] == []


def test_what_a_test_run_leaves_behind_stays_out_of_a_patch(forked):
    work = forked.apply()
    commit(work, {"new.py": "x = 1\n", "tests/__pycache__/new.pyc": b"\0"}, "New")
    (name,) = export(forked, work)["added"]
    assert "new.py\n" in (text := (forked.patches / name).read_text())
    assert "pyc" not in text


def test_a_dependency_on_no_patch_is_named_when_it_is_stored(forked):
    work = forked.apply()
    git(work, "commit", "--amend", "-m", "Third", "-m", "Depends-On: one/second.patch")
    assert "Depends-On" not in forked.run("export", "--from", work).err
    rebase_i(work, "2d")
    assert "third.patch: 'Depends-On: one/second.patch' names no patch" in forked.run("export", "--from", work).err
