"""Loads the function that `FILE.py:FUNCTION` names."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from patchstack.audit.host.gpu import pretended
from patchstack.audit.host.record import recording
from patchstack.errors import PatchstackError


def load_module(file: Path) -> ModuleType:
    """Import it with the GPU pretended already, since libraries ask about the device as they are imported."""
    name = f"patchstack_audited_{file.stem}"
    spec = importlib.util.spec_from_file_location(name, file.resolve())
    if not (file.is_file() and spec and spec.loader):
        raise PatchstackError(f"{file} is not a Python file", "Name what to audit as FILE.py:FUNCTION.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _beside(file), recording(f"importing {file}"):
        spec.loader.exec_module(module)
    return module


@contextmanager
def loaded_function(file: Path, name: str, given: Iterable[str]) -> Iterator[Callable[..., object]]:
    """The function, which must take the `given` names."""
    with _beside(file), pretended():
        yield _function(load_module(file), file, name, given)


@contextmanager
def _beside(file: Path) -> Iterator[None]:
    """Its folder is on the path, as under `python FILE.py`. What it adds to the path itself stays there."""
    sys.path.insert(0, folder := str(file.resolve().parent))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.path.remove(folder)


def _function(module: ModuleType, file: Path, name: str, given: Iterable[str]) -> Callable[..., object]:
    function: Callable[..., object] | None = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise PatchstackError(f"{file} has no function {name!r}", f"It has: {', '.join(own) or 'none'}.")
    signature = inspect.signature(function)
    try:
        signature.bind(**dict.fromkeys(given))
    except TypeError as error:
        raise PatchstackError(f"cannot call {name}{signature}: {error}", "Pass each size as --set NAME=INT.") from None
    return function
