import shutil

import pytest
from environments import LIBRARY, SETTINGS, STOCK_MAMBA, Venv, release, source
from support import ROOT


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


@pytest.fixture
def mamba(upstream, project, env):
    """A `mamba_ssm` whose stock release wraps at 32 bits, its one fix, and the real guard. `env` has stock."""
    upstream.path = upstream.path.rename(upstream.path.with_name("mamba-ssm"))
    upstream.commit(release("1.0", name="mamba_ssm") | STOCK_MAMBA, tag="v1.0")
    project.start(upstream, "v1.0")
    project.add("fix", ("Widen", {"mamba_ssm/scan.py": STOCK_MAMBA["mamba_ssm/scan.py"].replace("32", "64")}))
    with (project.patches / "stack.toml").open("a") as manifest:
        manifest.write(SETTINGS)
    shutil.copy(ROOT / "patches/hooks/guard.py", project.patches)
    env.add("mamba_ssm", "1.0", STOCK_MAMBA)
    return project
