"""Arrays as float8 values and a scale."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

# The first has three bits of mantissa. The second has two, and twice the exponents.
E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)

# Around the ops whose values are scaled, and so say nothing of the model's own magnitudes.
SCOPE = "float8"

# A sample has one row in STRIDE. Its scale leaves room for values ROOM times as large as its own.
STRIDE, ROOM = 32, 4

_EXPONENT_BITS = 0x7F800000
_SMALLEST_NORMAL = 2.0**-126


class Quantized(NamedTuple):
    """`values * scale`. The scale has length 1 on the axes along which it is shared."""

    values: jax.Array
    scale: jax.Array

    def widened(self) -> jax.Array:
        return self.values.astype(jnp.float32) * self.scale


@jax.named_scope(SCOPE)
def quantize(
    x: jax.Array, shared: Sequence[int], dtype: Any, sampled: int | None = None
) -> Quantized:
    """`x` in float8, with one scale along the `shared` axes. It has no derivative.

    A scale is a power of two, so that applying it rounds nothing on any device. An infinity becomes
    NaN, and neither affects the scale. With a `sampled` axis, the scale is no less than a guess
    from a sample along it. That guess is mostly right, so a kernel can read `x` only once.
    """
    x = lax.stop_gradient(x)
    scale = scale_for(largest_finite(x, shared), dtype)
    if sampled is not None:
        # A mask, since a mesh may not allow the slice.
        others = [axis for axis in range(x.ndim) if axis != sampled]
        taken = jnp.expand_dims(jnp.arange(x.shape[sampled]) % STRIDE == 0, others)
        guess = ROOM * scale_for(largest_finite(jnp.where(taken, x, 0), shared), dtype)
        scale = jnp.maximum(scale, guess)
    # Without the barrier, XLA makes the scale again for each reader, in a kernel of its own.
    scale = lax.optimization_barrier(scale)
    scaled = x.astype(jnp.float32) * (1 / scale)
    # A GPU's cast may saturate an infinity. Neither pass has a `where`: XLA would store its mask.
    return Quantized((scaled + 0 * scaled).astype(dtype), scale)


def largest_finite(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    # Magnitudes are ordered as their bits are. One more in the exponent makes NaN and inf negative.
    # They are the bits of `x` as it is stored, or XLA would store a widened copy too.
    info = jnp.finfo(x.dtype)  # type: ignore[no-untyped-call]
    unit = 1 << info.nmant
    bits = lax.bitcast_convert_type(jnp.abs(x), f"int{info.bits}") + unit
    largest = bits.max(axes, keepdims=True, initial=unit) - unit
    return lax.bitcast_convert_type(largest, x.dtype)


def scale_for(largest: jax.Array, dtype: Any) -> jax.Array:
    """The power of two that brings `largest` into the top of `dtype`'s range."""
    x = largest.astype(jnp.float32) / float(jnp.finfo(dtype).max)  # type: ignore[no-untyped-call]
    bits = lax.bitcast_convert_type(x, jnp.int32) & _EXPONENT_BITS
    return jnp.maximum(2 * lax.bitcast_convert_type(bits, jnp.float32), _SMALLEST_NORMAL)


def standing_for(x: jax.Array, rounded: Quantized) -> Quantized:
    """`rounded`, made to refuse a derivative with respect to `x`, which would be a silent 0."""
    return rounded._replace(scale=_constant_in_p.bind(rounded.scale, x))


def not_linear(y: jax.Array) -> jax.Array:
    """`y`, made to refuse a transpose, which would fail obscurely on the way to its operands."""
    return jnp.asarray(_constant_in_p.bind(y, y))


class SecondDerivativeError(TypeError):
    """A derivative was asked of a float8 matmul's derivative."""


def _refuse(primals: Any, tangents: Any) -> Any:
    raise SecondDerivativeError(
        "A float8 matmul has no second derivative, as its backward pass keeps only rounded"
        " operands. Take this derivative of the function under autocast(..., float8=False)."
    )


def _refuse_transpose(*_: Any) -> Any:
    raise TypeError(
        "A float8 matmul has no transpose, as its scales depend on its operands."
        " Use jax.vjp in place of jax.linear_transpose, or autocast(..., float8=False)."
    )


# Gives its first operand. It is a primitive, since the derivative of a scan can drop a custom_jvp.
_constant_in_p = core.Primitive("constant_in")
_constant_in_p.def_impl(lambda scale, x: scale)
_constant_in_p.def_abstract_eval(lambda scale, x: scale)
mlir.register_lowering(_constant_in_p, lambda ctx, scale, x: [scale])
ad.primitive_jvps[_constant_in_p] = _refuse
ad.primitive_transposes[_constant_in_p] = _refuse_transpose
batching.primitive_batchers[_constant_in_p] = lambda xs, axes: (_constant_in_p.bind(*xs), axes[0])
