"""On Hopper, no product may still be running when a loop's next iteration begins."""

import torch
from busy_gpu import busy_tensor_cores
from helpers import ROOT
from helpers.autotuning import autotuners
from helpers.equality import assert_equal
from helpers.gpu_memory import reserve
from helpers.importing import load
from helpers.processes import run_python

# Compiles the scans' loops of products for Hopper, with no GPU, in a process that has no interpreter
COMPILE = r"""
import contextlib, re, sys, types
import torch, triton
from triton.backends.compiler import GPUTarget

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0, get_current_stream=lambda _: 0,
    get_benchmarker=lambda: None))
torch.cuda.device = contextlib.nullcontext
torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(multi_processor_count=132)
sys.modules["mamba_ssm"] = types.ModuleType("mamba_ssm")
sys.modules["mamba_ssm"].__path__ = ["mamba_ssm"]
from mamba_ssm.ops.triton import ssd_combined

waits = {}

def compile_only(tuner, *args, grid, warmup, **options):
    tuner.best_config = tuner.configs[0]
    sizes = {name: 32 if name[-1] in "KS" else 64 for name in tuner.best_config.kwargs}
    grid({**dict(zip(tuner.arg_names, args)), **options, **sizes})
    name = tuner.base_fn.__name__
    if name not in waits and re.search(r"^ +acc \+= tl.dot", tuner.fn.src, re.M):
        ptx = tuner.fn.run(*args, grid=grid, warmup=True, num_warps=4, num_stages=3, **options, **sizes).asm["ptx"]
        waits[name] = set(re.findall(r"wgmma.wait_group.sync.aligned (\d+)", ptx))

triton.runtime.Autotuner.run = compile_only
x, dt, A, B = [torch.empty(shape, dtype=torch.float16, device="meta", requires_grad=True)
               for shape in [(1, 256, 16, 64), (1, 256, 16), (16,), (1, 256, 1, 256)]]
for scan in ssd_combined.mamba_chunk_scan_combined, ssd_combined.mamba_chunk_scan:
    scan(x, dt, A, B, B, 128).backward(x)
assert len(waits) == 8 and all(left_running == {"0"} for left_running in waits.values()), waits
"""


def test_every_wait_is_for_all_products():
    run_python(COMPILE, cwd=ROOT, TRITON_INTERPRET="0")


def test_gpu_results_do_not_depend_on_other_streams(monkeypatch):
    reserve(4)
    scan = load("ops.triton.ssd_combined").mamba_chunk_scan_combined
    for kernel in autotuners():
        wide = [c for c in kernel.configs if (c.kwargs.get("BLOCK_SIZE_M"), c.kwargs.get("BLOCK_SIZE_N")) == (64, 128)]
        monkeypatch.setattr(kernel, "configs", wide[:1] or kernel.configs[-1:])
    x, dout, (B, C) = [
        torch.randn(*shape, device="cuda", dtype=torch.float16)
        for shape in [(1, 16384, 64, 64), (1, 16384, 64, 64), (2, 1, 16384, 1, 128)]
    ]
    dt, A = torch.rand(1, 16384, 64, device="cuda") / 50, -torch.ones(64, device="cuda")
    leaves = [t.clone().requires_grad_() for t in (x, B, C)]

    def results():
        out = scan(leaves[0], dt, A, *leaves[1:], 256)
        return out, *torch.autograd.grad(out, leaves, dout)

    alone = results()
    with busy_tensor_cores():
        for _ in range(10):
            assert_equal(results(), alone)
