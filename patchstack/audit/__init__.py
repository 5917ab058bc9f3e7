"""Finds 32-bit overflows in Triton code without a GPU. The names below are public; see docs/fork/audit.md."""

from patchstack.audit.budget import limited
from patchstack.audit.host.contents import holds
from patchstack.audit.host.reads import item_returns
from patchstack.audit.report import Finding, Remark, Report
from patchstack.audit.search import audit, find

__all__ = ["Finding", "Remark", "Report", "audit", "find", "holds", "item_returns", "limited"]
