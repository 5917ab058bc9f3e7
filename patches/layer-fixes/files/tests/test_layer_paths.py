"""Every path through a layer against a float64 reference, on seeded random problems, with new memory full of NaN.

pytest runs a quick draw. For a long one, or to run one draw again, see `python tests/test_layer_paths.py --help`.
What stock gets right, we must get right: only the REFUSALS are allowed, and with --stock only where stock is wrong.
Without a GPU the kernels run in Triton's interpreter. The environment reaches the package unchanged.
"""

import argparse
import collections
import contextlib
import itertools
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
from helpers import INTERPRET
from helpers.autotuning import autotuners
from helpers.closeness import exact
from helpers.devices import stand_in_for_gpu
from helpers.importing import separate_imports
from helpers.layer_code import code_with
from helpers.public_names import Code
from helpers.stand_ins import STAND_INS
from layer_draws import KINDS, SIZES, Draw
from rare_draws import RARE_KINDS

# isort: split
import triton  # After helpers, which chooses the interpreter

MARGIN = 8  # A result may be off by this many roundings
ALL_KINDS = KINDS | RARE_KINDS
REFUSALS = (  # Words from each error by which a drawn call may be refused
    "does not mark the end of each",
    "A decoded token has the seq_idx 0",
    "learnable_init_states does not work with several documents",
    "has no second derivative",
)


def rounding(d):
    """On a GPU, Triton multiplies fp32 with the 10 bits that fp16 has."""
    return 2.0 ** {torch.bfloat16: -8, torch.float16: -10, torch.float32: -16 if INTERPRET else -10}[d.dtype]


def with_gradients(results, inputs, douts):
    """The results, and the inputs' gradients if douts holds those of any results."""
    if douts:
        leaves = {name: t for name, t in inputs.items() if t is not None}
        grads = torch.autograd.grad(
            [results[name] for name in douts],
            list(leaves.values()),
            [dout.to(results[name].dtype) for name, dout in douts.items()],
            allow_unused=True,
        )
        results |= {
            f"gradient of {name}": torch.zeros_like(t) if grad is None else grad
            for (name, t), grad in zip(leaves.items(), grads)
        }
    return {name: t.detach() for name, t in results.items()}


def largest(t):
    return t.abs().max().item() if t.numel() else 0.0


class Judge:
    """Holds the paths of one problem to its reference."""

    def __init__(self, d, problem):
        self.d, self.problem, self.references, self.douts = d, problem, {}, {}
        for t in problem.inputs.values():
            if t is not None:
                t.requires_grad_()

    def dout(self, name, like):
        """Random, in a random layout, or one value for all as `sum().backward()` gives it."""
        if name not in self.douts:
            one_value = "layout" not in self.d.fixed and self.d.chance.random() < 0.15
            self.douts[name] = (
                like.new_ones(()).expand(like.shape) if one_value else self.d.normal(*like.shape).to(like.dtype)
            )
        return self.douts[name]

    def reference(self, douts, noise=0.0):
        def shaken(t):
            return exact(t.detach()) * (1 + noise * torch.randn(t.shape, device=t.device, dtype=torch.float64))

        inputs = {name: t if t is None else shaken(t).requires_grad_() for name, t in self.problem.inputs.items()}
        with torch.set_grad_enabled(bool(douts)):
            results = self.problem.reference(inputs, *[noise] * self.problem.takes_noise)
            return with_gradients(results, inputs, {name: shaken(t) for name, t in douts.items()})

    def faults(self, path):
        backward = path not in self.problem.forward_only
        with torch.set_grad_enabled(backward):
            results = self.problem.paths[path](self.problem.inputs)
        douts = {name: self.dout(name, t) for name, t in results.items() if backward}
        got = with_gradients(results, self.problem.inputs, douts)
        if tuple(douts) not in self.references:
            self.references[tuple(douts)] = self.reference(douts)
        expected, step = self.references[tuple(douts)], 0.0 if self.problem.bit_for_bit else rounding(self.d)
        assert [t.shape for t in got.values()] == [expected[name].shape for name in got]
        errors = {name: largest(exact(t) - expected[name]) for name, t in got.items()}
        # Below its dtype's smallest normal number, a result is rounded in steps of a fixed size.
        allowed = {name: MARGIN * step * max(largest(expected[name]), torch.finfo(self.d.dtype).tiny) for name in got}
        # A result that is exactly zero has no size of its own. Mamba-1's extension gets such a dA by subtracting
        # in fp32.
        residue = MARGIN * min(step, 2.0**-23) * max(map(largest, expected.values()))
        allowed.update({name: max(allowed[name], residue) for name in got if not expected[name].any()})
        # A sum whose terms cancel is less exact than its size suggests. See how far rounded inputs move the reference.
        for _ in range(4):
            if all(errors[name] <= allowed[name] for name in got):
                break
            moved = self.reference(douts, noise=step)
            allowed.update({name: max(allowed[name], MARGIN * largest(moved[name] - expected[name])) for name in got})
        return [
            f"{name} is off by {errors[name]:.3g}, with values up to {largest(expected[name]):.3g}"
            for name in got
            if not errors[name] <= allowed[name]
        ]


