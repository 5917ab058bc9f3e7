"""The fast kernels of the gated norm against float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers.closeness import assert_close
from helpers.equality import assert_equal
from helpers.huge_strides import spread
from helpers.importing import load
from helpers.new_memory import fill_new_memory
from launch_testing import watch_compiles

pytestmark = pytest.mark.filterwarnings("error:MAMBA_FAST_SCAN", "error:With Triton")


@pytest.fixture
def norm(monkeypatch, tmp_path):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "1")
    fast = load("ops.triton.layernorm_gated_fast")
    for name in "forward", "backward":  # As in a new process
        old = getattr(fast, name)
        monkeypatch.setattr(fast, name, type(old)(old.function, old.example))
    return load("ops.triton.layernorm_gated")


def both_passes(norm, x, z, weight, dy, group_size):
    """y, y as the backward pass computes it again, dx, dz and the weight's gradient."""
    options = {"z": z, "group_size": group_size, "norm_before_gate": False, "is_rms_norm": True}
    y, mean, rstd = norm._layer_norm_fwd(x, weight, None, 1e-3, **options)
    dx, dweight, _, dz, again = norm._layer_norm_bwd(
        dy, x, weight, None, 1e-3, mean, rstd, recompute_output=True, **options
    )
    return y, again, dx, dz, dweight


def reference(x, z, weight, dy, group_size):
    x, z, weight = (t.double().requires_grad_() for t in (x, z, weight))
    y = F.rms_norm((x * F.silu(z)).unflatten(1, (-1, group_size)), (group_size,), eps=1e-3).flatten(1) * weight
    return y, y, *torch.autograd.grad(y, (x, z, weight), dy.double())


@pytest.mark.parametrize(
    "nrows, group_size, ngroups, padding, served",
    [(70, 24, 3, 8, True), (9, 2560, 1, 0, True), (5, 24, 1, 4, False), (5, 20, 2, 0, False)],
)
def test_right_on_either_path(device, norm, monkeypatch, tmp_path, nrows, group_size, ngroups, padding, served):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled, width = watch_compiles(monkeypatch, device), group_size * ngroups
    x, z, dy = torch.randn(3, nrows, width + padding, device=device).half()[..., :width]
    inputs = x, z, torch.randn(width, device=device), dy, group_size
    fill_new_memory(monkeypatch, float("nan"))
    for found, expected in zip(both_passes(norm, *inputs), reference(*inputs)):
        assert_close(found, expected, 1e-3)
    assert ({"norm_fwd_kernel", "norm_bwd_kernel"} <= set(compiled)) == served


def test_offsets_past_2_to_the_31(interpreter, norm):
    x, z, dy = torch.randn(3, 5, 16)
    far = [spread(t, {5: 2**30}) for t in (x, z, dy)]
    assert_equal(both_passes(norm, *far[:2], x[0], far[2], 8), both_passes(norm, x, z, x[0], dy, 8))
