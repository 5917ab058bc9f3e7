"""Where a widened value goes, in the code that no launch compiled and so no trial can check.

Triton compiles only the branches that a launch's constants choose. In another, 64 bits may be refused: by a
descriptor's offsets, say, or by a name that a loop or an `if` also gives a 32-bit value.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

from patchstack.audit.fix.casts import ACCESSES, Cast, SourceFile, base_of, called, definitions_in, pointers_in
from patchstack.audit.ir import Site

_OF_THEIR_OWN_TYPE = re.compile(r"load|store|atomic_(?!cas)\w+|rand\w*|to|cast|assume|device_\w+")
_OF_THEIR_ARGUMENTS_TYPE = re.compile(
    r"min|max|minimum|maximum|where|cdiv|abs|sum|cumsum|range|multiple_of|max_con\w+"
    r"|view|reshape|ravel|trans|permute|expand_dims|broadcast_to"
)
_RETURNED = "return"  # Stands among a function's names for its result.


@dataclass(frozen=True)
class _Function:
    file: str
    node: ast.FunctionDef


class Spread:
    def __init__(self, sources: Iterable[SourceFile], compiled: Container[Site]) -> None:
        """`sources` hold the functions that will get casts, those that they call, and those that call them."""
        self._compiled = compiled
        self._ends: set[tuple[str, int, int]] = set()  # Where each expression that gets a cast ends.
        self._wide: dict[_Function, set[str]] = {}  # The names that then have 64 bits.
        self._named: defaultdict[str, list[_Function]] = defaultdict(list)
        self._callers: defaultdict[str, set[_Function]] = defaultdict(set)
        self._sources = {source.file: source for source in sources}
        for function in (_Function(s.file, node) for s in self._sources.values() for node in s.functions):
            self._named[function.node.name].append(function)
            for node in ast.walk(function.node) if function.node.decorator_list else ():
                self._callers[called(node)].add(function)

    def risks(self, casts: Iterable[Cast]) -> set[Site]:
        """The lines that might no longer compile."""
        casts = [cast for cast in casts if cast.file in self._sources]
        self._ends = {(cast.file, *end) for cast in casts for end in cast.ends}
        around = ((file, self._sources[file].function_at(line)) for file, line, _ in self._ends)
        self._wide = {_Function(file, node): set() for file, node in around if node}
        before = None
        while before != (before := {function: set(names) for function, names in self._wide.items()}):
            for function in before:
                self._pass_on(function)
        return {Site(function.file, line) for function in self._wide for line in self._risks_in(function)}

    def _pass_on(self, function: _Function) -> None:
        wide, pointers = self._wide[function], pointers_in(function.node)
        for name, values in _values_in(function.node).items():
            if name not in pointers and any(self._is_wide(function, value) for value in values):
                wide.add(name)
        for caller in self._callers[function.node.name] if _RETURNED in wide else ():
            self._wide.setdefault(caller, set())
        for call in (node for node in ast.walk(function.node) if isinstance(node, ast.Call)):
            for callee in self._callees(call):
                given = [*zip((each.arg for each in callee.node.args.args), call.args, strict=False)]
                for name, value in (*given, *((each.arg or "", each.value) for each in call.keywords)):
                    if self._is_wide(function, value):
                        self._wide.setdefault(callee, set()).add(name)

    def _callees(self, call: ast.Call) -> list[_Function]:
        return [] if ast.unparse(call.func).startswith("tl.") else self._named.get(called(call), [])

    def _is_wide(self, function: _Function, node: ast.AST) -> bool:
        end = function.file, getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)
        if end in self._ends and not isinstance(node, ast.BinOp | ast.Compare):  # These end as their last operand does.
            return True
        if isinstance(node, ast.Name):
            return node.id in self._wide[function]
        if isinstance(node, ast.Compare) or (
            isinstance(node, ast.BinOp) and base_of(node) in pointers_in(function.node)
        ):
            return False
        if isinstance(node, ast.Call):
            if callees := self._callees(node):
                return any(_RETURNED in self._wide.get(callee, ()) for callee in callees)
            if called(node) in ("to", "cast"):
                return any(self._is_wide(function, type_) for type_ in node.args[-1:])
            if _OF_THEIR_OWN_TYPE.fullmatch(called(node)) or ACCESSES.fullmatch(called(node)):
                return False
        return any(self._is_wide(function, child) for child in ast.iter_child_nodes(node))

    def _risks_in(self, function: _Function) -> Iterator[int]:
        unseen = {node for part in self._not_compiled(function) for node in ast.walk(part)}
        for call in (node for node in unseen if isinstance(node, ast.Call) and not self._callees(node)):
            if not _takes_any_width(call) and any(self._is_wide(function, part) for part in ast.iter_child_nodes(call)):
                yield call.lineno
        joined = {node for part in _decided_at_run_time(function.node) for node in ast.walk(part)}
        steps = {node.value for node in ast.walk(function.node) if isinstance(node, ast.AugAssign)}
        parameters = {each.arg for each in function.node.args.args}
        for name, values in _values_in(function.node).items():
            if name in self._wide[function] and not unseen.isdisjoint(values) and not joined.isdisjoint(values):
                narrow = [value for value in values if value not in steps and not self._is_wide(function, value)]
                if narrow or name in parameters:
                    yield from (value.lineno for value in values if value in unseen)

    def _not_compiled(self, function: _Function) -> Iterator[ast.AST]:
        blocks = [function.node.body]
        for node in ast.walk(function.node):
            if isinstance(node, ast.IfExp):
                yield node
            for block in (getattr(node, "body", []), getattr(node, "orelse", [])) if isinstance(node, ast.stmt) else ():
                after_returns = (n for n, each in enumerate(block, 1) if _has(each, ast.Return))
                blocks += [block, *(block[start:] for start in after_returns)]
        for block in filter(None, blocks):
            lines = range(block[0].lineno, (block[-1].end_lineno or 0) + 1)
            if not any(Site(function.file, line) in self._compiled for line in lines):
                yield from block


def _has(tree: ast.AST, kind: type) -> bool:
    return any(isinstance(node, kind) for node in ast.walk(tree))


def _takes_any_width(call: ast.Call) -> bool:
    """A descriptor's `load` and `store` are told from Triton's own by their list of offsets."""
    if any(isinstance(each, ast.List | ast.Tuple) for each in call.args[:1]) or "bitcast" in ast.unparse(call):
        return False
    return bool(_OF_THEIR_OWN_TYPE.fullmatch(called(call)) or _OF_THEIR_ARGUMENTS_TYPE.fullmatch(called(call)))


@cache
def _values_in(function: ast.FunctionDef) -> dict[str, list[ast.expr]]:
    returned = [node.value for node in ast.walk(function) if isinstance(node, ast.Return) and node.value]
    return definitions_in(function) | {_RETURNED: returned}


def _decided_at_run_time(function: ast.FunctionDef) -> Iterator[ast.AST]:
    """The loops and branches after which a name must have the type that it had before."""
    constants = {
        each.arg for each in function.args.args if each.annotation and "constexpr" in ast.unparse(each.annotation)
    }
    for node in ast.walk(function):
        if isinstance(node, ast.If):
            names = {each.id for each in ast.walk(node.test) if isinstance(each, ast.Name)}
            is_about_none = isinstance(node.test, ast.Compare) and isinstance(node.test.ops[0], ast.Is | ast.IsNot)
            if not (names <= constants or is_about_none):
                yield node
        elif isinstance(node, ast.While) or (isinstance(node, ast.For) and called(node.iter) != "static_range"):
            yield from node.body
