"""A stack on a C project, tested and built with its own commands."""

import shutil
import subprocess

import pytest
from support import Upstream, git

pytestmark = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("make")), reason="needs cc and make")

OLD = "int twice(int x) { return x + 2; }\n"
MENDED = "int twice(int x) { return x * 2; }\n"
MAKEFILE = "%: tests/%.c calc.c\n\tcc -o $@ $^\ncalc.o: calc.c\n\tcc -c calc.c\n"


def checks(condition, declared="int twice(int);"):
    return f"{declared}\nint main(void) {{ return !({condition}); }}\n"


def configure(project, settings):
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write(settings)


@pytest.fixture
def calc(upstream, project):
    upstream.commit({"calc.c": OLD, "Makefile": MAKEFILE}, tag="calc-1_0")
    return project.start(upstream, "calc-1_0")


def verdicts(project, code=0):
    return [one["verdict"] for one in project.run("test", "--prove", "--json", code=code).json["patches"]]


@pytest.mark.parametrize(
    "settings",
    ['prepare = "make {names}"\ncommand = "./{names}"\n', 'command = """\nmake {names}\n./{names}\n"""\n'],
    ids=["compiled by prepare", "compiled by the command"],
)
def test_every_verdict_from_a_command(calc, settings):
    half, typed = MENDED + "int half(int x) { return x / 2; }\n", "\n\n\n\ntypedef long wide;\n"
    calc.add(
        "s",
        ("Fix", {"calc.c": MENDED, "tests/fix.c": checks("twice(3) == 6")}),
        ("New", {"calc.c": half, "tests/new.c": checks("half(4) == 2", "int half(int);")}),
        ("Idle", {"calc.c": half + typed, "tests/idle.c": checks("twice(2) == 4")}),
        ("Wrong", {"notes": "x", "tests/wrong.c": checks("0")}),
        ("Skips", {"more": "x", "tests/skips.c": "int main(void) { return 77; }\n"}),
        ("Syntax", {"word.h": "1\n", "tests/syntax.c": "int main(void) {\n"}),
    )
    configure(calc, "[test]\n" + settings)
    assert verdicts(calc, code=1) == ["proven", "feature", "unproven", "failed", "skipped", "error"]


@pytest.mark.skipif(not shutil.which("ctest"), reason="needs cmake")
def test_ctest_gives_a_result_for_each_test(calc):
    project = "cmake_minimum_required(VERSION 3.21)\nproject(calc C)\nenable_testing()\nadd_subdirectory(tests)\n"
    listed = "".join(f"add_executable({n} {n}.c ../calc.c)\nadd_test({n} {n})\n" for n in ("two", "three"))
    tests = {"tests/two.c": checks("twice(2) == 4"), "tests/three.c": checks("twice(3) == 6")}
    calc.add(
        "s",
        ("CMake\n\nTest-Exempt: it is the build", {"CMakeLists.txt": project}),
        ("Fix", {"calc.c": MENDED, "tests/CMakeLists.txt": listed, **tests}),
    )
    configure(
        calc,
        '[test]\nprepare = "cmake -B b && cmake --build b"\n'
        'command = "ctest --test-dir b --output-junit r.xml"\njunit = "b/r.xml"\n',
    )
    report = calc.run("test", "--prove", "--json").json["patches"][1]
    assert report["verdict"] == "proven"
    assert {t["id"]: t["without_fix"]["state"] for t in report["tests"]} == {
        "command::two": "passed",
        "command::three": "failed",
    }


def test_a_files_name_stays_one_word_and_a_missing_program_is_an_error(calc):
    calc.add("s", ("Fix", {"calc.c": MENDED, "tests/a b; false $(x).txt": MENDED}))
    configure(calc, '[test]\ncommand = "${COMPARE:-cmp} calc.c {files}"\n[test.cuda]\nenv = { COMPARE = "absent" }\n')
    assert verdicts(calc) == ["proven"]
    assert "error: " in calc.run("test", "--device", "cuda", code=1).out


def test_build_keeps_the_artifacts(calc):
    calc.add("s", ("Fix", {"calc.c": MENDED}))
    configure(
        calc, '[build]\ncommand = "make calc.o; mkdir o; cp calc.c o; ln -s calc.c o/link"\nartifacts = ["*.o", "o"]\n'
    )
    built = calc.run("build", "--json").json
    folder = calc.path / f"dist/upstream-{built['version']}"
    assert built["artifacts"] == [str(folder / "calc.o"), str(folder / "o")]
    assert (folder / "o/link").is_symlink()
    assert (folder / "o/link").read_text() == MENDED
    assert b"twice" in subprocess.check_output(["nm", folder / "calc.o"])


@pytest.mark.parametrize(("command", "said"), [("make absent; touch x", "No rule to make"), ("true", "matches x")])
def test_a_failed_build_hands_nothing_over(calc, command, said):
    configure(calc, f'[build]\ncommand = "{command}"\nartifacts = ["x"]\n')
    assert said in calc.run("build", code=1).err
    assert not (calc.path / "dist").exists()


@pytest.fixture
def with_submodule(upstream, project, tmp_path):
    inner = Upstream(tmp_path / "inner")
    inner.commit({"two.h": "#define TWO 2\n"})
    git(upstream.path, "-c", "protocol.file.allow=always", "submodule", "add", "../inner", "vendor/inner")
    upstream.commit({"calc.c": OLD, "Makefile": MAKEFILE}, tag="v1")
    inner.commit({"two.h": "#define TWO 3\n"})  # The release keeps the commit that it names.
    project.run("init", "--git", upstream.path, "--submodules")
    project.run("pin", "v1")
    return project


def test_submodules_are_there_to_test_with(with_submodule, tmp_path):
    mended = '#include "vendor/inner/two.h"\n' + MENDED.replace("2", "TWO")
    with_submodule.add("s", ("Fix", {"calc.c": mended, "tests/fix.c": checks("twice(3) == 6")}))
    configure(with_submodule, '[test]\ncommand = "make fix && ./fix"\n[build]\ncommand = "make calc.o"\n')
    assert verdicts(with_submodule) == ["proven"]
    shutil.rmtree(tmp_path / "inner")
    with_submodule.run("build")  # from the cache
