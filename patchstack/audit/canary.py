"""A Triton newer than any that the audit was tested on is trusted only once it gives known answers."""

from functools import cache

import torch
import triton
import triton.language as tl
from packaging.version import Version

from patchstack.audit.analysis.check import check
from patchstack.audit.host.record import record
from patchstack.audit.report import Remark
from patchstack.errors import PatchstackError

NEWEST_TESTED = (3, 9)
_WIDTH = 1 << 20


def doubts_about_triton() -> list[Remark]:
    if Version(triton.__version__).release[:2] <= NEWEST_TESTED or _finds_known_edges():
        return []
    return [Remark(f"Triton {triton.__version__}", "the audit misjudges its own test kernel here; update patchstack")]


def _rows(x, starts, rows, stride):  # type: ignore[no-untyped-def]
    lane = tl.arange(0, 4)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        if row >= tl.load(starts):
            tl.store(x + row * stride + lane, 0, mask=lane < 3)
    tl.store(x + tl.program_id(0).to(tl.int64) * stride, 0)


@cache
def _finds_known_edges() -> bool:
    kernel = triton.jit(_rows)

    def launch(rows: int) -> None:
        x, starts = torch.empty(rows, _WIDTH, device="meta"), torch.empty(1, dtype=torch.int32, device="meta")
        kernel[(rows,)](x, starts, rows, _WIDTH)

    try:
        fits, wraps = (check(record(launch, {"rows": rows}).launches) for rows in (2048, 2049))
    except PatchstackError:
        return False
    return fits.safe and [finding.value for finding in wraps.findings] == [2048 * _WIDTH]
