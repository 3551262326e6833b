"""Proves that a loss needs no pass over its logits but the one in their matmul's epilogue.

That is so if it reads each row only through one softmax and one label. Away from the label, the
logits' gradient is then a number for each row, times a matrix that the epilogue can write:

    gradient = factor * exp(scores - guess) * (the slope of a soft cap, say)
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..formula import BOOL, OPS, Formula, apply, const, position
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


def factors_of(by_row: Sequence[Formula], gradient: Formula | None = None) -> Factors | None:
    """Those of a loss, if it has that form. `by_row` is all else that is wanted of it."""
    steps, place = steps_of([*by_row, *filter(None, [gradient])]), position(COLUMNS)
    tests = [x for x in steps if x.op == "eq" and place in x.args]
    labels = {arg for test in tests for arg in test.args if arg != place}
    softmaxes = {x.args[0] for x in steps if x.op == SHIFTED_SUM}
    matrices = [x for x in steps if x.op == "term" and extent_of(x) == MATRIX]
    if not len(labels) == len(softmaxes) == len(matrices) == 1:
        return None
    (label,), (scores,) = labels, softmaxes
    if any(map(_has_reduction, (label, scores))) or any(map(_has_words, (label, *by_row))):
        return None

    @functools.cache
    def elsewhere(x: Formula) -> Formula:
        """The formula for the columns that are not the label."""
        if x in tests:
            return const(False, BOOL)
        if x.op not in OPS or not _has_words(x):
            return x
        args = list(map(elsewhere, x.args))
        vanishes = _ZERO in {"mul": args, "div": args[:1]}.get(x.op, ())
        return _ZERO if vanishes else apply(x.op, *args, dtype=x.dtype)

    def is_known(x: Formula) -> bool:
        """Whether a reduction is one of the softmax's own, or picks the label."""
        if x.op == SUM:
            return x.param == COLUMNS and elsewhere(x.args[0]) == _ZERO
        return x.args[0] == scores

    if not all(is_known(x) for x in steps if x.op in REDUCTIONS):
        return None
    parts = _split(elsewhere(gradient), scores) if gradient else (None, None)
    return parts and Factors(scores, label, *parts)


def _has_reduction(x: Formula) -> bool:
    return any(part.op in REDUCTIONS for part in x.walk())


def _has_words(x: Formula) -> bool:
    return COLUMNS in extent_of(x)


def _split(x: Formula, scores: Formula) -> tuple[Formula, Formula] | None:
    """`x` as a number for each row, times a matrix that is linear in `WEIGHTS`."""
    if x.op == "exp":
        (rest,), exponent = x.args, GUESS
        while rest != scores and rest.op == "sub" and not _has_words(rest.args[1]):
            rest, exponent = rest.args[0], apply("sub", exponent, rest.args[1])
        return (apply("exp", exponent), WEIGHTS) if rest == scores and exponent != GUESS else None
    waiting = [arg for arg in x.args if _has_words(arg) and _has_reduction(arg)]
    match [_split(arg, scores) for arg in waiting]:
        case [(a, first), (b, second)] if x.op in ("add", "sub") and a == b:
            return a, apply(x.op, first, second)
        case [(a, first), (b, second)] if x.op in ("add", "sub") and first == second:
            return apply(x.op, a, b), first
        case [(by_row, matrix)] if _is_linear(x, waiting[0]):
            if any(_has_words(arg) for arg in x.args if arg != waiting[0]):
                return by_row, _with_arg(x, waiting[0], matrix)
            return _with_arg(x, waiting[0], by_row), matrix
    return None


def _is_linear(x: Formula, arg: Formula) -> bool:
    if x.op == "select_n":
        return arg != x.args[0] and _ZERO in x.args[1:]
    return x.op in ("mul", "neg") or (x.op == "div" and arg == x.args[0])


def _with_arg(x: Formula, old: Formula, new: Formula) -> Formula:
    return apply(x.op, *(new if arg == old else arg for arg in x.args))
