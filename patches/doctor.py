"""What `patchstack doctor` checks in a mamba-ssm environment. This runs in the user's Python, without patchstack.

With no argument it lists the checks and probes. With a name it runs that one and prints its answer.
"""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Answer = tuple[str, str, str]  # state, detail, the command that mends it

PIP = f"{shlex.quote(sys.executable)} -m pip install"
BUILD_CUDA = f'{PIP} --force-reinstall --no-deps "$(patchstack build --cuda --python {shlex.quote(sys.executable)})"'
REINSTALL = f'{PIP} --force-reinstall --no-deps "$(patchstack build)"'
WIDTH = 35_072  # Nemotron 3 Ultra's fused projection
GIB = 2**30


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def load_error(*modules: str) -> str:
    try:
        for module in modules:
            importlib.import_module(module)
    except Exception as error:
        return brief(error)
    return ""


def check_torch() -> Answer:
    if error := load_error("torch"):
        return "fail", error, f"{PIP} torch"
    import torch

    if not torch.cuda.is_available():
        return "warn", f"{torch.__version__} sees no GPU, which the kernels need", ""
    return "ok", f"{torch.__version__} on {torch.cuda.get_device_name()}", ""


def check_triton() -> Answer:
    from packaging.requirements import Requirement

    declared = importlib.metadata.requires("torch") if importlib.util.find_spec("torch") else None
    wanted = next((need.specifier for need in map(Requirement, declared or []) if need.name == "triton"), None)
    fix = f"{PIP} {shlex.quote('triton' + str(wanted or ''))}"
    if error := load_error("triton"):
        return "fail", error, fix
    version = sys.modules["triton"].__version__
    if wanted and not wanted.contains(version, prereleases=True):
        return "warn", f"{version}, but this torch was built for {wanted}: torch.compile may fail", fix
    return "ok", version, ""


def check_import() -> Answer:
    if error := load_error("mamba_ssm", "mamba_ssm.ops.triton.ssd_combined"):
        absent = [name for name in ("torch", "triton", "einops") if not importlib.util.find_spec(name)]
        return "fail", f"mamba_ssm does not load: {error}", " ".join([PIP, *absent]) if absent else ""
    return "ok", "mamba_ssm and its Mamba-2 kernels load", ""


def patched_build() -> dict[str, Any]:
    """What `patchstack build` recorded in the installed wheel."""
    records = (found.read_text("patchstack.json") for found in importlib.metadata.distributions(name="mamba-ssm"))
    return next((json.loads(record) for record in records if record), {})


def check_extension() -> Answer:
    spec = importlib.util.find_spec("selective_scan_cuda")
    if not spec or not spec.origin:
        return "ok", "absent; only Mamba-1 needs it (patchstack build --cuda)", ""
    if error := load_error("torch", "selective_scan_cuda"):
        return "warn", f"Mamba-1 will not run: {error}", BUILD_CUDA
    data = Path(spec.origin).read_bytes()
    if hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest() not in patched_build().get("files", {}).values():
        return "warn", "it loads, but patchstack did not build it: Mamba-1 may address in 32 bits", BUILD_CUDA
    return "ok", "it loads, and is built from the patched source", ""


def check_conv() -> Answer:
    fix = f"{PIP} --no-build-isolation --no-cache-dir --no-deps --force-reinstall causal-conv1d"
    if not importlib.util.find_spec("causal_conv1d"):
        return "warn", "absent: Mamba-2 takes its slower, unfused path", fix
    if error := load_error("torch", "causal_conv1d", "causal_conv1d_cuda"):
        return "fail", f"installed, but it does not load: {error}", fix
    version = sys.modules["causal_conv1d"].__version__
    scan = None if load_error("mamba_ssm.ops.triton.ssd_combined") else sys.modules["mamba_ssm.ops.triton.ssd_combined"]
    if scan and None in (getattr(scan, name, True) for name in ("causal_conv1d_fn", "causal_conv1d_fwd_function")):
        return "fail", f"{version} loads, but lacks functions that this mamba_ssm calls", fix
    return "ok", f"{version}; only calls made through mamba_ssm are guarded past 2^32 elements", ""


def comes_from_mamba(function: Any, depth: int = 3) -> bool:
    """Whether this is mamba_ssm's function or a wrapper that holds it."""
    if (getattr(function, "__module__", None) or "").partition(".")[0] == "mamba_ssm":
        return True
    function = getattr(function, "forward", function)
    if not depth or not (inspect.isfunction(function) or inspect.ismethod(function)):
        return False
    return any(comes_from_mamba(held, depth - 1) for held in inspect.getclosurevars(function).nonlocals.values())


def check_transformers() -> Answer:
    if not importlib.util.find_spec("transformers"):
        return "ok", "not installed", ""
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        import transformers
        from transformers.models.mamba2 import modeling_mamba2 as modeling

        config = transformers.Mamba2Config(hidden_size=32, num_heads=4, head_dim=16, n_groups=1)
        modeling.Mamba2Mixer(config, 0)  # Some releases choose their kernels here.
    except Exception as error:
        return "warn", f"its Mamba-2 does not load: {brief(error)}", ""
    scans = [value for name, value in vars(modeling).items() if "chunk_scan" in name]
    if any(map(comes_from_mamba, scans)) and getattr(modeling, "is_fast_path_available", True):
        return "ok", f"{transformers.__version__} uses this install, unless a model is loaded with use_kernels=True", ""
    return "warn", f"{transformers.__version__} would pass this install by, for its slow path or the Hub's kernels", ""


