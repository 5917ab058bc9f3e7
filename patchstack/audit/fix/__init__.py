"""From findings to a patch: which scalars to widen, and the proof that widening them is enough."""

from patchstack.audit.fix.mending import Fix, mend

__all__ = ["Fix", "mend"]
