"""The fast scan against a float64 recurrence. For a long random draw, run test_layer_paths.py on a GPU."""

import importlib
import math
import sys
import warnings

import pytest
import torch
from helpers import INTERPRET
from helpers.closeness import assert_close, exact
from helpers.equality import assert_equal, integers
from helpers.huge_strides import spread
from helpers.layer_code import code_with
from helpers.processes import run_python
from helpers.reference_ssd import recurrence
from launch_testing import watch_compiles
from test_layer_paths import check

# isort: split
from triton.runtime import KernelInterface
from triton.runtime.errors import OutOfResources

# Else the stock path could pass these tests
pytestmark = pytest.mark.filterwarnings("error:MAMBA_FAST_SCAN", "error:With Triton")


@pytest.fixture
def fast(code, monkeypatch):
    """The module, as in a new process."""
    monkeypatch.setenv("MAMBA_FAST_SCAN", "1")
    monkeypatch.setattr(importlib.import_module("mamba_ssm.utils.warn_once"), "_given", set())
    module = importlib.import_module("mamba_ssm.ops.triton.ssd_fast")
    for name in "forward", "backward":
        old = getattr(module.plans, name)
        monkeypatch.setattr(module.plans, name, type(old)(old.function, old.example))
    for launcher in [v for name, m in sys.modules.items() if ".ssd_fast_" in name for v in vars(m).values()]:
        if type(launcher).__name__ == "Launcher":  # Its plans may include those two's
            launcher.plan_for.cache_clear()
    if INTERPRET:  # It takes a running sum element by element
        monkeypatch.setitem(module.plans.SETTINGS, "steps", [{"BLOCK_H": 2}])
        monkeypatch.setitem(module.plans.SETTINGS, "ddt", [{"BLOCK_H": 2}])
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
        seq_idx[60:90] = -1  # Padding takes no step, whatever the limit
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
    for got, wanted in zip(results(scan_of(code), leaves, others), expected):
        is_one_sum = got.is_cuda and got.numel() == 1  # Its terms cancel, and their 10-bit rounding does not
        assert_close(got, wanted, 6e-2 if is_one_sum else tolerance)


def assert_dx_right(code, device):
    """For a call that may take the stock path, whose other gradients are too noisy on a GPU at so few tokens."""
    leaves, others = problem(device, 5)
    expected = results(reference, {name: exact(t) for name, t in leaves.items()}, others)
    assert_close(results(scan_of(code), leaves, others)[2], expected[2])


