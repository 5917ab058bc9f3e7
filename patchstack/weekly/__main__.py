"""The weekly job's command line. Each option can also come from the environment variable that its help names."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import output
from patchstack.cli.main import main as run_app
from patchstack.errors import CheckFailed
from patchstack.forge.access import repository_name
from patchstack.stack.guards import check_argument
from patchstack.weekly import check as checking
from patchstack.weekly import needs
from patchstack.weekly import plan as planning
from patchstack.weekly import publish as publishing
from patchstack.weekly.folder import Folder

Dir = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The folder that the steps share.")]
Stack = Annotated[str | None, typer.Option(metavar="NAME", help="Only this stack. Default: every stack in patches/.")]
Git = Annotated[str | None, typer.Option(metavar="URL", help="Take the first stack's upstream from this git remote.")]
Fork = Annotated[
    str | None,
    typer.Option(
        envvar="WEEKLY_FORK",
        metavar="OWNER/REPO",
        help="The fork with the patched branch. For further stacks, add words of the form STACK=OWNER/REPO.",
    ),
]
Model = Annotated[Path | None, typer.Option(metavar="CONFIG.json", help="Audit this model on the rebased tree.")]
Gpu = Annotated[bool, typer.Option("--gpu", envvar="WEEKLY_GPU", help="Prove the patches on a GPU too.")]
Slow = Annotated[bool, typer.Option("--slow-tests", help="Run this repository's own slow tests too.")]
DEFAULT = Path("build/weekly")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _append(variable: str, text: str) -> None:
    """Write to a file that GitHub Actions names, if this runs there."""
    if path := os.environ.get(variable):
        with Path(path).open("a", errors="replace") as file:
            file.write(f"{text}\n")


def _conclude(path: Path, weeks: list[publishing.Week]) -> None:
    """The report goes to the log, to the job's summary and to a file, so that it needs nothing of GitHub's API."""
    summary = "\n\n".join(week.summary for week in weeks)
    output.say(summary)
    _append("GITHUB_STEP_SUMMARY", summary)
    path.mkdir(parents=True, exist_ok=True)
    (path / "report.md").write_text(f"{summary}\n", errors="replace")
    raise typer.Exit(0 if all(week.green for week in weeks) else CheckFailed.exit_code)


@app.command()
def plan(
    path: Dir = DEFAULT,
    stack: Stack = None,
    git: Git = None,
    fork: Fork = None,
    audit: Model = None,
    gpu: Gpu = False,
    slow_tests: Slow = False,
) -> None:
    """Check the fork's token, pin new releases, and rebase a copy of patches/ onto upstream's main."""
    with output.progress():
        plans = planning.make(path.resolve(), planning.Options(stack, git, needs.forks(fork), audit, gpu, slow_tests))
    checks = [name for made in plans.values() for name in made.checks]
    gpu_checks = [name for made in plans.values() for name in made.gpu_checks]
    lists = f"checks={json.dumps(checks)}\ngpu-checks={json.dumps(gpu_checks)}"
    output.say(lists)
    _append("GITHUB_OUTPUT", f"{lists}\ndigest={Folder(path.resolve()).digest()}")


@app.command()
def check(name: str, path: Dir = DEFAULT) -> None:
    """Run one of the checks that the plan lists."""
    if not checking.run(checking.owner(path.resolve(), name), name).ok:
        raise CheckFailed(f"the check {name} failed")


@app.command()
def publish(
    repository: Annotated[
        str, typer.Option(envvar="GITHUB_REPOSITORY", metavar="OWNER/REPO", help="The repository with patches/.")
    ],
    path: Dir = DEFAULT,
    fork: Fork = None,
    branch: Annotated[str, typer.Option(envvar="WEEKLY_BRANCH", help="The fork's patched branch.")] = "patched",
    digest: Annotated[str | None, typer.Option(envvar="WEEKLY_DIGEST", help="What the plan's digest was.")] = None,
    run_url: Annotated[str, typer.Option(envvar="WEEKLY_RUN_URL", help="A link for the tracking issue.")] = "",
) -> None:
    """For each stack: when green, push the patched branch and propose the new stack; when red, keep an issue."""
    home, forks, branch = repository_name(repository), needs.forks(fork), check_argument(branch, "branch")
    weeks = [publishing.gather(folder, digest) for folder in Folder(path.resolve()).planned()]
    with output.progress():
        for week in weeks:
            publishing.publish(week, home, forks.get(week.folder.name), branch, run_url)
    _conclude(path, weeks)


@app.command()
def rehearse(
    path: Dir = DEFAULT,
    stack: Stack = None,
    git: Git = None,
    fork: Fork = None,
    audit: Model = None,
    gpu: Gpu = False,
    slow_tests: Slow = False,
) -> None:
    """Plan and run every check here, and publish nothing."""
    if gpu:
        needs.gpu_runner()
    with output.progress():
        plans = planning.make(path.resolve(), planning.Options(stack, git, needs.forks(fork), audit, gpu, slow_tests))
    for folder, made in plans.items():
        for name in made.checks + made.gpu_checks:
            checking.run(folder, name)
    _conclude(path, [publishing.gather(folder) for folder in plans])


def main() -> None:
    run_app(app, "patchstack-weekly")


if __name__ == "__main__":
    main()
