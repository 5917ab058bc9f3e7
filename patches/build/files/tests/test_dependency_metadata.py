"""The declared dependencies are the ones that the code imports."""

import ast
import sys

from helpers import ROOT
from helpers.setup_script import requirements
from packaging.requirements import Requirement
from setuptools.config.pyprojecttoml import load_file


def imports(path):
    """The packages outside the standard library that a file imports unconditionally."""
    names = set()
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def test_dependencies_match_the_imports(tmp_path):
    required = {r.name.replace("-", "_"): r for r in requirements(tmp_path)}
    # Without the modules that load only when an extra is installed
    sources = [
        path for path in (ROOT / "mamba_ssm").rglob("*.py") if not {"mamba3", "conv1d_guard.py"} & set(path.parts)
    ]
    imported = set().union(*map(imports, sources)) - {"mamba_ssm", "selective_scan_cuda"}

    assert imported <= {name for name, requirement in required.items() if requirement.marker is None}
    assert not {"ninja", "setuptools"} & set(required)


def test_build_needs_no_compiler_tools():
    requires = load_file(ROOT / "pyproject.toml")["build-system"]["requires"]
    assert "ninja" not in {Requirement(line).name for line in requires}
