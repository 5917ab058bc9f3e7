"""The CPU time of `move`, `rebase` and `status` on a stack with many patches and many pins, beside one `apply`.

    python benchmarks/many_pins.py [--patches 1000] [--pins 60] [--edited 2 20] [--source DIR]

Upstream has 200 files, which the patches go round. Each release edits `--edited` of them, and the base is the pin in
the middle. The time is that of patchstack and its child processes. `--source` names another checkout to measure.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from growth import runner

from patchstack.git.objects import REGULAR, Change, Entry, Objects
from patchstack.git.repo import Repo
from patchstack.stack.mail import Meta

FILES = 200


def make(folder: Path, patches: int, pins: int, edited: int) -> None:
    repo = Objects(Repo.create(folder / "upstream.git").git_dir)

    def source(number: int, release: int, fixes: int = 0) -> Change:
        lines = [f"value_{number}_{n} = {int(n % 10 == 5 and n // 10 < fixes)}\n" for n in range(250)]
        text = f"# as of release {release}\n" * (1 + release % 3) + "".join(lines)
        return {f"src/f{number}.py": (None, Entry(REGULAR, repo.write(text.encode())))}

    releases, last_edit, at_base = [], {}, {}
    for release in range(pins + 1):
        numbers = [(release * edited + at) % FILES for at in range(edited)] if release else range(FILES)
        last_edit |= dict.fromkeys(numbers, release)
        at_base = dict(last_edit) if release == pins // 2 else at_base
        change = {path: entries for number in numbers for path, entries in source(number, release).items()}
        releases.append((Meta(f"Release {release}\n"), change))
    commits = repo.commit(None, releases)
    fixes = [(Meta(f"Fix {n}\n"), source(n % FILES, at_base[n % FILES], n // FILES + 1)) for n in range(patches)]
    last = repo.commit(commits[pins // 2], fixes)[-1]
    repo.run("format-patch", "-q", "-o", str(folder / "mails"), f"{commits[pins // 2]}..{last}")
    repo.set_refs({"refs/heads/main": commits[-1], **{f"refs/tags/v{n}": one for n, one in enumerate(commits)}})
    repo.close()
    listed = "".join(f'[[pins]]\nversion = "{n}"\ncommit = "{commits[n]}"\n' for n in range(pins))
    (folder / "patches").mkdir()
    head = f'format = 1\nbase = "{pins // 2}"\n[upstream]\ngit = "upstream.git"\n'
    (folder / "patches/stack.toml").write_text(head + listed)


def measure(patches: int, pins: int, edited: int, source: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make(folder, patches, pins, edited)
        run = runner(folder, source)
        run("import", "all", "mails")
        first, *_, last = (folder / "patches/all/series").read_text().split()
        seconds = {"apply": run("apply", "--upstream", str(pins // 2))[1], "status": run("status", "--offline")[1]}
        saved = shutil.copytree(folder / "patches", folder / "saved")
        seconds["move"] = run("move", first, "--after", last)[1]
        shutil.copytree(saved, folder / "patches", dirs_exist_ok=True)
        code, seconds["rebase"] = run("rebase", "--onto", f"v{pins}")
        assert code == 0
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--patches", type=int, default=1000)
    parser.add_argument("--pins", type=int, default=60)
    parser.add_argument("--edited", type=int, nargs="+", default=[2, 20])
    parser.add_argument("--source", type=Path, default=Path(__file__).parents[1])
    args = parser.parse_args()
    print("| files that a release edits | apply | status | move | rebase |\n| ---: | ---: | ---: | ---: | ---: |")
    for edited in args.edited:
        seconds = measure(args.patches, args.pins, edited, args.source.resolve())
        cells = (f"{took:.1f} s ({took / seconds['apply']:.1f} x)" for took in seconds.values())
        print(f"| {edited} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
