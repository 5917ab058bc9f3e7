from xml.etree import ElementTree

import pytest

from patchstack.stack import store
from patchstack.state import records

CRASHING = """
import os, signal
import m_crash as m
def test_dies():
    if not m.FIXED:
        os.kill(os.getpid(), signal.SIGSEGV)
def test_poisons():
    m.DEAD = not m.FIXED
    assert m.FIXED
def test_after_them():
    assert not hasattr(m, "DEAD") or not m.DEAD
"""

TESTS = {
    "good": "import m_good\ndef test_it(): assert m_good.FIXED\n",
    "crash": CRASHING,
    "idle": "def test_it(): assert 1 + 1 == 2\n",
    "collect": "from m_collect import NEW\ndef test_it(): assert NEW\n",
    "inner": "def test_it():\n    from m_inner import NEW\n    assert NEW\n",
    "fixture": "import m_fixture, pytest\n@pytest.fixture\ndef f(): assert m_fixture.FIXED\ndef test_it(f): pass\n",
    "skips": "import m_skips, pytest\ndef test_it():\n    if not m_skips.FIXED: pytest.skip('no')\n",
    "skipped": "import pytest\ndef test_it(): pytest.skip('needs more memory')\n",
    "broken": "def test_it(): assert 1 == 2, 'odd \\x00 text'\n",
    "empty": "",
    "elsewhere": "def test_gpu(): assert False\n",
}


@pytest.fixture
def stack(upstream, project, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    upstream.commit({f"m_{name}.py": "FIXED = False\n" for name in TESTS}, tag="v1")
    project.start(upstream, "v1")
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write('[test.cpu]\nargs = ["-k", "not gpu"]\n')
    return project


def patch(name):
    return name, {f"m_{name}.py": "FIXED = NEW = True\n", f"tests/test_{name}.py": TESTS[name]}


def verdicts(report):
    return {one["name"].removeprefix("s/").removesuffix(".patch"): one["verdict"] for one in report["patches"]}


def test_every_verdict(stack):
    stack.add("s", *map(patch, TESTS), ("bare", {"x": "x"}), ("notes\n\nTest-Exempt: only prose", {"y": "y"}))
    report = stack.run("test", "--prove", "--json", "--junit", "out/junit.xml", code=1).json
    assert verdicts(report) == {
        **dict.fromkeys(["good", "crash"], "proven"),
        **dict.fromkeys(["idle", "fixture", "skips"], "unproven"),
        **dict.fromkeys(["collect", "inner"], "feature"),
        "skipped": "skipped",
        "broken": "failed",
        "empty": "error",
        "elsewhere": "other-device",
        "bare": "untested",
        "notes": "exempt",
    }
    good = [one["name"] for one in report["patches"] if one["ok"]]
    assert good == [f"s/{name}.patch" for name in ("good", "crash", "collect", "inner", "elsewhere", "notes")]
    suites = ElementTree.parse(stack.path / "out/junit.xml").getroot()
    assert [suite.get("name") for suite in suites if suite.get("failures") == "0"] == good
    assert suites.find("*[@name='s/skipped.patch']/testcase/skipped").get("message") == "needs more memory"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_crash_or_a_poisoned_process_spoils_no_other_test(stack, device):
    stack.add("s", patch("crash"))
    (report,) = stack.run("test", "--prove", "--device", device, "--json").json["patches"]
    assert [test["without_fix"]["state"] for test in report["tests"]] == ["crashed", "failed", "passed"]
    assert "Segmentation fault" in report["tests"][0]["without_fix"]["detail"]
    fingerprint = store.load(stack.patches).patches[0].main.diff.fingerprint
    assert [(r["device"], r["verdict"]) for r in records.load("test", fingerprint)] == [(device, "proven")]


def test_a_later_patch_that_breaks_without_this_one_is_no_proof(stack):
    helper = "helper = 1\n\n\n\nFIXED = False\n"
    stack.add(
        "s",
        ("helper", {"m_good.py": helper, "tests/test_helper.py": "import m_good\ndef test_it(): m_good.value()\n"}),
        ("user\n\nDepends-On: helper", {"m_good.py": helper + "def value(): return helper\n"}),
    )
    assert verdicts(stack.run("test", "--prove", "--patch", "s/helper.patch", "--json", code=1).json) == {
        "helper": "unproven"
    }


def test_a_patch_that_a_later_one_overlaps_is_still_proven(stack):
    stack.add("s", patch("good"), ("again\n\nTest-Exempt: style", {"m_good.py": "FIXED = 1\n"}))
    assert "1 passed      1 failed  proven" in stack.run("test", "--prove").out


def test_a_run_in_which_nothing_ran_fails(stack):
    stack.add("s", patch("skipped"))
    ran = stack.run("test", code=1)
    assert "1 skipped" in ran.out
    assert "no test ran" in ran.err


def test_a_missing_package_is_named(stack):
    with (stack.patches / "stack.toml").open("a") as manifest:
        manifest.write('[test]\nrequires = ["absent-package"]\n')
    assert "-m pip install absent-package" in stack.run("test", code=2).err


def test_a_module_that_cannot_be_preloaded_is_named(stack):
    stack.add("s", patch("good"))
    with (stack.patches / "stack.toml").open("a") as manifest:
        manifest.write('preload = ["absent_module"]\n')
    assert "No module named 'absent_module'" in stack.run("test", code=2).err
