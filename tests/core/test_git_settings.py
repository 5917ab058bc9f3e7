"""Nothing in a user's git set-up may change a result."""

import shutil
from pathlib import Path

from support import amend, git, snapshot

CONFIG = """
[core]
autocrlf = true
quotepath = false
abbrev = 5
hooksPath = {hooks}
[diff]
noprefix = true
renames = false
context = 0
algorithm = patience
external = {hooks}/fail
[commit]
gpgsign = true
[gpg]
program = {hooks}/fail
[apply]
whitespace = fix
[i18n]
logOutputEncoding = utf-16
[color]
ui = always
[init]
defaultBranch = other
"""


def test_settings_hooks_and_an_inherited_repository_change_nothing(forked, upstream, tmp_path, monkeypatch):
    def run(name):
        work = forked.apply("--upstream", "2.0", dest=name)
        head, text = git(work, "rev-parse", "HEAD"), (work / "a.txt").read_bytes()
        amend(work, {"é.txt": "trailing \n", "b.txt": None, "c.txt": (work / "b.txt").read_text()})
        forked.run("export", "--from", work)
        forked.run("import", "three", tmp_path / "new.patch")
        return (
            head,
            text,
            snapshot(forked.patches),
            git(forked.apply("--upstream", "1.0", dest=f"{name}-old"), "rev-parse", "HEAD"),
        )

    (tmp_path / "new.patch").write_text("--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+space \n")
    shutil.copytree(forked.patches, tmp_path / "saved")
    plain = run("plain")
    shutil.rmtree(forked.patches)
    shutil.rmtree(tmp_path / "cache")
    shutil.copytree(tmp_path / "saved", forked.patches)

    hooks = tmp_path / "hooks"
    hooks.mkdir()
    for name in ("fail", "reference-transaction", "post-checkout", "pre-applypatch", "post-index-change"):
        (hooks / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/hook-ran\nexit 1\n")
        (hooks / name).chmod(0o755)
    (Path.home() / ".gitconfig").write_text(CONFIG.format(hooks=hooks))
    (Path.home() / ".config/git").mkdir(parents=True)
    (Path.home() / ".config/git/attributes").write_text("* -diff eol=crlf\n")
    bystander = snapshot(upstream.path)
    for name, value in {
        "GIT_DIR": upstream.path / ".git",
        "GIT_WORK_TREE": upstream.path,
        "GIT_INDEX_FILE": upstream.path / ".git/index",
        "GIT_DIFF_OPTS": "-u0",
        "GIT_AUTHOR_NAME": "Other",
        "GIT_COMMITTER_DATE": "2001-01-01T00:00:00Z",
        "GIT_CONFIG_PARAMETERS": "'core.eol=crlf'",
        "TZ": "Asia/Kolkata",
    }.items():
        monkeypatch.setenv(name, str(value))
    assert run("odd") == plain
    assert snapshot(upstream.path) == bystander
    assert not (tmp_path / "hook-ran").exists()
