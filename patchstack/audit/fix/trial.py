"""Audits launches again as if casts were in the source. No file is changed."""

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from triton.runtime.jit import JITFunction

from patchstack.audit.analysis.writes import operations
from patchstack.audit.budget import OverBudget
from patchstack.audit.fix.casts import Cast, SourceFile
from patchstack.audit.fix.spread import Spread
from patchstack.audit.fix.strides import narrow_base_offsets
from patchstack.audit.host.lower import Lowering
from patchstack.audit.ir import Site
from patchstack.audit.launch import Buffer, Launch, Unsupported
from patchstack.audit.packages import package_of


def lowering_of(launch: Launch) -> Lowering:
    assert isinstance(launch.lower, Lowering)
    return launch.lower


class Trials:
    def __init__(self) -> None:
        self.source = cache(SourceFile)
        self._functions: dict[tuple[int, ...], list[Any]] = {}
        self._sources: dict[int, str] = {}  # Of the functions that are edited just now, as they are in their files.
        self._lowerings: dict[object, Lowering] = {}

    def functions(self, launch: Launch) -> list[Any]:
        """The kernel and the functions that it calls, but for Triton's own."""
        kernel, _, constants = lowering_of(launch).inputs
        starts = [kernel, *(value for value in constants.values() if isinstance(value, JITFunction))]
        key = tuple(map(id, starts))  # A JITFunction's own hash changes with its source.
        if key not in self._functions:
            self._functions[key] = _functions_of(starts)
        return self._functions[key]

    def owns(self, launch: Launch, site: Site) -> bool:
        return any(site.line in self._lines(each) for each in self.functions(launch) if _file(each) == site.file)

    def spread(self, launches: list[Launch]) -> Spread:
        """For casts in these launches' functions. Any kernel of the package may call one that returns a value."""
        functions = [function for launch in launches for function in self.functions(launch)]
        files = {_file(function) for function in functions}
        for helper in {f.fn for f in functions if re.search(r"\breturn +[^\s#]", f.src)}:
            beside = package_of(Path(helper.__code__.co_filename)).rglob("*.py")
            files |= {str(file) for file in beside if helper.__name__.encode() + b"(" in file.read_bytes()}
        sources, compiled = [], set()
        for file in files:
            with suppress(SyntaxError):  # Written for another Python.
                sources.append(self.source(file))
        for launch in launches:
            with suppress(Unsupported, OverBudget):
                compiled |= {
                    op.site for body in launch.lower().functions.values() for op in operations(body) if op.site
                }
        return Spread(sources, compiled)

    @contextmanager
    def applied(self, casts: list[Cast], launches: Iterable[Launch]) -> Iterator[list[Launch]]:
        """The launches, whose IR comes from the edited source for as long as this lasts."""
        launches = list(launches)
        edited = {file: self.source(file).edited(casts) for file in {cast.file for cast in casts}}
        functions = {id(f): f for launch in launches for f in self.functions(launch) if _file(f) in edited}.values()
        self._sources = {id(function): function.src for function in functions}
        try:
            for function in functions:
                if lines := self._lines(function):
                    text = b"".join(edited[_file(function)][lines.start - 1 : lines.stop - 1])
                    function._unsafe_update_src(textwrap.dedent(decode_source(text)))
            yield [self._again(launch) for launch in launches]
        finally:
            for function in functions:
                function._unsafe_update_src(self._sources.pop(id(function)))

    def narrow_base_offsets(self, launch: Launch) -> set[Site]:
        """Triton compiles in an argument that is 1. In another layout it is not, so here it is made an argument."""
        kernel, signature, constants = lowering_of(launch).inputs
        units = {
            parameter.name
            for parameter in kernel.params
            if not parameter.is_constexpr and type(constants.get((parameter.num,))) is int
        }
        general = {name: "i32" if name in units else type_ for name, type_ in signature.items()}
        rest = {path: value for path, value in constants.items() if kernel.arg_names[path[0]] not in units}
        passed = [name for name, type_ in general.items() if type_ != "constexpr"]
        try:
            module = self._lowering(launch, kernel, general, rest)()
        except Unsupported:
            return narrow_base_offsets(launch.lower(), ())
        return narrow_base_offsets(module, {number for number, name in enumerate(passed) if name in units})

    def _again(self, launch: Launch) -> Launch:
        arguments = tuple(map(_without_kernels_wraps, launch.arguments))
        if all(self._sources.get(id(each), each.src) == each.src for each in self.functions(launch)):
            return replace(launch, arguments=arguments)
        return replace(launch, lower=self._lowering(launch, *lowering_of(launch).inputs), arguments=arguments)

    def _lowering(self, launch: Launch, kernel: Any, signature: dict[str, Any], constants: Any) -> Lowering:
        sources = tuple(function.src for function in self.functions(launch))
        key = id(kernel), sources, repr((signature, constants))
        return self._lowerings.setdefault(key, Lowering(kernel, signature, constants))

    def _lines(self, function: Any) -> range:
        node = self.source(_file(function)).function_at(function.fn.__code__.co_firstlineno)
        return range(node.lineno, (node.end_lineno or 0) + 1) if node else range(0)


def conversions(launch: Launch) -> int:
    """How many floats and pointers become integers. A cast that adds one has hit something that is no offset."""
    ops = (op for body in launch.lower().functions.values() for op in operations(body))
    return sum(op.name in ("arith.fptosi", "tt.ptr_to_int") for op in ops)


def _without_kernels_wraps(argument: Buffer | int | None) -> Buffer | int | None:
    if isinstance(argument, Buffer) and argument.contents.wrapped and argument.contents.wrapped.kernel:
        return replace(argument, contents=replace(argument.contents, wrapped=None))
    return argument


def _file(function: Any) -> str:
    return str(function.fn.__code__.co_filename)


def _functions_of(starts: list[Any]) -> list[Any]:
    found = list(starts)
    for function in found:
        scope = function.get_capture_scope()
        for node in ast.walk(function.parse()):
            called = _resolve(node.func, scope) if isinstance(node, ast.Call) else None
            while not isinstance(called, JITFunction) and hasattr(called, "fn"):  # Under @triton.heuristics.
                called = called.fn
            is_new = isinstance(called, JITFunction) and not any(called is each for each in found)
            if is_new and not str(called.__module__).startswith("triton."):
                found.append(called)
    return found


def _resolve(node: ast.expr, scope: dict[str, Any]) -> object:
    if isinstance(node, ast.Attribute):
        return getattr(_resolve(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None
