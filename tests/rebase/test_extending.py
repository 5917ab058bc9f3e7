"""A team's stack on top of a vendor's: `init --extends` and `update`."""

import shutil

import pytest
from support import ROOT, Project, amend, commit, git, lines, snapshot, tree_id

from patchstack.stack import store

OLD = {"l30": "old"}  # where 1.0 differs from 2.0


class Scene:
    """The vendor mends line 10 of `a`, and `b`. The team changes line 13 of `a`, within the context of the first."""

    def __init__(self, upstream, folder):
        upstream.commit({"a": lines(**OLD), "b": lines()}, tag="v1.0")
        upstream.commit({"a": lines()}, tag="v2.0")
        self.upstream = upstream
        self.vendor = Project(folder / "vendor").start(upstream, "v2.0", "v1.0")
        self.vendor.add("fixes", ("Fix a", {"a": lines(l10="vendor")}), ("Fix b", {"b": lines(l5="vendor")}))
        self.team = Project(folder / "team")
        self.run = self.team.run
        self.run("init", "--extends", "../vendor")
        self.team.add("ours", ("Ours", {"a": lines(l10="vendor", l13="ours")}))

    def a(self, pin="2.0"):
        return (self.team.apply("--upstream", pin) / "a").read_text()

    def vendor_adds(self, **changed):
        self.vendor.add("more", ("More", {"a": lines(**{"l10": "vendor", **changed})}))

    def update(self, *args, code=0):
        return self.run("update", "--json", *args, code=code).json

    def resolve(self, text):
        (self.team.path / "build/update/a").write_text(text)
        git(self.team.path / "build/update", "add", "a")

    @property
    def own_files(self):
        return sorted(snapshot(self.team.patches / "ours"))


@pytest.fixture
def scene(upstream, tmp_path):
    return Scene(upstream, tmp_path)


def states(patches):
    return {patch["name"]: patch["state"] for patch in patches}


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_it_gives_the_same_commits_anywhere_whatever_became_of_the_other_stack(scene, tmp_path, monkeypatch):
    head = git(scene.team.apply(), "rev-parse", "HEAD")
    assert scene.a("1.0") == lines(l10="vendor", l13="ours", **OLD)
    assert scene.run("update").out == "up to date\n"
    shutil.rmtree(scene.vendor.path)
    monkeypatch.setenv("PATCHSTACK_CACHE_DIR", str(tmp_path / "another-cache"))
    clone = Project(tmp_path / "clone")
    shutil.copytree(scene.team.patches, clone.patches)
    assert git(clone.apply(), "rev-parse", "HEAD") == head
    assert "cannot find the stack to extend" in clone.run("update", code=2).err
    shutil.rmtree(clone.patches / "@inherited")
    assert "Restore that folder" in clone.run("apply", code=2).err


def test_the_copy_reaches_a_clone_whatever_the_repository_ignores_or_converts(scene, tmp_path):
    scene.vendor.add("build", ("Build", {"c": "c\r\n"}))
    scene.update()
    git(scene.team.path, "init", "-q")
    commit(scene.team.path, {".gitignore": "build/\n/adding\n", ".gitattributes": "* text eol=lf\n"})
    git(tmp_path, "clone", "-q", scene.team.path, "clone")
    assert snapshot(tmp_path / "clone/patches") == snapshot(scene.team.patches)


def test_a_patch_that_was_moved_and_changed_is_known_again(scene):
    scene.vendor.add("more", ("Atop\n\nDepends-On: fixes/fix-b.patch", {"c": "c\n"}))
    assert "is needed by more/atop.patch" in scene.run("update", "--without", "fix-b").err
    scene.vendor.run("move", "fix-b", "--to", "more", "--before", "atop")
    replace_in(scene.vendor.patches / "more/fix-b.patch", "+vendor", "+again")
    assert "changed   more/fix-b.patch (was fixes/fix-b.patch)" in scene.run("update").out
    assert (scene.team.apply() / "b").read_text() == lines()


