"""Which tokens sample() draws with min_p."""

import pytest
import torch
from helpers.importing import load

PROBABILITIES = torch.tensor([0.04, 0.1, 0.16, 0.3, 0.4])


@pytest.mark.parametrize(
    "options, drawn",
    [
        ({"min_p": 0.2}, {1, 2, 3, 4}),
        ({"min_p": 1.0}, {4}),
        ({"min_p": 0.5, "top_k": 4}, {3, 4}),
        ({"min_p": 0.2, "top_p": 0.6}, {3, 4}),
        ({"min_p": 0.2, "temperature": 0.5}, {3, 4}),
    ],
    ids=str,
)
def test_tokens_drawn(options, drawn):
    torch.manual_seed(0)
    logits = PROBABILITIES.log() + 10 * torch.randn(500, 1)  # Adding to a row's logits changes no probability
    tokens = load("utils.generation").sample(logits, **{"top_k": 0} | options)
    assert set(tokens.tolist()) == drawn
