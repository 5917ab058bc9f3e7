"""mamba_chunk_scan_combined compiles as one graph, and gives the outputs and gradients of eager mode."""

import inspect

import pytest
import torch
import torch._dynamo
from helpers import INTERPRET
from helpers.gpu_memory import reserve
from helpers.importing import load

ssd_combined = load("ops.triton.ssd_combined")

pytestmark = [pytest.mark.usefixtures("smallest_config"), pytest.mark.usefixtures("importable")]


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch._dynamo.reset()


HEADS, HEADDIM, DSTATE, CHUNK = (1, 16, 16, 32) if INTERPRET else (16, 64, 64, 128)
WIDTHS = [HEADS * HEADDIM, HEADS * HEADDIM, DSTATE, DSTATE, HEADS]


def inputs(batch, seqlen, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    zxbcdt = torch.randn(batch, seqlen, sum(WIDTHS), device=device, dtype=dtype)
    A, D, dt_bias = [-torch.rand(HEADS, device=device) for _ in range(3)]
    initial_states = torch.randn(batch, HEADS, HEADDIM, DSTATE, device=device)
    return [t.requires_grad_() for t in (zxbcdt, A, D, dt_bias, initial_states)]


def split(zxbcdt):
    z, x, B, C, dt = zxbcdt.split(WIDTHS, dim=-1)
    return z.unflatten(-1, (HEADS, HEADDIM)), x.unflatten(-1, (HEADS, HEADDIM)), B.unsqueeze(2), C.unsqueeze(2), dt


def plain(zxbcdt, A, *unused):
    _, x, B, C, dt = split(zxbcdt)
    return (ssd_combined.mamba_chunk_scan_combined(x, dt.abs(), A, B, C, CHUNK),)


def every_option(zxbcdt, A, D, dt_bias, initial_states):
    z, x, B, C, dt = split(zxbcdt)
    seq_idx = (torch.arange(x.shape[1], device=x.device) >= 20).int().repeat(x.shape[0], 1)
    return ssd_combined.mamba_chunk_scan_combined(
        x,
        dt,
        A,
        B,
        C,
        CHUNK,
        D=D,
        z=z,
        dt_bias=dt_bias,
        initial_states=initial_states,
        seq_idx=seq_idx,
        dt_softplus=True,
        dt_limit=(0.01, 2.0),
        return_final_states=True,
    )


def results(function, tensors):
    outputs = function(*tensors)
    torch.manual_seed(1)
    return outputs, torch.autograd.grad(outputs, tensors, [torch.randn_like(t) for t in outputs], allow_unused=True)


def test_compiled_first(interpreter):
    compiled = results(torch.compile(every_option, fullgraph=True, backend="aot_eager"), inputs(1, 40))
    torch.testing.assert_close(compiled, results(every_option, inputs(1, 40)), rtol=0, atol=0)


def test_compiled_after_eager_at_another_shape(interpreter):
    expected = results(plain, inputs(1, 40))
    results(plain, inputs(1, 8))
    compiled = results(torch.compile(plain, fullgraph=True, backend="aot_eager"), inputs(1, 40))
    torch.testing.assert_close(compiled, expected, rtol=0, atol=0)


@torch.no_grad()
def test_varlen_states(interpreter):
    def prefill(zxbcdt, A, cu_seqlens):
        _, x, B, C, dt = split(zxbcdt)
        return ssd_combined.mamba_chunk_scan_combined(
            x, dt.abs(), A, B, C, CHUNK, cu_seqlens=cu_seqlens, return_varlen_states=True
        )

    tensors = (*inputs(1, 24)[:2], torch.tensor([0, 10, 24], dtype=torch.int32))
    compiled = torch.compile(prefill, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), prefill(*tensors), rtol=0, atol=0)


def test_every_argument_reaches_the_kernels(interpreter):
    """The custom ops must keep up with their functions: an argument that they drop is silently lost."""
    takes_state_dtype = "state_dtype" in inspect.signature(ssd_combined.mamba_chunk_scan_combined).parameters
    options = {"state_dtype": torch.float16} if takes_state_dtype else {}

    def scan(zxbcdt, A, *unused):
        _, x, B, C, dt = split(zxbcdt)
        return (ssd_combined.mamba_chunk_scan_combined(x, dt.abs(), A, B, C, 16, **options),)

    compiled = results(torch.compile(scan, fullgraph=True, backend="aot_eager"), inputs(1, 20))
    torch.testing.assert_close(compiled, results(scan, inputs(1, 20)), rtol=0, atol=0)
    for way in "fwd", "bwd":
        eager = inspect.signature(getattr(ssd_combined, "_mamba_chunk_scan_combined_" + way)).parameters
        traced = inspect.signature(getattr(load("ops.triton.ssd_custom_ops"), "scan_" + way)).parameters
        untyped = [one.replace(annotation=one.empty) for one in traced.values()]
        assert untyped[: len(eager)] == list(eager.values())


@pytest.mark.parametrize("with_options", [False, True])
def test_opcheck(device, with_options):
    seqlen = 8 if INTERPRET else 300
    zxbcdt, A, *optional = [t.detach() for t in inputs(1, seqlen, device)]
    z, x, B, C, dt = split(zxbcdt)
    seq_idx = torch.zeros(1, seqlen, dtype=torch.int32, device=device)
    cu_seqlens = torch.tensor([0, seqlen], dtype=torch.int32, device=device)
    D, dt_bias, states, z, seq_idx, cu_seqlens = [
        t if with_options else None for t in (*optional, z, seq_idx, cu_seqlens)
    ]
    grads = [t if t is None else torch.zeros_like(t) for t in (x, dt, B, C, z)]
    dt_options = True, 0.0, 2.0
    torch.library.opcheck(
        torch.ops.mamba_ssm.chunk_scan_combined_fwd,
        (x, dt, A, B, C, CHUNK, D, z, dt_bias, states, seq_idx, cu_seqlens, *dt_options, None),
    )
    torch.library.opcheck(
        torch.ops.mamba_ssm.chunk_scan_combined_bwd,
        (
            x.cos(),
            x,
            dt,
            A,
            B,
            C,
            x.sin(),
            CHUNK,
            D,
            z,
            dt_bias,
            states,
            states,
            seq_idx,
            *dt_options,
            *grads,
            with_options,
            None,
        ),
        **{} if INTERPRET else {"rtol": 1e-3, "atol": 1e-3},
    )  # Atomics add in any order


@pytest.mark.parametrize("function", [plain, every_option])
def test_gpu_inductor(function):
    reserve(1)
    compiled = torch.compile(function, fullgraph=True)
    # Compiled first, then after eager calls at another shape, which also makes the sizes dynamic.
    for batch, seqlen in [(2, 512), (4, 1008)]:
        tensors = inputs(batch, seqlen, "cuda", torch.bfloat16)
        (outputs, grads), (eager_outputs, eager_grads) = results(compiled, tensors), results(function, tensors)
        torch.testing.assert_close(outputs, eager_outputs, rtol=0, atol=0)
        for grad, expected in zip(grads, eager_grads):
            assert (grad is None) == (expected is None)
            if expected is not None:  # Atomics add in any order
                assert (grad - expected).float().norm() <= 1e-4 * expected.float().norm()
