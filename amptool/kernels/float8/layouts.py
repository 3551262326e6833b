"""The fused op that gives an array in float8 both as it is and transposed.

Its reference only hands on what plain ops have computed. So the reports see each rounding, and XLA
drops those ops where a kernel runs.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from ... import devices
from ..dispatch import call
from ..functions import mosaic_obstacle
from ..fused import Arrays, FusedOp, Kernel, Splits
from .quantize import ROOM, SCOPE, STRIDE, Quantized, largest_finite, scale_for

TILE = 64


class Matrices(NamedTuple):
    """The axes of an array as a stack of matrices, in the order in which it has them."""

    stack: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @property
    def orders(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """All the axes as they are, and with each matrix transposed."""
        return self.stack + self.rows + self.columns, self.stack + self.columns + self.rows

    def sizes(self, shape: Sequence[int]) -> list[int]:
        return [math.prod(shape[axis] for axis in axes) for axes in self]

    def fit_tiles(self, shape: Sequence[int]) -> bool:
        return all(side % TILE == 0 for side in self.sizes(shape)[1:])


@jax.named_scope(SCOPE)
def in_one_pass(
    x: jax.Array, matrices: Matrices, plain: Sequence[Quantized], sampled: int | None
) -> list[Quantized]:
    """`plain`, which is `x` quantized in both of the matrices' orders."""
    axes, orders = tuple(range(x.ndim)), matrices.orders
    # A scale loses the axes along which it is shared.
    kept = [
        tuple(a for a, n in zip(order, y.scale.shape, strict=True) if n > 1)
        for order, y in zip(orders, plain, strict=True)
    ]
    operands = lax.stop_gradient(x), *(y.values for y in plain), *(y.scale.squeeze() for y in plain)
    op = FusedOp(
        "float8_layouts",
        jax.make_jaxpr(lambda x, *results: results)(*operands),
        (_Mosaic(matrices, sampled),),
        labels=(axes, *(*orders, *kept) * 2),
        capability=devices.HOPPER,
    )
    results = call(op, *operands)
    if sampled is None:
        return [y._replace(values=values) for y, values in zip(plain, results, strict=False)]
    return [Quantized(values, results[2].reshape([1] * x.ndim)) for values in results[:2]]


@dataclasses.dataclass(frozen=True)
class _Mosaic(Kernel):
    matrices: Matrices
    sampled: int | None
    name = "mosaic"
    takes_vmap = False

    def obstacle(self, op: FusedOp, capability: float) -> str | None:
        if capability > devices.HOPPER:
            return "it has been timed only on Hopper"
        return mosaic_obstacle(capability)

    def forward(self, op: FusedOp, operands: Arrays, splits: Splits) -> Arrays:
        from .cast_kernel import cast

        x, *plain = operands
        if not self.matrices.fit_tiles(x.shape):  # One device's part may not.
            return plain
        stacked, _, columns = self.matrices.sizes(x.shape)
        matrix, dtype = x.reshape(-1, columns), plain[0].dtype
        if self.sampled is None or x.shape[self.sampled] % STRIDE:
            results = [
                *cast(matrix, stacked, [s.ravel() for s in plain[2:]], dtype, op.interpret),
                *plain[2:],
            ]
        else:
            sample = lax.slice_in_dim(x, 0, None, STRIDE, self.sampled)
            results = _by_guess(matrix, stacked, sample, dtype, splits, op.interpret)
        return [y.reshape(like.shape) for y, like in zip(results, plain, strict=True)]


def _by_guess(
    x: Any, stacked: int, sample: Any, dtype: Any, splits: Splits, interpret: bool
) -> list[Any]:
    """Casts with the sample's scale, and again if that finds a value that is out of range."""
    from .cast_kernel import cast, recast

    def scale_of(values: Any) -> Any:
        scale = scale_for(largest_finite(values, range(values.ndim)), dtype).reshape(1)
        axes = tuple(axis for own in splits.values() for axis in own)
        return lax.pmax(scale, axes) if axes else scale

    guess = ROOM * scale_of(sample)
    *results, largest = cast(x, stacked, (guess, guess), dtype, interpret, measure=True)
    scale = lax.max(guess, scale_of(largest))
    return [*recast(x, guess, scale, results, interpret), scale, scale]
