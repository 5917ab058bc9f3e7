"""`open-prs`, through the command line, PyGithub and git, against the fake."""

import base64
import io
import multiprocessing
import signal

import manual
import pytest
from github_fake.state import Token
from support import git, lines, snapshot

from patchstack.forge import transport
from patchstack.state import records

A, B = "patchstack/fixes/fix-a", "patchstack/fixes/fix-b"
FIRST_THREE = {"fix-a": "open", "fix-b": "open", "fix-c": "open", "fix-d": "queued"}


def test_the_first_three_are_opened_and_a_second_run_changes_nothing(scene, tmp_path):
    (tmp_path / "home/.gitconfig").write_text("[push]\nfollowTags = true\ngpgSign = true\n[core]\nautocrlf = true\n")
    assert scene.open_prs() == FIRST_THREE
    pull = scene.pulls[0]
    assert [one.title for one in scene.pulls] == ["Fix a", "Fix b", "Fix c"]
    fault, _, command, issue = pull.body.split("\n\n")[1:-1]
    assert (fault, command, issue) == ("It overflows.", "```\npython -m pytest tests/test_a.py\n```", "Part of #77.")
    assert git(scene.fork.path, "log", "--format=%B", f"main..{A}") == "Fix a\n\nIt overflows."
    assert git(scene.fork.path, "diff", "--name-only", "main", A).split() == ["a.py", "tests/test_a.py"]
    url = f"{scene.hub.url}/up/lib/pull/1"
    assert scene.patch("a").main.meta.message.endswith(f"\n\nUpstream-Status: Submitted\nUpstream-PR: {url} [open]\n")

    scene.repo.commit({"news.txt": "Upstream moves on.\n"})
    writes, files = scene.hub.writes, snapshot(scene.project.patches)
    assert set(scene.open_prs().values()) == {"unchanged", "queued"}
    assert (scene.hub.writes, snapshot(scene.project.patches)) == (writes, files)

    secrets = scene.hub.TOKEN.encode(), base64.b64encode(f"x-access-token:{scene.hub.TOKEN}".encode())
    assert not [path for path, data in snapshot(tmp_path).items() for secret in secrets if secret in data]


@pytest.mark.parametrize(("answer", "code", "opened"), [("y\n", 0, 3), ("n\n", 2, 0), ("", 2, 0)])
def test_it_shows_its_plan_and_asks_first(scene, monkeypatch, answer, code, opened):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    ran = scene.run("open-prs", code=code)
    assert f"From me/lib to up/lib:\n  open   {A}: Fix a\n" in ran.err
    assert len(scene.pulls) == opened
    assert bool(scene.hub.writes) == bool(opened)


def test_a_dry_run_prints_titles_and_bodies_with_or_without_a_token(scene, monkeypatch):
    scene.open_prs("--max-open", "1")
    writes, files = scene.hub.writes, snapshot(scene.project.patches)
    assert scene.open_prs("--dry-run") == FIRST_THREE | {"fix-a": "unchanged"}
    monkeypatch.delenv("GH_TOKEN")
    asked = len(scene.hub.log)
    ran = scene.run("open-prs", "--dry-run")
    assert [line for line in ran.out.splitlines() if line.startswith("Fix")] == ["Fix b", "Fix c"]
    assert ran.out.count("It overflows.") == ran.out.count("Part of #77.") == 2
    assert "no GitHub token" in ran.err
    assert (len(scene.hub.log), scene.hub.writes, snapshot(scene.project.patches)) == (asked, writes, files)


def test_an_edit_updates_in_place_and_keeps_what_people_wrote(scene):
    scene.open_prs()
    a, b, c = scene.pulls
    a.body = f"Ping.\n{a.body}\nThanks!".replace("\n", "\r\n")
    b.title, b.body = "A better title", b.body.replace("It overflows.", "It overflows, says the maintainer.")
    c.body = "All new."
    said, head = b.body, c.head
    for name in "abc":
        scene.edit(name, scene.fixed(name, l20="more"), f"Fix {name} properly\n\nIt wraps.")
    assert list(scene.open_prs().values()) == ["update", "update", "update", "queued"]
    assert (a.title, a.body[:7], a.body[-9:]) == ("Fix a properly", "Ping.\r\n", "\r\nThanks!")
    assert "It wraps." in a.body and "overflows" not in a.body
    assert (b.title, b.body) == ("A better title", said)
    assert (c.body, len(scene.pulls)) == ("All new.", 3) and c.head != head
    assert git(scene.fork.path, "log", "--format=%s", f"main..{A}") == "Fix a properly"
    assert set(scene.open_prs().values()) == {"unchanged", "queued"}


