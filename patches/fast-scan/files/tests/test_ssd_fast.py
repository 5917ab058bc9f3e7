# ruff: noqa: F811
"""MAMBA_FAST_SCAN=1 against a float64 recurrence. For a long random draw, set it and run test_layer_paths.py."""

import importlib
import warnings

import pytest
import torch
from kernel_testing import INTERPRET, assert_equal, device, integers, interpreter, run_python, spread  # noqa: F401
from launch_testing import watch_compiles
from layer_testing import assert_close, code, code_with, exact, recurrence  # noqa: F401
from test_layer_paths import check

# isort: split
from triton.runtime import KernelInterface
from triton.runtime.errors import OutOfResources

pytestmark = pytest.mark.filterwarnings("error:MAMBA_FAST_SCAN")  # Else the stock path could pass these tests


@pytest.fixture
def fast(code, monkeypatch):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "1")
    module = importlib.import_module("mamba_ssm.ops.triton.ssd_fast")
    module._say_once.cache_clear()
    for launcher in module.plans.forward, module.plans.backward:
        launcher.plan_for.cache_clear()
    return module


def problem(device, seqlen, nheads=1, headdim=16, dstate=16, batch=1, dtype=torch.float32, everything=False):
    """The inputs that get a gradient, and the other arguments. States last for hundreds of tokens."""

    def normal(*shape, dtype=dtype):
        return torch.randn(*shape, device=device).to(dtype)

    leaves = {
        "x": normal(batch, seqlen, nheads, headdim),
        "dt": normal(batch, seqlen, nheads),
        "A": -0.2 - torch.rand(nheads, device=device),
        "B": normal(batch, seqlen, 1, dstate),
        "C": normal(batch, seqlen, 1, dstate),
        "D": normal(nheads, dtype=torch.float32),
        "dt_bias": normal(nheads, dtype=torch.float32) - 5,
    }
    others = {"dt_softplus": True}
    if everything:
        leaves.update(
            D=normal(nheads, headdim, dtype=torch.float32), initial_states=normal(batch, nheads, headdim, dstate)
        )
        seq_idx = torch.bucketize(torch.arange(seqlen), torch.tensor([150, 151, 256]), right=True)
        others.update(seq_idx=seq_idx.to(device).expand(batch, -1), dt_limit=(0.002, 0.05))
    return leaves, others


def results(scan, leaves, others, douts=None):
    """The output, the final states and all gradients."""
    leaves = {name: t.detach().requires_grad_() for name, t in leaves.items()}
    outputs = scan(**leaves, **others)
    torch.manual_seed(1)
    douts = douts or [integers(*t.shape).to(t) for t in outputs]
    return [*outputs, *torch.autograd.grad(outputs, list(leaves.values()), douts)]


def scan_of(code):
    scan = code.mamba_chunk_scan_combined
    return lambda **arguments: scan(chunk_size=32, return_final_states=True, **arguments)


def reference(**arguments):
    out, states = recurrence(**arguments)
    return out, states[-1]


def assert_right(code, leaves, others, tolerance=1e-4):
    expected = results(reference, {name: exact(t) for name, t in leaves.items()}, others)
    for pair in zip(results(scan_of(code), leaves, others), expected):
        assert_close(*pair, tolerance)


def assert_dx_right(code, device):
    """For a call that may take the stock path, whose other gradients are too noisy on a GPU at so few tokens."""
    leaves, others = problem(device, 5)
    expected = results(reference, {name: exact(t) for name, t in leaves.items()}, others)
    assert_close(results(scan_of(code), leaves, others)[2], expected[2])


def watch_launches(monkeypatch):
    """The modules whose kernels get launched from now on."""
    modules, launcher = set(), KernelInterface.__getitem__

    def watched(kernel, grid):
        def launch(*args, **settings):
            modules.add(kernel.fn.__module__.rpartition(".")[2])
            return launcher(kernel, grid)(*args, **settings)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", watched)
    return modules


@pytest.mark.parametrize("value, on", [("1", True), ("0", False), ("", False)])
def test_the_variable_chooses_the_path(device, code, fast, monkeypatch, value, on):
    monkeypatch.setenv("MAMBA_FAST_SCAN", value)
    modules = watch_launches(monkeypatch)
    assert_dx_right(code, device)
    assert (modules <= {"ssd_fast_kernels"}) == on


