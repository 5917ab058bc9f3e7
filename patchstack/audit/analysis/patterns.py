"""Tells bits that are meant as bits (masks, packed fields, hashes) from numbers, for which overflow is a fault."""

from patchstack.audit.analysis import terms
from patchstack.audit.analysis.terms import LOADED, WRAPS, ZERO, Term, constant

SCRAMBLED = "scrambled"  # Labels the exclusive or of values that have overflowed.
ARGUMENT = "argument"  # Labels a large integer that the host passed. It may be a stride, however odd.
_SHIFT = "shift"
_LEAST_MULTIPLIER = 1 << 20  # Hashes multiply by large odd numbers.


def shifted(a: Term, power: Term) -> Term:
    product = a * power
    if product.args == (a, power):
        product.label = _SHIFT
    elif product is power and power.args:
        product.label = _SHIFT  # `1 << n`, which is the power itself.
    return product


def is_mask(term: Term, depth: int = 4) -> bool:
    """Whether it is made as masks are: `1 << n`, `flag << n`, and their complements, choices and sums."""
    if term.label == _SHIFT:
        return term.op != "*" or term.args[0].lo == term.args[0].hi or 0 <= term.args[0].lo <= term.args[0].hi <= 1
    if term.op not in ("+", "-", "select", "opaque") or not depth:
        return False
    varying = [arg for arg in term.args[term.op == "select" :] if arg.lo < arg.hi or arg.args]
    return bool(varying) and all(is_mask(arg, depth - 1) for arg in varying)


def is_shifted_data(term: Term) -> bool:
    return term.label == _SHIFT and bool(term.flags & LOADED)


def is_field(term: Term, power: Term) -> bool:
    """Whether dividing by `power` ends `(word << a) >> b`, which cuts a field out of a word."""
    return is_shifted_data(term) and term.op == "*" and term.args[1].hi <= power.hi


def is_hash(term: Term) -> bool:
    return any(part.label == SCRAMBLED or _multiplies_as_a_hash(part) for part in terms.parts(term))


def _multiplies_as_a_hash(term: Term) -> bool:
    return term.op == "*" and any(_is_multiplier(factor) for factor in term.args)


def _is_multiplier(term: Term) -> bool:
    return term.lo == term.hi and term.lo % 2 == 1 and abs(term.lo) >= _LEAST_MULTIPLIER and term.label != ARGUMENT


def signed_bits(a: Term, bits: int) -> Term:
    return terms.low_bits(a, constant(-1 << bits - 1), constant(1 << bits))


def unsigned_bits(a: Term, bits: int) -> Term:
    return terms.low_bits(a, ZERO, constant(1 << bits))


def signed_or_mask(a: Term, bits: int) -> Term:
    return signed_bits(a, bits) if is_mask(a) else terms.signed(a, bits)


def unsigned_or_hash(a: Term, bits: int) -> Term:
    number = terms.unsigned(a, bits)
    overflows = number.hi >= 1 << bits or (number is not a and number.op == "wrap")
    return hash_value(a, bits) if overflows and is_hash(a) else number


def hash_value(a: Term, bits: int) -> Term:
    """An unsigned value that is reduced modulo a size. If it is made from data, or as hashes are, it is a hash."""
    a = widened_hash(a)
    if (-1 << bits - 1 <= a.lo and a.hi < 1 << bits) or not (a.flags & LOADED or is_hash(a)):
        return terms.unsigned(a, bits)
    return terms.hashed(unsigned_bits(a, bits))


def widened_hash(a: Term) -> Term:
    """A 32-bit unsigned hash may be cast to 64 bits before it is reduced."""
    if a.flags & WRAPS and a.op == "wrap" and a.args[1].equals(0) and is_hash(a):
        return terms.hashed(terms.low_bits(*a.args))
    return a
