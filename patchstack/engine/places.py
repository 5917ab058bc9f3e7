"""Whether an edit is at its own place in another version of its file.

Git's merge matches lines, and source repeats its lines. It can put a fix into a look-alike function, take a look-alike
for the fix, or add a function that upstream has already. Each check here looks for one of those faults.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from difflib import get_close_matches
from itertools import takewhile

from patchstack.engine import outline
from patchstack.engine.outline import Lines, Section, code, find, has_words, indent, mostly
from patchstack.git.edits import Edit, differing_part, edited

# Lines that may well be added twice to one function, for two different reasons.
_COMMONPLACE = re.compile(rb"\W*(?:end\w*|else|fi|done|esac|try|finally|break|continue|pass|return(?: \S+)?)\W*$")
# Lines whose order among their like does not matter. Calls of one function count as such too.
_LIST_ITEM = re.compile(rb"\s*(?:import|from|use|#\s*include|[-*])\s.*|.*[,\\]")
_SIMILAR = 0.75  # the share of its characters that a rewritten line has in common with the old one
_DISTINCTIVE = 3  # lines of code that are unlikely to be written twice by chance


def _first_with_words(lines: Lines) -> int | None:
    return next((at for at, line in enumerate(lines) if has_words(line)), None)


def _section(lines: Lines, edit: Edit) -> Section:
    """The section of what the edit removes or, failing that, adds."""
    if (offset := _first_with_words(edit.removed)) is not None:
        return outline.section(lines, edit.start + offset)
    if (offset := _first_with_words(edit.added)) is not None:
        return outline.section(edited(lines, [edit]), edit.start + offset)
    return ()


def _where(section: Section) -> str:
    return b".".join(section).decode(errors="replace") or "the top level"


def _best_fits(base: Lines, edit: Edit, ours: Lines) -> tuple[list[int], bool]:
    """Where in `ours` the edit fits best, and whether its context tells those places from all others in `base`.

    The context is one line on each side, and grows upwards for as long as it fits several places.
    """
    top = max(edit.start - 1, 0)
    window = base[top : edit.end + 1]
    rivals, fits = list(find(base, window)), list(find(ours, window))
    taller = 0
    while taller < top and fits and (len(rivals) > 1 or len(fits) > 1):
        taller += 1
        line = base[top - taller]
        if not (closer := [at for at in fits if at >= taller and ours[at - taller] == line]):
            break
        rivals, fits = [at for at in rivals if at >= taller and base[at - taller] == line], closer
    return [at + edit.start - top for at in fits], len(rivals) == 1


def _own_places(base: Lines, edit: Edit, ours: Lines, section: Section) -> list[int]:
    """The places in the edit's section of `ours` that still look as the edit's own place did."""
    fits, told_apart = _best_fits(base, edit, ours)
    if not told_apart:
        return []
    return [at for at in fits if outline.same_section(base, section, ours, _section(ours, edit.moved(at)))]


def _fits_at(edit: Edit, ours: Lines, placed: Edit, at: int) -> bool:
    """Whether the edit, made at `at`, does what `placed` does. Among equal lines, two starts can give one result."""
    return at == placed.start or edited(ours, [edit.moved(at)]) == edited(ours, [placed])


def misplaced(base: Lines, edit: Edit, ours: Lines, placed: Edit) -> str | None:
    """Why `placed`, which is what git made of the edit in `ours`, may not be at the edit's own place."""
    meant = _section(base, edit)
    same_lines = (placed.removed, placed.added) == (edit.removed, edit.added)
    found = _section(ours, placed) if same_lines else _section(ours, edit.moved(_start_of(ours, edit, placed)))
    if not outline.same_section(base, meant, ours, found):
        return f"git would put it into {_where(found)}, but it is meant for {_where(meant)}"
    if _best_fits(base, edit, ours)[0] == [placed.start]:
        return None
    own = _own_places(base, edit, ours, meant)
    if own and not any(_fits_at(edit, ours, placed, at) for at in own):
        return f"git would put it at line {placed.start + 1}, but line {own[0] + 1} looks more like its place"
    if found != meant and len(own) > 1:
        return f"{_where(meant)} is gone, and several new places look like it"
    return None


