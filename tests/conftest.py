import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from platformdirs import user_cache_dir
from support import ROOT, Project, Upstream

from patchstack.git.repo import without_repository

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

REAL_CACHE = Path(os.environ.get("PATCHSTACK_CACHE_DIR") or user_cache_dir("patchstack"))


@pytest.fixture
def isolated(tmp_path, monkeypatch):
    """No git configuration, identity, token or cache of the user's."""
    for name in os.environ.keys() - without_repository().keys() | {"GH_TOKEN", "GITHUB_TOKEN", "XDG_CONFIG_HOME"}:
        monkeypatch.delenv(name, raising=False)
    for folder in ("home", "tmp"):
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("PATCHSTACK_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def real_sdists(isolated, tmp_path):
    """Share the user's cached sdists, so that each real release is downloaded once."""
    (REAL_CACHE / "sdists").mkdir(parents=True, exist_ok=True)
    (REAL_CACHE / "locks").mkdir(exist_ok=True)
    (tmp_path / "cache").mkdir(exist_ok=True)
    for folder in ("sdists", "locks"):
        (tmp_path / "cache" / folder).symlink_to(REAL_CACHE / folder)


@pytest.fixture
def upstream(isolated, tmp_path):
    """A repository with no commits yet."""
    return Upstream(tmp_path / "upstream")


@pytest.fixture
def project(isolated, tmp_path):
    """An empty folder to run patchstack in."""
    return Project(tmp_path / "project")


@pytest.fixture
def real_project(project, real_sdists):
    """A project with a copy of the bundled stacks."""
    shutil.copytree(ROOT / "patches", project.patches)
    return project
