"""Host code as libraries write it runs unchanged with no GPU, and leaves torch as it was."""

import ctypes
import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
import triton
import triton.language as tl
from torch.utils._triton import has_triton
from torch.utils.checkpoint import checkpoint

from patchstack.audit import audit, canary, find
from patchstack.audit.analysis.arithmetic import RULES
from patchstack.audit.host import lower
from patchstack.errors import PatchstackError

WIDE = 2**20


@triton.jit
def fill(X, stride):
    tl.store(X + tl.program_id(0) * stride, 0.0)


def launch(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    out = torch.empty(x.shape, device=x.device)
    with torch.cuda.device(x.device.index):
        fill[(len(x),)](out, out.stride(0))
    return out


def rows(count=2049):
    return torch.empty(count, WIDE, device="meta", requires_grad=True)


class InBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 2)
    backward = staticmethod(lambda _, grad: launch(grad))


custom = torch.library.custom_op("audit_test::custom", launch, mutates_args=(), device_types="cuda")
custom.register_fake(torch.empty_like)

library = torch.library.Library("audit_test", "FRAGMENT")
for name in ("registered", "native"):
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, torch.empty_like, "Meta")
library.impl("registered", launch, "CUDA")


@torch.library.triton_op("audit_test::wrapped", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(fill)[(len(x),)](out, WIDE)
    return out


def on_default_device():
    with torch.device("cuda"):
        launch(torch.empty(2049, WIDE))


def precompiled():
    x = rows()
    kernel = fill.warmup(x, WIDE, grid=(1,))
    kernel._init_handles()
    kernel[(2049, 1, 1)](x, WIDE)


def compiled_ahead():
    triton.compile(triton.compiler.ASTSource(fill, {"X": "*fp32", "stride": "i32"}))[(2049, 1, 1)](rows(), WIDE)


def by_address():
    x = rows()
    fill[(2049,)](SimpleNamespace(dtype=x.dtype, data_ptr=lambda: x.data_ptr() + 8), WIDE)


def under_autocast():
    with torch.autocast("cuda", torch.bfloat16):
        launch(rows())


def with_data_replaced():
    layer = torch.nn.Linear(1, 1)
    layer.weight.data = torch.randn(2049, WIDE, device="cuda", generator=torch.Generator("cuda"))
    launch(layer.weight)


WAYS = {
    "data_replaced": with_data_replaced,
    "cuda_by_name": lambda: launch(torch.empty(2049, WIDE, device="cuda:0")),
    "moved": lambda: launch(torch.zeros(1).cuda().to("cuda").expand(2049, WIDE)),
    "module": lambda: launch(torch.nn.Linear(1, 1).cuda().to("cuda").weight.expand(2049, WIDE)),
    "default_device": on_default_device,
    "backward": lambda: InBackward.apply(rows()).sum().backward(),
    "checkpoint": lambda: checkpoint(InBackward.apply, rows(), use_reentrant=False).sum().backward(),
    "custom_op": lambda: custom(rows()),
    "library": lambda: torch.ops.audit_test.registered(rows().detach()),
    "triton_op": lambda: wrapped(rows()),
    "compiled": lambda: torch.compile(launch, fullgraph=True)(rows()),
    "precompiled": precompiled,
    "compiled_ahead": compiled_ahead,
    "by_address": by_address,
    "benchmarked": lambda: triton.testing.do_bench(lambda: launch(rows())),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_launch_is_seen(way):
    report = audit(WAYS[way])
    assert [(finding.kernel, finding.program_id) for finding in report.findings] == [("fill", (2048, 0, 0))]
    assert bool(report.not_analysed) == (way == "compiled")


def test_a_binary_keeps_its_types():
    def run(first):
        fill.warmup(rows(), first, grid=(1,))[(2, 1, 1)](rows(), 2**31)

    assert audit(run, first=2**31).safe
    assert audit(run, first=2).errors


@triton.jit
def by_slot(X, Slots, stride):
    tl.store(X + tl.load(Slots) * stride, 0.0)


def test_a_replayed_graph_finds_new_values():
    def run(slot):
        graph, slots = torch.cuda.CUDAGraph(), torch.tensor([7], dtype=torch.int32, device="cuda")
        with torch.cuda.graph(graph):
            by_slot[(1,)](rows(), slots, WIDE)
        slots.fill_(slot)
        graph.replay()

    assert audit(run, slot=2047).safe
    assert audit(run, slot=2048).errors


def caught(step):
    with suppress(Exception):
        step()


def test_small_integer_tensors_can_be_read():
    def run():
        starts = torch.zeros(3, dtype=torch.int32, device="cuda")
        starts[1:] = torch.tensor([49, 2000], device="meta").cumsum(0)
        assert starts.diff().tolist() == [49, 2000]
        assert starts.nonzero().shape == (2, 1)
        launch(rows(starts[-1].item()))

    report = audit(run)
    assert report.errors
    assert not report.not_analysed


@pytest.mark.parametrize(
    ("step", "subject"),
    [
        (lambda x: x.sum().item(), __file__),
        (lambda x: x.expand(2**20, 2, WIDE).cpu(), __file__),
        (lambda x: x[x > 0], __file__),
        (lambda x: torch.ops.audit_test.native(x.detach()), "audit_test::native"),
        (lambda x: torch.randint(9, (1,), device="cuda").item(), __file__),
        (lambda x: torch.compile(lambda x: x + 1)(x), __file__),
        (lambda x: torch.compile(lambda: torch.compiler.is_compiling() and launch(rows()))(), __file__),
        (lambda x: torch.randint(9, (1,)).item(), __file__),
        (lambda x: torch.randperm(9).tolist(), __file__),
        (lambda x: random.randrange(9), __file__),
        (lambda x: numpy.random.default_rng(0).integers(9), __file__),
        (lambda x: caught(torch.cuda.cudart), __file__),
        (lambda x: caught(lambda: ctypes.CDLL("libcuda.so.1")), __file__),
        (lambda x: Path("/dev/nvidia0").exists(), __file__),
        (lambda x: fill[(1,)](SimpleNamespace(dtype=x.dtype, data_ptr=lambda: 4096), WIDE), "fill"),
    ],
)
def test_what_the_host_hides_is_listed(step, subject):
    report = audit(lambda: step(launch(rows(2))))
    assert report.kernels == ["fill"]
    assert not report.safe
    assert report.not_analysed[0].subject.startswith(subject)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("step", [torch.nn.functional.dropout, torch.sort, lambda x: torch.conv1d(x, x[None])])
def test_native_code_may_call_a_replaced_operator(step, mode):
    def run(replaces):
        with torch.library._scoped_library("aten", "IMPL") as library, mode():
            if replaces:
                library.impl("native_dropout", lambda x, *_: (launch(x), x.bool()), "CUDA")
            step(launch(rows(2)))

    assert audit(run, replaces=False).safe
    assert "may call operators that were replaced" in str(audit(run, replaces=True))


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the real one answers")
def test_a_question_that_nvidia_smi_cannot_answer_is_listed():
    report = audit(lambda: (launch(rows(2)), subprocess.run(["nvidia-smi", "topo"])))
    assert [gap.subject for gap in report.not_analysed] == ["nvidia-smi topo"]


@pytest.mark.parametrize("step", [torch.cuda.cudart, lambda: triton.runtime.driver.active.utils.load_binary])
def test_a_failure_of_the_pretence_is_not_put_on_the_user(step):
    with pytest.raises(PatchstackError, match="the audit's pretended GPU cannot run") as raised:
        audit(lambda: step())
    assert "may well be right on a real GPU" in raised.value.hint


def test_remembered_layouts_are_torchs_own():
    def layouts():
        for size in (3, 5, 3):
            x = torch.empty(size, 4, device="meta")
            half, whole = x.half(), x.long()
            results = [
                x + 1,
                half * x,
                x.t() + 1,
                x > 0,
                x + x[:1],
                whole * 2,
                whole * 2.0,
                half * x.sum(),
                x.t().clone(),
            ]
            results += [x.sum(0), x.t().reshape(-1), torch.cat([x, x]), x.mul_(2), x[:, ::2].exp(), x @ x.t()]
            yield [(result.shape, result.stride(), result.dtype) for result in results]

    seen = []
    audit(lambda: seen.extend(layouts()))
    assert seen == list(layouts())


def test_no_launch_is_not_safe():
    assert not audit(rows).safe


def test_an_untested_triton_must_first_give_known_answers(monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    monkeypatch.setattr(canary, "_finds_known_edges", canary._finds_known_edges.__wrapped__)
    assert audit(lambda: launch(rows(2))).safe
    monkeypatch.setitem(RULES, "arith.muli", RULES["arith.addi"])
    [gap] = audit(lambda: launch(rows(2))).not_analysed
    assert gap.subject == "Triton 4.0.0"


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 64, 4096, 32)], key=["rows"])
@triton.heuristics({"EVEN": lambda args: args["rows"] % args["BLOCK"] == 0})
@triton.jit
def tuned(X, rows, stride, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK <= 64)
    X += tl.program_id(0).to(tl.int64) * BLOCK * stride
    tl.store(X + tl.arange(0, BLOCK) * stride, 0.0)


