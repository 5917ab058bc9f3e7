"""Results go to stdout; progress and messages go to stderr. Users' text is never read as markup."""

import logging
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import typer

from patchstack.cli import COMMANDS
from patchstack.progress import log

_MANY_CELLS = 2000  # rich would take longer to lay out more than the command took to find them
_options: dict[str, str] = {}  # the options that chose the stack


def say(text: str = "") -> None:
    typer.echo(text.encode(errors="backslashreplace").decode())


def note(text: str) -> None:
    typer.echo(text, err=True)


def name_stack_in_hints(folder: Path | None, stack: str) -> None:
    _options.update({"-C": str(folder or ""), "--stack": stack})


def hint(text: str) -> str:
    """Advice on what to run next, for the stack that the user chose. Advice may name a stack or folder itself."""

    def with_options(found: re.Match[str]) -> str:
        given = [(flag, value) for flag, value in _options.items() if value and flag != found[1]]
        return shlex.join(["patchstack", *(word for pair in given for word in pair)]) + " "

    return re.sub(rf"\bpatchstack (?=(--stack)|(?:{'|'.join(COMMANDS)})\b)", with_options, text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("ch") else "s")


def emit_json(document: object) -> None:
    """Print dicts, lists, dataclasses and paths as one JSON document."""
    import json

    import msgspec

    typer.echo(json.dumps(msgspec.to_builtins(document, enc_hook=str), indent=2))


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    texts = [[str(cell) for cell in row] for row in rows]
    if len(texts) * len(columns) > _MANY_CELLS:
        widths = [max(map(len, cells)) for cells in zip(columns, *texts, strict=True)]
        return say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *texts)))
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=None, pad_edge=False)
    for column in columns:
        grid.add_column(Text(column), overflow="fold")
    for row in texts:
        grid.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(grid)
    say("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def progress() -> Iterator[None]:
    """Show what operations log: a spinner on a terminal, plain lines elsewhere. Warnings always stay."""
    with _spinner() if sys.stderr.isatty() else _lines() as handler:
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


@contextmanager
def _lines() -> Iterator[logging.Handler]:
    yield logging.StreamHandler(sys.stderr)


@contextmanager
def _spinner() -> Iterator[logging.Handler]:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True)
    with console.status("") as status:

        class Handler(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                show = console.print if record.levelno >= logging.WARNING else status.update
                show(Text(record.getMessage()))

        yield Handler()
