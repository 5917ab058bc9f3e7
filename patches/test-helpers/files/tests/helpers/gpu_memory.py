"""For tests that need much of a GPU's memory."""

import contextlib
import time

import pytest
import torch

from helpers import INTERPRET


def reserve(gib):
    """Put that much GPU memory in torch's cache, waiting for other processes to free it, or skip."""
    if not INTERPRET:
        torch.cuda.empty_cache()
        for _ in range(120 if torch.cuda.mem_get_info()[1] > gib << 30 else 0):
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
                return
            time.sleep(1)
    pytest.skip(f"needs a GPU with {gib} GiB free")
