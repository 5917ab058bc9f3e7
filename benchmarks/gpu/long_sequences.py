"""One layer's training step on long rows: whole, in pieces, and as one rank of several.

    python benchmarks/gpu/long_sequences.py PATCHED_TREE [--stock TREE] [--match REGEX] [--out results.jsonl]

Needs a card with 80 GB, causal-conv1d and transformers 5.
Memory is the peak beyond the input, its output's gradient and the weights.
A rank runs alone, on torch's fake process group: it computes all that a real one does, but only counts its messages.
"""

import argparse
import functools
import gc
import importlib
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from harness import environment, load, matching
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

LOW: dict[str, Any] = {"device": "cuda", "dtype": torch.bfloat16}
LAYERS: dict[str, Callable[[], nn.Module]] = {
    "Ultra": lambda: import_module("mamba_ssm.modules.mamba2").Mamba2(8192, ngroups=8, chunk_size=128, **LOW),
    "2.7B": lambda: import_module("mamba_ssm.modules.mamba2").Mamba2(2560, **LOW),
    "Mamba-1": lambda: import_module("mamba_ssm.modules.mamba_simple").Mamba(4096, **LOW),
}
# One checkpointed block of transformers, at the widths of Nemotron 3 Ultra, Bamba 9B and Jamba (with a dense MLP)
BLOCKS: dict[str, dict[str, Any]] = {
    "NemotronH": {"hidden_size": 8192, "layers_block_type": ["mamba"], "mamba_num_heads": 256, "n_groups": 8},
    "Bamba": {"num_hidden_layers": 1, "mamba_d_state": 128},
    "Jamba": {"num_hidden_layers": 1},
}


class Block(nn.Module):
    def __init__(self, family: str, reentrant: bool) -> None:
        super().__init__()
        transformers = import_module("transformers")
        config = getattr(transformers, family + "Config")(vocab_size=8, **BLOCKS[family])
        with torch.device(LOW["device"]):
            self.model = transformers.AutoModel.from_config(config).to(**LOW).train()
        self.model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        self.model.norm_f = self.model.final_layernorm = nn.Identity()  # Not part of the block
        self.d_model = config.hidden_size

    def forward(self, u: Tensor) -> Any:
        return self.model(inputs_embeds=u, use_cache=False).last_hidden_state


def block(layer: nn.Module, how: str) -> Callable[[Tensor], Tensor]:
    """With "needed", something that costs nothing needs the layer's output again."""
    if "checkpointed" not in how:
        return layer
    after = torch.relu if "needed" in how else lambda out: out
    return lambda u: checkpoint(lambda u: after(layer(u)), u, use_reentrant="reentrant" in how)


def measure(layer: Any, tokens: int, how: str, repeats: int) -> dict[str, float]:
    """The median time and the peak memory. The kernels are compiled beforehand, on a short row."""
    forward = block(layer, how)

    def step(u: Tensor, dout: Tensor) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        if "prompt" in how:
            with torch.no_grad():
                layer.eval()(u)
        else:
            forward(u).backward(dout)
        torch.cuda.synchronize()
        u.grad = None
        layer.zero_grad()
        return 1e3 * (time.perf_counter() - start)

    def inputs(length: int) -> tuple[Tensor, Tensor]:
        return torch.randn(1, length, layer.d_model, **LOW).requires_grad_(), torch.randn(
            1, length, layer.d_model, **LOW
        )

    step(*inputs(min(tokens, 32768)))
    u, dout = inputs(tokens)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    times = [step(u, dout) for _ in range(repeats)]
    return {"ms": round(statistics.median(times), 1), "MiB": (torch.cuda.max_memory_allocated() - before) >> 20}


