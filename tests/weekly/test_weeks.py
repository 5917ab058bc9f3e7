"""The weekly job against local remotes and the fake GitHub."""

import json
import shutil
import zipfile

import manual
import pytest
import yaml
from github_fake.state import Token
from support import ROOT, Project, Upstream, commit, git, snapshot

from patchstack.git.repo import failure

ISSUE = [("POST", "/repos/me/stack/issues")]
KERNEL_FROM_THE_TREE = """
import contextlib, importlib.util

def using(tree):
    global fill
    spec = importlib.util.spec_from_file_location("toy_kernels", tree / "kernels.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    fill = module.fill
    return contextlib.nullcontext()
"""


def test_a_green_week_then_quiet_ones(job, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_OUTPUT", str(tmp_path / "output"))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    job.upstream.commit({"lib.py": f'"""A library."""\n\n{job.lib}'}, tag="v1.1")
    job.upstream.commit({"NEWS": "soon\n"}, tag="v1.2rc1")
    main = job.upstream.commit({"NEWS": "sooner\n"})
    ours = snapshot(job.project.patches)

    job.run("plan")
    outputs = dict(line.split("=", 1) for line in (tmp_path / "output").read_text().splitlines())
    checks = json.loads(outputs["checks"])
    assert checks[:2] == ["cpu-1.0", "cpu-1.1"]
    assert len(checks) == 3
    job.assume(checks[:2])
    job.run("check", checks[2])
    (wheel,) = job.folder.check(checks[2]).glob("*.whl")
    assert b"return 64" in zipfile.ZipFile(wheel).read("lib.py")
    assert "test_width" in (job.folder.check(checks[2]) / "junit.xml").read_text()
    job.publish("--digest", outputs["digest"])

    assert git(job.fork.path, "rev-parse", "patched^") == main
    assert "return 64" in git(job.fork.path, "show", "patched:lib.py")
    assert git(job.fork.path, "tag") == "v1.0"
    (pull,) = job.home.pulls
    assert "Pinned: 1.1" in pull.body
    assert "GPU tests were skipped" in pull.body
    assert "Weekly rebase: green" in (tmp_path / "summary").read_text()
    assert not job.home.issues
    assert snapshot(job.project.patches) == ours

    job.home.commit({"README": "other work\n"})
    job.pull()
    job.plan()
    assert job.publish() == []
    pull.squash()
    job.pull()
    assert snapshot(job.project.patches) == snapshot(job.folder.project / "patches")
    job.plan()
    assert job.publish() == []


def test_red_weeks_keep_one_issue_and_publish_nothing_until_a_person_has_decided(job):
    bad = job.upstream.commit({"lib.py": job.lib.replace("32", "2 * 32")}, "Double it, thanks @someone (#12) | <b>")
    assert "seems to have fixed this another way" in job.run("rehearse", code=1).out
    assert job.hub.writes == []
    assert [job.folder.outcome(name).ok for name in job.folder.plan().checks] == [False, True]
    assert list(job.folder.check("cpu-1.0").glob("*.whl"))
    assert job.publish(code=1) == ISSUE
    (issue,) = job.home.issues
    assert f"first broken by {bad[:12]} Double it, thanks `@someone` (`#12`) \\| \\<b>" in issue.body
    assert "seems to have fixed this another way" in issue.body
    assert job.publish(code=1) == []

    later = job.upstream.commit({"NEWS": "more\n"})
    job.run("plan")
    job.publish(code=1)
    assert job.home.issues == [issue]
    assert f"patchstack rebase --onto {later}" in issue.body
    assert (job.fork.tip("patched"), job.home.pulls) == (None, [])

    job.project.run("rebase", code=3)
    job.project.run("rebase", "--skip")
    job.plan()
    job.run("check", job.folder.plan().checks[-1])
    job.publish()
    assert (issue.state, job.fork.tip("patched")) == ("closed", later)


def test_a_patch_that_applies_but_fails_is_red_and_its_tests_see_no_token(job):
    spy = "import os\n\nraise SystemError([name for name in os.environ if name in ('GH_TOKEN', 'HOME')])\n"
    job.upstream.commit({"lib.py": f"{spy}\n\n{job.lib}"})
    job.plan()
    job.run("check", job.folder.plan().checks[-1], code=1)
    assert job.publish(code=1) == ISSUE
    assert "SystemError: ['HOME']" in job.home.issues[0].body


def test_the_open_pull_request_follows_upstream_and_a_closed_one_stays_closed(job):
    for week in "12":
        main = job.upstream.commit({"NEWS": week})
        job.plan()
        job.publish()
    (pull,) = job.home.pulls
    assert main[:9] in pull.title
    assert git(job.home.path, "rev-list", "--count", f"main..{pull.head}") == "1"
    assert git(job.fork.path, "rev-parse", "patched^") == main
    pull.close()
    assert job.publish() == []


def test_a_merge_upstream_is_recorded_and_retires_the_patch(job):
    theirs = job.hub.create("/".join(job.upstream.path.parts[-2:]), job.upstream.path)
    files = {path: (job.project.path / "adding" / path).read_text() for path in ("lib.py", "tests/test_width.py")}
    theirs.commit(files, branch="widen", start="main")
    pull = theirs.add_pull(theirs, "widen")
    job.project.run("status", "--track", f"s/widen.patch={pull.number}")
    pull.squash()
    git(job.upstream.path, "pull", "-q", theirs.path, "main")
    job.plan()
    (patch,) = job.folder.stack().patches
    assert patch.retired
    assert patch.main.meta.trailers("Upstream-PR")[0].endswith("/pull/1 [merged]")


def test_a_pull_request_that_a_person_has_overtaken_is_closed(job):
    job.upstream.commit({"NEWS": "1"})
    job.plan()
    job.publish()
    job.project.run("rebase")
    job.plan()
    job.publish()
    assert [pull.state for pull in job.home.pulls] == ["closed"]


@pytest.mark.parametrize(("side", "branch"), [("fork", "patched"), ("home", "patchstack/weekly")])
def test_someone_elses_commit_is_never_pushed_over(job, side, branch):
    job.upstream.commit({"NEWS": "1"})
    job.plan()
    job.publish()
    getattr(job, side).commit({"mine": "mine\n"}, branch=branch)
    job.upstream.commit({"NEWS": "2"})
    job.plan()
    assert job.publish(code=1) == ISSUE
    assert f"the branch {branch} of" in job.home.issues[0].body


def test_a_commit_that_arrives_during_the_push_is_kept(job):
    job.plan()
    job.publish()
    job.upstream.commit({"NEWS": "1"})
    job.plan()
    theirs = []
    job.hub.fail("GET", "/info/refs", skip=3, then=lambda: theirs.append(job.fork.commit({"a": "a"}, branch="patched")))
    job.publish(code=1)
    assert [job.fork.tip("patched")] == theirs
    assert "stale info" in job.home.issues[0].body


def test_whatever_is_missing_or_altered_makes_the_week_red(job):
    def issue(*args):
        job.publish(*args, code=1)
        return job.home.issues[0].body

    assert "holds no plan" in issue()
    job.run("plan", "--git", "absent")
    assert "cannot fetch" in issue()
    job.upstream.commit({"NEWS": "1"})
    job.plan("--gpu")
    assert f"#### {job.folder.plan().gpu_checks[0]}\n\n```\nThis check did not finish" in issue()
    job.plan()
    digest = job.folder.digest()
    (job.folder.project / "patches/s/series").write_text("")
    assert "its digest differs" in issue("--digest", digest)
    job.home.commit({"patches/stack.toml": "# edited meanwhile\n"})
    assert "is not the file that the plan started from" in issue()
    assert (len(job.home.items), job.fork.tip("patched")) == (1, None)


def test_a_full_disk_while_planning_reaches_the_tracking_issue(job, monkeypatch):
    def fetch(*_):
        raise failure("fetch", b"fatal: write error: No space left on device")

    monkeypatch.setattr("patchstack.upstream.mirror.Mirror._fetch", fetch)
    job.run("plan")
    assert job.publish(code=1) == ISSUE
    assert "Free some space" in job.home.issues[0].body


def test_each_stack_has_its_own_checks_pull_request_and_issue(job, tmp_path):
    second = Upstream(tmp_path / "second")
    second.commit({"a": "a\n"}, tag="v3.0")
    for args in (["init", "--git", second.path], ["pin", "v3.0"], ["apply", "--dest", "build/two"]):
        job.project.run("--stack", "two", *args)
    commit(job.project.path / "build/two", {"a": "A\n"}, "Fix a")
    job.project.run("--stack", "two", "export", "--from", "build/two", "--series", "s")
    commit(job.project.path, {})
    git(job.project.path, "push", "-q", job.home.path, "main")
    fork = job.hub.create("me/second", second.path)
    job.upstream.commit({"lib.py": job.lib.replace("32", "2 * 32")})
    main = second.commit({"NEWS": "1"}, tag="v3.1")

    job.plan()
    assert [folder.plan().checks for folder in job.folder.planned()] == [
        ["conflicts", "cpu-1.0"],
        ["two.cpu-3.0", "two.cpu-3.1"],
    ]
    job.run_here("check", "conflicts", code=1)
    job.publish("--fork", "me/lib two=me/second", code=1)
    assert "## Weekly rebase: red" in job.summary
    assert "## Weekly rebase of two: green" in job.summary
    (pull,), (issue,) = job.home.pulls, job.home.issues
    assert (pull.branch, pull.title) == ("patchstack/weekly-two", "two: Rebase the patches onto 3.1")
    assert git(job.home.path, "diff", "--name-only", "main", pull.head) == "patches/two/stack.toml"
    assert (git(fork.path, "rev-parse", "patched^"), job.fork.tip("patched")) == (main, None)

    second.commit({"a": "theirs\n"})
    job.run_here("plan", "--stack", "two")
    job.run_here("check", "two.conflicts", code=1)
    job.publish(code=1)
    assert "patchstack --stack two rebase --onto" in job.home.issues[1].body
    assert issue.state == "open"
    assert "no stack 'ten'" in job.run("plan", "--stack", "ten", code=2).err


def test_the_report_survives_where_issues_are_off_or_github_is_down(job, tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    job.home.has_issues = False
    job.run("plan")
    job.publish(code=1)
    assert "Issues are off in me/stack" in (tmp_path / "summary").read_text()
    job.hub.fail(status=503, times=99)
    job.publish(code=1)
    for text in ((tmp_path / "summary").read_text(), (job.folder.path / "report.md").read_text()):
        assert "cpu-1.0 | **failed**" in text
        assert "with 503" in text


@pytest.mark.parametrize(
    ("token", "said"),
    [
        ("", "FORK_TOKEN is not set"),
        ("expired", "FORK_TOKEN does not work"),
        ("narrow", "lacks the scope workflow"),
        ("stranger", "FORK_TOKEN may not push to me/lib"),
    ],
)
def test_a_fork_token_that_cannot_push_is_named_first_and_the_releases_are_still_checked(job, monkeypatch, token, said):
    job.hub.tokens |= {"actions": Token(None, None), "narrow": Token("me", ("repo",)), "stranger": Token("you")}
    monkeypatch.setenv("GH_TOKEN", "actions")
    monkeypatch.setenv("FORK_TOKEN", token)
    assert said in job.run_here("plan", "--fork", "me/lib").err.splitlines()[0]
    assert said in job.folder.plan().error
    assert job.folder.plan().checks == ["cpu-1.0"]


def test_what_the_gpu_runner_lacks_is_named_before_any_test(job, monkeypatch):
    job.run_here("plan", "--gpu")
    monkeypatch.setattr("patchstack.weekly.needs.shutil.which", lambda name: None)
    job.run("check", "cuda-1.0", code=1)
    assert (
        "lacks NVIDIA's driver (nvidia-smi is not on the PATH); a C compiler" in job.folder.outcome("cuda-1.0").output
    )
    assert "the GPU runner lacks" in job.run("rehearse", "--gpu", code=2).err


def test_the_slow_tests_are_a_check(job):
    test = "import pytest\n\n@pytest.mark.slow\ndef test_long():\n    assert 0\n\ndef test_short():\n    assert 0\n"
    (job.project.path / "test_own.py").write_text(test)
    (job.project.path / "pytest.ini").write_text("[pytest]\ntestpaths = test_own.py\n")
    job.run_here("plan", "--slow-tests")
    job.run("check", "slow-tests", code=1)
    assert "1 failed, 1 deselected" in job.folder.outcome("slow-tests").output
    assert "ci/weekly plan --slow-tests" in (ROOT / ".github/workflows/weekly.yml").read_text()


@pytest.mark.slow
def test_an_audit_that_cannot_run_is_red(job):
    job.plan("--audit", "absent.json")
    job.run("check", "audit", code=1)
    assert job.publish(code=1) == ISSUE
    assert "absent.json" in job.home.issues[0].body


def audited(job, config):
    shutil.copy(ROOT / "tests/audit/toy_model.py", job.project.patches / "audit_model.py")
    (job.project.path / "examples").mkdir()
    (job.project.path / "examples/nemotron-3-ultra.json").write_text(config)
    return job


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ("{", "Expecting property name"),
        ('{"width": 1048576}', "offset-wrap in fill"),
        ('{"width": 2, "opaque": true}', "not analysed: fill"),
    ],
)
def test_an_audit_that_does_not_show_the_tree_safe_is_red(job, config, said):
    audited(job, config).plan("--audit", "examples/nemotron-3-ultra.json")
    job.run_here("check", "audit", code=1)
    assert job.publish(code=1) == ISSUE
    assert said in job.home.issues[0].body


def test_an_overflow_in_new_code_comes_with_a_patch_that_imports(job):
    toy = (ROOT / "tests/audit/toy_model.py").read_text()
    job.upstream.commit({"kernels.py": toy})
    (audited(job, '{"width": 1048576}').project.patches / "audit_model.py").write_text(toy + KERNEL_FROM_THE_TREE)
    job.plan("--audit", "examples/nemotron-3-ultra.json")
    job.run_here("check", "audit", code=1)
    job.publish(code=1)
    assert "+++ b/kernels.py" in job.home.issues[0].body
    job.project.run("rebase")
    job.project.run("import", "s", job.folder.check("audit") / "audit-fix.patch")
    assert "int64" in (job.project.apply("--upstream", "main") / "kernels.py").read_text()


def test_the_docs_rehearsal_runs_every_check_and_publishes_nothing(job):
    (command,) = manual.commands(manual.blocks("docs/fork/weekly.md")[0])
    assert "Weekly rebase: green" in audited(job, '{"width": 2}').run_here(*command).out
    assert json.loads((job.folder.check("audit") / "audit.json").read_text())["modes"]["training"]["safe"]
    assert job.hub.writes == []


def test_a_stack_that_extends_another_is_updated_from_it(job, tmp_path):
    vendor = Project(tmp_path / "vendor")
    job.project.patches.rename(vendor.patches)
    job.project.run("init", "--extends", "../vendor")
    test = "from lib import NAME\n\n\ndef test_name():\n    assert NAME\n"
    widened = job.lib.replace("32", "64")
    job.project.add("ours", ("Name it", {"lib.py": f"{widened}\n\nNAME = 1\n", "tests/test_name.py": test}))
    commit(job.project.path, {})
    git(job.project.path, "push", "-q", job.home.path, "main")
    job.upstream.commit({"NEWS": "new\n"}, tag="v1.1")
    vendor.run("rebase", "--onto", "v1.1")
    job.plan()
    assert job.folder.plan().checks == ["cpu-1.0", "cpu-1.1"]
    job.run_here("check", "cpu-1.1")
    job.publish()
    (pull,) = job.home.pulls
    assert pull.title == "Update from ../vendor"
    pull.squash()
    job.pull()
    assert "up to date" in job.project.run("update").out

    vendor.add("s", ("Name it otherwise", {"lib.py": f"{widened}\n\nNAME = 2\n"}))
    job.plan()
    job.publish(code=1)
    assert "run `patchstack update`" in job.summary


def test_jobs_that_run_upstreams_code_have_no_permission_and_no_secret():
    workflow = yaml.safe_load((ROOT / ".github/workflows/weekly.yml").read_text())
    assert set(workflow[True]) == {"schedule", "workflow_dispatch"}  # YAML reads the key `on` as true.
    checks = [job for job in workflow["jobs"].values() if "ci/weekly check" in str(job)]
    assert len(checks) == 2
    for job in checks:
        assert job["permissions"] == {}
        assert "secrets." not in str(job)
        assert "token" not in str(job).lower()
