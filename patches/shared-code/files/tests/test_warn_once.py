"""Each text is given once, whether or not the call is compiled."""

import warnings

import torch
from helpers.importing import load, separate_imports


def test_each_text_once_and_in_one_graph():
    with separate_imports({}), warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        warn_once = load("utils.warn_once").warn_once

        def double(x):
            warn_once("traced")
            return 2 * x

        for function in torch.compile(double, fullgraph=True, backend="eager"), double:
            assert function(torch.ones(1)) == 2
            warn_once("eager")
    texts = [str(warning.message) for warning in said]
    assert (texts.count("traced"), texts.count("eager")) == (1, 1)
