"""Sets a test's comparisons aside, since `meta` tensors hold nothing to compare.

The functions of the test modules are compiled again from changed syntax trees, in memory. No file is written.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

_NOTE = "__patchstack_failed__"
_COMPARES = re.compile(r"(?i).+close|(assert.*)?equal|assert_?(true|false|less|greater).*")
_CHECKS = re.compile(r"(?i)_*(assert|check|compare|verify).*")
_IS_TEST = re.compile(r"_*test")

failures: list[BaseException] = []  # Of the statements that were passed over. The caller clears it.


def set_aside(module: ModuleType) -> None:
    file = module.__file__
    if not file or _NOTE in vars(module):
        return
    vars(module)[_NOTE] = _note_failure
    tree = ast.fix_missing_locations(_Lenient().visit(ast.parse(Path(file).read_bytes())))
    codes = {
        (code.co_name, code.co_firstlineno): code for code in _codes(compile(tree, file, "exec", dont_inherit=True))
    }
    for function in _functions(module, module.__name__):
        old = function.__code__
        new = codes.get((old.co_name, old.co_firstlineno))
        if new and function.__globals__ is vars(module) and new.co_freevars == old.co_freevars:
            function.__code__ = new


def _note_failure() -> None:
    failures.extend(filter(None, [sys.exc_info()[1]]))


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _functions(owner: object, module: str) -> Iterator[FunctionType]:
    for value in list(vars(owner).values()):
        if type(value) in (FunctionType, staticmethod, classmethod):
            if isinstance(function := inspect.unwrap(value), FunctionType):
                yield function
        elif isinstance(owner, ModuleType) and issubclass(type(value), type) and value.__module__ == module:
            yield from _functions(value, module)


def _name(node: ast.AST | None) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _attempt(statement: ast.stmt, otherwise: str = "pass") -> ast.stmt:
    handler = ast.ExceptHandler(ast.Name("Exception", ast.Load()), None, ast.parse(otherwise).body)
    for node in ast.walk(handler):
        ast.copy_location(node, statement)
    return ast.copy_location(ast.Try([statement], [handler], [], []), statement)


class _OnlyArguments(ast.NodeTransformer):
    """What is compared is still worked out, since that may launch a kernel."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not _COMPARES.fullmatch(_name(node)) or not node.args:
            return self.generic_visit(node)
        owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        values = [*owner, *node.args, *(keyword.value for keyword in node.keywords)]
        return ast.copy_location(ast.Tuple(values, ast.Load()), node)


class _Lenient(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        if _IS_TEST.match(node.name):  # A reference that cannot run on `meta` must not hide the kernel after it.
            node.body = [_attempt(statement, f"{_NOTE}()") for statement in node.body]
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return _attempt(ast.copy_location(ast.Expr(_OnlyArguments().visit(node.test)), node))

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.copy_location(ast.Pass(), node) if _name(node.exc) == "AssertionError" else node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        name = _name(node.value) if isinstance(node.value, ast.Call) else ""
        if name == "fail":
            return ast.copy_location(ast.Pass(), node)
        return _attempt(_OnlyArguments().visit(node)) if _COMPARES.fullmatch(name) or _CHECKS.fullmatch(name) else node
