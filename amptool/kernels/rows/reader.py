"""Reads a jaxpr as formulas over a matrix, whose columns are the last axis of its arrays."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ... import compat
from .. import formula
from ..formula import BOOL, F32, I32, Formula, apply, const
from .formulas import COLUMNS, MAX, ROWS, SUM, array, extent_of, group_sum, reduction
from .frame import Axes, Frame, Unreadable

DTYPES = frozenset({F32, I32, BOOL, np.dtype("float16"), np.dtype(jnp.bfloat16)})
ELEMENTWISE = (
    (formula.READABLE | {"is_finite", "erfc", "pow"}) - formula.ON_BITS - {"name", "pvary"}
)
REDUCING = frozenset({"reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin"})
RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze"})
# The gradient of an operand that devices share is summed by whoever calls the kernel.
_IDENTITIES = frozenset({"stop_gradient", "reshard", "pvary", "psum_invariant"})
# The kernel has `log(1 + x)` and `exp(x) - 1`, which lose a small x. These are their Taylor series.
_SERIES = {"log1p": (1, -1 / 2, 1 / 3, -1 / 4, 1 / 5), "expm1": (1, 1 / 2, 1 / 6, 1 / 24, 1 / 120)}
_HIGHEST_POWER = 8


class Term(NamedTuple):
    formula: Formula
    axes: Axes


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads what a program does to one example.

    Attributes:
        is_gradient: Whether the program is a backward pass. It may then sum over the examples, as
            all that follows is linear. That sum is left to whoever evaluates the formulas.
    """

    frame: Frame
    is_gradient: bool = False

    def operand(self, index: int, aval: Any, axes: Axes | None = None) -> Term:
        axes = self.frame.axes_of(aval.shape) if axes is None else axes
        return Term(array(index, self.frame.extent_of(axes), _dtype_of(aval)), axes)

    def read(self, program: compat.Program, operands: Sequence[Term]) -> list[Term]:
        jaxpr = compat.jaxpr_of(program)
        terms = dict(zip(jaxpr.invars, operands, strict=True))
        constants = dict(zip(jaxpr.constvars, compat.consts_of(program), strict=True))

        def term(atom: Any) -> Term:
            if not isinstance(atom, Literal) and atom in terms:
                return terms[atom]
            value = atom.val if isinstance(atom, Literal) else constants[atom]
            if atom.aval.size != 1 or not isinstance(atom, Literal):
                raise Unreadable("it holds a constant array")
            return Term(const(value, _dtype_of(atom.aval)), (None,) * np.ndim(value))

        for eqn in jaxpr.eqns:
            args = list(map(term, eqn.invars))
            if (
                eqn.primitive.name == "custom_jvp_call"
                and compat.name_of(compat.programs_of(eqn)[0]) == "exp_neg_sq"
            ):
                # `erfc`'s derivative takes this apart into bits, for accuracy far out in its tail.
                exponent = apply("neg", formula.power(args[0].formula, 2))
                results = [args[0]._replace(formula=apply("exp", exponent))]
            elif is_call(eqn):
                results = self.read(compat.programs_of(eqn)[0], args)
            else:
                results = [self._equation(eqn, args)]
            terms.update(zip(eqn.outvars, results, strict=True))
        return list(map(term, jaxpr.outvars))

    def _equation(self, eqn: Any, args: list[Term]) -> Term:
        op, frame = eqn.primitive.name, self.frame
        if op not in ELEMENTWISE | REDUCING | RESHAPES | _IDENTITIES | {"iota"}:
            raise Unreadable(f"the kernel has no {op}")
        result = eqn.outvars[0].aval
        _dtype_of(result)
        if op in _IDENTITIES:
            return args[0]
        if op in RESHAPES:
            return Term(args[0].formula, frame.reshaped(eqn, args[0].axes))
        if op in REDUCING:
            return self._reduced(eqn, args[0])
        if op == "iota" and result.shape == frame.shape[-1:]:
            return Term(_converted(formula.position(COLUMNS), _dtype_of(result)), (frame.column,))
        if op == "iota" or (op == "select_n" and args[0].formula.dtype != BOOL):
            raise Unreadable(f"the kernel has no such {op}")
        shaped = (arg.axes for arg in args if arg.axes)
        named = [{axis for axis in own if axis is not None} for own in zip(*shaped, strict=True)]
        if any(len(own) > 1 for own in named):
            raise Unreadable("it combines rows with columns")
        axes = tuple(min(own, default=None) for own in named)
        frame.extent_of(axes)
        return Term(_elementwise(eqn, [arg.formula for arg in args]), axes)

    def _reduced(self, eqn: Any, term: Term) -> Term:
        (x, axes), op, places = term, eqn.primitive.name, eqn.params["axes"]
        frame, named = self.frame, {axes[i] for i in places} - {None}
        kept = tuple(axis for i, axis in enumerate(axes) if i not in places)
        if not (self.is_gradient or frame.examples.isdisjoint(named)):
            raise Unreadable("it sums within each example, and over all of them too")
        if x.dtype != F32 or (op != "reduce_sum" and named - {frame.column}):
            raise Unreadable(f"the kernel has no such {op}")
        frame.extent_of(kept)
        if op == "reduce_sum":
            shape = eqn.invars[0].aval.shape
            x, summed = self._summed(term, named)
            x = apply("mul", x, const(math.prod(shape[i] for i in places if axes[i] not in summed)))
        elif op in ("argmax", "argmin"):
            x = x if op == "argmax" else apply("neg", x)
            x = _converted(_place_of_largest(x), I32) if named else const(0, I32)
        elif named:
            x = _largest(x) if op == "reduce_max" else _smallest(x)
        return Term(x, kept)

    def _summed(self, term: Term, named: set[int | None]) -> tuple[Formula, set[int]]:
        """The sum along those of the `named` axes that it varies along, and which they are."""
        x, frame, summed = term.formula, self.frame, {*self.frame.examples}
        across = {frame.column, frame.group, frame.member}
        if named & frame.rows and ROWS in extent_of(x):
            x, summed = reduction(SUM, x, ROWS), summed | frame.rows
        if named.isdisjoint(across) or COLUMNS not in extent_of(x):
            return x, summed
        if named & across == {frame.member}:
            if ROWS in extent_of(x):
                raise Unreadable("it sums a group of channels in each row")
            return group_sum(x, frame.members), summed | across
        is_by_group = across.intersection(term.axes) == {frame.group}  # Each member has a copy.
        share = const(1 / frame.members if is_by_group else 1)
        return apply("mul", reduction(SUM, x, COLUMNS), share), summed | across


