"""The GitHub client against the fake, and the fake against GitHub's description."""

import copy
import os
import time

import pytest
from github_fake import api, description
from github_fake.state import Token

from patchstack.errors import PatchstackError
from patchstack.forge import access, transport
from patchstack.forge.github import GitHub

MARKER = "<!-- weekly -->"


@pytest.fixture
def repo(hub, upstream):
    upstream.commit({"a.txt": "a\n"})
    return hub.create("up/lib", upstream.path)


def propose(hub, repo, fork_name="me/lib", **options):
    fork = repo if fork_name == repo.name else hub.fork(repo, fork_name, **options)
    fork.commit({"a.txt": "b\n"}, branch="fix", start="main")
    client = GitHub.signed_in()
    return client, lambda: client.ensure_pull(repo.name, client.repository(fork_name), "fix", "main", "Fix", "Why")


def test_every_route_of_the_fake_is_as_github_describes_it(hub, repo):
    if not (described := description.load()):
        pytest.skip("npm is needed to fetch GitHub's OpenAPI description")
    client, create = propose(hub, repo)
    pull = create()
    client.update_pull(repo.name, pull, "Other", "Text")
    assert client.changed_files(repo.name, pull) == {"a.txt": "@@ -1 +1 @@\n-a\n+b"}
    repo.pulls[0].reviews, repo.pulls[0].checks = [("a", "APPROVED")], {"ci": "success", "lint": None}
    repo.pulls[0].statuses = {"cla": "success"}
    assert client.login() == "me"
    assert client.pull(repo.name, 1).mergeable is True
    assert (client.review_state(repo.name, pull), client.check_state(repo.name, pull)) == ("approved", "pending")
    client.close(repo.name, client.ensure_issue(repo.name, MARKER, "Red", "Why"))
    assert [pull.title for pull in client.open_pulls(repo.name)] == ["Other"]
    assert {(exchange.verb, exchange.template) for exchange in hub.log} == api.ROUTES.keys()
    for exchange in hub.log:
        described.check(exchange)

    wrong = copy.deepcopy(next(exchange for exchange in hub.log if exchange.verb == "POST"))
    del wrong.reply["head"]["repo"]["clone_url"]
    with pytest.raises(AssertionError, match="clone_url"):
        described.check(wrong)


@pytest.mark.parametrize(
    ("fork", "organization", "modifiable"),
    [("me/lib", False, True), ("team/lib", True, False), ("up/lib-fork", True, False), ("up/lib", False, False)],
)
def test_a_pull_request_comes_once_from_any_kind_of_fork(hub, repo, fork, organization, modifiable):
    _, create = propose(hub, repo, fork, organization=organization)
    assert create().number == create().number == 1
    assert [(pull.fork.name, pull.maintainer_can_modify) for pull in repo.pulls] == [(fork, modifiable)]


def test_a_creation_that_another_run_wins_is_found(hub, repo):
    _, create = propose(hub, repo)
    hub.fail("POST", "/pulls", then=lambda: repo.add_pull(hub.repositories["me/lib"], "fix", "Theirs"))
    assert create().title == "Theirs"
    assert len(repo.pulls) == 1


def test_one_issue_is_kept_up_to_date_even_when_its_creation_is_answered_with_502(hub, repo):
    for number in range(120):
        repo.add_issue(f"Other {number}")
    repo.add_pull(repo, "main", body=MARKER)
    client = GitHub.signed_in()
    hub.fail("POST", "/issues", 502, after=True)
    for body in ("First", "First", "x" * 70_000):
        issue = client.ensure_issue(repo.name, MARKER, "Red", body)
    assert [verb for verb, _ in hub.writes] == ["POST", "PATCH"]
    assert (issue.number, len(repo.items), len(issue.body)) == (122, 122, 65_536)
    client.close(repo.name, issue)
    assert client.find_issue(repo.name, MARKER) is None


def test_reads_are_retried_a_bounded_number_of_times(hub, repo):
    hub.fail("GET", "/user", 502, times=2)
    assert GitHub.signed_in().login() == "me"
    hub.fail("GET", "/user", 502, times=99)
    with pytest.raises(PatchstackError, match="502"):
        GitHub.signed_in().login()
    assert len(hub.log) == 6


