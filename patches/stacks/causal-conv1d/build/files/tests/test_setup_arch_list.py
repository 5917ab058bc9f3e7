"""Building the extension for the architectures that are asked for."""

from configure import configure


def test_arch_list_is_left_to_torch():
    flags = configure("cuda", "9.0").stdout
    assert "--use_fast_math" in flags and "arch=" not in flags


def test_default_architectures_are_kept():
    assert "arch=compute_90,code=sm_90" in configure("cuda", "").stdout
