"""use_pieces: the same results as the whole row, from less memory. MAMBA_TEST_THOROUGHLY=1 draws more."""

import copy
import gc
import io
import random
import weakref

import pytest
import torch
from helpers.public_names import Code
from helpers.small_layers import Cache
from long_draws import DEVICE, MANY_DRAWS, THOROUGH, Draw, assert_same, draw_documents, remembering, results, running
from torch import nn
from torch.utils.checkpoint import checkpoint

from mamba_ssm.long_context import use_pieces
from mamba_ssm.ops.triton.wide_add import wide_add

pytestmark = pytest.mark.usefixtures("scans_in_pytorch")
TOLERANCE = 1e-4 if DEVICE == "cpu" else 2e-2


@pytest.fixture
def scans_in_pytorch(device):
    torch.manual_seed(0)
    with running(kernels=False):
        yield


def small(kind="Mamba", **options):
    heads = {} if kind == "Mamba" else {"headdim": 16, "chunk_size": 16}
    return remembering(getattr(Code(), kind)(8, d_state=16, layer_idx=0, **heads, **options)).to(DEVICE)


def tokens(seqlen=12, batch=1, **options):
    return torch.randn(batch, seqlen, 8, device=DEVICE, **options).requires_grad_()


def lengths_seen(module):
    seen = []
    module.register_forward_hook(lambda _, inputs, out: seen.append(out.shape[1]))
    return seen


@pytest.mark.parametrize("seed", range(90 if MANY_DRAWS else 21))
def test_draw(seed):
    draw = Draw(seed)
    draw.compare(draw.got(use_pieces(copy.deepcopy(draw.layer), draw.tokens)), draw.expected())


def test_piece_lengths():
    layer = use_pieces(small(), 8)
    seen = lengths_seen(layer.in_proj)
    layer(tokens(10))
    with torch.no_grad():
        layer.eval()(tokens(10))
    assert seen == [4, 4, 2, 8, 2]


def test_keeps_no_activation_and_lets_go_of_the_input():
    layer, made = use_pieces(small(), 8), []
    for module in layer.in_proj, layer.x_proj:
        module.register_forward_hook(lambda _, inputs, out: made.append(weakref.ref(out.untyped_storage())))
    u = tokens() * 1
    storage = weakref.ref(u.untyped_storage())
    gc.disable()
    try:
        loss = layer(u).sum()
        del u
        assert made and not any(ref() for ref in made) and storage()
        loss.backward()
        assert not any(ref() for ref in made) and storage() is None
    finally:
        gc.enable()


def test_checkpoint_around_it_keeps_no_input_and_adds_no_pass():
    layer, norm, inputs = use_pieces(small(), 8), nn.LayerNorm(8, device=DEVICE), []
    norm.register_forward_hook(lambda _, __, out: inputs.append(weakref.ref(out.untyped_storage())))
    seen = lengths_seen(layer.in_proj)
    out = checkpoint(lambda u: u + layer(norm(u)), tokens(), use_reentrant=False)
    assert inputs[0]() is None
    out.sum().backward()
    assert sum(seen) == 2 * 12


@pytest.mark.parametrize("autocast", [False, True])
def test_weight_gradients_add_up_in_float32(autocast):
    """In bfloat16, 256 + 1 is 256. The backward pass meets the last token first."""
    dtype = torch.float32 if autocast else torch.bfloat16
    layer = use_pieces(small(bias=True).to(dtype), 1)
    dout = torch.ones(1, 9, 8, device=DEVICE, dtype=torch.bfloat16)
    dout[:, -1] = 256
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        out = layer(tokens(9, dtype=dtype))
    out.backward(dout)
    assert layer.out_proj.bias.grad.tolist() == [264] * 8


def test_wide_add():
    room, part = torch.randn(5001, device=DEVICE), torch.randn(100, 50, device=DEVICE).half().T
    expected = room + torch.nn.functional.pad(part.flatten(), (0, 1))
    wide_add(room[:-1].view(50, 100), part)
    assert torch.equal(room, expected)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_and_outside_weights_in_an_adapter(reentrant):
    """The gradient must be that of the function which the forward pass drew."""
    layer, scale, u = use_pieces(small(), 8), torch.ones((), device=DEVICE, requires_grad=True), tokens()
    layer.in_proj.register_forward_hook(lambda _, __, out: nn.functional.dropout(out) * scale)

    def loss():
        torch.manual_seed(1)
        return (layer(u) if reentrant is None else checkpoint(layer, u, use_reentrant=reentrant)).square().sum()

    loss().backward()
    ends = []
    for scale.data in torch.tensor([1.01, 0.99], device=DEVICE):
        ends.append(loss().item())
    assert scale.grad.item() == pytest.approx((ends[0] - ends[1]) / 0.02, rel=2e-2)


