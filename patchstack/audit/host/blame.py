"""Whose line something happens at, and whether a failure is the audited code's or the pretended GPU's."""

import re
import sys
import sysconfig
import traceback
from itertools import takewhile
from pathlib import Path

import torch
import triton

from patchstack.audit import ir
from patchstack.audit.ir import Site
from patchstack.audit.report import Remark

_MACHINERY = tuple(str(Path(file).parent) + "/" for file in (torch.__file__, triton.__file__, ir.__file__))
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_ABOUT_THE_DEVICE = re.compile(r"\bmeta\b|cuda|nvidia|\bgpu", re.IGNORECASE)

# Where a real run may differ. The audited code may catch a failure and go on without its kernels, so that is here too.
unanswered: dict[Remark, None] = {}


def is_machinery(file: str) -> bool:
    return file.startswith((*_MACHINERY, "<"))


def calling_site() -> Site:
    """The nearest line on the stack that is not Python's, torch's, Triton's or the audit's."""
    frame = sys._getframe(1)
    while frame.f_back and (is_machinery(file := frame.f_code.co_filename) or Path(file).parent == _STANDARD_LIBRARY):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def lacking(what: str) -> str:
    """Notes that the pretended GPU cannot do what a real one does, and gives the text for an exception."""
    note(reason := f"the pretended GPU has no {what}")
    return reason


def note(reason: str) -> None:
    site = calling_site()
    unanswered[Remark(f"{site.file}:{site.line}", reason)] = None


def is_importing() -> bool:
    """Whether the audited code is importing a library."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return "_find_and_load" in takewhile(lambda name: name != "record", callers)


def place_of(error: BaseException) -> traceback.FrameSummary | None:
    """The last line of the audited code that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    return next((frame for frame in reversed(frames) if not is_machinery(frame.filename)), None)


def is_the_pretences(error: BaseException) -> bool:
    """Whether it, or one that caused it, would not have been raised on a real GPU."""
    frames = traceback.extract_tb(error.__traceback__)
    from_below = bool(frames) and is_machinery(frames[-1].filename)
    owner = getattr(error, "obj", None) if isinstance(error, AttributeError) else None
    if owner is torch._C or type(owner).__module__.startswith("patchstack."):
        return True
    if (from_below or isinstance(error, ImportError | OSError)) and _ABOUT_THE_DEVICE.search(str(error)):
        return True
    if re.search(r"\blib(cu|nv)\w+\.so\b", str(error)):  # The audited code calls CUDA's libraries itself.
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_the_pretences(cause)
