import pytest
from support import git, snapshot

from patchstack.engine.replay import replaying
from patchstack.stack import store


class Fork:
    """A stack, of one series `s`, and the upstream that moves under it."""

    def __init__(self, project, upstream):
        self.project, self.upstream = project, upstream
        self.run = project.run
        self.checkout = project.path / "build" / "rebase"

    def start(self, files, **patches):
        """Release `files` as v1.0, and add a patch for each keyword: its files, or (body of its message, files)."""
        self.upstream.commit(files, "Release 1.0", tag="v1.0")
        self.project.start(self.upstream, "v1.0")
        return self.add(**patches)

    def add(self, **patches):
        given = [(name, *(made if isinstance(made, tuple) else ("", made))) for name, made in patches.items()]
        self.project.add("s", *((f"{name}\n\n{body}\n", files) for name, body, files in given))
        return self

    def rebase(self, *args, code=0):
        """The report's patches by their short names. The whole report is kept as `report`."""
        self.report = self.run("rebase", "--json", *args, code=code).json
        return {patch["name"][2:-6]: patch for patch in self.report["patches"]}

    def states(self, *args, code=0):
        return {name: patch["state"] for name, patch in self.rebase(*args, code=code).items()}

    @property
    def stack(self):
        return store.load(self.project.patches)

    @property
    def pins(self):
        return [pin.version for pin in self.stack.manifest.pins]

    def stored(self):
        return snapshot(self.project.patches)

    def files(self, spec=None):
        """What `apply` gives a pin, by default the base, as text by path."""
        with replaying(stack := self.stack) as replay:
            tree = replay.apply(stack.manifest.pin(spec or stack.manifest.base)).tree
            return {path: replay.objects.read(entry.blob).decode("latin-1") for path, entry in tree.items()}

    def resolve(self, files):
        for name, text in files.items():
            (self.checkout / name).write_text(text)
        git(self.checkout, "add", "-A")


@pytest.fixture
def fork(project, upstream):
    return Fork(project, upstream)
