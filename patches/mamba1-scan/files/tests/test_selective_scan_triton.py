"""Mamba-1's Triton kernels against the float64 recurrence. For a long draw, see test_layer_paths.py."""

import contextlib
import importlib.util
from types import SimpleNamespace

import pytest
import torch
from helpers.closeness import assert_same_gradients
from helpers.gpu_memory import reserve
from helpers.huge_strides import spread
from helpers.layer_code import code_with
from launch_testing import Interpreted, watch_compiles
from mamba1_testing import (
    ROWS,
    assert_nan_stays_in_its_document,
    assert_near,
    assert_scan_right,
    documents,
    run_scan,
    scan_inputs,
)
from test_layer_paths import check

OPTIONAL = ["D", "z", "delta_bias", "initial_states"]


@contextlib.contextmanager
def in_triton(extensions="missing"):
    """The package, with a failure wherever the scan would fall back on PyTorch."""
    torch.manual_seed(0)
    with code_with(extensions) as code, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAMBA_FAST_SCAN", "1")
        code.own = importlib.import_module("mamba_ssm.ops.selective_scan")
        code.kernels = code.own.in_triton
        patch.setattr(code.own, "in_pytorch", SimpleNamespace())
        patch.setattr(code.own, "_failed_on", set())
        yield code


@pytest.fixture
def scan():
    with in_triton() as code:
        yield code


@pytest.fixture
def deterministic_mode(scan, monkeypatch):
    if importlib.util.find_spec("mamba_ssm.utils.determinism"):
        monkeypatch.setenv("MAMBA_DETERMINISTIC", "1")
    else:  # Before 2.3.0 there is only torch's switch
        torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def cut_into(scan, monkeypatch, segments):
    monkeypatch.setattr(scan.kernels, "count_segments", lambda *_, backward: segments)


@pytest.mark.parametrize(
    "sizes",
    [
        {"seqlen": 1, "dim": 1, "dstate": 1},
        {"seqlen": 72, "dim": 17, "dstate": 1, "dtype": torch.float16},
        {"seqlen": 8, "dstate": 17},
        {"seqlen": 9, "dim": 4, "dstate": 1, "B": (2,), "C": (4,)},
        {"seqlen": 9, "dstate": 2, "B": "constant"},
        {"seqlen": 9, "dstate": 2, "B": "constant", "C": "constant"},
    ],
    ids=str,
)
def test_against_the_recurrence(scan, device, sizes):
    assert_scan_right(scan, scan_inputs(device, batch=1, **sizes))


def test_without_options(scan, device):
    assert_scan_right(scan, scan_inputs(device, 1, 3, 9, 2, without=OPTIONAL), delta_softplus=False)


@pytest.mark.parametrize("delta", [-15.0, 30.0])
def test_tiny_and_large_steps_keep_their_precision(scan, device, delta):
    inputs = scan_inputs(device, 1, 2, 8, 1, without=OPTIONAL)
    assert_scan_right(scan, inputs | {"delta": inputs["delta"] + delta, "A": inputs["A"] / 30})


@pytest.mark.parametrize("segments, packed", [(2, False), (3, True)])
def test_segments_and_documents(scan, device, monkeypatch, segments, packed):
    cut_into(scan, monkeypatch, segments)
    inputs = scan_inputs(device, 1 + packed, 2, 150, 2 - packed, without=[] if packed else ["initial_states"])
    assert_scan_right(scan, inputs, seq_idx=documents(device, *ROWS) if packed else None)


def test_a_nan_stays_in_its_document(scan, device, monkeypatch):
    cut_into(scan, monkeypatch, 2)
    assert_nan_stays_in_its_document(scan, device)


