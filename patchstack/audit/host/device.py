"""What the pretended H100 answers to torch, to Triton and to `nvidia-smi`. Nothing here computes or waits."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest.mock import patch
from uuid import UUID

import torch
from triton.backends.nvidia.driver import CudaDriver

from patchstack.audit.host import blame
from patchstack.audit.report import Remark

CUDA = torch.device("cuda", 0)
PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 << 20,
    clock_rate=1_980_000,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    is_integrated=0,
    is_multi_gpu_board=0,
    uuid=UUID(int=0),
    gcnArchName="",
)


def returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _Idle(nullcontext[Any]):
    """A device guard, stream or event."""

    cuda_stream = stream_id = device_index = priority = 0
    device = CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    synchronize = wait_stream = wait_event = record = wait = returning(None)
    query = returning(True)
    elapsed_time = returning(1000.0)  # Milliseconds: so long that a benchmark repeats its work as little as it can.

    def is_capturing(self) -> bool:
        return Graph.capturing is not None

    def record_event(self, event: object = None) -> object:
        return event or self


class Graph:
    """A CUDA graph. Its steps run as they are captured, and again at each replay, when its tensors may hold others."""

    capturing: ClassVar["Graph | None"] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.steps: list[Callable[[], object]] = []

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        Graph.capturing, self.steps = self, []

    def capture_end(self) -> None:
        Graph.capturing = None

    def replay(self) -> None:
        for step in self.steps:
            step()

    reset = instantiate = register_generator_state = pool = returning(None)


@contextmanager
def _capture(cuda_graph: Graph, *args: Any, **kwargs: Any) -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


class CudaGenerator(torch.Generator):
    """Its state is a seed and an offset, which Triton kernels are given."""

    def get_state(self) -> torch.Tensor:
        return torch.zeros(16, dtype=torch.uint8, device="cpu")

    get_offset = returning(0)
    set_state = set_offset = returning(None)


def _needs_a_real_one() -> None:
    raise RuntimeError(blame.lacking("answer to this call of torch.cuda"))


_STREAM, _GENERATOR = _Idle(), CudaGenerator()
_NOTHING_TO_DO = ("set_device", "set_stream", "synchronize", "empty_cache", "init", "graph_pool_handle")
_MEMORY = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
TORCH_CUDA: dict[str, Any] = {
    **dict.fromkeys(("device", "device_of", "stream", "Stream", "Event", "_DeviceGuard"), _Idle),
    **dict.fromkeys(("current_stream", "default_stream"), returning(_STREAM)),
    **dict.fromkeys((*_NOTHING_TO_DO, "reset_peak_memory_stats", "reset_max_memory_allocated"), returning(None)),
    **dict.fromkeys((*_MEMORY, "current_device", "_exchange_device", "_maybe_exchange_device"), returning(0)),
    **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"), returning(True)),
    **dict.fromkeys(("device_count", "_device_count_nvml"), returning(1)),
    "default_generators": (_GENERATOR,),
    "get_rng_state": lambda *_, **__: _GENERATOR.get_state(),
    "set_rng_state": returning(None),
    "initial_seed": torch.initial_seed,
    "get_device_properties": returning(PROPERTIES),
    "get_device_name": returning(PROPERTIES.name),
    "get_device_capability": returning((PROPERTIES.major, PROPERTIES.minor)),
    "get_arch_list": returning(["sm_80", "sm_86", "sm_90"]),
    "mem_get_info": returning((PROPERTIES.total_memory, PROPERTIES.total_memory)),
    "CUDAGraph": Graph,
    "graph": _capture,
    "make_graphed_callables": lambda callables, *_, **__: callables,
    "is_current_stream_capturing": _STREAM.is_capturing,
    "_lazy_init": _needs_a_real_one,  # Whatever else would touch the device calls this first.
}
TORCH_C: dict[str, Any] = {
    **dict.fromkeys(("_get_accelerator", "_accelerator_getAccelerator"), returning(torch.device("cuda"))),
    **dict.fromkeys(("_accelerator_getDeviceIndex", "_cuda_getDevice", "_cuda_getCurrentRawStream"), returning(0)),
    **dict.fromkeys(("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"), returning(0)),
    **dict.fromkeys(("_accelerator_setDeviceIndex", "_accelerator_synchronizeDevice"), returning(None)),
    "_accelerator_getStream": returning(_STREAM),
    "_accelerator_setStream": returning(None),
    "_cuda_getDeviceCount": returning(1),
    "_has_cuda": True,
}


class _Utilities:
    @staticmethod
    def get_device_properties(_: int) -> dict[str, int]:
        return {
            "max_shared_mem": PROPERTIES.shared_memory_per_block_optin,
            "max_num_regs": PROPERTIES.regs_per_multiprocessor,
            "multiprocessor_count": PROPERTIES.multi_processor_count,
            "warpSize": PROPERTIES.warp_size,
            "sm_clock_rate": PROPERTIES.clock_rate,
            "mem_clock_rate": PROPERTIES.memory_clock_rate,
            "mem_bus_width": PROPERTIES.memory_bus_width,
        }


def _benchmark(call: Callable[[], object], quantiles: tuple[float, ...] = (), **_: Any) -> float | list[float]:
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


class Driver(CudaDriver):  # type: ignore[misc]
    """Triton's own driver, less what loads native code."""

    utils = _Utilities()
    get_current_device = get_current_stream = returning(0)
    get_device_capability = TORCH_CUDA["get_device_capability"]
    __init__ = set_current_device = clear_cache = get_empty_cache_for_benchmark = returning(None)
    get_benchmarker = returning(_benchmark)
    is_active = returning(True)


@contextmanager
def nvidia_smi() -> Iterator[None]:
    """Some libraries run it to learn whose GPU they have. A real one, being earlier on the path, is preferred."""
    with TemporaryDirectory(prefix="patchstack-gpu-") as folder:
        program, refused = Path(folder, "nvidia-smi"), Path(folder, "refused")
        program.write_text(
            f'#!/bin/sh\ncase "$*" in\n""|-L|--list-gpus) echo "GPU 0: {PROPERTIES.name}" ;;\n'
            f'*) echo "$*" > {shlex.quote(str(refused))}; exit 1 ;;\nesac\n'
        )
        program.chmod(0o700)
        _refusals.append(refused)
        try:
            with patch.dict(os.environ, PATH=os.environ.get("PATH", os.defpath) + os.pathsep + folder):
                yield
        finally:
            _refusals.remove(refused)


_refusals: list[Path] = []


def unanswered() -> list[Remark]:
    """All that was asked of the pretended GPU in vain."""
    asked = [file.read_text(errors="replace").strip() for file in _refusals if file.exists()]
    return [*blame.unanswered, *(Remark(f"nvidia-smi {each}", "the pretended GPU has no answer") for each in asked)]
