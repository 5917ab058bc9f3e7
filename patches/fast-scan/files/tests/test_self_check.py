"""self_check.py, on a kernel that is made wrong on purpose."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from helpers.importing import load
from launch_testing import watch_compiles

# isort: split
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

RIGHT, WRONG, NOT_A_NUMBER = ({"ERROR": error, "STAGES": 2} for error in (0.0, 0.5, float("nan")))


@triton.jit(do_not_specialize=["size"])
def double_kernel(x_ptr, out_ptr, size, ERROR: tl.constexpr, STAGES: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at, mask=at < size) + tl.where(at == 3, ERROR, 0.0), mask=at < size)


@pytest.fixture
def self_check(monkeypatch, tmp_path):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(load("utils.warn_once"), "_given", set())
    module = load("ops.triton.self_check")
    module.generation.cache_clear()
    yield module
    module.generation.cache_clear()


@pytest.fixture
def examples_made():
    return []


@pytest.fixture
def doubler(device, self_check, examples_made, monkeypatch):
    """Makes a function with the given settings, as a new process would: it remembers nothing."""
    watch_compiles(monkeypatch, device)

    def example(x, out):
        examples_made.append(x)
        x = torch.linspace(-1, 1, 5, requires_grad=True)
        (slope,) = torch.autograd.grad(x.square().sum(), x)
        return {"x": x.detach(), "out": torch.zeros(5)}, {"out": slope}

    def make(*settings):
        @self_check.checked(example)
        def launches(plan, x, out):
            plan.launch(double_kernel, grid=(1,), settings=settings, x_ptr=x, out_ptr=out, size=x.shape[0])

        @self_check.fast_path
        def double(x):
            out = torch.empty_like(x)
            launches(x=x, out=out)
            return out

        return double

    return make


def call_twice(double, device):
    """Whether calls of two sizes were served, which they must then be rightly; and the warnings."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        results = [double(torch.ones(size, device=device)) for size in (8, 9)]
    assert results == [None, None] or all((result == 2).all() for result in results)
    return results[0] is not None, [str(w.message) for w in said if "fast scan" in str(w.message)]


def test_a_right_kernel_is_checked_once_for_all_sizes_and_processes(device, doubler, examples_made):
    for _ in range(2):
        assert call_twice(doubler(RIGHT), device) == (True, [])
    assert len(examples_made) == 1


@pytest.mark.parametrize("wrong", [WRONG, NOT_A_NUMBER])
def test_a_wrong_kernel_gives_way_to_the_next_setting(device, doubler, wrong):
    served, (warning,) = call_twice(doubler(wrong, RIGHT), device)
    assert served and "gives wrong results" in warning and "slower settings" in warning


def test_with_no_right_setting_the_stock_path_runs(device, doubler, examples_made):
    served, (warning,) = call_twice(doubler(WRONG, NOT_A_NUMBER), device)
    assert not served and "gives wrong results" in warning and "stock path" in warning
    assert not call_twice(doubler(WRONG, NOT_A_NUMBER), device)[0]
    assert len(examples_made) == 2


@pytest.mark.parametrize("spare", [[], [RIGHT | {"STAGES": 1}]])
def test_an_error_of_the_compiler(device, doubler, monkeypatch, spare):
    def refuse(kernel, keywords):
        if keywords["STAGES"] > 1:
            raise RuntimeError("PassManager::run failed")

    watch_compiles(monkeypatch, device, refuse)
    served, (warning,) = call_twice(doubler(RIGHT, *spare), device)
    assert served == bool(spare) and "fails to compile (RuntimeError)" in warning


def test_a_setting_that_is_too_large_for_the_card_is_no_fault(device, doubler, monkeypatch):
    def refuse(kernel, keywords):
        if keywords["STAGES"] > 1:
            raise OutOfResources(2, 1, "shared memory")

    watch_compiles(monkeypatch, device, refuse)
    assert call_twice(doubler(RIGHT, RIGHT | {"STAGES": 1}), device) == (True, [])


def test_a_damaged_verdict_is_made_again(device, doubler, examples_made, tmp_path):
    call_twice(doubler(WRONG), device)
    (verdict,) = tmp_path.glob("*/verdict")
    verdict.write_bytes(b"\xffri")
    assert not call_twice(doubler(WRONG), device)[0]
    assert len(examples_made) == 2 and verdict.read_text() == "wrong"


