"""Importing the code under test, even where the package as a whole cannot be imported."""

import contextlib
import importlib
import sys
from types import ModuleType

import pytest

from helpers import ROOT


def module(name, **contents):
    made = ModuleType(name)
    vars(made).update(contents)
    return made


@contextlib.contextmanager
def separate_imports(modules):
    """Within this, mamba_ssm's modules are imported anew, and without its __init__.py.

    `modules` maps names to stand-ins, or to None for a package that is not installed. On leaving, it also
    holds what was imported of mamba_ssm, and sys.modules has its earlier entries again.
    """

    def take_out():  # But for the modules that register custom ops, which a process may do only once
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name in modules or (name.partition(".")[0] == "mamba_ssm" and not name.endswith("custom_ops"))
        }

    earlier = take_out()
    sys.modules.update({"mamba_ssm": module("mamba_ssm", __path__=[str(ROOT / "mamba_ssm")]), **modules})
    try:
        yield
    finally:
        modules.update(take_out())
        sys.modules.update(earlier)


_separate = {}  # The modules that load() had to import without the package


def load(name):
    """Import mamba_ssm.<name>, even where the package as a whole needs something that is missing here."""
    if not _separate:
        with contextlib.suppress(ImportError):
            importlib.import_module("mamba_ssm")
    with contextlib.nullcontext() if "mamba_ssm" in sys.modules else separate_imports(_separate):
        return importlib.import_module("mamba_ssm." + name)


@pytest.fixture
def importable():
    """For code that imports while it runs, as torch.compile does: it finds the modules that load() gave."""
    with separate_imports(_separate) if _separate else contextlib.nullcontext():
        yield
