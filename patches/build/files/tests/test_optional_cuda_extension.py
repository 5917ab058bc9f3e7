"""Mamba-2 does not need selective_scan_cuda."""

import pytest
from helpers.importing import load, separate_imports


def test_modules_import_without_the_extension():
    with separate_imports({"selective_scan_cuda": None}):
        try:
            load("modules.mamba_simple")  # mamba_ssm/__init__.py imports this one first
        except ImportError as error:
            pytest.fail(f"the package does not import: {error}")
        assert load("modules.mamba2").Mamba2(d_model=32, headdim=16).nheads == 4
