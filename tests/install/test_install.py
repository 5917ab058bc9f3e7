import io
import json
import shutil
import subprocess

import pytest
from environments import EXTENSION, LIBRARY, PATCHED, SETTINGS, Venv, release, source, wheel
from support import Upstream, commit, snapshot

from patchstack.python.environment import distributions


def install(project, env, *args, code=0):
    return project.run("install", "--python", env.path, *args, code=code)


def steps(ran):
    return [(step["action"], step["name"], (step["new"] or "").partition("+")[0]) for step in ran.json["steps"]]


def test_the_installed_release_is_patched_and_put_back(demo, env, upstream, tmp_path, monkeypatch):
    env.add_stock("1.0")
    (demo.patches / "guard.py").write_text("def check(): pass\n")
    before, inode = env.state(), (env.site / EXTENSION).stat().st_ino

    assert f"keeps {EXTENSION}" in install(demo, env, "--dry-run").out
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "--yes" in install(demo, env, code=2).err
    assert env.state() == before

    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert "1.0 with all 2 patches" in install(demo, env).out
    assert (env.site / "demo/a.py").read_text() == PATCHED
    assert (env.site / EXTENSION).stat().st_ino == inode
    env.run("import sys; sys.dont_write_bytecode = False; import patchstack_guard; patchstack_guard.check()")
    after = env.state()
    again = install(demo, env, "--json").json
    assert (again["changed"], again["doctor"]["ok"], env.state()) == (False, True, after)

    # An edited stack is installed over the first build. Undo still goes back to the start.
    demo.add("s", ("Three", {"demo/b.py": "three = 3\n"}))
    install(demo, env, "--yes")
    assert env.run("import demo.b; print(demo.b.three)") == "3"

    shutil.rmtree(upstream.path)
    shutil.rmtree(tmp_path / "cache")
    assert ("restore", "demo", "1.0") in steps(install(demo, env, "--undo", "--yes", "--json"))
    assert env.state() == before
    assert not (env.site / "__pycache__").exists()
    assert "nothing to undo" in install(demo, env, "--undo").err


def test_a_fresh_environment_gets_the_newest_that_fits_and_what_that_lacks(demo, env):
    before = env.state()
    assert "lacks helper" in install(demo, env, "--yes", code=2).err
    assert "3.0 needs base>=2, and there is 1.5" in install(demo, env, "--yes", "--upstream", "3.0", code=2).err
    assert env.state() == before

    files = {"helper.py": "def main(): print('helped')\n"}
    wheel(env.links, "helper", "1", files, ["deep"], entry_points__txt="[console_scripts]\nhelper = helper:main\n")
    wheel(env.links, "helper", "2", files, ["base>=2"])  # pip alone would take this one, and replace base
    wheel(env.links, "base", "2", {"base/__init__.py": ""})
    wheel(env.links, "deep", "1", {"space/deep.py": ""})
    assert steps(install(demo, env, "--yes", "--json")) == [
        ("leave", "base", "1.5"),
        ("add", "deep", "1"),
        ("add", "helper", "1"),
        ("add", "demo", "2.0"),
    ]
    assert subprocess.check_output([env.path / "bin/helper"]) == b"helped\n"
    env.pip("check")

    env.add("later", "1", {"later.py": ""}, ["deep"])
    assert steps(install(demo, env, "--undo", "--yes", "--json"))[1] == ("leave", "deep", "1")
    env.pip("uninstall", "--yes", "later")
    install(demo, env, "--undo", "--yes")
    assert env.state() == before


def test_what_a_killed_pip_left_is_not_taken_for_a_package(env):
    shutil.copytree(env.site / "base-1.5.dist-info", env.site / "~ase-1.5.dist-info")
    (env.site / "gone-1.dist-info").mkdir()
    assert [found.name for found in distributions(env.site)] == ["base"]


def test_pip_can_take_over_and_undo_then_leaves_its_work_alone(demo, env):
    env.add_stock("1.0")
    install(demo, env, "--yes")
    env.pip("install", wheel(env.links, "demo", "3.0", {"demo/__init__.py": ""}))
    assert not (env.site / EXTENSION).exists()
    theirs = env.state()
    assert "another installer has replaced" in install(demo, env, "--undo", "--yes").out
    assert env.state() == theirs


def test_an_extension_that_does_not_go_with_the_chosen_release_is_set_aside(demo, env):
    (demo.patches / "install.toml").write_text('extension_changes = ["2.0"]')
    env.add("helper", "1", {})
    env.add_stock("1.0")
    before = env.state()
    install(demo, env, "--yes")
    assert f"sets aside {EXTENSION}" in install(demo, env, "--yes", "--upstream", "2.0").out
    assert not (env.site / EXTENSION).exists()
    install(demo, env, "--yes", "--undo")
    assert env.state() == before


def test_upstreams_branch_is_installed_and_then_kept(demo, env, upstream):
    upstream.commit(release("3.0", "base") | {"demo/a.py": source(l3="one"), "demo/new.py": ""})
    install(demo, env, "--yes", "--upstream", "main")
    upstream.commit({"demo/newer.py": ""})
    assert not install(demo, env, "--json").json["changed"]
    demo.add("s", ("Three", {"demo/b.py": "three = 3\n"}))
    install(demo, env, "--yes")
    assert sorted(path.stem for path in env.site.glob("demo/*.py")) == ["__init__", "a", "b", "new"]


