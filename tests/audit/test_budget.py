"""A kernel that takes too long or too much is listed, and the others go on."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

from patchstack.audit import audit, limited
from patchstack.audit.analysis import check


@triton.jit
def unrolled(X, STEPS: tl.constexpr):
    for step in tl.static_range(STEPS):
        tl.store(X + step, 0.0)


@triton.jit
def wraps(X, stride):
    tl.store(X + tl.program_id(0) * stride, 0.0)


def both(steps):
    x = torch.empty(2049, 2**20, device="meta")
    unrolled[(1,)](x, steps)
    wraps[(2049,)](x, 2**20)


@pytest.mark.parametrize(
    ("budget", "reason"), [({"seconds": 0.5}, "budget of 0.5 seconds"), ({"mebibytes": 8}, "budget of 8 MiB")]
)
def test_the_others_go_on(budget, reason, caplog, monkeypatch):
    monkeypatch.setattr(check, "_QUIET_SECONDS", 0)
    with limited(**budget), caplog.at_level(logging.INFO, "patchstack"):
        report = audit(both, steps=10**8 + len(reason))
    [gap] = report.not_analysed
    assert gap.subject == "unrolled"
    assert reason in gap.reason
    assert report.kernels == [finding.kernel for finding in report.errors] == ["wraps"]
    assert "Checking wraps (launch 2 of 2)" in caplog.text


def test_an_audit_in_another_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(audit, both, steps=2).result().kernels == ["unrolled", "wraps"]
