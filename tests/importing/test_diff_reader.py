"""Our reader of diffs, held against unidiff on what git and difflib write."""

import difflib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from unidiff import PatchSet

from patchstack.errors import PatchstackError
from patchstack.stack import diff

LINES = st.lists(st.sampled_from(["a\n", "b\n", "\n", "-- a/x\n", "++ b/x\n", "@@ -1 +1 @@\n", "- \n"]), max_size=20)


@settings(max_examples=200)
@given(st.lists(st.tuples(LINES, LINES), min_size=1, max_size=3), st.integers(0, 3))
def test_files_and_hunks_are_those_that_unidiff_finds(files, context):
    text = "".join(
        f"diff --git a/f{at} b/f{at}\n" + "".join(difflib.unified_diff(old, new, f"a/f{at}", f"b/f{at}", n=context))
        for at, (old, new) in enumerate(files)
        if old != new
    )
    ours = [
        (file.new_path, [(hunk.start, [line.decode() + "\n" for line in hunk.before]) for hunk in file.hunks])
        for file in diff.parse(text.encode(), "x.patch").files
    ]
    theirs = [
        (file.path, [(hunk.source_start, [line.value for line in hunk.source_lines()]) for hunk in file])
        for file in PatchSet(text)
    ]
    assert ours == theirs


def test_a_surplus_line_which_unidiff_drops_is_an_error():
    text = "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n+lost\n"
    assert PatchSet(text).added == 1
    with pytest.raises(PatchstackError, match="outside any hunk"):
        diff.parse(text.encode(), "x.patch")
