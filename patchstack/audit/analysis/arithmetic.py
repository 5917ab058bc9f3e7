"""What each lane-by-lane integer operation of the IR computes."""

from collections.abc import Callable

from patchstack.audit.analysis import patterns, terms
from patchstack.audit.analysis.loaded import allowing_markers
from patchstack.audit.analysis.memory import as_pointer
from patchstack.audit.analysis.terms import ONE, UNBOUNDED, ZERO, Term, constant, opaque, select, signed, unsigned
from patchstack.audit.ir import Op

# Takes the operation, the width of its last operand, and its operands' terms.
Rule = Callable[..., Term]


def _reading(read: Callable[[Term, int], Term], compute: Callable[..., Term]) -> Rule:
    return lambda _, bits, *operands: compute(*[read(operand, bits) for operand in operands])


def _compare(op: Op, bits: int, a: Term, b: Term) -> Term:
    comparison = _comparison(op.keyword, bits, a, b)
    return comparison if bits == 1 else allowing_markers(comparison, a, b)


def _comparison(predicate: str, bits: int, a: Term, b: Term) -> Term:
    if predicate in ("eq", "ne"):
        read = unsigned if bits == 1 else patterns.signed_or_mask
        same = terms.equal(read(a, bits), read(b, bits))
        return same if predicate == "eq" else ~same
    read = signed if predicate[0] == "s" else patterns.unsigned_or_hash
    if b.equals(0) and patterns.is_shifted_data(a):  # A test of the bit that was moved to the top.
        read = patterns.signed_bits
    a, b = read(a, bits), read(b, bits)
    if predicate[1:] in ("gt", "le"):
        a, b = b, a
    return terms.less(a, b) if predicate[2] == "t" else ~terms.less(a, b)


def _power_of_two(exponent: Term) -> Term:
    first, last = (min(max(end, 0), 63) for end in (exponent.lo, exponent.hi))
    power = constant(1 << last)
    for shift in range(first, last):
        power = select(terms.equal(exponent, constant(shift)), constant(1 << shift), power)
    return power


def _shift_left(_: Op, __: int, a: Term, b: Term) -> Term:
    return patterns.shifted(a, _power_of_two(b))


def _shift_right(read: Callable[[Term, int], Term], read_bits: Callable[[Term, int], Term]) -> Rule:
    def rule(_: Op, bits: int, a: Term, b: Term) -> Term:
        power = _power_of_two(b)
        return terms.floor_divide((read_bits if patterns.is_field(a, power) else read)(a, bits), power)

    return rule


def _and(_: Op, bits: int, a: Term, b: Term) -> Term:
    if bits == 1:
        return a & b
    for value, mask in ((a, b), (b, a)):
        if mask.equals(mask.lo):
            # Keeping or clearing a run of bits needs no sign, and ignores whatever overflowed above it.
            lowest = mask.lo & -mask.lo
            above = mask.lo + lowest
            if above & (above - 1) == 0 and above >= 0:
                kept = terms.modulo(value, constant(above)) if above else value
                return terms.floor_divide(kept, constant(lowest)) * constant(lowest) if lowest else ZERO
    # A mask that is not negative drops the sign and whatever overflowed above it.
    is_masked = any(x.lo >= 0 and x.hi < 1 << bits - 1 for x in (a, b))
    a, b = ((patterns.signed_bits if is_masked else patterns.signed_or_mask)(x, bits) for x in (a, b))
    ceilings = [x.hi for x in (a, b) if x.lo >= 0]
    return opaque(0, min(ceilings), (a, b)) if ceilings else _mix(a, b)


def _or(_: Op, bits: int, a: Term, b: Term) -> Term:
    if bits == 1:
        return a | b
    for high, low in ((a, b), (b, a)):
        if low.lo >= 0 and _factor(high) % (1 << low.hi.bit_length()) == 0:
            return high + low
    return _mix(patterns.signed_or_mask(a, bits), patterns.signed_or_mask(b, bits))


