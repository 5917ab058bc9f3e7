"""Every way to mark documents gives the same starts."""

import random

import pytest
import torch
from helpers.importing import load


@pytest.mark.parametrize("seed", range(20))
def test_drawn_rows_with_padding_anywhere(seed):
    draw = random.Random(seed)
    real = torch.tensor([[draw.random() < 0.7 for _ in range(12)] for _ in range(2)])
    seq_idx, position_ids = torch.randint(0, 9, (2, 2, 12))  # Padding keeps these, which mean nothing.
    expected, lengths = torch.zeros_like(real), []
    for row in range(2):
        for count, place in enumerate(real[row].nonzero()[:, 0]):
            if count == 0 or draw.random() < 0.3:
                expected[row, place] = count > 0
                lengths.append(0)
            seq_idx[row, place], position_ids[row, place] = len(lengths) % 2, 2 + lengths[-1]
            lengths[-1] += 1
    marks = {"seq_idx": seq_idx, "position_ids": position_ids, "cu_seqlens": torch.tensor([0, *lengths]).cumsum(0)}
    for name, mark in marks.items():
        assert torch.equal(load("utils.documents").document_starts(real, **{name: mark}), expected), name


@pytest.mark.parametrize("cu_seqlens", [[1, 8], [0, 9], [0, 5, 3, 8], [0, 4], [[0, 8]]])
def test_cu_seqlens_that_does_not_fit_the_batch(cu_seqlens):
    with pytest.raises(ValueError, match="cu_seqlens"):
        load("utils.documents").document_starts(torch.ones(2, 4, dtype=torch.bool), cu_seqlens=torch.tensor(cu_seqlens))
