"""What `doctor` checks for any upstream."""

import shlex
import shutil
import subprocess

import pytest
from environments import source


@pytest.fixture
def doctor(demo, env):
    def run(code, *args):
        ran = demo.run("doctor", "--python", env.python, "--json", *args, code=code)
        assert ran.json["ok"] == (code == 0)
        return ran.json, " ".join(check["detail"] for check in ran.json["checks"]) + ran.err

    return run


def follow(said, project):
    """Run the cure that was printed."""
    for command in said.rpartition("Run: ")[2].strip().split(" && "):
        program, *args = shlex.split(command)
        project.run(*args, "--yes") if program == "patchstack" else subprocess.run([program, *args], check=True)


def test_files_are_judged_by_content_and_each_cure_works(demo, env, doctor, upstream, tmp_path):
    assert "not installed" in doctor(1)[1]
    env.add_stock("1.0")
    said = doctor(1)[1]
    assert "pip installed upstream's own wheel" in said
    follow(said, demo)

    away = upstream.path.rename(tmp_path / "away")
    shutil.rmtree(tmp_path / "cache")
    assert "1.0 with all 2 patches" in doctor(0, "--strict")[1]  # with neither network nor cache
    away.rename(upstream.path)

    shutil.copytree(upstream.path / "demo", demo.path / "demo")
    report, said = doctor(1)
    assert report["missing"] == ["s/one.patch", "s/two.patch"]
    assert f"hides the patched copy in {env.site}" in said
    follow(said, demo)

    file = env.site / "demo/a.py"
    file.write_text(source(l3="one", l10="mine", l20="two"))
    assert "neither upstream's nor the stack's: demo/a.py" in doctor(0)[1]
    assert "does not pass --strict: files" in doctor(1, "--strict")[1]
    file.write_text(source(l3="nearly", l20="two"))
    assert doctor(1)[0]["missing"] == ["s/one.patch"]
    file.write_text(source(l20="two"))
    report, said = doctor(1)
    assert report["missing"] == ["s/one.patch"]
    follow(said, demo)

    demo.add("s", ("Three", {"demo/b.py": "three = 3\n"}))
    assert "lacking 1 of the 3 patches" in doctor(1)[1]


SCRIPT = """
import json, os, sys
if len(sys.argv) == 1:
    print(json.dumps({"checks": [], "probes": os.environ["PROBES"].split(), "advisory": ["wrong"]}))
elif sys.argv[1] == "dies":
    os.abort()
else:
    print("noise\\n" + json.dumps({"name": sys.argv[1], "state": sys.argv[1]}))
"""


def test_which_probes_make_an_install_unsafe(demo, doctor, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(demo.apply()))
    (demo.patches / "doctor.py").write_text(SCRIPT)
    monkeypatch.setenv("PROBES", "right dies skipped")
    assert doctor(0, "--strict")[0]["probes"] == []
    assert [probe["state"] for probe in doctor(1, "--probe")[0]["probes"]] == ["right", "crashed", "skipped"]
    for doubt in ("skipped", "wrong"):
        monkeypatch.setenv("PROBES", f"right {doubt}")
        doctor(0, "--probe")
        doctor(1, "--probe", "--strict")
