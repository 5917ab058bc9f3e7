"""The fused layer as one plan for each pass, against float64."""

import importlib
import weakref

import pytest
import torch
import torch._dynamo  # Else checkpoint() imports it while a fixture has replaced torch.empty
from helpers.closeness import assert_close, exact
from helpers.equality import assert_equal, integers
from helpers.reference_mamba2 import mamba2_mixer
from launch_testing import watch_compiles
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("error:MAMBA_FAST_SCAN", "error:With Triton")


@pytest.fixture
def layer(code, monkeypatch):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "1")
    return lambda **arguments: code.mamba_split_conv1d_scan_combined(chunk_size=16, **arguments)


def problem(device, batch=1, seqlen=6, nheads=1, ngroups=1, width=4, everything=False):
    """The inputs that get a gradient, and the other arguments."""
    dim, conv_dim = 8 * nheads, 8 * nheads + 16 * ngroups
    shapes = {"zxbcdt": (batch, seqlen, dim + conv_dim + nheads), "conv1d_weight": (conv_dim, width)}
    shapes |= {"dt_bias": (nheads,), "A": (nheads,), "D": (nheads,), "rmsnorm_weight": (dim,)}
    others = {"headdim": 8, "ngroups": ngroups, "norm_before_gate": False, "rmsnorm_eps": 0.1}
    if everything:
        shapes |= {"conv1d_bias": (conv_dim,), "initial_states": (batch, nheads, 8, 8)}
        shapes |= {"outproj_weight": (5, dim), "outproj_bias": (5,)}
        seq_idx = torch.bucketize(torch.arange(seqlen), torch.tensor([4, 5, 31]), right=True).repeat(batch, 1) + 7
        seq_idx[-1, 10:13] = -1  # Padding takes no step, whatever the limit
        others |= {"seq_idx": seq_idx.to(device), "dt_limit": (0.02, 0.5), "A_is_log": True}
    else:
        others |= {"conv1d_bias": None, "activation": None}
    leaves = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    return leaves | {"A": -leaves["A"].abs(), "dt_bias": leaves["dt_bias"] - 2}, others


def results(function, leaves, others):
    """The outputs and all gradients; and the name of the outputs' node in the graph."""
    leaves = {name: t.detach().requires_grad_() for name, t in leaves.items()}
    outputs = function(**leaves, **others)
    torch.manual_seed(1)
    grads = torch.autograd.grad(outputs, list(leaves.values()), [integers(*t.shape).to(t) for t in outputs])
    return [*outputs, *grads], outputs[0].grad_fn.name()


def assert_right(layer, leaves, others, served=True):
    def reference(A, A_is_log=False, **arguments):
        out, states = mamba2_mixer(A=-A.exp() if A_is_log else A, **arguments)
        return out, states[-1]

    found, node = results(layer, leaves, others | {"return_final_states": True})
    for pair in zip(found, results(reference, {name: exact(t) for name, t in leaves.items()}, others)[0], strict=True):
        assert_close(*pair)
    assert (node == "OnePlanFnBackward") == served


@pytest.mark.parametrize(
    "sizes",
    [{"batch": 2, "seqlen": 37, "nheads": 2, "ngroups": 2, "everything": True}, {"width": 2}],
    ids=["every option", "none"],
)
def test_right(device, layer, sizes):
    assert_right(layer, *problem(device, **sizes))


@pytest.mark.parametrize("name", ["zxbcdt", "rmsnorm_weight", "conv1d_weight"])
def test_another_layout_goes_step_by_step(device, layer, name):
    leaves, others = problem(device, everything=name == "zxbcdt")
    if name == "rmsnorm_weight":  # Off by one element from 16 bytes
        leaves[name] = torch.cat([leaves[name][:1], leaves[name]])[1:]
    else:
        leaves[name] = leaves[name].mT.contiguous().mT
    assert_right(layer, leaves, others, served=False)


@pytest.mark.parametrize("name", ["zxbcdt", "dt_bias", "A", "rmsnorm_weight", "initial_states"])
def test_a_wrong_shape_is_refused(device, layer, name):
    leaves, others = problem(device, seqlen=2, nheads=2, everything=True)
    leaves[name] = leaves[name][..., 1:].contiguous()
    with pytest.raises(AssertionError):
        layer(**leaves, **others)


