"""launcher.py, on two small kernels."""

import runpy

import pytest
import torch
from helpers.importing import load
from launch_testing import watch_compiles

# isort: split
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources


@triton.jit
def scale_kernel(x_ptr, bias_ptr, out_ptr, factor, stride_x_row, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    scaled = tl.load(x_ptr + rows * stride_x_row + columns) * factor
    if bias_ptr is not None:
        scaled += tl.load(bias_ptr + columns)
    tl.store(out_ptr + rows * WIDTH + columns, scaled)


@triton.jit
def add_kernel(a_ptr, b_ptr, out_ptr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(out_ptr + at, tl.load(a_ptr + at) + tl.load(b_ptr + at))


@pytest.fixture
def launcher():
    return load("ops.triton.launcher")


@pytest.fixture
def combine(launcher):
    """factor * x + y, for 4 x 8 values."""

    @launcher.planned
    def launches(plan, x, y, out, factor):
        scaled = plan.scratch(4, 8), plan.scratch(4, 8)
        for source, target, times in (x, scaled[0], factor), (y, scaled[1], 1.0):
            plan.launch(
                scale_kernel,
                grid=lambda setting: (4 // setting["ROWS"],),
                settings=[{"ROWS": 4}, {"ROWS": 2}],
                x_ptr=source,
                out_ptr=target,
                factor=times,
                **launcher.strides("x", source, "row"),
                WIDTH=8,
            )
        plan.launch(add_kernel, grid=(1,), a_ptr=scaled[0], b_ptr=scaled[1], out_ptr=out, SIZE=32)

    def assert_right(x, y, factor=2.0):
        out = x.new_empty(4, 8)
        launches(x=x, y=y, out=out, factor=factor)
        assert torch.equal(out, factor * x + y)

    return assert_right


def test_a_repeated_call_asks_triton_nothing(device, combine, monkeypatch):
    asked = watch_compiles(monkeypatch, device)
    x = torch.randn(4, 8, device=device)
    combine(x, x)  # That these are one tensor must not be remembered
    assert set(asked) == {"scale_kernel", "add_kernel"}
    asked.clear()
    combine(torch.randn_like(x), torch.randn_like(x))
    assert not asked


@pytest.mark.parametrize("change", ["stride", "alignment", "value", "type of value"])
def test_a_call_that_differs_gets_its_own_plan(device, combine, monkeypatch, change):
    asked = watch_compiles(monkeypatch, device)
    memory = torch.randn(65, device=device)
    x = memory[:32].view(4, 8)
    combine(x, x)
    asked.clear()
    other = {"stride": memory[:64].view(4, 16)[:, :8], "alignment": memory[1:33].view(4, 8)}.get(change, x)
    combine(other, x, {"value": 4.0, "type of value": 2}.get(change, 2.0))
    assert asked


@pytest.mark.parametrize("error", [OutOfResources(2, 1, "shared memory"), RuntimeError("PassManager::run failed")])
def test_a_setting_that_fails_gives_way_to_the_next(device, launcher, combine, monkeypatch, error):
    def refuse(kernel, keywords):
        if keywords.get("ROWS", 0) > most_rows:
            raise error

    watch_compiles(monkeypatch, device, refuse)
    x, most_rows = torch.randn(4, 8, device=device), 2
    combine(x, x)
    most_rows = 1
    with pytest.raises(launcher.NoSettingWorks, match="scale_kernel") as failure:
        combine(x, x, 4.0)
    assert failure.value.__cause__ is error


def test_ctrl_c_in_the_first_compile_leaves_nothing_behind(device, combine, monkeypatch):
    def interrupt(kernel, keywords):
        if pressed:
            raise KeyboardInterrupt

    watch_compiles(monkeypatch, device, interrupt)
    x, pressed = torch.randn(4, 8, device=device), True
    with pytest.raises(KeyboardInterrupt):
        combine(x, x)
    pressed = False
    combine(x, x)
    doubled = torch.empty_like(x)
    add_kernel[(1,)](x, x, doubled, 32)
    assert torch.equal(doubled, 2 * x)


TWO_KERNELS = """
import triton.language as tl
from triton import JITFunction

SIZE = tl.constexpr(8)

@JITFunction
def shared():
    return SIZE

@JITFunction
def first():
    shared()

@JITFunction
def second():
    shared()
"""


def test_a_kernel_has_one_hash_whichever_is_compiled_first(launcher, monkeypatch, tmp_path):
    def hashes(*order):
        module = runpy.run_path(str(tmp_path / "kernels.py"))
        for name in order:
            launcher.Launch(module[name], None, [{}], {}).compile()
        return module["first"].hash, module["second"].hash

    (tmp_path / "kernels.py").write_text(TWO_KERNELS)
    monkeypatch.setattr(triton.JITFunction, "warmup", lambda kernel, **_: kernel.cache_key)
    assert hashes("first", "second") == hashes("second", "first")


def test_a_tensor_on_another_device_is_named(device, combine):
    x = torch.randn(4, 8, device=device)
    with pytest.raises(ValueError, match=f"y is on meta, but x is on {device}"):
        combine(x, x.to("meta"))


@pytest.mark.parametrize("replayed", [False, True])
def test_a_plan_includes_another_on_views(device, launcher, monkeypatch, replayed):
    @launcher.planned
    def triple(plan, x, out):
        strides = launcher.strides("x", x, "row")
        plan.launch(scale_kernel, grid=(1,), x_ptr=x, out_ptr=out, factor=3.0, **strides, WIDTH=8, ROWS=4)

    @launcher.planned
    def triple_last_columns(plan, x, out):
        plan.include(triple, x=x.split(4, 20)[1].split(12, 8)[1], out=out)

    if replayed:
        watch_compiles(monkeypatch, device)
    for _ in range(2):
        x, out = torch.randn(5, 24, device=device)[1:], torch.empty(4, 8, device=device)
        triple_last_columns(x=x, out=out)
        assert torch.equal(out, 3 * x[:, 16:])