def test_frozen_weights_twice_backward_and_an_output_changed_in_place():
    whole, u = small(), tokens().detach()
    whole.in_proj.requires_grad_(False)
    layer = use_pieces(copy.deepcopy(whole), 8)
    out = layer(u).add_(u)
    out.backward(u * 3, retain_graph=True)
    assert_same(results(layer, u, out, u), results(whole, u, whole(u) + u, u), TOLERANCE)


def test_second_derivative_raises():
    u = tokens()
    (du,) = torch.autograd.grad(use_pieces(small(), 8)(u).sum(), u, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        du.square().sum().backward()


def test_copies_and_pickles_use_their_own_weights():
    layer, u, file = use_pieces(small(), 8), tokens(), io.BytesIO()
    expected = layer(u)
    torch.save(layer, file)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    nn.init.zeros_(layer.out_proj.weight)
    for other in copies:
        seen = lengths_seen(other.in_proj)
        assert torch.allclose(other(u), expected, atol=1e-5) and seen == [4, 4, 4]


def test_cu_seqlens_and_rows_as_one():
    whole, u = small("Mamba2", rmsnorm=False), tokens(6, batch=2)
    layer, edges = use_pieces(whole, 8), torch.tensor([0, 5, 6, 12], dtype=torch.int32, device=DEVICE)
    seq_idx = torch.tensor([[0] * 5 + [1], [0] * 6], device=DEVICE)
    assert torch.equal(layer(u.flatten(0, 1), 6, cu_seqlens=edges), layer(u, seq_idx=seq_idx).flatten(0, 1))


@pytest.mark.parametrize("kind", ["Mamba", "Mamba2"])
@torch.no_grad()
def test_prompt_fills_the_cache(kind):
    whole, u = small(kind).eval(), tokens(9)
    layer, sides = use_pieces(copy.deepcopy(whole), 5), []
    seen = lengths_seen(layer.in_proj)
    for model in layer, whole:
        cache = Cache()
        cache.key_value_memory_dict[0] = model.allocate_inference_cache(2, 9)  # One prompt fills both rows
        out = model(u, inference_params=cache, seq_idx=torch.tensor([[0] * 3 + [1] * 6], device=DEVICE))
        assert cache.last_seq_idx[0].tolist() == [1, 1]
        assert cache.seqlen_offset == 0
        sides.append(dict(zip(("out", "conv", "scan"), (out, *cache.key_value_memory_dict[0]))))
    assert_same(*sides, TOLERANCE)
    assert seen == [5, 4]


@pytest.mark.parametrize("packed", [True, False] if THOROUGH else [True])
def test_mamba3(packed):
    testing = pytest.importorskip("mamba3_testing", reason="this release has no Mamba-3")
    seq_idx = torch.tensor([[0, 0, 0, 0, -1, 0, 1, 1]], device=DEVICE)
    marks, reference = {}, testing.layer_output
    if packed:
        marks, reference = {"seq_idx": seq_idx}, lambda layer, u: testing.by_each_document(layer, u, seq_idx.cpu())
    with testing.kernels_running():
        layer = use_pieces(testing.small_layer(), 8)
        testing.assert_layer_right(layer, testing.tokens(1, 8), lambda layer, u: layer(u, **marks), reference)


def test_refusals_change_nothing():
    class Scaled(Code().Mamba):
        def forward(self, u):
            return 2 * super().forward(u)

    with pytest.raises(ValueError, match="Linear has no Mamba layer"):
        use_pieces(nn.Linear(2, 2))
    for wrong in 0, 2.5, True, None:
        with pytest.raises(ValueError, match="whole number"):
            use_pieces(small(), wrong)
    model = nn.Sequential(small(), Scaled(8))
    with pytest.raises(NotImplementedError, match=r"Scaled 1 .* forward of its own"):
        use_pieces(model)
    assert "forward" not in vars(model[0])
    with pytest.raises(ValueError, match=r"\(1, 12, 8\) and \(1, 5\)"):
        use_pieces(small(), 4)(tokens(), seq_idx=draw_documents(random.Random(0), 1, 5, False))
