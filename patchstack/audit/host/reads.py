"""What the host gets when it reads a value that a `meta` tensor lacks: what the user stated, or else a guess."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath

import torch

from patchstack.audit.host import contents
from patchstack.audit.host.blame import calling_site
from patchstack.audit.host.unseen import DRAWN
from patchstack.audit.ir import Site
from patchstack.audit.report import Remark
from patchstack.errors import PatchstackError

_MOST_GUESSES = 20_000  # At one line. A loop that waits for a value to change would never end.
_stated: ContextVar[tuple[tuple[Site, int], ...]] = ContextVar("stated", default=())


@contextmanager
def item_returns(values: Mapping[str, int]) -> Iterator[None]:
    """Within this, a read of a tensor at each "FILE:LINE" gives that value. FILE may be just the end of the path."""
    stated = []
    for place, value in values.items():
        file, _, line = place.strip().rpartition(":")
        if not (file and line.isdecimal()):
            raise PatchstackError(f"{place!r} does not name a line", "Write it as FILE:LINE, as the report does.")
        stated.append((Site(file, int(line)), value))
    token = _stated.set((*stated, *_stated.get()))
    try:
        yield
    finally:
        _stated.reset(token)


class Reads:
    def __init__(self) -> None:
        self.gaps: list[Remark] = []
        self.assumptions: list[Remark] = []
        self._guesses: Counter[Site] = Counter()

    def value(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        site, about = calling_site(), contents.about(tensor)
        if (values := contents.values(tensor)) is not None:
            if wrapped := about.wrapped:
                self._gap(site, f"the host reads a value that wrapped at {wrapped.file}:{wrapped.line}")
            if not contents.is_random(tensor):
                return values
            if _stated_at(site) is None:
                self._gap(site, DRAWN)
                return values
        least, value = about.stated or (0, 1)
        if (stated := _stated_at(site)) is not None:
            value = stated
            self.assumptions.append(Remark(f"{site.file}:{site.line}", f"the host reads {value:,} here, as stated"))
        elif least < value:
            self.guessed(f"only the path taken for {value} was followed")
        self._guesses[site] += 1
        if self._guesses[site] > _MOST_GUESSES:
            raise RuntimeError("this line goes on reading a value that a `meta` tensor lacks; state it with --item")
        return torch.full((), value, dtype=dtype or tensor.dtype, device="cpu").expand(tensor.shape)

    def guessed(self, guess: str) -> None:
        self._gap(calling_site(), f"the host reads a tensor's values, which `meta` lacks; {guess}")

    def _gap(self, site: Site, reason: str) -> None:
        self.gaps.append(Remark(f"{site.file}:{site.line}", reason))


def _stated_at(site: Site) -> int | None:
    for (file, line), value in _stated.get():
        end = PurePath(file).parts
        if line == site.line and PurePath(site.file).parts[-len(end) :] == end:
            return value
    return None


def parse_items(flag: str, texts: list[str]) -> dict[str, int]:
    """Values for `item_returns`, as users type them."""
    values = {}
    for text in texts:
        if not (match := re.fullmatch(r"\s*(.+:\d+)\s*=\s*(-?\d+(?:[_,]\d+)*)\s*", text)):
            raise PatchstackError(f"{flag} {text!r} is not FILE:LINE=N", f"Write it as {flag} ops/loss.py:120=4096.")
        values[match[1]] = int(match[2].replace(",", ""))
    return values
