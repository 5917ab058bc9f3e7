"""Record an import that waits at its third patch, with the first resolved and the second skipped.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE:tests python tests/release/waiting_import.py tests/release/waiting-import.tar.gz
"""

import os
import sys
import tempfile
from pathlib import Path

from release.scenes import pack
from support import Project, Upstream, git, lines


def build(folder):
    upstream, project = Upstream(folder / "upstream"), Project(folder / "project")
    upstream.commit({name: lines() for name in "abc"}, tag="v1.0")
    project.start(upstream, "v1.0")
    upstream.commit({name: lines(l5="since") for name in "abc"})
    for name in "abc":
        upstream.commit({name: lines(l5="fix")}, f"Fix {name}")
    project.run("import", "s", "--commit", "main~3..main", code=3)
    (project.path / "build/import/a").write_text(lines(l5="resolved"))
    git(project.path / "build/import", "add", "a")
    project.run("import", "--continue", code=3)
    project.run("import", "--skip", code=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["PATCHSTACK_CACHE_DIR"] = f"{temporary}/cache"
        build(Path(temporary))
        pack(Path(temporary), sys.argv[1])
