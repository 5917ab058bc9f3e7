"""Every call into causal_conv1d, on tensors that reach past its unsigned 32-bit offsets."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.equality import assert_equal, integers
from helpers.gpu_memory import reserve
from helpers.huge_strides import spread
from helpers.importing import load, module, separate_imports

pytestmark = pytest.mark.usefixtures("smallest_config")


# causal_conv1d has no CPU kernels. The CPU tests put this model of its addressing in its place.
def wrapped_offsets(t):
    """(t's memory, the offsets at which causal_conv1d looks for t's elements)."""
    terms = [torch.arange(size) * stride % 2**32 for size, stride in zip(t.shape, t.stride())]
    offsets = sum(torch.meshgrid(*terms, indexing="ij"))
    return t.detach().as_strided((int(offsets.max()) + 1,), (1,)), offsets


def read(t):
    memory, offsets = wrapped_offsets(t)
    return memory[offsets]


def write(t, values):
    memory, offsets = wrapped_offsets(t)
    memory[offsets] = values.detach()
    return t


def conv(x, weight, bias, silu):
    width, seqlen = weight.shape[1], x.shape[2]
    out = sum(F.pad(x, (width - 1, 0))[..., i : i + seqlen] * weight[:, i, None] for i in range(width))
    out = out + bias[:, None] if bias is not None else out
    return F.silu(out) if silu else out


def model_fwd(x, weight, bias, seq_idx, initial_states, final_states_out, silu):
    assert x.stride(1) != 1 or x.shape[1] % 8 == 0
    return write(torch.empty_like(x), conv(read(x), weight, bias, silu))


def model_bwd(x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx, return_dinitial_states, silu):
    leaves = [t.detach().requires_grad_() for t in (read(x), weight, bias) if t is not None]
    with torch.enable_grad():
        out = conv(*leaves[:2], leaves[2] if bias is not None else None, silu)
    grads = [*torch.autograd.grad(out, leaves, read(dout)), None]
    return write(torch.empty_like(x) if dx is None else dx, grads[0]), grads[1], grads[2], None


class ModelFn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, silu):
        ctx.inputs, ctx.silu = (x, weight, bias), silu
        return model_fwd(x, weight, bias, None, None, None, silu)

    @staticmethod
    def backward(ctx, dout):
        return model_bwd(*ctx.inputs, dout, None, None, None, None, False, ctx.silu)


def model_update(x, conv_state, weight, bias=None, activation=None):
    window = torch.cat([read(conv_state)[..., 1:], read(x)[..., None]], dim=-1)
    write(conv_state, window)
    return conv(window, weight, bias, activation)[..., -1]


def model_varlen_states(x, cu_seqlens, state_len):
    assert len(cu_seqlens) - 1 <= 65535, "too many sequences for the launch grid"
    rows = cu_seqlens[1:, None] + torch.arange(-state_len, 0, dtype=cu_seqlens.dtype)
    # These offsets are signed, so they wrap to the zeros before x.
    return torch.where((rows * x.stride(0) >= 0)[..., None], x[rows.long()], 0).transpose(1, 2)


MODEL = {
    "causal_conv1d": {
        "causal_conv1d_fn": lambda x, weight, bias=None, activation=None: ModelFn.apply(x, weight, bias, activation),
        "causal_conv1d_update": model_update,
    },
    "causal_conv1d.cpp_functions": {
        "causal_conv1d_fwd_function": model_fwd,
        "causal_conv1d_bwd_function": model_bwd,
        "causal_conv1d_update_function": None,
    },
    "causal_conv1d.causal_conv1d_varlen": {"causal_conv1d_varlen_states": model_varlen_states},
    "causal_conv1d_cuda": {"causal_conv1d_fwd": model_fwd, "causal_conv1d_bwd": model_bwd},
    "selective_scan_cuda": {},
}


def release(*lacking, **marks):
    """Within this, the model stands for a release of causal_conv1d that lacks these modules."""
    modules = {name: None if name in lacking else module(name, **contents) for name, contents in MODEL.items()}
    vars(modules["causal_conv1d"]).update(marks)
    return separate_imports(modules)


def with_gradients(function, *inputs, dout):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, dout)


# For (batch, dim, seqlen) = (3, 24, 5): whether channels are innermost, and the stride that reaches 2**32.
AXES = {"batch": (True, {3: 2**31}), "sequence": (True, {5: 2**30}), "channel": (False, {24: 2**28})}
FUSED = ["ops.triton.ssd_combined", "ops.selective_scan_interface"]
MODULES = ["modules.mamba2", "modules.mamba2_simple", "modules.mamba_simple", "modules.mha"]


def place(t, axis):
    channel_last, strides = AXES[axis]
    return spread(t.transpose(1, 2), strides).transpose(1, 2) if channel_last else spread(t, strides)


def fused(caller):
    """The forward and backward functions that this module's fused path calls."""
    return load(caller).causal_conv1d_fwd_function, load(caller).causal_conv1d_bwd_function


