"""Fine-tunes a Mamba hybrid with LoRA on packed documents, through TRL. Needs peft and trl.

    python examples/fine_tune.py [MODEL]

MODEL is a folder or a name on the Hub. Without it, a tiny Granite with random weights learns sums, also on a CPU.
"""

import sys
import tempfile

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

if len(sys.argv) > 1:
    tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
else:
    transformers.set_seed(0)
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    config = transformers.GraniteMoeHybridConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        initializer_range=0.1,
        num_hidden_layers=2,
        layer_types=["mamba", "attention"],
        num_attention_heads=2,
        num_local_experts=0,
        shared_intermediate_size=32,
        mamba_n_heads=4,
        mamba_d_state=16,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)

on_gpu = torch.cuda.is_available()
with tempfile.TemporaryDirectory() as folder:
    trainer = SFTTrainer(
        model,
        SFTConfig(
            folder,
            packing=True,
            max_length=32,
            per_device_train_batch_size=2,
            max_steps=12,
            logging_steps=4,
            learning_rate=1e-2,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            save_strategy="no",
        ),
        train_dataset=Dataset.from_dict({"text": [f"{a}+{b}={a + b}" for a in range(12) for b in range(12)]}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=4, target_modules=["in_proj", "out_proj"]),
    )
    trainer.train()

# LoRA's second matrices begin as zero, and stay so if their module is never called.
moved = [bool(weight.any()) for name, weight in trainer.model.named_parameters() if "lora_B" in name]
print(f"{sum(moved)} of {len(moved)} adapters have trained")