def _start_of(ours: Lines, edit: Edit, placed: Edit) -> int:
    """Where the edit starts in `ours`, given that git describes it by other lines of a repeating run."""
    result, reach = edited(ours, [placed]), len(edit.added) + len(edit.removed)
    starts = range(max(placed.start - reach, 0), min(placed.start + reach, len(ours) - len(edit.removed)) + 1)
    fallback = max(min(placed.start, len(ours) - len(edit.removed)), 0)
    return next((at for at in starts if edited(ours, [edit.moved(at)]) == result), fallback)


def _times_in(lines: Lines, run: Lines, home: Lines, section: Section) -> int:
    """How often `lines` has the run in the section that is `section` in `home`."""
    offset = _first_with_words(run) or 0
    sections = Counter(outline.section(lines, at + offset) for at in find(lines, run))
    if not sections.keys() - {section} or not section or outline.times_defined(lines, section):
        return sections[section]
    return sum(times for found, times in sections.items() if outline.same_section(home, section, lines, found))


def could_double(edit: Edit) -> bool:
    """Whether the edit could be made a second time. One that replaces lines finds them gone."""
    return not code(edit.removed) or any(map(outline.defined_name, edit.added))


def _mentions(lines: Lines, name: bytes) -> bool:
    word = re.compile(rb"(?<!\w)%b(?!\w)" % re.escape(name))
    return any(map(word.search, code([line for line in lines if name in line])))


def doubled(base: Lines, edit: Edit, ours: Lines, theirs: Lines, merged: Lines) -> str | None:
    """Why the edit may repeat what upstream has at another place. `theirs` and `merged` hold the whole patch."""
    alone = edited(base, [edit])
    for at, line in enumerate(edit.added, edit.start):
        if outline.defined_name(line):
            name = outline.section(alone, at)
            times = outline.times_defined(merged, name)
            if times > outline.times_defined(theirs, name) > outline.times_defined(base, name):
                return f"upstream has added its own {_where(name)}"
            if len(name) == 1 and _mentions(ours, name[0]) and not _mentions(base, name[0]):
                return f"upstream now uses the name {_where(name)}, so it may have put that into another file"

    def repeated(at: int) -> bool:
        run, section = alone[at : at + 1], outline.section(alone, at)
        return _times_in(merged, run, theirs, section) > _times_in(theirs, run, theirs, section)

    new = [at for at, line in enumerate(edit.added, edit.start) if code([line]) and not _COMMONPLACE.match(line)]
    if not code(edit.removed) and mostly([repeated(at) for at in new]):
        return "upstream has added the same lines at another place"
    return None


def not_its_own(base: Lines, edit: Edit, ours: Lines) -> str | None:
    """Why the lines that git takes for the edit in `ours` may be a look-alike's."""
    alone, section = edited(base, [edit]), _section(base, edit)
    if (own := _own_places(base, edit, ours, section)) and not _own_places(base, edit, alone, section):
        return f"upstream has such lines, but line {own[0] + 1} still lacks them"
    if (offset := _first_with_words(edit.added)) is not None:
        run, section = edit.added[offset : offset + 1], outline.section(alone, edit.start + offset)
        with_context = [*alone[max(edit.start - 2, 0) : edit.start], *edit.added]
        starts = (at + len(with_context) - len(edit.added) + offset for at in find(ours, with_context))
        if any(outline.section(ours, at) == section for at in starts):
            return None
        if _times_in(ours, run, alone, section) < _times_in(alone, run, alone, section):
            return f"upstream has such lines, but not in {_where(section)}"
        return None
    gone = edit.removed if code(edit.removed) else []
    if gone and _times_in(ours, gone, base, section) >= _times_in(base, gone, base, section):
        return f"upstream has removed such lines, but {_where(section)} still has them"
    return None