@pytest.mark.parametrize(
    "lacking",
    [
        pytest.param(["causal_conv1d.cpp_functions", "causal_conv1d.causal_conv1d_varlen"], id="1.2"),
        pytest.param(["causal_conv1d.cpp_functions"], id="1.4"),
        pytest.param(["causal_conv1d_cuda"], id="1.5.1"),
    ],
)
def test_every_release_is_called_and_guarded(interpreter, lacking):
    x, weight = integers(3, 24, 5), integers(24, 4)
    with release(*lacking), mock.patch.dict(globals(), write=mock.Mock(wraps=write)):
        out = load("modules.mamba2").causal_conv1d_fn(place(x, "batch"), weight)
        write.reset_mock()
        fused_out = fused(FUSED[0])[0](place(x, "batch"), weight, None, None, None, None, False)
        write.assert_called()
    assert_equal([out, fused_out], [conv(x, weight, None, False)] * 2)


def test_a_package_with_64_bit_offsets_gets_the_tensor_itself(interpreter):
    x = place(integers(3, 24, 5), "batch")
    with release("causal_conv1d_cuda", HAS_64BIT_OFFSETS=True), mock.patch.dict(globals(), read=mock.Mock(wraps=read)):
        fused(FUSED[0])[0](x, integers(24, 5), None, None, None, None, False)
        assert read.call_args.args[0] is x