def test_a_maintainers_commit_is_never_overwritten(scene):
    scene.open_prs("--max-open", "1")
    theirs = scene.fork.commit(scene.fixed("a", l12="theirs"), "Tidy", branch=A)
    scene.repo.commit({"news.txt": "n\n"})
    assert scene.open_prs("--max-open", "1")["fix-a"] == "unchanged"

    scene.edit("a", scene.fixed("a", l20="ours"))
    assert scene.open_prs("--max-open", "1")["fix-a"] == "update"
    assert git(scene.fork.path, "rev-parse", f"{A}^") == theirs
    both = scene.fixed("a", l12="theirs", l20="ours")
    assert git(scene.fork.path, "show", f"{A}:a.py") == both["a.py"].strip()

    head = scene.fork.tip(A)
    scene.edit("a", scene.fixed("a", l12="not theirs", l20="ours"))
    assert list(scene.open_prs("--max-open", "2", code=3).values())[:2] == ["blocked", "open"]
    scene.edit("a", both)
    scene.open_prs("--max-open", "2")
    assert scene.fork.tip(A) == head


def test_a_commit_that_arrives_during_the_run_or_a_strangers_branch_is_kept(scene):
    scene.open_prs("--max-open", "1")
    scene.edit("a", scene.fixed("a", l20="ours"))
    made = []
    scene.hub.fail(
        "GET", "/me/lib.git/info/refs", skip=1, then=lambda: made.append(scene.fork.commit({"x": "x"}, branch=A))
    )
    assert "cannot push" in scene.run("open-prs", "--yes", code=2).err
    made.append(scene.fork.commit({"y": "y"}, branch=B, start="main"))
    assert scene.fork.tip(A) == made[0]
    assert scene.open_prs(code=3) == {"fix-a": "update", "fix-b": "blocked", "fix-c": "open", "fix-d": "open"}
    assert scene.fork.tip(B) == made[1]


def test_a_closed_one_is_left_alone_and_frees_its_place(scene):
    scene.open_prs()
    a, b, _ = scene.pulls
    a.close()
    b.close()
    b.fork_deleted = True
    scene.forget()
    scene.edit("a", scene.fixed("a", l20="more"), "Fix a anew")
    assert scene.open_prs() == {"fix-a": "closed", "fix-b": "closed", "fix-c": "unchanged", "fix-d": "open"}
    assert (a.state, a.title, scene.fork.tip(A)) == ("closed", "Fix a", a.head)


def test_neither_a_renamed_patch_nor_another_grouping_makes_a_second_one(scene):
    scene.open_prs("--max-open", "1")
    folder = scene.project.patches / "fixes"
    (folder / "fix-a.patch").rename(folder / "first.patch")
    (folder / "series").write_text((folder / "series").read_text().replace("fix-a", "first"))
    assert scene.open_prs("--by", "series") == {"all": "tracked"}
    assert list(scene.open_prs("--max-open", "2").items())[:2] == [("fix-a", "update"), ("fix-b", "open")]
    assert [pull.branch for pull in scene.pulls] == [A, B]


def test_each_part_of_a_divided_patch_has_its_own_life(scene):
    scene.open_prs("--max-open", "0")
    (scene.project.patches / "fixes/series").write_text("")
    scene.project.add("both", ("Fix", scene.fixed("a") | scene.fixed("b") | scene.fixed("c")))
    assert scene.open_prs("--max-open", "2") == {"fix--a": "open", "fix--b": "open", "fix--c": "queued"}
    assert [pull.title for pull in scene.pulls] == ["Fix (a.py)", "Fix (b.py)"]
    scene.pulls[0].squash()
    scene.pulls[1].squash()
    assert scene.open_prs() == {"fix": "open"}
    assert git(scene.fork.path, "diff", "--name-only", f"{scene.pulls[2].head}^!") == "c.py"


