"""The weekly job's command line. Each option can also come from the environment variable that its help names."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import output
from patchstack.errors import CheckFailed, PatchstackError
from patchstack.forge.access import repository_name
from patchstack.stack.guards import check_argument
from week import check as checking
from week import plan as planning
from week import publish as publishing
from week.folder import Folder

Dir = Annotated[Path, typer.Option("--dir", metavar="DIR", help="The folder that the steps share.")]
Git = Annotated[str | None, typer.Option(metavar="URL", help="Take upstream from this git remote.")]
Fork = Annotated[
    str | None, typer.Option(envvar="WEEKLY_FORK", metavar="OWNER/REPO", help="The fork with the patched branch.")
]
Model = Annotated[Path | None, typer.Option(metavar="CONFIG.json", help="Audit this model on the rebased tree.")]
Gpu = Annotated[bool, typer.Option("--gpu", envvar="WEEKLY_GPU", help="Prove the patches on a GPU too.")]
DEFAULT = Path("build/weekly")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _append(variable: str, text: str) -> None:
    """Write to a file that GitHub Actions names, if this runs there."""
    if path := os.environ.get(variable):
        with Path(path).open("a", errors="replace") as file:
            file.write(f"{text}\n")


def _conclude(week: publishing.Week) -> None:
    parts = [f"## Weekly rebase: {'green' if week.green else 'red'}", *week.done, week.text, week.plan.status]
    summary = "\n\n".join(filter(None, parts))
    output.say(summary)
    _append("GITHUB_STEP_SUMMARY", summary)
    raise typer.Exit(0 if week.green else CheckFailed.exit_code)


@app.command()
def plan(path: Dir = DEFAULT, git: Git = None, fork: Fork = None, audit: Model = None, gpu: Gpu = False) -> None:
    """Pin new releases, and rebase a copy of patches/ onto upstream's main."""
    folder = Folder(path.resolve())
    with output.progress():
        made = planning.make(folder, git, fork, audit, gpu)
    lists = f"checks={json.dumps(made.checks)}\ngpu-checks={json.dumps(made.gpu_checks)}"
    output.say(lists)
    _append("GITHUB_OUTPUT", f"{lists}\ndigest={folder.digest()}")


@app.command()
def check(name: str, path: Dir = DEFAULT) -> None:
    """Run one of the checks that the plan lists."""
    if not checking.run(Folder(path.resolve()), name).ok:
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
    """When green, push the patched branch and propose the new stack; when red, keep the tracking issue."""
    folder = Folder(path.resolve())
    names = repository_name(repository), fork and repository_name(fork), check_argument(branch, "branch")
    week = publishing.gather(folder, digest)
    with output.progress():
        publishing.publish(folder, week, *names, run_url)
    _conclude(week)


@app.command()
def rehearse(path: Dir = DEFAULT, git: Git = None, fork: Fork = None, audit: Model = None, gpu: Gpu = False) -> None:
    """Plan and run every check here, and publish nothing."""
    folder = Folder(path.resolve())
    with output.progress():
        made = planning.make(folder, git, fork, audit, gpu)
    for name in made.checks + made.gpu_checks:
        checking.run(folder, name)
    _conclude(publishing.gather(folder))


def main() -> None:
    try:
        app(prog_name="ci/weekly")
    except PatchstackError as error:
        output.note(f"error: {error.problem}\n{error.hint}".strip())
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
