"""Packed documents in Mamba-1."""

import pytest
import torch
from helpers.closeness import assert_close, assert_same_gradients
from helpers.small_layers import Cache
from mamba1_testing import ROWS, assert_nan_stays_in_its_document, assert_scan_right, documents, scan_inputs


def small_layer(code, device, **options):
    return code.Mamba(8, d_state=4, dt_min=0.1, layer_idx=0, device=device, **options)


@pytest.mark.parametrize("segment_numel", [0, 2**25])
def test_the_scan(code, device, monkeypatch, segment_numel):
    monkeypatch.setattr(code.module("ops.selective_scan_fallback"), "SEGMENT_NUMEL", segment_numel)
    assert_scan_right(code, scan_inputs(device, seqlen=150), seq_idx=documents(device, *ROWS))


def test_a_nan_stays_in_its_document(code, device):
    assert_nan_stays_in_its_document(code, device)


@pytest.mark.parametrize("fused", [True, False])
def test_each_document_comes_out_as_it_does_alone(code, device, fused):
    layer, u = small_layer(code, device, use_fast_path=fused), torch.randn(1, 12, 8, device=device, requires_grad=True)
    packed = layer(u, seq_idx=documents(device, [(-1, 2), (3, 4), (1, 1), (3, 5)]))[:, 2:]
    alone = torch.cat([layer(part) for part in u[:, 2:].split([4, 1, 5], dim=1)], dim=1)
    assert_same_gradients(packed, alone, [u, *layer.parameters()])


@torch.no_grad()
def test_decoding_continues_the_last_document_alone(code, device):
    layer, u, cache = small_layer(code, device), torch.randn(1, 7, 8, device=device), Cache()
    layer(u[:, :6], cache, seq_idx=documents(device, [(0, 5), (1, 1)]))
    cache.seqlen_offset = 6
    assert_close(layer(u[:, 6:], cache), layer(u[:, 5:])[:, 1:])