def watch_stock_launches(monkeypatch):
    """The names of the stock path's kernels that get launched from now on."""
    names, launcher = set(), KernelInterface.__getitem__

    def watched(kernel, grid):
        function = getattr(kernel, "base_fn", kernel.fn)
        if "ssd_fast" not in function.__module__:
            names.add(function.__name__)
        return launcher(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", watched)
    return names


@pytest.mark.parametrize("value", ["1", "0", None])
def test_the_variable_chooses_the_path(device, code, fast, monkeypatch, value):
    monkeypatch.setenv("MAMBA_FAST_SCAN", value) if value else monkeypatch.delenv("MAMBA_FAST_SCAN")
    stock = watch_stock_launches(monkeypatch)
    assert_dx_right(code, device)
    is_default = device == "cuda" and torch.cuda.get_device_capability()[0] in (8, 9)
    assert (not stock) == (value == "1" if value else is_default)


def test_the_states_of_packed_sequences(device, code, fast, monkeypatch):
    monkeypatch.setattr(fast.plans, "_segment_chunks", lambda *_: 2)
    stock, edges = watch_stock_launches(monkeypatch), [0, 3, 4, 64, 140, 150]
    inputs, others = problem(device, 150)
    inputs["initial_states"] = torch.randn(1, 1, 16, 16, device=device)
    cu_seqlens = torch.tensor(edges, dtype=torch.int32, device=device)
    seq_idx = torch.bucketize(torch.arange(150, device=device), cu_seqlens[1:], right=True)[None]
    others |= {"seq_idx": seq_idx}
    _, states = recurrence(**{name: exact(t) for name, t in inputs.items()}, **others)
    *_, found = scan_of(code)(
        **inputs, **others, cu_seqlens=cu_seqlens, return_varlen_states=True, state_dtype=torch.float16
    )
    assert found.dtype == torch.float16
    assert_close(found, torch.cat([states[end - 1] for end in edges[1:]]), 1e-3)
    assert not stock


@pytest.mark.parametrize("where, value", [("x", math.nan), ("B", math.inf), ("C", math.nan), ("dt", 1e7)])
def test_nothing_reaches_another_document(device, code, fast, monkeypatch, where, value):
    """The spoilt one shares a chunk with each of its neighbours, and the last lies in another segment."""
    monkeypatch.setattr(fast.plans, "_segment_chunks", lambda units, nchunks, *_: (nchunks + 1) // 2)
    leaves, others = problem(device, 140, dtype=torch.float16)
    seq_idx = torch.bucketize(torch.arange(140), torch.tensor([10, 70]), right=True).to(device)
    others |= {"seq_idx": seq_idx[None]}
    clean = results(scan_of(code), leaves, others)
    leaves[where][0, 10:70:4] = value
    spoilt = results(scan_of(code), leaves, others)
    for before, after in zip(clean, spoilt):
        if before.shape[:2] == (1, 140):
            assert torch.equal(before[:, seq_idx != 1], after[:, seq_idx != 1])
    assert torch.equal(clean[1], spoilt[1])
    assert where == "dt" or not spoilt[0][0, 10].isfinite().any()


def test_a_step_that_wipes_the_state_has_no_gradient_through_its_decay(device, code, fast):
    """That gradient is a difference of sums. Their rounding would be multiplied by the huge step."""
    leaves, _ = problem(device, 40, nheads=2)
    leaves["dt"] = 0.2 * torch.rand_like(leaves["dt"])
    del leaves["dt_bias"]
    leaves["dt"][0, 7::9, 0] = 1e7
    leaves["x"][0, 7::9, 0] *= 1e-7
    assert_right(code, leaves, {})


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


@pytest.mark.parametrize("everything", [False, True])
def test_a_state_that_grows(device, code, fast, everything):
    leaves, others = problem(device, 160, nheads=1 if INTERPRET else 16, everything=everything)
    assert_right(code, {**leaves, "A": -leaves["A"]}, others)


def test_a_dt_that_may_be_negative_takes_the_stock_path(device, code, fast):
    leaves, _ = problem(device, 5)
    with pytest.warns(UserWarning, match="does not serve a dt_limit that lets dt be negative"):
        scan_of(code)(**leaves | {"dt": -leaves["dt"].abs()}, dt_limit=(-0.1, 0.1))


@pytest.mark.parametrize("kind, family", [("scan", 0), ("scan", 1), ("isolation", 0), ("fused", 0), ("mamba2", 0)])
def test_quick_draw(device, fast, kind, family):
    with warnings.catch_warnings(), code_with("stand-in") as drawn:
        warnings.filterwarnings("ignore", "MAMBA_FAST_SCAN.* (x, B and C|negative)")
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
    stock = watch_stock_launches(monkeypatch)
    with pytest.warns(UserWarning, match="does not serve a state size above 8") as said:
        assert_dx_right(code, device)
    assert len([w for w in said if "MAMBA_FAST_SCAN" in str(w.message)]) == 1 and stock


def test_a_card_with_too_little_shared_memory(device, code, fast, monkeypatch):
    def refuse(kernel, settings):
        if "STAGES" in settings:
            raise OutOfResources(2, 1, "shared memory")

    watch_compiles(monkeypatch, device, refuse)
    with pytest.warns(UserWarning, match="so little shared memory"):
        assert_dx_right(code, device)


def test_the_check_finds_a_kernel_that_is_made_wrong(device, code, fast, monkeypatch, tmp_path):
    """With its first setting, the kernel for the output forgets the state between segments."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(fast.plans, "_segment_chunks", lambda *_: 1)
    if INTERPRET:
        monkeypatch.setattr(fast.plans.examples, "NHEADS", 1)
    launch = importlib.import_module("mamba_ssm.ops.triton.launcher").Launch
    keywords, first = launch.keywords, fast.plans.SETTINGS["output"][0]
    forgetful = {"segment_states_ptr": None}
    monkeypatch.setattr(
        launch, "keywords", lambda self: keywords(self) | (forgetful if self.settings[0] is first else {})
    )
    watch_compiles(monkeypatch, device)
    inputs, others = problem(device, 128, dtype=torch.float16)
    expected = reference(**{name: exact(t) for name, t in inputs.items()}, **others)[0]
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="gives wrong results in its check. It goes on with slower settings"):
        assert_close(scan_of(code)(**inputs, **others)[0], expected, 4e-3)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.skipif(INTERPRET, reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("choice", [0, 1, 2])
def test_gpu_every_setting_is_right_and_repeats_its_bits(code, fast, monkeypatch, dtype, choice):
    assert all(len(settings) <= 3 for settings in fast.plans.SETTINGS.values())
    monkeypatch.setattr(
        fast.plans,
        "SETTINGS",
        {kind: settings[choice:] or settings[-1:] for kind, settings in fast.plans.SETTINGS.items()},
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
