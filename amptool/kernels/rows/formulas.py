"""Formulas over a matrix: elementwise ops, and reductions along its rows or its columns.

Broadcasts are left out. A formula's *extent* says along which of the two axes it varies.
"""

import functools
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from ..formula import F32, Formula, apply, interned

ROWS, COLUMNS = "rows", "columns"
Extent = frozenset[str]
MATRIX: Extent = frozenset({ROWS, COLUMNS})
# The last two take a maximum that is kept finite, and sum `exp(x - that)`, in one pass.
SUM, MAX, SHIFT, SHIFTED_SUM = REDUCTIONS = "sum_over", "max_over", "shift", "shifted_sum"
GROUP_SUM = "group_sum"


def array(index: int, extent: Extent, dtype: np.dtype[np.generic] = F32) -> Formula:
    """The leaf that stands for an operand."""
    return Formula("term", dtype, param=(index, extent))


def reduction(op: str, x: Formula, axis: str) -> Formula:
    """Reduces `x`, repeated if need be, along an axis. Over `COLUMNS`, each row gives a number."""
    if op == SUM and axis == COLUMNS and x.op == "exp" and x.args[0].op == "sub":
        logits, offset = x.args[0].args
        if COLUMNS not in extent_of(offset):
            # A softmax's sum then need not wait for a pass that finds its maximum.
            shift, total = (interned(each, F32, (logits,), axis) for each in (SHIFT, SHIFTED_SUM))
            return apply("mul", total, apply("exp", apply("sub", shift, offset)))
    return interned(op, F32, (x,), axis)


def group_sum(x: Formula, members: int) -> Formula:
    """For each column, the sum of `x` over its group. `x` is the same in all rows."""
    return interned(GROUP_SUM, F32, (x,), members)


def reduces(x: Formula, axis: str) -> bool:
    return x.op in REDUCTIONS and x.param == axis


@functools.lru_cache(maxsize=4096)
def extent_of(x: Formula) -> Extent:
    if x.op == "term":
        return frozenset(x.param[1])
    if x.op == "position":
        return frozenset([x.param])
    extent = frozenset().union(*map(extent_of, x.args))
    return extent - {x.param} if x.op in REDUCTIONS else extent


def steps_of(formulas: Iterable[Formula], known: Collection[Formula] = ()) -> list[Formula]:
    """All that has to be computed to get from the `known` formulas to these, operands first."""
    steps: dict[Formula, None] = {}

    def visit(x: Formula) -> None:
        if x not in steps and x not in known:
            for arg in x.args:
                visit(arg)
            steps[x] = None

    for x in formulas:
        visit(x)
    return list(steps)


def replaced(formulas: Collection[Formula], changes: Mapping[Formula, Formula]) -> list[Formula]:
    """The formulas with others in place of some of their parts."""
    new = dict(changes)
    for x in steps_of(formulas, changes):
        new[x] = interned(x.op, x.dtype, tuple(new[a] for a in x.args), x.param) if x.args else x
    return [new[x] for x in formulas]
