"""What the kernels' regression tests share. Import it before triton.

Without a GPU the kernels run in Triton's interpreter, which keeps their 32-bit arithmetic. An offset wraps
because of a large stride, not a large tensor, so tiny tensors with huge strides show the fault on any machine.
Tests that need a GPU have "gpu" in their name.
"""

import contextlib
import importlib
import math
import mmap
import os
import shutil
import subprocess
import sys
import time
from importlib.metadata import Distribution
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import Autotuner, KernelInterface

ROOT = Path(__file__).resolve().parents[1]
INTERPRET = os.environ.get("TRITON_INTERPRET") == "1"
sys.path.insert(0, str(ROOT))  # Test this tree, not an installed copy


# Importing the code under test


def module(name, **contents):
    made = ModuleType(name)
    vars(made).update(contents)
    return made


@contextlib.contextmanager
def separate_imports(modules):
    """Within this, mamba_ssm's modules are imported anew, and without its __init__.py.

    `modules` maps names to stand-ins, or to None for a package that is not installed. On leaving, it also
    holds what was imported of mamba_ssm, and sys.modules has its earlier entries again.
    """

    def take_out():  # But for the modules that register custom ops, which a process may do only once
        return {
            name: sys.modules.pop(name)
            for name in list(sys.modules)
            if name in modules or (name.partition(".")[0] == "mamba_ssm" and not name.endswith("custom_ops"))
        }

    earlier = take_out()
    sys.modules.update({"mamba_ssm": module("mamba_ssm", __path__=[str(ROOT / "mamba_ssm")]), **modules})
    try:
        yield
    finally:
        modules.update(take_out())
        sys.modules.update(earlier)


_separate = {}  # The modules that load() had to import without the package


def load(name):
    """Import mamba_ssm.<name>, even where the package as a whole needs something that is missing here."""
    if not _separate:
        with contextlib.suppress(ImportError):
            importlib.import_module("mamba_ssm")
    with contextlib.nullcontext() if "mamba_ssm" in sys.modules else separate_imports(_separate):
        return importlib.import_module("mamba_ssm." + name)


@pytest.fixture
def importable():
    """For code that imports while it runs, as torch.compile does: it finds the modules that load() gave."""
    with separate_imports(_separate) if _separate else contextlib.nullcontext():
        yield


# Running kernels


def autotuners():
    """Every autotuned kernel that has been imported."""
    modules = [m for name, m in [*_separate.items(), *sys.modules.items()] if name.startswith("mamba_ssm.ops")]
    return list({id(k): k for m in modules for k in vars(m).values() if isinstance(k, Autotuner)}.values())


@pytest.fixture
def smallest_config(monkeypatch):
    """No tuning, and as many tiles as there can be."""
    torch.manual_seed(0)
    for kernel in autotuners():
        monkeypatch.setattr(kernel, "configs", [min(kernel.configs, key=lambda c: list(c.kwargs.values()))])


def stand_in_for_gpu(monkeypatch):
    """Let the host code, which asks for a CUDA device, run on CPU tensors."""
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=3))
    with contextlib.suppress(AttributeError):  # Half of the interpreter's time goes to a check that it then drops
        monkeypatch.setattr("triton.language.semantic.TritonSemantic.binary_op_sanitize_overflow_impl", lambda *_: None)


@pytest.fixture
def interpreter(monkeypatch):
    if not INTERPRET:
        pytest.skip("needs TRITON_INTERPRET=1")
    stand_in_for_gpu(monkeypatch)


@pytest.fixture(params=["interpreter", "gpu"])
def device(request, monkeypatch):
    """Runs a test twice: on "cpu" in the interpreter, and on "cuda"."""
    if (request.param == "interpreter") != INTERPRET:
        pytest.skip("needs a GPU" if INTERPRET else "needs TRITON_INTERPRET=1")
    if INTERPRET:
        stand_in_for_gpu(monkeypatch)
    return "cpu" if INTERPRET else "cuda"


