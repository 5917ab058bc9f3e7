"""Small programs that reach their kernels in the ways that libraries do. They run on a GPU, and under the audit.

On a GPU, `python programs.py FILE` writes down what each launches. real_launches.json is such a file.
"""

import json
import shutil
import subprocess
import sys
from unittest.mock import patch

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


@triton.jit
def touch(X, n, NOTE: tl.constexpr):
    tl.load(X + tl.program_id(0) * n, mask=n == 0)


def new(*shape, dtype=torch.float32, **options):
    return torch.ones(shape or (4, 4), dtype=dtype, device="cuda", **options)


def seen(x, note=""):
    touch[(2,)](x, 8, note)
    return x


def tell(**answers):
    """The answers become a constant of a launch, and so a part of the record."""
    seen(new(), " ".join(f"{name}={answer}" for name, answer in answers.items()))


@program
def asks_torch():
    from torch._dynamo.device_interface import get_interface_for_device
    from torch.utils import _triton

    tell(
        available=torch.cuda.is_available(),
        any=torch.cuda.device_count() > 0,
        built=torch.backends.cuda.is_built(),
        compiled=(torch.cuda._is_compiled(), torch._C._cuda_getDeviceCount() > 0),
        libraries=(torch.backends.cudnn.is_available(), torch.backends.cuda.is_flash_attention_available()),
        versions=(bool(torch.version.cuda), torch.version.hip),
        accelerator=(torch.accelerator.is_available(), torch.accelerator.current_accelerator()),
        index=torch.accelerator.current_device_index(),
        module=torch.get_device_module().__name__,
        triton=(_triton.has_triton(), _triton.has_triton_tma_device()),
        interface=get_interface_for_device("cuda").get_device_properties(0).major,
        architectures="sm_90" in torch.cuda.get_arch_list(),
        formats=(torch.cuda.is_bf16_supported(), torch.cuda.is_tf32_supported()),
    )


@program
def asks_a_tensor():
    x = new()
    with torch.device("cuda"):
        default = torch.get_default_device().type
    tell(
        flags=(x.is_cuda, x.is_cpu, x.is_meta),
        device=(x.device, x.get_device(), default),
        type=(x.type(), isinstance(x, torch.cuda.FloatTensor), x.type(torch.cuda.HalfTensor).dtype),
        has_memory=x.data_ptr() != 0,
        initialized=torch.cuda.is_initialized(),
    )


@program
def asks_triton_and_the_system():
    driver = triton.runtime.driver.active
    tell(
        target=driver.get_current_target(),
        active=(driver.is_active(), triton.backends.backends["nvidia"].driver.is_active()),
        driver=isinstance(driver, triton.backends.backends["nvidia"].driver),
        device=driver.get_active_torch_device(),
        shared=driver.utils.get_device_properties(0)["max_shared_mem"],
        tool=shutil.which("nvidia-smi") and subprocess.run("nvidia-smi", capture_output=True).returncode,
    )


class InHalf(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float16)
    def forward(_, x):
        return seen(x.clone(), "forward")

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(_, grad):
        return seen(grad.contiguous(), "backward")


in_half = torch.library.custom_op(
    "programs::in_half", lambda x: seen(x.clone()), mutates_args=(), schema="(Tensor x) -> Tensor"
)
in_half.register_autocast("cuda", torch.float16)


@torch.library.custom_op("programs::product", mutates_args=())
def product(x: torch.Tensor) -> torch.Tensor:
    return seen(x @ x, "in an operator")


@program
def autocast_in_operators():
    with torch.autocast("cuda", torch.bfloat16):
        product(new())
        with torch.inference_mode():
            seen(F.linear(new(), new()), "in inference mode")
    product(new())


@program
def generators():
    generator = torch.Generator("cuda").manual_seed(1)
    states = generator.get_state(), torch.cuda.default_generators[0].get_state(), torch.cuda.get_rng_state()
    seen(torch.randn(4, device="cuda", generator=generator), str([len(state) for state in states]))


