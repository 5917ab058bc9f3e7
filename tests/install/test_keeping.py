"""Nothing of the user's is deleted, and what stops running is named."""

import json
import os
import shutil
import stat
import sys
import threading

import pytest
from environments import EXTENSION, STOCK_MAMBA, wheel
from support import ROOT, Project, snapshot

from patchstack.python.environment import Scheme
from patchstack.python.site import Site


def kept(env):
    return b"".join(snapshot(env.site / ".patchstack/kept").values()).decode()


def test_edits_after_install_outlive_undo_and_the_next_install(mamba, env):
    before = env.state()
    mamba.install(env)
    (env.site / "mamba_ssm/tuning.py").write_text("BLOCK = 'first'\n")
    mamba.add("fix", ("More", {"mamba_ssm/more.py": ""}))
    assert "would stop running: mamba_ssm/tuning.py" in mamba.install(env, code=2).err
    assert "are kept: mamba_ssm/tuning.py" in mamba.install(env, "--replace").out

    (env.site / "mamba_ssm/H100.json").write_text("second")
    (env.site / "patchstack_guard.py").write_text("# third")
    ran = mamba.install(env, "--undo")
    assert "mamba_ssm/H100.json" in ran.out
    assert "did not write it: patchstack_guard.py" in ran.err
    assert all(mark in kept(env) for mark in ("first", "second", "third"))
    assert {path: data for path, data in env.state().items() if ".patchstack" not in path} == before


@pytest.mark.slow
def test_what_was_saved_outlives_an_install_after_pip(mamba, env):
    (env.site / "mamba_ssm/H100.json").write_text("mine")
    assert "would stop running: mamba_ssm/H100.json" in mamba.install(env, code=2).err
    mamba.install(env, "--upstream", "1.0")
    stock = wheel(env.links, "mamba_ssm", "1.0", STOCK_MAMBA)
    env.pip("install", "--force-reinstall", stock)
    mamba.follow(env.guard())
    assert "mine" in kept(env)

    env.pip("install", "--force-reinstall", stock)  # Nothing would be lost this time, so nothing piles up.
    assert "kept" not in mamba.install(env).err


def test_edits_to_a_release_with_no_pin_are_told_from_upstreams_own_differences(demo, env):
    env.add_stock("0.9", **{"demo/a.py": "# as it was then\n", "demo/b.py": ""})
    demo.install(env, "--dry-run")
    (env.site / "demo/b.py").write_text("mine = 1\n")
    assert "would stop running: demo/b.py\n" in demo.install(env, code=2).err


def test_another_stacks_patches_are_not_dropped_unasked(mamba, env, tmp_path):
    public, mamba = mamba, Project(tmp_path / "team")
    mamba.run("init", "--extends", public.path)
    public.install(env)
    mamba.add("private", ("Keep ours", {"mamba_ssm/tuning.py": "BLOCK = 128\n"}))
    mamba.install(env)
    private = env.state()
    for args in ([], ["--upstream", "1.0"]):
        assert "lacks: private/keep-ours.patch" in public.install(env, *args, code=2).err
    assert env.state() == private
    assert "private/keep-ours.patch" in public.run("doctor", "--python", env.path).out

    # The public wheel is patched, but it is not what this environment is meant to hold.
    env.pip("install", public.run("build").out.strip())
    assert "meant to hold: private/keep-ours.patch" in env.guard()
    public.install(env, code=2)
    public.follow(public.run("doctor", "--python", env.path, code=1).err)
    assert env.guard("import mamba_ssm.tuning as tuning; assert tuning.BLOCK == 128") == ""

    # Its own stack may drop a patch, and another one may when told to.
    listed = (mamba.patches / "private/series").read_text()
    (mamba.patches / "private/series").write_text("")
    assert "takes out private/keep-ours.patch" in mamba.install(env, "--dry-run").out
    (mamba.patches / "private/series").write_text(listed)
    assert "drops another stack's patches: private/keep-ours.patch" in public.install(env, "--replace").out
    assert env.guard() == ""


