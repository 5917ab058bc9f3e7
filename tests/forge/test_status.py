"""`status`: pins, pull requests, and what upstream really holds."""

import shutil

import pytest
from github_fake.state import Token
from support import git, lines, snapshot


def states(row):
    return [(pull["number"], pull["state"]) for pull in row["pull_requests"]]


def test_it_shows_reviews_checks_mergeability_merges_and_the_first_release(scene):
    scene.open_prs("--max-open", "4")
    a, b, c, d = scene.pulls
    scene.repo.commit({"news.txt": "n\n"}, tag="v1.1")
    a.squash()
    b.close()
    c.reviews, c.checks = [("maintainer", "APPROVED")], {"ci": "success"}
    d.reviews, d.checks = [("maintainer", "CHANGES_REQUESTED")], {"ci": "failure"}
    assert (scene.status()["a"]["upstream"], scene.status()["a"]["release"]) == ("landed", None)
    for tag in ("v1.2rc1", "v1.2", "v1.10"):
        scene.repo.commit(scene.fixed("d", l5=tag), tag=tag)
    files = snapshot(scene.project.patches)
    rows = [line.split(None, 2)[2] for line in scene.run("status").out.splitlines()[1:]]
    assert [" ".join(row.split()) for row in rows] == [
        "landed in 1.2 PR 1 merged",
        "absent PR 2 closed",
        "absent PR 3 open, approved, checks passing, mergeable",
        "conflict PR 4 open, changes requested, checks failing, conflicts",
    ]
    link = f"[PR 1]({scene.hub.url}/up/lib/pull/1)"
    assert f"| fixes/fix-a.patch | applies | landed in 1.2 | {link} merged |" in scene.run("status", "--markdown").out
    assert snapshot(scene.project.patches) == files


def test_content_decides_and_not_the_pull_requests_state(scene):
    scene.open_prs()
    scene.pulls[0].squash()
    scene.repo.commit({"a.py": lines(l1="# a"), "tests/test_a.py": None}, "Revert")
    scene.repo.commit(scene.fixed("b") | {"tests/test_b.py": "t\n"} | scene.fixed("c"), "Something else")
    report = scene.status()
    assert [report[name]["upstream"] for name in "abcd"] == ["absent", "landed", "partial", "absent"]
    assert [states(report[name]) for name in "abcd"] == [[(1, "merged")], [(2, "open")], [(3, "open")], []]
    assert scene.open_prs()["fix-a"] == "merged"


def test_a_merge_is_recorded_and_shown_offline(scene):
    scene.open_prs()
    scene.forget()
    scene.pulls[0].squash()
    assert scene.status("--record")["recorded"] == [f"fixes/fix-{name}.patch" for name in "abc"]
    assert scene.patch("a").main.meta.trailers("Upstream-Status") == ["Accepted"]
    assert scene.status("--record")["recorded"] == []

    scene.pulls[1].squash()
    asked = len(scene.hub.log)
    offline = scene.status("--offline")
    assert len(scene.hub.log) == asked
    scene.hub.fail(status=503, times=99)
    shutil.rmtree(scene.repo.path)
    for report in (offline, scene.status()):
        assert report["offline"] is True
        assert [(report[name]["upstream"], states(report[name])) for name in "ab"] == [
            ("landed", [(1, "merged")]),
            ("absent", [(2, "open")]),
        ]
    assert "Offline: pull requests are shown as last recorded" in scene.run("status").out


@pytest.mark.parametrize("token", ["", "actions"])
def test_it_needs_no_token_of_a_person(scene, monkeypatch, token):
    scene.open_prs("--max-open", "1")
    scene.pulls[0].squash()
    scene.hub.tokens["actions"] = Token(None, None)
    monkeypatch.setenv("GH_TOKEN", token)
    report = scene.status()
    assert (report["offline"], states(report["a"])) == (False, [(1, "merged")])


def test_someone_elses_pull_request_is_tracked_until_it_is_given_up(scene, monkeypatch):
    other = scene.hub.fork(scene.repo, "other/lib")
    other.commit(scene.fixed("a"), branch="overflow", start="main")
    theirs = scene.repo.add_pull(other, "overflow", "Theirs")
    assert "no pull request 9" in scene.run("status", "--track", "fixes/fix-a=9", code=2).err
    assert "no patch 'fix-z'" in scene.run("status", "--track", "fix-z=1", code=2).err
    assert scene.status("--track", "fixes/fix-a=#1")["a"]["pull_requests"][0]["author"] == "other"
    with monkeypatch.context() as without:
        without.delenv("GH_TOKEN")
        foreseen = scene.open_prs("--dry-run")
    assert scene.open_prs() == foreseen == {"fix-a": "tracked", "fix-b": "open", "fix-c": "open", "fix-d": "open"}
    assert (theirs.title, theirs.body) == ("Theirs", "")
    theirs.close()
    assert scene.open_prs("--max-open", "4")["fix-a"] == "open"
    assert sorted(states(scene.status()["a"])) == [(1, "closed"), (5, "open")]


@pytest.mark.parametrize(
    "trailer",
    [
        "upstream-pr:  12 \r",
        "Upstream-PR: up/lib#12",
        "Upstream-PR: https://example.org/up/lib/pull/12/files#top",
        "Upstream-Status: Submitted [https://example.org/up/lib/pull/12]",
    ],
)
def test_a_pull_request_is_read_as_people_type_it(upstream, project, trailer):
    upstream.commit({"a": "a\n"}, tag="v1.0")
    project.start(upstream, "v1.0").add("s", (f"Fix\n\n{trailer}\n", {"a": "b\n"}))
    assert states(project.run("status", "--offline", "--json").json["patches"][0]) == [(12, "unknown")]


def test_the_matrix_needs_no_network_and_never_guesses(upstream, project, tmp_path):
    upstream.commit({"a": lines(l5="older"), "b": lines(), "c": lines(), "d": lines(l5="older")}, tag="v1.0")
    upstream.commit({"a": lines(), "d": lines()}, tag="v2.0")
    upstream.commit({"b": lines(l5="fixed")}, tag="v3.0")
    project.start(upstream, "v2.0", "v1.0", "v3.0")
    trailers = {"c": "\n\nApplies-To: >=2\nDepends-On: a.patch"}
    project.add("s", *((name + trailers.get(name, ""), {name: lines(l5="fixed")}) for name in "dabc"))
    (project.patches / "s/1.0").mkdir()
    git(upstream.path, "checkout", "-q", "--detach", "v1.0")
    upstream.commit({"d": lines(l5="fixed")})
    (project.patches / "s/1.0/d.patch").write_text(git(upstream.path, "format-patch", "-1", "--stdout"))
    upstream.path.rename(tmp_path / "away")

    def matrix():
        rows = project.run("status", "--offline", "--json").json["patches"]
        return [[*row["pins"].values(), row["upstream"], row["release"], row["held"]] for row in rows]

    assert matrix() == [
        ["variant", "applies", "applies", "absent", None, None],
        ["conflict", "applies", "applies", "absent", None, None],
        ["applies", "applies", "landed", "landed", "3.0", None],
        ["not-for-pin", "applies", "applies", "absent", None, "waiting: needs s/a.patch"],
    ]
    shutil.rmtree(tmp_path / "cache/git")
    assert matrix()[2:] == [["unknown"] * 4 + [None, None], ["not-for-pin"] + ["unknown"] * 3 + [None, None]]
    assert "the source of 1.0 is not cached" in project.run("status", "--offline").out
