"""use_pieces on transformers' nine families."""

import copy

import pytest
import torch
from long_draws import assert_same, remembering, results, running
from transformers_testing import enable_checkpoints, families, logits, long_test, mixer_of, tiny_model

from mamba_ssm.long_context import use_pieces

MARKS = {
    "packed": {"position_ids": [[0, 1, 2, 3, 4, 5, 0, 1, 0, 1, 2], list(range(11))]},
    "padded": {"attention_mask": [[0] * 5 + [1] * 6, [1] * 8 + [0] * 3]},
    "padded at the end": {"attention_mask": [[1] * 11, [1] * 6 + [0] * 5]},
}


@pytest.fixture(autouse=True)
def scans_in_pytorch(device):
    torch.manual_seed(0)
    with running(kernels=False):
        yield


def assert_same_in_pieces(whole, device, marks, prepare=lambda model: None):
    """What a model gives for padding at the end of a row differs between its own paths too."""
    model, ids, seen = use_pieces(copy.deepcopy(whole), 8), torch.randint(1, 32, (2, 11), device=device), []
    prepare(model)
    mixer_of(model).in_proj.register_forward_hook(lambda _, __, out: seen.append(out[..., 0].numel() // 2))
    marks = {name: torch.tensor(values, device=device) for name, values in marks.items()}
    dout = torch.randn(2, 11, 32, device=device)
    before_the_end = marks.get("attention_mask", ids > 0).flip(1).cummax(1).values.flip(1)[..., None]
    got, expected = (results(m, ids, logits(m, ids, **marks) * before_the_end, dout) for m in (model, whole))
    assert_same(got, expected, 1e-3 if device == "cpu" else 3e-2)
    assert max(seen) == 4
    return seen


@pytest.mark.parametrize("marks", ["packed", "padded", pytest.param("padded at the end", marks=long_test)])
@families("Mamba2", "Jamba", "FalconH1")
def test_training(device, family, marks):
    whole = remembering(tiny_model(family, device))
    assert_same_in_pieces(whole, device, MARKS[marks], enable_checkpoints)


@pytest.mark.parametrize("reentrant", [False, True])
@families("Mamba2")
def test_checkpoints_add_a_pass_only_before_an_mlp(device, family, reentrant):
    whole = remembering(tiny_model(family, device))
    seen = assert_same_in_pieces(whole, device, {}, lambda model: enable_checkpoints(model, use_reentrant=reentrant))
    assert sum(seen) <= 11 * (2 if family in ("Mamba", "Mamba2", "FalconMamba", "NemotronH") else 3)


@families("Mamba2")
def test_lora(device, family):
    peft = pytest.importorskip("peft")
    whole = remembering(tiny_model(family, device))
    targets = (
        ["in_proj"] + ["x_proj", "dt_proj"] * hasattr(mixer_of(whole), "x_proj") + ["out_proj"] * (family == "Bamba")
    )
    whole = peft.get_peft_model(whole, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    assert_same_in_pieces(whole, device, MARKS["packed"])


@families("Mamba")
@torch.no_grad()
def test_generating_after_a_long_prompt(device, family):
    whole, ids, seen = remembering(tiny_model(family, device)).eval(), torch.randint(1, 32, (2, 13), device=device), []
    model, mask = use_pieces(copy.deepcopy(whole), 6), torch.ones_like(ids)
    mixer_of(model).in_proj.register_forward_hook(lambda _, __, out: seen.append(out[..., 0].numel() // 2))
    mask[0, :2] = 0
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (dict(enumerate(m.generate(ids, attention_mask=mask, **options).logits)) for m in (model, whole))
    assert_same(got, expected, 1e-3 if device == "cpu" else 3e-2)
    assert max(seen) == 6 and seen[-1] == 1
