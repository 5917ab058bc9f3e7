"""The casts that might mend a line, found in the syntax tree, and written as the file writes its own.

A value is widened where it is multiplied, and not where it is defined: its other uses keep their type. No cast adds
or removes a line, so a finding has the same line's number before and after.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from pathlib import Path


class Rank(IntEnum):
    """The earlier, the more a reader would expect the cast there."""

    DECLARED_TYPE = 0  # tl.int32 becomes tl.int64.
    DEFINITION = 1  # The start of a running offset, which a loop keeps in the type that it came with.
    INDEX = 2  # A scalar that the kernel works out, where it is multiplied.
    FACTOR = 3  # An argument or a constant, where it is multiplied.
    TERM = 4  # A scalar, where it is added or bounds a loop.
    TILE = 5


@dataclass(frozen=True, order=True)
class Insertion:
    line: int
    column: int
    text: bytes
    replaces: int = 0


@dataclass(frozen=True)
class Cast:
    """Widens one value, in one place or in several."""

    file: str
    value: str
    rank: Rank
    insertions: frozenset[Insertion]

    @property
    def ends(self) -> set[tuple[int, int]]:
        """The line and column at which each widened expression ends."""
        return {(each.line, each.column + each.replaces) for each in self.insertions if not each.text.endswith(b"(")}


ACCESSES = re.compile(r"load|store|atomic_\w+|make_block_ptr|make_tensor_descriptor")
_SOURCES = re.compile(r"load|atomic_\w+")
_INTEGERS = re.compile(rf"program_id|num_programs|arange|{_SOURCES.pattern}")
_KEEP_INTEGERS = re.compile(r"min|max|minimum|maximum|where|cdiv|range|static_range|to|cast|multiple_of|max_con\w+")


class SourceFile:
    def __init__(self, file: str) -> None:
        self.file, self.text = file, Path(file).read_bytes()
        self.functions = [node for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.FunctionDef)]
        self._lines = self.text.splitlines(keepends=True)
        uses = re.findall(rb"([\w.]+)\.(?:program_id|load|store|arange|constexpr)\b", self.text)
        self._tl = max(sorted(set(uses)), key=uses.count, default=b"tl")
        styles = {
            b"to": len(re.findall(rb"\.to\([\w.]+\.int64\)", self.text)),
            b"function": len(re.findall(rb"\.cast\(.+, *[\w.]+\.int64\)", self.text)),
            b"cast": len(re.findall(rb"\.cast\([\w.]+\.int64\)", self.text)),
        }
        self._style = max(styles, key=styles.__getitem__)

    def edited(self, casts: Iterable[Cast]) -> list[bytes]:
        lines = list(self._lines)
        for edit in sorted(
            {edit for cast in casts if cast.file == self.file for edit in cast.insertions}, reverse=True
        ):
            line = lines[edit.line - 1]
            lines[edit.line - 1] = line[: edit.column] + edit.text + line[edit.column + edit.replaces :]
        return lines

    def function_at(self, line: int) -> ast.FunctionDef | None:
        """The innermost one whose decorators or body hold the line."""
        around = [
            node
            for node in self.functions
            if min([node.lineno, *(each.lineno for each in node.decorator_list)]) <= line <= (node.end_lineno or 0)
        ]
        return max(around, key=lambda node: node.lineno, default=None)

    def candidates(self, lines: Iterable[int]) -> list[Cast]:
        casts: dict[tuple[object, str], Cast] = {}
        for line in sorted(lines):
            if not (function := self.function_at(line)):
                continue
            definitions = definitions_in(function)
            here = _expressions_at(function, line)
            for cast in (*self._where_defined(here, definitions), *self._where_tiles_start(here, definitions)):
                casts[cast.insertions, cast.value] = cast
            for name, rank in (pair for expression in here for pair in _operands(expression, None)):
                if _is_tile(name, definitions):
                    rank = Rank.TILE
                elif rank == Rank.FACTOR and (isinstance(name, ast.Call) or ast.unparse(name) in definitions):
                    rank = Rank.INDEX
                earlier = casts.get(key := ((function, rank), ast.unparse(name)))
                # An argument may be compiled in as a Python int, which has no `.to`.
                is_tensor = rank == Rank.TILE or isinstance(name, ast.Call)
                insertions = self._widen(name, is_tensor) | (earlier.insertions if earlier else frozenset())
                casts[key] = Cast(self.file, key[1], rank, insertions)
        return sorted(casts.values(), key=lambda cast: (cast.rank, -len(cast.insertions), min(cast.insertions)))

    def in_every_address(self, cast: Cast) -> Cast:
        """An index, also widened wherever else it is multiplied and added to a pointer. That changes no name's type."""
        function = self.function_at(min(cast.insertions).line)
        if not function or cast.rank != Rank.INDEX:
            return cast
        offsets = []
        for node in ast.walk(function):
            if isinstance(node, ast.AugAssign) and base_of(node.target) in pointers_in(function):
                offsets.append(node.value)
            elif isinstance(node, ast.BinOp) and base_of(node) in pointers_in(function):
                offsets.append(node.right)
        factors = (name for offset in offsets for name in _scalar_factors(offset, definitions_in(function)))
        more = (self._widen(name, isinstance(name, ast.Call)) for name in factors if ast.unparse(name) == cast.value)
        return replace(cast, insertions=cast.insertions.union(*more))

    def _where_defined(self, here: list[ast.expr], definitions: dict[str, list[ast.expr]]) -> Iterator[Cast]:
        for node in _made_from(here, definitions):
            if isinstance(node, ast.Attribute) and node.attr in ("int32", "uint32"):
                edit = Insertion(node.end_lineno or 0, (node.end_col_offset or 0) - 2, b"64", replaces=2)
                yield Cast(self.file, ast.unparse(node), Rank.DECLARED_TYPE, frozenset([edit]))
            elif isinstance(node, ast.Name):
                first, *later = definitions.get(node.id, [node])
                if later and isinstance(first, ast.Constant | ast.Name | ast.Call) and called(first) != "range":
                    yield Cast(self.file, node.id, Rank.DEFINITION, self._widen(first, is_tensor=False))

    def _where_tiles_start(self, here: list[ast.expr], definitions: dict[str, list[ast.expr]]) -> Iterator[Cast]:
        """In `rows = block * SIZE + tl.arange(0, SIZE)`, a cast of `block` serves every product of `rows`."""
        factors = (name for expression in here for name, rank in _operands(expression, None) if rank == Rank.FACTOR)
        for tile in (name for name in factors if _is_tile(name, definitions)):
            for value in definitions.get(ast.unparse(tile), ()):
                for name in _scalar_factors(value, definitions):
                    if (is_call := isinstance(name, ast.Call)) or ast.unparse(name) in definitions:
                        yield Cast(self.file, ast.unparse(name), Rank.INDEX, self._widen(name, is_call))

    def _widen(self, node: ast.expr, is_tensor: bool) -> frozenset[Insertion]:
        end, int64 = (node.end_lineno or 0, node.end_col_offset or 0), self._tl + b".int64"
        if is_tensor and self._style != b"function":
            return frozenset([Insertion(*end, b".%s(%s)" % (self._style, int64))])
        opening = Insertion(node.lineno, node.col_offset, self._tl + b".cast(")
        return frozenset([opening, Insertion(*end, b", %s)" % int64)])


