"""transformers' mixers compute the same in train() as in eval(), call what is wrapped, and skip padding."""

import copy
import inspect
import os
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from transformers_testing import (
    assert_near,
    assert_same_training,
    families,
    logits,
    long_test,
    mixer_of,
    tiny_model,
    transformers,
)

from mamba_ssm.transformers_hooks.families import wrap_forward

pytestmark = pytest.mark.usefixtures("smallest_config")
PROJECTIONS = ("in_proj", "x_proj", "dt_proj", "out_proj")


def tokens(device):
    return torch.tensor([[3, 9, 4, 12, 7, 5]], device=device)


def doubled(model, names):
    """Hooks that double these submodules' results, and a copy of the model that has their weights doubled instead."""
    merged = copy.deepcopy(model)
    for name in names:
        getattr(mixer_of(model), name).register_forward_hook(lambda module, inputs, output: 2 * output)
        for weight in getattr(mixer_of(merged), name).parameters():
            weight.data *= 2
    return merged


@families("Jamba", "Zamba2")
@torch.no_grad()
def test_every_hooked_submodule_is_called(device, family):
    model = tiny_model(family, device)
    children = [name for name, child in mixer_of(model).named_children() if list(child.parameters())]
    expected = logits(doubled(model, children).eval(), tokens(device))
    assert_near(logits(model, tokens(device)), expected)


@pytest.mark.parametrize(
    "family, name",
    [
        *(("Mamba", name) for name in ("conv1d", *PROJECTIONS[1:])),
        *(("Mamba2", n) for n in ("conv1d", "norm", "out_proj")),
    ],
)
@torch.no_grad()
def test_one_hooked_submodule_is_enough(device, family, name):
    model = tiny_model(family, device)
    expected = logits(doubled(model, [name]).eval(), tokens(device))
    assert_near(logits(model, tokens(device)), expected)


@long_test
@pytest.mark.parametrize("family", ["GraniteMoeHybrid", "Bamba", "Zamba2", "Jamba"])  # PEFT refuses out_proj in others
def test_lora_trains_and_counts_as_it_does_merged(device, family):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(r=2, target_modules=list(PROJECTIONS), init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(family, device), config).train()
    got = logits(model, tokens(device))
    got.square().sum().backward()
    assert [
        name for name, p in model.named_parameters() if p.requires_grad and (p.grad is None or not p.grad.any())
    ] == []
    with torch.no_grad():
        assert_near(got, logits(model.merge_and_unload().eval(), tokens(device)))


@pytest.mark.parametrize("family", ["Mamba", "FalconMamba", "Jamba"])
def test_generation_calls_dt_proj(device, family):
    model = tiny_model(family, device).eval()
    merged = doubled(model, ["dt_proj"])
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (torch.stack(net.generate(tokens(device), **options).logits) for net in (model, merged))
    assert_near(got, expected)


@torch.no_grad()
def test_a_cache_is_refused_only_if_skipping_conv1d_would_matter(device):
    model = tiny_model("Mamba", device).eval()
    expected = logits(model, tokens(device))
    mixer_of(model).conv1d.register_forward_hook(lambda *_: None)
    assert_near(logits(model, tokens(device), use_cache=True), expected)
    doubled(model, ["conv1d"])
    with pytest.raises(ValueError, match="use_cache=False"):
        logits(model, tokens(device), use_cache=True)


@families("FalconMamba", "NemotronH")
def test_left_padding_changes_nothing(device, family):
    model, padded = tiny_model(family, device), F.pad(tokens(device), (3, 1))
    got = logits(model, padded, attention_mask=(padded > 0).long())[:, 3:-1]
    assert_same_training(model, got, logits(model, tokens(device)))


@pytest.mark.parametrize("family", ["Mamba", "Mamba2"])
@torch.no_grad()
def test_padding_gets_no_bias_and_a_reused_mask_is_read_again(device, family):
    model, padded = tiny_model(family, device, use_bias=True), F.pad(tokens(device), (3, 0))
    mask = torch.ones_like(padded)
    logits(model, padded, attention_mask=mask)
    mask[:, :3] = 0
    assert_near(logits(model, padded, attention_mask=mask, use_cache=None)[:, 3:], logits(model, tokens(device)))


@pytest.mark.parametrize("family", ["Mamba", "Mamba2"])
@torch.no_grad()
def test_padding_gets_no_bias_without_kernels(monkeypatch, family):
    monkeypatch.setattr("mamba_ssm.utils.stages._INTERPRETED", False)
    model = tiny_model(family, "cpu", use_bias=True)
    once, twice = (F.pad(tokens("cpu"), (length, 0)) for length in (1, 3))
    assert_near(*(logits(model, row, attention_mask=(row > 0).long())[:, -6:] for row in (once, twice)))


@families("Mamba", "Mamba2")
@torch.no_grad()
def test_a_cpu_runs_no_kernel_and_skips_no_hook(monkeypatch, family):
    """Also where transformers does not look at the device, as transformers_testing.py has it."""
    monkeypatch.setattr("mamba_ssm.utils.stages._INTERPRETED", False)
    model = tiny_model(family, "cpu")
    merged = doubled(model, ["out_proj"]).eval()
    assert_near(logits(model, tokens("cpu")), logits(merged, tokens("cpu")))
    assert merged.generate(tokens("cpu"), max_new_tokens=2, do_sample=False).shape == (1, 8)


