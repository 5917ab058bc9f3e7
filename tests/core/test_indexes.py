"""Sdists come from wherever pip is set up to look."""

import base64
import hashlib
import os
import ssl
import subprocess
from pathlib import Path

import pytest
from package_index import Index, archive
from packaging.version import Version

from patchstack.errors import PatchstackError
from patchstack.upstream import downloads

NAME, SDIST = "demo-1.0.tar.gz", archive({"a.txt": "a"})
SHA256 = hashlib.sha256(SDIST).hexdigest()


@pytest.fixture
def pip_conf(isolated, monkeypatch, tmp_path):
    """Write the only configuration that pip has."""
    for name in [name for name in os.environ if name.startswith("PIP_") or name.endswith("CA_BUNDLE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "none"))
    monkeypatch.setenv("PIP_RETRIES", "0")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    return lambda text: (tmp_path / "pip.conf").write_text(f"[global]\nextra-index-url =\nfind-links =\n{text}\n")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "simple/demo").mkdir(parents=True)
    (folder / NAME).write_bytes(SDIST)
    (folder / "index.html").write_text(f'<a href="{NAME}">{NAME}</a>')
    return folder


def fetch(python=None):
    return downloads.sdist("demo", Version("1.0"), SHA256, python).read_bytes()


def refusal():
    with pytest.raises(PatchstackError) as error:
        fetch()
    return error.value.problem


def test_a_private_index_with_its_own_certificate_and_a_password(pip_conf, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Index(context) as index:
        index.files[NAME], index.authorization = SDIST, "Basic " + base64.b64encode(b"me:s3cret").decode()
        pip_conf(f"index-url = {index.url.replace('//', '//me:s3cret@')}")
        assert "CERTIFICATE_VERIFY_FAILED" in (problem := refusal())
        assert "s3cret" not in problem

        pip_conf(f"index-url = {index.url.replace('//', '//me:s3cret@')}\ncert = {certificate}")
        assert fetch() == SDIST

        pip_conf(f"index-url = {index.url}\ncert = {certificate}")
        assert "401" in refusal()
        (Path.home() / ".netrc").write_text("machine 127.0.0.1 login me password s3cret\n")
        assert fetch() == SDIST


def test_an_index_on_disk(pip_conf, folder):
    pip_conf(f"index-url = {folder.parent.as_uri()}")
    assert fetch() == SDIST


def test_find_links_with_no_network_whatever_else_pip_is_told(pip_conf, folder):
    pip_conf(f"require-virtualenv = true\n[install]\nno-index = true\nonly-binary = :all:\nfind-links = {folder}")
    assert fetch() == SDIST
    for file in folder.iterdir():
        file.unlink()
    assert refusal() == f"there is no sdist of demo 1.0 in {folder}"


def test_the_copy_with_the_pins_checksum_wins_among_several(pip_conf, folder):
    (folder / NAME).write_bytes(archive({"a.txt": "repacked"}))
    with Index() as index, Index() as down:
        index.files[NAME] = SDIST
        down.__exit__()
        pip_conf(f"index-url = {down.url}\n[install]\nextra-index-url = {index.url}\nfind-links = {folder}")
        assert fetch() == SDIST


def test_the_pip_conf_of_the_environment_that_is_built_for(pip_conf, folder, tmp_path):
    pip_conf("no-index = true")
    (tmp_path / "train/bin").mkdir(parents=True)
    (tmp_path / "train/pip.conf").write_text(f"[install]\nfind-links = {folder}\n")
    assert fetch(tmp_path / "train/bin/python") == SDIST


def test_a_password_from_the_keyring(pip_conf, tmp_path, monkeypatch):
    (tmp_path / "keyring.py").write_text("def get_password(url, user):\n    return 's3cret'\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with Index() as index:
        index.files[NAME], index.authorization = SDIST, "Basic " + base64.b64encode(b"me:s3cret").decode()
        pip_conf(f"index-url = {index.url.replace('//', '//me@')}")
        assert fetch() == SDIST