def case(name: str, tokens: int, how: str, ranks: int = 1, repeats: int = 3) -> dict[str, Any]:
    layer, sent = Block(name, "reentrant" in how) if name in BLOCKS else LAYERS[name](), []
    if how != "stock":
        from mamba_ssm.long_context import use_context_parallel, use_pieces  # type: ignore[import-not-found]
    if "pieces" in how:
        use_pieces(layer)
    if ranks == 1:
        return measure(layer, tokens, how, repeats)

    def all_to_all(received: Tensor, tensor: Tensor, *_: Any, **__: Any) -> None:
        sent.append(tensor.nbytes)
        received.copy_(tensor)

    dist.init_process_group("fake", rank=ranks // 2, world_size=ranks, store=FakeStore())
    use_context_parallel(layer, init_device_mesh("cuda", (ranks,)), how.split(",")[0])
    with mock.patch.object(dist, "all_to_all_single", all_to_all):
        result = measure(layer, tokens, how, repeats)
    dist.destroy_process_group()
    return {**result, "bytes sent": sum(sent) // (repeats + 1)}


def cases() -> dict[str, Callable[[], dict[str, Any]]]:
    rows: list[tuple[Any, ...]] = [("Ultra", 131072, how) for how in ("whole", "whole, checkpointed", "pieces")]
    rows += [("Ultra", 131072, "pieces, checkpointed"), ("Ultra", 131072, "pieces, checkpointed, needed")]
    rows += [("Ultra", 131072, "pieces, checkpointed, reentrant", 1, 1)]
    for name, kind in itertools.product(BLOCKS, ("", ", reentrant")):
        rows += [(name, 65536, how + kind) for how in ("whole", "pieces")]
    rows += [("Ultra", 1048576, "pieces", 1, 1)]
    for name in LAYERS:
        rows += [(name, 32768, "whole", 1, 9), *((name, 32768, layout, 8, 9) for layout in ("zigzag", "contiguous"))]
    rows += [("Ultra", 32768, "zigzag", 64), ("Ultra", 32768, "zigzag", 512), ("Ultra", 8192, "zigzag", 8)]
    rows += [("Ultra", 131072, "zigzag, pieces", 8, 1)]
    rows += [("Ultra", 131072, f"{how}, prompt", 1, 1) for how in ("whole", "pieces")]
    rows += [("Mamba-1", 65536, how) for how in ("whole, checkpointed", "pieces")]
    rows += [("Ultra", tokens, "whole", 1, 1) for tokens in (8192, 65536)]
    rows += [("Ultra", tokens, "pieces", 1, 1) for tokens in (8192, 32768, 65536, 262144, 524288)]
    rows += [("Ultra", tokens, "stock", 1, 1) for tokens in (8192, 32768, 57344)]
    return {
        f"{name}, {tokens} tokens, {how}" + (f", {rest[0]} ranks" if rest and rest[0] > 1 else ""): functools.partial(
            case, name, tokens, how, *rest
        )
        for name, tokens, how, *rest in rows
    }


def load_package(tree: Path) -> None:
    """With its __init__, by which transformers finds it."""
    load(tree)
    sys.path.insert(0, str(tree.resolve()))
    importlib.reload(sys.modules["mamba_ssm"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tree", type=Path)
    parser.add_argument("--stock", type=Path, help="upstream's tree, for its memory at the lengths that it gets right")
    parser.add_argument("--out", type=Path, help="add a line of JSON for each case to this file")
    args, chosen = matching(parser, cases())
    print(environment())
    os.environ.setdefault("MAMBA_FAST_SCAN", "1")  # As by default on these cards
    torch.cuda.set_per_process_memory_fraction(min((78 << 30) / torch.cuda.mem_get_info()[1], 1.0))  # As on 80 GB
    for is_stock, tree in (False, args.tree), (True, args.stock):
        if tree:
            (load if is_stock else load_package)(tree)
            for name in [name for name in chosen if name.endswith("stock") == is_stock]:
                result = {"case": name, **chosen[name](), "on": environment()}
                print(*list(result.values())[:-1], sep="  ", flush=True)
                gc.collect()  # Else the layer might be freed within the next case, and hide part of its peak
                torch.cuda.empty_cache()
                if args.out:
                    with args.out.open("a") as file:
                        print(json.dumps(result), file=file)


if __name__ == "__main__":
    main()