def projection(rows: int, columns: int, lead: int = 2**31) -> Any:
    """Small integers, as a view into a fused projection with live memory before it: a wrap then reads other values."""
    import torch

    memory = torch.full((lead + rows * WIDTH,), 9.0, dtype=torch.bfloat16, device="cuda")
    view = memory[lead:].view(1, rows, WIDTH)[..., :columns]
    return view.copy_(torch.randint(1, 8, view.shape, device="cuda"))


def skip_autotuning() -> None:
    from triton.runtime import Autotuner

    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith("mamba_ssm.ops.triton") else ():
            if isinstance(kernel, Autotuner):
                kernel.configs = kernel.configs[-1:]


def scan_is_right(tokens: int) -> bool:
    """With instant decay and B . C = 1, the scan returns its input."""
    import torch
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    skip_autotuning()
    x = projection(tokens, 4 * 64).unflatten(-1, (4, 64))
    unit = x.new_zeros(1, tokens, 1, 16)
    unit[..., 0] = 1
    decay = torch.full((4,), -128.0, device="cuda")
    return bool(torch.equal(mamba_chunk_scan_combined(x, x.new_ones(1, tokens, 4), decay, unit, unit, 128), x))


def norm_is_right(rows: int) -> bool:
    import torch
    from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn

    x, z = projection(rows, 512)[0].chunk(2, dim=-1)
    norm = partial(rmsnorm_fn, weight=x.new_ones(256), bias=None, norm_before_gate=False)
    return bool(torch.equal(norm(x, z=z)[-1:], norm(x[-1:].clone(), z=z[-1:].clone())))


def conv_is_right(tokens: int) -> bool:
    """A filter whose last tap is 1 returns its input."""
    import torch
    from mamba_ssm.modules.mamba2 import causal_conv1d_fn

    x = projection(tokens, 64, lead=0).transpose(1, 2)
    weight = x.new_zeros(64, 4)
    weight[:, -1] = 1
    return bool(torch.equal(causal_conv1d_fn(x, weight), x))


def cdist_is_right(shape: tuple[int, int, int]) -> bool:
    """The last batch's gradient equals that batch's alone. Integers make the sums exact."""
    import torch

    def gradient(a: Any, b: Any) -> Any:
        a = a.clone().requires_grad_()
        return torch.autograd.grad(torch.cdist(a, b, p=1).sum(), a)[0][-1]

    a, b = torch.randint(0, 8, (2, *shape), device="cuda").float()
    return bool(torch.equal(gradient(a, b), gradient(a[-1:], b[-1:])))


def probe(is_right: Callable[[Any], bool], sizes: tuple[Any, Any], gib: int, needs: str, fix: str) -> Answer:
    """Try a size just below the edge, then one just past it."""
    if error := load_error(*needs.split()):
        return "skipped", error, ""
    import torch

    if not torch.cuda.is_available():
        return "skipped", "no GPU", ""
    if (free := torch.cuda.mem_get_info()[0]) < gib * GIB:
        return "skipped", f"it needs {gib} GiB of free GPU memory, and there are {free / GIB:.1f}", ""
    torch.manual_seed(0)
    for size in sizes:
        try:
            if not is_right(size):
                return "wrong", f"at {size}", fix
            torch.cuda.empty_cache()
        except torch.cuda.OutOfMemoryError:
            return "skipped", f"the GPU ran out of memory at {size}", ""
        except Exception as crash:
            return "crashed", f"at {size}: {brief(crash)}", fix
    return "right", f"at {sizes[0]} and {sizes[1]}", ""


CHECKS: dict[str, Callable[[], Answer]] = {
    "import": check_import,
    "torch": check_torch,
    "triton": check_triton,
    "cuda-extension": check_extension,
    "causal-conv1d": check_conv,
    "transformers": check_transformers,
}
NEW_TORCH = f"{PIP} --upgrade torch  # or keep torch.cdist below these sizes; Mamba does not call it"
PROBES: dict[str, Callable[[], Answer]] = {
    "scan": partial(probe, scan_is_right, (61_312, 61_313), 10, "mamba_ssm", REINSTALL),
    "gated-norm": partial(probe, norm_is_right, (61_231, 61_232), 10, "mamba_ssm", REINSTALL),
    "conv1d": partial(probe, conv_is_right, (122_462, 122_497), 10, "mamba_ssm causal_conv1d", REINSTALL),
    "cdist-columns": partial(probe, cdist_is_right, ((2, 8191, 32), (2, 8192, 32)), 20, "torch", NEW_TORCH),
    "cdist-batch": partial(probe, cdist_is_right, ((31, 8192, 1), (32, 8192, 1)), 36, "torch", NEW_TORCH),
}

if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())  # as for `python -c`
    if len(sys.argv) == 1:
        print(json.dumps({"checks": list(CHECKS), "probes": list(PROBES)}))
    else:
        answer = dict(zip(("state", "detail", "fix"), {**CHECKS, **PROBES}[sys.argv[1]]()))  # noqa: B905 (Python 3.9)
        print("\n" + json.dumps({"name": sys.argv[1], **answer}), flush=True)
