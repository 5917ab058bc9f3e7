"""Source files of look-alike functions, and the fixes that a patch or upstream can make in them.

A file is a list of blocks, a block being one function's text. What a file holds is read off by function name, without
any diff or merge, so it is an independent judge of where a fix has gone.
"""

import re
from collections import Counter

FUNCTIONS = ["fwd", "bwd", "scan", "norm"]
BODY = """\
    check(x)
    pid = program_id(0)
    rows = arange(BLOCK)
    offset = pid * stride
    mask = rows < size
    x = load(x + offset, mask)
    print(x)
    y = x * scale
    z = y + bias
    store(z)
"""
# For each kind of fix: the text before it, the text after it, and the line that shows it.
KINDS = {
    "guard": ("    check(x)\n", "    lock.acquire()\n    check(x)\n", "lock.acquire()"),
    "widen": ("    offset = pid * stride\n", "    offset = wide(pid) * stride\n", "offset = wide(pid) * stride"),
    "quiet": ("    print(x)\n    y =", "    y =", None),
    "release": ("    store(z)\n", "    store(z)\n    lock.release()\n", "lock.release()"),
}
FIXES = [(function, kind) for function in FUNCTIONS for kind in (*KINDS, "helper")]


def function(name):
    return f"@jit\ndef {name}(x):\n{BODY}"


def name_of(block):
    return re.search(r"def (\w+)", block)[1]


def text(blocks):
    return "\n\n".join(["import jit\n", *blocks])


def parse(source):
    return [block.strip("\n") + "\n" for block in re.split(r"(?m)^(?=@jit)", source)[1:]]


FIRST = [function(name) for name in FUNCTIONS]


def held(blocks):
    """How many times the file holds each fix, in whichever function."""
    found = Counter()
    for block in blocks:
        name, lines = name_of(block), [line.strip() for line in block.splitlines()]
        if name.startswith("help_"):
            found[name.removeprefix("help_"), "helper"] += 1
            continue
        for kind, (_, _, line) in KINDS.items():
            found[name, kind] += lines.count(line) if line else 1 - lines.count("print(x)")
    return +found


def fixed(blocks, fixes):
    """With those of the fixes that it lacks."""
    blocks = list(blocks)
    for name, kind in sorted(set(fixes) - held(blocks).keys()):
        at = [name_of(block) for block in blocks].index(name)
        if kind == "helper":
            blocks.insert(at + 1, f"@jit\ndef help_{name}(x):\n    y = {name}(x)\n    store(y + {name}.bias)\n")
        else:
            blocks[at] = blocks[at].replace(*KINDS[kind][:2])
    return blocks


def unfixed(blocks, fix):
    name, kind = fix
    if kind == "helper":
        return [block for block in blocks if name_of(block) != f"help_{name}"]
    before, after, _ = KINDS[kind]
    return [block.replace(after, before) if name_of(block) == name else block for block in blocks]


def drift(chance, blocks):
    """One change of upstream's that neither takes nor reverts any of FIXES."""
    blocks, at, new = list(blocks), chance.randrange(len(blocks)), f"other{chance.randrange(10**6)}"
    name, place = name_of(blocks[at]), chance.randint(0, len(blocks))
    match chance.choice(["look-alike", "look-alike", "copy", "move", "edit", "edit", "blanks", "remove"]):
        case "look-alike":
            kinds = chance.sample(list(KINDS), chance.randint(0, len(KINDS)))
            blocks[place:place] = fixed([function(new)], [(new, kind) for kind in kinds])
        case "copy" if name in FUNCTIONS:  # The old code lives on under a new name, and the function changes.
            copy = blocks[at].replace(f"def {name}", f"def {new}")
            blocks[at] = re.sub(r"(arange|scale|bias)\w*", rf"\1_{new}", blocks[at])
            blocks.insert(at + chance.randint(0, 1), copy)
        case "move":
            blocks.insert(place, blocks.pop(at))
        case "edit" if not name.startswith("help_"):
            word = chance.choice(["program_id", "arange", "size", "load", "scale", "bias"])
            blocks[at] = re.sub(rf"{word}\w*", f"{word}_{new}", blocks[at])
        case "blanks":
            blocks[at] = re.sub(r"(rows <.*\S|arange.*\S)( *)\n", lambda m: m[1] + " " * (not m[2]) + "\n", blocks[at])
        case "remove" if name.startswith("other"):
            del blocks[at]
    return blocks