def reserve(gib):
    """Put that much GPU memory in torch's cache, waiting for other processes to free it, or skip."""
    if not INTERPRET:
        torch.cuda.empty_cache()
        for _ in range(120 if torch.cuda.mem_get_info()[1] > gib << 30 else 0):
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
                return
            time.sleep(1)
    pytest.skip(f"needs a GPU with {gib} GiB free")


def tune(monkeypatch, kernel, configs):
    """Have the autotuner run each config once, and choose the last."""
    timings = iter(range(len(configs), 0, -1))
    monkeypatch.setattr(kernel, "configs", configs)
    monkeypatch.setattr(kernel, "cache", {})
    monkeypatch.setitem(vars(kernel), "do_bench", lambda call, quantiles: call() or [next(timings)] * 3)


def fill_new_memory(monkeypatch, value):
    """Make torch.empty and its kin return `value`, such as NaN, so that what no kernel writes shows."""

    def filling(allocate):
        def allocate_filled(*args, **kwargs):
            t = allocate(*args, **kwargs)
            real = torch.compiler.is_dynamo_compiling() or type(t) is torch.Tensor  # Inductor allocates fake ones
            return t.fill_(value) if real and t.is_floating_point() and not t.requires_grad else t

        return allocate_filled

    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        monkeypatch.setattr(owner, name, filling(getattr(owner, name)))


# Inputs and comparisons


def integers(*shape, **options):
    """Small whole numbers as floats. Their sums are exact, so the order of summing cannot matter."""
    t = torch.empty(shape, **options)
    return t if t.is_meta else t.random_(-2, 3)


def assert_equal(results, expected):
    assert len(results) == len(expected)
    different = [i for i, (a, b) in enumerate(zip(results, expected)) if not (a is b is None or torch.equal(a, b))]
    assert not different, f"results {different} differ"


def assert_all_close(results, expected, rtol, atol):
    if isinstance(expected, tuple):
        assert len(results) == len(expected)
        for pair in zip(results, expected):
            assert_all_close(*pair, rtol, atol)
    elif expected is None:
        assert results is None
    else:
        assert results.shape == expected.shape and torch.allclose(results, expected, rtol, atol)


def one_chunk(device):
    """One chunk of 64 tokens, with one head of 64 and a state of 64."""
    torch.manual_seed(0)
    x, z, out, dout, B = torch.randn(5, 1, 64, 1, 64, device=device).unbind()
    cb, states = torch.randn(2, 1, 1, 1, 64, 64, device=device).unbind()
    dt = torch.rand(1, 1, 1, 64, device=device)
    return SimpleNamespace(
        x=x,
        z=z,
        out=out,
        dout=dout,
        B=B,
        cb=cb,
        states=states,
        dt=dt,
        dA=-0.1 * dt.cumsum(-1),
        D=torch.randn(1, device=device),
    )


