"""A chunk of a loss whose softmax is taken in the epilogue of the logits' matmul.

The logits are never stored, nor rounded. The kernel writes `exp(scores - guess)`, which bfloat16's
range can hold without knowing the row's maximum, and the gradients' matmuls are scaled by row
afterwards. The label's column is computed apart, so that a small loss keeps its digits.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp

from ..epilogue.job import Job, Shape
from ..formula import F32, I32, Formula, apply, const, evaluate, interned, position, substitute
from ..rows.formulas import COLUMNS, MAX, ROWS, SHIFT, SUM, array
from ..rows.tiling import LARGEST_FLOAT
from .factors import GUESS, WEIGHTS, Factors

# The guess is this far above the label's score. It serves until a token's loss is 65. Beyond that,
# the chunk's matmul runs again with each row's maximum.
MARGIN, LARGEST_SUM = 32, 2.0**48
_COLUMN = array(-3, frozenset([ROWS]), I32)  # The label, moved into range.


class Gradient(NamedTuple):
    """That of the logits: a float32 factor for each row, times a bfloat16 matrix."""

    by_row: Any
    matrix: Any


@dataclasses.dataclass
class Softmax:
    """Runs the logits' matmul when it is made.

    Attributes:
        logits: Their leaf.
        arrays: Those of the other leaves, each with two axes.
        words: How many of the table's rows are no padding.
    """

    factors: Factors
    logits: Formula
    arrays: Mapping[Formula, Any]
    hidden: Any
    table: Any
    words: int
    interpret: bool

    def __post_init__(self) -> None:
        # All formulas are evaluated at the label, with one number for each row.
        self._values = {x: a[:, 0].astype(x.dtype) for x, a in self.arrays.items()}
        column = jnp.clip(self.at_label(self.factors.label), 0, self.words - 1)
        self._values |= {
            x: a[0, column].astype(x.dtype) for x, a in self.arrays.items() if a.shape[1] > 1
        }
        logit = (self.hidden.astype(F32) * self.table[column].astype(F32)).sum(1)
        self._values |= {position(COLUMNS): column, _COLUMN: column, self.logits: logit}
        self._multiply(self.at_label(self.factors.scores))

    def at_label(self, x: Formula) -> Any:
        """A formula's value for each row. One that has the words is taken at the label."""
        return jnp.broadcast_to(evaluate(x, self._values, self._reduced), self.hidden.shape[:1])

    def gradient(self, formula: Formula) -> Gradient:
        assert self.factors.by_row
        (matrix,), slope = self._outputs, self.at_label(formula)
        # The label's entry is divided by the factor, so one that is negligible is raised.
        least = jnp.abs(slope) * jnp.exp(self._values[GUESS] - self._shift) * 2.0**-32 / self._total
        factor = self.at_label(self.factors.by_row)
        factor = jnp.where(jnp.abs(factor) < least, least, factor)
        entry = jnp.where(factor == 0, 0 * slope, slope / factor).astype(matrix.dtype)
        places = matrix.at[jnp.arange(len(matrix)), self._values[_COLUMN]]
        options: Any = {"indices_are_sorted": True, "unique_indices": True}
        return Gradient(factor[:, None], places.set(entry, mode="promise_in_bounds", **options))

    def _multiply(self, score: Any) -> None:
        from ..epilogue import matmul  # Mosaic GPU is slow to import.

        job, operands = self._job(), (self.hidden, self.table)

        def inputs(guess: Any) -> list[Any]:
            arrays = {**self.arrays, GUESS: guess, _COLUMN: self._values[_COLUMN]}
            return [arrays[x].ravel() for x in job.inputs]

        guess = _finite(score + MARGIN)
        outputs, (largest, total) = matmul.run(job, *operands, inputs(guess), self.interpret)
        self._largest = jnp.maximum(largest, score)
        self._shift = shift = _finite(self._largest)
        failed = ~jnp.all(total <= LARGEST_SUM)
        again = dataclasses.replace(job, reductions=job.reductions[1:]), *operands, inputs(shift)
        self._outputs, (exact,) = matmul.run_if(failed, outputs, *again, self.interpret)
        self._values[GUESS] = guess = jnp.where(failed, shift, guess)
        others = jnp.where(failed, exact, total) * jnp.exp(guess - shift)
        self._total = others + jnp.exp(score - shift)

    def _job(self) -> Job:
        place, (scores, _, _, matrix) = position(COLUMNS), self.factors
        counts = apply("ne", place, _COLUMN)
        if is_padded := len(self.table) > self.words:
            counts = apply("and", counts, apply("lt", place, const(self.words, I32)))
        scores = apply("select_n", counts, const(-jnp.inf), scores)
        weights = apply("exp", apply("sub", scores, GUESS))
        outputs = [substitute(matrix, {WEIGHTS: weights})] if matrix else []
        if is_padded and matrix != WEIGHTS:
            outputs = [apply("select_n", counts, const(0), y) for y in outputs]
        reductions = interned(MAX, F32, (scores,), COLUMNS), interned(SUM, F32, (weights,), COLUMNS)
        needed = frozenset().union(*(y.leaves for y in (weights, *outputs)))
        inputs = tuple(x for x in (*self.arrays, GUESS, _COLUMN) if x in needed)
        shape = Shape.of(self.hidden, self.table, transposed=True)
        return Job(shape, True, self.logits, inputs, tuple(outputs), reductions)

    def _reduced(self, x: Formula) -> Any:
        if x.op == SUM:  # All its other terms are zero.
            return self.at_label(x.args[0])
        return {MAX: self._largest, SHIFT: self._shift}.get(x.op, self._total)


def _finite(x: Any) -> Any:
    return jnp.clip(x, -LARGEST_FLOAT, LARGEST_FLOAT)