def test_a_conflict_holds_up_one_patch_and_the_chosen_ones_go_alone(scene):
    scene.repo.commit(scene.fixed("a", l5="theirs"))
    assert scene.open_prs("--patch", "fix-c") == {"fix-c": "open"}
    assert scene.open_prs(code=3) == {"fix-b": "open", "fix-c": "unchanged", "fix-d": "open"}
    assert [pull.title for pull in scene.pulls] == ["Fix c", "Fix b", "Fix d"]


def test_an_update_takes_out_no_patch_that_is_only_held_up(scene):
    scene.project.add("fixes", ("More for a", scene.fixed("a", l20="more")))
    scene.open_prs("--max-open", "1")
    (pull,) = scene.pulls
    assert pull.title == "Fix a; More for a"
    assert "### More for a" in pull.body
    writes = scene.hub.writes
    assert scene.open_prs("--patch", "more-for-a") == {"fix-a": "waiting"}
    scene.repo.commit({"a.py": lines(l1="# a", l20="theirs")})
    assert scene.open_prs("--max-open", "1", code=3)["fix-a"] == "waiting"
    assert scene.hub.writes == writes


def test_patches_that_were_sent_apart_are_not_sent_again_together(scene):
    scene.project.add("fixes", ("More for a", scene.fixed("a", l20="more")))
    for name in ("more-for-a", "fix-a"):
        assert scene.open_prs("--patch", name) == {name: "open"}
    writes = scene.hub.writes
    actions = scene.open_prs("--max-open", "2")
    assert (actions["fix-a"], actions["more-for-a"]) == ("unchanged", "unchanged")
    scene.forget()
    assert scene.open_prs("--max-open", "2")["fix-a"] == "waiting"
    assert scene.hub.writes == writes


def test_other_peoples_pull_requests_on_the_same_lines_are_shown_before_the_question(scene, monkeypatch):
    other = scene.hub.fork(scene.repo, "other/lib")
    changes = {
        "near": scene.fixed("a", l5="my way"),
        "same": scene.fixed("b"),
        "far": {"c.py": lines(l1="# c", l9="x")},
    }
    for name, files in changes.items():
        other.commit(files, branch=name, start="main")
        scene.repo.add_pull(other, name, f"Theirs, {name}\x1b[2J")
    scene.repo.commit({f"{name}.py": "new\n" * 4 + lines(l1=f"# {name}") for name in "abc"})
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    shown = scene.run("open-prs", code=2).err.partition("Go on?")[0]
    assert f"as {A}:\n  {scene.hub.url}/up/lib/pull/1 by other: Theirs, near[2J (a.py:9)\n" in shown
    assert "far" not in shown
    steps = scene.run("open-prs", "--yes", "--json").json["pull_requests"]
    assert [(step["action"], [one["number"] for one in step["overlaps"]]) for step in steps] == [
        ("open", [1]),
        ("tracked", [2]),
        ("open", []),
        ("open", []),
    ]


def test_ours_are_found_among_250_pull_requests(scene):
    other = scene.hub.fork(scene.repo, "other/lib")
    git(other.path, "branch", A, "main")
    for count, wanted in ((120, "1"), (128, "2")):
        for _ in range(count):
            scene.repo.add_pull(other, A)
        scene.open_prs("--max-open", wanted)
    assert len(scene.pulls) == 250
    scene.hub.log.clear()
    assert scene.open_prs() == FIRST_THREE | {"fix-a": "unchanged", "fix-b": "unchanged"}
    assert [e.query.get("page", "1") for e in scene.hub.log if e.query.get("state") == "open"] == ["1", "2", "3"]
    assert [pull.number for pull in scene.pulls if pull.fork is scene.fork] == [121, 250, 251]