@program
def autocast():
    x, half = new(requires_grad=True), new(dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        results = {
            "matmul": x @ half,
            "linear": F.linear(half, x, x[0]),
            "einsum": torch.einsum("ij,jk", x, x),
            "conv": F.conv1d(x, x[..., None]),
            "attention": F.scaled_dot_product_attention(x[None], x[None], x[None]),
            "exp": half.exp(),
            "power": half**2,
            "sum": half.sum(0),
            "asked": half.sum(0, dtype=torch.float16),
            "integers": new(dtype=torch.int32).sum(),
            "softmax": F.softmax(half, 0),
            "norm": F.layer_norm(half, (4,)),
            "normalize": F.normalize(half),
            "loss": F.mse_loss(half, half),
            "narrow": torch.addcmul(half, half, half),
            "widest": torch.dot(half[0], x[0]),
            "silu": F.silu(half),
            "double": x.double() @ x.double(),
            "host": torch.ones(2, 2) @ torch.ones(2, 2),
        }
        with torch.autocast("cuda", enabled=False):
            results["off"] = x @ x
        tell(enabled=torch.is_autocast_enabled(), **{name: str(out.dtype)[6:] for name, out in results.items()})
        out = InHalf.apply(x)
        in_half(x.detach())
    out.sum().backward()
    seen(x @ x, "after")


@program
def overrides():
    def serving(note):
        return lambda x, *_, **__: seen(torch.empty_like(x), note)

    library = torch.library.Library("aten", "IMPL")
    library.impl("neg", serving("plain"), "CUDA")
    library.impl("add.Tensor", serving("overload"), "CUDA")
    library.impl("square", serving("composite"), "CUDA")
    library.impl("tanh", serving("autograd"), "AutogradCUDA")
    library.impl("cos", serving("called by torch"), "CUDA")
    library.impl("copy_", lambda x, *_: seen(x, "a part of clone"), "CUDA")
    library.impl("abs", serving("never: it is on the host"), "CUDA")
    try:
        x = new()
        (-x + x).square().tanh()
        new(requires_grad=True).sin().backward(x)
        x.t().contiguous()
        torch.ones(2).abs()
    finally:
        library._destroy()
    -new(dtype=torch.float16).square().tanh()


@program
def integers_by_value():
    for n in (1, 2**31 - 1, 2**31, True):
        touch[(1,)](new(), n, "")


@program
def warmed_up():
    x = new()
    touch.warmup(x, 2**40, "wide", grid=(1,))[(3, 1, 1)](x, 8, "wide")
    touch.warmup(torch.float16, 1, "one", grid=(1,))[(3, 1, 1)](x, 8, "one")
    touch.warmup(x, 8, "never", grid=(1,))
    binary = touch[(1,)](x, 8, "raw")
    stream = torch.cuda.current_stream().cuda_stream
    binary.run(5, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, x.data_ptr(), 8, "raw")
    tell(name=binary.name, warps=binary.metadata.num_warps, ptx=".entry touch" in binary.asm["ptx"])


@program
def compiled_ahead():
    source = triton.compiler.ASTSource(touch, {"X": "*fp16", "n": "i64", "NOTE": "constexpr"}, {"NOTE": "ahead"})
    triton.compile(source)[(3, 2, 1)](new(), 8, "ahead")


@program
def benchmarks():
    x = new()
    triton.testing.do_bench(lambda: seen(x, "do_bench"), quantiles=[0.5, 0.2])
    triton.testing.do_bench_cudagraph(lambda: seen(x, "do_bench_cudagraph"))


@program
def graphs():
    x, graph, stream = new(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        seen(x)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        touch[(7 if torch.cuda.is_current_stream_capturing() else 6,)](x, 8, "")
    graph.replay()


class Pointer:
    def __init__(self, tensor, dtype, offset):
        self.dtype, self.data_ptr = dtype, lambda: tensor.data_ptr() + offset


@program
def pointers():
    seen(Pointer(new(), torch.int16, 6))
    seen(triton.reinterpret(new(), tl.uint8))


@triton.jit
def copy_block(pair, descriptor, scale):
    tl.store(pair[0] + pair[1], tl.sum(descriptor.load([0, 0])) * scale)


@program
def tuples_and_descriptors():
    copy_block[(1,)]((new(), 3), TensorDescriptor.from_tensor(new(32, 32), [16, 16]), 0.5)


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def blocks(X, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.load(X)


@program
def autotuned():
    tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 64)], key=["n"])(blocks)
    tuned[lambda meta: (triton.cdiv(80, meta["BLOCK"]),)](new(), 80)


@program
def recomputed():
    checkpoint(InHalf.apply, new(requires_grad=True), use_reentrant=True).sum().backward()
    layer = torch.nn.Linear(4, 4).cuda()
    optimizer, scaler = torch.optim.AdamW(layer.parameters()), torch.amp.GradScaler(enabled=False)
    with torch.autocast("cuda"):
        out = checkpoint(lambda x: seen(layer(x), "inside").exp(), new(), use_reentrant=False)
    scaler.scale(out.sum()).backward()
    optimizer.step()


def described(kernel, signature, constants, grid):
    types = [f"{name}: {type_}" for name, type_ in signature.items() if type_ != "constexpr"]
    values = [f"{kernel.arg_names[path[0]]}={value!r}" for path, value in sorted(constants.items())]
    return f"{kernel.__name__}[{grid}]({', '.join(types + values)})"


def really_launched(function):
    """What reaches CUDA, seen where every launch of a Triton binary passes."""
    launches, launcher = set(), triton.compiler.CompiledKernel.run

    def watched(binary):
        def launch(*args):
            launches.add(described(binary.src.fn, binary.src.signature, binary.src.constants, args[:3]))
            launcher.fget(binary)(*args)

        return launch

    with patch.object(triton.compiler.CompiledKernel, "run", property(watched)):
        function()
    torch.cuda.synchronize()
    return sorted(launches)


if __name__ == "__main__":
    made_with = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    record = {"made with": made_with, "launches": {name: really_launched(each) for name, each in PROGRAMS.items()}}
    with open(sys.argv[1], "w") as file:  # noqa: PTH123
        print(json.dumps(record, indent=2), file=file)