def test_a_release_without_patches(demo, env, tmp_path):
    env.add_stock("0.9")
    assert "1.0 is the next release" in install(demo, env, "--dry-run").out
    newer = Venv(tmp_path / "newer")
    newer.add("base", "1.5", {})
    newer.add_stock("4.0")
    assert "4.0 is newer than every release" in install(demo, newer, "--yes", code=2).err


def test_the_users_own_changes_are_not_dropped_unasked(demo, env):
    env.add_stock("1.0", **{"demo/a.py": source(l10="mine")})
    before = env.state()
    assert "would stop running: demo/a.py" in install(demo, env, "--yes", code=2).err
    assert "--upstream 1.0" in demo.run("doctor", "--python", env.path, code=1).err
    install(demo, env, "--yes", "--upstream", "1.0")
    install(demo, env, "--yes", "--undo")
    assert env.state() == before

    (env.site / "demo/a.py").write_text(source(l3="one", l10="mine", l20="two"))
    assert "holds every patch already" in install(demo, env).out


def test_an_editable_install_is_set_aside_and_its_checkout_untouched(demo, env, tmp_path):
    checkout = tmp_path / "checkout"
    (checkout / "demo").mkdir(parents=True)
    for name, text in (release("1.0") | LIBRARY | {EXTENSION: "ELF"}).items():
        (checkout / name).write_text(text)
    direct = json.dumps({"url": checkout.as_uri(), "dir_info": {"editable": True}})
    files = {"__editable__.demo.pth": f"{checkout}\n"}
    env.add("demo", "1.0", files, direct_url__json=direct, top_level__txt="demo\ndemo_cuda\n")
    before, theirs = env.state(), snapshot(checkout)
    install(demo, env, "--yes")
    assert env.run("import demo; print(demo.__path__[0])") == str(env.site / "demo")
    assert (env.site / EXTENSION).read_text() == "ELF"
    install(demo, env, "--yes", "--undo")
    assert (env.state(), snapshot(checkout)) == (before, theirs)


def test_a_build_that_does_not_import_changes_nothing(demo, env):
    env.add_stock("1.0")
    before = env.state()
    demo.add("s", ("Break", {"demo/__init__.py": "__version__ = '1.0'\nimport absent\n"}))
    assert "No module named 'absent'" in install(demo, env, "--yes", code=1).err
    assert env.state() == before


def test_environments_that_cannot_be_installed_into(demo, env, tmp_path, monkeypatch):
    assert "lacks base" in install(demo, Venv(tmp_path / "bare"), "--yes", code=2).err
    monkeypatch.setenv("PYTHONPATH", str(demo.apply()))
    assert "off PYTHONPATH" in install(demo, env, "--yes", code=2).err


def test_the_activated_environment_is_taken_only_where_no_other_could_be_meant(demo, env, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(env.path))
    assert demo.run("install", "--undo", "--json").json["python"] == str(env.python)
    (demo.patches / "install.toml").unlink()
    assert "either could be meant" in demo.run("install", "--undo", code=2).err


def test_a_companion_is_added_and_a_stock_one_is_told_of(demo, env, tmp_path):
    other = Upstream(tmp_path / "conv")
    other.commit(release("1.0", name="conv"), tag="v1.0")
    demo.run("--stack", "conv", "init", "--git", other.path)
    demo.run("--stack", "conv", "pin", "v1.0")
    demo.run("--stack", "conv", "apply", "--dest", "conv-work")
    commit(demo.path / "conv-work", {"conv/wide.py": ""}, "Widen")
    demo.run("--stack", "conv", "export", "--from", "conv-work", "--series", "wide")
    with (demo.patches / "conv/stack.toml").open("a") as manifest:
        manifest.write(SETTINGS)
    (demo.patches / "install.toml").write_bytes(b'\xef\xbb\xbffoundations = ["base"]\r\ncompanions = ["conv"]\r\n')
    env.add_stock("1.0")
    assert steps(install(demo, env, "--yes", "--json"))[1:] == [("replace", "demo", "1.0"), ("add", "conv", "1.0")]
    env.run("import conv.wide")

    demo.run("--stack", "conv", "install", "--python", env.path, "--undo", "--yes")
    env.add("conv", "2.0", {"conv/__init__.py": ""})
    ran = install(demo, env, "--json")
    assert steps(ran)[1:] == [("leave", "demo", "1.0"), ("leave", "conv", "2.0")]
    assert [check["state"] for check in ran.json["doctor"]["checks"] if check["name"] == "conv"] == ["warn"]

    shutil.rmtree(other.path)
    shutil.rmtree(tmp_path / "cache")
    assert "taken to be unpatched" in demo.run("doctor", "--python", env.path).out


@pytest.mark.parametrize("text", ["foundations = 'base'", "keep = []", "foundations = [", "extension_changes = ['x']"])
def test_a_wrong_install_toml_is_named(project, upstream, text):
    project.run("init", "--git", upstream.path)
    (project.patches / "install.toml").write_text(text)
    assert "install.toml: " in project.run("install", code=2).err
