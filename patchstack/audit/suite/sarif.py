"""The findings as SARIF 2.1.0, which code scanning on GitHub and most editors read."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

from patchstack.audit.packages import short_path
from patchstack.audit.suite.results import Fault, Summary

_RULES = {
    "offset-wrap": "An integer overflows, and changes an address or a mask",
    "grid-limit": "A grid is larger than CUDA allows",
    "data-wrap": "An integer overflows, and becomes data",
    "narrowing": "An unnormalised running sum is stored in fp16",
}


def document(summary: Summary, root: Path) -> dict[str, Any]:
    rules = [{"id": kind, "shortDescription": {"text": text}} for kind, text in _RULES.items()]
    unknown = [*map(str, summary.not_analysed), *(f"{kernel} was never launched" for kernel in summary.never_launched)]
    notes = [{"level": "note", "message": {"text": text}} for text in unknown]
    run = {
        "tool": {"driver": {"name": "patchstack audit", "rules": rules}},
        "invocations": [{"executionSuccessful": True, "toolExecutionNotifications": notes}],
        "results": [_result(fault, root) for fault in summary.faults],
    }
    return {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}


def _result(fault: Fault, root: Path) -> dict[str, Any]:
    finding, file = fault.finding, Path(fault.finding.file)
    path = file.relative_to(root).as_posix() if file.is_relative_to(root) else short_path(finding.file)
    place = {"artifactLocation": {"uri": quote(path)}, "region": {"startLine": finding.line}}
    return {
        "ruleId": finding.kind,
        "level": "error" if fault.is_error else "warning",
        "message": {"text": f"{finding.kernel}: {finding.message}. Seen in {fault.shape}."},
        "locations": [{"physicalLocation": place}],
        "suppressions": [{"kind": "external"}] if fault.accepted else [],
    }
