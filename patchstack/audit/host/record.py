"""One call of the audited function, with every launch that it makes."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
import torch._dynamo  # Meta operators import it when first used, and it must not take in the pretended GPU.
import triton
from torch._library.triton import set_wrap_triton_enabled

from patchstack.audit.host import blame, device, gpu, launches, unseen
from patchstack.audit.host.operators import Operators
from patchstack.audit.host.reads import Reads
from patchstack.audit.launch import Launch
from patchstack.audit.report import Remark
from patchstack.errors import PatchstackError


@dataclass
class Recording:
    launches: list[Launch]
    gaps: list[Remark]
    assumptions: list[Remark] = field(default_factory=list)


@contextmanager
def recording(what: str, operators: type[Operators] = Operators, every_config: bool = True) -> Iterator[Recording]:
    """Within this, host code runs with no GPU. Whatever it raises is reported as a failure of `what`."""
    if triton.knobs.runtime.interpret:
        raise PatchstackError(
            "TRITON_INTERPRET is set, and the audit cannot read kernels that were defined for the interpreter",
            "Run the audit in a process without TRITON_INTERPRET.",
        )
    reads = Reads()
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(unseen.noted())
        stack.enter_context(set_wrap_triton_enabled(False))
        stack.enter_context(gpu.pretended())
        stack.enter_context(operators(reads))
        try:
            yield Recording(
                stack.enter_context(launches.intercepted(reads.gaps, every_config)), reads.gaps, reads.assumptions
            )
        except PatchstackError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM:  # Not the audited code's doing.
                raise
            raise _failure(what, error, reads.gaps) from error
        reads.gaps += device.unanswered()


def record(function: Callable[..., object], sizes: dict[str, int], every_config: bool = True) -> Recording:
    call = ", ".join(f"{name}={value}" for name, value in sizes.items())
    with recording(f"{getattr(function, '__name__', 'the function')}({call})", Operators, every_config) as recorded:
        function(**sizes)
    return recorded


def _failure(what: str, error: BaseException, gaps: list[Remark]) -> PatchstackError:
    raised, place = f"{type(error).__name__}: {str(error).strip()}", blame.place_of(error)
    where = f"{place.filename}:{place.lineno}: {place.line}" if place else "torch or Triton"
    if blame.is_the_pretences(error):
        return PatchstackError(
            f"the audit's pretended GPU cannot run {what}: {raised.splitlines()[0]}\n  reached from {where}",
            "That line may well be right on a real GPU. Audit a function that leaves this call out.",
        )
    guesses = "".join(f"\nThe audit may have led it there. {gap}" for gap in [*gaps, *device.unanswered()][-1:])
    return PatchstackError(
        f"{what} raised {raised}\n  at {where}{guesses}",
        "The audit runs it on meta tensors with no GPU. Check that line and the sizes, then run the audit again.",
    )
