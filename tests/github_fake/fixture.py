"""The `hub` fixture."""

import pytest

from github_fake import FakeGitHub, description
from patchstack.forge import transport


@pytest.fixture
def hub(isolated, tmp_path, monkeypatch):
    """A fake GitHub that patchstack is signed in to as "me". Its traffic is held against GitHub's description."""
    fake = FakeGitHub(tmp_path / "github")
    monkeypatch.setenv("GITHUB_API_URL", fake.api_url)
    monkeypatch.setenv("GH_TOKEN", fake.TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transport, "WRITE_PAUSE", 0)
    monkeypatch.setattr(transport, "RETRY_PAUSES", (0, 0))
    yield fake
    fake.stop()
    assert not fake.errors
    if described := description.load():
        for exchange in fake.log:
            if exchange.template and exchange.status:
                described.check(exchange)