def called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return (
        function.attr if isinstance(function, ast.Attribute) else function.id if isinstance(function, ast.Name) else ""
    )


def definitions_in(function: ast.FunctionDef) -> dict[str, list[ast.expr]]:
    """Every value that each name is given, in the order of the source."""
    found: dict[str, list[ast.expr]] = {}

    def define(target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name):
            found.setdefault(target.id, []).append(value)
        elif isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
            for pair in zip(target.elts, values, strict=False):
                define(*pair)

    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                define(target, node.value)
        elif isinstance(node, ast.AugAssign):
            define(node.target, node.value)
        elif isinstance(node, ast.For):
            define(node.target, node.iter)
    return {name: sorted(values, key=lambda value: value.lineno) for name, values in found.items()}


def _expressions_at(function: ast.FunctionDef, line: int) -> list[ast.expr]:
    """Those of the innermost statement that holds the line, without the statements inside it."""
    around = [n for n in ast.walk(function) if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0)]
    statement = max(around, key=lambda node: node.lineno, default=function)
    expressions = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr)]
    return expressions[len(statement.targets) :] if isinstance(statement, ast.Assign) else expressions


def _made_from(expressions: list[ast.expr], definitions: dict[str, list[ast.expr]]) -> Iterator[ast.expr]:
    """Every expression whose value goes into these. The address of a load does not go into its value."""
    own = {node for expression in expressions for node in ast.walk(expression)}
    seen: set[str] = set()
    pending = list(expressions)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.Name) and node.id not in seen:
            seen.add(node.id)
            pending += definitions.get(node.id, [])
        elif isinstance(node, ast.Call) and any(keyword.arg == "bitcast" for keyword in node.keywords):
            continue
        elif node in own or not _SOURCES.fullmatch(called(node)):
            children = (
                child.value if isinstance(child, ast.keyword) else child for child in ast.iter_child_nodes(node)
            )
            pending += [child for child in children if isinstance(child, ast.expr)]


