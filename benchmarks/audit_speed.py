"""Time and peak memory of one audit in a fresh process, at a small and a huge shape, beside the imports alone."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
AUDIT = ["-m", "patchstack", "audit"]
MODEL = [*AUDIT, "--model", EXAMPLES / "nemotron-3-ultra.json"]
RUNS = {
    "import torch and triton": ["-c", "import torch._dynamo, triton"],
    "two-pass attention": [*AUDIT, f"{EXAMPLES}/two_pass_attention.py:fp16", "--set", "queries=10000"],
    "Ultra, stock, 1 x 2,048": [*MODEL, "--stock", "--seqlen", "2048"],
    "Ultra, stock, 4 x 40,960": [*MODEL, "--stock", "--batch", "4", "--seqlen", "40960"],
    "Ultra, patched, 64 x 4,194,304": [*MODEL, "--batch", "64", "--seqlen", "4194304"],
    "Ultra, the picture": [*MODEL, "--stock", "--plot", f"{tempfile.gettempdir()}/lengths.png"],
}

print(f"{'':32}{'wall s':>8}{'CPU s':>8}{'MiB':>8}")
for name, arguments in RUNS.items():
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        sys.exit(f"{name} did not run")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{name:32}{wall:8.1f}{cpu:8.1f}{usage.ru_maxrss / 1024:8.0f}", flush=True)
