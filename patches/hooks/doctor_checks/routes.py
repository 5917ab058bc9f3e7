"""Whose copy of the kernels runs when a model is loaded through transformers, Megatron, vLLM or SGLang?"""

from __future__ import annotations

import ast
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from guard import loading_takes_the_hub

from doctor_checks.protocol import INSTALL, PACKAGES, Answer, Checks, brief, cure, load_error, pip, present, unpatched

PYTORCH, HUB = "PyTorch", "the Hub"
MIXERS = {  # The other Mamba families choose their kernels as one of these does, or import the packages outright.
    "Mamba-2": ("mamba2", "chunk_scan", {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1}),
    "Mamba-1": ("mamba", "selective_scan", {"hidden_size": 32}),
}


def _owner(function: Any, depth: int = 3) -> str:
    """The package that this function is from, or that a wrapper of transformers' hands its calls to."""
    if (package := (getattr(function, "__module__", None) or "").partition(".")[0]) in PACKAGES:
        return package
    function = getattr(function, "forward", function)
    if not depth or not (inspect.isfunction(function) or inspect.ismethod(function)):
        return PYTORCH
    held = (_owner(value, depth - 1) for value in inspect.getclosurevars(function).nonlocals.values())
    return next((owner for owner in held if owner != PYTORCH), PYTORCH)


def _route(model: str, scan_name: str, sizes: Mapping[str, int]) -> tuple[str, str]:
    """Whose scan and whose convolution this model's mixer takes on a GPU."""
    import torch
    import transformers.modeling_utils

    load_error(*PACKAGES)  # They are not to be told of a GPU that may not be there.
    download = mock.Mock(side_effect=FileNotFoundError)  # Most releases take this error for "no such kernel".
    with ExitStack() as pretending:
        pretending.enter_context(mock.patch.object(torch.cuda, "is_available", lambda: True))
        pretending.enter_context(mock.patch("transformers.utils.import_utils.is_torch_cuda_available", lambda: True))
        for loader in ("transformers.integrations.hub_kernels", "kernels"):
            if not load_error(loader):
                pretending.enter_context(mock.patch(f"{loader}.get_kernel", download, create=True))
        modeling = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
        with suppress(FileNotFoundError):  # Some releases choose their kernels only when a mixer is made.
            getattr(modeling, f"{model.title()}Mixer")(getattr(transformers, f"{model.title()}Config")(**sizes), 0)
        if download.called:
            return HUB, HUB
        names = vars(modeling)
        # 4.57 keeps its convolution in no variable of that name.
        conv = names["causal_conv1d_fn"] if "causal_conv1d_fn" in names else modeling._lazy_load_causal_conv1d()[1]
    scan = next(value for name, value in names.items() if scan_name in name)
    if not (scan and conv and names.get("is_fast_path_available", True)):
        return PYTORCH, PYTORCH
    return _owner(scan), _owner(conv)


def check_transformers(concerned: Collection[str] = PACKAGES) -> Answer:
    if not present("transformers"):
        return "ok", "not installed", ""
    version = _version("transformers")
    if stock := unpatched(concerned):  # In every release with Mamba models, some family calls each package.
        return "fail", f"{version} calls the unpatched {stock}, which goes wrong on long sequences", cure(stock)
    os.environ["HF_HUB_OFFLINE"] = "1"
    routes, errors = {}, {}
    for family, mixer in MIXERS.items():
        try:
            routes[family] = _route(*mixer)
        except Exception as error:
            errors[family] = brief(error)

    if hub := " and ".join(family for family, (scan, _) in routes.items() if scan == HUB):
        loader = getattr(sys.modules.get("transformers.integrations.hub_kernels"), "lazy_load_kernel", None)
        switch = loader and "_kernels_enabled" in inspect.getsource(loader)
        said = f"{version} takes the Hub's unpatched kernels for {hub}, because the package `kernels` is installed"
        return "fail", said, "export USE_HUB_KERNELS=NO" if switch else pip("uninstall", "kernels")
    if loading_takes_the_hub():
        said = (
            f"{version} takes the Hub's unpatched kernels in from_pretrained(), as mamba_ssm's hooks are off or absent"
        )
        return "fail", said, "export USE_HUB_KERNELS=NO"
    unknown = [f"its route for {family} is unknown, since that does not load: {why}" for family, why in errors.items()]
    if unknown and present("kernels"):
        return "fail", f"{version}: {unknown[0]}; it may take the Hub's unpatched kernels", pip("uninstall", "kernels")

    slow = [family for family, owners in routes.items() if any(package not in owners for package in concerned)]
    unless = ", unless a script asks for the Hub's kernels" if present("kernels") and version[:2] != "4." else ""
    if not slow and not unknown:
        return "ok", f"{version} uses this install{unless}", ""
    said = "; ".join([*(f"{family} takes its own, slower PyTorch code{unless}" for family in slow), *unknown])
    if absent := next((package for package in PACKAGES if not present(package)), None):
        return "warn", f"{version}: {said}", cure(absent)
    # These look for the functions at the top of mamba_ssm, where no release has them.
    misled = version.split(".")[:2] in (["5", "0"], ["5", "1"], ["5", "2"])
    return "warn", f"{version}: {said}", pip("install", "transformers>=5.3") if misled else ""


def _version(project: str) -> str:
    return next((found.version for found in importlib.metadata.distributions(name=project)), "it")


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
    version = _version(project)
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
        newer = "" if "+git." in _version("mamba-ssm") else f"{INSTALL} --upstream main  # if upstream has it by now"
        return "warn", f"{version} imports what this release lacks: {', '.join(lacking)}", newer
    if used:
        inference = f"; its inference has its own copy of the scan, in {own}" if own else ""
        return "ok", f"{version} trains with this install's {' and '.join(used)}{inference}", ""
    if own:
        return "warn", f"{version} runs its own copy, in {own}, which these patches neither reach nor vouch for", ""
    if model := next((file for file in files if "mamba" in file.name.lower()), None):
        return "warn", f"{version} has {model.name}, and whose kernels that runs cannot be told from its imports", ""
    return "ok", f"{version} has no Mamba kernels, and imports none", ""


FRAMEWORKS = {"megatron": ("megatron.core", "megatron-core"), "vllm": ("vllm", "vllm"), "sglang": ("sglang", "sglang")}


def routes(concerned: Collection[str] = PACKAGES) -> Checks:
    """A check for transformers, and one for each other framework that is installed."""
    found = {
        name: partial(check_framework, *names, concerned) for name, names in FRAMEWORKS.items() if _folder(names[0])
    }
    return {"transformers": partial(check_transformers, concerned), **found}
