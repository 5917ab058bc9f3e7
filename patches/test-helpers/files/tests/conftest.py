"""Gives every test the fixtures of the helper modules."""

import sys
from pathlib import Path

TESTS = Path(__file__).parent
sys.path.insert(0, str(TESTS))  # For the helpers, whichever import mode pytest is set to
pytest_plugins = [name for name in ("kernel_testing", "layer_testing") if (TESTS / f"{name}.py").exists()]
