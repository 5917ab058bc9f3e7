"""The package with no extension: the Triton kernels against the convolution in float64."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import (
    assert_close,
    check_training_step,
    check_update,
    convolve,
    needs_gpu,
    on_each_device,
    packed,
    randn,
    spread,
)


@pytest.fixture
def package(monkeypatch):
    monkeypatch.setitem(sys.modules, "causal_conv1d_cuda", None)
    package = importlib.import_module("causal_conv1d")
    monkeypatch.setattr(package.cpp_functions, "causal_conv1d_cuda", None)
    torch.manual_seed(0)
    torch.cuda.empty_cache()
    return package


def test_imports_without_the_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "causal_conv1d_cuda", None)
    try:
        importlib.import_module("causal_conv1d")
    except ImportError as error:
        pytest.fail(f"the package needs its extension: {error}")


def test_an_extension_that_cannot_serve_is_set_aside(tmp_path):
    sources = {
        "ImportError": "raise ImportError('undefined symbol')",
        "old": "def causal_conv1d_fwd(): 'causal_conv1d_fwd(arg0: torch.Tensor) -> torch.Tensor'",
        "current": "def causal_conv1d_fwd(): 'causal_conv1d_fwd(arg0: torch.Tensor) -> None'",
    }
    for name, source in sources.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "causal_conv1d_cuda.py").write_text(source)
    script = """
import runpy, sys
for folder in sys.argv[1:]:
    sys.path.insert(0, folder)
    sys.modules.pop("causal_conv1d_cuda", None)
    print(runpy.run_path("causal_conv1d/cpp_functions.py")["causal_conv1d_cuda"] is not None)
