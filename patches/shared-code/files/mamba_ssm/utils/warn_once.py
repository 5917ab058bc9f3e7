"""Warnings from code that runs at every step."""

import warnings

_given: set[str] = set()


def warn_once(message: str) -> None:
    """Warn the first time that a process meets this text. Under torch.compile that is when the call is traced."""
    if message not in _given:
        _given.add(message)
        warnings.warn(message, stacklevel=2)


# torch.compiler.assume_constant_result, without importing the compiler. Tracing warnings.warn would break the graph.
warn_once._dynamo_marked_constant = True  # type: ignore[attr-defined]
