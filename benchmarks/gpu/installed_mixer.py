"""After `patchstack install`, is a transformers Nemotron-H mixer right at Nemotron 3 Ultra's widths and 131,072 tokens?

    python benchmarks/gpu/installed_mixer.py [--match REGEX] [--compile]

It runs whatever this Python has installed. Every token is compared with its window computed alone, far below any edge.
Exits 1 unless every case is right. A training step needs 74 GiB.
"""

import argparse
import importlib.metadata
import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from edges import HALO, TOLERANCE, Errors, error, windows
from harness import compile_only, distance, environment, in_parallel, matching
from shapes import ULTRA, layer_results
from torch import Tensor
from triton.runtime import Autotuner

WINDOW = 8192


def new_mixer(device: str) -> tuple[Any, Any]:
    """The mixer and its configuration, with one kernel config in place of autotuning."""
    from transformers import NemotronHConfig
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

    config = NemotronHConfig(
        hidden_size=ULTRA.d_model,
        mamba_num_heads=ULTRA.nheads,
        mamba_head_dim=ULTRA.headdim,
        n_groups=ULTRA.ngroups,
        ssm_state_size=ULTRA.dstate,
        chunk_size=ULTRA.chunk_size,
        layers_block_type=["mamba"],
    )
    with torch.device(device), torch.no_grad():
        mixer = NemotronHMamba2Mixer(config, 0)
        # A state outlives a chunk, so that passing it on is checked, and is gone within a window's halo.
        mixer.A_log.uniform_(0, math.log(4))
        mixer.dt_bias.fill_(math.log(0.02))
        mixer.D.fill_(0.1)
    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith("mamba_ssm") else ():
            if isinstance(kernel, Autotuner):
                kernel.configs = [min(kernel.configs, key=distance)]
    return mixer.bfloat16(), config


def with_halo(row: slice, span: slice) -> tuple[int, tuple[slice, slice]]:
    halo = min(span.start, HALO)
    return halo, (row, slice(span.start - halo, span.stop))


@torch.no_grad()
def prompt(batch: int, seqlen: int, device: str) -> Errors:
    """A prompt fills the cache as `generate` does, and one more token is then computed from that cache."""
    from transformers import DynamicCache

    mixer, config = new_mixer(device)
    u = torch.randn(batch, seqlen + 1, ULTRA.d_model, device=device, dtype=torch.bfloat16)
    cache = DynamicCache(config=config)
    whole, following = mixer.eval()(u[:, :-1], cache), mixer(u[:, -1:], cache)
    found = []
    for row, span in windows(batch, seqlen, WINDOW, device):
        halo, reach = with_halo(row, span)
        found.append(error(whole[row, span], mixer(u[reach].clone())[:, halo:], per_token=True))
    alone = mixer(u[:, -HALO:].clone())[:, -1]
    return {
        "out": torch.stack(found).max(),
        "next token": error(following.transpose(0, 1), alone[None], per_token=True),
    }


def training(batch: int, seqlen: int, device: str) -> Errors:
    """The windows' gradients add up to the whole's."""
    mixer, _ = new_mixer(device)
    u, dout = torch.randn(2, batch, seqlen, ULTRA.d_model, device=device, dtype=torch.bfloat16)
    whole = layer_results(mixer.train(), u, dout)
    sums = {name: torch.zeros_like(t, dtype=torch.float32) for name, t in whole.items()}
    for row, span in windows(batch, seqlen, WINDOW, device):
        halo, reach = with_halo(row, span)
        masked = dout[reach].clone()
        masked[:, :halo] = 0
        alone = layer_results(mixer, u[reach].clone(), masked)
        sums["out"][row, span] = alone.pop("out")[:, halo:]
        sums["du"][reach] += alone.pop("du")
        for name, gradient in alone.items():
            sums[name] += gradient

    def compare(name: str, got: Tensor, expected: Tensor) -> Tensor:
        if name in ("out", "du"):
            return error(got.flatten(0, 1)[None], expected.flatten(0, 1)[None], per_token=True)
        return error(got, expected, per_token=False)

    return {name: compare(name, whole[name], total) for name, total in sums.items()}


CASES: dict[str, Callable[[str], Errors]] = {
    f"{kind.__name__} {batch}x{seqlen}": partial(kind, batch, seqlen)
    for kind in (prompt, training)
    for batch, seqlen in [(1, 131072), (4, 32768)]
}


def as_work(name: str, _modules: object, device: str) -> None:
    CASES[name](device)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile", action="store_true", help="only fill Triton's cache, which takes no GPU memory")
    args, cases = matching(parser, CASES)
    if args.compile:
        site = Path(importlib.util.find_spec("mamba_ssm").origin).parents[1]
        in_parallel(compile_only, [(partial(as_work, name), site) for name in cases])
        return 0
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("transformers", "mamba-ssm", "causal-conv1d"))
    print(environment(), *versions, sep=", ")
    right = []
    for name, case in cases.items():
        torch.manual_seed(0)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        errors = {result: float(found) for result, found in case("cuda").items()}
        right.append(max(errors.values()) <= TOLERANCE)
        listed = ", ".join(f"{result} {found:.1e}" for result, found in errors.items())
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(f"{name:20}{'right' if right[-1] else 'wrong'}, at a peak of {peak:.0f} GiB: {listed}", flush=True)
    return 0 if all(right) else 1


if __name__ == "__main__":
    raise SystemExit(main())
