"""The `patchstack` command: global options, the list of commands, and how errors end a run."""

import atexit
import errno
import gc
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from patchstack.cli import COMMANDS, output
from patchstack.cli.output import note, say
from patchstack.errors import FREE_SPACE, PatchstackError
from patchstack.stack.guards import check_series_name

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"patchstack {version('patchstack')}")
        raise typer.Exit


@app.callback()
def root(
    context: typer.Context,
    directory: Annotated[Path | None, typer.Option("-C", metavar="DIR", help="Run as if started in DIR.")] = None,
    stack: Annotated[
        str, typer.Option(metavar="NAME", help="Use the stack in patches/NAME, such as causal-conv1d.")
    ] = "",
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Carry patches on pinned upstream releases, prove them, and send them upstream.

    \b
    Examples:
      patchstack apply --upstream v2.x    a patched checkout
      patchstack build                    a patched wheel
      patchstack doctor                   is the install that I train with patched?

    Exit codes: 0 done, 1 a check failed, 2 bad input or environment, 3 a conflict needs a person.
    """
    if directory:
        os.chdir(directory)
    if stack:
        check_series_name(stack)
    context.obj = stack
    output.name_stack_in_hints(directory and Path.cwd(), stack)


for _name in COMMANDS:
    _module = "patchstack.cli." + {"import": "import_", "open-prs": "open_prs"}.get(_name, _name)
    app.command(_name)(import_module(_module).command)


def main(app: typer.Typer = app, name: str = "patchstack") -> None:
    # Leave through the same clean-up as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    atexit.register(gc.freeze)  # Python's last collection only slows the exit.
    gc.set_threshold(50_000)  # A large stack is many small objects, which live until the command ends.
    try:
        app(prog_name=name)
    except PatchstackError as error:
        note(f"error: {error.problem}" + (f"\n{output.hint(error.hint)}" if error.hint else ""))
        sys.exit(error.exit_code)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        # A failed copy of a folder has no number, only a list with each file's failure as text.
        failures = error.args[0] if error.args and isinstance(error.args[0], list) else None
        problem = failures[0][-1] if failures else error.strerror or str(error)
        full = any(os.strerror(code) in problem for code in (errno.ENOSPC, errno.EDQUOT))
        note(f"error: {where}{problem}\n{FREE_SPACE if full else 'Mend that, then run the command again.'}")
        sys.exit(PatchstackError.exit_code)
