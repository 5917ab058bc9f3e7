"""Telling a test that finds a fault from one that only misses a name that its patch adds.

Without its patch, `assert calc.twice(2) == 4` fails because there is no `twice`. That shows that the patch adds
something, and not that anything was wrong. This module reads a failure's text, as pytest or a compiler wrote it.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

# How programs say that a name does not exist. NAME stands for it, in any kind of quotes or in none.
_MISSING = [
    # Python
    r"(?<!'NoneType' object )has no attribute NAME",
    r"does not have the attribute NAME",
    r"(?:No module named|cannot import name|unexpected keyword argument|KeyError:) NAME",
    r"name NAME is not defined",
    r"NAME\(\) (?:takes|missing) .*argument",
    r"(?:No such file or directory:|can't open file) NAME",
    r"fixture NAME not found",
    # C, C++, Rust and Go
    r"(?:undefined reference to|undefined symbol:|undefined:|implicit declaration of function) NAME",
    r"(?:undeclared (?:identifier|function)|unknown type name|no member named|arguments to function) NAME",
    r"NAME (?:undeclared|was not declared|is not a member of|does not name a type)",
    r"NAME: No such file or directory",
    r"(?:cannot find \w+|no (?:method|field|variant)(?: named)?|unresolved import) NAME",
    # command lines and interpreters
    r"(?i:(?:unknown|unrecognized|invalid|no such) (?:option|arguments?|command|choice|flag)):? NAME",
    r"NAME is not defined",
]
_NAME = r"""['"`\u2018]?(?P<name>[\w./:<>-]*\w)['"`\u2019]?"""
_PATTERNS = [re.compile(pattern.replace("NAME", _NAME)) for pattern in _MISSING]

# Where a Python traceback says that a frame begins: in pytest's short form, or in Python's own.
_FRAME = re.compile(r'(?m)^(?P<short>[^\s:]+):\d+: in \S+$|^E? +File "(?P<long>[^"]+)", line \d+.*$')
_DEFINITION = re.compile(r"(?m)^\s*(?:async\s+)?(?:def|class)\s+(\w+)|^(\w+)\s*(?::[^=\n]+)?=(?!=)")
# Ways in which a test looks at what there is, rather than at what it does.
_INSPECTION = re.compile(
    r"\b(?:hasattr|getattr|dir|vars|signature|find_spec|getsource|exists|is_file|isfile)\(|__dict__|__all__"
)


def _words(texts: Iterable[str]) -> set[str]:
    return {word for text in texts for word in re.findall(r"\w+", text)}


@dataclass(frozen=True)
class Fix:
    """What a patch adds outside its tests.

    `written` has every word of its new lines and paths, and `defined` its new Python functions, classes and globals.
    """

    written: set[str]
    defined: set[str]

    @classmethod
    def between(cls, before: Mapping[str, str], after: Mapping[str, str]) -> "Fix":
        """From the text of the files that it changes, by path."""
        added = [path for path in after if path not in before]
        defined: set[str] = set()
        for path, text in after.items():
            known = set(before.get(path, "").splitlines())
            added += [line for line in text.splitlines() if line not in known]
            defined |= _defined(text) - _defined(before.get(path, "")) if path.endswith(".py") else set()
        return cls(_words(added), defined)

    def name_missed(self, failure: str, code_before: Callable[[str], str | None]) -> str | None:
        """The name from this fix for want of which a test failed, if any.

        `code_before` gives the text that a file of the tree had before the patch, and None for a test's file.
        """
        missed, needed = [], set()
        for line in list(re.finditer(r"(?m)^E +.*", failure)) or re.finditer(r".+", failure):
            for match in filter(None, (pattern.search(line[0]) for pattern in _PATTERNS)):
                if (name := _last_word(match["name"])) in self.written:
                    missed.append(name)
                    path, statement = _last_frame(failure[: line.start()])
                    # Where code from before the patch asks for the name, its absence is a fault: a forgotten import.
                    if name in _words([statement]) and name in _words([code_before(path) or ""]):
                        needed.add(name)
        path, statement = _last_frame(failure)
        if missed or code_before(path) is not None:
            return next((name for name in missed if name not in needed), None)
        used = _words([statement]) & self.defined
        if _INSPECTION.search(statement):
            used |= _words(re.findall(r"""['"]([^'"\n]*)['"]""", statement)) & self.written
        return min(used, default=None)


def _defined(text: str) -> set[str]:
    return {function or variable for function, variable in _DEFINITION.findall(text)}


def _last_word(name: str) -> str:
    """The telling part of pkg.module, data/limits.json, crate::item, --long-option or jq's length/0."""
    name = re.sub(r"/\d+$", "", name)
    if "/" in name or re.search(r"\.(h|hpp|json|txt|toml|ya?ml|csv)$", name):
        name = name.rpartition("/")[2].partition(".")[0]
    return re.split(r"\W", name)[-1]


def _last_frame(failure: str) -> tuple[str, str]:
    """The path and the statement of a traceback's innermost frame that lies in the tree."""
    for frame in reversed(list(_FRAME.finditer(failure))):
        path = frame["short"] or frame["long"]
        if not path.startswith(("/", "..", "<")):
            statement = re.match(r"(?:    .*\n?)*" if frame["short"] else r".*", failure[frame.end() + 1 :])
            return path.removeprefix("./"), statement[0] if statement else ""
    return "", ""