def test_a_backward_pass_that_is_not_served_goes_step_by_step(device, layer, monkeypatch):
    def refuse(**arguments):
        raise module.NotServed

    module = importlib.import_module("mamba_ssm.ops.triton.ssd_fast_layer")
    monkeypatch.setattr(module, "_backward", refuse)
    assert_right(layer, *problem(device, everything=True))


def test_a_second_derivative_is_refused(device, layer):
    leaves, others = problem(device, seqlen=2)
    zxbcdt = leaves["zxbcdt"].requires_grad_()
    (grad,) = torch.autograd.grad(layer(**leaves, **others).sum(), zxbcdt, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(grad.sum(), zxbcdt)


def test_checkpointing_frees_the_input(device, layer):
    def block(u):
        zxbcdt = 2 * u
        alive.append(weakref.ref(zxbcdt))
        return layer(**leaves | {"zxbcdt": zxbcdt}, **others)

    (leaves, others), alive = problem(device, seqlen=2), []
    out = checkpoint(block, leaves["zxbcdt"].requires_grad_(), use_reentrant=False)
    assert out.grad_fn.name() == "OnePlanFnBackward" and alive[0]() is None


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_documents_are_numbered_as_in_pytorch(device, layer, monkeypatch, tmp_path, dtype):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    module = importlib.import_module("mamba_ssm.ops.triton.number_documents_fast")
    seq_idx = torch.randint(-2, 3, (3, 100), dtype=dtype, device=device) * (torch.iinfo(dtype).max // 2 + 1 >> 1)
    seq_idx[0, :40], seq_idx[1, 20:70] = -1, -1  # Longer than a block
    compiled, numbers = watch_compiles(monkeypatch, device), torch.empty_like(seq_idx, dtype=torch.int32)
    type(module.number)(module.number.function, module.number.example)(seq_idx=seq_idx, numbers=numbers)
    assert "number_kernel" in compiled and torch.equal(numbers, module.number_documents(seq_idx))


def test_the_convolution_passes_its_check(device, layer, monkeypatch, tmp_path):
    """The check raises a warning if it fails."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    old = importlib.import_module("mamba_ssm.ops.triton.conv1d_fast").convolve
    compiled, (x, dy, dx) = watch_compiles(monkeypatch, device), torch.ones(3, 1, 2, 8, device=device)
    weight, dweight = torch.ones(8, 3, device=device), torch.empty(8, 3, device=device)
    given = {"seq_idx": torch.zeros(1, 2, dtype=torch.int32, device=device), "bias": None, "silu": False, "align": 8}
    type(old)(old.function, old.example)(x=x, weight=weight, dy=dy, dx=dx, dweight=dweight, **given)
    assert "conv_kernel" in compiled and dweight[0].tolist() == [0, 1, 2] and dx[0, :, 0].tolist() == [2, 1]


@pytest.mark.parametrize("packed", [False, True])
def test_gpu_a_module_under_autocast_repeats_its_bits_in_a_graph(code, monkeypatch, packed):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    module, u = code.Mamba2(256, device="cuda"), torch.randn(2, 300, 256, device="cuda", requires_grad=True)
    seq_idx = (torch.arange(300, device="cuda") // 70).int().repeat(2, 1) if packed else None

    def step():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            out = module(u, seq_idx=seq_idx)
            nodes.append(out.grad_fn.name())
            return [out.detach(), *torch.autograd.grad(out, [u, *module.parameters()], out.detach())]

    graph, nodes = torch.cuda.CUDAGraph(), []
    monkeypatch.setenv("MAMBA_FAST_SCAN", "0")
    stock = step()
    monkeypatch.setenv("MAMBA_FAST_SCAN", "1")
    with torch.cuda.graph(graph):  # The first call, with its checks
        captured = step()
    graph.replay()
    assert_equal(captured, step())
    assert nodes[1:] == ["OnePlanFnBackward"] * 2
    for pair in zip(captured, stock):
        assert_close(*pair, 0.03)
