"""The kernels that a library's source defines, found without importing it."""

import ast
from collections.abc import Iterable
from pathlib import Path

from patchstack.audit.suite.growth import Kernel


def defined_kernels(roots: Iterable[Path]) -> set[Kernel]:
    """Every function that is given to `triton.jit`, by a decorator or a call, but for those that only kernels call."""
    files = (file for root in roots for file in (sorted(root.rglob("*.py")) if root.is_dir() else [root]))
    modules = {str(file): _nodes(file) for file in files}
    functions = [(file, node) for file, nodes in modules.items() for node in nodes if isinstance(node, ast.FunctionDef)]
    jitted = {(file, node): {node.name} for file, node in functions if any(map(_is_jit, node.decorator_list))}
    for file, nodes in modules.items():
        assigned = {part: node for node in nodes if isinstance(node, ast.Assign) for part in ast.walk(node.value)}
        for call in (node for node in nodes if isinstance(node, ast.Call) and node.args and _is_jit(node.func)):
            named = [each for each in functions if each[1].name == _name(call.args[0])]
            aliases = set(map(_name, assigned[call].targets)) if call in assigned else set()
            for each in [each for each in named if each[0] == file] or named:
                jitted.setdefault(each, {each[1].name}).update(aliases)
    launched = {_name(node.value) for nodes in modules.values() for node in nodes if isinstance(node, ast.Subscript)}
    in_kernels = {_name(node.func) for _, kernel in jitted for node in ast.walk(kernel) if isinstance(node, ast.Call)}
    return {
        (file, function.name)
        for (file, function), names in jitted.items()
        if not any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
        and (names & launched or not names & in_kernels)
    }


def _nodes(file: Path) -> list[ast.AST]:
    source = file.read_bytes()
    try:
        return list(ast.walk(ast.parse(source))) if b"triton" in source else []
    except SyntaxError:  # Written for another Python, so not imported by this one either.
        return []


def _is_jit(node: ast.expr) -> bool:
    """With or without options. CuTe, TileLang, numba and JAX have a `jit` too."""
    return _name(node) == "jit" and ast.unparse(node).startswith(("triton.", "gluon.", "jit"))


def _name(node: ast.expr) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
