"""The integers of a test that may be sizes, and how to run it with others in their place."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any
from unittest.mock import patch

import pytest

Sizes = Mapping[str, int]
_NO_SIZE = re.compile(r"(?i)seed|ignore|warps|stages|_id$|_idx$|axis")


def _mapped(name: str, value: Any, change: Callable[[str, int], int]) -> Any:
    """`value` with each positive integer in it changed. Those inside it are named as `shape[1]`."""
    if _NO_SIZE.search(name):
        return value
    if type(value) is int:
        return change(name, value) if value > 0 else value
    if type(value) is dict:
        return {key: _mapped(f"{name}[{key!r}]", each, change) for key, each in value.items()}
    if isinstance(value, tuple | list):
        items = [_mapped(f"{name}[{number}]", each, change) for number, each in enumerate(value)]
        return getattr(type(value), "_make", type(value))(items)
    return value


def function_of(item: pytest.Item) -> str:
    return item.nodeid.partition("[")[0]


def parameters(item: pytest.Item) -> dict[str, Any]:
    return dict(item.callspec.params) if hasattr(item, "callspec") else {}


def in_parameters(values: Mapping[str, Any]) -> dict[str, int]:
    found: dict[str, int] = {}
    for name, value in values.items():
        _mapped(name, value, found.setdefault)
    return found


def options(item: pytest.Item) -> set[tuple[str, str, str]]:
    """What sets this case apart from the others of its function, sizes and tolerances aside."""
    function = function_of(item)
    shapes = {
        name: bool(value) if type(value) is float else _mapped(name, value, lambda *_: 1)
        for name, value in parameters(item).items()
    }
    return {(function, "", "")} | {(function, name, repr(shape)) for name, shape in shapes.items()}


def in_source(item: pytest.Function) -> dict[str, int]:
    """The numbers written in the test's function, each value once, and the module's constants that it names."""
    function = _function(item)
    found: dict[str, int] = {}
    _with_literals(function.__code__, found.setdefault)
    return found | in_parameters(_constants(function))


@contextmanager
def resized(item: pytest.Function, sizes: Sizes) -> Iterator[None]:
    function, code = _function(item), _function(item).__code__
    given = {name: item.funcargs[name] for name in parameters(item) if name in item.funcargs}
    arguments, constants = (
        {name: _mapped(name, value, sizes.get) for name, value in values.items() if _is_named(name, sizes)}
        for values in (given, _constants(function))
    )
    before = {name: function.__globals__[name] for name in constants}
    try:
        function.__code__ = _with_literals(code, sizes.get)
        function.__globals__.update(constants)
        with patch.dict(item.funcargs, arguments):
            yield
    finally:
        function.__code__ = code
        function.__globals__.update(before)


def _is_named(name: str, sizes: Sizes) -> bool:
    return any(size.partition("[")[0] == name for size in sizes)


def _function(item: pytest.Function) -> FunctionType:
    function: FunctionType = inspect.unwrap(item.function)
    return function


def _constants(function: FunctionType) -> dict[str, Any]:
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in named.items() if type(value) in (int, tuple)}


def _with_literals(code: CodeType, change: Callable[[str, int], int]) -> CodeType:
    def changed(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _with_literals(constant, change)
        if type(constant) is tuple:
            return tuple(map(changed, constant))
        return change(f"every {constant}", constant) if type(constant) is int and constant > 1 else constant

    return code.replace(co_consts=changed(code.co_consts))
