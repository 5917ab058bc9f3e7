"""MambaLMHeadModel with Mamba-3 layers."""

import json

import pytest
import torch
from helpers.importing import load
from mamba3_testing import DEVICE

pytest_plugins = ["mamba3_testing"]

Model = load("models.mixer_seq_simple").MambaLMHeadModel


def small_model(**ssm_cfg):
    ssm_cfg = dict(layer="Mamba3", d_state=16, headdim=16, chunk_size=16, expand=1, **ssm_cfg)
    config = load("models.config_mamba").MambaConfig(d_model=16, n_layer=1, vocab_size=32, ssm_cfg=ssm_cfg)
    return Model(config, device=DEVICE)


def activation(model):
    return model.backbone.layers[0].mixer.A_activation.name


def test_it_trains(mamba3_kernels):
    model, text = small_model(), torch.randint(32, (1, 6), device=DEVICE)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):
        losses.append(torch.nn.functional.cross_entropy(model(text[:, :-1]).logits[0], text[0, 1:]))
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0] and all(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("graphs", [False, True])
def test_it_generates_what_it_scores(mamba3_kernels, monkeypatch, graphs):
    if DEVICE == "cpu":
        if graphs:
            pytest.skip("needs a GPU")
        monkeypatch.setattr(torch.cuda, "Event", lambda **_: None)
    model = small_model()
    for batch in (2, 1):  # The second call has the first one's cache
        prompt = torch.randint(32, (batch, 3), device=DEVICE)
        made = model.generate(prompt, max_length=6, cg=graphs, return_dict_in_generate=True, output_scores=True)
        expected = model(made.sequences[:, :-1].clone()).logits[:, 2:]
        torch.testing.assert_close(
            torch.stack(made.scores, dim=1), expected, rtol=0, atol=0.02 * expected.abs().max().item()
        )


def test_saving_keeps_the_activation_of_a(tmp_path):
    model = small_model()
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["ssm_cfg"].pop("A_activation") == activation(model) == activation(Model.from_pretrained(tmp_path))

    # As upstream saves it
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.save(dict(model.state_dict()), tmp_path / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="does not say which activation"):
        assert activation(Model.from_pretrained(tmp_path)) == "heavy_tail"
    assert activation(Model.from_pretrained(tmp_path, A_activation="softplus")) == "softplus"
