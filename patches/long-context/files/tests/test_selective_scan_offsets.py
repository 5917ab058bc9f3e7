"""Mamba-1's CUDA scan past 32-bit offsets, and past 65,535 channels.

The extension is compiled from this tree's csrc, for bfloat16 and one block size only, which takes about a minute.
"""

import hashlib
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT
from helpers.gpu_memory import reserve

CSRC = ROOT / "csrc" / "selective_scan"

LAUNCHER = """
#include "selective_scan_{way}_kernel.cuh"
#define DEFINE(input_t, weight_t) \
    template<> void selective_scan_{way}_cuda<input_t, weight_t>({params} &params, cudaStream_t stream)
DEFINE(at::BFloat16, float) {{ selective_scan_{way}_launch<128, 16, at::BFloat16, float>(params, stream); }}
DEFINE(at::BFloat16, complex_t) {{}}
DEFINE(at::Half, float) {{}}
DEFINE(at::Half, complex_t) {{}}
DEFINE(float, float) {{}}
DEFINE(float, complex_t) {{}}
"""
NVCC_FLAGS = [
    "-O3",
    "--use_fast_math",
    "--expt-extended-lambda",
    "-U__CUDA_NO_HALF_OPERATORS__",
    "-U__CUDA_NO_HALF_CONVERSIONS__",
    "-U__CUDA_NO_BFLOAT16_CONVERSIONS__",
]


def build():
    from torch.utils.cpp_extension import load

    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(CSRC.iterdir()))).hexdigest()
    folder = Path(tempfile.gettempdir(), f"selective_scan_{digest[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    sources = [CSRC / "selective_scan.cpp"]
    for way, params in [("fwd", "SSMParamsBase"), ("bwd", "SSMParamsBwd")]:
        sources.append(folder / f"{way}.cu")
        launcher = LAUNCHER.format(way=way, params=params)
        if not sources[-1].exists() or sources[-1].read_text() != launcher:
            sources[-1].write_text(launcher)
    return load(
        "selective_scan_under_test",
        [str(path) for path in sources],
        extra_cuda_cflags=NVCC_FLAGS,
        extra_include_paths=[str(CSRC)],
        build_directory=str(folder),
    )


@pytest.fixture(scope="module")
def scan():
    from torch.utils.cpp_extension import CUDA_HOME

    if not torch.cuda.is_available() or CUDA_HOME is None:
        pytest.skip("needs a GPU and nvcc")
    return build()


def inputs(batch, dim, seqlen, dstate):
    """u, delta, A, B, C. B and C do not vary in time, so no atomics reach du and ddelta."""
    torch.manual_seed(0)
    u, delta = torch.rand(2, batch, dim, seqlen, device="cuda", dtype=torch.bfloat16)
    A, B, C = torch.rand(3, dim, dstate, device="cuda")
    return u, delta, -0.01 * A, B, C


def forward(scan, u, delta, A, B, C):
    """The output, and the state at the end of each chunk of 2,048 tokens."""
    return scan.fwd(u, delta, A, B, C, None, None, None, False)


def backward(scan, u, delta, A, B, C, states):
    """du and ddelta, for dout = u."""
    return scan.bwd(u, delta, A, B, C, None, None, None, u, states, None, None, False, False)[:2]


def assert_last_row_equal(results, alone):
    for result, expected in zip(results, alone):
        assert expected.abs().sum() > 0 and torch.equal(result[-1:], expected)


@pytest.mark.parametrize("batch", [2048, 2049])  # 2048 * 4096 channels * 256 states = 2**31
def test_gpu_forward_states(scan, batch):
    reserve(18)
    u, delta, *weights = inputs(batch, 4096, 8, 256)
    assert_last_row_equal(forward(scan, u, delta, *weights), forward(scan, u[-1:], delta[-1:], *weights))


def test_gpu_backward_states(scan):
    """The backward pass reads the states only if there is a second chunk: 1024 * 4096 * 2 * 256 = 2**31."""
    reserve(50)
    u, delta, *weights = inputs(1, 4096, 2056, 256)
    _, states = forward(scan, u, delta, *weights)
    all_states = states.new_zeros(1025, *states.shape[1:])
    all_states[-1:] = states
    results = backward(scan, u.expand(1025, -1, -1), delta.expand(1025, -1, -1), *weights, all_states)
    assert_last_row_equal(results, backward(scan, u, delta, *weights, states))


def test_gpu_batch_stride(scan):
    reserve(9)
    u, delta, *weights = inputs(3, 8, 64, 4)
    memory = u.new_zeros(2**32 + u[0].numel())
    spread = memory.as_strided(u.shape, (2**31, 64, 1)).copy_(u)
    out, states = forward(scan, u[-1:], delta[-1:], *weights)
    results = forward(scan, spread, delta, *weights)
    assert_last_row_equal(results, (out, states))
    assert_last_row_equal(
        backward(scan, spread, delta, *weights, results[1]), backward(scan, u[-1:], delta[-1:], *weights, states)
    )


@pytest.mark.parametrize("dim", [65535, 65537])
def test_gpu_many_channels(scan, dim):
    u, delta, *weights = inputs(2, dim, 16, 4)
    out, states = forward(scan, u, delta, *weights)
    results = (out, states, *backward(scan, u, delta, *weights, states))
    for part in [slice(None, 32768), slice(32768, None)]:
        tensors = (u[:, part], delta[:, part], *(weight[part] for weight in weights))
        out, states = forward(scan, *tensors)
        for result, expected in zip(results, (out, states, *backward(scan, *tensors, states))):
            assert torch.equal(result[:, part], expected)


def test_gpu_the_extension_says_that_it_has_the_fix(scan):
    assert scan.HAS_64BIT_OFFSETS