def test_every_config_that_compiles_is_checked():
    def run(stride):
        tuned[lambda meta: (triton.cdiv(128, meta["BLOCK"]),)](rows(), 128, stride)
        assert tuned.best_config in tuned.configs

    assert audit(run, stride=2**25).safe
    assert [finding.config for finding in audit(run, stride=2**26).findings] == [{"BLOCK": "64"}]


class OwnTuner(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())


def test_a_librarys_own_tuner_and_its_cached_binary_hide_no_config():
    own = OwnTuner(tuned.fn, tuned.arg_names, tuned.configs, [], None, None)
    binaries = []
    assert audit(lambda: binaries.append(own[(2,)](rows(), 128, 2**26))).errors
    assert audit(lambda: binaries[0][(2, 1, 1)](rows(), 128, 2**26, 32, True)).errors
    assert "only one config" in str(audit(lambda: binaries[0][(2, 1, 1)](rows(), 96, 2**26, 32, True)).not_analysed)


@triton.jit
def two_strides(X, outer, inner):
    tl.store(X + tl.program_id(0).to(tl.int64) * outer + tl.program_id(1) * inner, 0.0)


def test_a_wider_argument_needs_a_new_reading_only_if_it_changes_the_arithmetic(monkeypatch):
    def errors(outer, inner):
        return len(audit(lambda: two_strides[3, 3](rows(), outer, inner)).errors)

    read, real = [], lower._lower
    monkeypatch.setattr(lower, "_lower", lambda *inputs: read.append(inputs) or real(*inputs))
    assert (errors(2, 2), errors(2**33, 2), errors(2**33, 2**30), len(read)) == (0, 0, 1, 1)
    assert (errors(2**33, 2**33), len(read)) == (0, 2)