@pytest.mark.parametrize(
    "family, options",
    [
        ("FalconH1", {"mamba_rms_norm": True, "mamba_norm_before_gate": True}),
        ("FalconH1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_n_groups": 2}),
        ("Mamba2", {"n_groups": 2}),
        ("Mamba2", {"hidden_act": "gelu"}),
        ("FalconMamba", {"time_step_rank": 4}),
        ("Jamba", {"mamba_dt_rank": 4}),
    ],
    ids=["norm-first", "gate-first", "groups", "gelu", "FalconMamba", "Jamba"],
)
@torch.no_grad()
def test_train_computes_what_eval_does(device, family, options):
    model = tiny_model(family, device, **options)
    if "hidden_act" in options:  # The kernels know only SiLU, so eval() must convolve by the module too.
        mixer_of(model).conv1d.register_forward_hook(lambda *_: None)
    assert_near(logits(model, tokens(device)), logits(model.eval(), tokens(device)))


@pytest.mark.parametrize("family", ["Mamba2", "Bamba", "GraniteMoeHybrid"])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_each_group_is_normalised_by_itself(device, family, use_cache):
    """As the fused kernel does, with which such checkpoints were trained."""
    model, outputs = tiny_model(family, device, **{"n_groups" if family == "Mamba2" else "mamba_n_groups": 2}), []
    norm = mixer_of(model).norm
    norm.register_forward_hook(lambda module, _, out: outputs.append(out / module.weight))
    norm.variance_epsilon = 1e-12
    model.eval()(tokens(device), use_cache=use_cache)
    mean_squares = outputs[0].unflatten(-1, (2, -1)).square().mean(-1)
    assert_near(mean_squares, torch.ones_like(mean_squares))


def test_arguments_are_named_behind_a_decorator_that_hides_them():
    def hiding(function):
        return lambda self, *args, **kwargs: function(self, *args, **kwargs)

    class Mixer:
        @hiding
        def forward(self, hidden_states, cache_params=None, attention_mask=None):
            pass

    wrap_forward(Mixer, lambda own, mixer, **arguments: arguments)
    assert Mixer().forward(1, 2, 3) == {"hidden_states": 1, "cache_params": 2, "attention_mask": 3}
    assert "hidden_states" in inspect.signature(Mixer().forward).parameters


@pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="only transformers 4 has a copy of its own")
def test_falcon_mamba_gets_the_installed_fused_call():
    from transformers.kernels.falcon_mamba import mamba_inner_fn

    assert mamba_inner_fn.__module__ == "mamba_ssm.ops.selective_scan_interface"


@torch.no_grad()
def test_an_ordinary_step_stays_with_transformers(device, monkeypatch):
    from mamba_ssm.utils import stages

    monkeypatch.setattr(stages.Mamba2Stages, "_in_proj", lambda *_: pytest.fail("not transformers' own forward"))
    padded = F.pad(tokens(device), (0, 2))
    assert logits(tiny_model("Bamba", device), padded, attention_mask=padded > 0).isfinite().all()


def test_other_models_and_saved_ones_hold_nothing_of_ours(tmp_path):
    model = tiny_model("Bamba", "cpu")
    llama = transformers.LlamaModel(transformers.LlamaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=8))
    assert not any("mamba_ssm" in type(module).forward.__code__.co_filename for module in llama.modules())
    assert b"mamba_ssm." not in pickle.dumps(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


class Repository:
    """Stands in for the Hub, and counts how often a kernel is fetched from it."""

    fetches = 0

    def load(self):
        self.fetches += 1
        raise FileNotFoundError


@pytest.mark.parametrize("family", ["Mamba", "Bamba"])
def test_loading_and_training_take_no_mamba_kernels_from_the_hub(tmp_path, family):
    kernels, model = pytest.importorskip("kernels"), tiny_model(family, "cpu")
    if not hasattr(mixer_of(model), "_kernel_funcs"):
        pytest.skip("this release of transformers replaces no functions")
    model.save_pretrained(tmp_path)
    hub, names = Repository(), ["causal_conv1d_fn", "selective_scan_fn", "mamba_split_conv1d_scan_combined"]
    with kernels.use_kernel_mapping({name: {"cpu": hub} for name in names}):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
        assert hub.fetches == 0
        kernels.kernelize(loaded, mode=kernels.Mode.TRAINING, use_fallback=kernels.KernelizeFallback.ALL)
        assert hub.fetches == 2  # Who asks for them gets them.


IN_A_NEW_PROCESS = """
import pickle, sys, mamba_ssm
assert "transformers" not in sys.modules
sys.modules.update(dict.fromkeys(sys.argv[1:]))
model = pickle.load(sys.stdin.buffer)
print("transformers_hooks" in type(model.backbone.layers[0].mixer).forward.__code__.co_filename)
"""


@long_test
@pytest.mark.parametrize("switch, wrapped", [("", b"True"), ("0", b"False")])
def test_a_spawned_process_is_served_unless_switched_off(switch, wrapped):
    env, model = {**os.environ, "MAMBA_TRANSFORMERS_HOOKS": switch}, pickle.dumps(tiny_model("Mamba2", "cpu"))
    hidden = [] if sys.modules.get("kernels") else ["kernels"]  # As in this process
    run = subprocess.run(
        [sys.executable, "-c", IN_A_NEW_PROCESS, *hidden], input=model, env=env, cwd=ROOT, capture_output=True
    )
    assert run.stdout.split()[-1:] == [wrapped], run.stderr.decode()
