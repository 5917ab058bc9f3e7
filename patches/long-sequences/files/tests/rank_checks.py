"""Context parallelism against the whole row on one process. Each rank runs each check. On your own GPUs:

    torchrun --standalone --nproc-per-node 8 tests/rank_checks.py

With fewer GPUs than ranks, they share the GPUs. With none, they run on the CPU, over gloo.
"""

import contextlib
import copy
import datetime
import inspect
import os
import random
import sys
import tempfile
import weakref
from unittest import mock

import helpers  # noqa: F401 (it chooses the interpreter, before Triton is imported)
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
import transformers_testing
from helpers.public_names import Code
from helpers.small_layers import Cache
from long_draws import DEVICE, MANY_DRAWS, THOROUGH, Draw, assert_same, draw_documents, remembering, results, running
from packaging.version import Version
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel import _attention as torchs

from mamba_ssm.long_context import own_tokens, use_context_parallel, use_pieces
from mamba_ssm.models.config_mamba import MambaConfig
from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

TOLERANCE = 1e-3 if DEVICE == "cpu" else 3e-2
PIECE = 8 if DEVICE == "cpu" else 100
LAYOUTS = "zigzag", "contiguous"
HYBRIDS = "Bamba", "Jamba", "FalconH1", "GraniteMoeHybrid", "NemotronH", "Zamba2"
WITHOUT_ATTENTION = {
    "Mamba2": {},
    "Mamba": {},
    "FalconMamba": {},
    "Bamba": {"attn_layer_indices": []},
    "Jamba": {"num_hidden_layers": 1},
    "GraniteMoeHybrid": {"layer_types": ["mamba", "mamba"]},
    "NemotronH": {"layers_block_type": ["mamba", "mlp"]},
}


def summed(got):
    for name in got.keys() - {"out", "u"}:
        got[name] = got[name].contiguous()
    for name in sorted(got.keys() - {"out", "u"}):
        dist.all_reduce(got[name])
    return got


def own(expected, mesh, layout):
    return {name: own_tokens(t, mesh, layout) if name in ("out", "u") else t for name, t in expected.items()}


def small(**options):
    torch.manual_seed(0)
    return remembering(Code().Mamba(8, d_state=4, layer_idx=0, **options)).to(DEVICE)


