"""Which files of the test helpers a patch's tests use.

A branch gets whole files, never parts of one, so that the copies on two branches merge without a conflict.
"""

import ast
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath

from patchstack.pulls import dividing

CONFTEST = "conftest.py"


def _functions(source: str) -> Iterator[tuple[ast.FunctionDef, str]]:
    """Each function, with its decorators as text."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef):
                yield node, " ".join(map(ast.unparse, node.decorator_list))


@cache
def _fixtures(source: str) -> dict[str, str]:
    """By name, the source of each fixture that runs only for a test that asks for it."""
    return {
        node.name: ast.get_source_segment(source, node) or ""
        for node, decorators in _functions(source)
        if "fixture" in decorators and not re.search(r"\b(autouse|name)=", decorators)
    }


@cache
def _asked_for(source: str) -> set[str]:
    """The names by which a file's tests and fixtures may ask for fixtures."""
    askers = [
        node for node, decorators in _functions(source) if node.name.startswith("test") or "fixture" in decorators
    ]
    quoted = re.findall(r"""["'](\w+)["']""", source) if re.search("usefixtures|getfixturevalue", source) else []
    return {*quoted, *(one.arg for node in askers for one in (*node.args.args, *node.args.kwonlyargs))}


def _what_runs(conftest: str, users: str) -> str:
    """A conftest.py without the fixtures that neither `users` nor the rest of it ask for."""
    unasked = dict(_fixtures(conftest))
    for source in unasked.values():
        conftest = conftest.replace(source, "")
    while asked := unasked.keys() & dividing.words(f"{users}\n{conftest}"):
        conftest += "".join(f"\n{unasked.pop(name)}" for name in sorted(asked))
    return conftest


def _serves(path: str, tests: Collection[str]) -> bool:
    """Whether pytest loads this file for one of the tests, though none imports it."""
    file = PurePosixPath(path)
    return file.name in (CONFTEST, "__init__.py") and any(PurePosixPath(t).is_relative_to(file.parent) for t in tests)


def used(tests: Mapping[str, str], helpers: Mapping[str, str], declared: Collection[str]) -> set[str]:
    """The `helpers` that the `tests` use, directly or through each other. Both give each file's text by its path.

    `declared` are the files of helpers that `Depends-On:` names. Those that are no Python modules always come along,
    since only running the tests would tell whether they are read.
    """
    found = {path for path in declared if not path.endswith(".py")}
    while True:
        conftests = [path for path in found if PurePosixPath(path).name == CONFTEST]
        text = "\n".join([*tests.values(), *(helpers[path] for path in sorted(found.difference(conftests)))])
        text += "".join(f"\n{_what_runs(helpers[path], text)}" for path in conftests)
        more = dividing.imported(text, helpers) | {path for path in helpers if _serves(path, {*tests, *found})}
        more |= {path for path in declared if re.search(rf"""["'.]{re.escape(dividing.stem(path))}["']""", text)}
        asked = {name for source in (*tests.values(), *map(helpers.__getitem__, found)) for name in _asked_for(source)}
        more |= {path for path in helpers if path in tests or (conftests and asked & _fixtures(helpers[path]).keys())}
        if more <= found:
            return found
        found |= more
