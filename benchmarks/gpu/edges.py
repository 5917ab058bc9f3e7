"""Is a checkout right at and past the 32-bit edges? Every token is compared with its window computed alone.

    python benchmarks/gpu/edges.py STOCK PATCHED [--match REGEX]

Exits 1 unless the last checkout is right in every case. The largest needs 110 GiB; layers need causal-conv1d.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from harness import Work, compile_only, environment, in_parallel, isolated, matching, on_gpu
from shapes import MAMBA2_1_3B, NARROW, ULTRA, WIDE_STATE, Model, layer_results, scan_inputs, scan_results
from torch import Tensor

Errors = dict[str, Tensor]
TOLERANCE = 0.05  # bf16 keeps 8 bits, and a wrapped read is off by about 1
HALO = 1024


def error(got: Tensor, expected: Tensor, per_token: bool) -> Tensor:
    """The largest difference over the largest value: of each token if `per_token`, so that none can hide."""
    got, expected = (t.float().reshape(t.shape[1] if per_token else 1, -1) for t in (got, expected))
    return ((got - expected).abs().amax(1) / (expected.abs().amax(1) + 1e-20)).nan_to_num(torch.inf).max()


def windows(batch: int, seqlen: int, size: int, device: str) -> list[tuple[slice, slice]]:
    starts = range(0, max(seqlen - size, 0) + 1, size)
    spans = [slice(start, stop) for start, stop in zip(starts, [*starts[1:], seqlen], strict=True)]
    found = [(slice(row, row + 1), span) for row in range(batch) for span in spans]
    return found[:2] + found[-1:] if device == "meta" else found


def live_memory(device: str) -> Tensor | None:
    """Make all later tensors follow 8 GiB of live data, so that a wrapped read is a wrong value and no fault."""
    if device == "meta":
        return None
    torch.empty(int(torch.cuda.mem_get_info()[0] * 0.95) // 2, dtype=torch.bfloat16, device=device).normal_()
    return torch.empty(2**31, device=device)


def scan(model: Model, batch: int, seqlen: int, mamba: SimpleNamespace, device: str) -> Errors:
    """A large dt wipes the state at the start of each window, so the window alone must give the same numbers."""
    _keep = live_memory(device)
    size = 8192 if model == ULTRA else 2**17
    inputs = scan_inputs(model, batch, seqlen, device, torch.bfloat16)
    del inputs["z"]  # Mamba2 gates in its norm
    inputs["dt"][:, ::size] = 30
    dout = torch.randn(inputs["x"].shape, device=device, dtype=torch.bfloat16)
    whole = scan_results(mamba, model, inputs, dout)
    errors: dict[str, list[Tensor]] = defaultdict(list)
    sums = {name: torch.zeros_like(t) for name, t in whole.items() if t.dim() == 1}
    for window in windows(batch, seqlen, size, device):
        piece = {name: t[window].contiguous() if t.dim() > 1 else t for name, t in inputs.items()}
        for name, alone in scan_results(mamba, model, piece, dout[window].clone()).items():
            if name in sums:
                sums[name] += alone
            else:
                errors[name].append(error(whole[name][window], alone, per_token=True))
    totals = {name: error(whole[name], total, per_token=False) for name, total in sums.items()}
    return {name: torch.stack(found).max() for name, found in errors.items()} | totals


def layer(model: Model, batch: int, seqlen: int, mamba: SimpleNamespace, device: str) -> Errors:
    """Each window follows enough tokens to rebuild its state. The windows' gradients add up to the whole's."""
    _keep = live_memory(device)
    module = model.layer(mamba, device)
    u, dout = torch.randn(2, batch, seqlen, model.d_model, device=device, dtype=torch.bfloat16)
    whole = layer_results(module, u, dout)
    sums = {name: torch.zeros_like(t, dtype=torch.float32) for name, t in whole.items()}
    for row, span in windows(batch, seqlen, 8192 if model == ULTRA else 32768, device):
        halo = min(span.start, HALO)
        reach = row, slice(span.start - halo, span.stop)
        masked = dout[reach].clone()
        masked[:, :halo] = 0
        alone = layer_results(module, u[reach].clone(), masked)
        sums["out"][row, span] = alone.pop("out")[:, halo:]
        sums["du"][reach] += alone.pop("du")
        for name, gradient in alone.items():
            sums[name] += gradient
    tokens = {name: (whole.pop(name), sums.pop(name)) for name in ("out", "du")}
    errors = {name: error(*(t.flatten(0, 1)[None] for t in pair), per_token=True) for name, pair in tokens.items()}
    return errors | {name: error(whole[name], total, per_token=False) for name, total in sums.items()}


CASES: dict[str, Work[Errors]] = {
    f"{kind.__name__} {name} {batch}x{seqlen}": partial(kind, model, batch, seqlen)
    for kind, name, model, shapes in [
        (scan, "Ultra", ULTRA, [(1, 61312), (1, 61313), (4, 40960), (1, 131073)]),
        (scan, "narrow", NARROW, [(1, 1048448), (1, 1048576), (1, 4194304)]),
        (scan, "narrow chunk 32", replace(NARROW, chunk_size=32), [(64, 32768)]),
        (layer, "Ultra", ULTRA, [(1, 61313), (4, 40960), (1, 131073)]),
        (layer, "1.3B", MAMBA2_1_3B, [(1, 300000), (1, 512000)]),
        (layer, "384", WIDE_STATE, [(27, 32768)]),
    ]
    for batch, seqlen in shapes
}


def verdict(work: Work[Errors], tree: Path) -> str:
    try:
        errors = {name: float(found) for name, found in on_gpu(work, tree).items()}
    except RuntimeError as failure:
        return f"failed: {str(failure).splitlines()[0][:100]}"
    worst = max(errors, key=errors.__getitem__)
    bitwise = ", ".join(name for name, found in errors.items() if found == 0) or "none"
    word = "right" if errors[worst] <= TOLERANCE else "wrong"
    return f"{word}: worst {worst} {errors[worst]:.1e}; bitwise: {bitwise}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trees", nargs="+", type=Path)
    args, cases = matching(parser, CASES)
    print(environment())
    in_parallel(compile_only, [(work, tree) for work in cases.values() for tree in args.trees])
    right = []
    for name, work in cases.items():
        for tree in args.trees:
            found = isolated(verdict, work, tree)
            print(f"{name:32}{tree.name:12}{found}", flush=True)
        right.append(found.startswith("right"))
    return 0 if all(right) else 1


if __name__ == "__main__":
    raise SystemExit(main())
