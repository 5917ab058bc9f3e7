"""Drawn histories of upstream and of a user, in which it is known by construction which fixes each pin must hold.

A conflict is always an allowed answer. A fix that is missing, doubled or in another function is not, and neither is a
lost commit. For more draws:  HISTORIES=0:2000 HISTORY_STEPS=6 pytest tests/rebase/test_histories.py
"""

import os
import random
import re
from collections import Counter

import pytest
from lookalikes import FIRST, FIXES, drift, fixed, held, parse, text, unfixed
from support import commit, git

from patchstack.engine.landed import Classifier
from patchstack.engine.replay import replaying
from patchstack.errors import Conflict
from patchstack.git.merge import Pick
from patchstack.git.objects import REGULAR, Entry, scratch
from patchstack.stack import store

SEEDS = range(*map(int, os.environ.get("HISTORIES", "0:3").split(":")))
STEPS = int(os.environ.get("HISTORY_STEPS", 12))
# Seeds of twelve steps that have shown a fault. All but the first four are in the slow tier.
KNOWN = {
    "a variant behind a conflict stays readable": 240,
    "a pin with a conflict keeps what upstream took later": 209,
    "half of an edit is taken and reverted": 224,
    "a moved commit that git would merge into a look-alike": 376,
    "a dropped patch beside another is not squashed into it": 454,
    "a variant that conflicts with its own pin stays readable": 769,
    "a squash across a patch on the next lines": 547,
    "a variant behind two conflicts stays readable": 3239,
    "a squash into a patch that conflicts keeps what upstream took": 3278,
    "a fix that leaves a patch stays where upstream has it": 4280,
    "a squash reaches a pin with a conflict through a variant that has no need of it": 11403,
    "a pin with a conflict keeps a patch that upstream took and reverted": 15006,
}
FILE = "kernels.py"


def expected(blocks, fixes):
    return held(blocks) | Counter(fixes)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_verdict_is_right_or_a_conflict(isolated, seed):
    chance, states = random.Random(seed), Counter()
    with scratch() as objects:

        def entry(blocks):
            return Entry(REGULAR, objects.write(text(blocks).encode()))

        for _ in range(40):
            base = fixed(FIRST, chance.sample(FIXES, chance.randint(0, 3)))
            fixes = chance.sample([fix for fix in FIXES if fix not in held(base)], chance.randint(1, 3))
            target = fixed(base, [fix for fix in fixes if chance.random() < 0.4])
            for _ in range(chance.randint(1, 4)):
                target = drift(chance, target)
            tree = {FILE: entry(target)}
            verdict = Classifier(objects, tree).classify(Pick({FILE: (entry(base), entry(fixed(base, fixes)))}, tree))
            states[verdict.state] += 1
            if verdict.state != "conflict":
                result = parse(objects.read(verdict.change[FILE][1].blob).decode()) if verdict.change else target
                assert held(result) == expected(target, fixes), (verdict.state, fixes, text(base), text(target))
    assert states["conflict"] < 30