def test_a_variant_of_ours_keeps_its_message_over_an_update(scene):
    work = scene.team.apply("--upstream", "1.0")
    git(work, "reset", "-q", "--hard", "HEAD~")
    commit(work, {"a": lines(l10="vendor", l13="ours", l28="too", **OLD)}, "Ours\n\nThe old release needs more.")
    scene.run("export", "--from", work, "--skip-pin", "2.0")
    scene.vendor_adds(l11="more")
    scene.update()
    assert scene.a("1.0") == lines(l10="vendor", l11="more", l13="ours", l28="too", **OLD)
    assert scene.a() == lines(l10="vendor", l11="more", l13="ours")
    assert "needs more" in (scene.team.patches / "ours/1.0/ours.patch").read_text()


def test_an_update_merges_follows_the_pins_and_can_be_undone(scene):
    work = scene.vendor.apply()
    git(work, "reset", "-q", "--hard", "HEAD~")
    amend(work, {"a": lines(l10="vendor, again")})
    scene.vendor.run("export", "--from", work, "--yes")
    scene.upstream.commit({"a": "top\n" + lines()}, tag="v3.0")
    scene.vendor.run("rebase", "--onto", "v3.0")
    scene.vendor.run("unpin", "2.0")
    before = snapshot(scene.team.patches)
    planned = scene.update("--dry-run")
    assert snapshot(scene.team.patches) == before
    assert (result := scene.update()) == planned
    assert states(result["inherited"]) == {"fixes/fix-a.patch": "changed", "fixes/fix-b.patch": "removed"}
    assert (result["pins_added"], result["pins_removed"]) == (["3.0"], ["2.0"])
    assert scene.a("3.0") == "top\n" + lines(l10="vendor, again", l13="ours")
    assert scene.a("1.0") == lines(l10="vendor, again", l13="ours", **OLD)
    assert scene.own_files == ["ours.patch", "series"]
    scene.run("undo")
    assert snapshot(scene.team.patches) == before


def test_what_the_other_stack_took_retires_and_the_rest_stays(scene):
    scene.team.add("ours", ("Two\n\nDepends-On: ours.patch", {"a": lines(l10="vendor", l13="ours", l20="x", l25="y")}))
    scene.vendor_adds(l13="ours", l20="x")
    assert states(scene.update()["patches"]) == {"ours/ours.patch": "landed", "ours/two.patch": "partial"}
    assert scene.own_files == ["series", "two.patch"]
    assert "Depends-On" not in (scene.team.patches / "ours/two.patch").read_text()
    assert scene.a() == lines(l10="vendor", l13="ours", l20="x", l25="y")


def test_a_patch_that_was_taken_for_new_releases_only_stays_for_the_old(scene):
    scene.vendor.add("more", ("Theirs\n\nApplies-To: >=2.0", {"a": lines(l10="vendor", l13="ours")}))
    scene.update()
    assert scene.own_files == ["1.0/ours.patch", "series"]
    assert scene.a("1.0") == lines(l10="vendor", l13="ours", **OLD)


@pytest.mark.parametrize(("flag", "line"), [("--continue", "both"), ("--skip", "theirs"), ("--abort", "ours")])
def test_a_conflict_waits_and_one_answer_serves_every_pin(scene, flag, line):
    scene.vendor_adds(l13="theirs")
    before = snapshot(scene.team.patches)
    assert states(scene.update(code=3)["patches"]) == {"ours/ours.patch": "conflict"}
    assert snapshot(scene.team.patches) == before
    assert "in progress" in scene.run("update", code=2).err
    shutil.rmtree(scene.vendor.path)
    scene.resolve(lines(l10="vendor", l13="both"))
    scene.run("update", flag)
    assert (scene.a(), scene.a("1.0")) == (lines(l10="vendor", l13=line), lines(l10="vendor", l13=line, **OLD))
    assert not (scene.team.path / "build/update").exists()


