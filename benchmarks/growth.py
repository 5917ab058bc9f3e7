"""How the CPU time of `patchstack rebase` grows with the conflicts, and with the patches on one file.

    python benchmarks/growth.py [--source DIR] [JOB ...]

The time is that of patchstack and its child processes, so other work on the machine hardly changes it. `--source` names
another checkout of patchstack to measure.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from patchstack.git.objects import REGULAR, Change, Entry, Objects
from patchstack.git.repo import Repo
from patchstack.stack.mail import Meta

Values = Mapping[int, str]
"""For some of the file's functions, by number, what they return."""

# For each job: its two sizes, and for a size, what each of upstream's commits changes. Patch N changes function N.
JOBS: dict[str, tuple[tuple[int, int], Callable[[int], list[Values]]]] = {
    "conflicts": ((4, 24), lambda size: [{n // 2: "theirs"} if n % 2 else {} for n in range(2 * size)]),
    "clean": ((50, 500), lambda size: [{}]),
    "half-landed": ((50, 500), lambda size: [dict.fromkeys(range(0, size, 2), "ours")]),
    "tenth-conflicts": ((50, 500), lambda size: [dict.fromkeys(range(0, size, 10), "theirs")]),
}
FUNCTIONS = 500


def make(folder: Path, size: int, history: list[Values]) -> None:
    repo = Objects(Repo.create(folder / "upstream.git").git_dir)

    def step(message: str, values: Values, heading: str = "") -> tuple[Meta, Change]:
        functions = (f"def f{n}(x):\n    x += {n}\n    return {values.get(n, 'x')}\n\n\n" for n in range(FUNCTIONS))
        return Meta(f"{message}\n"), {
            "a.py": (None, Entry(REGULAR, repo.write((heading + "".join(functions)).encode())))
        }

    (first,) = repo.commit(None, [step("Release", {})])
    patches = repo.commit(first, [step(f"Fix {n}", dict.fromkeys(range(n + 1), "ours")) for n in range(size)])
    values: dict[int, str] = {}
    later = [step(f"Change {n}", values := values | dict(new), f"# version {n}\n") for n, new in enumerate(history)]
    repo.run("format-patch", "-q", "--zero-commit", "-o", str(folder / "mails"), f"{first}..{patches[-1]}")
    repo.set_refs({"refs/tags/v1": first, "refs/heads/master": repo.commit(first, later)[-1]})
    repo.close()


def runner(folder: Path, source: Path) -> Callable[..., tuple[int, float]]:
    """A function that runs patchstack in the folder, and returns its exit code and CPU seconds."""
    env = os.environ | {"PYTHONPATH": str(source), "PATCHSTACK_CACHE_DIR": str(folder / "cache")}

    def run(*args: str) -> tuple[int, float]:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run([sys.executable, "-m", "patchstack", *args], cwd=folder, env=env, capture_output=True)
        if done.returncode not in (0, 3):
            sys.exit(done.stderr.decode())
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return done.returncode, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return run


def measure(job: str, size: int, source: Path) -> tuple[float, float]:
    """CPU seconds of the first command, and of the whole rebase. Only the job `conflicts` goes on after a conflict."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        run = runner(folder, source)
        make(folder, size, JOBS[job][1](size))
        for command in (("init", "--git", "upstream.git"), ("pin", "v1"), ("import", "all", "mails")):
            run(*command)
        code, first = run("rebase")
        total = first
        while code and job == "conflicts":
            checkout = Repo(folder / "build/rebase/.git", folder / "build/rebase")
            checkout.run("checkout", "--ours", "a.py")
            path = folder / "build/rebase/a.py"
            path.write_text(path.read_text().replace("return theirs", "return both", 1))
            checkout.run("add", "a.py")
            code, seconds = run("rebase", "--continue")
            total += seconds
        return first, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; by default all")
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[1])
    args = parser.parse_args()
    print("| job | sizes | first command, s | whole rebase, s | growth |\n| --- | --- | --- | --- | ---: |")
    for job in args.jobs or JOBS:
        sizes = JOBS[job][0]
        (first, small), (last, large) = (measure(job, size, args.source.resolve()) for size in sizes)
        figures = f"{first:.2f}, {last:.2f} | {small:.2f}, {large:.2f} | {large / small:.1f} x"
        print(f"| {job} | {sizes[0]}, {sizes[1]} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