def _operands(node: ast.AST, rank: Rank | None) -> Iterator[tuple[ast.expr, Rank]]:
    """The names, ids, loads and ranges of lanes that take part in arithmetic."""
    is_operand = isinstance(node, ast.Name) or _INTEGERS.fullmatch(called(node))
    if is_operand and rank is not None and isinstance(node, ast.expr):
        yield node, rank
    if isinstance(node, ast.BinOp):
        is_product = rank == Rank.FACTOR or isinstance(node.op, ast.Mult | ast.LShift)
        for side in (node.left, node.right):
            yield from _operands(side, Rank.FACTOR if is_product else Rank.TERM)
    elif isinstance(node, ast.Call):
        passes_on = _KEEP_INTEGERS.fullmatch(name := called(node))
        inner = (rank or Rank.TERM) if name in ("range", "cdiv") else rank if passes_on else None
        owner = [node.func.value] if isinstance(node.func, ast.Attribute) and name == "to" else []
        # Triton's interpreter runs Python's own min and max, which hand back an argument with the type that it has.
        is_builtin = isinstance(node.func, ast.Name) and name in ("min", "max")
        for argument in (*owner, *node.args, *node.keywords):
            yield from ((part, Rank.TERM if is_builtin else each) for part, each in _operands(argument, inner))
    elif not isinstance(node, ast.Attribute):
        for child in ast.iter_child_nodes(node):
            yield from _operands(child, rank)


def _scalar_factors(offset: ast.expr, definitions: dict[str, list[ast.expr]]) -> Iterator[ast.expr]:
    """Of the terms of a sum that are no tiles."""
    if isinstance(offset, ast.BinOp) and isinstance(offset.op, ast.Add | ast.Sub):
        for term in (offset.left, offset.right):
            yield from _scalar_factors(term, definitions)
    elif not _is_tile(offset, definitions):
        yield from (name for name, rank in _operands(offset, None) if rank == Rank.FACTOR)


def _is_tile(node: ast.expr, definitions: dict[str, list[ast.expr]]) -> bool:
    return any(called(part) == "arange" for part in _made_from([node], definitions))


def base_of(node: ast.AST) -> str:
    """The name that a sum starts with."""
    while isinstance(node, ast.Subscript) or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)):
        node = node.value if isinstance(node, ast.Subscript) else node.left
    return node.id if isinstance(node, ast.Name) else ""


@cache
def pointers_in(function: ast.FunctionDef) -> set[str]:
    """The parameters that addresses start with, and the names that are made from them. A pointer has one width."""
    bases = {name: base_of(values[0]) for name, values in definitions_in(function).items()}
    bases |= {each.arg: each.arg for each in function.args.args}

    def root(name: str) -> str:
        for _ in bases:
            name = bases.get(name, "")
        return name

    accesses = (node for node in ast.walk(function) if isinstance(node, ast.Call) and ACCESSES.fullmatch(called(node)))
    roots = {root(base_of(first)) for call in accesses for first in (call.args or [k.value for k in call.keywords])[:1]}
    return {name for name in bases if root(name) in roots - {""}}
