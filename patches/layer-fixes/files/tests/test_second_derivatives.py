"""No kernel has a second derivative. Asking for one must raise, and create_graph=True alone must not."""

import ast

import pytest
import torch
from helpers import ROOT
from helpers.closeness import assert_close


def layer(name, **options):
    return lambda code, device: getattr(code, name)(4, d_state=4, device=device, **options)


def operation(module, run):
    return lambda code, device: lambda x: run(code.module("ops.triton." + module), x, torch.ones(4, device=device))


CALLS = {
    "Mamba": layer("Mamba"),
    "unfused Mamba": layer("Mamba", use_fast_path=False),
    "Mamba2": layer("Mamba2", headdim=8, chunk_size=16),
    "unfused Mamba2": layer("Mamba2", headdim=8, chunk_size=16, rmsnorm=False, use_mem_eff_path=False),
    "norm": operation("layer_norm", lambda ops, x, weight: ops.rms_norm_fn(x, weight, None)),
    "gated norm": operation("layernorm_gated", lambda ops, x, weight: ops.rmsnorm_fn(x, weight, None, x)),
    "SwiGLU": operation("k_activations", lambda ops, x, weight: ops.swiglu(x)),
}


@pytest.mark.parametrize("call", CALLS)
def test_only_the_second_derivative_raises(code, device, call):
    x = torch.randn(1, 2, 4, device=device, requires_grad=True)
    loss = CALLS[call](code, device)(x).sum()
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_close(slope, torch.autograd.grad(loss, x, retain_graph=True)[0], 1e-6)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad((slope * x).sum(), x)


def test_no_function_around_a_kernel_is_left_out():
    """Passed over are those with PyTorch's operators, and those that go another way under create_graph=True."""
    bare = [
        f"{path.name}: {node.name}"
        for path in (ROOT / "mamba_ssm/ops").rglob("*.py")
        if not path.match("*_fallback.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef)
        and "torch.autograd.Function" in map(ast.unparse, node.bases)
        and not any("first_derivative_only" in ast.unparse(decorator) for decorator in node.decorator_list)
        and "torch.is_grad_enabled()" not in ast.unparse(node)
    ]
    assert bare == []
