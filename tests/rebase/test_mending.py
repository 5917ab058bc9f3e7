"""A rebase that stops: the checkout, going on, giving up, and being killed."""

import itertools
import os
import shutil
import signal
import sys

import pytest
from support import git, lines

MENDED = {"a": lines(l5="theirs and one")}, {"b": lines(l5="theirs and three")}


@pytest.fixture
def broken(fork):
    """Two of four patches conflict with v1.1."""
    fork.start(
        {"a": lines(), "b": lines()},
        zero={"c": "c\n"},
        one=("# A heading\n\nWhy.", {"a": lines(l5="one")}),
        two={"a": lines(l5="one", l20="two")},
        three={"b": lines(l5="three")},
    )
    fork.upstream.commit({"a": lines(l5="theirs"), "b": lines(l5="theirs")}, tag="v1.1")
    return fork


@pytest.fixture
def stopped(broken):
    broken.before = broken.stored()
    broken.rebase(code=3)
    return broken


def test_conflicts_are_mended_one_after_another_and_stored_at_once(stopped):
    fork, old, meta = stopped, stopped.files(), stopped.stack.by_name["s/one.patch"].main.meta
    assert fork.report["checkout"] == str(fork.checkout)
    assert git(fork.checkout, "status", "--short") == "UU a"
    assert git(fork.checkout, "log", "--format=%s", "upstream..") == "zero"
    fork.resolve(MENDED[0])
    git(fork.checkout, "cherry-pick", "--continue")
    assert fork.states("--continue", code=3) == {"zero": "clean", "one": "clean", "two": "clean", "three": "conflict"}
    assert git(fork.checkout, "status", "--short") == "UU b"
    assert fork.stored() == fork.before
    fork.resolve(MENDED[1])
    patches = fork.rebase("--continue")
    assert [name for name, patch in patches.items() if patch["mended"]] == ["one", "three"]
    assert fork.files() == {"a": lines(l5="theirs and one", l20="two"), **MENDED[1], "c": "c\n"}
    assert fork.files("1.0") == old
    assert fork.stack.by_name["s/one.patch"].main.meta == meta
    assert not fork.checkout.parent.exists()


def test_a_patch_is_retired_by_skip_or_by_taking_upstreams_side(stopped):
    old = stopped.files()
    stopped.rebase("--skip", code=3)
    stopped.resolve({"b": lines(l5="theirs")})
    assert stopped.run("-C", stopped.checkout, "rebase", "--continue").out.count("retired by your decision") == 2
    assert stopped.files() == {"a": lines(l5="theirs", l20="two"), "b": lines(l5="theirs"), "c": "c\n"}
    assert stopped.files("1.0") == old


def test_only_one_rebase_waits_and_abort_leaves_nothing(stopped):
    assert "in progress" in stopped.run("rebase", code=2).err
    stopped.rebase("--dry-run", code=3)
    stopped.run("rebase", "--abort")
    assert stopped.stored() == stopped.before
    assert not stopped.checkout.parent.exists()


def test_an_unfinished_resolution_is_refused(stopped):
    def refusal(code):
        return stopped.run("rebase", "--continue", code=code).err

    assert "a is not resolved yet" in refusal(3)
    git(stopped.checkout, "add", "a")
    assert "a still has conflict markers" in refusal(3)
    (stopped.checkout / "a").write_text(MENDED[0]["a"])
    assert "a has changes that git has not been given" in refusal(2)
    git(stopped.checkout, "add", "a")
    (stopped.checkout / "forgotten").touch()
    assert "forgotten has changes" in refusal(2)
    (stopped.checkout / "forgotten").unlink()
    git(stopped.checkout, "cherry-pick", "--abort")
    assert "holds nothing of s/one.patch" in refusal(2)
    git(stopped.checkout, "commit", "--amend", "-m", "Reworded")
    assert "the commits before s/one.patch were changed" in refusal(2)
    (stopped.checkout / ".git/patchstack-rebase.json").write_text("{")
    assert "is damaged" in refusal(2)
    stopped.run("rebase", "--abort")
    assert stopped.stored() == stopped.before


