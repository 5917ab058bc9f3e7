"""Time `patchstack apply` and `rebase` beside git am, git rebase, quilt and StGit, in one run.

    python benchmarks/peers.py [--sizes 12 500 5000] [--runs 5]

Every tool's result is compared with the tree that it must give. A peer that is not installed is left out, and a
step that takes more than 15 minutes is stopped and reported as such.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from patchstack.git.objects import Change, Entry, Objects, Tree, advance, difference
from patchstack.git.repo import Repo
from patchstack.stack.mail import Meta

FILES = 200
SLOTS = 25  # places in each file that a patch can edit
LIMIT = 900  # seconds for one step
PATCHSTACK = f"{Path(sys.executable).with_name('patchstack')}"
ENV = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "QUILT_PATCHES": "../mails"}
ENV |= {f"GIT_{who}_{what}": "bench" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}


@dataclass(frozen=True)
class Contender:
    """Shell commands: `prepare` is not timed, and `finish` leaves the result as the files of ./out."""

    job: str
    tool: str
    prepare: str
    timed: str
    expected: str
    finish: str = "true"


def contenders() -> Iterator[Contender]:
    def clone(ref: str) -> str:
        return f"git clone -q upstream.git out && git -C out checkout -q -B work {ref}"

    yield Contender("apply", "git am -3", clone("v1"), "cd out && git am -q -3 ../mails/*.patch", "on-v1")
    yield Contender("apply", "patchstack", "cp -r stack patches", f"{PATCHSTACK} apply --dest out", "on-v1")
    if shutil.which("quilt"):
        yield Contender("apply", "quilt", clone("v1"), "cd out && quilt push -aq", "on-v1", "rm -r out/.pc")
    if shutil.which("stg"):
        yield Contender(
            "apply", "StGit", f"{clone('v1')} && cd out && stg init", "cd out && stg import -s ../mails/series", "on-v1"
        )
    for job, tag in (("rebase, other files edited", "v2"), ("rebase, patched files edited", "v3")):
        yield Contender(job, "git rebase", clone("on-v1"), f"git -C out rebase -q {tag}", f"on-{tag}")
        finish = f"{PATCHSTACK} apply --dest out"
        yield Contender(
            job, "patchstack", "cp -r stack patches", f"{PATCHSTACK} rebase --onto {tag}", f"on-{tag}", finish
        )
        if shutil.which("stg"):
            prepare = f"{clone('on-v1')} && cd out && stg init && stg uncommit -x -t v1"
            yield Contender(job, "StGit", prepare, f"cd out && stg rebase {tag}", f"on-{tag}")


def shell(command: str, folder: Path) -> tuple[float, int]:
    """Seconds, and the peak memory in MiB of the largest process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        env = os.environ | ENV | {"PATCHSTACK_CACHE_DIR": str(folder / "cache")}
        process = subprocess.Popen(
            ["timeout", str(LIMIT), "sh", "-c", command], cwd=folder, env=env, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) == 124:
            raise TimeoutError(command)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()[-2000:]}")
    return time.perf_counter() - start, usage.ru_maxrss // 1024


def make_upstream(folder: Path, patches: int) -> None:
    """Three releases, and the patches on each. A patch edits one line; they go round the files."""
    repo = Objects(Repo.create(folder / "upstream.git").git_dir)

    def source(number: int, done: int, heading: str = "") -> Entry:
        lines = [f"value_{number}_{n} = {int(n % 10 == 5 and n // 10 < done)}\n" for n in range(SLOTS * 10)]
        return Entry("100644", repo.write((heading + "".join(lines)).encode()))

    def state(done: Callable[[int], int], heading: str, news: str) -> Tree:
        files = {f"src/d{n % 10}/f{n}.py": source(n, done(n), heading) for n in range(FILES)}
        return files | {"NEWS": Entry("100644", repo.write(news.encode()))}

    parent, before = None, Tree()
    for tag, heading in (("v1", ""), ("v2", ""), ("v3", "# a new first line\n")):
        tree = state(lambda _: 0, heading, tag)
        (parent,) = repo.commit(parent, [(Meta(f"{tag}\n"), difference(before, tree))])
        steps, before = [], dict(tree)
        for number in range(patches):
            path = f"src/d{number % 10}/f{number % FILES}.py"
            change: Change = {path: (tree[path], source(number % FILES, number // FILES + 1, heading))}
            steps.append((Meta(f"Set value {number}\n\nAnd say why.\n"), change))
            advance(tree, change)
        repo.set_refs({f"refs/tags/{tag}": parent, f"refs/tags/on-{tag}": repo.commit(parent, steps)[-1]})
    assert parent
    repo.set_refs({"refs/heads/master": parent})
    repo.close()
    repo.run("repack", "-adq")
    shell("git -C upstream.git format-patch -q -o ../mails v1..on-v1 && cd mails && ls *.patch > series", folder)
    # Patchstack's upstream holds the releases alone, so that none of the results is there before it starts.
    shell("git init -q --bare releases.git && git -C upstream.git push -q ../releases.git master v1 v2 v3", folder)
    shell(f"{PATCHSTACK} init --git releases.git && {PATCHSTACK} pin v1 && {PATCHSTACK} import all mails", folder)
    (folder / "patches").rename(folder / "stack")


def measure(contender: Contender, folder: Path) -> tuple[float, int]:
    try:
        shell(f"rm -rf out patches && {contender.prepare} && sync", folder)
        result = shell(contender.timed, folder)
    except TimeoutError as error:
        print(f"stopped after {LIMIT} s: {error}", file=sys.stderr)
        return math.inf, 0
    tree = subprocess.check_output(["git", "rev-parse", f"{contender.expected}^{{tree}}"], cwd=folder / "upstream.git")
    shell(f"{contender.finish} && cd out && git add -A && test $(git write-tree) = {tree.decode()}", folder)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[12, 500, 5000], help=f"at most {FILES * SLOTS}")
    parser.add_argument("--runs", type=int, default=5, help="runs of each tool up to 500 patches; above, one")
    parser.add_argument("--without", nargs="*", default=[], metavar="TOOL")
    args = parser.parse_args()
    print("| patches | job | tool | seconds | against git | peak MiB |\n| ---: | --- | --- | ---: | ---: | ---: |")
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            make_upstream(folder, size)
            samples: dict[Contender, list[tuple[float, int]]] = {
                c: [] for c in contenders() if c.tool not in args.without
            }
            for _ in range(args.runs if size <= 500 else 1):
                for contender, results in samples.items():
                    results.append(measure(contender, folder))
        git: dict[str, float] = {}
        for contender, results in samples.items():
            seconds, peak = statistics.median(s for s, _ in results), max(m for _, m in results)
            ratio = seconds / git.setdefault(contender.job, seconds)
            figures = f"{seconds:.2f} | {ratio:.2f} | {peak}" if seconds < math.inf else "stopped | |"
            print(f"| {size:,} | {contender.job} | {contender.tool} | {figures} |", flush=True)
    print(f"\n--help: {statistics.median(shell(f'{PATCHSTACK} --help', Path.cwd())[0] for _ in range(11)):.2f} s")


if __name__ == "__main__":
    main()
