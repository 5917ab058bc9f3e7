"""What must not count as a proof, beside the real faults that look alike."""

import textwrap

import pytest

OLD = "def double(x):\n    return x + 2\n"
MENDED = "def double(x):\n    return x * 2\n"
FINDS_IT = "def test_it():\n    assert calc.double(3) == 6\n"


@pytest.fixture
def judge(upstream, project, monkeypatch):
    """Prove patches given as NAME=(old module, new module, test), and return each one's report."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(*options, **patches):
        upstream.commit({f"m_{name}.py": old for name, (old, _, _) in patches.items()}, tag="v1")
        project.start(upstream, "v1")
        header = "import inspect, os, pathlib, pytest, subprocess, sys, unittest\nimport m_{} as calc\n"
        project.add(
            "s",
            *(
                (name, {f"m_{name}.py": new, f"tests/test_{name}.py": header.format(name) + textwrap.dedent(test)})
                for name, (_, new, test) in patches.items()
            ),
        )
        reports = project.run("test", "--prove", "--json", "--jobs", "1", *options, code=None).json["patches"]
        return dict(zip(patches, reports, strict=True))

    return run


def verdicts(reports):
    return {name: report["verdict"] for name, report in reports.items()}


def one_line(statement):
    return f"def test_it():\n    {statement}\n"


def test_a_test_that_only_names_what_the_patch_adds_makes_it_a_feature(judge):
    alias = OLD + "twice = double\n"
    keyword = "def double(x, scale=1):\n    return x + 2\n"
    forward = "def api(*args, **options):\n    return double(*args, **options)\n"
    reports = judge(
        attribute=(OLD + "# not twice\n", alias, one_line("assert calc.twice(2) == 4")),
        asked=(OLD, alias, one_line("assert hasattr(calc, 'twice')")),
        listed=(OLD, alias, one_line("assert 'twice' in dir(calc)")),
        default=(OLD, alias, one_line("twice = getattr(calc, 'twice', None); assert twice is not None")),
        mocked=(OLD, alias, "def test_it(monkeypatch):\n    monkeypatch.setattr(calc, 'twice', abs)\n"),
        child=(
            OLD,
            alias,
            one_line("subprocess.run([sys.executable, '-c', 'import m_child; m_child.twice'], check=True)"),
        ),
        keyword=(OLD, keyword, one_line("assert calc.double(2, scale=1) == 4")),
        position=(OLD, keyword, one_line("assert calc.double(2, 1) == 4")),
        forwarded=(OLD + forward, keyword + forward, one_line("assert calc.api(2, scale=1) == 4")),
        signature=(OLD, keyword, one_line("assert 'scale' in inspect.signature(calc.double).parameters")),
        comment=(OLD, OLD + "# checked\n", one_line("assert 'checked' in inspect.getsource(calc)")),
        key=("KINDS = {}\n", "KINDS = {'wide': 1}\n", one_line("assert calc.KINDS['wide']")),
    )
    assert verdicts(reports) == dict.fromkeys(reports, "feature")
    assert all(report["ok"] for report in reports.values())
    assert reports["attribute"]["reason"].endswith("such as twice")


def test_a_name_that_upstreams_own_code_misses_is_a_real_fault(judge):
    root = "def root(x):\n    return math.sqrt(x)\n"
    box = "class Box:\n    {}\n    def get(self):\n        return self.size\n"
    reports = judge(
        forgotten=(root, "import math\n" + root, one_line("assert calc.root(4) == 2")),
        unset=(box.format("pass"), box.format("size = 1"), one_line("assert calc.Box().get() == 1")),
        none=("def f():\n    1\n", "def f():\n    return (1).real\n", one_line("assert calc.f().real == 1")),
        optional=(
            "def load():\n    import absent\n",
            "def load(fast=False):\n    if fast:\n        import absent\n",
            "def test_it():\n    try:\n        calc.load()\n"
            "    except ImportError as e:\n        pytest.fail(str(e))\n",
        ),
        both=(OLD, MENDED + "twice = double\n", "def test_new():\n    calc.twice\n" + FINDS_IT),
    )
    assert verdicts(reports) == dict.fromkeys(reports, "proven")


def test_a_name_that_only_a_later_patch_asks_for_is_no_fault(upstream, project):
    upstream.commit({"calc.py": OLD, "user.py": "import calc\n"}, tag="v1")
    project.start(upstream, "v1").add(
        "s",
        ("Alias", {"calc.py": OLD + "twice = double\n", "tests/test_it.py": "import user\n" + one_line("user.f()")}),
        ("User\n\nTest-Exempt: see above", {"user.py": "import calc\ndef f():\n    return calc.twice(2)\n"}),
    )
    assert project.run("test", "--prove", "--json").json["patches"][0]["verdict"] == "feature"


def test_a_subtest_counts(judge):
    subtests = """
        class Double(unittest.TestCase):
            def test_it(self):
                for x in {}:
                    with self.subTest(x=x):
                        self.assertEqual(calc.double(x), 2 * x)
                {}
    """
    reports = judge(
        fails=(OLD, MENDED.replace("x * 2", "abs(x) * 2"), subtests.format((3, -1, 2), "pass")),
        proves=(OLD, MENDED, subtests.format((3, 2), "pass")),
        dies=(OLD, MENDED, subtests.format((3,), "os._exit(0)")),
    )
    assert verdicts(reports) == {"fails": "failed", "proves": "proven", "dies": "failed"}


def test_what_an_earlier_run_left_proves_nothing(judge, tmp_path):
    def counting(name, condition):
        log = f"pathlib.Path({str(tmp_path / name)!r})"
        return (
            OLD,
            OLD + "# a comment\n",
            one_line(f"file = {log}.open('a'); run = file.tell(); file.write('.'); file.close(); assert {condition}"),
        )

    reports = judge(
        once=counting("once", "run == 0"),
        warm=counting("warm", "run > 0"),
        toggle=counting("toggle", "run % 2"),
        temporary=(OLD, MENDED, one_line("os.mkdir(os.environ['TMPDIR'] + '/mine'); assert calc.double(3) == 6")),
    )
    assert verdicts(reports) == {"once": "failed", "warm": "unproven", "toggle": "unproven", "temporary": "proven"}
    assert "another result when repeated" in reports["warm"]["reason"]


def test_quick_stops_at_the_first_test_that_proves_the_fix(judge):
    later = FINDS_IT.replace("test_it", "test_later")
    reports = judge(
        "--quick",
        first=(OLD, MENDED, FINDS_IT + later),
        second=(OLD, MENDED + "twice = double\n", one_line("calc.twice") + later),
    )
    assert verdicts(reports) == {"first": "proven", "second": "proven"}
    assert [test["without_fix"] and test["without_fix"]["state"] for test in reports["first"]["tests"]] == [
        "failed",
        None,
    ]


@pytest.fixture
def installed(upstream, project, tmp_path, monkeypatch):
    """A tree that keeps its code in lib/, and a patch that mends nothing, beside an installed copy that is mended."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    def run(path, settings=""):
        (tmp_path / "site" / path).parent.mkdir(parents=True)
        (tmp_path / "site" / path).write_text(MENDED)
        upstream.commit({f"lib/{path}": OLD}, tag="v1")
        project.start(upstream, "v1")
        project.add("s", ("Fix", {f"lib/{path}": OLD + "# mended\n", "tests/test_it.py": "import calc\n" + FINDS_IT}))
        with (project.patches / "stack.toml").open("a") as manifest:
            manifest.write(settings)
        return project.run("test", "--json", code=1).json["patches"][0]

    return run


