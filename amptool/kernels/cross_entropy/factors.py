"""Proves that a loss needs no pass over its logits but the one in their matmul's epilogue.

That is so if it reads each row only through one softmax and one label. Away from the label, the
logits' gradient is then a number for each row, times a matrix that the epilogue can write:

    gradient = factor * exp(scores - guess) * (the slope of a soft cap, say)
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..formula import BOOL, I32, OPS, Formula, apply, const, position
from ..rows.formulas import (
    COLUMNS,
    MATRIX,
    REDUCTIONS,
    ROWS,
    SHIFTED_SUM,
    SUM,
    array,
    extent_of,
    steps_of,
)
from ..rows.frame import Unreadable

# Leaves of our own: what is taken from a row's scores, and the `exp` of what remains.
GUESS, WEIGHTS = array(-1, frozenset([ROWS])), array(-2, MATRIX)
_ZERO = const(0)


class Factors(NamedTuple):
    """A loss's parts.

    Attributes:
        scores: What the softmax takes.
        label: The one column of each row that is treated apart. It may be out of range.
        by_row, matrix: The two factors of the logits' gradient, if it is wanted.
    """

    scores: Formula
    label: Formula
    by_row: Formula | None = None
    matrix: Formula | None = None


def factors_of(by_row: Sequence[Formula], gradient: Formula | None) -> Factors:
    """Those of a loss, given its formulas that lack the words. May raise `Unreadable`."""
    steps = steps_of([*by_row, *filter(None, [gradient])])
    place = position(COLUMNS)
    tests = [x for x in steps if x.op == "eq" and place in x.args]
    labels = {arg for test in tests for arg in test.args if arg != place}
    scores = {x.args[0] for x in steps if x.op in REDUCTIONS and x.op != SUM}
    if len(labels) != 1 or len(scores) != 1 or not any(x.op == SHIFTED_SUM for x in steps):
        raise Unreadable("it is not one softmax and one label")
    (label,), (score,) = labels, scores
    leaves = (x for x in steps if x.op == "term")
    is_plain = label.dtype == I32 and not _has_reduction(label) and not _has_reduction(score)
    if not is_plain or any(COLUMNS in extent_of(x) for x in (label, *by_row)):
        raise Unreadable("a value has the words, or depends on a whole row")
    if sum(extent_of(x) == MATRIX for x in leaves) > 1:
        raise Unreadable("it reads another array like the logits")

    @functools.cache
    def elsewhere(x: Formula) -> Formula:
        """The formula for the columns that are not the label."""
        if x in tests:
            return const(False, BOOL)
        if x.op not in OPS or COLUMNS not in extent_of(x):
            return x
        args = list(map(elsewhere, x.args))
        vanishes = _ZERO in {"mul": args, "div": args[:1]}.get(x.op, ())
        return _ZERO if vanishes else apply(x.op, *args, dtype=x.dtype)

    if any(x.param != COLUMNS or elsewhere(x.args[0]) != _ZERO for x in steps if x.op == SUM):
        raise Unreadable("it sums more than its softmax")
    return Factors(score, label, *_split(elsewhere(gradient), score) if gradient else ())


def _has_reduction(x: Formula) -> bool:
    return any(part.op in REDUCTIONS for part in x.walk())


def _split(x: Formula, scores: Formula) -> tuple[Formula, Formula]:
    """`x` as a number for each row, and a matrix that is linear in `WEIGHTS`."""
    if x.op == "exp":
        (rest,), exponent = x.args, GUESS
        while rest != scores and rest.op == "sub" and COLUMNS not in extent_of(rest.args[1]):
            rest, exponent = rest.args[0], apply("sub", exponent, rest.args[1])
        if rest == scores and exponent != GUESS:
            return apply("exp", exponent), WEIGHTS
    waiting = [arg for arg in x.args if COLUMNS in extent_of(arg) and _has_reduction(arg)]
    parts = [_split(arg, scores) for arg in waiting]
    if len(parts) == 2 and x.op in ("add", "sub"):
        (a, first), (b, second) = parts
        if a == b or first == second:
            return (a, apply(x.op, first, second)) if a == b else (apply(x.op, a, b), first)
    if len(parts) == 1 and _is_linear(x, waiting[0]):
        ((by_row, matrix),) = parts

        def on(factor: Formula) -> Formula:
            return apply(x.op, *(factor if arg == waiting[0] else arg for arg in x.args))

        has_words = any(COLUMNS in extent_of(arg) for arg in x.args if arg != waiting[0])
        return (by_row, on(matrix)) if has_words else (on(by_row), matrix)
    raise Unreadable("its gradient is no multiple of its softmax")


def _is_linear(x: Formula, arg: Formula) -> bool:
    if x.op == "select_n":
        return arg != x.args[0] and _ZERO in x.args[1:]
    return x.op in ("mul", "neg") or (x.op == "div" and arg == x.args[0])
