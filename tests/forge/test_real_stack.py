"""The project's own patches, from split to the next pull request, on an upstream made from the real sdist."""

import shutil

from support import ROOT, git

from patchstack.stack import store, upstreaming
from patchstack.stack.manifest import edit


def test_the_whole_life_of_the_real_stack(real_sdists, hub, project):
    shutil.copytree(ROOT / "patches", project.patches, ignore=shutil.ignore_patterns("__pycache__"))
    for path in project.patches.rglob("*.patch"):  # The real pull requests are not on this server.
        kept = [line for line in path.read_bytes().splitlines(True) if not line.startswith(b"Upstream-PR:")]
        path.write_bytes(b"".join(kept))
    manifest = store.load(project.patches).manifest
    work = project.apply()
    git(work, "checkout", "-q", "-b", "main", "upstream")
    repo = hub.create("state-spaces/mamba", work)
    git(repo.path, "branch", "-D", "patched", "upstream")
    fork = hub.fork(repo, "me/mamba")
    toml = project.patches / "stack.toml"
    text = toml.read_bytes().replace(manifest.upstream.git.encode(), repo.url.encode())
    needed = [patch.main.base for patch in store.load(project.patches).patches]
    for pin in manifest.pins:  # Older pins play no part in a pull request, and would double the time.
        text = text if pin in needed else edit(text, drop_pin=pin)
    toml.write_bytes(text)
    stack = store.load(project.patches)

    split = project.run("split", "--json").json
    branches = [branch["name"] for branch in split["branches"]]
    placed = {name for branch in split["branches"] for name in branch["patches"]} | {h["patch"] for h in split["held"]}
    assert placed == {patch.name for patch in stack.patches if patch.variant(stack.manifest.base_pin)}
    for branch in split["branches"]:
        exempt = all(stack.by_name[name].trailers("Test-Exempt") for name in branch["patches"])
        assert exempt or any(path.startswith("tests/") for path in branch["files"]), branch

    def open_prs():
        steps = project.run("open-prs", "--yes", "--json").json["pull_requests"]
        return {step["branch"]: step["action"] for step in steps if step["action"] != "queued"}

    assert open_prs() == dict.fromkeys(branches[:3], "open")
    assert [pull.head for pull in repo.pulls] == [branch["commit"] for branch in split["branches"][:3]]

    first, second, _ = repo.pulls
    theirs = [fork.commit({f"note-{n}.txt": "n\n"}, "Add a note", branch=branches[n]) for n in (0, 1)]
    merged = first.squash()
    taken = split["branches"][0]["patches"]
    rebased = project.run("rebase", "--onto", "main", "--json").json["patches"]
    assert [patch["name"] for patch in rebased if patch["state"] != "clean"] == taken
    fixes = [name for name in taken if not upstreaming.is_test_helper(stack.by_name[name])]
    # Of a patch with helpers, the pull request held only those that its tests use.
    assert {patch["name"]: patch["state"] for patch in rebased if patch["state"] != "clean"} == {
        name: "landed" if name in fixes else "partial" for name in taken
    }

    actions = open_prs()
    assert sorted(actions.values()) == ["open", "update", "update"]
    assert [pull.state for pull in repo.pulls] == ["closed", "open", "open", "open"]
    assert second.head == theirs[1]
    assert [git(fork.path, "merge-base", pull.head, merged) for pull in repo.pulls[2:]] == [merged, merged]

    rows = {row["name"]: row for row in project.run("status", "--record", "--json").json["patches"]}
    assert fixes
    for name in fixes:
        assert (rows[name]["upstream"], rows[name]["pull_requests"][0]["state"]) == ("landed", "merged")
        assert store.load(project.patches).by_name[name].main.meta.trailers("Upstream-Status") == ["Accepted"]
    assert not [(name, row["pins"]) for name, row in rows.items() if {"conflict", "unknown"} & {*row["pins"].values()}]
