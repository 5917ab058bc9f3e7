"""Run mypy on the source files that the bundled stacks add, where they belong: in the patched trees.

Host code must be fully annotated. In a file that holds Triton kernels, the annotated functions are checked.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from patchstack.engine.replay import replaying
from patchstack.stack import store

PROJECT = Path(__file__).resolve().parents[1]
SETTINGS = """
[mypy]
strict = True
# Upstream has no annotations, and its files are not ours to check.
follow_imports = silent
disallow_untyped_calls = False
disallow_untyped_decorators = False
warn_return_any = False
implicit_reexport = True
ignore_missing_imports = True

[mypy-triton.*,transformers.*,sympy.*,einops.*]
follow_imports = skip
follow_imports_for_stubs = True
"""
KERNEL = re.compile("@triton.jit|@jit_for_all_sizes")
WITH_KERNELS = """
[mypy-{module}]
disallow_untyped_defs = False
disallow_incomplete_defs = False
check_untyped_defs = False
"""


def check(name: str, tree: Path) -> int:
    stack = store.load(store.folder_of(PROJECT / store.FOLDER, name))
    with replaying(stack) as replay:
        applied = replay.apply(stack.manifest.base_pin)
        replay.objects.extract(applied.tree, tree)
    added = [
        path for path in applied.tree.keys() - applied.base.tree.keys() if path.endswith(".py") and "tests/" not in path
    ]
    modules = [path.removesuffix(".py").replace("/", ".") for path in added if KERNEL.search((tree / path).read_text())]
    (tree / "mypy.ini").write_text(SETTINGS + "".join(WITH_KERNELS.format(module=module) for module in modules))
    cache = PROJECT / ".mypy_cache" / "added-files"
    return subprocess.call([sys.executable, "-m", "mypy", "--cache-dir", cache, *sorted(added)], cwd=tree)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        names = ("", *store.names(PROJECT / store.FOLDER))
        sys.exit(max(check(name, Path(folder, name or "main")) for name in names))
