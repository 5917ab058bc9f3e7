"""The one rule for removing or overwriting a checkout: whatever is not patchstack's own is kept.

A checkout that holds anything else is moved, whole, into `patchstack-kept` beside it. Patchstack never empties that.
"""

import itertools
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from patchstack import storage
from patchstack.git import inventory
from patchstack.git.checkout import Checkout
from patchstack.git.inventory import Item
from patchstack.git.objects import parents
from patchstack.git.repo import GitError
from patchstack.progress import log

FOLDER = "patchstack-kept"


def work_in(folder: Path, stored: Collection[str] = ()) -> list[Item]:
    """What would be lost with the checkout. `stored` holds the ids of the user's objects that the stack has now."""
    try:
        return inventory.foreign(Checkout(folder), stored)
    except (GitError, OSError):
        return [Item("", "files that cannot be read", in_sight=False, is_file=True)]


def _free_place(folder: Path) -> Path:
    kept = folder.with_name(FOLDER)
    kept.mkdir(exist_ok=True)
    (kept / ".gitignore").write_text("*\n")
    return next(path for number in itertools.count(1) if not (path := kept / f"{folder.name}-{number}").exists())


def set_aside(folder: Path, work: Item) -> Path:
    """Move the checkout out of the way, and say where to. The caller holds the lock on `folder`."""
    place = folder.rename(_free_place(folder))
    with suppress(GitError):
        Checkout(place).repair_work_trees()
    log.warning("%s held %s, so it is kept as %s", folder, work.name, place)
    return place


def remove(folder: Path, stored: Collection[str] = ()) -> Path | None:
    """Take the checkout away. Returns where it is kept, if it held any work. The caller holds the lock on `folder`."""
    if work := work_in(folder, stored):
        return set_aside(folder, work[0])
    with storage.staging(folder) as stage:
        folder.rename(stage)
    return None


def before_reset(folder: Path, stored: Collection[str], coming: Collection[str]) -> Path | None:
    """Keep a copy of the checkout if `git reset --hard` could overwrite work in it.

    Commits survive that. So do files that git does not track, unless they are in the way of the `coming` paths.
    """
    work = [item for item in work_in(folder, stored) if item.is_file and not item.name.startswith(".git/")]
    if work:
        needed = {*coming, *(above for path in coming for above in parents(path))}
        # Git lists nothing of a repository that lies in a tracked folder.
        untracked = [*Checkout(folder).untracked(), *(item.name for item in work if "/.git/" in item.name)]
        safe = {path for path in untracked if path not in needed and not any(one in coming for one in parents(path))}
        work = [item for item in work if item.name not in safe]
    if not work:
        return None
    place = Path(shutil.copytree(folder, _free_place(folder), symlinks=True))
    log.warning("%s held %s, so a copy is kept as %s", folder, work[0].name, place)
    return place
