"""What the tests of Mamba-1's scan share: random inputs, and the comparison with the float64 recurrence."""

import math

import torch
from helpers.closeness import exact
from helpers.reference_scan import selective_recurrence

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# For documents(): 150 tokens, with numbers that come again, and padding before, within and after a document
ROWS = [(4, 15), (2, 1), (4, 48), (0, 3), (-1, 9), (0, 70), (7, 4)], [(-1, 66), (3, 62), (-1, 1), (5, 11), (-1, 10)]


def scan_inputs(device, batch=2, dim=5, seqlen=70, dstate=3, dtype=torch.float32, B=(), C=(), without=()):
    """B and C: their axes of groups, or "constant". Some states last for hundreds of tokens."""

    def normal(*shape, dtype=dtype):
        return torch.randn(shape, device=device).to(dtype)

    def projection(groups):
        constant = groups == "constant"
        return normal(dim, dstate, dtype=torch.float32) if constant else normal(batch, *groups, dstate, seqlen)

    inputs = {
        "u": normal(batch, dim, seqlen),
        "delta": normal(batch, dim, seqlen).abs(),
        "A": -torch.exp(2 * normal(dim, dstate, dtype=torch.float32) - 3),
        "B": projection(B),
        "C": projection(C),
        "D": normal(dim, dtype=torch.float32),
        "z": normal(batch, dim, seqlen),
        "delta_bias": normal(dim, dtype=torch.float32).abs(),
        "initial_states": normal(batch, dim, dstate, dtype=torch.float32),
    }
    return {name: t for name, t in inputs.items() if name not in without}


def documents(device, *rows):
    """A seq_idx from each row's pairs of a number and a length."""
    return torch.tensor([[number for number, length in row for _ in range(length)] for row in rows], device=device)


def with_gradients(scan, inputs, douts=None, **options):
    """The output, the last state and the inputs' gradients, by name. douts are the gradients of the first two."""
    leaves = {name: t.detach().requires_grad_() for name, t in inputs.items()}
    results = scan(**leaves, **{"delta_softplus": True, **options})
    if douts is None:  # Eighths, which every dtype holds
        waves = [torch.arange(t.numel(), device=t.device).view(t.shape).double().cos() for t in results]
        douts = [((8 * wave).round() / 8).to(t.dtype) for wave, t in zip(waves, results)]
    grads = torch.autograd.grad(results, list(leaves.values()), douts)
    return dict(zip(["out", "last_state", *leaves], [t.detach() for t in (*results, *grads)]))


def run_scan(code, inputs, douts=None, **options):
    return with_gradients(code.selective_scan_fn, inputs, douts, return_last_state=True, **options)


def assert_near(results, expected, tolerance):
    assert results.keys() == expected.keys()
    for name, got in results.items():
        assert got.shape == expected[name].shape, name
        error, size = (exact(got) - expected[name]).norm().item(), expected[name].norm().item()
        assert error <= tolerance * size, f"{name} is off by {error:.3g} of {size:.3g}"


def assert_scan_right(code, inputs, **options):
    expected = with_gradients(selective_recurrence, {name: exact(t) for name, t in inputs.items()}, **options)
    results = run_scan(code, inputs, **options)
    assert results["out"].dtype == inputs["u"].dtype
    assert_near(results, expected, TOLERANCE[inputs["u"].dtype])


def assert_nan_stays_in_its_document(code, device):
    """A middle document's inputs and gradients are NaN, and so is what the padding would feed to the state."""
    inputs, seq_idx = scan_inputs(device, 1, 2, 150, 1), documents(device, [(-1, 2), (0, 19), (1, 110), (2, 19)])
    douts = torch.randn_like(inputs["u"]), torch.randn_like(inputs["initial_states"])
    clean = run_scan(code, inputs, douts, seq_idx=seq_idx)
    by_token = ["u", "delta", "B", "C", "z"]
    for t in (douts[0], *(inputs[name] for name in by_token)):
        t[..., 21:131] = math.nan
    for name in "u", "delta", "B":
        inputs[name][..., :2] = math.nan
    results, others = run_scan(code, inputs, douts, seq_idx=seq_idx), seq_idx[0] % 2 == 0
    assert results["out"][..., 21:131].isnan().all()
    for name in "out", *by_token:
        assert torch.equal(results[name][..., others], clean[name][..., others]), name
    for name in "last_state", "initial_states":
        assert torch.equal(results[name], clean[name]), name