def untouched(numel, dtype):
    """Zeros that cost nothing until they are written."""
    memory = mmap.mmap(-1, numel * dtype.itemsize, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


def spread(t, strides):
    """Copy t, giving the axis whose size is a key of `strides` that stride.

    The copy starts 2**32 elements in, so a wrapped offset finds zeros.
    """
    if t.dim() < 2:  # Some kernels take no stride for a vector
        return t.clone()
    layout, step = [], 1
    for size in reversed(t.shape):
        layout.insert(0, strides.get(size, step))
        step *= 1 if size in strides else size
    span = 2**32 + 1 + sum((size - 1) * stride for size, stride in zip(t.shape, layout))
    return untouched(span, t.dtype).as_strided(t.shape, layout, 2**32).copy_(t)


@contextlib.contextmanager
def new_buffers_through(place):
    """Within this, torch.empty, torch.zeros and their _like forms give place(zeros)."""

    def placing(zeros):
        return lambda *args, **kwargs: place(zeros(*args, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        for name, zeros in ("", torch.zeros), ("_like", torch.zeros_like):
            patch.setattr(torch, "empty" + name, placing(zeros))
            patch.setattr(torch, "zeros" + name, placing(zeros))
        yield patch


def assert_same_when_spread(run, inputs, strides):
    """Spread the inputs, and every buffer that the host code allocates. No bit of the results may change."""
    results = []
    for layout in {}, strides:
        with new_buffers_through(lambda t, layout=layout: spread(t, layout)):
            torch.manual_seed(0)
            results.append(run(SimpleNamespace(**{name: spread(t, layout) for name, t in inputs.items()})))
    assert_equal(results[1], results[0])


def ultra_projection(*rows):
    """z, x, B, C, dt as views of Nemotron 3 Ultra's projection, with live data where a wrapped read lands."""
    memory = integers(2**31 + math.prod(rows) * 35072, dtype=torch.bfloat16, device="cuda")
    return memory[2**31 :].view(*rows, 35072).split([16384, 16384, 1024, 1024, 256], dim=-1)


def assert_tail_same_alone(run, inputs, seqlen, chunk_size=128):
    """The last two chunks of the last batch rows must equal those chunks computed alone. Needs exact sums."""
    nchunks = math.ceil(seqlen / chunk_size)
    start = {seqlen: (nchunks - 2) * chunk_size, nchunks: nchunks - 2}

    def tail(t):
        t = t[tuple(slice(start.get(size), None) for size in t.shape)]
        return t[-2:] if t.dim() > 1 else t

    whole = run(SimpleNamespace(**inputs))
    alone = run(SimpleNamespace(**{name: tail(t) for name, t in inputs.items()}))
    for got, expected in zip(whole, alone):
        if got.dim() > 1:  # The others are sums over all tokens
            assert torch.equal(tail(got), expected)


def assert_last_rows_same_alone(run, *inputs):
    alone = run(*[t[-16:].contiguous() for t in inputs])
    assert_equal([t[-16:] for t in run(*inputs)], alone)


# Grids


class Launch(Exception):
    pass


def assert_grid_fits(run, inputs, monkeypatch):
    """Run the host code on meta tensors as far as the launch, and hold its grid to CUDA's limits."""

    def stop(kernel, *args, grid, **kwargs):
        raise Launch(*grid({**kernel.configs[0].kwargs, **kwargs}))

    monkeypatch.setattr(Autotuner, "run", stop)
    with pytest.raises(Launch) as launch:
        run(SimpleNamespace(**inputs))
    assert all(size <= limit for size, limit in zip(launch.value.args, (2**31 - 1, 65535, 65535))), launch.value


def assert_same_with_swapped_axes(run, inputs, monkeypatch):
    """Whichever axis of the grid trades places with the first, each program must still find its own part."""
    usual = run(SimpleNamespace(**inputs))
    for axis in 1, 2:
        monkeypatch.setattr(load("ops.triton.indexing"), "long_axis", lambda grid, axis=axis: axis)
        assert_equal(run(SimpleNamespace(**inputs)), usual)


# Kernels that choose their index type and grid at each launch

POOL_BYTES = 11 << 30


@pytest.fixture(params=["interpreter", "gpu"])
def pool(request, monkeypatch):
    """Memory for tensors with huge strides, for the kernels in the test module's `ops`. Few pages are touched."""
    torch.manual_seed(0)
    for kernel in autotuners():
        monkeypatch.setattr(kernel, "configs", kernel.configs[:1])
    if request.param == "gpu":
        reserve(12)
        return torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda")
    if not INTERPRET:
        pytest.skip("needs TRITON_INTERPRET=1")
    stand_in_for_gpu(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for name in "cos", "sin", "tanh", "sech2":  # The interpreter cannot run PTX, and any function will do
        monkeypatch.setattr(request.module.ops, name + "_approx", lambda x: tl.cos(x), raising=False)
    return untouched(2 * POOL_BYTES, torch.uint8)[POOL_BYTES:]


def assert_same_in_pool(pool, run, inputs, axis, size, stride):
    """Give `stride` to each input and buffer that has `size` on `axis`. No bit of the results may change."""
    results = []
    for step in 2**22, stride:
        starts = iter(range(0, 2**22, 2**16))

        def place(t, step=step, starts=starts):
            if t.dim() < 2 or t.shape[axis : axis + 1] != (size,):
                return t.to(pool.device, copy=True)
            strides = list(t.select(axis, 0).clone(memory_format=torch.contiguous_format).stride())
            strides.insert(axis, step)
            return pool[next(starts) :].view(t.dtype).as_strided(t.shape, strides).copy_(t)

        with new_buffers_through(place) as patch:
            patch.setattr(torch.Tensor, "is_contiguous", lambda *_, **__: True)
            outputs = run(**{name: place(t) for name, t in inputs.items()})
        results.append([t.clone() for t in outputs if t is not None])
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)


def assert_same_past_grid_limit(pool, run, inputs):
    """Make 2 the limit of the grid's later axes. Every launch must keep to it, and no bit of the results may change."""
    inputs = {name: t.to(pool.device) for name, t in inputs.items()}
    grids, launch = [], KernelInterface.__getitem__
    with new_buffers_through(lambda t: t) as patch:
        expected = run(**inputs)
        with contextlib.suppress(ImportError):  # Without it the launches below show the fault
            patch.setattr(load("ops.triton.indexing"), "GRID_LIMIT", 2)
        patch.setattr(KernelInterface, "__getitem__", lambda kernel, grid: grids.append(grid) or launch(kernel, grid))
        torch.testing.assert_close(run(**inputs), expected, rtol=0, atol=0)
    assert max(max((grid({"CHUNK_SIZE": 32}) if callable(grid) else grid)[1:]) for grid in grids) <= 2


def assert_long_batch_ends_right(run, inputs):
    """At a batch of 65537, which CUDA allows on the grid's first axis only."""
    inputs = {name: t.cuda() for name, t in inputs.items()}
    last = {name: t[-2:] if len(t) == 65537 else t for name, t in inputs.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "empty", torch.zeros)
        pairs = [(a[-2:], b) for a, b in zip(run(**inputs), run(**last)) if a is not None and len(a) == 65537]
    assert pairs
    torch.testing.assert_close(*zip(*pairs), rtol=0, atol=0)


# Packaging


def copy_sources(folder):
    shutil.copytree(ROOT / "mamba_ssm", folder / "mamba_ssm", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ["setup.py", "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / name, folder)


def run_python(script, *arguments, cwd=ROOT, **env):
    """What a script prints in a new process."""
    run = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **env},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def requirements(folder):
    """What pip reads from a wheel of this tree."""
    copy_sources(folder)
    run_python('import runpy; runpy.run_path("setup.py")', "-q", "egg_info", cwd=folder, **cuda_build(False))
    return [Requirement(line) for line in Distribution.at(folder / "mamba_ssm.egg-info").requires]


def cuda_build(wanted):
    """The variables by which setup.py is told, in every version, whether to compile the extension."""
    return {"MAMBA_KEEP_CUDA_BUILD": str(wanted).upper(), "MAMBA_SKIP_CUDA_BUILD": str(not wanted).upper()}


# Runs setup.py as on a machine with CUDA 12.8 and a matching torch, up to the call of setup()
CONFIGURE = """
import runpy, sys
from unittest import mock
import setuptools

torch = mock.Mock(__version__="2.8.0", version=mock.Mock(hip=None, cuda="12.8"))
sys.modules.update({"torch": torch, "torch.utils.cpp_extension": mock.Mock(CUDA_HOME="cuda", CUDAExtension=dict)})
with mock.patch("setuptools.setup") as setup:
    with mock.patch("subprocess.check_output", return_value="Cuda compilation tools, release 12.8, V12.8.61"):
        runpy.run_path("setup.py")
arguments = setup.call_args.kwargs
"""
