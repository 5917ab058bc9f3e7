"""A layer under torch.utils.checkpoint."""

from functools import partial

from mamba3_testing import assert_layer_right, small_layer, tokens
from torch.utils.checkpoint import checkpoint

pytest_plugins = ["mamba3_testing"]


def test_not_reentrant(mamba3_kernels):
    assert_layer_right(small_layer(), tokens(1, 5), partial(checkpoint, use_reentrant=False))