def is_call(eqn: compat.Equation) -> bool:
    constructs = compat.Construct.JIT, compat.Construct.CALL, compat.Construct.CUSTOM_JVP
    return compat.construct_of(eqn) in constructs


def _dtype_of(aval: Any) -> np.dtype[Any]:
    if aval.dtype not in DTYPES:
        raise Unreadable(f"the kernel has no {aval.dtype}")
    return F32 if jnp.issubdtype(aval.dtype, jnp.floating) else np.dtype(aval.dtype)


def _converted(x: Formula, dtype: Any) -> Formula:
    return apply("convert_element_type", x, dtype=dtype)


def _elementwise(eqn: Any, args: list[Formula]) -> Formula:
    op, x = eqn.primitive.name, args[0]
    if op == "is_finite":
        return apply("lt", apply("abs", x), const(np.inf))
    if op == "pow":
        return _power(x, args[1].number)
    if op == "erfc":
        return apply("sub", const(1), apply("erf", x))
    if op in _SERIES:
        total = const(_SERIES[op][-1])
        for factor in _SERIES[op][-2::-1]:
            total = apply("add", const(factor), apply("mul", x, total))
        is_small = apply("lt", apply("abs", x), const(1 / 16))
        return apply("select_n", is_small, apply(op, x), apply("mul", x, total))
    if op == "div" and x.dtype == F32 and extent_of(args[1]) < extent_of(x):
        return apply("mul", x, apply("div", const(1), args[1]))  # One division serves many.
    return formula.of_equation(eqn, args)


def has_exponent(exponent: Any) -> bool:
    """Whether the kernel can raise to this power, which is None if it is no constant."""
    return exponent is not None and abs(exponent) <= _HIGHEST_POWER and exponent % 0.5 == 0


def _power(x: Formula, exponent: Any) -> Formula:
    if not has_exponent(exponent):
        raise Unreadable("the kernel has no such pow")
    if exponent % 1 == 0:
        return formula.power(x, int(exponent))
    return formula.power(apply("sqrt" if exponent > 0 else "rsqrt", x), int(abs(2 * exponent)))


def _largest(x: Formula) -> Formula:
    return reduction(MAX, x, COLUMNS)


def _smallest(x: Formula) -> Formula:
    return apply("neg", _largest(apply("neg", x)))


def _place_of_largest(x: Formula) -> Formula:
    """The first NaN wins, and otherwise the first of the largest."""
    wins = apply("or", apply("eq", x, _largest(x)), apply("ne", x, x))
    places = _converted(formula.position(COLUMNS), F32)
    return _smallest(apply("select_n", wins, const(np.inf), places))
