"""Below the edges, and with the same kernel configs, do two checkouts give the same bits?

    python benchmarks/gpu/identical.py STOCK PATCHED [--match REGEX]

Exits 1 if any result differs. Results that atomics feed are compared in deterministic mode, which has none.
"""

import argparse
import hashlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mamba3
import torch
from harness import Work, environment, in_parallel, matching, on_gpu
from shapes import MAMBA2_1_3B, ULTRA, layer_results, scan_inputs, scan_results
from torch import Tensor

Results = dict[str, Tensor]
FED_BY_ATOMICS = {"ddt", "dA", "dD", "ddt_bias"}


def scan(dtype: torch.dtype, deterministic: bool, mamba: SimpleNamespace, device: str) -> Results:
    """Every option at once in deterministic mode, and as Mamba2 calls it otherwise."""
    torch.use_deterministic_algorithms(deterministic, warn_only=True)
    inputs = scan_inputs(ULTRA, 2, 1001, device, dtype)
    dout = torch.randn_like(inputs["x"])
    if not deterministic:
        del inputs["z"]
        results = scan_results(mamba, ULTRA, inputs, dout)
        return {name: result for name, result in results.items() if name not in FED_BY_ATOMICS}
    inputs["initial_states"] = torch.randn(2, ULTRA.nheads, ULTRA.headdim, ULTRA.dstate, device=device)
    seq_idx = (torch.arange(1001, device=device) // 300).int().repeat(2, 1)
    return scan_results(mamba, ULTRA, inputs, dout, seq_idx=seq_idx)


def layer(mamba: SimpleNamespace, device: str) -> Results:
    torch.use_deterministic_algorithms(True, warn_only=True)
    u, dout = torch.randn(2, 2, 1001, MAMBA2_1_3B.d_model, device=device, dtype=torch.bfloat16)
    return layer_results(MAMBA2_1_3B.layer(mamba, device), u, dout)


def norms(mamba: SimpleNamespace, device: str) -> Results:
    x, z, dout = (t.requires_grad_() for t in torch.randn(3, 1001, 4096, device=device, dtype=torch.bfloat16).unbind())
    weight = torch.randn(4096, device=device, requires_grad=True)
    outputs = {
        "norm": mamba.layer_norm.layer_norm_fn(x, weight, weight, residual=z, dropout_p=0.1),
        "gated": mamba.layernorm_gated.rmsnorm_fn(x, weight, None, z, group_size=512, norm_before_gate=False),
        "swiglu": mamba.k_activations.swiglu(torch.cat([x * weight.bfloat16(), z], dim=-1)),
    }
    results = dict(outputs)
    for name, out in outputs.items():
        gradients = torch.autograd.grad(out, (x, z, weight), dout)
        results |= {f"{name} gradient {index}": gradient for index, gradient in enumerate(gradients)}
    return results


def decode(mamba: SimpleNamespace, device: str) -> Results:
    state, (x, dt, z) = torch.randn(9, 16, 64, 128, device=device), torch.randn(3, 4, 16, 64, device=device)
    (b, c), (d, dt_bias) = torch.randn(2, 4, 8, 128, device=device), torch.randn(2, 16, 64, device=device)
    slots = torch.tensor([8, 0, 3, 5], dtype=torch.int32, device=device)
    step = mamba.selective_state_update.selective_state_update
    return {"out": step(state, x, dt, -torch.rand_like(state[0]), b, c, d, z, dt_bias, True, slots), "state": state}


def numbered(work: Work[mamba3.Step], mamba: SimpleNamespace, device: str) -> Results:
    return {f"result {number}": result for number, result in enumerate(work(mamba, device)())}


CASES: dict[str, Work[Results]] = {
    "scan bf16": partial(scan, torch.bfloat16, False),
    "scan fp16": partial(scan, torch.float16, False),
    "scan bf16 deterministic": partial(scan, torch.bfloat16, True),
    "scan fp16 deterministic": partial(scan, torch.float16, True),
    "layer deterministic": layer,
    "norms": norms,
    "decode": decode,
    **{name: partial(numbered, work) for name, work in mamba3.CASES.items()},
}


def digests(work: Work[Results], tree: Path) -> dict[str, str]:
    results = on_gpu(work, tree)
    assert all(result.isfinite().all() for result in results.values()), "equal NaNs would show nothing"
    return {name: hashlib.sha256(t.detach().float().cpu().numpy().tobytes()).hexdigest() for name, t in results.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trees", nargs=2, type=Path)
    args, cases = matching(parser, CASES)
    print(environment())
    found = in_parallel(digests, [(work, tree) for work in cases.values() for tree in args.trees])
    for name, first, second in zip(cases, found[::2], found[1::2], strict=True):
        different = [result for result in first if first[result] != second[result]]
        print(f"{name:28}{len(first) - len(different)} of {len(first)} identical", *different)
    return 0 if found[::2] == found[1::2] else 1


if __name__ == "__main__":
    raise SystemExit(main())
