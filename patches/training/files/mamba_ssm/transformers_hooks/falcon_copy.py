"""Gives Falcon-Mamba the installed mamba_inner_fn.

transformers 4 ships a copy of it for that family. The copy has none of the fixes, and cannot even be imported without
upstream's compiled extension.
"""

from __future__ import annotations

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from mamba_ssm.transformers_hooks.families import is_on

COPY = "transformers.kernels.falcon_mamba"


class _InstalledInstead(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name == COPY else None

    def exec_module(self, module: ModuleType) -> None:
        from mamba_ssm.ops.selective_scan_interface import mamba_inner_fn

        vars(module).update(mamba_inner_fn=mamba_inner_fn)


def replace() -> None:
    if is_on():
        sys.meta_path.insert(0, _InstalledInstead())
