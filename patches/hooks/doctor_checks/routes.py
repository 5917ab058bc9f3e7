"""Whose copy of the kernels runs when a model is loaded through transformers, Megatron, vLLM or SGLang?"""

from __future__ import annotations

import ast
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from doctor_checks.protocol import INSTALL, PACKAGES, Answer, Checks, brief, cure, load_error, pip, present, unpatched

PYTORCH, HUB = "PyTorch", "the Hub"


def _owner(function: Any, depth: int = 3) -> str:
    """The package that this function is from, or that a wrapper of transformers' hands its calls to."""
    if (package := (getattr(function, "__module__", None) or "").partition(".")[0]) in PACKAGES:
        return package
    function = getattr(function, "forward", function)
    if not depth or not (inspect.isfunction(function) or inspect.ismethod(function)):
        return PYTORCH
    held = (_owner(value, depth - 1) for value in inspect.getclosurevars(function).nonlocals.values())
    return next((owner for owner in held if owner != PYTORCH), PYTORCH)


def _transformers_route() -> tuple[str, str]:
    """Whose scan and whose convolution a Mamba-2 mixer takes on a GPU. All Mamba families choose in the same way."""
    import transformers
    from transformers.integrations import hub_kernels
    from transformers.utils import import_utils

    download = mock.Mock(side_effect=FileNotFoundError)  # transformers takes this error for "no such kernel".
    with mock.patch.object(hub_kernels, "get_kernel", download, create=True):  # noqa: SIM117 (Python 3.9)
        with mock.patch.object(import_utils, "is_torch_cuda_available", lambda: True):
            from transformers.models.mamba2 import modeling_mamba2 as modeling

            config = transformers.Mamba2Config(hidden_size=32, num_heads=4, head_dim=16, n_groups=1)
            modeling.Mamba2Mixer(config, 0)  # Some releases choose their kernels only here.
    if download.called:
        return HUB, HUB
    if not getattr(modeling, "is_fast_path_available", True):
        return PYTORCH, PYTORCH
    scan = next(value for name, value in vars(modeling).items() if "chunk_scan" in name)
    return _owner(scan), _owner(modeling.causal_conv1d_fn)


def check_transformers(concerned: Collection[str] = PACKAGES) -> Answer:
    if not present("transformers"):
        return "ok", "not installed", ""
    os.environ["HF_HUB_OFFLINE"] = "1"
    try:
        owners = scan, conv = _transformers_route()
    except Exception as error:
        return "warn", f"its route is unknown, since its Mamba-2 does not load: {brief(error)}", pip("check")
    import transformers

    version = transformers.__version__
    if scan == HUB:
        loader = inspect.getsource(transformers.integrations.hub_kernels.lazy_load_kernel)
        fix = "export USE_HUB_KERNELS=NO" if "_kernels_enabled" in loader else pip("uninstall", "kernels")
        return "fail", f"{version} takes the Hub's unpatched kernels, because the package `kernels` is installed", fix
    if stock := unpatched(set(owners) & set(concerned)):
        return "fail", f"{version} calls the unpatched {stock}, which goes wrong on long sequences", cure(stock)
    unless = ", unless a model is loaded with use_kernels=True" if present("kernels") else ""
    if slow := [package for package in concerned if package not in owners]:
        parts = " and ".join(part for part, owner in (("scan", scan), ("convolution", conv)) if owner == PYTORCH)
        absent = next((package for package in PACKAGES if not present(package)), slow[0])
        but = "takes" if scan == conv else "uses this install, but takes"
        return "warn", f"{version} {but} its own, slower PyTorch code for the {parts}{unless}", cure(absent)
    return "ok", f"{version} uses this install{unless}", ""


def _folder(package: str) -> Path | None:
    """Found with no import: these frameworks take long to load, and some need a GPU for it."""
    top, *below = package.split(".")
    spec = importlib.util.find_spec(top)
    folders = (Path(place, *below) for place in (spec and spec.submodule_search_locations) or ())
    return next((folder for folder in folders if (folder / "__init__.py").is_file()), None)


def _imports(files: Collection[Path]) -> Iterator[tuple[str, str]]:
    """Each module and name that these files import from the two packages."""
    for file in files:
        source = file.read_bytes()
        if any(f"{word} {package}".encode() in source for package in PACKAGES for word in ("from", "import")):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.ImportFrom) and not node.level and node.module:
                    found = [(node.module, alias.name) for alias in node.names]
                else:
                    found = [(alias.name, "") for alias in node.names] if isinstance(node, ast.Import) else []
                yield from (pair for pair in found if pair[0].partition(".")[0] in PACKAGES)


def _resolves(module: str, name: str) -> bool:
    if load_error(module):
        return False
    return not name or hasattr(importlib.import_module(module), name) or not load_error(f"{module}.{name}")


def check_framework(package: str, project: str, concerned: Collection[str]) -> Answer:
    """Read from the framework's own sources: what it imports from the two packages, and what it has a copy of."""
    folder = _folder(package)
    assert folder
    version = next((found.version for found in importlib.metadata.distributions(name=project)), "it")
    files = sorted(folder.rglob("*.py"))
    imports = {pair for pair in _imports(files) if pair[0].partition(".")[0] in concerned}
    used = [name for name in PACKAGES if any(module.partition(".")[0] == name for module, _ in imports)]
    own = next(
        (
            file.parent.relative_to(folder.parents[package.count(".")])
            for file in files
            if file.name == "ssd_combined.py"
        ),
        None,
    )
    if stock := unpatched(used):
        return "fail", f"{version} calls the unpatched {stock}, which goes wrong on long sequences", cure(stock)
    if absent := next((name for name in used if not present(name)), None):
        return "fail", f"{version} needs {absent}, for packed sequences at least, and raises without it", cure(absent)
    if lacking := sorted(".".join(filter(None, pair)) for pair in imports if not _resolves(*pair)):
        return "warn", f"{version} imports what this release lacks: {', '.join(lacking)}", f"{INSTALL} --upstream main"
    if used:
        inference = f"; its inference has its own copy of the scan, in {own}" if own else ""
        return "ok", f"{version} trains with this install's {' and '.join(used)}{inference}", ""
    if own:
        return "warn", f"{version} runs its own copy, in {own}, which these patches neither reach nor vouch for", ""
    return "ok", f"{version} has no Mamba kernels, and imports none", ""


FRAMEWORKS = {"megatron": ("megatron.core", "megatron-core"), "vllm": ("vllm", "vllm"), "sglang": ("sglang", "sglang")}


def routes(concerned: Collection[str] = PACKAGES) -> Checks:
    """A check for transformers, and one for each other framework that is installed."""
    found = {
        name: partial(check_framework, *names, concerned) for name, names in FRAMEWORKS.items() if _folder(names[0])
    }
    return {"transformers": partial(check_transformers, concerned), **found}
