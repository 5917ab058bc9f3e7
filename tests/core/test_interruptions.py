"""Kills, Ctrl-C, a full disk and a second run leave everything whole, and the next run works."""

import itertools
import os
import resource
import shutil
import signal
import sys

import pytest
from support import amend, git, snapshot, tree_id

from patchstack import storage
from patchstack.stack import store

WRITES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.copyfile", "ctypes.dlsym", "subprocess.Popen"}


def cut_off(project, args, step, how, ignored=()):
    """Run the command in a fork that gets the signal at its `step`th change to the disk. False if it got through."""
    if not (pid := os.fork()):
        seen = itertools.count()

        def hook(event, _):
            if event in WRITES and event not in ignored and next(seen) == step:
                os.kill(os.getpid(), how)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(hook)
        try:
            os._exit(project.run(*args, code=None).code)
        finally:
            os._exit(99)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL, 130)
    return code != 0


def litter(project):
    return list(project.path.glob(".*patchstack*"))


@pytest.mark.parametrize("exchange", [True, False], ids=["atomic exchange", "plain renames"])
def test_saving_a_stack_killed_at_each_step(forked, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(storage, "RENAME_EXCHANGE", 1 << 20)  # refused, as on NFS
    old = store.load(forked.patches)
    new = old.edited({"one/series": b"second.patch\n", "one/first.patch": None, "two/series": b"", "notes": b"n"})
    monkeypatch.setattr("patchstack.commands.pin.add_pin", lambda *_: (old.manifest.pin(), store.save(old, new)))
    seen = []
    for step in itertools.count():
        if not cut_off(forked, ["pin", "v2.0"], step, signal.SIGKILL):
            break
        assert not exchange or snapshot(forked.patches) in (old.files, new.files)
        now = store.load(forked.patches)
        seen.append([old.files, new.files].index(now.files))
        store.save(now, old)
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}
    assert litter(forked) == []


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_apply_cut_off_over_an_old_checkout_and_a_cold_cache(forked, tmp_path, how):
    trees = [tree_id(forked.apply("--upstream", version)) for version in ("2.0", "1.0")]
    work = forked.path / "work"
    for step in itertools.count(0, 4):
        shutil.rmtree(tmp_path / "cache")
        was_cut = cut_off(forked, ["apply", "--dest", work], step, how, ignored=["os.remove", "os.rmdir", "os.mkdir"])
        assert tree_id(work) in trees
        assert git(work, "status", "--porcelain") == ""
        assert tree_id(forked.apply("--upstream", "1.0")) == trees[1]
        assert litter(forked) == []
        if not was_cut:
            break
    assert step > 12


def test_a_disk_that_takes_no_more(forked):
    work = forked.apply()
    amend(work, {"big": "".join(f"{n}\n" for n in range(20_000))})
    before = snapshot(forked.patches)

    def full_at(size, *args):
        process = forked.spawn(*args, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))
        error = process.communicate()[1].decode()
        assert process.returncode == 2
        assert error.startswith("error: ")

    full_at(60_000, "export", "--from", work)
    assert snapshot(forked.patches) == before
    forked.run("export", "--from", work)
    full_at(60_000, "apply", "--dest", "again")
    assert not (forked.path / "again").exists()
    assert litter(forked) == []
    assert tree_id(forked.apply(dest="again")) == tree_id(work)


def test_runs_at_once(forked, tmp_path):
    shutil.rmtree(tmp_path / "cache")
    for name in "xy":
        (forked.path / f"{name}.patch").write_text(f"--- /dev/null\n+++ b/{name}\n@@ -0,0 +1 @@\n+{name}\n")
    commands = [["apply", "--dest", "work"]] * 2 + [["import", "two", f"{name}.patch"] for name in "xy"]
    for process in [forked.spawn(*command) for command in commands]:
        error = process.communicate()[1]
        assert process.returncode == 0, error
    assert git(forked.apply(), "ls-files").split() == ["a.txt", "b.txt", "x", "y"]
