"""cu_seqlens with empty sequences, or that mark only part of the row."""

import pytest
from mamba3_testing import assert_scan_right, scan_inputs

pytest_plugins = ["mamba3_testing"]


def test_unmarked_tokens(mamba3_kernels):
    assert_scan_right(scan_inputs(heads=1, seqlen=9, edges=[2, 6]), final_states=False)


@pytest.mark.parametrize("initial", [False, True])
def test_empty_sequences(mamba3_kernels, initial):
    assert_scan_right(scan_inputs(heads=1, seqlen=9, edges=[0, 0, 4, 4, 9, 9], initial=initial))
