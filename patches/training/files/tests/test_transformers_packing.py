"""Each document of a packed batch gives what it gives alone, however it is marked."""

import pytest
import torch
import torch.nn.functional as F
from transformers_testing import (
    assert_near,
    assert_same_training,
    enable_checkpoints,
    families,
    logits,
    long_test,
    mixer_of,
    tiny_model,
    transformers,
)

pytestmark = pytest.mark.usefixtures("smallest_config")
FIRST, SECOND = [3, 4, 5, 6, 7], [20, 21, 22]
MARKS = {
    "position_ids": [[0, 1, 2, 3, 4, 0, 1, 2]],
    "seq_idx": [[0, 0, 0, 0, 0, 1, 1, 1]],
    "cu_seqlens": [0, 5, 8],
    "cu_seq_lens_q": [0, 5, 8, 8],
}


def packed(model, mark="position_ids", **arguments):
    marks = {mark: torch.tensor(MARKS[mark], device=model.device, dtype=torch.int32)}
    return model(input_ids=torch.tensor([FIRST + SECOND], device=model.device), **marks, **arguments).logits[:, 5:]


def alone(model, document=SECOND):
    return logits(model, torch.tensor([document], device=model.device))


@families("Jamba", "FalconH1")
def test_the_default_collator_under_gradient_checkpointing(device, family):
    """Another forward pass comes between the packed one and its backward pass, which must not mix them up."""
    model = tiny_model(family, device)
    enable_checkpoints(model, use_reentrant=False)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": FIRST}, {"input_ids": SECOND}])
    got = model(**{name: tensor.to(device) for name, tensor in batch.items()}).logits[:, 5:]
    assert_same_training(model, got, alone(model))


@long_test
def test_reentrant_checkpointing(device):
    model = tiny_model("Zamba2", device)  # The family that passes its masks by position
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_same_training(model, packed(model), alone(model))


@families("Mamba")
@torch.no_grad()
def test_every_mark_in_eval_with_the_default_cache(device, family):
    model = tiny_model(family, device).eval()
    expected = alone(model)
    for mark in MARKS:
        assert_near(packed(model, mark), expected, mark)


@pytest.mark.parametrize("family", ["Mamba", "Bamba"])
@torch.no_grad()
def test_rows_that_are_packed_and_padded(device, family):
    model = tiny_model(family, device)
    tokens = torch.tensor([[0, 0, *SECOND, *FIRST], [*FIRST, 0, *SECOND, 0]], device=device)
    positions = torch.tensor([[1, 1, 0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 0, 0, 1, 2, 0]], device=device)
    got = logits(model, tokens, position_ids=positions, attention_mask=(tokens > 0).long())
    assert_near(torch.stack([got[0, 2:5], got[1, 6:9]]), alone(model).expand(2, -1, -1))
    assert_near(torch.stack([got[0, 5:], got[1, :5]]), alone(model, FIRST).expand(2, -1, -1))


