"""Calls that between them launch every Triton kernel of mamba-ssm with its options on, at Nemotron 3 Ultra's widths."""

import os
from functools import partial
from importlib import import_module
from unittest.mock import patch

import torch

HEADS, HEADDIM, GROUPS, STATE, CHUNK, HIDDEN = 256, 64, 8, 128, 128, 8192
INNER = HEADS * HEADDIM
SPLIT = [INNER, INNER, GROUPS * STATE, GROUPS * STATE, HEADS]


def ops(name):
    return import_module(f"mamba_ssm.ops.triton.{name}")


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def backward(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(out) for out in outputs])


def projection(batch, seqlen, layout="fused"):
    """z, x, B, C and dt: views of one tensor, or with x as torch's own conv1d leaves it, or each head by head."""
    z, x, B, C, dt = new(batch, seqlen, sum(SPLIT)).split(SPLIT, dim=-1)
    if layout == "channels first":
        x = new(batch, INNER + 2 * GROUPS * STATE, seqlen).transpose(1, 2)[..., :INNER]
    heads, groups = (HEADS, HEADDIM), (GROUPS, STATE)
    tensors = z.unflatten(-1, heads), x.unflatten(-1, heads), B.unflatten(-1, groups), C.unflatten(-1, groups), dt
    return [t.transpose(1, 2).contiguous().transpose(1, 2) for t in tensors] if layout == "heads first" else tensors


def scan(batch, seqlen, layout):
    z, x, B, C, dt = projection(batch, seqlen, layout)
    A = new(HEADS, dtype=torch.float32)
    options = {"initial_states": new(batch, HEADS, HEADDIM, STATE), "seq_idx": new(batch, seqlen, dtype=torch.int32)}
    combined = ops("ssd_combined").mamba_chunk_scan_combined
    backward(*combined(x, dt, A, B, C, CHUNK, D=A, z=z, dt_bias=A, return_final_states=True, **options))


def fused_layer(batch, seqlen):
    """The training path, whose gradients are views too, with a gated MLP beside the scan."""
    conv, mlp, A = INNER + 2 * GROUPS * STATE, 1024, new(HEADS, dtype=torch.float32)
    fused = ops("ssd_combined").mamba_split_conv1d_scan_combined
    weights = {"rmsnorm_weight": new(INNER), "outproj_weight": new(HIDDEN, INNER + mlp)}
    zxbcdt = new(batch, seqlen, 2 * mlp + sum(SPLIT))
    backward(fused(zxbcdt, new(conv, 4), new(conv), A, A, A, CHUNK, headdim=HEADDIM, ngroups=GROUPS, **weights))