@pytest.mark.parametrize(
    ("path", "settings", "verdict", "reason"),
    [
        ("calc/__init__.py", "", "failed", "assert 5 == 6"),
        ("calc.py", "", "error", "it ran the installed calc"),
        ("calc.py", '[test]\npaths = ["lib"]\n', "failed", "assert 5 == 6"),
        ("calc/__init__.py", '[test.cpu]\npreload = ["calc"]\n', "error", "it ran the installed calc"),
    ],
)
def test_an_installed_copy_never_passes_for_the_tree(installed, path, settings, verdict, reason):
    report = installed(path, settings)
    assert report["verdict"] == verdict
    assert reason in report["reason"]


def test_a_shared_helper_stays_when_a_fix_is_taken_out(upstream, project):
    upstream.commit({"calc.py": OLD}, tag="v1")
    project.start(upstream, "v1").add(
        "s",
        ("Helper", {"tests/helper.py": "SIX = 6\n"}),
        ("Fix", {"calc.py": MENDED, "tests/test_it.py": "import calc\nfrom helper import SIX\n" + FINDS_IT}),
    )
    assert [one["verdict"] for one in project.run("test", "--prove", "--json").json["patches"]] == ["exempt", "proven"]


def test_no_secret_reaches_a_test(judge, monkeypatch):
    for name in (
        "GH_ENTERPRISE_TOKEN",
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "twine_password",
        "TOKENIZERS_PARALLELISM",
    ):
        monkeypatch.setenv(name, "s3cret")
    seen = "assert [name for name, value in os.environ.items() if value == 's3cret'] == ['TOKENIZERS_PARALLELISM']"
    assert verdicts(judge(env=(OLD, MENDED, one_line(seen + "; assert calc.double(3) == 6")))) == {"env": "proven"}
