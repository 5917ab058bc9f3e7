import pytest
from github_fake.fixture import hub  # noqa: F401
from support import amend, git, lines, snapshot

from patchstack.stack import store


class Scene:
    """An upstream and my fork of it on the fake GitHub, and a stack that fixes a.py, b.py, c.py and d.py."""

    files = None

    def __init__(self, hub, upstream, project):  # noqa: F811
        upstream.commit({f"{name}.py": lines(l1=f"# {name}") for name in "abcd"}, tag="v1.0")
        self.hub, self.project, self.run = hub, project, project.run
        self.repo = hub.create("up/lib", upstream.path)
        self.fork = hub.fork(self.repo, "me/lib")
        if not Scene.files:
            self.build()
        for path, data in Scene.files.items():
            (project.patches / path).parent.mkdir(parents=True, exist_ok=True)
            (project.patches / path).write_bytes(data.replace(b"UPSTREAM", bytes(self.repo.path)))

    def build(self):
        """Made once: the upstream's commit is the same in every test."""
        self.run("init", "--git", self.repo.path, "--branch", "main")
        self.run("pin", "v1.0")
        message = "Fix {}\n\nIt overflows.\n\nUpstream-Status: Pending\n"
        self.project.add("fixes", *((message.format(n), self.fixed(n) | {f"tests/test_{n}.py": "t\n"}) for n in "abcd"))
        Scene.files = snapshot(self.project.patches)
        manifest = Scene.files["stack.toml"].replace(bytes(self.repo.path), b"UPSTREAM")
        Scene.files["stack.toml"] = manifest.replace(b"[upstream]\n", b"[upstream]\nissues = { fixes = 77 }\n")

    def forget(self):
        """Lose the recorded pull requests, as a CI job does that does not commit them."""
        for path, data in Scene.files.items():
            if path.endswith(".patch"):
                (self.project.patches / path).write_bytes(data)

    @staticmethod
    def fixed(name, **more):
        return {f"{name}.py": lines(**{"l1": f"# {name}", "l5": "fixed", **more})}

    @property
    def pulls(self):
        return self.repo.pulls

    def patch(self, name):
        return store.load(self.project.patches).by_name[f"fixes/fix-{name}.patch"]

    def edit(self, name, files=None, message=None):
        """Change a patch as a user does: in a checkout, and then by export."""
        work = self.project.apply("--upstream", store.load(self.project.patches).manifest.base, dest="editing")
        target = git(work, "log", "--format=%H", f"--grep=^Fix {name}", "-1")
        git(work, "checkout", "-q", target)
        amend(work, files or {})
        if message:
            git(work, "commit", "-q", "--amend", "-m", message)
        git(work, "rebase", "-q", "--onto", "HEAD", target, "patched")
        self.run("export", "--from", work)

    def open_prs(self, *args, code=0):
        """Each branch's action, by the last part of its name."""
        ran = self.run("open-prs", "--yes", "--json", *args, code=code)
        return {step["branch"].rpartition("/")[2]: step["action"] for step in ran.json["pull_requests"]}

    def status(self, *args):
        report = self.run("status", "--json", *args).json
        return report | {row["name"].removeprefix("fixes/fix-")[:-6]: row for row in report["patches"]}


@pytest.fixture
def scene(hub, upstream, project):  # noqa: F811
    return Scene(hub, upstream, project)
