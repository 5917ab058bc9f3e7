"""Reads Hopper's machine code, and finds writes to a register that a running matrix product may still read.

`HGMMA` starts a product and returns at once. Its left operand may be four registers. `gsb0` closes a group of such
products, and `WARPGROUP.DEPBAR.LE gsb0, n` waits until at most the newest n groups are still running.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?(\S+) ?(.*?) *;")
INSTRUCTION_BYTES = 16
MOST_GROUPS = 8  # No wait leaves more running

# Each register that a product may be reading, with how many groups have been closed since it started
InUse = frozenset[tuple[int, int]]


class Instruction(NamedTuple):
    is_conditional: bool
    name: str
    modifiers: list[str]
    operands: list[str]


def disassemble(cubin: bytes) -> dict[int, Instruction]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {}
    for address, condition, opcode, operands in INSTRUCTION.findall(listing):
        name, *modifiers = opcode.split(".")
        code[int(address, 16)] = Instruction(bool(condition), name, modifiers, operands.split(", "))
    return code


def registers(operand: str, count: int) -> set[int]:
    first = re.fullmatch(r"R(\d+)", operand)
    return set(range(int(first[1]), int(first[1]) + count)) if first else set()


def written(instruction: Instruction) -> set[int]:
    """An instruction's result comes first among its operands, predicates aside."""
    _, name, modifiers, operands = instruction
    if name.endswith("SETP") or name in ("R2P", "FCHK", "WARPSYNC", "BAR"):
        return set()
    if name == "HGMMA":
        count = int(modifiers[0].split("x")[1]) // 2
    elif name == "LDSM":
        count = int(modifiers[-1]) if modifiers[-1].isdigit() else 1
    elif name == "HMMA" or "128" in modifiers:
        count = 4
    else:
        count = 2 if {"64", "WIDE"} & set(modifiers) or (name == "CS2R" and not modifiers) else 1
    return registers(next((each for each in operands if not re.fullmatch(r"!?U?P[\dT]", each)), ""), count)


def in_use_after(instruction: Instruction, in_use: InUse) -> InUse:
    _, name, modifiers, operands = instruction
    if name == "HGMMA":
        in_use |= {(register, 0) for register in registers(operands[1], 4)}
        if "gsb0" in operands:
            return frozenset((register, min(age + 1, MOST_GROUPS + 1)) for register, age in in_use)
    elif name == "WARPGROUP" and "DEPBAR" in modifiers:
        return frozenset((register, age) for register, age in in_use if age <= int(operands[1], 16))
    return in_use


def early_writes(code: dict[int, Instruction]) -> set[int]:
    """The addresses of such writes, on any path through the code."""
    found: set[int] = set()
    reached: dict[int, InUse] = {}
    pending: list[tuple[int, InUse]] = [(0, frozenset())]
    while pending:
        address, in_use = pending.pop()
        if address not in code or (address in reached and in_use <= reached[address]):
            continue
        in_use = reached[address] = in_use | reached.get(address, frozenset())
        instruction = code[address]
        if written(instruction) & {register for register, _ in in_use}:
            found.add(address)
        in_use = in_use_after(instruction, in_use)
        if instruction.name == "BRA":
            pending.append((int(instruction.operands[-1], 16), in_use))
        always_jumps = instruction.name == "BRA" and len(instruction.operands) == 1 and not instruction.modifiers
        if instruction.is_conditional or not (always_jumps or instruction.name == "EXIT"):
            pending.append((address + INSTRUCTION_BYTES, in_use))
    return found
