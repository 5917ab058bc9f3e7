"""What the fast scan does to a training run: python fast_scan_training.py PATCHED WHAT [FIGURE]

`loss` trains a small model on the bytes of Python's standard library, with the fast scan and twice without.
`mamba1-loss` does the same with Mamba-1's Triton kernels, and twice with its extension.
`longest` finds the longest sequence whose training step, through one layer of Ultra's widths, fits on the card.
"""

import argparse
import importlib
import os
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import torch
from harness import environment, load
from shapes import ULTRA, layer_results
from torch import nn

STEPS, BATCH, TOKENS, WIDTH, LAYERS = 300, 8, 1024, 256, 2
RESOLUTION = 4096  # Of the search for the longest sequence


def losses(layer: Callable[[], nn.Module], text: torch.Tensor) -> torch.Tensor:
    torch.manual_seed(0)
    embedding, head = nn.Embedding(256, WIDTH), nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 256))
    blocks = [nn.Sequential(nn.RMSNorm(WIDTH), layer()) for _ in range(LAYERS)]
    optimizer = torch.optim.AdamW(nn.ModuleList([embedding, head, *blocks]).cuda().parameters(), 2e-3)
    found = []
    for starts in torch.randint(len(text) - TOKENS - 1, (STEPS, BATCH, 1)):
        batch = text[starts + torch.arange(TOKENS + 1)].cuda().long()
        with torch.autocast("cuda", torch.bfloat16):
            hidden = embedding(batch[:, :-1])
            for block in blocks:
                hidden = hidden + block(hidden)
            loss = nn.functional.cross_entropy(head(hidden).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    return torch.stack(found).cpu()


def compare_losses(layer: Callable[[], nn.Module], path: Path) -> None:
    from matplotlib.figure import Figure

    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(source.read_bytes() for source in sources)), dtype=torch.uint8)
    figure = Figure(figsize=(8, 3), layout="constrained")
    loss_axes, difference_axes = figure.subplots(1, 2)
    curves = {}
    for name, fast in ("stock", "0"), ("stock again", "0"), ("fast", "1"):
        os.environ["MAMBA_FAST_SCAN"] = fast
        curves[name] = losses(layer, text)
        difference = curves[name] - curves["stock"]
        print(
            f"{name}: last 50 losses {curves[name][-50:].mean():.4f}, at most {difference.abs().max():.4f} from stock"
        )
        loss_axes.plot(curves[name], label=name, linewidth=0.8)
        difference_axes.plot(difference, linewidth=0.8)
    loss_axes.set(xlabel="step", ylabel="loss")
    difference_axes.set(xlabel="step", ylabel="loss minus stock's")
    loss_axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def longest(mamba: SimpleNamespace) -> int:
    """Memory grows in a straight line, so two short steps tell where to start trying."""
    layer = ULTRA.layer(mamba, "cuda")

    def peak(tokens: int) -> float:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            layer_results(layer, *torch.randn(2, 1, tokens, ULTRA.d_model, device="cuda", dtype=torch.bfloat16))
        except torch.cuda.OutOfMemoryError:
            return torch.inf
        return torch.cuda.max_memory_allocated()

    small, large = peak(4 * RESOLUTION), peak(8 * RESOLUTION)
    most = 4 + int((torch.cuda.mem_get_info()[1] - small) / (large - small) * 4)
    return next(n * RESOLUTION for n in range(most, 0, -1) if peak(n * RESOLUTION) < torch.inf)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patched", type=Path)
    parser.add_argument("what", choices=["loss", "mamba1-loss", "longest"])
    parser.add_argument("figure", type=Path, nargs="?", default=Path("loss.png"))
    args = parser.parse_args()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    warnings.filterwarnings("error", "MAMBA_FAST_SCAN")  # Else the stock path would be compared with itself
    mamba = load(args.patched)
    print(environment())
    if args.what == "loss":
        compare_losses(lambda: mamba.Mamba2(WIDTH, headdim=32), args.figure)
        return
    if args.what == "mamba1-loss":
        warnings.filterwarnings("error", ".*Mamba-1's scan in PyTorch")
        compare_losses(lambda: importlib.import_module("mamba_ssm.modules.mamba_simple").Mamba(WIDTH), args.figure)
        return
    for name, fast in ("stock", "0"), ("fast", "1"):
        os.environ["MAMBA_FAST_SCAN"] = fast
        print(f"{name} path: {longest(mamba):,} tokens", flush=True)


if __name__ == "__main__":
    main()
