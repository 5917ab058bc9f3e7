"""Comparing results bit for bit."""

import torch


def integers(*shape, **options):
    """Small whole numbers as floats. Their sums are exact, so the order of summing cannot matter."""
    t = torch.empty(shape, **options)
    return t if t.is_meta else t.random_(-2, 3)


def assert_equal(results, expected):
    assert len(results) == len(expected)
    different = [i for i, (a, b) in enumerate(zip(results, expected)) if not (a is b is None or torch.equal(a, b))]
    assert not different, f"results {different} differ"