@pytest.mark.parametrize(
    ("fault", "code", "posts"),
    [
        ({"status": 502, "after": True}, 0, 1),
        ({"hang": True, "after": True}, 0, 1),
        ({"status": 502}, 2, 2),
        ({"status": 429, "headers": {"Retry-After": "1"}}, 0, 2),
        ({"status": 403, "headers": {"Retry-After": "3600"}}, 2, 2),
    ],
    ids=["502-after", "time-out-after", "502-before", "short-rate-limit", "long-rate-limit"],
)
def test_a_failed_creation_never_makes_a_second_one(scene, monkeypatch, fault, code, posts):
    monkeypatch.setattr(transport, "TIMEOUT", 2 if "hang" in fault else 20)
    scene.hub.fail("POST", "/pulls", **fault)
    scene.run("open-prs", "--yes", "--max-open", "1", code=code)
    scene.open_prs("--max-open", "1")
    assert [pull.branch for pull in scene.pulls] == [A]
    assert [path.rpartition("/")[2] for _, path in scene.hub.writes] == ["git-receive-pack", *["pulls"] * posts]


def test_a_kill_before_or_after_any_write_never_makes_a_second_one(scene):
    def killed_at(verb, path, after):
        scene.hub.fail(verb, path, hang=True, after=after, then=lambda: process.kill())
        process = multiprocessing.get_context("fork").Process(target=scene.open_prs, args=("--max-open", "1"))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL

    push = "POST", "git-receive-pack"
    for steps in ((push, ("POST", "/pulls")), (push, ("PATCH", "/pulls/1"))):
        for step in steps:
            for after in (False, True):
                killed_at(*step, after)
        assert scene.open_prs("--max-open", "1")["fix-a"] == "unchanged"
        assert [(pull.title, pull.branch) for pull in scene.pulls] == [(scene.patch("a").main.meta.subject, A)]
        scene.edit("a", message="Fix a properly")


@pytest.mark.parametrize(
    ("token", "fork", "said"),
    [
        ("", "me/lib", ["no GitHub token", "gh auth login"]),
        ("expired", "me/lib", ["Bad credentials", "GH_TOKEN"]),
        ("narrow", "me/lib", ["lacks the scope public_repo", "gh auth refresh"]),
        ("forkless", None, ["the fork you/lib does not exist", "gh repo fork up/lib"]),
        ("forkless", "me/lib", ["may not push to me/lib", "--fork"]),
        ("forkless", "you/other", ["not a fork of up/lib", "gh repo fork"]),
        ("forkless", "lib", ["does not name a GitHub repository", "OWNER/REPO"]),
        ("actions", None, ["not accessible by integration", "classic token"]),
    ],
)
def test_what_is_missing_is_named_with_the_next_step(hub, upstream, project, monkeypatch, token, fork, said):
    upstream.commit({"a": "a"})
    repo = hub.create("up/lib", upstream.path)
    hub.fork(repo, "me/lib")
    hub.create("you/other", upstream.path)
    hub.tokens |= {"narrow": Token("me", ("gist",)), "forkless": Token("you"), "actions": Token(None, None)}
    project.run("init", "--git", repo.url)
    monkeypatch.setenv("GH_TOKEN", token)
    ran = project.run("open-prs", "--yes", *(["--fork", fork] if fork else []), code=2)
    assert [words for words in said if words not in ran.err] == []
    assert not hub.writes


def test_a_push_that_needs_the_workflow_scope_says_so(scene):
    hook = scene.fork.path / "hooks/pre-receive"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(
        "#!/bin/sh\necho 'refusing to create or update workflow `ci.yml` without `workflow` scope'\nexit 1\n"
    )
    hook.chmod(0o755)
    assert "gh auth refresh --scopes workflow" in scene.run("open-prs", "--yes", code=2).err
    assert not scene.pulls


