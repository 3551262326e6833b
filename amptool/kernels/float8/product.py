"""The product of two quantized arrays, in the terms of an einsum."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ... import compat
from .operand import Operand
from .quantize import SCOPE, Quantized, quantize

Labels = tuple[int, ...]
_SHORTEST_FOR_CUBLAS = 32
_EXACT = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32
_FAST = lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32_FAST_ACCUM


class Einsum(NamedTuple):
    """A matmul, with a label for each axis.

    Attributes:
        apart: The labels along which an operand has many scales, unless they are summed over.
        fast: The labels that Hopper may sum over with fewer digits than float32 has.
    """

    lhs: Labels
    rhs: Labels
    out: Labels
    apart: frozenset[int] = frozenset()
    fast: frozenset[int] = frozenset()

    @classmethod
    def of(cls, eqn: compat.Equation, by_row: bool) -> "Einsum":
        """The labels of a `dot_general`."""
        (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = eqn.params["dimension_numbers"]
        x, y = (len(v.aval.shape) for v in eqn.invars)  # type: ignore[attr-defined]
        paired = dict(zip((*rhs_summed, *rhs_batch), (*lhs_summed, *lhs_batch), strict=True))
        lhs, rhs = tuple(range(x)), tuple(paired.get(i, x + i) for i in range(y))
        out = (*lhs_batch, *(a for a in (*lhs, *rhs) if a not in paired.values()))
        return cls(lhs, rhs, out, frozenset((*lhs, *rhs) if by_row else ()))

    def swapped(self) -> "Einsum":
        return self._replace(lhs=self.rhs, rhs=self.lhs)

    def transposed(self) -> "Einsum":
        """From the result's gradient to that of the left operand."""
        return self._replace(lhs=self.out, out=self.lhs)

    def shared(self, operand: Labels) -> tuple[int, ...]:
        """The axes along which an operand has one scale."""
        return tuple(i for i, a in enumerate(operand) if a not in self.apart or a not in self.out)

    def read(self, x: Operand, labels: Labels) -> tuple[Quantized, Labels]:
        """An operand as this matmul is fastest to read it, and the labels of its axes then."""
        summed = tuple(i for i, a in enumerate(labels) if a not in self.out)
        moved = tuple(sorted(labels, key=lambda a: a not in self.out))
        batch = {*self.lhs}.intersection(self.rhs, self.out)
        stack = tuple(i for i, a in enumerate(labels) if a in batch)
        return x.summed_over(summed, self.shared(labels), stack), moved


def product(x: Quantized, y: Quantized, einsum: Einsum, dtype: Any, sharding: Any) -> jax.Array:
    """`x` times `y`, in `dtype`. `sharding` is the result's, if a mesh splits it explicitly."""
    unscaled, scale = _parts(x, y, einsum, dtype, sharding)
    # In the product's own dtype, XLA hands a single scale to cuBLAS.
    return (unscaled * scale.astype(unscaled.dtype)).astype(dtype)


@jax.named_scope(SCOPE)
def _parts(
    x: Quantized, y: Quantized, einsum: Einsum, dtype: Any, sharding: Any
) -> tuple[jax.Array, jax.Array]:
    if einsum.out[-1:] and einsum.out[-1] not in einsum.rhs:  # So the result needs no transpose.
        x, y, einsum = y, x, einsum.swapped()
    lhs, rhs, out, *_ = einsum
    x, y = _rescaled(x, lhs, einsum), _rescaled(y, rhs, einsum)
    batch, summed = ([a for a in lhs if a in rhs and (a in out) == kept] for kept in (True, False))
    order = [*batch, *(a for a in (*lhs, *rhs) if a not in (*batch, *summed))]
    summed_axes, batch_axes = ((_axes(a, lhs), _axes(a, rhs)) for a in (summed, batch))
    # XLA gets the float8 arrays themselves. If they are widened first, it drops their rounding.
    dot = functools.partial(
        lax.dot_general,
        dimension_numbers=(summed_axes, batch_axes),
        preferred_element_type=dtype if dtype == jnp.bfloat16 else jnp.float32,
        out_sharding=split_as(sharding, _axes(order, out)),
    )

    def on_gpu(*operands: jax.Array) -> jax.Array:
        # Given an algorithm, XLA calls cuBLAS, and spends no minutes on tuning Triton.
        # The barrier keeps it from joining matmuls that share an operand, and not a scale.
        algorithm = _FAST if einsum.fast.issuperset(summed) else _EXACT
        return dot(*lax.optimization_barrier(operands), precision=algorithm)

    # XLA makes a product with a short side without cuBLAS, and then refuses an algorithm.
    sizes = dict(zip((*lhs, *rhs), (*x.values.shape, *y.values.shape), strict=True))
    sides = summed, *([a for a in own if a not in (*batch, *summed)] for own in (lhs, rhs))
    if min(math.prod(sizes[a] for a in side) for side in sides) >= _SHORTEST_FOR_CUBLAS:
        unscaled = lax.platform_dependent(x.values, y.values, cuda=on_gpu, default=dot)
    else:
        unscaled = dot(x.values, y.values, precision=lax.Precision.HIGHEST)
    unscaled = unscaled.transpose(_axes(out, order))
    scale = _laid_out(x.scale, lhs, out, sharding) * _laid_out(y.scale, rhs, out, sharding)
    return unscaled, scale


def _axes(labels: Iterable[int], of: Labels | list[int]) -> tuple[int, ...]:
    return tuple(map(of.index, labels))


def split_as(sharding: Any, axes: Iterable[int | None]) -> Any:
    """The sharding of an array whose axes are these of the result's."""
    if sharding is None:
        return None
    return sharding.update(spec=jax.P(*(None if i is None else sharding.spec[i] for i in axes)))


def _rescaled(x: Quantized, labels: Labels, einsum: Einsum) -> Quantized:
    """An operand with one scale along each sum. One that was saved for another sum may lack it."""
    if all(n == 1 or a in einsum.out for a, n in zip(labels, x.scale.shape, strict=True)):
        return x
    return quantize(x.widened(), einsum.shared(labels), x.values.dtype)


def _laid_out(scale: jax.Array, labels: Labels, out: Labels, sharding: Any) -> jax.Array:
    """A scale with the axes of the result."""
    own = [a for a, n in zip(labels, scale.shape, strict=True) if n != 1]
    ordered = [a for a in out if a in own]
    scale = scale.squeeze().transpose(_axes(ordered, own))
    scale = jnp.expand_dims(scale, [i for i, a in enumerate(out) if a not in own])
    split = split_as(sharding, (i if a in own else None for i, a in enumerate(out)))
    return jax.reshard(scale, split) if split else scale  # type: ignore[no-untyped-call, unused-ignore]