def test_a_cache_that_cannot_be_written(device, self_check, doubler, examples_made, monkeypatch, tmp_path):
    (tmp_path / "file").touch()  # Unlike a folder's mode, this stops root too
    monkeypatch.setattr(self_check, "get_cache_manager", lambda key: (tmp_path / "file" / key).mkdir())
    assert call_twice(doubler(WRONG, RIGHT), device)[0]
    assert len(examples_made) == 2


def test_eight_ranks_save_one_verdict_at_once(self_check):
    def save_and_load(_):
        return {self_check._save("ab" * 32, "right") and self_check._load("ab" * 32) for _ in range(20)}

    with ThreadPoolExecutor(8) as ranks:
        assert set().union(*ranks.map(save_and_load, range(8))) == {"right"}


@pytest.mark.parametrize("mode", ["inference", "autocast", "saved tensors", "meta"])
def test_the_check_and_the_callers_modes_leave_each_other_alone(device, doubler, examples_made, mode):
    saved, x = [], torch.ones(8, device=device)
    context = {
        "inference": torch.inference_mode(),
        "autocast": torch.autocast("cpu", torch.bfloat16),
        "saved tensors": torch.autograd.graph.saved_tensors_hooks(saved.append, id),
        "meta": torch.device("meta"),
    }[mode]
    with context:
        doubled = doubler(RIGHT)(x)
    assert torch.equal(doubled, 2 * x) and examples_made and not saved


def test_a_default_device_that_holds_in_every_thread(device, self_check, doubler, examples_made, monkeypatch):
    """As after torch.set_default_tensor_type(torch.cuda.HalfTensor), which needs a GPU. Examples draw on the CPU."""

    def elsewhere(function, *arguments):
        with torch.device("meta"):
            return function(*arguments)

    monkeypatch.setattr(self_check, "in_new_thread", functools.partial(self_check.in_new_thread, elsewhere))
    assert call_twice(doubler(RIGHT), device) == (True, []) and examples_made


def test_the_first_call_after_the_main_thread_has_ended(device, doubler, monkeypatch):
    """As in a server whose other threads go on. Python's thread pools then take no more work."""
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert call_twice(doubler(RIGHT), device) == (True, [])


@pytest.mark.parametrize("device", ["gpu"], indirect=True)
def test_the_first_call_within_the_capture_of_a_graph(device, doubler, examples_made):
    x, graph, double = torch.ones(8, device=device), torch.cuda.CUDAGraph(), doubler(WRONG, RIGHT)
    with pytest.warns(UserWarning, match="wrong results"), torch.cuda.graph(graph):
        doubled = double(x)
    x.fill_(3)
    graph.replay()
    assert (doubled == 6).all() and len(examples_made) == 2


@pytest.mark.parametrize(
    "value, majors", [("", [8, 9]), ("0", []), (" Off ", []), ("1", [8, 9, 10, 12]), ("TRUE", [8, 9, 10, 12])]
)
def test_which_cards_are_served(self_check, monkeypatch, value, majors):
    monkeypatch.setenv("MAMBA_FAST_SCAN", value)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=device.index))
    serve = self_check.fast_path(lambda t: t.device.index)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        served = [serve(SimpleNamespace(device=torch.device("cuda", major))) for major in (6, 7, 8, 9, 10, 12)]
    assert [major for major in served if major] == majors
    assert len(said) == (12 in majors)


def test_a_value_that_means_nothing(self_check, monkeypatch):
    monkeypatch.setenv("MAMBA_FAST_SCAN", "fast")
    with pytest.raises(ValueError, match="Set it to 0 or 1"):
        self_check.fast_path(abs)(torch.ones(1))


@pytest.mark.parametrize("major, version, stages", [(9, (3, 6), 2), (10, (3, 5), 1), (12, (3, 7), 1), (10, (3, 8), 2)])
def test_one_stage_where_triton_miscompiles_more(interpreter, self_check, monkeypatch, major, version, stages):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(self_check, "TRITON", version)
    launches = self_check.checked(None)(lambda plan: plan.launch(double_kernel, grid=(1,), settings=[RIGHT]))
    (setting,) = launches.write(torch.device("cpu"), {}).launches[0].settings
    assert setting["STAGES"] == setting.get("num_stages", 2) == stages
