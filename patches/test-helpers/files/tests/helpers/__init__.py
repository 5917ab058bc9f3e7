"""What the regression tests share.

Without a GPU the kernels run in Triton's interpreter, which keeps their 32-bit arithmetic. Tests that need a GPU have
"gpu" in their name.
"""

import os
import sys
from pathlib import Path

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before triton is imported

ROOT = Path(__file__).resolve().parents[2]
INTERPRET = os.environ.get("TRITON_INTERPRET") == "1"
sys.path.insert(0, str(ROOT))  # Test this tree, not an installed copy