def test_a_conflict_on_an_older_pin_alone_waits_too_and_makes_a_variant(scene):
    work = scene.vendor.apply("--upstream", "1.0")
    git(work, "reset", "-q", "--hard", "HEAD~2")
    commit(work, {"a": lines(l10="vendor", l13="theirs", **OLD)}, "Fix a")
    commit(work, {"b": lines(l5="vendor")}, "Fix b")
    scene.vendor.run("export", "--from", work, "--yes")
    assert scene.update(code=3)["onto"] == "1.0"
    scene.resolve(lines(l10="vendor", l13="both", **OLD))
    scene.update("--continue")
    assert (scene.a(), scene.a("1.0")) == (lines(l10="vendor", l13="ours"), lines(l10="vendor", l13="both", **OLD))
    assert scene.own_files == ["1.0/ours.patch", "ours.patch", "series"]


@pytest.mark.parametrize("by_hand", [True, False])
def test_a_patch_that_is_switched_off_stays_off_under_a_new_name(scene, by_hand):
    if by_hand:
        replace_in(scene.team.patches / "stack.toml", "without = []", 'without = ["fix-a"]')
    else:
        scene.update("--without", "fix-a")
    assert (scene.a(), scene.a("1.0")) == (lines(l13="ours"), lines(l13="ours", **OLD))
    scene.team.add("ours", ("Also\n\nDepends-On: fixes/fix-a.patch", {"c": "c\n"}))
    scene.vendor.run("move", "fix-a", "--to", "elsewhere")
    scene.vendor_adds(l7="more")
    scene.update()
    assert scene.a() == lines(l7="more", l13="ours")
    assert "Depends-On: elsewhere/fix-a.patch" in (scene.team.patches / "ours/also.patch").read_text()

    scene.vendor.add("more", ("Atop", {"a": lines(l7="more", l10="vendor, again")}))
    assert "update --without more/atop.patch" in scene.run("update", code=3).err
    scene.update("--without", "more/atop.patch")
    assert scene.a() == lines(l7="more", l13="ours")
    replace_in(scene.team.patches / "stack.toml", "more/atop", "more/typo")
    assert "'more/typo.patch' is no inherited patch" in scene.run("apply", code=2).err


def test_no_change_to_an_inherited_patch_is_lost_in_silence(scene):
    before, work = snapshot(scene.team.patches), scene.team.apply()
    git(work, "rebase", "-q", "--onto", "HEAD~2", "HEAD~")
    assert "fixes/fix-b.patch would change" in scene.run("export", "--from", work, "--yes", code=2).err
    assert "is inherited" in scene.run("move", "ours/ours.patch", "--to", "fixes", code=2).err
    assert "is inherited" in scene.run("unpin", "1.0", code=2).err
    assert "patchstack update" in scene.run("rebase", code=2).err
    scene.upstream.commit({"NEWS": "n\n"})
    assert set(states(scene.run("rebase", "--dry-run", "--json").json["patches"]).values()) == {"clean"}
    assert snapshot(scene.team.patches) == before
    replace_in(scene.team.patches / "@inherited/fixes/fix-b.patch", "Fix b", "Mend b")
    assert "has been edited" in scene.run("update", code=2).err


def test_our_own_pins_and_settings_outlast_an_update(scene):
    scene.upstream.commit({"NEWS": "n\n"}, tag="v3.0")
    scene.run("pin", "v3.0")
    with (scene.team.patches / "stack.toml").open("a") as file:
        file.write("\n[build.env]\nOURS = '1' # why\n")
    with (scene.vendor.patches / "stack.toml").open("a") as file:
        file.write("\n[build.env]\nTHEIRS = '1'\nOURS = '0'\n")
    scene.update()
    assert scene.a("3.0") == lines(l10="vendor", l13="ours")
    scene.vendor.run("rebase", "--onto", "v3.0")
    scene.update()
    manifest = store.load(scene.team.patches).manifest
    assert ([pin.version for pin in manifest.pins], manifest.base) == (["1.0", "2.0", "3.0"], "3.0")
    assert manifest.build.env == {"THEIRS": "1", "OURS": "1"}
    assert "# why" in (scene.team.patches / "stack.toml").read_text()


