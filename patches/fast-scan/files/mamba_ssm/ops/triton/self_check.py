"""When our own scans are used: on which cards, and only after the compiled kernels have passed a check.

MAMBA_FAST_SCAN  unset   on NVIDIA's Ampere, Ada and Hopper
                 0       never
                 1       on later cards too, and with a warning for each kind of call that is not served

Triton has miscompiled single kernels on single cards. So the first time that a set of compiled kernels is to run on a
model of card, it runs on a small example, whose results are known. The verdict is kept in Triton's cache on disk.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton
from packaging.version import Version
from torch import Tensor
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from mamba_ssm.ops.triton.launcher import Buffer, Launcher, NoSettingWorks, Plan, describe, in_new_thread
from mamba_ssm.utils.warn_once import warn_once

T = TypeVar("T")
# Takes a call's arguments, with a Buffer for each tensor. Gives those of a small call that needs the same compiled
# kernels, as CPU tensors; and, by name, what the tensors that it writes should hold afterwards.
Example = Callable[..., tuple[dict[str, Any], dict[str, Tensor]]]

TRITON = Version(triton.__version__).release[:2]
TOLERANCE = 0.03  # Of a result's largest value. Rounding to bf16 gives about a sixth of that
RIGHT, WRONG = "right", "wrong"


class NotServed(Exception):
    """Says which calls have to take the stock path: "a state size above 256"."""


def fast_path(function: Callable[..., T], any_card: bool = False) -> Callable[..., T | None]:
    """Have `function` give None where our scans are off, or it raises NotServed. Its first argument is a tensor.

    any_card is for a function that has no good stock path to leave the other cards to.
    """

    @functools.wraps(function)
    def where_served(first: Tensor, *args: Any, **kwargs: Any) -> T | None:
        asked = _asked(os.environ.get("MAMBA_FAST_SCAN", ""))
        if asked is False or not (asked or first.device.type == "cuda"):
            return None
        try:
            if TRITON < (3, 5):
                raise NotServed("calls with a Triton before 3.5")
            if not (any_card or serves_card(first.device)):
                raise NotServed("cards other than NVIDIA's from Ampere on")
            return function(first, *args, **kwargs)
        except NotServed as calls:
            if asked and calls.args:
                warn_once(f"MAMBA_FAST_SCAN is set, but the fast scan does not serve {calls}, so the stock path runs.")
            return None

    return where_served


@fast_path
def _true_where_served(t: Tensor) -> bool:
    return True


def is_on(t: Tensor) -> bool:
    """For a change to a stock kernel's launch that alters its rounding. torch.compile traces the stock launch."""
    return not torch.compiler.is_compiling() and _true_where_served(t) is not None


def serves_card(device: torch.device) -> bool:
    major = generation(device)
    return major in (8, 9) or (major > 9 and bool(_asked(os.environ.get("MAMBA_FAST_SCAN", ""))))


@functools.cache
def _asked(value: str) -> bool | None:
    word = value.strip().lower()
    if word not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"MAMBA_FAST_SCAN is {value!r}. Set it to 0 or 1, or leave it unset.")
    return word in ("1", "true", "yes", "on") if word else None


@functools.cache
def generation(device: torch.device) -> int:
    """8 for Ampere and Ada, 9 for Hopper, and from 10 for Blackwell. Triton's interpreter counts as Ampere."""
    return 0 if torch.version.hip else getattr(torch.cuda.get_device_properties(device), "major", 8)


