"""Runs a tiny model of each of transformers' Mamba families on the CPU, with the kernels in Triton's interpreter.

    TRITON_INTERPRET=1 python transformers_families.py OUT [FOLDER[:FOLDER]]...

Each argument after OUT is one environment: the checkouts that can be imported in it. Its results go to OUT/0.pt,
OUT/1.pt and so on. Transformers binds its kernels as it imports a model, so each environment has its own process.
"""

import contextlib
import multiprocessing
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

# doctor's tiny models
sys.path.append(str(Path(__file__).parents[1] / "patches/hooks"))
from doctor_checks.fine_tuning import COMMON, FAMILIES


def prepare():
    """Import what every environment needs, and let the packages take CPU tensors as they would take a GPU's."""
    import torch
    import transformers.modeling_utils
    import triton
    from transformers.integrations import hub_kernels

    transformers.logging.set_verbosity_error()
    getattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}).clear()
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=1)
    triton.runtime.Autotuner.prune_configs = lambda tuner, _: tuner.configs[-1:]
    triton.runtime.Autotuner._bench = lambda *_, **__: [0.0]


def train_and_generate(family):
    """A training step's gradients, and the logits of a prompt and of one decoded token."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**COMMON, **FAMILIES[family])
    model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.tensor([[3, 9, 4, 12, 7]])
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    made = model.eval().generate(tokens, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    return found | dict(zip(["prompt", "decoded token"], made.logits, strict=True))


def run_environment(folders, file):
    import torch
    from triton.runtime.interpreter import InterpretedFunction

    sys.modules.update(dict.fromkeys(["selective_scan_cuda", "causal_conv1d_cuda"]))
    for package in ("mamba_ssm", "causal_conv1d"):
        if not any(Path(folder, package).is_dir() for folder in folders):
            sys.modules[package] = None
    sys.path[:0] = folders
    launch, results = InterpretedFunction.run, {}

    def noting_launch(kernel, *args, **kwargs):
        results[family]["kernels"].append(kernel.fn.__module__)
        return launch(kernel, *args, **kwargs)

    InterpretedFunction.run = noting_launch
    for family in FAMILIES:
        results[family] = {"kernels": [], "error": None}
        try:
            results[family]["tensors"] = train_and_generate(family)
        except Exception:
            results[family]["error"] = traceback.format_exc()
    torch.save(results, file)


if __name__ == "__main__":
    prepare()
    for number, environment in enumerate(sys.argv[2:]):
        arguments = list(filter(None, environment.split(":"))), Path(sys.argv[1], f"{number}.pt")
        process = multiprocessing.get_context("fork").Process(target=run_environment, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"the environment {environment!r} ended with status {process.exitcode}")
