"""The kernels that a library's source defines, found without importing it."""

import ast
from collections.abc import Iterable
from pathlib import Path

from patchstack.audit.suite.growth import Kernel


def defined_kernels(roots: Iterable[Path]) -> set[Kernel]:
    """Every function under `@triton.jit`, but for those that only other kernels call."""
    jitted: set[Kernel] = set()
    in_kernels: set[str] = set()
    launched: set[str] = set()
    for file in (file for root in roots for file in (sorted(root.rglob("*.py")) if root.is_dir() else [root])):
        source = file.read_bytes()
        try:
            nodes = list(ast.walk(ast.parse(source))) if b"triton" in source else []
        except SyntaxError:  # Written for another Python, so not imported by this one either.
            continue
        for node in nodes:
            if isinstance(node, ast.Subscript):
                launched.add(_name(node.value))
            elif (
                isinstance(node, ast.FunctionDef) and "jit" in map(_name, node.decorator_list) and not _is_foreign(node)
            ):
                is_helper = any(isinstance(inner, ast.Return) and inner.value for inner in ast.walk(node))
                jitted |= set() if is_helper else {(str(file), node.name)}
                in_kernels |= {_name(inner.func) for inner in ast.walk(node) if isinstance(inner, ast.Call)}
    return {(file, name) for file, name in jitted if name in launched or name not in in_kernels}


def _is_foreign(function: ast.FunctionDef) -> bool:
    """CuTe, TileLang, numba and JAX have a `jit` too."""
    jits = [ast.unparse(decorator) for decorator in function.decorator_list if _name(decorator) == "jit"]
    return not any(jit.startswith(("triton.", "gluon.", "jit")) for jit in jits)


def _name(node: ast.expr) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
