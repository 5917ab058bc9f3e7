"""The options of `patchstack audit`, in three groups: about a function, about a model, and for either."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from patchstack.cli import options


def _count(text: str, metavar: str = "N") -> Any:
    return Option(metavar=metavar, min=1, help=text)


_SET = Option(metavar="NAME=INT", help="An argument of the function. Repeatable.")
_FIND = Option(metavar="NAME=LO:HI", help="Search for the first value of an argument that fails.")
_ITEM = Option(metavar="FILE:LINE=N", help="What the host gets when it reads a tensor there. Repeatable.")
_BUDGET = Option(metavar="SECONDS", min=0.1, help="Processor time for each kernel. Default: 45.")
_LAYOUTS = "Whether --fix also widens offsets that only other strides would wrap. Default: for a model, it does."


@dataclass(frozen=True)
class AboutFunction:
    target: Annotated[str | None, Argument(metavar="[FILE.py:FUNCTION]", show_default=False)] = None
    set: Annotated[list[str] | None, _SET] = None
    find: Annotated[str | None, _FIND] = None


@dataclass(frozen=True)
class AboutModel:
    model: Annotated[Path | None, Option(metavar="CONFIG.json", help="Audit this model instead.")] = None
    batch: Annotated[int | None, _count("The model's batch size. Default: 1.")] = None
    seqlen: Annotated[int | None, _count("The model's length. Default: find the longest safe one.")] = None
    tp: Annotated[int | None, _count("The model's tensor-parallel ranks.")] = None
    cp: Annotated[int | None, _count("The model's context-parallel ranks.")] = None
    packed: Annotated[int | None, _count("How many sequences are packed into each row of the batch.")] = None
    upstream: options.Upstream = None
    stock: Annotated[bool, Option("--stock", help="Audit the model on upstream without the patches.")] = False
    tree: Annotated[Path | None, Option(metavar="DIR", help="Audit the model on this checkout.")] = None
    plot: options.Plot = None


@dataclass(frozen=True)
class Wanted:
    fix: Annotated[Path | None, Option(metavar="FILE", help="Write a patch that mends the wraps.")] = None
    any_layout: Annotated[bool | None, Option("--any-layout/--these-layouts", help=_LAYOUTS, show_default=False)] = None
    item: Annotated[list[str] | None, _ITEM] = None
    budget: Annotated[float | None, _BUDGET] = None
    memory: Annotated[int | None, _count("Memory for each kernel. Default: 2048.", "MIB")] = None
    strict: Annotated[bool, Option("--strict", help="Exit 1 on a warning or on UNKNOWN too.")] = False
    json: options.Json = False


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """The command takes the context, then dataclasses. Typer sees their fields, as its options."""
    groups = list(command.__annotations__.values())[1:-1]

    @wraps(command)
    def flat(context: Context, **given: object) -> None:
        command(context, *(group(**{field.name: given[field.name] for field in fields(group)}) for group in groups))

    first = inspect.signature(command).parameters["context"]
    parameters = [each for group in groups for each in inspect.signature(group).parameters.values()]
    vars(flat)["__signature__"] = inspect.Signature([first, *parameters])
    return flat
