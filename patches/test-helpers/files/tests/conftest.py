"""Gives every test the fixtures in helpers/."""

import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
sys.path.insert(0, str(TESTS))  # For the helpers, whichever import mode pytest is set to
pytest.register_assert_rewrite("helpers")
pytest_plugins = ["helpers", *(f"helpers.{path.stem}" for path in sorted(TESTS.glob("helpers/[!_]*.py")))]
