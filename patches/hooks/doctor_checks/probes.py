"""Known-answer checks on the GPU, at a size on each side of an edge."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

from doctor_checks.protocol import Answer, Checks, brief, cure, load_error, pip

WIDTH = 35_072  # Nemotron 3 Ultra's fused projection
GIB = 2**30


def projection(rows: int, columns: int, lead: int = 2**31) -> Any:
    """Small integers, as a view into a fused projection with live memory before it: a wrap then reads other values."""
    import torch

    memory = torch.full((lead + rows * WIDTH,), 9.0, dtype=torch.bfloat16, device="cuda")
    view = memory[lead:].view(1, rows, WIDTH)[..., :columns]
    return view.copy_(torch.randint(1, 8, view.shape, device="cuda"))


def skip_autotuning() -> None:
    from triton.runtime import Autotuner

    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith("mamba_ssm.ops.triton") else ():
            if isinstance(kernel, Autotuner):
                kernel.configs = kernel.configs[-1:]


def scan_is_right(tokens: int) -> bool:
    """With instant decay and B . C = 1, the scan returns its input."""
    import torch

    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    skip_autotuning()
    x = projection(tokens, 4 * 64).unflatten(-1, (4, 64))
    unit = x.new_zeros(1, tokens, 1, 16)
    unit[..., 0] = 1
    decay = torch.full((4,), -128.0, device="cuda")
    return bool(torch.equal(mamba_chunk_scan_combined(x, x.new_ones(1, tokens, 4), decay, unit, unit, 128), x))


def fast_scan_is_right(tokens: int) -> bool:
    """The output and every gradient, against the same sums in float64. A long sequence is walked in segments."""
    import torch

    from mamba_ssm.ops.triton.self_check import is_on
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    def in_float64(x: Any, dt: Any, rate: Any, b: Any, c: Any) -> Any:
        dt = dt[0].T
        exponent = (dt * rate[:, None]).cumsum(1)
        decay = (exponent[:, :, None] - exponent[:, None, :]).tril().exp().tril()
        return torch.einsum("hts,shp->thp", decay * dt[:, None] * (c[0, :, 0] @ b[0, :, 0].T), x[0])[None]

    def results(scan: Callable[..., Any], leaves: list[Any]) -> list[Any]:
        out = scan(*[leaf.requires_grad_() for leaf in leaves])
        return [out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))]

    if not is_on(torch.empty(0, device="cuda")):
        raise UserWarning("the fast scan is off here")
    os.environ["MAMBA_FAST_SCAN"] = "1"  # Now it warns where it leaves a call to upstream's kernels.
    warnings.filterwarnings("error", "MAMBA_FAST_SCAN")
    x, dout = torch.randn(2, 1, tokens, 16, 64, device="cuda", dtype=torch.bfloat16)
    b, c = torch.randn(2, 1, tokens, 1, 128, device="cuda", dtype=torch.bfloat16)
    inputs = [x, torch.rand_like(x[..., 0]) / 50, -torch.linspace(0.1, 4, 16, device="cuda"), b, c]
    expected = results(in_float64, [tensor.double() for tensor in inputs])
    found = results(partial(mamba_chunk_scan_combined, chunk_size=128), inputs)
    return all((got - want).norm() < 0.01 * want.norm() for got, want in zip(found, expected, strict=True))


def mamba1_scan_is_right(tokens: int) -> bool:
    """The output and every gradient, against upstream's loop over the tokens."""
    import torch

    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn, selective_scan_ref

    def results(scan: Callable[..., Any], leaves: list[Any]) -> list[Any]:
        out = scan(*[leaf.requires_grad_() for leaf in leaves], delta_softplus=True)
        return [out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))]

    u, delta, z, dout = torch.randn(4, 2, 48, tokens, device="cuda", dtype=torch.bfloat16)
    b, c = torch.randn(2, 2, 16, tokens, device="cuda", dtype=torch.bfloat16)
    skip, bias = torch.randn(2, 48, device="cuda")
    inputs = [u, delta, -torch.rand(48, 16, device="cuda"), b, c, skip, z, bias - 4]
    expected = results(selective_scan_ref, [tensor.float().clone() for tensor in inputs])
    found = results(selective_scan_fn, inputs)
    return all((got - want).norm() < 0.01 * want.norm() for got, want in zip(found, expected, strict=True))


