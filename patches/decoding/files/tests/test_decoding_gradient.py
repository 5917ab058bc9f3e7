"""A gradient through a decoding step must raise, not count as zero."""

import pytest
import torch
from helpers.closeness import assert_same_gradients


@pytest.mark.parametrize("name, options", [("Mamba", {}), ("Mamba2", {"headdim": 8, "chunk_size": 16})])
def test_only_what_lies_before_the_state_is_refused(code, device, name, options):
    layer = getattr(code, name)(4, d_state=4, device=device, **options)
    u = torch.randn(1, 1, 4, device=device)
    out, _, _ = layer.step(u, *layer.allocate_inference_cache(1, 1))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        torch.autograd.grad(out.sum(), layer.A_log, retain_graph=True, allow_unused=True)
    assert_same_gradients(out, layer(u), [layer.out_proj.weight])
