"""Triton IR as a tree of functions, blocks and operations, read from the text that Triton prints."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple


class Site(NamedTuple):
    file: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


class Type(NamedTuple):
    """`element` is a scalar's name (i32, f16), and for a pointer the name of what it points to."""

    element: str
    shape: tuple[int, ...]
    is_pointer: bool
    is_window: bool  # A block pointer or a tensor descriptor; `shape` is then its block's.

    @property
    def bits(self) -> int:
        return int(re.findall(r"\d+", self.element)[0])

    @property
    def itemsize(self) -> int:
        return max(self.bits // 8, 1)

    @property
    def is_float(self) -> bool:
        return not self.is_pointer and self.element[0] in "fb"


@dataclass(eq=False)
class Op:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # What follows the name, where attributes are looked up.
    site: Site | None = None
    types: list[Type] = field(default_factory=list)
    regions: list[Region] = field(default_factory=list)

    def integer(self, attribute: str) -> int:
        return int(re.findall(rf"\b{attribute} = (-?\d+)", self.text)[0])

    def integers(self, attribute: str) -> list[int]:
        found = re.search(rf"\b{attribute} = array<i\d+: ([^>]*)>", self.text)
        return [int(number) for number in found[1].split(",")] if found else []

    @property
    def keyword(self) -> str:
        """The word after the name: a comparison's predicate, a grid axis, a constant's value."""
        text = re.sub(r"^ \{[^}]*\}", "", self.text)  # A hint such as tl.multiple_of's may come first.
        return re.split("[ ,]", text.strip())[0].removeprefix("dense<").removesuffix(">")

    @property
    def operand_shape(self) -> tuple[int, ...]:
        return parse_type(self.text.partition("tensor")[2].partition(">")[0]).shape

    @property
    def callee(self) -> str:
        return _SYMBOL.findall(self.text)[0]  # type: ignore[no-any-return]

    @property
    def successors(self) -> list[tuple[str, list[str]]]:
        """The blocks that a branch leads to, each with the values that it passes."""
        return [(label, _VALUE.findall(passed)) for label, passed in re.findall(r"(\^bb\d+)(\([^:]*)?", self.text)]


@dataclass
class Block:
    arguments: list[str] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


Region = dict[str, Block]
ENTRY = "^bb0"


@dataclass(eq=False)
class Module:
    functions: dict[str, Region]
    parameters: list[Type]  # The kernel's, which is the first function.

    @property
    def kernel(self) -> Region:
        return next(iter(self.functions.values()))


_VALUE = re.compile(r"%[\w$.\-]+(?:#\d+)?")
_SYMBOL = re.compile(r'@("(?:[^"\\]|\\.)*"|[\w$.\-]+)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_OP = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_LOCATION = re.compile(r" loc\((#loc\d*)\)$")


@cache
def parse_type(text: str) -> Type:
    is_window = "tensordesc" in text or "ptr<tensor" in text
    shape = re.search(r"<((?:\d+x)+)", text)
    element = re.search(r"(?<![a-wyz])(?:[su]?i|b?f)\d+", text)
    return Type(
        element[0].lstrip("su") if element else "i64",
        tuple(map(int, shape[1].split("x")[:-1])) if shape else (),
        is_window or "!tt.ptr" in text,
        is_window,
    )


def parse(text: str, result_types: Iterable[str], library: str) -> Module:
    """`result_types` are those of every operation, inner ones first. Lines in files under `library` get no site."""
    lines = [line.strip() for line in text.splitlines()]
    sites = _sites((line for line in lines if line.startswith("#loc")), library)
    reader = _Reader(iter(line for line in lines if line and line[0] != "#"), sites, iter(result_types))
    functions: dict[str, Region] = {}
    parameters: list[Type] = []
    for line in reader.lines:
        if line.startswith("tt.func"):
            header = _STRING.sub("", line)
            if not functions:
                parameters = [parse_type(type_) for type_ in re.findall(r"%[\w$.\-]+: (\S+)", header)]
            functions[_SYMBOL.findall(line)[0]] = reader.region(_VALUE.findall(header))[0]
    return Module(functions, parameters)


def _sites(lines: Iterable[str], library: str) -> dict[str, Site | None]:
    sites: dict[str, Site | None] = {}
    for line in lines:
        alias, _, location = line.partition(" = ")
        if place := re.fullmatch(r'loc\("(.*)":(\d+):\d+\)', location):
            escaped = re.sub(rb"\\([0-9A-F]{2})", lambda byte: bytes.fromhex(byte[1].decode()), place[1].encode())
            file = escaped.decode(errors="surrogateescape")
            sites[alias] = None if file.startswith(library) else Site(file, int(place[2]))
        elif named := re.search(r"#loc\d*", location):
            sites[alias] = sites.get(named[0])
    return sites


@dataclass
class _Reader:
    lines: Iterator[str]
    sites: dict[str, Site | None]
    types: Iterator[str]

    def region(self, arguments: list[str]) -> tuple[Region, str]:
        """Read up to a region's closing brace, and return that line too."""
        block = Block(arguments)
        region = {ENTRY: block}
        while not (line := next(self.lines)).startswith("}"):
            if line.startswith("^"):
                block = region[re.split("[(:]", line)[0]] = Block(_VALUE.findall(line))
            else:
                block.ops.append(self.op(line))
        return region, line

    def op(self, line: str) -> Op:
        defined, name, text = _OP.findall(line)[0]
        results = []
        for result in filter(None, defined.split(", ")):
            base, _, count = result.partition(":")
            results += [f"{base}#{index}" for index in range(int(count))] if count else [base]
        op = Op(name, results, _VALUE.findall(_STRING.sub("", text) if '"' in text else text), text)
        if line.endswith("{"):
            # A loop names its region's arguments in its header, as `%argument = %initial`.
            arguments = re.findall(r"(%[\w$.\-]+) = ", text)
            op.operands = [value for value in op.operands if value not in arguments]
            while line.endswith("{"):
                region, line = self.region(arguments)
                op.regions.append(region)
            op.text += line
        location = _LOCATION.search(line)
        op.site = self.sites.get(location[1]) if location else None
        op.types = [parse_type(next(self.types)) for _ in results]
        return op
