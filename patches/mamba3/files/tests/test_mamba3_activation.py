"""Weights load under the activation of A that they were trained with, or not in silence."""

import io
import warnings

import pytest
import torch
from mamba3_testing import ACTIVATIONS_OF_A, assert_close, exact, layer_output, small_layer, tokens

pytest_plugins = ["mamba3_testing"]


@pytest.mark.parametrize("name", ACTIVATIONS_OF_A)
@torch.no_grad()
def test_a_layer_follows_its_weights(mamba3_kernels, name):
    trained, layer, u, file = (
        small_layer(A_activation=name, dt_min=0.5, dt_max=0.6),
        small_layer(),
        tokens(1, 6),
        io.BytesIO(),
    )
    torch.save(trained.state_dict(), file)
    file.seek(0)
    layer.load_state_dict(torch.load(file, weights_only=True))
    assert_close(layer(u), layer_output(exact(layer), exact(u), name))
    assert layer.state_dict().keys() == dict(layer.named_parameters()).keys()


def test_weights_of_the_other_kind_are_refused():
    with pytest.raises(ValueError, match="saved with A_activation='heavy_tail'"):
        small_layer(A_activation="softplus").load_state_dict(small_layer(A_activation="heavy_tail").state_dict())


def test_weights_that_say_nothing_get_a_warning_unless_the_layer_was_told():
    weights = dict(small_layer().state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        small_layer(A_activation="softplus").load_state_dict(weights)
    with pytest.warns(UserWarning, match="do not say which activation"):
        small_layer().load_state_dict(weights)