class World:
    """Upstream, a stack on it, and what each should hold. `patches` has the fixes of each patch, by its subject."""

    def __init__(self, chance, project, upstream):
        self.chance, self.project, self.upstream = chance, project, upstream
        self.blocks, self.releases, self.commits = FIRST, 0, {}
        self.patches, self.used, self.precious, self.checkouts = {}, set(), [], 0
        self.trailers = {}
        self.publish(FIRST, release=True)
        project.start(upstream, "v1.0")

    def publish(self, blocks, release=False):
        tag = f"v1.{self.releases}" if release else None
        self.blocks, self.releases = blocks, self.releases + release
        self.commits[self.upstream.commit({FILE: text(blocks)}, tag=tag)] = blocks

    def wanted(self):
        return {fix for fixes in self.patches.values() for fix in fixes}

    def upstream_moves(self):
        blocks = self.blocks
        for _ in range(self.chance.randint(1, 2)):
            taken = sorted(held(blocks).keys() & self.wanted())
            match self.chance.choice(["drift", "drift", "take", "take", "revert"]):
                case "take" if self.patches:
                    fixes = sorted(self.chance.choice(list(self.patches.values())))
                    blocks = fixed(blocks, self.chance.sample(fixes, self.chance.randint(1, len(fixes))))
                case "revert" if taken:
                    blocks = unfixed(blocks, self.chance.choice(taken))
                case _:
                    blocks = drift(self.chance, blocks)
        self.publish(blocks, release=self.chance.random() < 0.6)

    def rebase(self):
        self.upstream_moves()
        ran = self.project.run("rebase", "--no-explain", "--json", code=None)
        while ran.code == 3:
            there = self.project.path / "build/rebase"
            stuck = next(patch for patch in ran.json["patches"] if patch["state"] == "conflict")
            name = stuck["name"].removeprefix("s/").removesuffix(".patch")
            before = parse(git(there, "show", f"HEAD:{FILE}") + "\n")
            if git(there, "log", "-1", "--format=%s") == name:  # Git merged it, and patchstack had doubts.
                before = parse(git(there, "show", f"HEAD~:{FILE}") + "\n")
            after = fixed(before, self.patches[name])
            (there / FILE).write_text(text(after))
            git(there, "add", FILE)
            if self.chance.random() < 0.2:
                self.hide_a_commit(there)
            ran = self.project.run("rebase", "--continue" if after != before else "--skip", "--json", code=None)
        assert ran.code == 0, ran.err

    def hide_a_commit(self, there):
        made = git(there, "commit-tree", "-p", "HEAD", "-m", f"Precious {len(self.precious)}", "HEAD^{tree}")
        git(there, "update-ref", self.chance.choice(["refs/stash", "refs/notes/mine", "ORIG_HEAD"]), made)
        self.precious.append(made)

    def checkout(self):
        """A checkout of the base, in the place of the last one if patchstack lets it."""
        base = store.load(self.project.patches).manifest.base
        while self.project.run("apply", "--upstream", base, "--dest", f"work{self.checkouts}", code=None).code == 2:
            self.checkouts += 1
        return self.project.path / f"work{self.checkouts}"

    def new_fixes(self, count):
        free = [fix for fix in FIXES if fix not in self.used]
        fixes = set(self.chance.sample(free, min(count, len(free))))
        self.used |= fixes
        return fixes

    def edit(self):
        """Rewrite the checkout's commits as `git rebase -i` would, and export them."""
        work, patches = self.checkout(), {name: set(fixes) for name, fixes in self.patches.items()}
        rows = git(work, "log", "--reverse", "--format=%s %ad", "--date=raw", "upstream..").splitlines()
        dates = dict(row.split(" ", 1) for row in rows)
        order, blocks = list(dates), parse(git(work, "show", f"upstream:{FILE}") + "\n")
        name = self.chance.choice(order) if order else None
        own = sorted(patches[name] - held(blocks).keys()) if name else []
        match self.chance.choice(["add", "grow", "shrink", "squash", "reorder", "drop"]) if len(order) > 1 else "add":
            case "add" if fixes := self.new_fixes(self.chance.randint(1, 3)):
                order.append(name := f"fix{len(self.used)}")
                patches[name], dates[name] = fixes, f"{1700000000 + len(self.used)} +0000"
            case "grow":
                patches[name] |= self.new_fixes(1)
            case "shrink" if len(own) > 1:
                patches[name].remove(self.chance.choice(own))
            case "squash":
                order.remove(name)
                patches[self.chance.choice(order)] |= patches.pop(name)
            case "reorder":
                self.chance.shuffle(order)
            case "drop":
                order.remove(name)
                del patches[name]
        git(work, "reset", "--hard", "upstream")
        for name in order:
            blocks = fixed(blocks, patches[name])
            head = commit(work, {FILE: text(blocks)}, name + self.trailers.get(name, ""), GIT_AUTHOR_DATE=dates[name])
        if self.chance.random() < 0.2:
            self.hide_a_commit(work)
        ran = self.project.run("export", "--from", work, "--series", "s", code=None)
        if ran.code == 0:
            self.patches = patches
        else:
            assert ran.code == 3 and "cannot reach" in ran.err, ran.err
            self.precious.append(head)

    def bring(self, fixes, trailer="", made_on=None):
        """Import a patch that fits the base exactly. Its `index` line may name the file that it was `made_on`."""
        work, name = self.checkout(), f"fix{len(self.used)}"
        blocks = parse(git(work, "show", f"HEAD:{FILE}") + "\n")
        (work / FILE).write_text(text(fixed(blocks, fixes)))
        git(work, "diff", "--full-index", "--output", file := self.project.path / f"{name}.patch")
        diff = re.sub(r"(?m)^index \w+", f"index {made_on}", file.read_text()) if made_on else file.read_text()
        file.write_text(f"Subject: {name}\nDate: 1 Jan 2024 00:{len(self.used):02} +0000{trailer}\n\n{diff}")
        git(work, "checkout", FILE)
        ran = self.project.run("import", "s", file, code=None)
        assert ran.code in (0, 3) and "does not apply" not in ran.err, ran.err
        if ran.code == 0:
            self.patches[name], self.trailers[name] = fixes, trailer
        else:
            self.project.run("import", "--abort")

    def backport(self):
        """Upstream makes a fix, and the user takes it with more of their own."""
        if len(fixes := self.new_fixes(self.chance.randint(2, 3))) > 1:
            self.publish(fixed(self.blocks, self.chance.sample(sorted(fixes), self.chance.randint(1, len(fixes) - 1))))
            self.bring(fixes, f"\n\nOrigin: backport, {git(self.upstream.path, 'rev-parse', 'HEAD')}")

    def fit_by_hand(self):
        """A patch from upstream's newer code is fitted to the base, and keeps its `index` line."""
        self.publish(drift(self.chance, self.blocks))
        if fixes := self.new_fixes(self.chance.randint(1, 2)):
            self.project.run("rebase", "--dry-run", "--no-explain", code=None)  # This fetches the file that it names.
            self.bring(fixes, made_on=git(self.upstream.path, "rev-parse", f"HEAD:{FILE}"))

    def mend(self, pin):
        """Resolve the pin's conflicts as a person would, who knows of each patch only what its commit shows."""
        there = self.project.path / f"mend-{pin.version}"
        if self.project.run("apply", "--upstream", pin.version, "--mend", "--dest", there, code=None).code == 0:
            return
        with replaying(stack := store.load(self.project.patches)) as replay:
            shown = {}
            for variant in filter(None, (patch.variant(pin) for patch in stack.patches)):
                versions = replay.pick(variant).change.get(FILE, ())
                counts = [held(parse(replay.objects.read(entry.blob).decode())) for entry in versions]
                shown[variant.meta.subject] = counts[1] - counts[0] if counts else ()

        def blocks_at(revision):
            return parse(git(there, "show", f"{revision}:{FILE}") + "\n")

        while name := git(there, "log", "-1", "--format=%s", "CHERRY_PICK_HEAD", check=False):
            commit(there, {FILE: text(fixed(blocks_at("HEAD"), shown[name]))}, name)
            git(there, "cherry-pick", "--continue", check=False)
        ran = self.project.run("export", "--from", there, code=None)
        if "by itself" in ran.err:
            blocks, names = blocks_at("upstream"), git(there, "log", "--reverse", "--format=%s", "upstream..")
            git(there, "reset", "--hard", "upstream")
            for name in names.split():
                commit(there, {FILE: text(blocks := fixed(blocks, shown[name]))}, name)
            ran = self.project.run("export", "--from", there, "--yes", code=None)
        assert ran.code == 0 or "cannot reach" in ran.err, ran.err

    def check_pins(self):
        """Returns the pins that have a conflict."""
        stuck = []
        with replaying(stack := store.load(self.project.patches)) as replay:
            for pin in stack.manifest.pins:
                try:
                    blocks = parse(replay.objects.read(replay.apply(pin).tree[FILE].blob).decode())
                except Conflict:
                    assert pin != stack.manifest.base_pin
                    stuck.append(pin)
                    continue
                assert held(blocks) == expected(self.commits[pin.commit], self.wanted()), pin.version
        return stuck

    def check_commits(self):
        repositories = [path.parent for path in self.project.path.rglob(".git")]
        for made in self.precious:
            assert any(git(there, "cat-file", "-t", made, check=False) for there in repositories)


@pytest.mark.parametrize(
    ("seed", "steps"),
    [(seed, STEPS) for seed in SEEDS]
    + [
        pytest.param(seed, 12, id=fault, marks=[pytest.mark.slow] if at >= 4 else [])
        for at, (fault, seed) in enumerate(KNOWN.items())
    ],
)
def test_no_fix_is_missing_or_doubled_and_no_commit_is_lost(project, upstream, seed, steps):
    chance = random.Random(seed)
    world = World(chance, project, upstream)
    live(world, [world.edit, world.edit, *chance.choices([world.edit, world.rebase], k=steps - 2)])


@pytest.mark.parametrize("seed", SEEDS)
def test_nor_with_backports_that_hold_more_and_patches_that_were_fitted_by_hand(project, upstream, seed):
    chance = random.Random(seed)
    world = World(chance, project, upstream)
    kinds = [world.backport, world.fit_by_hand, world.edit]
    live(world, [step for kind in (*kinds[:2], *chance.choices(kinds, k=STEPS // 6)) for step in (kind, world.rebase)])


def live(world, steps):
    for step in steps:
        step()
        stuck = world.check_pins()
    for pin in reversed(stuck):
        world.mend(pin)
        world.check_pins()
    world.check_commits()