def pieces(batch, seqlen, layout):
    """The kernels that the combined scan does not use."""
    z, x, B, C, _ = projection(batch, seqlen, layout)
    chunks = -(-seqlen // CHUNK)
    dt, D = new(batch, HEADS, chunks, CHUNK, dtype=torch.float32), new(HEADS, dtype=torch.float32)
    states, cb = new(batch, chunks, HEADS, HEADDIM, STATE), new(batch, chunks, GROUPS, CHUNK, CHUNK)
    seq_idx = new(batch, seqlen, dtype=torch.int32)
    chunk_scan, chunk_state = ops("ssd_chunk_scan"), ops("ssd_chunk_state")
    with torch.no_grad():
        chunk_scan._chunk_scan_fwd_wip(cb, x, dt, dt, C, B, states, D=D, z=z, seq_idx=seq_idx)
        chunk_scan._chunk_scan_bwd_dz(x, z, x, x, CHUNK, D=D, recompute_output=True)
        chunk_scan._chunk_scan_bwd_dx(cb, x, dt, dt, x, D=D)
        chunk_scan._chunk_scan_bwd_ddAcs_unstable(x, dt, x, x, dt, D=D)
        chunk_scan._chunk_scan_bwd_ddAcs_stable_old(x, dt, dt, x, cb)
        chunk_scan._chunk_scan_bwd_ddAcs_prev(states, C, x, dt, seq_idx=seq_idx)
        chunk_state._chunk_state_bwd_dx(B, x, dt, dt, states)
        chunk_state._chunk_state_bwd_ddAcs_stable(B, x, dt, dt, states, seq_idx=seq_idx)


def serving(batch, seqlen, layout):
    """Packed prompts, and a decoding step over a large cache with int32 slots, at 32 sequences for each of `batch`."""
    z, x, B, C, _ = projection(1, seqlen, layout)
    chunks, sequences = -(-seqlen // CHUNK), 32 * batch
    dt, states = new(HEADS, chunks, CHUNK, dtype=torch.float32), new(chunks, HEADS, HEADDIM, STATE)
    ops("ssd_chunk_state").chunk_state_varlen(B[0], x[0], dt, dt, new(sequences + 1, dtype=torch.int32), states)
    z, x, B, C, _ = (tensor[:, 0] for tensor in projection(sequences, 1))
    A, D = new(HEADS, HEADDIM, STATE), new(HEADS, HEADDIM)
    update = ops("selective_state_update").selective_state_update
    update(new(sequences, HEADS, HEADDIM, STATE), x, x, A, B, C, D, z, D)
    slots = new(sequences, dtype=torch.int32)
    update(new(8192, HEADS, HEADDIM, STATE), x, x, A, B, C, D, z, D, state_batch_indices=slots)


def norms(batch, seqlen):
    x, weight = new(batch, seqlen, HIDDEN), new(HIDDEN)
    norm = ops("layer_norm").layer_norm_fn
    backward(*norm(x, weight, weight, x, x, weight, weight, dropout_p=0.1, prenorm=True))
    backward(norm(x, weight, None, rowscale=new(batch, seqlen).detach(), is_rms_norm=True))
    z, x, *_ = projection(batch, seqlen)
    gated = ops("layernorm_gated").layernorm_fn
    backward(gated(x.flatten(2), new(INNER), new(INNER), z.flatten(2), group_size=INNER // GROUPS))


def packed_prompt(_, seqlen):
    _, x, B, C, dt = projection(1, seqlen)
    options = {"seq_idx": new(1, seqlen, dtype=torch.int32), "cu_seqlens": boundaries(seqlen)}
    A = new(HEADS, dtype=torch.float32)
    with torch.no_grad():
        ops("ssd_combined").mamba_chunk_scan_combined(x, dt, A, B, C, CHUNK, return_varlen_states=True, **options)


def on_both_paths(batch, seqlen):
    """The fast kernels, and upstream's."""
    for setting in "10":
        with patch.dict(os.environ, MAMBA_FAST_SCAN=setting):
            for layout in ("fused", "heads first", "channels first"):
                scan(batch, seqlen, layout)
            for call in (fused_layer, packed_prompt, norms):
                call(batch, seqlen)


MAMBA2 = (
    on_both_paths,
    *(partial(call, layout=layout) for call in (pieces, serving) for layout in ("fused", "heads first")),
)


def selective_scan(batch, seqlen, channels_outermost, channels, state):
    """With the layout of mamba-ssm's layer, or of transformers'; packed, and with a state at both ends."""
    x = new(channels, batch, seqlen).transpose(0, 1) if channels_outermost else new(batch, channels, seqlen)
    A, D = new(channels, state, dtype=torch.float32), new(channels, dtype=torch.float32)
    B = new(batch, state, seqlen)
    options = {"initial_states": new(batch, channels, state), "seq_idx": new(batch, seqlen, dtype=torch.int32)}
    interface = import_module("mamba_ssm.ops.selective_scan_interface")
    for deterministic in "01":
        with patch.dict(os.environ, MAMBA_DETERMINISTIC=deterministic):
            backward(*interface.selective_scan_fn(x, x, A, B, B, D, x, D, True, True, **options))
    with torch.no_grad():
        ops("selective_summary").selective_summary(x, x, D, A, B, x, new(batch, seqlen, dtype=torch.bool))


# With few channels a row is cut into segments, and with a large state into windows.
MAMBA1 = tuple(
    partial(selective_scan, channels_outermost=outermost, channels=channels, state=state)
    for outermost, channels, state in ((True, INNER, 16), (False, INNER, 16), (False, 1024, 16), (True, 1024, STATE))
)


ANGLES, RANK = 32, 4


def boundaries(seqlen):
    return torch.tensor([0, seqlen // 3, seqlen], dtype=torch.int32, device="meta")


def siso(batch, seqlen):
    """As Mamba3 calls it, with states; then packed, as two sequences and as very many."""
    combined = ops("mamba3.mamba3_siso_combined").mamba3_siso_combined

    def run(batch, **options):
        z, x, B, C, dt = projection(batch, seqlen)
        dt, bias = dt.float().transpose(1, 2), new(HEADS, STATE, dtype=torch.float32)
        angles = new(batch, seqlen, HEADS, ANGLES)
        return combined(C, B, x, dt, dt, dt, bias, bias, angles, new(HEADS), z, return_final_states=True, **options)

    backward(*run(batch, Input_States=mamba3_states(batch)))
    backward(*run(1, Input_States=mamba3_states(2), cu_seqlens=boundaries(seqlen)))
    many = max(seqlen // 8, 2)
    backward(*run(1, Input_States=mamba3_states(many), cu_seqlens=new(many + 1, dtype=torch.int32)))


def mamba3_states(count):
    shapes = (ANGLES,), (HEADDIM, STATE), (STATE,), (HEADDIM,)
    return [new(count, HEADS, *shape, dtype=torch.float32) for shape in shapes]


def mimo(batch, seqlen):
    """The Triton parts of MIMO, whose main kernels are TileLang."""
    utils, chunk = ops("mamba3.mamba3_mimo_utils"), 16
    seqlen -= seqlen % chunk
    da = new(batch, HEADS, seqlen, dtype=torch.float32).detach()
    segsum = utils.compute_dacs_segsum_triton(da, chunk)[2]
    utils.bwd_dadt_fused_triton(segsum, segsum, da, da, da, da, chunk)
    utils.bwd_dtrap_ddt_triton(da, da, da, da, chunk)
    cu_seqlens = boundaries(seqlen)
    segsum = utils.compute_dacs_segsum_triton_varlen(da, chunk, cu_seqlens)[2]
    utils.bwd_dadt_fused_triton_varlen(segsum, segsum, da, da, da, da, chunk, cu_seqlens)
    utils.bwd_dtrap_ddt_triton_varlen(da, da, da, da, chunk, cu_seqlens)


def mamba3_decoding(batch, _):
    count = 512 * batch
    z, x, B, C, dt = (tensor[:, 0] for tensor in projection(count, 1))
    bias, angles = new(HEADS, STATE), new(count, HEADS, ANGLES)
    step = ops("mamba3.mamba3_siso_step").mamba3_siso_step
    step(C, B, x, dt.float(), dt.float(), dt, bias, bias, angles, new(HEADS), z, mamba3_states(count))
    q, bias = new(count, RANK, HEADS, STATE), new(RANK, HEADS, STATE)
    ops("mamba3.mamba3_mimo_rotary_step").apply_rotary_qk_inference_fwd(q, q, angles, angles, dt, bias, bias)


MAMBA3 = (siso, mimo, mamba3_decoding)