def test_edits_to_the_stack_during_a_rebase_are_never_overwritten(stopped):
    path, text = stopped.project.patches / "s/one.patch", stopped.before["s/one.patch"]
    stopped.resolve(MENDED[0])
    path.write_bytes(text.replace(b"+one", b"+uno"))
    assert "s/one.patch has changed since" in stopped.run("rebase", "--continue", code=2).err
    path.write_bytes(text.replace(b"Subject: ", b"Subject: Better "))
    stopped.rebase("--continue", code=3)
    stopped.rebase("--skip")
    assert stopped.stack.by_name["s/one.patch"].main.meta.subject == "Better one"


def test_a_folder_in_the_way_is_left_alone(broken):
    broken.checkout.mkdir(parents=True)
    (broken.checkout / "mine").touch()
    assert "is in the way" in broken.run("rebase", code=2).err
    broken.run("rebase", "--abort", code=2)
    assert (broken.checkout / "mine").exists()


def killed(project, args, step):
    """Run a command in a child that gets SIGKILL just before its step-th write in the project. False if it ended."""
    if not (child := os.fork()):
        steps = itertools.count()

        def watch(event, details):
            if event == "subprocess.Popen":
                writes = str(project.path) in str(details[2])
            elif event == "open":
                writes = details[2] & (os.O_WRONLY | os.O_RDWR) and str(project.path) in str(details[0])
            else:
                events = ("os.rename", "os.remove", "os.mkdir", "shutil.rmtree")
                writes = event == "ctypes.dlopen" or (event in events and str(project.path) in str(details[0]))
            if writes and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            project.run(*args, code=None)
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.fixture(params=[6, pytest.param(1, marks=pytest.mark.slow)], ids=["some steps", "each step"])
def stride(request):
    return request.param


def kills(fork, stride, *args):
    """Yield after a kill at one step of a command after another, each time from the same start."""
    saved = shutil.copytree(fork.project.path, fork.project.path.with_name("saved"), symlinks=True)
    for step in itertools.count(0, stride):
        shutil.rmtree(fork.project.path)
        shutil.copytree(saved, fork.project.path, symlinks=True)
        if not killed(fork.project, args, step):
            assert step > 1
            return shutil.rmtree(saved)
        yield


@pytest.fixture
def small(fork):
    fork.start({"a": lines(), "b": lines()}, one={"a": lines(l5="one")}, three={"b": lines(l5="three")})
    fork.upstream.commit({"a": lines(l5="theirs"), "b": lines(l5="theirs")}, tag="v1.1")
    fork.run("pin", "v1.1")
    return fork


def test_a_kill_while_stopping_loses_nothing(small, stride):
    before = small.stored()
    for _ in kills(small, stride, "rebase", "--onto", "1.1"):
        assert small.stored() == before
        if not small.checkout.exists():
            small.rebase("--onto", "1.1", code=3)
        assert git(small.checkout, "status", "--short") == "UU a"


def test_a_kill_between_two_conflicts_keeps_the_first_resolution(small, stride):
    small.rebase(code=3)
    small.resolve(MENDED[0])
    for _ in kills(small, stride, "rebase", "--continue"):
        small.run("rebase", "--continue", code=3)
        assert git(small.checkout, "status", "--short") == "UU b"
        assert (small.checkout / "a").read_text() == MENDED[0]["a"]


def test_a_kill_while_storing_leaves_the_old_stack_or_the_new(small, stride):
    small.rebase(code=3)
    small.rebase("--skip", code=3)
    small.resolve(MENDED[1])
    before, seen = small.stored(), []
    for _ in kills(small, stride, "rebase", "--continue"):
        left = small.stored()
        if small.checkout.exists():
            small.run("rebase", "--continue")
        seen.append((left, small.stored()))
    after = small.stored()
    assert small.files() == {"a": lines(l5="theirs"), **MENDED[1]}
    assert all(pair in ((before, after), (after, after)) for pair in seen)
    assert seen[0][0] == before != seen[-1][0]


def test_a_kill_while_giving_up(small):
    small.rebase(code=3)
    for _ in kills(small, 1, "rebase", "--abort"):
        if small.checkout.exists():
            small.run("rebase", "--abort")
        small.rebase(code=3)
