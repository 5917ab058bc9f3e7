import os

import pytest
from package_index import Index
from support import lines


@pytest.fixture
def forked(upstream, project):
    """Two series on v2.0, with v1.0 pinned too. The releases differ in a line near the first patch's."""
    upstream.commit({"a.txt": lines(l12="old"), "b.txt": lines()}, tag="v1.0")
    upstream.commit({"a.txt": lines()}, tag="v2.0")
    project.start(upstream, "v2.0", "v1.0")
    project.add("one", ("First", {"a.txt": lines(l10="first")}), ("Second", {"b.txt": lines(l5="second")}))
    project.add("two", ("Third", {"a.txt": lines(l10="first", l8="third")}))
    return project


@pytest.fixture
def index(isolated, monkeypatch):
    with Index() as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_RETRIES", "0")
        yield server
