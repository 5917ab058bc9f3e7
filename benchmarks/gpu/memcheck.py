"""The scan at Ultra's widths, forward and backward, and nothing else: for compute-sanitizer to watch.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --target-processes application-only \\
    python benchmarks/gpu/memcheck.py PATCHED 4 40960

Without torch's cache each tensor is an allocation of its own, so the sanitizer sees an access outside it.
"""

import argparse
from pathlib import Path

import torch
from harness import environment, load
from shapes import ULTRA, scan_inputs, scan_results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tree", type=Path)
    parser.add_argument("batch", type=int)
    parser.add_argument("seqlen", type=int)
    args = parser.parse_args()
    inputs = scan_inputs(ULTRA, args.batch, args.seqlen, "cuda", torch.bfloat16)
    dout = inputs.pop("z")
    results = scan_results(load(args.tree), ULTRA, inputs, dout)
    torch.cuda.synchronize()
    print(f"{environment()}: computed {', '.join(results)}")


if __name__ == "__main__":
    main()
