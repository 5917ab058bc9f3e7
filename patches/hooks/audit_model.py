"""What `patchstack audit --model` runs: one Mamba layer of a config's widths, built from the tree under audit."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from audit_models import configs, stand_ins
from audit_models.layers import Layer


def read(config: dict[str, Any], tp: int = 1, cp: int = 1, packed: int = 1) -> Layer:
    whole = configs.layer_of(config, packed)
    return whole.one_rank(tp, cp) if tp * cp > 1 else whole


@contextmanager
def using(tree: Path) -> Iterator[None]:
    """Import mamba_ssm from `tree`, without its __init__ (which needs compiled extensions) or what it lacks here."""
    modules = {"mamba_ssm": {"__path__": [str(tree / "mamba_ssm")]}, **stand_ins.MODULES}
    stand_ins.scans_not_read.clear()

    def take_out() -> dict[str, ModuleType]:
        names = [name for name in sys.modules if name in modules or name.startswith("mamba_ssm.")]
        return {name: sys.modules.pop(name) for name in names}

    before, wrote_bytecode = take_out(), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # The tree may be the user's checkout.
    for name, attributes in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
    try:
        yield
    finally:
        take_out()
        sys.modules.update(before)
        sys.dont_write_bytecode = wrote_bytecode