def plainly_lacks(base: Lines, edit: Edit, ours: Lines) -> bool:
    """Whether `ours` is without an edit that conflicts there, rather than having rewritten its lines."""
    section = _section(base, edit)
    if code(edit.removed) and not section:  # With no function to go by, the old lines must be beside an old neighbour.
        sides = base[max(edit.start - 1, 0) : edit.end], base[edit.start : edit.end + 1]
        return any(len(list(find(ours, side))) >= len(list(find(base, side))) for side in sides)
    if removed := code(edit.removed):
        return all(_times_in(ours, [line], base, section) >= _times_in(base, [line], base, section) for line in removed)
    alone, added = edited(base, [edit]), defaultdict(list)
    for at, line in enumerate(edit.added, edit.start):
        if code([line]):
            added[outline.section(alone, at)].append(line)
    if () in added and _own_places(base, edit, ours, section):
        return True
    return any(_lacks_added(base, ours, where, lines) for where, lines in added.items() if where)


def _lacks_added(base: Lines, ours: Lines, section: Section, added: Lines) -> bool:
    """Whether `ours` has nothing like these lines, which a patch adds to a section or makes a new one of."""
    if not outline.times_defined(base, section):
        gained = Counter(ours) - Counter(base)
        return not outline.times_defined(ours, section) and not mostly([line in gained for line in added])
    was, now = ([line for at, line in enumerate(text) if outline.section(text, at) == section] for text in (base, ours))
    new = Counter(code(now)) - Counter(code(was))
    return bool(now) and not any(get_close_matches(line, new, cutoff=_SIMILAR) for line in added)


def _trimmed(lines: Lines) -> list[bytes]:
    """Without the blank lines around them."""
    filled = [at for at, line in enumerate(lines) if line]
    return list(lines[filled[0] : filled[-1] + 1]) if filled else []


def held_beside_other_changes(edit: Edit, base: Lines, ours: Lines, theirs: Lines) -> bool:
    """Whether upstream has the edit in a conflict, of which these are the three sides.

    Git calls it a conflict when upstream took the edit and also changed the next line. It says the same when upstream
    added other code that happens to hold the edit's lines, so they must keep their neighbours.
    """
    base, ours, theirs = ([line.rstrip() for line in side] for side in (base, ours, theirs))
    part = differing_part(base, theirs)
    if any(ours.count(line) > theirs.count(line) for line in Counter(part.removed) - Counter(part.added) if line):
        return False
    for run in (_trimmed(part.added), _trimmed([line.rstrip() for line in edit.added])):
        starts = list(find(ours, run))
        if len(starts) > len(list(find(base, run))) and any(_beside(part, base, ours, run, starts)):
            return True
    return False  # Lines that are only gone may as well have been rewritten.


def _beside(part: Edit, base: Lines, ours: Lines, run: Lines, starts: list[int]) -> Iterator[bool]:
    """For each start of the run in `ours`, whether what upstream has around it leaves it at the place of `part`."""
    was_above, was_below = code(base[: part.start]), code(base[part.end :])
    is_long = len(code(run)) >= _DISTINCTIVE

    def only_list_items(lines: Lines) -> bool:
        items = [*run, *lines]
        calls = {line.partition(b"(")[0] if line.endswith((b")", b");")) else None for line in items}
        alike = (len(calls) == 1 and None not in calls) or all(map(_LIST_ITEM.fullmatch, items))
        return alike and len(set(map(indent, items))) == 1

    for start in starts:
        above = code(ours[:start])
        below = list(takewhile(lambda line: indent(line) >= indent(run[0]), code(ours[start + len(run) :])))
        if any(map(outline.defined_name, run)):
            yield True
        elif code(part.removed):
            new_block = (not line or indent(line) < indent(run[0]) or line.startswith(b"[") for line in ours[:start])
            yield len(above) <= len(was_above) or not any(new_block)
        else:
            stands_alone = is_long or not (indent(run[0]) or run[-1].startswith(b"@"))
            yield only_list_items([*above, *below]) or (
                len(above) <= len(was_above)
                and (len(below) <= len(was_below) or stands_alone)
                and (is_long or above[-1:] == was_above[-1:] or below[:1] == was_below[:1])
            )