"""
    command = [sys.executable, "-c", script, *(tmp_path / name for name in sources)]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.stdout.split() == ["False", "False", "True"], run.stderr
    assert "undefined symbol" in run.stderr and "before 1.5.1" in run.stderr


@on_each_device
@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize(
    "width, bias, silu", [(1, True, True), (2, False, True), (3, True, False), (4, True, True), (5, False, False)]
)
def test_widths(package, device, channel_last, width, bias, silu):
    shape = (1, 8, 35) if channel_last else (1, 1, 259)  # Each is two chunks long
    check_training_step(
        package, randn(*shape, channel_last, device=device), width, bias, silu, initial=True, final=True
    )


@on_each_device
@pytest.mark.parametrize("width, seqlen, initial", [(4, 1028, False), (6, 260, False), (2, 260, True)])
def test_channel_first_rows_in_groups_of_four(package, device, width, seqlen, initial):
    x = randn(1, 1, seqlen, channel_last=False, device=device, dtype=torch.float16)
    check_training_step(package, x, width, silu=width == 4, initial=initial)


@on_each_device
@pytest.mark.parametrize(
    "dtype, weight_dtype",
    [(torch.float16, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.float16)],
)
def test_types_on_a_view_of_a_projection(package, device, dtype, weight_dtype):
    x = randn(1, 168, 4, device=device, dtype=dtype)[:, 16:152]
    check_training_step(package, x, weight_dtype=weight_dtype)


@on_each_device
@pytest.mark.parametrize("initial", [False, True])
@pytest.mark.parametrize("seqlen", [0, 1, 2])
def test_rows_shorter_than_the_states(package, device, seqlen, initial):
    check_training_step(package, randn(1, 8, seqlen, device=device), initial=initial, final=True)


@on_each_device
@pytest.mark.parametrize(
    "channel_last, initial, lengths",
    [(True, False, [[1, 2, 28, 2, 3]]), (True, True, [[1, 2, 3], [2, 3, 1]]), (False, True, [[1, 2, 3], [2, 3, 1]])],
)
def test_packed_sequences(package, device, channel_last, initial, lengths):
    x = randn(len(lengths), 2, sum(lengths[0]), channel_last, device=device)
    check_training_step(package, x, seq_idx=packed(lengths, device), initial=initial)


@on_each_device
@pytest.mark.parametrize("channel_last", [False, True])
def test_padding_gives_no_output_and_no_gradient(package, device, channel_last):
    check_training_step(
        package, randn(1, 2, 12, channel_last, device=device), seq_idx=packed([[-2, 5, -1, 2, -2]], device)
    )


@on_each_device
def test_layouts_that_differ(package, device):
    x = randn(2, 13, 6, device=device)[:, 1:12]
    dout, dx = randn(2, 11, 6, False, device=device), randn(2, 22, 6, device=device)[:, ::2]
    check_training_step(package, x, dout=dout, dx=dx)


@on_each_device
def test_one_tensor_as_initial_and_final_states(package, device):
    x, weight, states = randn(2, 8, 9, device=device), torch.randn(8, 4, device=device), randn(2, 8, 3, device=device)
    want, _ = convolve(x, weight, initial_states=states)
    outs = [
        package.causal_conv1d_fn(
            piece, weight, initial_states=states, return_final_states=True, final_states_out=states
        )[0]
        for piece in x.split([2, 1, 6], dim=2)
    ]
    assert_close(torch.cat(outs, dim=2), want)


@on_each_device
@pytest.mark.parametrize("channel_last, axis", [(True, 0), (True, 2), (False, 0), (False, 1)])
def test_offsets_past_32_bits(package, device, channel_last, axis):
    """Two steps of almost 2**31 elements: no stride needs 64 bits, but the offsets do."""
    shape = [1, 2, 3] if channel_last else [1, 1, 3]
    shape[axis] = 3
    x = spread(randn(*shape, channel_last, device=device, dtype=torch.float16), axis, 2**31 - 16)
    dout, dx = [x.as_strided(x.shape, x.stride(), x.storage_offset() - shift).normal_() for shift in (64, 128)]
    check_training_step(package, x, dout=dout, dx=dx)


@on_each_device
@pytest.mark.parametrize("cache_seqlens", [None, [2**31 - 1, 0]])
@pytest.mark.parametrize("width, state_len, seqlen", [(4, 4, 1), (4, 3, 2), (2, 11, 5), (3, 2, 7), (5, 6, 1)])
def test_update(package, device, width, state_len, seqlen, cache_seqlens):
    dim = 130 if seqlen == 1 else 3
    state = randn(2, dim, state_len, channel_last=width != 4, device=device)
    check_update(package, randn(2, dim, seqlen, device=device), state, width, cache_seqlens)


@on_each_device
@pytest.mark.parametrize("cache_seqlens", [None, [5, 1, 2]])
def test_update_gathers_from_a_pool_past_32_bits(package, device, cache_seqlens):
    pool = spread(randn(6, 8, 4, device=device, dtype=torch.float16), 0, 2**30)
    check_update(package, randn(3, 8, 2, device=device, dtype=torch.float16), pool, 4, cache_seqlens, [5, -1, 2])


@on_each_device
@pytest.mark.parametrize(
    "name, shape", [("weight", (7, 4)), ("bias", (7,)), ("seq_idx", (2, 4)), ("initial_states", (2, 8, 4))]
)
def test_a_wrong_shape_is_named(package, device, name, shape):
    arguments = {"weight": torch.zeros(8, 4, device=device), name: torch.zeros(shape, device=device)}
    with pytest.raises(RuntimeError, match=f"{name} must have shape"):
        package.causal_conv1d_fn(randn(2, 8, 5, device=device), **arguments)


@needs_gpu
@pytest.mark.parametrize(
    "shape, channel_last", [((70_000, 8, 3), True), ((1, 70_000, 3), False), ((1, 8, 65_536 * 128 + 5), True)]
)
def test_gpu_grids_past_65535(package, shape, channel_last):
    check_training_step(package, randn(*shape, channel_last, device="cuda"))


@needs_gpu
@pytest.mark.parametrize("channel_last", [False, True])
def test_gpu_gradients_repeat_exactly(package, channel_last):
    x, dout = [randn(4, 1024, 2048, channel_last, device="cuda", dtype=torch.bfloat16) for _ in range(2)]
    leaves = [t.requires_grad_() for t in (x, torch.randn(1024, 4, device="cuda"), torch.randn(1024, device="cuda"))]
    first, *others = [
        torch.autograd.grad(package.causal_conv1d_fn(*leaves, activation="silu"), leaves, dout) for _ in range(5)
    ]
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))


@needs_gpu
def test_gpu_update_in_a_cuda_graph(package):
    x, state, weight = (
        torch.randn(4, 256, device="cuda"),
        randn(4, 256, 4, False, device="cuda"),
        torch.randn(256, 4, device="cuda"),
    )
    eager_state = state.clone()
    want = [package.causal_conv1d_update(x, eager_state, weight) for _ in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = package.causal_conv1d_update(x, state, weight)
    for step in want:
        graph.replay()
        assert torch.equal(out, step)


@needs_gpu
@pytest.mark.parametrize(
    "shape, channel_last", [((1, 18432, 234_000), True), ((5, 18432, 46_800), True), ((1, 18432, 234_000), False)]
)
def test_gpu_past_2_to_the_32_elements(package, shape, channel_last):
    """Takes 19 GiB. The convolution is depthwise, so a few channels can be computed alone."""
    x = randn(*shape, channel_last, device="cuda", dtype=torch.bfloat16)
    weight, bias = torch.randn(18432, 4, device="cuda"), torch.randn(18432, device="cuda")
    channels = torch.tensor([0, 1, 9215, 9216, 18430, 18431], device="cuda")
    functions = package.cpp_functions
    out = functions.causal_conv1d_fwd_function(x, weight, bias, None, None, None, True)[:, channels]
    dx, dweight, dbias, _ = functions.causal_conv1d_bwd_function(
        x, weight, bias, x, None, None, None, None, False, True
    )

    leaves = [t.double().requires_grad_() for t in (x[:, channels], weight[channels], bias[channels])]
    want, _ = convolve(*leaves, silu=True)
    assert_close(out, want)
    want.backward(leaves[0].detach())
    for grad, leaf in zip([dx[:, channels], dweight[channels], dbias[channels]], leaves):
        assert_close(grad, leaf.grad)
