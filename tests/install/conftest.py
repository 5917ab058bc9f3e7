import pytest
from environments import LIBRARY, SETTINGS, Venv, release, source


@pytest.fixture
def env(isolated, tmp_path, monkeypatch):
    """An environment with no pip and with `base` 1.5, which stands for torch. pip's only index is `env.links`."""
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    made = Venv(tmp_path / "my env")
    made.add("base", "1.5", {"base/__init__.py": ""})
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(made.links))
    return made


@pytest.fixture
def demo(upstream, project):
    """Two patches on three releases. 3.0 needs base 2, and 2.0 needs `helper`."""
    upstream.path = upstream.path.rename(upstream.path.with_name("demo"))
    upstream.commit(release("1.0", "base") | LIBRARY, tag="v1.0")
    upstream.commit(release("2.0", "base", "helper"), tag="v2.0")
    upstream.commit(release("3.0", "base>=2"), tag="v3.0")
    project.start(upstream, "v1.0", "v2.0", "v3.0")
    project.add("s", ("One", {"demo/a.py": source(l3="one")}), ("Two", {"demo/a.py": source(l3="one", l20="two")}))
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write(SETTINGS)
    (project.patches / "install.toml").write_text('foundations = ["base"]\n')
    return project
