"""`bench` on a small upstream whose "timings" are read from its files, so that no test depends on a clock."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import manual
import msgspec
import pytest
from support import ROOT, Project, git

from patchstack.commands.bench import Measurement, Samples, judge
from patchstack.stack import store
from patchstack.state import records

WORKLOAD = """
import json, pathlib, sys
stock, patched = (json.loads(pathlib.Path(folder, "cost.json").read_text()) for folder in sys.argv[1:])
print("measuring", file=sys.stderr)
cases = [
    {
        "name": name,
        "stock_ms": stock[name]["ms"],
        "stock_again_ms": [ms * 1.002 for ms in stock[name]["ms"]],
        "patched_ms": patched[name]["ms"],
        "stock_bytes": stock[name]["bytes"],
        "patched_bytes": patched[name]["bytes"],
        **patched[name].get("fast", {}),
    }
    for name in stock
]
print(json.dumps({"format": 1, "environment": "Card 9", "cases": cases}))
"""

ODD_NAME = r"long [bold] $\x$"


def cost(short=(1, 2, 4), long=(10, 10, 10), peak=1000):
    return {"cost.json": json.dumps({"short": {"ms": short, "bytes": peak}, ODD_NAME: {"ms": long, "bytes": 5000}})}


@pytest.fixture
def stack_costing(project, upstream):
    def make(**patched):
        upstream.commit(cost(), tag="v1.0")
        project.start(upstream, "v1.0").add("fixes", ("Mend it", {**cost(**patched), "fix": "yes\n"}))
        (project.patches / "bench.py").write_text(WORKLOAD)
        return project

    return make


def test_ratios_are_taken_round_by_round(stack_costing):
    # The third round is an outlier. The medians alone, 2 and 0.9, would give 0.45.
    ran = stack_costing(short=(0.9, 1.8, 0.1), peak=900).run("bench", "--json")
    short, long = ran.json["cases"]
    assert short == pytest.approx(
        {"name": "short", "stock_ms": 2, "patched_ms": 0.9, "ratio": 0.9, "noise": 1.002}
        | {"stock_bytes": 1000, "memory_ratio": 0.9}
    )
    assert long["ratio"] == 1
    assert (ran.json["ratio"], ran.json["noise"]) == pytest.approx((0.9**0.5, 1.002))
    assert (ran.json["ok"], ran.json["version"], ran.json["environment"]) == (True, "1.0", "Card 9")
    assert "measuring" in ran.err


@pytest.mark.parametrize(
    ("short", "long", "peak", "problems"),
    [
        (0.98, 1.029, 1010, []),
        (1, 1.025, 1000, ["the mean time is 1.012 x stock's, over 1.01"]),
        (1.04, 0.9, 1000, ["the time of short is 1.040 x stock's, over 1.03"]),
        (1, 1, 1011, ["the memory of short is 1.011 x stock's, over 1.01"]),
    ],
)
def test_each_limit_counts_by_itself(short, long, peak, problems):
    stock = {"stock_ms": [1], "stock_again_ms": [1], "stock_bytes": 1000}
    cases = [
        Samples("short", **stock, patched_ms=[short], patched_bytes=peak),
        Samples("long", **stock, patched_ms=[long], patched_bytes=1000),
    ]
    assert judge(Measurement(1, "Card 9", cases), "1.0", []).problems == problems


def test_passing_a_limit_fails_the_run_and_still_reports(stack_costing):
    ran = stack_costing(peak=2000).run("bench", "--json", code=1)
    assert ran.json["ok"] is False
    assert "the memory of short is 2.000 x stock's" in ran.err


def test_table_and_plot_keep_names_as_text(stack_costing):
    project = stack_costing(long=(9, 9, 9))
    ran = project.run("bench", "--plot", "figures/bench.SVG")
    assert f"{ODD_NAME} 10.000 9.000 0.900 1.002 1.000" in " ".join(ran.out.split())
    assert "1.0 with 1 patch on Card 9" in ran.out
    drawn = {text.strip() for text in ElementTree.parse(project.path / "figures/bench.SVG").getroot().itertext()}
    assert {ODD_NAME, "patched (mean 0.949)", "stock again (mean 1.002)"} <= drawn


def test_a_fast_path_is_reported_and_drawn_beside_stock(project, upstream):
    upstream.commit(cost(), tag="v1.0")
    costs = json.loads(cost()["cost.json"])
    costs[ODD_NAME]["fast"] = {"fast_ms": [3, 4, 9], "fast_bytes": 2500}
    project.start(upstream, "v1.0").add("fixes", ("Speed it up", {"cost.json": json.dumps(costs)}))
    (project.patches / "bench.py").write_text(WORKLOAD)
    report = project.run("bench", "--json", "--plot", "bench.svg").json
    assert report["fast"] == [{"name": ODD_NAME, "fast_ms": 4, "ratio": 0.4, "memory_ratio": 0.5}]
    assert report["ratio"] == 1
    drawn = {text.strip() for text in ElementTree.parse(project.path / "bench.svg").getroot().itertext()}
    assert {"fast path", "0.40"} <= drawn
    assert f"{ODD_NAME} 4.000 0.400 0.500" in " ".join(project.run("bench").out.split())


def test_a_case_may_time_the_fast_path_alone():
    usual = {"name": "usual", "stock_ms": [2], "stock_bytes": 8}
    patched = {"stock_again_ms": [2], "patched_ms": [2], "patched_bytes": 8}
    fast = usual | {"name": "other", "fast_ms": [1], "fast_bytes": 8}

    def judged(*cases):
        return judge(msgspec.convert({"format": 1, "environment": "", "cases": cases}, Measurement), "1", [])

    report = judged(usual | patched, fast)
    assert [case.name for case in report.cases] == ["usual"] and [case.ratio for case in report.fast] == [0.5]
    for cases in [fast], [usual | patched, usual], [usual | patched, fast | {"patched_ms": [2]}]:
        with pytest.raises(msgspec.ValidationError, match="patched_ms"):
            judged(*cases)


def test_one_patch_is_timed_without_the_others(stack_costing):
    project = stack_costing(peak=2000)
    project.add("more", ("Add a note", {"note": "yes\n"}))
    report = project.run("bench", "--json", "--patch", "add-a-note").json
    assert report["ok"] and report["patches"] == ["more/add-a-note.patch"]


def test_upstreams_branch_is_timed_as_it_is_today(stack_costing, upstream):
    project = stack_costing()
    tip = upstream.commit({"later": "later\n"})
    assert project.run("bench", "--upstream", "main", "--json").json["version"].endswith(f".g{tip[:9]}")


def test_the_command_in_the_docs(stack_costing):
    project = stack_costing()
    (command,) = manual.commands(manual.blocks("docs/reference/benchmark.md")[0])
    project.run(*command)
    assert (project.path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_the_record_belongs_to_the_patch_as_it_was_measured(stack_costing):
    project = stack_costing(long=(9, 9, 9))

    def recorded():
        stack = store.load(project.patches)
        return records.load("bench", stack.patches[0].variant(stack.manifest.pin(None)).diff.fingerprint)

    report = project.run("bench", "--json").json
    (record,) = recorded()
    assert (record["ratio"], record["cases"], record["patches"]) == (
        report["ratio"],
        report["cases"],
        report["patches"],
    )
    (patch,) = project.patches.glob("fixes/*.patch")
    patch.write_text(patch.read_text().replace("+yes", "+no"))
    assert recorded() == []


def test_a_workload_that_gives_no_result_is_named(stack_costing):
    project = stack_costing()
    script = project.patches / "bench.py"
    for text, code, message in [
        ("import sys; print('no card', file=sys.stderr); sys.exit(2)", 2, "cannot run here: no card"),
        ("raise RuntimeError('illegal access')", 1, "failed with status 1: RuntimeError: illegal access"),
        ("print('done')", 2, "printed no result"),
        (WORKLOAD.replace('"cases": cases', '"cases": []'), 2, "`$.cases`"),
        (WORKLOAD.replace("ms * 1.002", "0"), 2, "`$.cases[0].stock_again_ms[0]`"),
        (WORKLOAD.replace('patched[name]["ms"]', "[1]"), 2, "one time per round"),
    ]:
        script.write_text(text)
        ran = project.run("bench", "--json", code=code)
        assert message in ran.err and not ran.out
    script.unlink()
    assert "has no workload" in project.run("bench", code=2).err


def test_a_plot_that_cannot_be_drawn_is_refused_before_measuring(stack_costing, monkeypatch):
    project = stack_costing()
    wrong_kind = project.run("bench", "--plot", "bench.gif", code=2).err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    no_library = project.run("bench", "--plot", "bench.png", code=2).err
    assert ".png or .svg" in wrong_kind and "pip install matplotlib" in no_library
    assert "measuring" not in wrong_kind + no_library


def test_the_mamba_workload_asks_for_a_gpu(real_sdists, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ran = Project(ROOT).run("bench", code=2)
    assert "needs a CUDA GPU" in ran.err and "Traceback" not in ran.err


def test_the_mamba_workload_gets_through_every_case_of_the_real_stack(real_project):
    patched = real_project.apply()
    git(patched, "worktree", "add", "--detach", stock := patched.with_name("stock"), "upstream")
    printed = subprocess.check_output([sys.executable, ROOT / "tests/bench_without_gpu.py", stock, patched])
    cases = msgspec.json.decode(printed, type=Measurement).cases
    assert len(cases) == 45 and sum(bool(case.patched_ms) for case in cases) == 24
    assert all(bool(case.fast_ms) != case.name.startswith(("residual norm", "SwiGLU")) for case in cases)
