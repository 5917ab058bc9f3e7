"""Runs a library's host code with no GPU, and records the kernels that it launches."""

import triton
from packaging.version import Version

from patchstack.errors import PatchstackError

if Version(triton.__version__).release < (3, 6):
    raise PatchstackError(
        f"the audit cannot run on Triton {triton.__version__}: it needs 3.6 or later",
        "It needs no GPU, so any environment will do: pip install 'triton>=3.6'",
    )
