"""Calls after which a real run could launch what this one does not. They go ahead, and make the verdict UNKNOWN."""

import ctypes
import ctypes.util
import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy
from torch._dynamo import eval_frame

from patchstack.audit.host import blame

DRAWN = "the host uses a random value, and only this draw was followed; a random tensor would stand for any"
_COMPILED = "torch.compile would write Triton kernels of its own here, and the audit does not see those"
_OF_THE_DRIVER = re.compile(r"lib(cuda|cudart|nvidia-ml)\.so.*|(cuda|cudart|nvidia-ml)|/(dev|proc/driver)/nvidia.*")
_DRAWS = [
    (random.Random, "_randbelow"),  # Behind randint, randrange, choice, sample and shuffle.
    *((numpy.random, name) for name in ("randint", "choice", "permutation", "shuffle", "default_rng")),
]
_LOOKS = [(ctypes.CDLL, "__init__"), (ctypes.util, "find_library"), (os.path, "exists"), (Path, "exists")]


@contextmanager
def noted() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(patch.object(eval_frame, "_callback_from_stance", _run_eagerly))
        for places, note in ((_DRAWS, _note_draw), (_LOOKS, _note_look_for_the_driver)):
            for owner, name in places:
                stack.enter_context(patch.object(owner, name, _after(note, getattr(owner, name))))
        yield


def _run_eagerly(compiler: object) -> None:
    """torch asks this what compiles each call of a compiled function. `torch.compiler.disable` asks with None."""
    if compiler:
        blame.note(_COMPILED)


def _after(note: Callable[..., None], function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        note(*args)
        return function(*args, **kwargs)

    return watched


def _note_draw(*_: object) -> None:
    if not blame.is_importing():
        blame.note(DRAWN)


def _note_look_for_the_driver(*args: object) -> None:
    for name in (str(each) for each in args if isinstance(each, str | Path)):
        if _OF_THE_DRIVER.fullmatch(name):
            blame.lacking(f"driver, which this line looks for as {name}")
