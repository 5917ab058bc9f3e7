"""What patchstack tells a doctor.py, and how that answers. docs/reference/formats.md describes both."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import shlex
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

Answer = tuple[str, str, str]  # state, detail, the command that mends it
Checks = Mapping[str, Callable[[], Answer]]

PYTHON = shlex.quote(sys.executable)
INSTALL = f"patchstack install --python {PYTHON}"
PACKAGES = ("mamba_ssm", "causal_conv1d")
_FOUND = json.loads(os.environ.get("PATCHSTACK_PACKAGES", "{}"))


def patched(package: str) -> bool:
    """Whether patchstack found every patch in the copy that gets imported."""
    return bool(_FOUND.get(package, {}).get("patched"))


def cure(package: str) -> str:
    return str(_FOUND.get(package, {}).get("cure", INSTALL))


def present(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def unpatched(among: Collection[str] = PACKAGES) -> str | None:
    """One of these packages that is installed without its patches."""
    return next((name for name in PACKAGES if name in among and present(name) and not patched(name)), None)


def pip(action: str, *names: str) -> str:
    """A command for this environment. One that uv made has no pip, and in a uv project only the lock file counts."""
    words, project = shlex.join(names), Path(sys.prefix).parent
    if Path(sys.prefix).name == ".venv" and (project / "uv.lock").exists():
        return f"uv {'remove' if action == 'uninstall' else 'add'} --project {shlex.quote(str(project))} {words}"
    return f"{PYTHON} -m pip {action} {words}" if present("pip") else f"uv pip {action} --python {PYTHON} {words}"


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def load_error(*modules: str) -> str:
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception as error:
        return brief(error)
    return ""


def serve(checks: Checks, probes: Checks, advisory: Sequence[str] = ()) -> None:
    """With no argument, list the checks and probes. With a name, run that one."""
    if len(sys.argv) == 1:
        print(json.dumps({"checks": list(checks), "probes": list(probes), "advisory": list(advisory)}))
    else:
        state, detail, fix = {**checks, **probes}[sys.argv[1]]()
        print("\n" + json.dumps({"name": sys.argv[1], "state": state, "detail": detail, "fix": fix}), flush=True)


def look_as_a_script_here_would() -> None:
    """Python put the stack's folder first on its path. A training script has its own folder there."""
    sys.path[0] = str(Path.cwd())