@pytest.mark.parametrize(
    ("status", "headers", "waits"),
    [
        (429, {"Retry-After": "50"}, [50, 50]),
        (403, {}, [60, 60]),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(int(time.time()) + 7200)}, []),
    ],
    ids=["retry-after", "secondary", "primary"],
)
def test_waits_for_a_rate_limit_are_bounded(hub, monkeypatch, status, headers, waits):
    slept = []
    monkeypatch.setattr(transport.time, "sleep", slept.append)
    hub.fail("GET", "/user", status, "You have exceeded a secondary rate limit", headers, times=99)
    with pytest.raises(PatchstackError, match="rate limit") as caught:
        GitHub.signed_in().login()
    assert slept == waits
    assert "again after" in caught.value.hint


@pytest.mark.parametrize(
    ("reviews", "state"),
    [
        ([], "none"),
        ([("a", "COMMENTED")], "commented"),
        ([("a", "CHANGES_REQUESTED"), ("a", "APPROVED"), ("a", "COMMENTED")], "approved"),
        ([("a", "CHANGES_REQUESTED"), ("b", "APPROVED")], "changes-requested"),
        ([("a", "DISMISSED")], "none"),
    ],
)
def test_each_reviewers_last_verdict_counts(hub, repo, reviews, state):
    repo.add_pull(repo, "main").reviews = reviews
    client = GitHub.signed_in()
    assert client.review_state(repo.name, client.open_pulls(repo.name)[0]) == state


@pytest.mark.parametrize(
    ("checks", "statuses", "state"),
    [
        ({}, {}, "none"),
        ({"a": "success", "b": "skipped"}, {}, "passing"),
        ({"a": "success"}, {"cla": "pending"}, "pending"),
        ({"a": None}, {"cla": "error"}, "failing"),
        ({str(n): "success" for n in range(100)} | {"last": "timed_out"}, {}, "failing"),
    ],
)
def test_check_runs_and_statuses_both_count(hub, repo, checks, statuses, state):
    pull = repo.add_pull(repo, "main")
    pull.checks, pull.statuses = checks, statuses
    client = GitHub.signed_in()
    assert client.check_state(repo.name, client.open_pulls(repo.name)[0]) == state


def test_the_token_comes_from_the_two_variables_then_from_gh(hub, tmp_path, monkeypatch):
    (tmp_path / "gh").write_text(f'#!/bin/sh\n[ "$*" = "auth token --hostname {hub.url[7:]}" ] && echo third\n')
    (tmp_path / "gh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GITHUB_TOKEN", "second\r\n")
    hub.tokens |= {name: Token(name) for name in ("second", "third")}
    for variable, login in (("GH_TOKEN", "me"), ("GITHUB_TOKEN", "second"), ("PATH", "third")):
        assert GitHub.signed_in().login() == login
        monkeypatch.setenv(variable, "")
    with pytest.raises(PatchstackError, match="no GitHub token"):
        GitHub.signed_in()


@pytest.mark.parametrize("url", ["http://ghe.example.org", "https://me:secret@ghe.example.org", "ghe.example.org"])
def test_an_address_that_would_expose_the_token_is_refused(monkeypatch, url):
    monkeypatch.setenv("GITHUB_API_URL", url)
    with pytest.raises(PatchstackError, match="GITHUB_API_URL") as caught:
        access.api_url()
    assert "secret" not in caught.value.problem


@pytest.mark.parametrize("text", ["me/lib", " me/lib\n", "https://github.com/me/lib/", "git@github.com:me/lib.git"])
def test_a_repository_is_named_as_people_paste_it(text):
    assert access.repository_name(text) == "me/lib"


@pytest.mark.parametrize("text", ["lib", "me/..", "../lib", "me/lib?x=1", "me/l b"])
def test_other_text_names_no_repository(text):
    with pytest.raises(PatchstackError, match="does not name"):
        access.repository_name(text)
