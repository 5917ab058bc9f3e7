"""`audit --model`: the tree whose kernels are audited."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from patchstack.engine.replay import replaying
from patchstack.stack.model import Stack


@contextmanager
def release(stack: Stack, spec: str | None, stock: bool) -> Iterator[tuple[str, Path]]:
    """The name of a pinned release, patched or not, and a folder that holds it for now."""
    pin = stack.manifest.pin(spec)
    with TemporaryDirectory(prefix="patchstack-audit-") as folder:
        with replaying(stack) as replay:
            applied = replay.apply(pin, [] if stock else None)
            replay.objects.extract(applied.tree, Path(folder))
        yield f"{pin.version}, {'stock' if stock else 'patched'}", Path(folder).resolve()
