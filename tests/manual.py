"""The commands that the docs show, for tests to run as they stand."""

import re
import shlex

from support import ROOT


def blocks(page, language="sh"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def block(page, text, language="sh"):
    """The page's first block that holds this text."""
    found = [block for block in blocks(page, language) if text in block]
    assert found, f"{page} has no {language} block with {text!r}"
    return found[0]


def commands(block):
    """The arguments of each line, without the program's name."""
    return [shlex.split(line, comments=True)[1:] for line in block.splitlines()]
