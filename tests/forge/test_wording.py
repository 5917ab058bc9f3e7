"""A patch's message stays text in a pull request's body."""

import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from patchstack.forge import body, markdown


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pid_c * size\npasses 2**31", r"pid_c \* size passes 2\*\*31"),
        ("`a * b` in __init__", r"`a * b` in \_\_init\_\_"),
        ("@triton.jit, me@example.org. Fixes #12.", "`@triton.jit`, me@example.org. Fixes `#12`."),
        ("See https://example.org/a_b_ <!-- this", r"See https://example.org/a_b_ \<!-- this"),
        ("- one\n  more\n- two", "- one more\n- two"),
        ("Run:\n\n    a *= 2\n    @b\n\n# Done", "Run:\n\n```\n    a *= 2\n    @b\n```\n\n\\# Done"),
        ("```python\na\n\nb\n```", "```\na\n\nb\n```"),
    ],
)
def test_a_message_reads_as_it_was_written(message, expected):
    assert markdown.prose(message) == expected


PARSER = MarkdownIt()
PIECES = [
    "`",
    "```",
    "\n",
    "\n\n",
    " ",
    "    ",
    "*",
    "_",
    "x",
    "@x",
    "#1",
    "<b>",
    "<!--",
    "[x](y)",
    "\\",
    "- ",
    "# ",
    "|",
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
def test_no_message_makes_markup_notifies_anyone_or_swallows_what_follows(message):
    *tokens, _, last, _ = PARSER.parse(f"{markdown.prose(message)}\n\nEnd")
    assert last.content == "End"
    assert not {token.type for token in tokens} & {"html_block", "heading_open", "blockquote_open", "hr"}
    for span in (child for token in tokens for child in token.children or []):
        assert span.type == "code_inline" or (span.type == "text" and not re.search(r"(?<!\w)@x|#1\b", span.content))


def proposal(text):
    return body.Proposal("T" * 300, text, "file", ["key"], body.digest(text), False)


def test_a_body_fits_githubs_limit_without_cutting_what_people_wrote():
    first = body.first(proposal("quoting <!-- /patchstack --> " + "é" * 70_000))
    assert (len(first.title), len(first.body)) == (256, 65_536)
    written = "\n" + "x" * 30_000
    short = body.first(proposal("quoting <!-- /patchstack --> here")).body + written
    pull = SimpleNamespace(title=first.title, body=short)
    revised = body.revised(pull, proposal("é" * 70_000)).body
    assert len(revised) == 65_536 and revised.endswith(written) and "here" not in revised
