"""Trains a small Mamba-2 of transformers on rows that are cut across the ranks. Runs on CPUs as it stands.

    torchrun --standalone --nproc-per-node 2 examples/long_sequences.py

A row holds two documents. Each ends by asking for the token that it began with, on another rank. So the loss
falls below that of guessing, 1.39, only if the states cross the ranks.
"""

import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from mamba_ssm.long_context import own_tokens, use_context_parallel, use_pieces

BATCH, KEYS, STEPS = 8, 4, 50
FILLER, QUESTION = KEYS, KEYS + 1

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))
length = 16 * mesh.size()  # Of a document

torch.manual_seed(0)  # The same weights and the same batches on every rank
config = transformers.Mamba2Config(
    vocab_size=8, hidden_size=16, num_hidden_layers=1, num_heads=2, head_dim=16, n_groups=1, state_size=16
)
config.time_step_min, config.time_step_max = 0.01, 0.03  # Slow decays
model = transformers.Mamba2ForCausalLM(config).to(device).train()
use_context_parallel(model, mesh)
use_pieces(model, tokens=32)
for block in model.backbone.layers:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)

for step in range(1, STEPS + 1):
    keys = torch.randint(KEYS, (BATCH, 2))
    tokens, targets = torch.full((BATCH, 2, length), FILLER), torch.full((BATCH, 2, length), -100)
    tokens[..., :8], tokens[..., -1], targets[..., -1] = keys[..., None], QUESTION, keys
    seq_idx = torch.arange(2)[:, None].expand_as(tokens)
    tokens, targets, seq_idx = (own_tokens(t.flatten(1), mesh).to(device) for t in (tokens, targets, seq_idx))

    logits = model(input_ids=tokens, seq_idx=seq_idx).logits
    loss = torch.nn.functional.cross_entropy(logits.mT, targets, reduction="sum") / keys.numel()  # This rank's share
    (loss * mesh.size()).backward()  # The ranks' gradients must be summed, and FSDP takes their mean
    optimizer.step()
    optimizer.zero_grad()

    loss = loss.detach()
    dist.all_reduce(loss)
    if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
        print(f"step {step}: loss {loss:.2f}", flush=True)
dist.destroy_process_group()
os._exit(0)  # The mesh keeps gloo's threads alive, and at times they abort Python while it shuts down
