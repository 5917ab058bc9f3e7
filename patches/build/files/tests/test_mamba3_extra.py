"""Mamba-3's compilers are an extra: neither installed nor imported for Mamba and Mamba2."""

import sys

import pytest
from helpers.importing import load, module, separate_imports
from helpers.setup_script import requirements


def test_compilers_are_an_extra(tmp_path):
    extra = {r.name for r in requirements(tmp_path) if str(r.marker) == 'extra == "mamba3"'}
    assert extra == {"tilelang", "apache-tvm-ffi", "quack-kernels"}


def test_broken_tilelang_does_not_break_the_package(tmp_path, monkeypatch):
    (tmp_path / "tilelang.py").write_text('raise OSError("libtvm.so: undefined symbol")')
    monkeypatch.syspath_prepend(tmp_path)
    with separate_imports({"selective_scan_cuda": module("selective_scan_cuda"), "tilelang": None, "cutlass": None}):
        del sys.modules["mamba_ssm"], sys.modules["tilelang"]
        import mamba_ssm

        assert not hasattr(mamba_ssm, "Mamba4")
        if not hasattr(load("models.mixer_seq_simple"), "Mamba3"):  # Later versions import it there
            assert "mamba_ssm.modules.mamba3" not in sys.modules

        mamba_ssm.Mamba3(d_model=64)
        with pytest.raises(AssertionError, match=r"pip install 'mamba_ssm\[mamba3\]'"):
            mamba_ssm.Mamba3(d_model=64, is_mimo=True)
