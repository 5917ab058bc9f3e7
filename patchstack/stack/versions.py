"""The version that a tag stands for, and the order of versions.

Versions are ordered as in Python (PEP 440), with two more spellings for a release that follows another:

    3.3 < 3.3a < 3.3b < 3.4        a letter, as in tmux, tzdata and OpenSSL 1; "3.3a1" is still an alpha before 3.3
    9.6 < 9.6p1 < 9.6p2 < 9.7      a patch level, as in OpenSSH and sudo
"""

import re
from contextlib import suppress
from functools import cache

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

# After "z", OpenSSL went on with "za".
_FOLLOW_UP = re.compile(r"(?i)(?<=\d)(?:(?P<letters>z*[a-z])|[.-]?p(?P<level>\d+))(?=$|[+,\s])")
# A name such as libssh2 may hold digits, but then a dash or a slash ends it.
_PREFIX = re.compile(r"(?i)(?![vr]\d)(?:[a-z][a-z\d]*[-/])+(?=[vr]?\d)[vr]?|\D*")


def _as_post_release(match: re.Match[str]) -> str:
    number = match["level"] or sum(ord(letter) - ord("a") + 1 for letter in match["letters"].lower())
    return f".post{number}"


@cache
def order(version: str) -> Version:
    """What a version is compared by. Raises InvalidVersion if it is none."""
    release, plus, local = version.partition("+")
    return Version(_FOLLOW_UP.sub(_as_post_release, release) + plus + local)


def normal(version: str) -> str:
    """The one way in which a version is written."""
    standard = str(order(version))
    release, plus, local = version.strip().lower().removeprefix("v").partition("+")
    return re.sub(r"[.-]p", "p", release) + plus + local if _FOLLOW_UP.search(release) else standard


def specifier(text: str) -> SpecifierSet:
    """A range such as ">=3.3a,<4", which compares with what `order` gives."""
    return SpecifierSet(_FOLLOW_UP.sub(_as_post_release, text))


def _split(tag: str) -> tuple[str, str]:
    prefix = _PREFIX.match(tag)
    assert prefix
    return prefix[0], tag[prefix.end() :]


def from_tag(tag: str, on_pypi: bool = False) -> str | None:
    """The version in a tag such as v2.3.1, curl-8_5_0, OpenSSL_1_1_1w, V_9_6_P1 or release-2024-01-15.

    A project on PyPI follows Python's rules where they give a meaning, so its 1.0b is a beta.
    """
    text = _split(tag)[1].replace("_", ".")
    if on_pypi:
        with suppress(InvalidVersion):
            return str(Version(text))
    text = re.sub(r"(?i)[.-](final|release|stable|ga)$", "", text)
    dotted = re.sub(r"(?<=\d)[-T](?=\d)", ".", text)
    if re.match(r"\d{4}-\d\d", text):  # a date, perhaps with a time
        text = dotted.removesuffix("Z") if "T" in text else dotted
    for spelling in (text, dotted):
        with suppress(InvalidVersion):
            return normal(spelling)
    return None


def product(tag: str) -> str:
    """The name before a tag's version, which tells curl-8_5_0 from tiny-curl-8_4_0. It is empty for v1.0."""
    return re.sub(r"(^|[-_/])v[-_.]?$|[\W_]", "", _split(tag)[0].lower())
