"""A kill before any single change to the file system leaves every import working, and the next run finishes."""

import errno
import itertools
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from environments import EXTENSION, wheel

from patchstack.python.environment import Scheme
from patchstack.python.site import Site

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

LOOK = f"""
import importlib.util, json, os, sys, demo, demo.a
helper = [bool(importlib.util.find_spec(name)) for name in ("helper", "helpers_helper")]
extension = any(os.path.exists(os.path.join(folder, {EXTENSION!r})) for folder in sys.path)
print(json.dumps([demo.BUILD, demo.a.BUILD, helper, extension]))
"""


def package(build):
    return {"demo/__init__.py": f"BUILD = {build!r}\n", "demo/a.py": f"BUILD = {build!r}\n"}


def killed(work, at, layered):
    """Do the work in a child that dies before its change number `at`. Says whether it got that far."""
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        return bool(status)
    changes = itertools.count()

    def hook(event, args):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == at:
            os.kill(os.getpid(), signal.SIGKILL)
        if layered and event == "os.rename" and Path(args[0]).is_dir() and ".patchstack" not in str(args[0]):
            raise OSError(errno.EXDEV, "as overlayfs answers for a folder of an earlier layer")

    try:
        sys.addaudithook(hook)
        work()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize(
    ("direction", "layered"),
    [("install", True), ("undo", False), pytest.param("undo", True, marks=pytest.mark.slow)],
)
def test_a_kill_at_every_step(env, tmp_path, direction, layered):
    env.add("demo", "1.0", package("stock") | {EXTENSION: "ELF"})
    site = Site(str(env.python), Scheme(str(env.site), str(env.path / "bin")))
    new = wheel(env.links, "demo", "1.0+patched", package("patched"))
    helpers = [wheel(env.links, name, "1", {f"{name}.py": ""}) for name in ("helper", "helpers_helper")]

    def install():
        with site.changing():
            if "helper" not in site.ours():
                site.install(site.unpack("_dependencies", helpers))
            if "demo" not in site.ours():
                site.install(site.unpack("demo", [new], [(env.site / EXTENSION, Path(EXTENSION))]))

    def undo():
        with site.changing():
            for names in (["demo"], ["helper", "helpers-helper"]):
                if names[0] in site.ours():
                    site.restore(names)

    before = env.state()
    install()
    after = env.state()
    if direction == "install":
        undo()
    start = shutil.copytree(env.site, tmp_path / "start")
    work, seen = {"install": install, "undo": undo}[direction], set()
    for at in itertools.count():
        if not killed(work, at, layered):
            break
        build, module, helper, extension = json.loads(env.run(LOOK))
        assert (module, extension) == (build, True)
        assert helper == [True, True] or (helper, build) == ([False, False], "stock")
        seen.add(build)
        if at % 2:  # Either command can follow a kill.
            install()
            assert env.state() == after
        undo()
        assert env.state() == before
        shutil.rmtree(env.site)
        shutil.copytree(start, env.site)
    assert seen == {"stock", "patched"}
