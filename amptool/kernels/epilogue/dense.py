"""The equations of a dense layer without its bias: an array's last axis, times a matrix."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from ... import compat


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """`x @ weights`, or `weights @ x` and a transpose, which is what `vmap` makes of Equinox's."""

    matmul: compat.Equation
    transpose: compat.Equation | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the equations have that form."""
        (x, weights), (summed, batch) = self.operands, self.matmul.params["dimension_numbers"]
        last = x.aval.ndim - 1
        is_in_order = not self.transpose or (
            tuple(self.transpose.params["permutation"]) == (*range(1, last + 1), 0)
        )
        is_by_last = tuple(self._ordered(summed)[0]) == (last,)
        return weights.aval.ndim == 2 and is_by_last and is_in_order and not any(batch)

    @property
    def operands(self) -> list[Any]:
        """The atoms of `x` and of the weights."""
        return self._ordered(self.matmul.invars)

    @property
    def result(self) -> Any:
        return (self.transpose or self.matmul).outvars[0]

    @property
    def summed_axis(self) -> int:
        """That of the weights."""
        return int(self._ordered(self.matmul.params["dimension_numbers"][0])[1][0])

    def __call__(self, x: Any, weights: Any) -> Any:
        """The result, in the operands' dtype."""
        ys = compat.bind(self.matmul, self._ordered([x, weights]), preferred_element_type=x.dtype)
        return (compat.bind(self.transpose, ys) if self.transpose else ys)[0]

    def tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """A term of the result's tangent for each operand that moves."""
        x, weights = primals
        sides = functools.partial(self, weights=weights), functools.partial(self, x)
        with compat.context_of(self.matmul):
            triples = zip(sides, primals, tangents, strict=True)
            return [jax.jvp(fn, (at,), (slope,))[1] for fn, at, slope in triples if moves(slope)]

    def _ordered(self, pair: Sequence[Any]) -> list[Any]:
        return list(pair[::-1] if self.transpose else pair)


def moves(tangent: Any) -> bool:
    return tangent is not None and not isinstance(tangent, SymbolicZero)
