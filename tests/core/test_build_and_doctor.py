import json
import shutil
import subprocess
import sys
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


def test_doctor_judges_by_content(demo, upstream, tmp_path, monkeypatch):
    def doctor(code):
        ran = demo.run("doctor", "--json", code=code)
        return ran.json["missing"], " ".join(check["detail"] for check in ran.json["checks"]) + ran.err

    site = tmp_path / "site"
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert "not installed" in doctor(1)[1]

    wheel = demo.run("build").out.strip()
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-index", "--target", site, wheel], check=True)
    away = upstream.path.rename(tmp_path / "away")
    shutil.rmtree(tmp_path / "cache")
    assert "1.0 with all 2 patches" in doctor(0)[1]  # with neither network nor cache
    away.rename(upstream.path)

    shutil.copytree(upstream.path / "demo", demo.path / "demo")
    missing, said = doctor(1)
    assert missing == ["s/one.patch", "s/two.patch"]
    assert f"hides the patched copy in {site}" in said
    subprocess.run(said.rpartition("Run: ")[2], shell=True, check=True)
    doctor(0)

    (site / "demo/a.py").write_text(source(l20="two"))
    assert doctor(1)[0] == ["s/one.patch"]
    (site / "demo/a.py").write_text(source(l3="one", l10="mine", l20="two"))
    assert "neither upstream's nor the stack's: demo/a.py" in doctor(0)[1]

    (site / "demo/a.py").write_text(source())
    next(site.glob("*.dist-info/patchstack.json")).unlink()
    said = doctor(1)[1]
    assert "pip installed upstream's own wheel" in said
    assert '--force-reinstall --no-deps "$(patchstack build --upstream 1.0)"' in said


SCRIPT = """
import json, os, sys
if len(sys.argv) == 1:
    print(json.dumps({"checks": [], "probes": ["right", "dies", "skipped"]}))
elif sys.argv[1] == "dies":
    os.abort()
else:
    print("noise\\n" + json.dumps({"name": sys.argv[1], "state": sys.argv[1]}))
"""


def test_a_probe_that_dies_is_crashed_and_spoils_no_other(demo, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(demo.apply()))
    (demo.patches / "doctor.py").write_text(SCRIPT)
    assert demo.run("doctor", "--json").json["probes"] == []
    probes = demo.run("doctor", "--probe", "--json", code=1).json["probes"]
    assert [probe["state"] for probe in probes] == ["right", "crashed", "skipped"]