def _factor(term: Term) -> int:
    """A number that always divides `term`."""
    if term.op == "*":
        return _factor(term.args[0]) * _factor(term.args[1])
    return term.lo if term.equals(term.lo) else 1


def _xor(_: Op, bits: int, a: Term, b: Term) -> Term:
    if bits == 1:
        return select(a, ~b, b)
    if a.equals(-1) or b.equals(-1):
        return ZERO - ONE - (b if a.equals(-1) else a)
    a, b = (patterns.signed_bits(x, bits) if patterns.is_mask(x) else x for x in (a, b))
    if any(x.lo < -1 << bits - 1 or x.hi >= 1 << bits - 1 for x in (a, b)):
        # Hashes and random number generators overflow on purpose. This is neither reported nor called safe.
        flags = (a.flags | b.flags | terms.INEXACT) & ~terms.WRAPS
        return terms.variable(-UNBOUNDED, UNBOUNDED, flags, patterns.SCRAMBLED)
    return _mix(a, b)


def _mix(a: Term, b: Term) -> Term:
    size = 1 << max(max(x.hi, ~x.lo).bit_length() for x in (a, b))
    return opaque(0 if min(a.lo, b.lo) >= 0 else -size, size - 1, (a, b))


def _truncate(op: Op, _: int, a: Term) -> Term:
    return terms.modulo(a, constant(2)) if op.types[0].bits == 1 else terms.truncated(a)


def _constant(op: Op, _: int) -> Term:
    return constant(int({"true": "1", "false": "0"}.get(op.keyword, op.keyword)))


def _add(_: Op, bits: int, a: Term, b: Term) -> Term:
    return select(a, ~b, b) if bits == 1 else a + b


def _subtract(_: Op, bits: int, a: Term, b: Term) -> Term:
    return select(a, ~b, b) if bits == 1 else a - b


RULES: dict[str, Rule] = {
    "arith.constant": _constant,
    "arith.addi": _add,
    "arith.subi": _subtract,
    "arith.muli": lambda _, bits, a, b: a * b,
    "arith.shli": _shift_left,
    "arith.shrsi": _shift_right(signed, patterns.signed_bits),
    "arith.shrui": _shift_right(patterns.unsigned_or_hash, patterns.unsigned_bits),
    "arith.divsi": _reading(signed, terms.divide),
    "arith.divui": _reading(unsigned, terms.floor_divide),
    "arith.remsi": lambda _, bits, a, b: terms.remainder(signed(patterns.widened_hash(a), bits), signed(b, bits)),
    "arith.remui": lambda _, bits, a, b: terms.modulo(patterns.hash_value(a, bits), unsigned(b, bits)),
    "arith.minsi": _reading(signed, terms.minimum),
    "arith.minui": _reading(unsigned, terms.minimum),
    "arith.maxsi": _reading(signed, terms.maximum),
    "arith.maxui": _reading(unsigned, terms.maximum),
    "math.absi": _reading(signed, terms.absolute),
    "arith.extsi": _reading(signed, lambda a: a),
    "arith.extui": _reading(unsigned, lambda a: a),
    "arith.trunci": _truncate,
    "arith.cmpi": _compare,
    "arith.andi": _and,
    "arith.ori": _or,
    "arith.xori": _xor,
    "arith.select": lambda _, bits, condition, a, b: select(condition, a, b),
    "arith.bitcast": lambda _, bits, a: a,
    "tt.bitcast": lambda _, bits, a: a,
    "tt.int_to_ptr": lambda _, bits, a: as_pointer(a),
    "tt.ptr_to_int": lambda _, bits, a: a,
    # Addresses are counted in bytes.
    "tt.addptr": lambda op, bits, pointer, offset: pointer + signed(offset, bits) * constant(op.types[0].itemsize),
}
