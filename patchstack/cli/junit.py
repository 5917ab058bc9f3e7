"""A test report as JUnit XML: a suite per patch, with a case for each test and one for the patch's verdict."""

import re
from xml.etree import ElementTree

from patchstack.commands.prove import ProofReport

_TAGS = {"failed": "failure", "crashed": "failure", "error": "error", "skipped": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def _clean(text: str) -> str:
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff]", "?", text)


def _case(suite: ElementTree.Element, name: str, tag: str | None, message: str, detail: str, seconds: float) -> None:
    case = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=_clean(name))
    case.set("time", f"{seconds:.3f}")
    if tag:
        ElementTree.SubElement(case, tag, message=_clean(message)).text = _clean(detail)


def _count(element: ElementTree.Element) -> None:
    element.set("tests", str(len(element.findall(".//testcase"))))
    for attribute, tag in _COUNTS.items():
        element.set(attribute, str(len(element.findall(f".//{tag}"))))


def render(report: ProofReport) -> bytes:
    root = ElementTree.Element("testsuites", name=f"{report.version} on {report.device}")
    for patch in report.patches:
        suite = ElementTree.SubElement(root, "testsuite", name=_clean(patch.name))
        for case in patch.tests:
            outcome = case.with_fix
            _case(suite, case.id, _TAGS.get(outcome.state), outcome.reason, outcome.detail, outcome.seconds)
        if report.prove:
            tag = "failure" if not patch.ok else None if patch.verdict in ("proven", "feature") else "skipped"
            _case(suite, "proof", tag, f"{patch.verdict}: {patch.reason}", "", 0)
        _count(suite)
    _count(root)
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"