def norm_is_right(rows: int) -> bool:
    import torch

    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn

    x, z = projection(rows, 512)[0].chunk(2, dim=-1)
    norm = partial(rmsnorm_fn, weight=x.new_ones(256), bias=None, norm_before_gate=False)
    return bool(torch.equal(norm(x, z=z)[-1:], norm(x[-1:].clone(), z=z[-1:].clone())))


def conv_is_right(through: str, tokens: int) -> bool:
    """A filter whose last tap is 1 returns its input."""
    import torch

    causal_conv1d_fn = importlib.import_module(through).causal_conv1d_fn
    x = projection(tokens, 64, lead=0).transpose(1, 2)
    weight = x.new_zeros(64, 4)
    weight[:, -1] = 1
    return bool(torch.equal(causal_conv1d_fn(x, weight), x))


def cdist_is_right(shape: tuple[int, int, int]) -> bool:
    """The last batch's gradient equals that batch's alone. Integers make the sums exact."""
    import torch

    def gradient(a: Any, b: Any) -> Any:
        a = a.clone().requires_grad_()
        return torch.autograd.grad(torch.cdist(a, b, p=1).sum(), a)[0][-1]

    a, b = torch.randint(0, 8, (2, *shape), device="cuda").float()
    return bool(torch.equal(gradient(a, b), gradient(a[-1:], b[-1:])))


def on_both_paths(is_right: Callable[[int], bool], size: int) -> bool:
    """With the kernels that are chosen here, and with upstream's, which take the calls that ours do not serve."""
    with mock.patch.dict(os.environ, MAMBA_FAST_SCAN="0"):
        upstreams = is_right(size)
    return upstreams and is_right(size)


def probe(is_right: Callable[[Any], bool], sizes: tuple[Any, Any], gib: int, needs: str, fix: str) -> Answer:
    """Try a size just below the edge, then one just past it."""
    if error := load_error(*needs.split()):
        return "skipped", error, ""
    import torch

    if not torch.cuda.is_available():
        return "skipped", "no GPU", ""
    if (free := torch.cuda.mem_get_info()[0]) < gib * GIB:
        return "skipped", f"it needs {gib} GiB of free GPU memory, and there are {free / GIB:.1f}", ""
    torch.manual_seed(0)
    for size in sizes:
        try:
            if not is_right(size):
                return "wrong", f"at {size}", fix
            torch.cuda.empty_cache()
        except torch.cuda.OutOfMemoryError:
            return "skipped", f"the GPU ran out of memory at {size}", ""
        except UserWarning as refusal:  # The fast scan is off, or does not serve the call
            return "skipped", str(refusal), ""
        except Exception as crash:
            return "crashed", f"at {size}: {brief(crash)}", fix
    return "right", f"at {sizes[0]} and {sizes[1]}", ""


def _conv(through: str, needs: str) -> Callable[[], Answer]:
    return partial(probe, partial(conv_is_right, through), (122_462, 122_497), 10, needs, cure(needs.split()[0]))


NEW_TORCH = pip("install", "--upgrade", "torch") + "  # or keep torch.cdist below these sizes; Mamba does not call it"
MAMBA: Checks = {
    "scan": partial(probe, partial(on_both_paths, scan_is_right), (61_312, 61_313), 10, "mamba_ssm", cure("mamba_ssm")),
    "fast-scan": partial(
        probe, fast_scan_is_right, (300, 3000), 12, "mamba_ssm.ops.triton.ssd_fast", "export MAMBA_FAST_SCAN=0"
    ),
    "mamba1-scan": partial(probe, mamba1_scan_is_right, (61, 1000), 1, "mamba_ssm", "export MAMBA_FAST_SCAN=0"),
    "gated-norm": partial(
        probe, partial(on_both_paths, norm_is_right), (61_231, 61_232), 10, "mamba_ssm", cure("mamba_ssm")
    ),
    "conv1d": _conv("mamba_ssm.modules.mamba2", "mamba_ssm causal_conv1d"),
}
CONV: Checks = {"conv1d-direct": _conv("causal_conv1d", "causal_conv1d")}
CDIST: Checks = {
    "cdist-columns": partial(probe, cdist_is_right, ((2, 8191, 32), (2, 8192, 32)), 20, "torch", NEW_TORCH),
    "cdist-batch": partial(probe, cdist_is_right, ((31, 8192, 1), (32, 8192, 1)), 36, "torch", NEW_TORCH),
}
