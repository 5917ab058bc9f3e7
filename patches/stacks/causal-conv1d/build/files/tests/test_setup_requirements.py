"""The package requires only what it imports, so that it installs beside torch with no network."""

import ast
from pathlib import Path


def test_only_torch_is_required():
    setup = ast.parse((Path(__file__).parents[1] / "setup.py").read_text())
    (requires,) = [node.value for node in ast.walk(setup) if getattr(node, "arg", None) == "install_requires"]
    assert ast.literal_eval(requires) == ["torch"]
