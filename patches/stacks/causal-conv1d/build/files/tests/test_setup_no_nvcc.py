"""Building the extension on a machine without nvcc."""

from configure import configure


def test_no_nvcc_names_the_way_out():
    run = configure("", "")
    assert run.returncode != 0 and "CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE" in run.stderr.splitlines()[-1]