@pytest.mark.parametrize("family", ["Mamba", "Mamba2"])
@torch.no_grad()
def test_through_peft_which_calls_forward_itself(device, family):
    peft = pytest.importorskip("peft", exc_type=ImportError)
    config = peft.LoraConfig(r=2, target_modules=["in_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny_model(family, device), config).train()
    assert_near(packed(model), alone(model))


@pytest.mark.parametrize("family, mark", [("Mamba", "position_ids"), ("Jamba", "seq_idx")])
def test_trainer_keeps_a_datasets_marks(device, tmp_path, family, mark):
    pytest.importorskip("accelerate", exc_type=ImportError)
    pytest.importorskip("transformers.trainer", exc_type=ImportError)
    model, rows = tiny_model(family, device), [{"input_ids": FIRST + SECOND, mark: MARKS[mark][0]}]
    options = transformers.TrainingArguments(str(tmp_path), use_cpu=device == "cpu", report_to=[])
    got = transformers.Trainer(model, options).predict(rows).predictions
    assert_near(torch.as_tensor(got, device=device)[:, 5:], alone(model))


@torch.no_grad()
def test_a_mixer_whose_class_changes_for_the_call(device, monkeypatch):
    """As with PEFT's target_parameters."""
    from mamba_ssm.transformers_hooks import packed_mask

    monkeypatch.setattr(packed_mask, "received_by", set())
    model, parametrize = tiny_model("Mamba", device), torch.nn.utils.parametrize
    expected, mixer = alone(model), mixer_of(model)
    parametrize.register_parametrization(mixer, "D", torch.nn.Identity())
    mixer.register_forward_hook(lambda *_: (parametrize.remove_parametrizations(mixer, "D"), None)[1])
    assert_near(packed(model), expected)


@pytest.mark.parametrize("family", ["Mamba", "Jamba", "FalconH1", "GraniteMoeHybrid"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_with_an_adapter_on_the_gpu(family, autocast):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model = tiny_model(family, "cuda").to(torch.float32 if autocast else torch.bfloat16)
    mixer_of(model).out_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        got, expected = packed(model).float(), alone(model).float()
    got.sum().backward()
    assert (got - expected).norm() < 0.05 * expected.norm()
    assert all(weight.grad.isfinite().all() for weight in mixer_of(model).parameters())


@torch.no_grad()
def test_a_hooked_convolution_with_and_without_packing(device):
    model = tiny_model("Bamba", device)
    mixer_of(model).conv1d.register_forward_hook(lambda module, inputs, output: output.tanh())
    assert_near(packed(model), logits(model, torch.tensor([SECOND], device=device), use_cache=None))


@pytest.mark.parametrize("family", ["Mamba", "Mamba2"])
def test_without_kernels(monkeypatch, family):
    from mamba_ssm.utils import stages

    monkeypatch.setattr(stages, "_INTERPRETED", False)
    model = tiny_model(family, "cpu", **({"n_groups": 2} if family == "Mamba2" else {}))
    mixer_of(model).conv1d.register_forward_hook(lambda *_: None)  # So that transformers calls no kernel either
    assert_same_training(model, packed(model), alone(model))


def attention_by_lengths(module, query, key, value, attention_mask, cu_seq_lens_q=None, scaling=None, **_):
    """Takes documents as flash attention does."""
    assert attention_mask is None
    lengths = [query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.diff().tolist()
    parts = zip(*(t.split(lengths, dim=2) for t in (query, key, value)))
    out = torch.cat([F.scaled_dot_product_attention(*part, is_causal=True, scale=scaling) for part in parts], dim=2)
    return out.transpose(1, 2), None


@pytest.mark.parametrize("implementation", ["eager", "like_flash"])
@torch.no_grad()
def test_other_kinds_of_attention(device, implementation):
    transformers.AttentionInterface.register("like_flash", attention_by_lengths)
    model = tiny_model("GraniteMoeHybrid", device)
    expected = alone(model)
    model.config._attn_implementation = implementation
    assert_near(packed(model, "seq_idx"), expected)


def test_what_cannot_be_made_right_names_the_cure(device):
    model = tiny_model("Bamba", device).eval()
    with pytest.raises(ValueError, match="use_cache=False"):
        packed(model, use_cache=True)
    with pytest.raises(ValueError, match="must rise from 0 to the number of tokens in the batch, 8"):
        packed(model, cu_seqlens=torch.tensor([0, 5, 9]))
    with pytest.raises(ValueError, match="one value for each token"):
        packed(model, seq_idx=torch.zeros(1, 7))


@torch.no_grad()
def test_a_release_that_loses_the_documents_is_refused(device, monkeypatch):
    from mamba_ssm.transformers_hooks import packed_mask

    monkeypatch.setattr(packed_mask, "received_by", set())
    model = tiny_model("Mamba2", device)
    mixer_of(model).register_forward_pre_hook(lambda _, args, kwargs: (args, {}), with_kwargs=True)
    with pytest.raises(NotImplementedError, match="row of its own"):
        packed(model)


@pytest.mark.parametrize("family", ["Mamba", "Bamba"])
def test_generation_from_left_padding_is_not_taken_for_packing(device, family):
    model, tokens = tiny_model(family, device).eval(), torch.tensor([[0, 0, *SECOND], FIRST], device=device)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(tokens, attention_mask=(tokens > 0).long(), **options)
    assert_near(made.logits[0][:1], alone(model)[:, -1])


@long_test
@pytest.mark.parametrize("family", ["Mamba2", "Bamba"])
def test_one_compiled_graph_with_checkpointing(device, family):
    if "create_recurrent_attention_mask" not in vars(transformers.masking_utils):
        pytest.skip("this release of transformers does not compile as one graph")
    model = tiny_model(family, device)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = alone(model)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same_training(model, packed(model, use_cache=False), expected)


@long_test
def test_fsdp2_with_a_submodule_sharded_by_itself(device, tmp_path):
    from torch.distributed.fsdp import fully_shard

    model = tiny_model("Bamba", device)
    expected = alone(model)
    expected.square().sum().backward()
    gradient, mixer = mixer_of(model).out_proj.weight.grad, mixer_of(model)
    model.zero_grad()
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh(device, (1,))
        for module in (mixer.out_proj, mixer.conv1d, *model.model.layers, model):
            fully_shard(module, mesh=mesh)
        got = packed(model)
        got.square().sum().backward()
        assert_near(got, expected)
        assert_near(mixer.out_proj.weight.grad.full_tensor(), gradient)
    finally:
        torch.distributed.destroy_process_group()


def test_trl_packs_documents_and_trains_adapters_as_on_each_alone(device, tmp_path):
    trl, peft, datasets = (pytest.importorskip(name, exc_type=ImportError) for name in ("trl", "peft", "datasets"))
    options = {"packing": True, "max_length": 8, "pad_to_multiple_of": None, "max_steps": 1, "max_grad_norm": 0}
    options.update(optim="sgd", learning_rate=1, bf16=False, use_cpu=device == "cpu", save_strategy="no")
    trainer = trl.SFTTrainer(
        tiny_model("GraniteMoeHybrid", device),
        trl.SFTConfig(str(tmp_path), **options),
        train_dataset=datasets.Dataset.from_dict({"input_ids": [FIRST, SECOND]}),
        processing_class=transformers.ByT5Tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules=["in_proj", "out_proj"], init_lora_weights=False),
    )
    model = trainer.model.eval()
    predictions = torch.cat([alone(model, document)[0, :-1] for document in (FIRST, SECOND)])
    loss = F.cross_entropy(predictions, torch.tensor(FIRST[1:] + SECOND[1:], device=device))
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    before, gradients = [weight.detach().clone() for weight in adapters], torch.autograd.grad(loss, adapters)

    assert_near(loss.new_tensor(trainer.train().training_loss), loss)
    for old, new, gradient in zip(before, adapters, gradients):
        assert_near(old - new, gradient)