def test_a_pull_request_that_the_other_stack_carries_is_replaced_once_it_is_switched_off(scene):
    def propose(text):
        git(scene.upstream.path, "checkout", "-q", "--detach", "v2.0")
        git(scene.upstream.path, "update-ref", "refs/pull/7/head", scene.upstream.commit({"c": text}, "Add c"))

    propose("first\n")
    scene.vendor.run("import", "prs", "--commit", "7")
    scene.update()
    propose("second\n")
    assert "update --without prs/add-c.patch" in scene.run("import", "ours", "--commit", "7", code=2).err
    scene.update("--without", "prs")
    assert scene.run("import", "ours", "--commit", "7").out == "added   ours/add-c.patch\n"
    assert (scene.team.apply() / "c").read_text() == "second\n"


def test_only_our_patches_are_sent(scene):
    scene.team.add("ours", ("Atop", {"b": lines(l5="vendor, and ours")}))
    plan = scene.run("open-prs", "--dry-run", "--json").json
    assert [step["patches"] for step in plan["pull_requests"]] == [["ours/ours.patch"]]
    assert [(held["patch"], held["state"]) for held in plan["held"]] == [("ours/atop.patch", "waiting")]
    assert "is inherited" in scene.run("split", "--series", "fixes", code=2).err


def test_a_third_stack_extends_ours_by_its_git_url_and_a_circle_is_refused(scene, tmp_path):
    (scene.vendor.patches / "doctor.py").write_text("")
    scene.update("--without", "fixes/fix-b.patch")
    git(scene.team.path, "init", "-q", "-b", "trunk")
    first = commit(scene.team.path, {".gitignore": "/adding\n/work\n"})
    third = Project(tmp_path / "deeper")
    third.run("init", "--extends", scene.team.path.as_uri())
    assert tree_id(third.apply()) == tree_id(scene.team.apply())
    stack = store.load(third.patches)
    assert (stack.manifest.extends.commit, stack.hook("doctor.py").is_file()) == (first, True)
    scene.team.add("ours", ("New", {"c": "c\n"}))
    assert third.run("update").out == "up to date\n"
    commit(scene.team.path, {})
    assert "added     ours/new.patch" in third.run("update").out

    with (scene.vendor.patches / "stack.toml").open("a") as file:
        file.write('\n[extends]\nstack = "../team"\n')
    assert "in a circle" in scene.vendor.run("update", code=2).err


def test_what_init_refuses(project, upstream):
    upstream.commit({"a": "a\n"})
    assert "cannot find the stack" in project.run("init", "--extends", "mamba", code=2).err
    assert "has no patches/stack.toml" in project.run("init", "--extends", upstream.path, code=2).err
    assert "either --git or --extends" in project.run("init", "--extends", "x", "--git", "y", code=2).err
    assert not project.patches.exists()
    assert "extends no other" in project.start(upstream).run("update", code=2).err


def test_on_the_bundled_stack_with_its_hooks_and_companion(project, real_sdists, tmp_path):
    project.run("init", "--extends", "mamba-ssm")
    ours, bundled = store.load(project.patches), store.load(ROOT / "patches")
    assert [patch.name for patch in ours.patches] == [patch.name for patch in bundled.patches]
    assert ours.hook("doctor.py").read_bytes() == bundled.hook("doctor.py").read_bytes()
    assert project.add("ours", ("Add ours", {"mamba_ssm/ours.py": "OURS = 1\n"})) == ["ours/add-ours.patch"]
    assert sorted(snapshot(project.patches / "ours")) == ["add-ours.patch", "files/mamba_ssm/ours.py", "series"]
    plain = Project(tmp_path / "plain").apply()
    assert git(project.path / "adding", "rev-parse", "HEAD~") == git(plain, "rev-parse", "HEAD")

    companion = ("--stack", "causal-conv1d")
    assert "init --extends" in project.run(*companion, "pin", "1.7.0", code=2).err
    project.run(*companion, "init", "--extends", "causal-conv1d")
    assert store.folder_of(project.patches, "causal-conv1d") == project.patches / "causal-conv1d"
    assert project.run("update").out == project.run(*companion, "update").out == "up to date\n"
    replace_in(project.patches / "stack.toml", 'patchstack = "', 'patchstack = "9')
    assert "Upgrade patchstack" in project.run("update", code=2).err