def test_a_large_state_is_taken_in_windows(scan, device, monkeypatch):
    for name, value in {"SMALL_STATE": 0, "FEW_STATES": 0, "WINDOWS": 2}.items():
        monkeypatch.setattr(scan.own, name, value)
    inputs, kept = scan_inputs(device, 1, 2, 150, 1, C="constant"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        assert_scan_right(scan, inputs, seq_idx=documents(device, [(0, 100), (1, 50)]))
    assert (3, 1, 1, 2) in kept


def test_deterministic_mode_gives_each_block_a_place(scan, device, deterministic_mode, monkeypatch):
    backward, slots = scan.kernels._backward, []

    def watched(**given):
        slots.append(given["dB"].shape[1])
        backward(**given)

    monkeypatch.setattr(scan.kernels, "_backward", watched)
    assert_scan_right(scan, scan_inputs(device, 1, 66, 9, 1, C=(2,)))
    assert slots == [4]


@pytest.mark.parametrize("axis, seqlen", [(3, 7), (5, 8)])
def test_rows_and_channels_that_lie_far_apart(scan, interpreter, axis, seqlen):
    inputs = scan_inputs("cpu", 3 if axis == 3 else 1, 5, seqlen, 1)
    far = {name: spread(inputs[name], {axis: 2**30 + 8}) for name in ("u", "delta", "z")}
    assert_scan_right(scan, inputs | far)


@pytest.mark.parametrize("kind", ["selective_scan", "mamba1_fused", "mamba1"])
def test_a_random_draw(scan, device, kind):
    description, found = check(scan, device, kind, 1, 0, sizes="small", d_state=2, complex=False, seqlen=9, batch=1)
    assert found and not any(found.values()), description


@pytest.mark.parametrize("fused", [True, False])
def test_a_layer_compiles_to_one_graph(device, monkeypatch, fused):
    monkeypatch.setattr("helpers.layer_code.fill_new_memory", lambda *_: None)  # torch.compile cannot trace that
    torch.compiler.reset()
    with in_triton() as scan:
        layer = scan.Mamba(8, d_state=1, use_fast_path=fused, device=device)
        u, seq_idx = torch.randn(1, 9, 8, device=device, requires_grad=True), documents(device, [(0, 4), (1, 5)])
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
        assert_same_gradients(compiled(u, seq_idx=seq_idx), layer(u, seq_idx=seq_idx), [u, *layer.parameters()])


@pytest.mark.parametrize("setting, triton_runs", [("0", False), ("1", True)])
def test_the_variable_chooses_between_the_extension_and_triton(interpreter, monkeypatch, setting, triton_runs):
    with in_triton("stand-in") as scan:
        monkeypatch.setenv("MAMBA_FAST_SCAN", setting)
        before = scan.kernels._forward.plan_for.cache_info()
        scan.selective_scan_fn(**scan_inputs("cpu", 1, 2, 3, 1, without=["initial_states"]))
        assert (scan.kernels._forward.plan_for.cache_info() != before) == triton_runs


def test_cpu_tensors_need_no_interpreter(scan, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(scan.own, "in_pytorch", scan.module("ops.selective_scan_fallback"))
    monkeypatch.delattr(scan.kernels, "_forward")
    assert_scan_right(scan, scan_inputs("cpu"))


def test_a_kernel_that_fails_its_check_is_not_used(interpreter, monkeypatch, tmp_path):
    """The forward kernel is miscompiled to misread D. The backward one passes, and goes on from PyTorch's states."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    watch_compiles(monkeypatch, "cpu")
    run = Interpreted.run

    def miscompiled(kernel, *values):
        names, values = kernel.source.arg_names, list(values)
        if kernel.source.fn.__name__ == "forward_kernel":
            values[names.index("D_ptr") - len(names)] = values[names.index("delta_bias_ptr") - len(names)]
        run(kernel, *values)

    monkeypatch.setattr(Interpreted, "run", miscompiled)
    with in_triton() as scan, pytest.warns(UserWarning, match="gives wrong results in its check"):
        monkeypatch.setattr(scan.module("ops.triton.selective_scan_examples"), "SIZES", (1, 3, 1))
        monkeypatch.setattr(scan.own, "in_pytorch", scan.module("ops.selective_scan_fallback"))
        assert_scan_right(scan, scan_inputs("cpu", 1, 3, 11, 1))
        assert list(scan.kernels._backward._verdicts.values()) == ["right"]
        assert not scan.own.before_extension(torch.device("cpu"))


def in_pytorch(inputs, douts=None, **options):
    """For sizes at which the recurrence would take too long. PyTorch's scan is what serves float64."""
    with code_with("missing") as code:
        douts = douts and [t.double() for t in douts]
        return run_scan(code, {name: t.double() for name, t in inputs.items()}, douts, **options)


@pytest.mark.parametrize(
    "dtype, dim, seqlen, dstate, packed",
    [
        (torch.bfloat16, 70, 5000, 16, False),
        (torch.bfloat16, 70, 4099, 16, True),
        (torch.bfloat16, 512, 4096, 256, False),
        (torch.float16, 4096, 512, 16, True),
        (torch.float32, 40, 20000, 40, False),
    ],
    ids=str,
)
def test_gpu_real_sizes(dtype, dim, seqlen, dstate, packed):
    reserve(8)
    inputs = scan_inputs("cuda", 3, dim, seqlen, dstate, dtype)
    inputs["delta_bias"] -= 4
    seq_idx = (torch.rand(3, seqlen, device="cuda") < 0.003).cumsum(1) if packed else None
    with in_triton() as scan:
        results = run_scan(scan, inputs, seq_idx=seq_idx)
    assert_near(
        results, in_pytorch(inputs, seq_idx=seq_idx), {torch.bfloat16: 4e-3, torch.float16: 1e-3}.get(dtype, 2e-5)
    )


def test_gpu_deterministic_mode_repeats_its_bits(scan, deterministic_mode):
    reserve(2)
    inputs = scan_inputs("cuda", 1, 1024, 20000, 16)
    first, *others = [run_scan(scan, inputs) for _ in range(4)]
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


@pytest.mark.parametrize("batch, seqlen", [(1, 2**19 + 2048), (257, 2048)])
def test_gpu_past_2_to_the_31(batch, seqlen):
    """The last row's last document must come out as it does alone."""
    reserve(44)
    inputs = scan_inputs("cuda", batch, 4096, 1, 16, torch.bfloat16, without=["initial_states"])
    for name in "u", "delta", "z", "B", "C":
        inputs[name] = inputs[name].new_empty(*inputs[name].shape[:2], seqlen).normal_()
    douts = torch.randn_like(inputs["u"]), torch.randn(batch, 4096, 16, device="cuda")
    seq_idx = (torch.arange(seqlen, device="cuda") >= seqlen - 300).int().expand(batch, -1)

    def tail(t):
        return t[-1:, :, -300:] if t.dim() == 3 else t

    with in_triton() as scan:
        results = run_scan(scan, inputs, douts, seq_idx=seq_idx)
    results = {name: tail(t).clone() for name, t in results.items() if t.dim() == 3}
    expected = in_pytorch({name: tail(t) for name, t in inputs.items()}, [tail(t) for t in douts])
    assert_near(results, {name: expected[name] for name in results}, 4e-3)
