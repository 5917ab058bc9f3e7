"""Exact answers where ranges are too coarse: is there a program, lane and iteration for which this holds?"""

from itertools import product

import z3

from patchstack.audit import budget
from patchstack.audit.analysis.terms import LOADED, Term, constant, less, parts, substitute

# Counted in the solver's own steps, not in seconds, so that a busy machine gives the same report.
_EFFORT = 3_000_000

_FORMS = {
    "+": "(+ {0} {1})",
    "-": "(- {0} {1})",
    "*": "(* {0} {1})",
    "div": "(div {0} {1})",
    "mod": "(mod {0} {1})",
    "abs": "(abs {0})",
    "min": "(ite (< {0} {1}) {0} {1})",
    "max": "(ite (< {0} {1}) {1} {0})",
    "<": "(ite (< {0} {1}) 1 0)",
    "=": "(ite (= {0} {1}) 1 0)",
    "select": "(ite (= {0} 1) {1} {2})",
    "truncated": "{0}",
    "hash": "{0}",
    "low bits": "(+ (mod (- {0} {1}) {2}) {1})",
    "wrap": "(+ (mod (- {0} {1}) {2}) {1})",
}


class Undecided(Exception):
    """The solver gave up."""


class Witness:
    """Values of the variables for which a condition holds."""

    def __init__(self, values: dict[Term, Term]) -> None:
        self._values = values

    def __getitem__(self, term: Term) -> int:
        return substitute(term, self._values).lo


def solve(condition: Term) -> Witness | None:
    if condition.hi == 0:
        return None
    script = _Script()
    script.require(condition)
    solver = z3.SimpleSolver()
    # The solver's steps do not count all of its work on products, so its time is limited too.
    solver.set(rlimit=_EFFORT, timeout=int(1000 * budget.left().seconds) + 1)
    solver.from_string("\n".join(script.lines))
    outcome = solver.check()
    if outcome == z3.unknown:
        budget.check()
        if witness := at_a_corner(condition):
            return witness
        raise Undecided
    if outcome == z3.unsat:
        return None
    model = solver.model()
    return Witness({term: constant(model.eval(z3.Int(script.names[term]), True).as_long()) for term in script.unknowns})


def at_a_corner(condition: Term) -> Witness | None:
    """Tries extremes, such as the data that sends a search to its last place, which the solver is slow to find."""
    script = _Script()
    script.require(condition)
    if any(term.op == "opaque" for term in script.unknowns):
        return None
    for corner in product((False, True), repeat=3):  # For what is not loaded, for loaded numbers, and for their truths.
        is_high = {term: corner[1 + (term.hi == 1) if term.flags & LOADED else 0] for term in script.unknowns}
        witness = Witness({term: constant(term.hi if high else term.lo) for term, high in is_high.items()})
        if witness[condition] and all(witness[term.fact] for term in script.names if term.fact):
            return witness
    return None


def possible(condition: Term) -> bool:
    try:
        return solve(condition) is not None
    except Undecided:
        return True


def greatest(term: Term, condition: Term) -> int:
    """The most that `term` can be where `condition` holds."""
    lo, hi = term.lo, term.hi
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (middle + 1, hi) if possible(condition & less(constant(middle), term)) else (lo, middle)
    return hi


class _Script:
    """Terms as SMT-LIB text, which z3 reads far faster than its Python interface builds them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Term, str] = {}
        self.unknowns: list[Term] = []
        self._functions: dict[object, str] = {}

    def require(self, condition: Term) -> None:
        fresh = [term for term in parts(condition) if term not in self.names]
        for term in fresh:
            self.names[term] = self._define(term, f"t{len(self.names)}")
        self.lines.append(f"(assert (= {self.names[condition]} 1))")
        for term in fresh:
            if term.fact:
                self.require(term.fact)

    def _define(self, term: Term, name: str) -> str:
        if term.lo == term.hi:
            return _number(term.lo)
        args = [self.names[arg] for arg in term.args]
        if term.op in _FORMS:
            self.lines.append(f"(define-fun {name} () Int {_FORMS[term.op].format(*args)})")
        else:
            self.lines.append(f"(declare-const {name} Int)")
            self.unknowns.append(term)
        if term.op == "opaque" and args:
            if term.label not in self._functions:
                self._functions[term.label] = f"f{name}"
                self.lines.append(f"(declare-fun f{name} ({'Int ' * len(args)}) Int)")
            self.lines.append(f"(assert (= {name} ({self._functions[term.label]} {' '.join(args)})))")
        if term.op in ("variable", "opaque", "div", "mod"):
            self.lines.append(f"(assert (<= {_number(term.lo)} {name} {_number(term.hi)}))")
        return name


def _number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"