def test_segments_of_a_wide_head_with_every_option(device, code, fast, monkeypatch):
    monkeypatch.setattr(fast.plans, "_segment_chunks", lambda units, nchunks, *_: nchunks // 3)
    assert_right(code, *problem(device, 300, headdim=80, dstate=24, everything=True))


def test_the_smallest_settings_and_a_large_state(device, code, fast, monkeypatch):
    monkeypatch.setattr(fast.plans, "SETTINGS", {kind: settings[-1:] for kind, settings in fast.plans.SETTINGS.items()})
    leaves, others = problem(device, 140, nheads=2, dstate=200, dtype=torch.float16, everything=True)
    assert_right(code, {**leaves, "z": torch.randn_like(leaves["x"])}, others, 4e-3)


def test_compiled_as_one_graph(device, code, fast):
    leaves, others = problem(device, 5)
    compiled = torch.compile(scan_of(code), backend="aot_eager", fullgraph=True)
    assert_equal(results(compiled, leaves, others), results(scan_of(code), leaves, others))


def test_a_state_that_grows(device, code, fast):
    leaves, others = problem(device, 140)
    assert_right(code, {**leaves, "A": -leaves["A"]}, others)


def test_a_dt_that_may_be_negative_takes_the_stock_path(device, code, fast):
    leaves, _ = problem(device, 5)
    with pytest.warns(UserWarning, match="does not serve a dt_limit that lets dt be negative"):
        scan_of(code)(**leaves | {"dt": -leaves["dt"].abs()}, dt_limit=(-0.1, 0.1))


@pytest.mark.parametrize("kind, family", [("scan", 0), ("scan", 1), ("isolation", 0), ("fused", 0), ("mamba2", 0)])
def test_quick_draw(device, fast, kind, family):
    with warnings.catch_warnings(), code_with("stand-in") as drawn:
        warnings.filterwarnings("ignore", "MAMBA_FAST_SCAN.* (return_varlen_states|x, B and C)")
        compiler = "aot_eager" if (kind, family) == ("scan", 0) else None
        description, found = check(drawn, device, kind, family, 0, sizes="small", compiler=compiler)
    assert found and not any(found.values()), description


@pytest.mark.parametrize(
    "strides", [{3: 2**30}, {290: 2**23}, {290: 2**24 + 1}], ids=["batch", "tokens", "within a chunk"]
)
def test_offsets_past_2_to_the_31(interpreter, code, fast, strides):
    leaves, others = problem("cpu", 290) if 290 in strides else problem("cpu", 5, batch=3)
    douts = [torch.randn_like(leaves["x"]), torch.randn(len(leaves["x"]), 1, 16, 16)]
    far = {name: spread(t, strides) for name, t in leaves.items()}
    assert_equal(
        results(scan_of(code), far, others, [spread(t, strides) for t in douts]),
        results(scan_of(code), leaves, others, douts),
    )


def test_what_is_not_served_takes_the_stock_path_and_says_so_once(device, code, fast, monkeypatch):
    monkeypatch.setattr(fast, "MAX_DSTATE", 8)
    modules = watch_launches(monkeypatch)
    with pytest.warns(UserWarning, match="does not serve a state size above 8") as said:
        assert_dx_right(code, device)
    assert len([w for w in said if "MAMBA_FAST_SCAN" in str(w.message)]) == 1 and "ssd_fast_kernels" not in modules


@pytest.mark.parametrize("stages_that_fit", [1, 0])
def test_a_card_with_less_shared_memory(device, code, fast, monkeypatch, stages_that_fit):
    def refuse(kernel, settings):
        if settings.get("STAGES", 0) > stages_that_fit:
            raise OutOfResources(2, 1, "shared memory")

    watch_compiles(monkeypatch, device, refuse)
    modules = watch_launches(monkeypatch)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert_dx_right(code, device)
    took_stock_path = bool(modules)
    assert took_stock_path == any("too little shared memory" in str(w.message) for w in said) == (stages_that_fit == 0)


@pytest.mark.skipif(INTERPRET, reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("choice", [0, -1])
def test_gpu_every_setting_is_right_and_repeats_its_bits(code, fast, monkeypatch, dtype, choice):
    assert all(len(settings) <= 2 for settings in fast.plans.SETTINGS.values())
    monkeypatch.setattr(
        fast.plans, "SETTINGS", {kind: settings[choice:] for kind, settings in fast.plans.SETTINGS.items()}
    )
    monkeypatch.setattr(fast.plans, "_segment_chunks", lambda units, nchunks, *_: nchunks // 2)
    leaves, others = problem("cuda", 600, nheads=16, headdim=64, dstate=128, dtype=dtype, everything=True)
    first = results(scan_of(code), leaves, others)
    assert_right(code, leaves, others)
    assert_equal(results(scan_of(code), leaves, others), first)


@pytest.mark.skipif(INTERPRET, reason="needs a GPU")
def test_gpu_narrow_heads():
    """Without the padding to BLOCK, Triton 3.6 on Hopper gives wrong gradients for these draws, or faults."""
    draws = ["--generic", "--replay", "fused", "2", "0", "--replay", "fused", "2", "1", "--path", "fused"]
    script = "import sys; sys.path.insert(0, 'tests'); import test_layer_paths; sys.exit(test_layer_paths.main())"
    assert "'draws': 2" in run_python(script, *draws, MAMBA_FAST_SCAN="1")