def test_find_sees_a_failure_that_larger_sizes_do_not_have():
    def run(stride):
        fill[(3,)](rows(), stride)

    assert audit(run, stride=2**33).safe
    assert find(run, "stride", 1, 2**33).first_bad == 2**30
    assert find(run, "stride", 2**30 + 5, 2**33).first_bad == 2**30 + 5
    assert find(run, "stride", 1, 2**30 - 1).first_bad is None


def test_a_search_that_is_told_to_end_does():
    def run(count):
        calls.append(count)
        raise SystemExit(143)  # As the command does on SIGTERM.

    calls = []
    with pytest.raises(SystemExit):
        find(run, "count", 1, 9)
    assert calls == [1]


def test_a_failure_names_its_line_and_torch_is_restored():
    def run(size):
        assert has_triton() and torch.get_device_module() is torch.cuda
        raise ValueError("too big")

    def state():
        answers = torch.cuda.is_available(), torch.get_device_module(), has_triton(), shutil.which("nvidia-smi")
        return *answers, torch.cuda.get_device_properties, triton.JITFunction.run, set(torch.library._impls)

    before = state()
    with pytest.raises(PatchstackError, match=r"run\(size=3\) raised ValueError: too big\n  at .*test_host.py"):
        audit(run, size=3)
    assert state() == before
    assert not rows().is_cuda
    assert rows().device.type == "meta"