def draws(mesh):
    """Our layers against float64: both layouts, with and without pieces and checkpoints."""
    for seed in range(24) if MANY_DRAWS else range(15) if THOROUGH else [0, 1, *range(3, 15)]:
        layout = LAYOUTS[seed // 3 % 2]
        draw = Draw(seed, blocks=mesh.size() * (2 if layout == "zigzag" else 1))
        layer = use_context_parallel(copy.deepcopy(draw.layer), mesh, layout)
        if seed // 6 % 2:
            use_pieces(layer, max(draw.tokens // mesh.size(), 1))
        got = draw.got(layer, lambda tensor: own_tokens(tensor, mesh, layout))  # noqa: B023
        draw.compare(summed(got), own(draw.expected(), mesh, layout))


def real_widths(mesh):
    """In bfloat16, against the layer's own fused path, with documents that span ranks. It needs a GPU."""
    width, seqlen = 2560, 4096 * mesh.size()
    for kind in "Mamba2", "Mamba":
        torch.manual_seed(0)
        whole = getattr(Code(), kind)(width, device=DEVICE, dtype=torch.bfloat16)
        nn.init.uniform_(whole.A_log, -6, 1)
        u, dout = torch.randn(2, 1, seqlen, width).to(DEVICE, torch.bfloat16)
        seq_idx = (torch.arange(seqlen, device=DEVICE) > 0.6 * seqlen).int()[None]
        expected = results(whole, u.requires_grad_(), whole(u, seq_idx=seq_idx), dout)
        for layout, pieces in ("zigzag", False), ("contiguous", False), ("zigzag", True):
            layer = use_context_parallel(copy.deepcopy(whole), mesh, layout)
            own_u, own_dout, numbers = (own_tokens(t.detach(), mesh, layout) for t in (u, dout, seq_idx))
            out = (use_pieces(layer, seqlen // 2) if pieces else layer)(own_u.requires_grad_(), seq_idx=numbers)
            got = summed({name: t.float() for name, t in results(layer, own_u, out, own_dout).items()})
            assert_same(got, own(expected, mesh, layout), 4e-2, (kind, layout, pieces))


def nan_stays_in_its_document(mesh):
    """The middle document begins and ends within blocks. Nothing of it may reach the others, in either direction."""
    seqlen, places = 8 * mesh.size(), torch.arange(8 * mesh.size(), device=DEVICE)[None]
    seq_idx = own_tokens((places >= 6).int() + (places >= seqlen - 6).int(), mesh)
    for layer in small(), Code().Mamba2(8, d_state=16, headdim=16, chunk_size=16, rmsnorm=False, device=DEVICE):
        u = torch.randn(1, 8, 8, device=DEVICE).masked_fill(seq_idx[..., None] == 1, torch.nan).requires_grad_()
        out = use_context_parallel(layer, mesh)(u, seq_idx=seq_idx)
        out.square().sum().backward()
        assert out[seq_idx != 1].isfinite().all() and u.grad[seq_idx != 1].isfinite().all()


def one_piece_at_a_time(mesh):
    """In every pass, a piece's activations are gone before the next piece is computed."""
    layer = Code().Mamba2(8, d_state=16, headdim=16, chunk_size=16, rmsnorm=False, device=DEVICE)
    layer, made, alive = use_pieces(use_context_parallel(layer, mesh), 8), [], []

    def note(module, inputs, out):
        alive.append(sum(ref() is not None for ref in made))
        made.append(weakref.ref(out.untyped_storage()))

    layer.in_proj.register_forward_hook(note)
    layer(torch.randn(1, 16, 8, device=DEVICE, requires_grad=True)).sum().backward()
    assert len(alive) == 17 and max(alive) <= 1  # One call is for the convolution's last tokens
    alive.clear()
    seq_idx = torch.arange(16, device=DEVICE)[None]  # No state gets past a block's first piece
    layer(torch.randn(1, 16, 8, device=DEVICE), seq_idx=seq_idx).sum().backward()
    assert len(alive) == 14


def traffic(mesh):
    """The bytes that a rank sends do not depend on the length."""
    layer, totals = use_context_parallel(small(), mesh), []
    for seqlen in 8, 40:
        u = torch.randn(1, seqlen, 8, device=DEVICE, requires_grad=True)
        with mock.patch.multiple(
            dist, **{name: mock.Mock(wraps=getattr(dist, name)) for name in ("all_gather", "all_to_all_single")}
        ):
            layer(u, seq_idx=torch.zeros_like(u[..., 0]).int()).sum().backward()
            totals.append(
                [call.args[1].nbytes for call in dist.all_gather.mock_calls + dist.all_to_all_single.mock_calls]
            )
    assert totals[0] == totals[1] and totals[0]


def errors(mesh):
    """Each is raised on every rank, after which the ranks are still in step."""
    first, layer = mesh.get_local_rank() == 0, use_context_parallel(small(), mesh)

    def tokens(seqlen=4, batch=1):
        return torch.randn(batch, seqlen, 8, device=DEVICE)

    def numbers(seqlen):
        return torch.zeros(1, seqlen, dtype=torch.int32, device=DEVICE)

    for message, call in [
        (
            r"shape of the input .* rank 0 has \(1, 6, 8\), and rank 1 has \(1, 4, 8\)",
            lambda: layer(tokens(4 + 2 * first)),
        ),
        ("shape of the input", lambda: layer(tokens(batch=1 + first))),
        ("shape of the document numbers", lambda: layer(tokens(), seq_idx=numbers(4) if first else None)),
        ("needs a gradient", lambda: layer(tokens().requires_grad_(first))),
        ("seq_idx .batch, seqlen.", lambda: layer(tokens(), seq_idx=numbers(8))),
        (f"multiple of {2 * mesh.size()}", lambda: layer(tokens(5))),
        (f"multiple of {2 * mesh.size()}", lambda: own_tokens(tokens(2 * mesh.size() + 1), mesh)),
        ("cache", lambda: layer(tokens(), inference_params=Cache() if first else None)),
        ("cache", lambda: layer(tokens(), inference_params=Cache())),
        ("no Mamba layer", lambda: use_context_parallel(nn.Linear(2, 2), mesh)),
        ("the Mamba layers", lambda: use_context_parallel(nn.Linear(2, 2) if first else small(), mesh)),
        ("the layout", lambda: use_context_parallel(small(), mesh, "striped" if first else "zigzag")),
        ("must be .zigzag", lambda: use_context_parallel(small(), mesh, "striped")),
        ("one dimension", lambda: use_context_parallel(small(), None)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    cut = tokens(4 * mesh.size())
    with shared_attention(mesh, [cut]), pytest.raises(ValueError, match='Pass layout="zigzag"'):
        use_context_parallel(small(), mesh, "contiguous")(cut)
    alone = init_device_mesh(DEVICE, (mesh.size(), 1), mesh_dim_names=("dp", "cp"))["cp"]
    cut = tokens(4 * mesh.size())
    with shared_attention(mesh, [cut]), pytest.raises(ValueError, match=r"cuts the row across the ranks \[0, 1"):
        use_context_parallel(small(), alone)(cut)
    assert layer(tokens()).isfinite().all()


def dropout(mesh):
    """In pieces, the pass that sums up must drop what the one that counts does. Else the gradient is another's."""
    layer = use_pieces(use_context_parallel(small(), mesh), 8)
    scale, u = torch.ones((), device=DEVICE, requires_grad=True), torch.randn(1, 8, 8, device=DEVICE)
    seen = []
    layer.x_proj.register_forward_hook(lambda _, __, out: seen.append(nn.functional.dropout(out) * scale) or seen[-1])
    layer(u).sum().backward()
    assert (
        len(seen) == 8
        and all(torch.equal(seen[0], seen[i]) for i in (2, 5, 7))
        and not torch.equal(seen[0] == 0, seen[1] == 0)
    )


def our_model(mesh):
    """MambaLMHeadModel, with documents that only position_ids marks, under FSDP2 and in pieces."""
    torch.manual_seed(0)
    config = MambaConfig(
        d_model=8, n_layer=2, vocab_size=16, rms_norm=False, fused_add_norm=False, tie_embeddings=False
    )
    whole = remembering(MambaLMHeadModel(config)).to(DEVICE)
    ids, marks = packed_batch(mesh, "position_ids")
    logits = whole(ids, **marks).logits
    dout = torch.randn_like(logits)
    expected = own(results(whole, ids, logits, dout), mesh, "zigzag")
    for pieces, shard_projections in (False, False), (True, False), (True, True):
        model = use_context_parallel(copy.deepcopy(whole), mesh)
        if pieces:
            use_pieces(model, PIECE)
        for block in model.backbone.layers:
            for module in [block.mixer.in_proj, block.mixer.out_proj] * shard_projections + [block]:
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
        logits = model(own_tokens(ids, mesh), position_ids=own_tokens(marks["position_ids"], mesh)).logits
        got = results(model, ids, logits, own_tokens(dout, mesh))
        got = {name: t if name == "out" else t.full_tensor() * mesh.size() for name, t in got.items()}  # FSDP's mean
        assert_same(got, expected, TOLERANCE, (pieces, shard_projections))


def packed_batch(mesh, kind):
    """In the first row a document begins where a block does. With seq_idx so does the other, and no other begins."""
    seqlen = (8 if DEVICE == "cpu" else 128) * mesh.size()
    seq_idx = draw_documents(random.Random(1), 2, seqlen, padding=False)
    seq_idx[: 2 if kind == "seq_idx" else 1] = torch.arange(seqlen, device=DEVICE) >= seqlen // (2 * mesh.size())
    places = torch.arange(seqlen, device=DEVICE).expand(2, -1)
    positions = places - torch.where(seq_idx != seq_idx.roll(1, 1), places, 0).cummax(1).values
    marks = {
        "seq_idx": seq_idx,
        "position_ids": positions,
        "attention_mask": (places >= places[:, :2][0, :, None] * 5).long(),
    }
    return torch.randint(1, 16, (2, seqlen)).to(DEVICE), {kind: marks[kind]} if kind else {}


def in_this_release(families):
    return [family for family in families if hasattr(transformers_testing.transformers, family + "Config")]


def their_model(family, **options):
    torch.manual_seed(0)
    return remembering(transformers_testing.tiny_model(family, DEVICE, **options))


def pure_families(mesh):
    """transformers' models without attention, with each way to mark documents or padding, and their own loss."""
    cases = [
        (family, kind)
        for family in in_this_release(WITHOUT_ATTENTION)
        for kind in ("position_ids", "seq_idx", "attention_mask", None)
    ]
    for number, (family, kind) in enumerate(cases if THOROUGH else cases[:16:5]):
        whole, layout = their_model(family, **WITHOUT_ATTENTION[family]), LAYOUTS[number // 2 % 2]
        model = use_context_parallel(copy.deepcopy(whole), mesh, layout)
        if number % 3:
            model.gradient_checkpointing_enable()
        if number % 2:
            use_pieces(model, PIECE)
        ids, marks = packed_batch(mesh, kind)
        labels = torch.cat([torch.full_like(ids[:, 3:], -100), ids[:, -3:]], dim=1)  # 6, and most ranks get none
        output = whole(input_ids=ids, labels=labels, use_cache=False, **marks)
        dout = torch.randn_like(output.logits)
        expected = own(results(whole, ids, output.logits, dout), mesh, layout)
        given = {name: own_tokens(t, mesh, layout) for name, t in {"input_ids": ids, **marks}.items()}
        labels = own_tokens(labels, mesh, layout)
        got = results(model, ids, model(**given).logits, own_tokens(dout, mesh, layout))
        assert_same(summed(got), expected, TOLERANCE, (family, kind))
        if "loss_function" not in inspect.getsource(type(model)):  # Older releases shift the labels by themselves
            with pytest.raises(ValueError, match="shifts the labels"):
                model(**given, labels=labels)
            continue
        count = {"num_items_in_batch": 10} if number % 2 else {}
        loss = model(**given, labels=labels, **count).loss.detach()
        dist.all_reduce(loss)
        assert loss.item() == pytest.approx(output.loss.item() * (0.6 if count else mesh.size()), rel=TOLERANCE)


def adapters(mesh):
    """PEFT may wrap the model afterwards. A learned prompt would stand before each rank's tokens."""
    peft, (ids, marks) = pytest.importorskip("peft"), packed_batch(mesh, "position_ids")
    models = [their_model("Mamba2"), use_context_parallel(their_model("Mamba2"), mesh)]
    assert models[1].config._attn_implementation == "sdpa"  # Or Trainer refuses it
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, num_attention_heads=1)
    with pytest.raises(ValueError, match="learned prompt"):
        peft.get_peft_model(copy.deepcopy(models[1]), prompt)(input_ids=own_tokens(ids, mesh))
    dout, sides = torch.randn(*ids.shape, 32, device=DEVICE), []
    for model, part in zip(models, (lambda t: t, lambda t: own_tokens(t, mesh))):
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["in_proj"], init_lora_weights=False))
        logits = model(input_ids=part(ids), position_ids=part(marks["position_ids"]), use_cache=False).logits
        sides.append(results(model, ids, logits, part(dout)))
    assert_same(summed(sides[1]), own(sides[0], mesh, "zigzag"), TOLERANCE)


@contextlib.contextmanager
def accelerate_with_fsdp(mesh):
    """It uses FSDP only where it sees GPUs. On a CPU it is told to."""
    accelerate = pytest.importorskip("accelerate")
    state, set_up = accelerate.state.AcceleratorState, accelerate.state.AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        set_up(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None and DEVICE == "cpu":
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    rank, size = str(dist.get_rank()), str(mesh.size())
    as_torchrun = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, **os.environ}
    state._reset_state(reset_partial_state=True)
    with mock.patch.object(state, "__init__", with_fsdp), mock.patch.dict(os.environ, as_torchrun, FSDP_VERSION="2"):
        yield accelerate.ParallelismConfig(cp_size=mesh.size())
    state._reset_state(reset_partial_state=True)


def trainer(mesh):
    """transformers' Trainer cuts the rows that it trains on, but not those that it only predicts."""
    transformers, hybrid = transformers_testing.transformers, DEVICE == "cuda"  # torch's attention needs a GPU
    for options, kind in [(WITHOUT_ATTENTION["Bamba"], "position_ids")] + [({}, None)] * hybrid:
        whole, (ids, marks) = their_model("Bamba", **options), packed_batch(mesh, kind)
        batch = {"input_ids": ids, **marks}
        rows = [{name: t[row].cpu() for name, t in batch.items()} for row in range(len(ids))]
        labels = nn.functional.pad(ids[:, 1:], (1, 0), value=-100)  # Older releases would count the first
        labelled = [{**row, "labels": row_labels.cpu()} for row, row_labels in zip(rows, labels)]
        model = use_pieces(use_context_parallel(copy.deepcopy(whole), mesh), PIECE)
        expected = whole(**batch, labels=labels, use_cache=False)
        expected.loss.backward()
        norm = torch.stack([weight.grad.norm() for weight in whole.parameters()]).norm()

        with accelerate_with_fsdp(mesh) as parallelism, tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                parallelism_config=parallelism,
                fsdp="full_shard",
                fsdp_config={"fsdp_version": 2},
                per_device_train_batch_size=2,
                per_device_eval_batch_size=2,
                max_steps=1,
                logging_steps=1,
                learning_rate=0.0,
                save_strategy="no",
                disable_tqdm=True,
                use_cpu=DEVICE == "cpu",
            )
            trainer = transformers.Trainer(model, arguments, train_dataset=labelled)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()
            logged = trainer.state.log_history[0]
            assert logged["loss"] == pytest.approx(expected.loss.item(), rel=TOLERANCE)
            assert logged["grad_norm"] == pytest.approx(norm.item(), rel=TOLERANCE)
            too_large = mesh.size() if Version(transformers.__version__) < Version("5.16") else 1  # For any model
            loss = trainer.evaluate(labelled)["eval_loss"] / too_large
            assert loss == pytest.approx(expected.loss.item(), rel=TOLERANCE)
            predicted = torch.from_numpy(trainer.predict(rows).predictions[:2]).to(DEVICE)
            assert_same({"out": predicted}, {"out": expected.logits}, TOLERANCE)


def uncut_rows(mesh):
    """Under accelerate, outside its context. A hybrid may then have padding and a cache."""
    accelerate, whole = pytest.importorskip("accelerate"), their_model("Bamba").eval()
    model, (ids, marks) = use_context_parallel(copy.deepcopy(whole), mesh), packed_batch(mesh, "attention_mask")
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with accelerate_with_fsdp(mesh) as parallelism:
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
        accelerate.Accelerator(cpu=DEVICE == "cpu", fsdp_plugin=plugin, parallelism_config=parallelism)
        accelerate.accelerator._attach_context_parallel_hooks(model)
        got, expected = (dict(enumerate(m.generate(ids, **marks, **options).logits)) for m in (model, whole))
        assert_same(got, expected, TOLERANCE)
        with pytest.raises(ValueError, match="the same tokens"):
            model(input_ids=ids)
        with torch.no_grad(), pytest.raises(RuntimeError, match="runs outside"):  # These were cut by hand
            model(input_ids=own_tokens(ids, mesh))


@contextlib.contextmanager
def shared_attention(mesh, tensors):
    """torch's context parallelism. Its kernels need a GPU, so on a CPU they get a stand-in."""

    def gathered(query, key, value, **options):
        order = own_tokens(torch.arange(query.shape[2], device=DEVICE), mesh, dim=0)
        places = torch.empty(mesh.size(), len(order), dtype=torch.long, device=DEVICE)
        dist.all_gather(list(places), order)
        key, value = (torch.cat(dist.nn.functional.all_gather(t.to_local().contiguous()), dim=2) for t in (key, value))
        options = {name: value for name, value in options.items() if name in ("scale", "enable_gqa")}
        out = torch._C._nn.scaled_dot_product_attention(
            query.to_local(), key, value, order[:, None] >= places.flatten(), **options
        )
        return type(query).from_local(out, mesh, query.placements, run_check=False)

    class WithoutKernels(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            is_attention = func is torch._C._nn.scaled_dot_product_attention and hasattr(args[0], "placements")
            return (gathered if is_attention else func)(*args, **(kwargs or {}))

    with (
        context_parallel(mesh, buffers=tensors, buffer_seq_dims=[1] * len(tensors), no_restore_buffers=set(tensors)),
        WithoutKernels() if DEVICE == "cpu" else contextlib.nullcontext(),
    ):
        yield


def hybrid_families(mesh):
    """With attention under torch's context parallelism, which also cuts the tokens."""
    for number, family in enumerate(in_this_release(HYBRIDS) if THOROUGH else HYBRIDS[:1]):
        whole = their_model(family)
        model = use_context_parallel(copy.deepcopy(whole), mesh)
        if number % 2:
            use_pieces(model, PIECE)
        ids, _ = packed_batch(mesh, None)
        logits = whole(input_ids=ids, use_cache=False).logits
        dout = torch.randn_like(logits)
        expected = own(results(whole, ids, logits, dout), mesh, "zigzag")
        with shared_attention(mesh, [ids, dout]):
            got = results(model, ids, model(input_ids=ids).logits, dout)
        assert_same(summed(got), expected, TOLERANCE, family)


def our_hybrid(mesh):
    torch.manual_seed(0)
    plain = {"rms_norm": False, "fused_add_norm": False, "attn_layer_idx": [1]}
    plain["attn_cfg"] = {"num_heads": 1, "causal": True}
    whole = remembering(MambaLMHeadModel(MambaConfig(d_model=16, n_layer=3, vocab_size=16, **plain))).to(DEVICE)
    model, (ids, _) = use_context_parallel(copy.deepcopy(whole), mesh), packed_batch(mesh, None)
    dout = torch.randn(*ids.shape, 16, device=DEVICE)
    expected = own(results(whole, ids, whole(ids).logits, dout), mesh, "zigzag")
    with pytest.raises(RuntimeError, match="MHA runs outside"):
        model(own_tokens(ids, mesh))
    with shared_attention(mesh, [ids, dout]):
        got = results(model, ids, model(ids).logits, dout)
    assert_same(summed(got), expected, TOLERANCE)


def attention_is_never_alone(mesh):
    class Block(nn.Sequential):
        def forward(self, u):
            heads = super().forward(u)[:, None]
            return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    u, (ids, marks) = torch.randn(1, 4, 8, device=DEVICE), packed_batch(mesh, "position_ids")
    with pytest.raises(RuntimeError, match="Block runs outside torch's context parallelism"):
        use_context_parallel(Block(small()), mesh)(u)
    assert use_context_parallel(Block(small()), mesh, check_attention=False)(u).isfinite().all()

    model = their_model("Bamba")
    assert not getattr(model, "supports_context_parallel", False)
    use_context_parallel(model, mesh)
    if hasattr(model, "supports_context_parallel"):
        pytest.importorskip("accelerate.accelerator")._attach_context_parallel_hooks(model)
        assert not their_model("Bamba").supports_context_parallel
    with pytest.raises(RuntimeError, match="BambaAttention runs outside"):
        model(input_ids=own_tokens(ids, mesh))
    with pytest.raises(ValueError, match="several documents in a row"):
        model(input_ids=own_tokens(ids, mesh), position_ids=own_tokens(marks["position_ids"], mesh))
    with shared_attention(mesh, [ids]):
        with (
            mock.patch.object(torchs._cp_options, "enable_load_balance", False),
            pytest.raises(ValueError, match="another layout"),
        ):
            model(input_ids=ids)
        model.set_attn_implementation("eager")
        with pytest.raises(RuntimeError, match="does not call scaled_dot_product_attention"):
            model(input_ids=ids)


CHECKS = [draws, traffic, errors, dropout, our_model, our_hybrid, pure_families, hybrid_families, adapters]
CHECKS += [trainer, uncut_rows, one_piece_at_a_time, nan_stays_in_its_document, attention_is_never_alone]
CHECKS += [real_widths] * (DEVICE == "cuda")


def run(checks, **group):
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts. They then talk over loopback
            os.environ.update(NCCL_HOSTID=f"rank-{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=datetime.timedelta(minutes=5), **group)
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    for check in checks:
        torch.manual_seed(0)  # The same batches on every rank
        with running(kernels=False):
            check(mesh)
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"{check.__name__}: right on {mesh.size()} ranks, {DEVICE}, {dist.get_backend()}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    run([globals()[name] for name in sys.argv[1:]] or CHECKS)
    os._exit(0)  # The mesh keeps gloo's threads alive, and at times they abort Python while it shuts down
