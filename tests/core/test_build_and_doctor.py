import json
from zipfile import ZipFile

import pytest
from support import lines

SETUP = """
import os, pathlib, setuptools
if os.environ.get("SWAP"):
    pathlib.Path("demo/a.py").write_text("# the unpatched one")
if os.environ.get("FAIL"):
    raise SystemExit("no compiler")
if os.environ.get("ARCHS"):
    pathlib.Path("demo/_archs.py").write_text(repr(os.environ["ARCHS"]))
setuptools.setup(name="demo", version="1.0", packages=["demo"])
"""
SETTINGS = '[build]\nisolated = false\n[build.cuda]\nenv = { ARCHS = "{arch}" }\ngenerated = ["demo/_archs.py"]\n'


def source(**replaced):
    return "".join(f"# {line}\n" for line in lines(**replaced).splitlines())


@pytest.fixture
def demo(upstream, project):
    upstream.path = upstream.path.rename(upstream.path.with_name("demo"))
    upstream.commit({"setup.py": SETUP, "demo/__init__.py": "", "demo/a.py": source()}, tag="v1.0")
    project.start(upstream, "v1.0")
    project.add("s", ("One", {"demo/a.py": source(l3="one")}), ("Two", {"demo/a.py": source(l3="one", l20="two")}))
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write(SETTINGS)
    return project


def test_the_wheel_holds_the_patched_files_and_names_its_patches(demo):
    built = demo.run("build", "--cuda", "--arch", "8.0,9.0", "--json").json
    wheel, version = built["wheel"], built["version"]
    assert version.startswith("1.0+patchstack.2.")
    assert wheel == str(demo.path / f"dist/demo-{version}-py3-none-any.whl")
    with ZipFile(wheel) as archive:
        assert archive.read("demo/a.py").decode() == source(l3="one", l20="two")
        assert archive.read("demo/_archs.py") == b"'8.0;9.0'"
        assert f"\nVersion: {version}\n".encode() in archive.read(f"demo-{version}.dist-info/METADATA")
        record = json.loads(archive.read(f"demo-{version}.dist-info/patchstack.json"))
    assert [patch["name"] for patch in record["patches"]] == ["s/one.patch", "s/two.patch"]


@pytest.mark.parametrize(
    ("variable", "args", "said"),
    [
        ("SWAP", [], "demo/a.py differs from the patched tree"),
        ("ARCHS", [], "demo/_archs.py is not in the patched tree"),
        ("OTHER", ["--cuda"], "nothing in the wheel matches demo/_archs.py"),
        ("FAIL", [], "no compiler"),
    ],
)
def test_a_wrong_wheel_is_not_handed_over(demo, monkeypatch, variable, args, said):
    monkeypatch.setenv(variable, "1")
    assert said in demo.run("build", *args, code=1).err
    assert not (demo.path / "dist").exists()


def test_a_patched_file_that_the_wheel_leaves_out_is_noticed(demo):
    demo.add("s", ("Three", {"demo/sub/b.py": ""}))
    assert "demo/sub/b.py is patched, but not in the wheel" in demo.run("build", code=1).err
