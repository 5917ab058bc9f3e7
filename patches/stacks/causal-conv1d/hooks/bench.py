"""The workload of `patchstack --stack causal-conv1d bench`: what the patches cost where the extension runs as before.

    python bench.py STOCK PATCHED

Both trees call the compiled extension that is installed. docs/reference/formats.md describes the output.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

ROUNDS, CALLS = 30, 5

# The batch, the tokens, the convolved channels, and the width of the projection that they are a view of.
CASES = {
    "Nemotron 3 Ultra, 1 x 32,768": (1, 32768, 18432, 35072),
    "Mamba-2 2.7B, 8 x 8,192": (8, 8192, 5376, 10576),
}


def refuse(reason: str) -> NoReturn:
    print(reason, file=sys.stderr)
    sys.exit(2)


def load(tree: Path, name: str) -> ModuleType:
    """The tree's cpp_functions. Its operators get a library name of their own, so that copies can stand together."""
    module = sys.modules[name] = ModuleType(name)
    source = (tree / "causal_conv1d" / "cpp_functions.py").read_text().replace('"DaoAILab"', f'"{name}"')
    exec(compile(source, name, "exec"), vars(module))
    return module


def training_step(functions: ModuleType, x: Any, weight: Any, bias: Any) -> None:
    out = functions.causal_conv1d_fwd_function(x, weight, bias, None, None, None, True)
    functions.causal_conv1d_bwd_function(x, weight, bias, out, None, None, None, None, False, True)


def measure(cuda: Any, step: Callable[[], None]) -> tuple[float, int]:
    """Milliseconds a call, and the peak of memory."""
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    cuda.reset_peak_memory_stats()
    step()
    start.record()
    for _ in range(CALLS):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS, cuda.max_memory_allocated()


def main(stock: Path, patched: Path) -> None:
    try:
        torch = import_module("torch")
        import_module("causal_conv1d_cuda")
    except ImportError as error:
        refuse(
            f"stock causal-conv1d runs only on torch and its compiled extension ({error}). "
            "To time the Triton kernels, which need no extension, run benchmarks/gpu/conv1d.py"
        )
    if not torch.cuda.is_available():
        refuse("torch sees no GPU")
    sys.path.insert(0, str(patched))
    trees = {"stock": stock, "stock_again": stock, "patched": patched}
    copies = {name: load(tree, name) for name, tree in trees.items()}
    randn, cases = partial(torch.randn, device="cuda", dtype=torch.bfloat16), []
    for case, (batch, seqlen, dim, projected) in CASES.items():
        print(case, file=sys.stderr)
        inputs = randn(batch, seqlen, projected)[:, :, :dim].mT, randn(dim, 4), randn(dim)
        steps = {name: partial(training_step, functions, *inputs) for name, functions in copies.items()}
        rounds = [{name: measure(torch.cuda, step) for name, step in steps.items()} for _ in range(ROUNDS)]
        times = {f"{name}_ms": [each[name][0] for each in rounds] for name in copies}
        peaks = {f"{name}_bytes": rounds[-1][name][1] for name in ("stock", "patched")}
        cases.append({"name": case, **times, **peaks})
    environment = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(json.dumps({"format": 1, "environment": environment, "cases": cases}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
