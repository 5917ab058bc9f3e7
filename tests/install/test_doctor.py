"""What `doctor` checks for any upstream."""

import shutil

import pytest
from environments import STOCK_MAMBA, source


@pytest.fixture
def doctor(demo, env):
    def run(code, *args):
        ran = demo.run("doctor", "--python", env.python, "--json", *args, code=code)
        assert ran.json["ok"] == (code == 0)
        return ran.json, " ".join(check["detail"] for check in ran.json["checks"]) + ran.err

    return run


def test_files_are_judged_by_content_and_each_cure_works(demo, env, doctor, upstream, tmp_path):
    assert "not installed" in doctor(1)[1]
    env.add_stock("1.0")
    said = doctor(1)[1]
    assert "pip installed upstream's own wheel" in said
    demo.follow(said)

    away = upstream.path.rename(tmp_path / "away")
    shutil.rmtree(tmp_path / "cache")
    assert "1.0 with all 2 patches" in doctor(0, "--strict")[1]  # with neither network nor cache
    away.rename(upstream.path)

    shutil.copytree(upstream.path / "demo", demo.path / "demo")
    report, said = doctor(1)
    assert report["missing"] == ["s/one.patch", "s/two.patch"]
    assert f"hides the patched copy in {env.site}" in said
    demo.follow(said)

    file = env.site / "demo/a.py"
    file.write_text(source(l3="one", l10="mine", l20="two"))
    assert "neither upstream's nor the stack's: demo/a.py" in doctor(0)[1]
    assert "does not pass --strict: files" in doctor(1, "--strict")[1]
    file.write_text(source(l3="nearly", l20="two"))
    assert doctor(1)[0]["missing"] == ["s/one.patch"]
    file.write_text(source(l20="two"))
    report, said = doctor(1)
    assert report["missing"] == ["s/one.patch"]
    demo.follow(said)

    demo.add("s", ("Three", {"demo/b.py": "three = 3\n"}))
    assert "lacking 1 of the 3 patches" in doctor(1)[1]


def test_a_patched_checkout_does_not_vouch_for_what_is_installed(mamba, env):
    in_checkout = ["-C", mamba.apply(), "doctor", "--python", env.path]
    ran = mamba.run(*in_checkout, code=1)
    assert "stock 1.0" in ran.out
    mamba.follow(ran.err)
    mamba.run(*in_checkout)


STOCK_SCAN = STOCK_MAMBA["mamba_ssm/scan.py"]


def test_stock_cannot_run_unnoticed_beside_the_patched_lines(mamba, env):
    mamba.install(env)
    package = env.site / "mamba_ssm"
    patched = (package / "scan.py").read_text()
    for files in [
        {"scan.py": f"{patched}BITS = 32\n"},
        {"scan/__init__.py": f"{STOCK_SCAN}# mine\n"},
        {"old.py": f"{STOCK_SCAN}# mine\n", "__init__.py": "from .old import offset\n"},
    ]:
        for name, text in files.items():
            (package / name).parent.mkdir(exist_ok=True)
            (package / name).write_text(text)
        assert env.wraps()
        assert env.guard()
        said = mamba.run("doctor", "--python", env.path, code=1)
        assert f"in place of the fixes: mamba_ssm/{next(iter(files))}" in said.out
        mamba.follow(said.err)
        assert (env.wraps(), env.guard()) == (False, "")

    for name in ("old.py", "scan.abi3.so"):
        (package / name).write_text(STOCK_SCAN)
        assert f"{name} can run in place" in env.guard()
        mamba.follow(mamba.run("doctor", "--python", env.path, code=1).err)
        assert not (package / name).exists()

    (package / "scan.py.orig").write_text(STOCK_SCAN)
    (package / "mine.py").write_text("MINE = 1\n")
    assert env.guard() == ""
    mamba.run("doctor", "--python", env.path)

    (mamba.path / "mamba_ssm.py").write_text(STOCK_SCAN)
    mamba.follow(mamba.run("doctor", "--python", env.path, code=1).err)
    mamba.run("doctor", "--python", env.path)


def test_a_stock_function_is_known_in_any_file(upstream, project, env):
    narrow, wide = (f"def offset(i):\n    return i % 2**{bits}\n" for bits in (32, 64))
    upstream.path = upstream.path.rename(upstream.path.with_name("demo"))
    upstream.commit({"demo/__init__.py": "", "demo/a.py": narrow, "demo/twin.py": narrow}, tag="v1.0")
    project.start(upstream, "v1.0").add("fix", ("Widen", {"demo/a.py": wide}))
    env.add("demo", "1.0", {"demo/__init__.py": "", "demo/a.py": wide, "demo/twin.py": f"{narrow}MINE = 1\n"})
    project.run("doctor", "--python", env.path)
    (env.site / "demo/__init__.py").write_text(f"BLOCK = 128\n{narrow}")
    assert "in place of the fixes: demo/__init__.py" in project.run("doctor", "--python", env.path, code=1).out


@pytest.mark.slow
def test_a_stack_that_extends_the_bundled_companion_has_its_checks(project, env):
    project.run("init", "--extends", "causal-conv1d")
    checks = project.run("doctor", "--python", env.path, "--json", code=1).json["checks"]
    assert {"torch", "causal-conv1d"} < {check["name"] for check in checks}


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
