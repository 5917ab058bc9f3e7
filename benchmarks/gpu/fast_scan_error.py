"""The fast scan's error against a float64 recurrence, beside the stock path's: python fast_scan_error.py PATCHED

An error is the norm of the difference over the norm of the reference. Exits 1 if, over the draws of a case, the root
mean square of the fast scan's errors is more than 1.5 times the stock path's.
"""

import argparse
import importlib
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from harness import environment, load, matching

LIMIT = 1.5
FP32_NOISE = 1e-6  # Below this both paths are exact, but for the order of an fp32 sum
DRAWS, TOKENS = 6, 1000


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype
    headdim: int = 64
    dstate: int = 128
    chunk: int = 256
    options: bool = False  # z, a D for each channel, dt_limit, seq_idx, and initial and final states


CASES = {
    "bf16, chunks of 256": Case(torch.bfloat16),
    "bf16, chunks of 128, all options": Case(torch.bfloat16, chunk=128, options=True),
    "fp16, all options": Case(torch.float16, options=True),
    "fp32, all options": Case(torch.float32, options=True),
    "bf16, heads of 80": Case(torch.bfloat16, headdim=80, chunk=128),
    "bf16, heads of 128, state 256": Case(torch.bfloat16, headdim=128, dstate=256),
    "bf16, state 64": Case(torch.bfloat16, dstate=64),
}


def draw(case: Case, heads: int = 16) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The inputs that get a gradient, and the other arguments."""

    def normal(*shape: int, dtype: torch.dtype = case.dtype) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    leaves = {
        "x": normal(1, TOKENS, heads, case.headdim),
        "dt": normal(1, TOKENS, heads),
        "A": -1 - 15 * torch.rand(heads, device="cuda"),
        "B": normal(1, TOKENS, 2, case.dstate),
        "C": normal(1, TOKENS, 2, case.dstate),
        "D": normal(heads, dtype=torch.float32),
        "dt_bias": normal(heads, dtype=torch.float32) - 4,
    }
    others: dict[str, Any] = {"dt_softplus": True}
    if case.options:
        leaves["z"], leaves["D"] = torch.randn_like(leaves["x"]), normal(heads, case.headdim, dtype=torch.float32)
        leaves["initial_states"] = normal(1, heads, case.headdim, case.dstate)
        others["seq_idx"] = (torch.rand(1, TOKENS, device="cuda") < 3 / TOKENS).cumsum(1).int()
        others["dt_limit"] = (0.001, 0.2)
    return {name: t.requires_grad_() for name, t in leaves.items()}, others


def errors(scan: Any, recurrence: Any, case: Case) -> dict[str, list[float]]:
    """For each result of one draw, the stock path's error and the fast scan's."""
    leaves, others = draw(case)
    exact = {name: t.detach().double().requires_grad_() for name, t in leaves.items()}
    out, states = recurrence(**exact, **others)
    douts = [torch.randn_like(leaves["x"]), torch.randn(states[-1].shape, device="cuda") * case.options]
    wanted = [out, states[-1], *torch.autograd.grad([out, states[-1]], list(exact.values()), douts)]
    found: dict[str, list[float]] = {name: [] for name in ["out", "final_states", *(f"d{name}" for name in leaves)]}
    for fast in "01":
        with mock.patch.dict(os.environ, MAMBA_FAST_SCAN=fast):
            results = scan(**leaves, **others, chunk_size=case.chunk, return_final_states=True)
            results = [*results, *torch.autograd.grad(results, list(leaves.values()), douts)]
        for name, got, want in zip(found, results, wanted, strict=True):
            found[name].append(((got - want).norm() / want.norm()).item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patched", type=Path, help="what `patchstack apply` makes")
    args, cases = matching(parser, CASES)
    warnings.filterwarnings("error", "MAMBA_FAST_SCAN")  # Else the stock path would be compared with itself
    scan = load(args.patched).ssd_combined.mamba_chunk_scan_combined
    sys.path.insert(0, str(args.patched / "tests"))
    recurrence = importlib.import_module("helpers.reference_ssd").recurrence
    print(environment())
    worst = 0.0
    for label, case in cases.items():
        torch.manual_seed(0)
        draws = [errors(scan, recurrence, case) for _ in range(DRAWS)]
        for name in draws[0]:
            each = torch.tensor([found[name] for found in draws]).clamp(min=FP32_NOISE).nan_to_num(nan=torch.inf)
            stock, fast = each.square().mean(0).sqrt().tolist()
            worst, worst_draw = max(worst, fast / stock), (each[:, 1] / each[:, 0]).max()
            print(
                f"{label}: {name} stock {stock:.1e}, fast {fast / stock:.2f} x, worst draw {worst_draw:.2f} x",
                flush=True,
            )
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