def test_a_body_holds_what_was_measured_for_this_very_patch_or_nothing(scene, monkeypatch, tmp_path):
    test = "import pathlib\n\n\ndef test_a():\n    assert 'fixed' in pathlib.Path('a.py').read_text()\n"
    scene.edit("a", {"tests/test_a.py": test})
    scene.run("test", "--prove", "--patch", "fixes/fix-a.patch")
    case = {"name": "scan", "stock_ms": 2, "patched_ms": 2.5, "ratio": 1.25}
    run = {"version": "1.0", "environment": "A GPU", "ratio": 1.25, "noise": 1.01, "problems": [], "cases": [case]}
    for name, timed in (("a", "a"), ("b", "abcd")):
        patches = [scene.patch(one).name for one in timed]
        records.save("bench", scene.patch(name).main.diff.fingerprint, "a gpu", run | {"patches": patches})
    scene.open_prs()
    a, b, _ = scene.pulls
    for words in (
        "| 1 passed | 1 failed |",
        "only this change applied to 1.0: 1.250 of stock",
        "| scan | 2.000 | 2.500 |",
    ):
        assert words in a.body
    assert "|" not in b.body

    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("PATCHSTACK_CACHE_DIR", str(tmp_path / "another-machine"))
        assert scene.open_prs()["fix-a"] == "unchanged"
    scene.edit("a", scene.fixed("a", l20="more"))
    assert scene.open_prs()["fix-a"] == "update"
    assert "|" not in a.body


def test_a_merge_frees_a_patch_that_waited_and_a_rebase_moves_the_open_ones(scene):
    scene.edit("b", message="Fix b\n\nDepends-On: fix-a.patch")
    assert scene.open_prs() == {"fix-a": "open", "fix-c": "open", "fix-d": "open"}
    merged = scene.pulls[0].squash()
    assert scene.open_prs() == {"fix-b": "open", "fix-c": "unchanged", "fix-d": "unchanged"}
    scene.run("rebase")
    assert scene.open_prs() == {"fix-b": "unchanged", "fix-c": "update", "fix-d": "update"}
    assert {git(scene.fork.path, "rev-parse", f"{pull.head}^") for pull in scene.pulls[1:]} == {merged}
    scene.repo.commit(scene.fixed("a", l5="fixed better"), tag="v1.1")
    assert (scene.status()["a"]["upstream"], list(scene.status()["a"]["pins"].values())) == (
        "retired",
        ["applies", "retired"],
    )


def test_a_dry_run_falls_back_to_the_base_pin_where_upstream_is_out_of_reach(scene, monkeypatch):
    scene.run("split")
    scene.repo.path.rename(scene.repo.path.with_name("away"))
    monkeypatch.delenv("GH_TOKEN")
    assert scene.open_prs("--dry-run") == FIRST_THREE
    assert "cannot fetch" in scene.run("split", code=2).err


def test_a_new_fix_is_not_hidden_in_a_pull_request_that_was_closed_meanwhile(scene):
    scene.open_prs("--max-open", "1")
    scene.pulls[0].close()
    scene.project.add("fixes", ("More for a", scene.fixed("a", l25="more")))
    first = scene.run("open-prs", "--dry-run", "--json").json["pull_requests"][0]
    assert first["action"] == "closed" and "lacks fixes/more-for-a.patch" in first["note"]
    scene.run("status", "--record")
    actions = scene.open_prs("--max-open", "4")
    assert (actions["fix-a"], actions["more-for-a"]) == ("closed", "open")


def test_the_commands_in_the_docs(scene, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    scene.edit("a", {"tests/test_a.py": "def test_a():\n    assert 'fixed' in open('a.py').read()\n"})
    (scene.project.patches / "fixes/series").write_text("fix-a.patch\n")
    sending, following = manual.blocks("docs/fork/pull-requests.md")
    split, plan, _, status = (scene.run(*command).out for command in manual.commands(sending))
    assert "passed" in split
    assert "It overflows." in plan
    assert [pull.title for pull in scene.pulls] == ["Fix a"]
    assert "open" in status

    other = scene.hub.fork(scene.repo, "other/lib")
    other.commit(scene.fixed("a"), branch="overflow", start="main")
    scene.repo.add_pull(other, "overflow", "Theirs")
    scene.pulls[0].close()
    for command in manual.commands(following.replace("SERIES/FILE.patch=NUMBER", "fixes/fix-a.patch=2")):
        scene.run(*command)
    assert [value.rpartition("/")[2] for value in scene.patch("a").main.meta.trailers("Upstream-PR")] == [
        "1 [closed]",
        "2 [open]",
    ]