class CheckedLauncher(Launcher):
    """What @checked makes of a function. A call raises NotServed, before any launch, if no setting is right."""

    def __init__(self, function: Callable[..., None], example: Example) -> None:
        super().__init__(function)
        self.example = example
        self._verdicts: dict[str, str] = {}
        self._failed: set[Any] = set()  # Kinds of plan that compile with no setting. Each try would take seconds

    def write(self, device: torch.device, arguments: Mapping[str, Any]) -> Plan:
        plan = super().write(device, arguments)
        if generation(device) > 9 and TRITON < (3, 8):  # These miscompile pipelined loops that carry a product
            for launch in plan.launches:
                one_stage = [{k: 1 if k == "STAGES" else v for k, v in s.items()} for s in launch.settings]
                launch.settings = [setting | {"num_stages": 1} for setting in one_stage]
        return plan

    def prepare(self, device: torch.device, arguments: Mapping[str, Any]) -> Plan:
        plan = self.write(device, arguments)
        kind = (device, *(launch.kind() for launch in plan.launches))
        if kind in self._failed:
            raise NotServed
        faults = self._settle(plan, arguments)
        if plan.launches:
            instead = "It goes on with slower settings, which pass its check."
        else:
            instead = "Such calls take the stock path."
            self._failed.add(kind)
        if faults:
            card = getattr(torch.cuda.get_device_properties(device), "name", device)
            warn_once(f"With Triton {triton.__version__} on {card}, the fast scan {faults[0]}. {instead}")
        if not plan.launches:
            raise NotServed if faults else NotServed("these sizes on a card with so little shared memory")
        return plan

    def _settle(self, plan: Plan, arguments: Mapping[str, Any]) -> list[str]:
        """Move on through the settings until the plan is right, or else empty it. Returns the faults on the way."""
        faults = []
        while plan.launches:
            try:
                errors = self.compile(plan)
            except NoSettingWorks as failure:
                errors, plan.launches = [failure.last_error], []
            faults += [f"fails to compile ({type(e).__name__})" for e in errors if not isinstance(e, OutOfResources)]
            if not plan.launches or self._verdict(plan, arguments) == RIGHT:
                break
            faults.append("gives wrong results in its check")
            if all(len(launch.settings) == 1 for launch in plan.launches):
                plan.launches = []
            for launch in plan.launches:  # There is no telling which kernel it was
                launch.settings, launch.compiled = launch.settings[1:] or launch.settings, None
        return faults

    def _verdict(self, plan: Plan, arguments: Mapping[str, Any]) -> str:
        if not plan.is_compiled:
            return RIGHT
        hashes = [launch.compiled.hash for launch in plan.launches]
        # A kernel's hash covers its source, its constants, the options, the architecture and Triton's own files.
        card = getattr(torch.cuda.get_device_properties(plan.device), "name", "")
        key = hashlib.sha256(repr((card, hashes)).encode()).hexdigest()
        if key not in self._verdicts:
            self._verdicts[key] = _load(key) or _save(key, self._check(plan, arguments))
        return self._verdicts[key]

    def _check(self, plan: Plan, arguments: Mapping[str, Any]) -> str:
        """In a new thread, where none of the caller's modes hold: autocast, checkpointing, a graph's capture."""
        return in_new_thread(self._run_example, plan, arguments).result()

    def _run_example(self, plan: Plan, arguments: Mapping[str, Any]) -> str:
        with torch.device("cpu"):  # torch.set_default_tensor_type holds in every thread
            small, expected = self.example(**arguments)
        if plan.device.type == "cuda":
            _take_own_stream(plan.device)
        small = {name: _moved(v, plan.device) if isinstance(v, Tensor) else v for name, v in small.items()}
        described = {name: Buffer(*describe(v)) if isinstance(v, Tensor) else v for name, v in small.items()}
        trial = self.write(plan.device, described)
        assert len(trial.launches) == len(plan.launches), "the example must make the call's launches"
        for launch, real in zip(trial.launches, plan.launches):
            launch.settings = real.settings[:1]
        self.compile(trial)
        trial.run([value for value in small.values() if isinstance(value, Tensor)])
        found = {name: small[name].cpu() for name in expected}
        return RIGHT if all(_close(found[name], expected[name]) for name in expected) else WRONG


def checked(example: Example) -> Callable[[Callable[..., None]], CheckedLauncher]:
    """As launcher.planned, with the check. A setting's number of pipeline stages is called STAGES."""
    return lambda function: CheckedLauncher(function, example)


def _take_own_stream(device: torch.device) -> None:
    """Let this thread use the GPU even while another captures a CUDA graph."""
    if torch.version.cuda:
        relaxed = ctypes.c_int(2)  # CU_STREAM_CAPTURE_MODE_RELAXED, which torch does not offer
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(relaxed))
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())
    while torch.cuda.is_current_stream_capturing():  # Streams come from a pool
        torch.cuda.set_stream(torch.cuda.Stream())


def _moved(t: Tensor, device: torch.device) -> Tensor:
    """With its strides, which t.to(device) keeps only if they leave no gaps."""
    return t.new_empty_strided(t.shape, t.stride(), device=device).copy_(t)


def _close(found: Tensor, expected: Tensor) -> bool:
    """`found` may hold parts that the caller is to add up."""
    error = found.to(expected.dtype).sum_to_size(expected.shape) - expected
    return bool(error.abs().max() <= TOLERANCE * expected.abs().max())


def _load(key: str) -> str | None:
    with contextlib.suppress(OSError):
        path = get_cache_manager(key).get_file("verdict")
        if path and (verdict := Path(path).read_text(errors="replace")) in (RIGHT, WRONG):
            return verdict
    return None


def _save(key: str, verdict: str) -> str:
    """Triton's cache replaces a file in one step, so ranks may write at once. Without a cache, each process checks."""
    with contextlib.suppress(OSError):
        get_cache_manager(key).put(verdict, "verdict", binary=False)
    return verdict
