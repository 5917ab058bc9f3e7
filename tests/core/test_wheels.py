"""The wheel's bytes, its version, and what it must hold."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from support import git
from wheel.wheelfile import WheelFile

from patchstack.errors import CheckFailed
from patchstack.git.objects import Entry
from patchstack.python import wheels

PROJECT = '[project]\nname = "pkg"\nversion = "1.0"\n[tool.setuptools]\npackages = ["pkg"]\n'


@pytest.fixture
def pkg(upstream, project):
    upstream.commit({"pyproject.toml": PROJECT, "pkg/__init__.py": "X = 1\n", "pkg/other.py": ""}, tag="v1.0")
    project.start(upstream, "v1.0").add("s", ("Fix", {"pkg/__init__.py": "X = 2\n"}))
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write("[build]\nisolated = false\n")
    return project


def build(project, *args):
    return Path(project.run("build", *args).out.strip())


def test_the_same_input_gives_the_same_bytes_and_an_edit_replaces_the_install(pkg, tmp_path, monkeypatch):
    first = build(pkg)
    assert re.fullmatch(r"pkg-1\.0\+patchstack\.1\.h[0-9a-f]{10}-py3-none-any\.whl", first.name)
    with WheelFile(first) as archive:  # which checks each file against RECORD
        assert archive.read("pkg/__init__.py") == b"X = 2\n"
        assert all(archive.read(name) is not None for name in archive.namelist())

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("TZ", "Pacific/Auckland")
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1700000000")
    umask = os.umask(0o077)
    try:
        again = build(pkg, "--out", "elsewhere")
    finally:
        os.umask(umask)
    assert (again.name, again.read_bytes()) == (first.name, first.read_bytes())

    patch = pkg.patches / "s/fix.patch"
    patch.write_text(patch.read_text().replace("+X = 2", "+X = 3"))
    edited = build(pkg)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    for wheel, value in ((first, "2"), (edited, "3"), (first, "2")):  # Either hash may be the higher one.
        subprocess.run(
            [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-index", "--no-compile", wheel],
            check=True,
        )
        assert subprocess.check_output([python, "-Bc", "import pkg; print(pkg.X)"], text=True).strip() == value


def test_upstreams_branch_is_built_with_no_change_to_the_stack(pkg, upstream):
    before = (pkg.patches / "stack.toml").read_bytes()
    head = upstream.commit({"pkg/other.py": "UNRELEASED = True\n"})
    wheel = build(pkg, "--upstream", "main")
    assert wheel.name.startswith(f"pkg-1.0+git.2.g{head[:9]}.patchstack.1.h")
    with ZipFile(wheel) as archive:
        assert archive.read("pkg/other.py") + archive.read("pkg/__init__.py") == b"UNRELEASED = True\nX = 2\n"
    assert (pkg.patches / "stack.toml").read_bytes() == before


def test_an_upstream_that_names_its_objects_by_sha256(upstream, project):
    shutil.rmtree(upstream.path / ".git")
    git(upstream.path, "init", "-q", "-b", "main", "--object-format=sha256")
    upstream.commit({"pyproject.toml": PROJECT, "pkg/__init__.py": "X = 1\n"}, tag="v1.0")
    project.start(upstream, "v1.0").add("s", ("Fix", {"pkg/__init__.py": "X = 2\n"}))
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write("[build]\nisolated = false\n")
    assert project.run("build", "--json").json["files_checked"] == 1


def test_a_data_file_that_the_wheel_leaves_out_stops_the_build_unless_it_is_listed(pkg):
    pkg.add("s", ("Limits", {"pkg/limits.json": "{}", "pkg/tests/test_limits.py": ""}))
    error = pkg.run("build", code=1).err
    assert "pkg/limits.json is patched, but not in the wheel" in error
    assert "test_limits" not in error
    with (pkg.patches / "stack.toml").open("a") as manifest:
        manifest.write('omitted = ["pkg/*.json"]\n')
    build(pkg)


@pytest.mark.parametrize("root", ["", "src/", "lib/python/"])
@pytest.mark.parametrize(
    ("patched", "code", "extension", "missed"),
    [
        ("pkg/sub/table.csv", "", False, True),
        ("helper.py", "import os, helper", False, True),
        ("extra/__init__.py", "def f():\n    from extra import x", False, True),
        ("setup.py", "import os", False, False),
        ("docs/index.md", "", False, False),
        ("pkg/fast.c", "", True, False),
        ("pkg/fast.c", "", False, True),  # It is compiled on the user's machine, or not at all.
    ],
)
def test_which_patched_files_a_wheel_must_hold(tmp_path, root, patched, code, extension, missed):
    wheel = tmp_path / "pkg.whl"
    with ZipFile(wheel, "w") as archive:
        archive.writestr("pkg/__init__.py", code)
        if extension:
            archive.writestr("pkg/fast.so", "")
    tree = {f"{root}{name}": Entry("100644", wheels.blob_id(code.encode())) for name in ("pkg/__init__.py", patched)}
    arguments = wheel, tree, [root + patched], ["*.so"] if extension else []
    if missed:
        with pytest.raises(CheckFailed, match=f"{patched} is patched, but not in the wheel"):
            wheels.check(*arguments)
    else:
        wheels.check(*arguments)
