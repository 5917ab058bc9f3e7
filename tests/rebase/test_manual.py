"""The commands of docs/fork/rebasing.md."""

import manual
import pytest
from support import lines

MOVING = manual.commands(manual.block("docs/fork/rebasing.md", "--dry-run"))
RESOLVING = manual.commands(manual.block("docs/fork/rebasing.md", "--continue"))


def test_moving_the_stack(fork, tmp_path):
    fork.start({"a": lines()}, fix={"a": lines(l5="fixed")})
    fork.upstream.commit({"a": lines(l20="new")}, tag="v2.4.0")
    fork.upstream.commit({"a": lines(l20="newer")})
    (tmp_path / "mamba").symlink_to(fork.upstream.path)
    for command, upstreams in zip(MOVING, ("line 20", "new", "newer"), strict=True):
        fork.run(*command)
        assert fork.files() == {"a": lines(l5="fixed", l20=upstreams)}


@pytest.mark.parametrize(("command", "line"), list(zip(RESOLVING, ("both", "theirs", "fixed"), strict=True)))
def test_ending_a_conflict(fork, command, line):
    fork.start({"a": lines()}, fix={"a": lines(l5="fixed")})
    fork.upstream.commit({"a": lines(l5="theirs")})
    fork.run("rebase", code=3)
    fork.resolve({"a": lines(l5="both")})
    fork.run(*command)
    assert fork.files() == {"a": lines(l5=line)}
