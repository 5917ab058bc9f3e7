"""Drawn sequences of install, edit, pip, kill and undo. For a long run: SEQUENCES=100:400 pytest THIS_FILE

After every step no byte of the user's is lost, the environment imports, and nothing passes while stock would run.
"""

import itertools
import os
import random
import re
import signal
import sys
from pathlib import Path

import pytest
from environments import STOCK_MAMBA, UV, wheel
from support import snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

SEEDS = range(*map(int, os.environ.get("SEQUENCES", "0:2").split(":")))
STEPS = 12
STOCK_SCAN = STOCK_MAMBA["mamba_ssm/scan.py"]
EDITS = [  # a file in the package, and what to add to it
    ("tuning.py", "BLOCK = 128"),
    ("scan.py", ""),
    ("scan.py", "BITS = 32"),
    ("mine.py", ""),
    ("configs/H100.json", ""),
    ("scan/__init__.py", STOCK_SCAN),
]


class Sequence:
    def __init__(self, project, env, seed):
        self.project, self.env, self.draw = project, env, random.Random(seed)
        self.stock = wheel(env.links, "mamba_ssm", "1.0", STOCK_MAMBA)
        self.marks, self.numbers = set(), itertools.count()

    def marks_there(self):
        return {mark for data in snapshot(self.env.site).values() for mark in re.findall(rb"MARK-\d+\b", data)}

    def edit(self):
        """In the copy that Python imports, which after a kill may lie in a folder of patchstack's."""
        name, text = self.draw.choice(EDITS)
        file = Path(self.env.run("import mamba_ssm; print(*mamba_ssm.__path__)"), name)
        file.parent.mkdir(exist_ok=True)
        mark = f"MARK-{next(self.numbers)}"
        with file.open("a") as opened:
            opened.write(f"{text}\n# {mark}\n")
        self.marks.add(mark.encode())

    def change_stack(self):
        number = next(self.numbers)
        self.project.add("fix", (f"Fix {number}", {f"mamba_ssm/fix{number}.py": ""}))

    def pip(self):
        pip = self.env.uv_pip if UV and self.draw.random() < 0.7 else self.env.pip
        pip("install", "--force-reinstall", "--quiet", self.stock)
        self.marks &= self.marks_there()  # What pip itself deletes is not patchstack's to keep.

    def install(self):
        forced = self.draw.choice([[], ["--replace"], ["--upstream", "1.0"]])
        ran = self.project.install(self.env, *forced, code=None)
        assert ran.code == 0 or (ran.code == 2 and not forced and "would stop running" in ran.err), ran
        assert ran.code or not self.env.wraps()
        if forced:
            assert self.env.guard() == ""

    def undo(self):
        self.project.install(self.env, "--undo")

    def kill(self):
        """Run a command in a child that dies before a drawn change to the environment."""
        flag, at = self.draw.choice(["--replace", "--undo"]), self.draw.randrange(24)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] in (0, signal.SIGKILL)
            return
        changes = itertools.count()

        def hook(event, args):
            if event in ("os.rename", "os.rmdir") and str(self.env.site) in str(args[0]) and next(changes) == at:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(hook)
            self.project.install(self.env, flag)
            os._exit(0)
        finally:
            os._exit(1)

    def check(self):
        assert self.marks <= self.marks_there()
        if self.env.wraps():
            self.project.run("doctor", "--python", self.env.path, code=1)
            has_guard = self.env.run("import importlib.util as u; print(u.find_spec('patchstack_guard'))") != "None"
            assert not has_guard or self.env.guard()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_sequence(mamba, env, seed):
    sequence = Sequence(mamba, env, seed)
    weights = {"install": 5, "edit": 5, "kill": 5, "pip": 3, "undo": 2, "change_stack": 1}
    for step in [*sequence.draw.choices(list(weights), list(weights.values()), k=STEPS), "undo"]:
        print(step)
        getattr(sequence, step)()
        sequence.check()
    assert "patchstack" not in " ".join(path.name for path in env.site.glob("[!.]*"))
