"""The two kernels that join a matmul to the row kernel's formulas, one for each pass.

Where a device's part of the matmul would not gain, they run it in XLA, beside the row kernel.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from .. import sharding
from ..formula import F32, Formula
from ..fused import Arrays, FusedOp, Kernel, Splits
from ..rows.formulas import MATRIX, REDUCTIONS, ROWS, SUM, extent_of, reduction, steps_of
from ..rows.kernel import RowKernel, row_kernel_of
from .gates import cheapened
from .job import Job, Shape

DEPTH = "summed axes"
MOST_MATRICES = 2  # Shared memory has no room for more.
# With fewer elements, the chip has too few tiles. With longer sums, cuBLAS's lead takes the gain.
FEWEST_ELEMENTS, DEEPEST = 2**22 + 2**21, 2048


def gains(shape: Shape) -> bool:
    """Whether one kernel is faster than cuBLAS and the row kernel."""
    return shape.fits and shape.rows * shape.columns >= FEWEST_ELEMENTS and shape.depth <= DEEPEST


def can_join(kernel: RowKernel, live: Iterable[int]) -> bool:
    """Whether the formulas are elementwise, with one result, and the gradients are too.

    Of the `live` operands, all but a few matrices have to be biases.
    """
    if len(kernel.results) != 1 or any(x.dtype != F32 for x in kernel.operands):
        return False
    extents = list(map(extent_of, kernel.operands))
    slopes = [g for i, g in enumerate(kernel.gradients) if g and ROWS in extents[i]]
    outputs = [*kernel.results, *slopes]
    known = {*slopes, *(reduction(SUM, slope, ROWS) for slope in slopes)}
    return (
        len(slopes) <= MOST_MATRICES
        and all(extent_of(y) == MATRIX for y in outputs)
        and not any(x.op in (*REDUCTIONS, "position") for x in steps_of(outputs))
        and all(kernel.gradients[i] in known and extents[i] for i in live)
    )


@dataclasses.dataclass(frozen=True)
class _Joined(Kernel):
    """What the two have in common.

    Attributes:
        activation: The op of the activation function alone.
        transposed: Whether the weights have the activation's columns as their first axis.
    """

    activation: FusedOp
    transposed: bool

    name = "mosaic"
    whole = frozenset({DEPTH})
    takes_vmap = False

    @property
    def rows(self) -> RowKernel:
        return row_kernel_of(self.activation)

    def obstacle(self, op: FusedOp, capability: float) -> str | None:
        return self.rows.obstacle(self.activation, capability)

    def _gains(self, x: Any, weights: Any) -> bool:
        return gains(Shape.of(x, weights, self.transposed))

    def _in_xla(self, x: Any, weights: Any) -> Any:
        return jnp.tensordot(x, weights, (-1, int(self.transposed)))

    def _in_epilogue(
        self,
        factors: Arrays,
        product: Formula,
        arrays: Mapping[Formula, Any],
        outputs: Sequence[Formula],
        sums: Sequence[Formula] = (),
    ) -> tuple[list[Any], list[Any]]:
        from .matmul import run  # Mosaic GPU is slow to import.

        x, weights = factors
        needed = frozenset().union(*(y.leaves for y in outputs))
        given = {
            leaf: lax.collapse(array, 0, -1) if extent_of(leaf) == MATRIX else array.ravel()
            for leaf, array in arrays.items()
            if leaf in needed
        }
        cheaper = cheapened([*outputs, *sums])
        formulas = product, tuple(given), cheaper[: len(outputs)], cheaper[len(outputs) :]
        job = Job(Shape.of(x, weights, self.transposed), self.transposed, *formulas)
        interpret = self.activation.interpret
        ys, totals = run(job, lax.collapse(x, 0, -1), weights, list(given.values()), interpret)
        return [y.reshape(*x.shape[:-1], -1) for y in ys], totals


@dataclasses.dataclass(frozen=True)
class AfterMatmul(_Joined):
    """The forward pass of `activation(x @ weights, *others)`. A second result is the product.

    Attributes:
        index: Which of the activation's operands the product is.
    """

    index: int

    def forward(self, op: FusedOp, operands: Arrays, splits: Splits) -> Arrays:
        x, weights, *others = operands
        if not self._gains(x, weights):
            others.insert(self.index, product := self._in_xla(x, weights))
            (result,) = self.rows.forward(self.activation, others, splits)
            return [result, product][: len(op.result_types)]
        leaves = list(self.rows.operands)
        product = leaves.pop(self.index)
        outputs = [*self.rows.results, product][: len(op.result_types)]
        arrays = dict(zip(leaves, others, strict=True))
        return self._in_epilogue((x, weights), product, arrays, outputs)[0]


@dataclasses.dataclass(frozen=True)
class BeforeMatmul(_Joined):
    """The backward pass of `activation(*operands) @ weights`, but for the weights' gradient."""

    has_gradient = True
    sums_over_splits = True

    def backward(
        self,
        op: FusedOp,
        operands: Arrays,
        outputs: Arrays,
        cotangents: Arrays,
        live: Arrays,
        splits: Splits,
    ) -> Arrays:
        (*inputs, weights), (cotangent,), rows = operands, cotangents, self.rows
        if not (self._gains(cotangent, weights) and can_join(rows, live)):
            slope = self._in_xla(cotangent, weights)
            return rows.backward(self.activation, inputs, [None], [slope], live, splits)
        wanted: list[Any] = [rows.gradients[i] for i in live]
        sums = list(dict.fromkeys(y for y in wanted if y.op == SUM))
        written = list(dict.fromkeys(y.args[0] if y in sums else y for y in wanted))
        arrays = dict(zip(rows.operands, inputs, strict=True))
        factors, product = (cotangent, weights), rows.cotangents[0]
        matrices, totals = self._in_epilogue(factors, product, arrays, written, sums)

        def gradient(i: int, y: Formula) -> Any:
            if y.op != SUM:
                return matrices[written.index(y)]
            sharers = sharding.axes_that_share(self.activation, i, splits)
            total = sharding.summed(totals[sums.index(y)], sharers)
            return total.reshape(inputs[i].shape).astype(inputs[i].dtype)

        return list(map(gradient, live, wanted))