@pytest.mark.parametrize("upgrade", [False, True])
def test_what_release_0_1_0_installed_is_undone(demo, env, upgrade):
    def lay_out(state):
        shutil.rmtree(env.site)
        for name, text in json.loads((ROOT / "tests/release/0.1.0-environment.json").read_text())[state].items():
            file = env.site / name.format(python=env.site.parent.name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text)
        return env.state()

    before = lay_out("before")
    lay_out("installed")
    (demo.patches / "guard.py").write_text("def check(): return\n")
    if upgrade:
        record = json.loads(next(env.site.glob("demo-*/patchstack.json")).read_text())
        (demo.patches / "s/series").write_text("one.patch\n")
        assert "lacks: s/two.patch" in demo.install(env, code=2).err
        (demo.patches / "superseded.txt").write_text(f"# 0.1.0\r\n{record['patches'][1]['fingerprint'][:10]}\r\n")
        plan = demo.install(env).out
        assert (f"keeps {EXTENSION}" in plan, "takes out" in plan) == (True, False)
    demo.install(env, "--undo")
    assert env.state() == before


def test_the_lock_holds_between_caches(env, tmp_path, monkeypatch):
    site, entered = Site(str(env.python), Scheme(str(env.site), str(env.path / "bin"))), threading.Event()

    def second():
        with site.changing():
            entered.set()

    before = env.state()
    with site.changing():
        monkeypatch.setenv("PATCHSTACK_CACHE_DIR", str(tmp_path / "another"))
        (thread := threading.Thread(target=second)).start()
        assert not entered.wait(0.3)
    thread.join()
    assert (entered.is_set(), env.state()) == (True, before)


@pytest.mark.parametrize(("umask", "folder", "file"), [(0o077, 0o775, 0o664), (0o022, 0o750, 0o640)])
def test_files_get_the_environments_modes(mamba, env, umask, folder, file):
    group = max(os.getgroups() if os.geteuid() else [4321], default=os.getegid())
    os.chown(env.site, -1, group)
    env.site.chmod(folder)
    before = os.umask(umask)
    try:
        mamba.install(env)
    finally:
        os.umask(before)
    made = [env.site / "patchstack_guard.py", *env.site.glob("mamba_ssm*/**/*"), env.site / "mamba_ssm"]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in made}
    assert modes == {(True, folder), (False, file)}
    saved = (env.site / ".patchstack/saved/mamba-ssm").stat()  # The next member of the group has to write here.
    assert {saved.st_gid, *(path.stat().st_gid for path in made)} == {group}
    assert saved.st_mode & 0o777 == folder


@pytest.mark.slow
def test_an_externally_managed_python_is_respected_as_pip_does(mamba, tmp_path, monkeypatch):
    library = "lib/python{}.{}".format(*sys.version_info)
    system = tmp_path / "system"
    for folder in ("bin", f"{library}/site-packages"):
        (system / folder).mkdir(parents=True)
    for entry in os.scandir(f"{sys.base_prefix}/{library}"):
        if entry.name not in ("site-packages", "EXTERNALLY-MANAGED"):
            (system / library / entry.name).symlink_to(entry.path)
    (system / library / "EXTERNALLY-MANAGED").write_text("[externally-managed]\nError = Use apt.\n")
    shutil.copy(sys.executable, system / "bin/python")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{sys.base_prefix}/lib")
    monkeypatch.delenv("PIP_BREAK_SYSTEM_PACKAGES", raising=False)

    install = ["install", "--python", system, "--dry-run"]
    assert "externally managed" in mamba.run(*install, code=2).err
    assert "-m venv" in mamba.run("doctor", "--python", system, code=1).err
    assert str(system) in mamba.run(*install, "--break-system-packages").out
    monkeypatch.setenv("PIP_BREAK_SYSTEM_PACKAGES", "1")
    mamba.run(*install)
