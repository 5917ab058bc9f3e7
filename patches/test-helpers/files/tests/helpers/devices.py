"""Running a test in Triton's interpreter, on a GPU, or on both."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from helpers import INTERPRET


def stand_in_for_gpu(monkeypatch):
    """Let the host code, which asks for a CUDA device, run on CPU tensors."""
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=3))
    with contextlib.suppress(AttributeError):  # Half of the interpreter's time goes to a check that it then drops
        monkeypatch.setattr("triton.language.semantic.TritonSemantic.binary_op_sanitize_overflow_impl", lambda *_: None)


@pytest.fixture
def interpreter(monkeypatch):
    if not INTERPRET:
        pytest.skip("needs TRITON_INTERPRET=1")
    stand_in_for_gpu(monkeypatch)


@pytest.fixture(params=["interpreter", "gpu"])
def device(request, monkeypatch):
    """Runs a test twice: on "cpu" in the interpreter, and on "cuda"."""
    if (request.param == "interpreter") != INTERPRET:
        pytest.skip("needs a GPU" if INTERPRET else "needs TRITON_INTERPRET=1")
    if INTERPRET:
        stand_in_for_gpu(monkeypatch)
    return "cpu" if INTERPRET else "cuda"
