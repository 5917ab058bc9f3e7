"""The direction of imports, and who may use what. docs/reference/architecture.md gives the reasons."""

import ast
import subprocess
import sys

from support import ROOT

SHARED = {"errors", "limits", "progress", "storage"}
# A layer may import those after it.
LAYERS = ["__main__", "cli", "commands", "pulls", "engine", "python", "state", "upstream", "forge", "git", "stack"]
MAY_IMPORT = {layer: set(LAYERS[at + 1 :]) for at, layer in enumerate(LAYERS)}
MAY_IMPORT["cli"].add("audit")
MAY_IMPORT["commands"].add("audit")
MAY_IMPORT["weekly"] = set(LAYERS)
MAY_IMPORT["pytest_plugin"] = {"audit"}
OWNERS = {"torch": "audit", "triton": "audit", "z3": "audit", "github": "forge", "typer": "cli", "rich": "cli"}


def nodes():
    for path in sorted((ROOT / "patchstack").rglob("*.py")):
        layer = path.relative_to(ROOT / "patchstack").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            yield layer, f"{path.relative_to(ROOT)}:{getattr(node, 'lineno', 0)}", node


def imports():
    for layer, where, node in nodes():
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((layer, where, (prefix + alias.name).split(".")) for alias in node.names)


def test_imports_point_one_way():
    inner = [(layer, where, name[1]) for layer, where, name in imports() if name[0] == "patchstack"]
    assert inner
    assert [where for layer, where, used in inner if used not in {layer, *SHARED, *MAY_IMPORT.get(layer, ())}] == []


def test_heavy_libraries_stay_in_their_layer():
    strays = [(where, name[0]) for layer, where, name in imports() if OWNERS.get(name[0], layer) != layer]
    assert [(where.partition(":")[0], name) for where, name in strays] == [("patchstack/weekly/__main__.py", "typer")]


def test_only_the_command_line_prints_and_only_git_runs_git():
    for layer, where, node in nodes():
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "print":
            assert layer == "cli" or any(keyword.arg == "file" for keyword in node.keywords), where
        if isinstance(node, ast.List) and node.elts and getattr(node.elts[0], "value", None) == "git":
            assert layer == "git", where


def test_gits_arguments_are_spelt_only_in_its_layer():
    commands = set(subprocess.check_output(["git", "--list-cmds=main"], text=True).split())
    for layer, where, node in nodes():
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("run", "text", "call", "start", "log"):
            words = [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
            runs_patchstack = getattr(node.func.value, "id", "") == "command"
            assert (
                layer == "git" or runs_patchstack or not any(word in commands or word.startswith("-") for word in words)
            ), where


def test_starting_up_loads_nothing_heavy():
    code = "import sys, patchstack.cli.main; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in loaded
    assert not loaded & {"torch", "triton", "github", "requests", "rich", "tomlkit", "z3", "matplotlib"}