def runs(seq_idx):
    """For each row, each document's number and length."""
    return seq_idx is not None and [
        [(number, len(list(run))) for number, run in itertools.groupby(row)] for row in seq_idx.tolist()
    ]


@contextlib.contextmanager
def stock_code(tree):
    """The package in another tree, with stand-ins that take any layout, so that it fails only by its own fault."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("helpers.importing.ROOT", tree)
        patch.setattr("helpers.stand_ins._check_conv", lambda *_: None)
        with separate_imports(dict(STAND_INS)):
            yield Code()


def needless_refusal(tree, path, device, *draw, **options):
    """The faults of a path that was refused: one if stock gets it right."""
    with stock_code(tree) as code:
        faults = check(code, device, *draw, only=[path], **options)[1][path]
    print(f"refused {' '.join(map(str, draw))}, {path}. In stock, {faults[0] if faults else 'it is right'}", flush=True)
    return [] if faults else ["refused, though stock gets it right"]


def check(code, device, kind, family, index, only=None, stock=None, **options):
    """Runs one draw. Returns its description and, for each path, the faults found. stock: a tree without patches."""
    d = Draw(code, device, kind, family, index, **options)
    with pytest.MonkeyPatch.context() as patch:
        if d.deterministic:
            patch.setenv("MAMBA_DETERMINISTIC", "1")
        problem = ALL_KINDS[kind](d)
        judge, found, refused = Judge(d, problem), {}, []
        for path in [path for path in problem.paths if only is None or path in only]:
            try:
                found[path] = judge.faults(path)
            except Exception as error:
                if isinstance(error, (ValueError, NotImplementedError)) and any(map(str(error).count, REFUSALS)):
                    refused.append(path)
                    continue
                where = traceback.extract_tb(error.__traceback__)
                where = ([frame for frame in where if "mamba_ssm" in frame.filename] or where)[-1]
                found[path] = [
                    f"{type(error).__name__} at {Path(where.filename).name}:{where.lineno}: {str(error)[:500]}"
                ]
    for path in refused:
        found[path] = needless_refusal(stock, path, device, kind, family, index, **options) if stock else []
    tensors = [
        f"{name} {str(t.dtype)[6:]} {tuple(t.shape)} strides {t.stride()}"
        for name, t in problem.inputs.items()
        if t is not None
    ]
    options = {name: runs(value) if name == "seq_idx" else value for name, value in problem.options.items()}
    return f"chunks of {d.chunk_size}, deterministic={d.deterministic}; {'; '.join(tensors)}; {options}", found


# How many families of each kind. Mamba-2's scan costs seconds a draw in the interpreter, and the rest far less.
QUICK = dict.fromkeys(KINDS, 4) | {"scan": 2, "isolation": 1, "fused": 2, "mamba2": 1, "mamba2_simple": 1}


@pytest.mark.parametrize("kind, family", [(kind, family) for kind in QUICK for family in range(QUICK[kind])])
def test_quick_draw(device, kind, family):
    with code_with("missing" if family % 2 else "stand-in") as code:
        description, found = check(
            code,
            device,
            kind,
            family,
            0,
            sizes="small",
            compiler="aot_eager" if (kind, family) == ("scan", 0) else None,
        )
    assert found and not any(found.values()), description


# The long draw


def compile_once_for_all_sizes():
    """Triton compiles anew for each integer that is 1 or a multiple of 16. Without that, far more draws fit."""
    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if module and name.startswith(("mamba_ssm.ops", "causal_conv1d")) else ():
            while isinstance(kernel, (triton.runtime.Autotuner, triton.runtime.Heuristics)):
                kernel = kernel.fn
            for parameter in kernel.params if isinstance(kernel, triton.runtime.JITFunction) else ():
                parameter.do_not_specialize = parameter.do_not_specialize_on_alignment = not parameter.is_constexpr


def report(name, description, found, counts):
    counts.update(draws=1, paths=len(found), wrong=int(any(found.values())))
    for path, faults in found.items():
        if faults:
            print(f"WRONG {name}, {path}: {'; '.join(faults)}", flush=True)
    if any(found.values()):
        print(f"    {description}", flush=True)


def long_draw(code, device, args, counts):
    options = {"sizes": args.sizes, "compiler": args.compile, "only": args.path, "stock": args.stock}
    families = ((kind, family) for family in itertools.count(args.seed) for kind in args.kind or ALL_KINDS)
    draws = (
        (kind, family, index)
        for kind, family in itertools.islice(families, args.worker, args.families, args.workers)
        for index in range(args.draws)
    )
    for kind, family, index in [(kind, int(family), int(index)) for kind, family, index in args.replay] or draws:
        if time.monotonic() > args.deadline:
            break
        report(f"{kind} {family} {index}", *check(code, device, kind, family, index, **options), counts)
        if index == args.draws - 1:
            print(f"{kind} {family}: so far {dict(counts)}", flush=True)


CONFIG_SHAPES = [  # Those of real models, in sizes that Triton compiles as it does theirs
    {"headdim": 64, "dstate": 128, "chunk_size": 128, "packed": False, "initial_states": False, "z": False},
    {"headdim": 64, "dstate": 128, "chunk_size": 256, "packed": True, "initial_states": True, "z": True},
    {"headdim": 128, "dstate": 256, "chunk_size": 64, "packed": False, "initial_states": False, "z": True},
]


def each_config(code, device, args, counts):
    """An autotuner picks by speed alone, so run every config. Round n gives each kernel its n-th."""
    run, launched = triton.runtime.Autotuner.run, set()

    def run_config(kernel, *arguments, **keywords):
        usual, configs = kernel.configs, getattr(kernel, "all_configs", kernel.configs)
        name = kernel.base_fn.__name__
        try:
            if turn < len(configs) and suspect in (None, name):
                kernel.configs = [configs[turn]]
                result = run(kernel, *arguments, **keywords)
                launched.add(name)
                return result
        except triton.runtime.errors.OutOfResources:
            print(f"does not fit this GPU: {name} {configs[turn]}", flush=True)
        finally:
            kernel.configs = usual
        return run(kernel, *arguments, **keywords)

    turns = max(len(kernel.all_configs) for kernel in autotuners())
    work = itertools.product(args.each_config, range(turns))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.runtime.Autotuner, "run", run_config)
        for shape, turn in itertools.islice(work, args.worker, None, args.workers):
            fixed = dict(
                CONFIG_SHAPES[shape],
                dtype=torch.float16 if INTERPRET else getattr(torch, args.dtype),
                ngroups=2,
                ratio=2,
                batch=1,
                layout="compact",
                deterministic=False,
                D=True,
                dt_bias=True,
                dt_softplus=True,
                dt_limit=False,
                seq_idx_dtype=torch.int32,
                seqlen=2 * CONFIG_SHAPES[shape]["chunk_size"] + 48,
            )
            fixed.update(BC_dtype=fixed["dtype"], only=args.path or ["whole", "varlen", "unfused"])
            if time.monotonic() > args.deadline:
                counts.update(rounds_left_out=1)
                continue
            launched, suspect = set(), None
            description, found = check(code, device, "scan", args.seed, 0, **fixed)
            report(f"shape {shape}, config {turn}", description, found, counts)
            counts.update(configs=len(launched))
            print(f"shape {shape}, config {turn} of {len(launched)} kernels: so far {dict(counts)}", flush=True)
            for suspect in sorted(launched) if any(found.values()) else ():
                if any(check(code, device, "scan", args.seed, 0, **fixed)[1].values()):
                    print(f"WRONG with only {suspect} on config {turn}", flush=True)


def main():
    parser = argparse.ArgumentParser(description="A long draw. Exits 1 if any path is wrong.")
    add = parser.add_argument
    add("--seconds", type=float, default=120, help="start no draw after this time")
    add("--seed", type=int, default=0, help="the first family")
    add("--families", type=int, help="stop after this many families, of all workers together")
    add("--draws", type=int, default=20, help="draws for each family")
    add("--kind", action="append", choices=ALL_KINDS, help="only these kinds of problem")
    add("--path", action="append", help="only these paths")
    add("--sizes", choices=SIZES, default="small" if INTERPRET else "full")
    add(
        "--extensions",
        choices=["installed", "stand-in", "missing"],
        default="installed",
        help="what to take for causal-conv1d and selective_scan_cuda",
    )
    add("--stock", type=Path, metavar="TREE", help="a checkout without patches, which must get each refused call wrong")
    add("--compile", metavar="BACKEND", help="add a path through torch.compile, such as inductor or aot_eager")
    add("--generic", action="store_true", help="compile each kernel once for all sizes and strides")
    add(
        "--each-config",
        type=int,
        nargs="+",
        choices=range(len(CONFIG_SHAPES)),
        metavar="SHAPE",
        help="check each autotune config of the scan instead, on shapes 0, 1 or 2",
    )
    add("--dtype", default="bfloat16", help="for --each-config")
    add("--worker", type=int, default=0, help="this process's number, from 0")
    add("--workers", type=int, default=1, help="how many processes share the work")
    add(
        "--replay", nargs=3, action="append", default=[], metavar=("KIND", "FAMILY", "INDEX"), help="run one draw again"
    )
    args = parser.parse_args()
    args.deadline = time.monotonic() + args.seconds

    counts = collections.Counter()
    with code_with(args.extensions) as code, pytest.MonkeyPatch.context() as patch:
        for name in itertools.chain(*code.MODULES.values()):
            getattr(code, name)
        if INTERPRET:
            stand_in_for_gpu(patch)
        elif args.generic:
            compile_once_for_all_sizes()
        (each_config if args.each_config else long_draw)(code, "cpu" if INTERPRET else "cuda", args, counts)
    print(f"TOTAL {dict(counts)}")
    return 1 if counts["wrong"] or not counts["paths"] else 0


if __name__ == "__main__":
    sys.exit(main())