@pytest.mark.usefixtures("interpreter")
class TestOnModel:
    @pytest.fixture(scope="class", autouse=True)
    def on_model(self):
        with release():
            with contextlib.suppress(ImportError):  # Sixteen channels a piece, so that the last piece is a short one
                load("ops.conv1d_guard").PIECE_NUMEL = 240
            yield

    @pytest.mark.parametrize(
        "caller, axis, far",
        [
            *[(caller, "batch", "x") for caller in FUSED[1:] + MODULES],
            *[(FUSED[0], axis, far) for axis in AXES for far in ("x", "dout")],
        ],
    )
    def test_causal_conv1d_fn(self, caller, axis, far):
        x, dout, weight, bias = integers(3, 24, 5), integers(3, 24, 5), integers(24, 4), integers(24)
        expected = with_gradients(lambda *t: conv(*t, False), x, weight, bias, dout=dout)
        x, dout = (place(x, axis), dout) if far == "x" else (x, place(dout, axis))
        got = with_gradients(load(caller).causal_conv1d_fn, x, weight, bias, dout=dout)
        assert_equal(got, expected)

    @pytest.mark.parametrize("axis", AXES)
    @pytest.mark.parametrize("caller", FUSED)
    def test_functions_of_the_fused_paths(self, caller, axis):
        x, dout, weight = integers(3, 24, 5), integers(3, 24, 5), integers(24, 4)
        forward, backward = fused(caller)
        out = forward(place(x, axis), weight, None, None, None, None, False)
        dx = place(torch.zeros_like(x), axis)
        _, dweight, *_ = backward(x, weight, None, dout, None, None, None, dx, False, False)
        expected = with_gradients(lambda *t: conv(*t, None, False), x, weight, dout=dout)
        assert_equal((out, dx, dweight), expected)

    def test_fused_layer_convolves_the_right_rows(self, monkeypatch):
        """The scan's kernels have their own tests, so stop where the fused layer hands over to them."""
        ssd_combined, seen = load("ops.triton.ssd_combined"), []

        def scan(x, *args, **kwargs):
            seen.append(x)
            return x, None, None, None, None, None

        monkeypatch.setattr(ssd_combined, "_mamba_chunk_scan_combined_fwd", scan)
        zxbcdt, weight, heads = spread(integers(3, 5, 56), {3: 2**31}), integers(32, 4), torch.ones(8)
        ssd_combined.mamba_split_conv1d_scan_combined(
            zxbcdt, weight, None, heads, heads, heads, 32, activation=None, headdim=2
        )
        expected = conv(zxbcdt[..., 16:32].transpose(1, 2), weight[:16], None, False).transpose(1, 2)
        assert torch.equal(seen[0].flatten(2), expected)

    @pytest.mark.filterwarnings("ignore:causal_conv1d cannot")
    @pytest.mark.parametrize("caller", ["modules.mamba2", "modules.mamba_simple", "modules.mha"])
    def test_update(self, caller):
        x, state, weight, bias = integers(3, 24), integers(3, 24, 4), integers(24, 4), integers(24)
        far_x, far_state = spread(x, {3: 2**31}), spread(state, {3: 2**31})
        out = load(caller).causal_conv1d_update(far_x, far_state, weight, bias)
        assert_equal((out, far_state), (model_update(x, state, weight, bias), state))

    def test_varlen_states_of_far_rows(self):
        x, cu_seqlens = integers(9, 8), torch.tensor([0, 4, 9], dtype=torch.int32)
        states = load("modules.mamba2").causal_conv1d_varlen_states(spread(x, {9: 2**28}), cu_seqlens, state_len=4)
        assert torch.equal(states, torch.stack([x[:4].T, x[5:].T]))

    def test_varlen_states_of_many_sequences(self):
        x, cu_seqlens = integers(65537, 1), torch.arange(65538, dtype=torch.int32)
        assert torch.equal(load("modules.mamba2").causal_conv1d_varlen_states(x, cu_seqlens, state_len=1), x[..., None])

    @pytest.mark.filterwarnings("ignore:causal_conv1d cannot")
    @pytest.mark.parametrize("batch, seqlen, packed", [(2**10, 2**20, False), (1, 2**22, True)])
    def test_what_no_piece_makes_fit_goes_to_pytorch(self, monkeypatch, batch, seqlen, packed):
        x = torch.empty(batch, seqlen, 24, device="meta").transpose(1, 2)
        seq_idx = torch.empty(batch, seqlen, dtype=torch.int32, device="meta") if packed else None
        monkeypatch.setitem(globals(), "wrapped_offsets", lambda t: pytest.fail("reached causal_conv1d"))
        assert fused(FUSED[0])[0](x, x.new_empty(24, 4), None, seq_idx, None, None, False).shape == x.shape


@pytest.mark.parametrize(
    "batch, seqlen, width", [(1, 122462, 35072), (1, 122497, 35072), (4, 40960, 35072), (1, 2**22, 64)]
)
def test_gpu_last_tokens(batch, seqlen, width):
    """Channels of Nemotron 3 Ultra's projection, and a sequence too long for the grid of the channel-last kernel."""
    reserve(22 if width > 64 else 6)
    pytest.importorskip("causal_conv1d")
    causal_conv1d_fn = load("modules.mamba2").causal_conv1d_fn

    options = {"dtype": torch.bfloat16, "device": "cuda"}
    x = integers(batch, seqlen, width, **options)[..., -4096:].transpose(1, 2)
    weight, bias = integers(x.shape[1], 4, device="cuda"), integers(x.shape[1], device="cuda")
    dout = torch.zeros_like(x)
    dout[-1:, :, -60:] = integers(x.shape[1], 60, **options)
    out, dx, dweight, dbias = with_gradients(causal_conv1d_fn, x, weight, bias, dout=dout)
    alone = with_gradients(
        lambda *t: conv(*t, False), x[-1:, :, -64:].float(), weight, bias, dout=dout[-1:, :, -64:].float()
    )
    got = out[-1:, :, -60:].float(), dx[-1:, :, -64:].float(), dweight, dbias
    assert_equal(got, (alone[0][..., -60:], *alone[1:]))
