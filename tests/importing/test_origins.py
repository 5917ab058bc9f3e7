"""Where a patch came from and what supersedes it, as people write that."""

import pytest

from patchstack.stack import mail, upstreaming

ONE, TWO = "1a" * 20, "2b" * 20


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Origin: upstream, https://example.org/a/b/commit/{ONE}", [ONE]),
        (f"origin: backport, https://example.org/a/b/-/commit/{ONE.upper()}.patch\r", [ONE]),
        (f"Origin: https://example.org/b.git/commit/?h=stable&id={ONE}", [ONE]),
        (f"Origin: https://example.org/?p=b.git;a=commit;h={ONE}", [ONE]),
        ("Origin: upstream, commit:1a2b3c4", ["1a2b3c4"]),
        (f"Upstream-Status: Backport [{ONE}]", [ONE]),
        (f"(cherry picked from commit {ONE})\n(cherry picked from commit {TWO})", [ONE, TWO]),
        (f"It was wrong since the backport of commit {ONE}.", []),
        ("Origin: vendor, https://example.org/bugs/1234567", []),
        (f"This was broken by commit {ONE}.", []),
        (f"This reverts commit {ONE}.", []),
    ],
)
def test_an_origin_as_people_write_it(text, expected):
    assert upstreaming.origins(mail.Meta(f"Fix\n\n{text}\n")) == expected


def test_the_first_line_names_the_origin_unless_a_person_has():
    for body, expected in (("Why.", ONE), (f"Origin: upstream, {TWO}", TWO)):
        stored = mail.render(mail.Meta(f"Fix\n\n{body}\n", commit=ONE), b"")
        assert upstreaming.origins(mail.parse(stored, "fix.patch").meta) == [expected]
    assert upstreaming.origins(mail.parse(mail.render(mail.Meta("Fix\n"), b""), "fix.patch").meta) == []


def test_a_superseding_commit():
    message = f"Fix\n\nSuperseded-By: f577286 (opt-in)\nApplied-Upstream: 1.2, https://example.org/commit/{ONE}\n"
    assert upstreaming.superseded_by(mail.Meta(message)) == ["f577286"]
    assert upstreaming.origins(mail.Meta(message)) == [ONE]
    assert upstreaming.superseded_by(mail.Meta("Fix\n\nApplied-Upstream: 1.2\n")) == []
