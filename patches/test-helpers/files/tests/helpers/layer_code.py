"""The layers under test, with the CUDA extensions stood in for, missing or as installed."""

import contextlib
import functools
import math

import pytest
import torch

from helpers.importing import separate_imports
from helpers.new_memory import fill_new_memory
from helpers.public_names import Code
from helpers.stand_ins import STAND_INS


@functools.lru_cache
def _imports(extensions):
    return {"stand-in": dict(STAND_INS), "missing": dict.fromkeys(STAND_INS), "installed": {}}[extensions]


@contextlib.contextmanager
def code_with(extensions):
    """The package, where causal-conv1d and selective_scan_cuda are "stand-in", "missing" or as "installed"."""
    with separate_imports(_imports(extensions)), pytest.MonkeyPatch.context() as patch:
        fill_new_memory(patch, math.nan)
        yield Code()


@pytest.fixture
def strict_code():
    torch.manual_seed(0)
    with code_with("stand-in") as found:
        yield found


@pytest.fixture
def code(monkeypatch):
    """With a convolution that takes any layout, so that a test's layer can be tiny."""
    torch.manual_seed(0)
    monkeypatch.setattr("helpers.stand_ins._check_conv", lambda *_: None)
    with code_with("stand-in") as found:
        yield found
