"""Shorter forms of the sigmoid and of `erf`. Each op of an epilogue slows its matmul."""

import functools
from collections.abc import Sequence

from ..formula import Formula, apply, const
from ..rows.formulas import SUM, replaced, steps_of

_add, _mul = (functools.partial(apply, op) for op in ("add", "mul"))
_KEEP_ERRORS_SMALL = frozenset({"add", "sub", "mul", "neg", SUM})


def cheapened(formulas: Sequence[Formula]) -> tuple[Formula, ...]:
    steps = steps_of(formulas)
    magnified = {x for step in steps if _magnifies(step) for x in step.walk() if x != step}
    changes = {x: _logistic(*x.args) for x in steps if x.op == "logistic"}
    changes |= {x: _erf(*x.args) for x in steps if x.op == "erf" and x not in magnified}
    return tuple(replaced(formulas, changes))


def _magnifies(x: Formula) -> bool:
    """Whether it may make much of an error in a small number, as a logarithm does."""
    return x.op not in _KEEP_ERRORS_SMALL and not (x.op == "div" and x.args[1].number)


def _logistic(x: Formula) -> Formula:
    """A division would also check its operands' range."""
    root = apply("rsqrt", _add(const(1), apply("exp", apply("neg", x))))
    return _mul(root, root)


def _erf(x: Formula) -> Formula:
    """A fit that is within 5e-5."""
    square = apply("min", _mul(x, x), const(16))
    inner = _add(const(0.1040812), _mul(const(-0.0017865), square))
    return apply("tanh", _mul(x, _add(const(1.1281434), _mul(square, inner))))
