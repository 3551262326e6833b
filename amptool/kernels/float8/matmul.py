"""A float8 matmul whose derivatives are float8 matmuls too, and save only float8."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ... import compat
from .operand import Operand
from .product import Einsum, product, split_as
from .quantize import E4M3, E5M2, Quantized, not_linear, standing_for


class Float8(NamedTuple):
    """How a matmul runs in float8.

    Attributes:
        by_row: Whether each row and column has a scale, and not each tensor.
        weights: The operands that are read as they are, so that their gradients stay float32.
        gradient: The operand that is a tangent or a gradient itself, if any.
    """

    by_row: bool
    weights: tuple[int, ...]
    gradient: int | None


def apply(
    how: Float8, eqn: compat.Equation, args: Sequence[Any], sources: Sequence[Operand], dtype: Any
) -> jax.Array:
    """The product of a `dot_general`, in `dtype`. `sources` give its `args` in float8."""
    einsum = Einsum.of(eqn, how.by_row)
    # A kernel reads an array as it is stored, so the axes are put in that order.
    args = [jnp.transpose(x, source.order) for x, source in zip(args, sources, strict=True)]
    lhs, rhs = (tuple(einsum[i][axis] for axis in sources[i].order) for i in (0, 1))  # type: ignore[index]
    out = einsum.out
    weights_lead = 0 in how.weights and (1 not in how.weights or len(rhs) > len(lhs))
    if weights_lead and rhs and rhs[-1] not in out:
        # Equinox puts the weights first, and then moves the result's features last again.
        out = tuple(sorted(out, key=lambda a: a not in rhs))
    sharding = _sharding(eqn.outvars[0].aval, *(x.aval for x in eqn.invars))
    stored = einsum._replace(lhs=lhs, rhs=rhs, out=out, fast=_fast_sums(how, einsum))
    y = _multiply(how, stored, args, sources, dtype, split_as(sharding, map(einsum.out.index, out)))
    return y.transpose([out.index(a) for a in einsum.out])


def _fast_sums(how: Float8, einsum: Einsum) -> frozenset[int]:
    """The labels of the features, whose weights have mixed signs.

    A fast sum loses most where its terms agree in sign, and a sum over examples has any length.
    """
    if how.gradient is not None:
        return frozenset()
    if how.weights in ((0,), (1,)):
        return frozenset(einsum.rhs if how.weights == (1,) else einsum.lhs)
    return frozenset(einsum.lhs).difference(einsum.out)


def _multiply(
    how: Float8, einsum: Einsum, args: Any, sources: Sequence[Operand], dtype: Any, sharding: Any
) -> jax.Array:
    einsums = einsum, einsum.swapped()
    # With a scale for each row, gradients need the digits of E4M3 more than the range of E5M2.
    params = {"dtype": dtype, "sharding": sharding, "format": E4M3 if how.by_row else E5M2}

    if (i := how.gradient) is not None:
        other, rhs = einsum.read(sources[1 - i], einsums[i].rhs)
        term = args[i], *standing_for(args[1 - i], other)
        return jnp.asarray(_linear_p.bind(*term, einsums=(einsums[i]._replace(rhs=rhs),), **params))

    rounded, (lhs, rhs) = zip(*map(einsum.read, sources, einsum[:2]), strict=True)
    forward = einsum._replace(lhs=lhs, rhs=rhs)
    # The gradient of each operand sums the other one along other axes than this product does.
    others = (einsums[i].transposed().read(sources[1 - i], einsums[i].rhs) for i in (0, 1))
    saved, labels = zip(*others, strict=True)

    @jax.custom_jvp
    def matmul(operands: Any, rounded: Any, saved: Any) -> jax.Array:
        return not_linear(product(rounded[0], rounded[1], forward, dtype, sharding))

    @functools.partial(matmul.defjvp, symbolic_zeros=True)
    def matmul_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        operands, rounded, saved = primals
        live = [i for i in (0, 1) if not isinstance(tangents[0][i], SymbolicZero)]
        terms = [
            x for i in live for x in (tangents[0][i], *standing_for(operands[1 - i], saved[i]))
        ]
        each = tuple(einsums[i]._replace(rhs=labels[i]) for i in live)
        # Not through `matmul`, which would hide the product from a checkpoint's policy.
        x, w = map(standing_for, operands, rounded)
        y = product(x, w, forward, dtype, sharding)
        return y, _linear_p.bind(*terms, einsums=each, **params) if live else jnp.zeros_like(y)

    return matmul(list(args), rounded, saved)


def _sharding(result: Any, *operands: Any) -> Any:
    return result.sharding if any(map(compat.is_split, (result, *operands))) else None


# A sum of terms, one for each einsum: `x` times a quantized array, given as (x, values, scale).
# It is linear in each `x`, which it quantizes as it runs.
_linear_p = core.Primitive("float8_linear")


def _terms(args: Sequence[Any]) -> list[Sequence[Any]]:
    return [args[i : i + 3] for i in range(0, len(args), 3)]


def _linear(*args: Any, einsums: Sequence[Einsum], format: Any, **result: Any) -> jax.Array:
    pairs = zip(_terms(args), einsums, strict=True)
    terms = (_term(Operand(x, format), w, s, einsum, **result) for (x, w, s), einsum in pairs)
    return functools.reduce(lax.add, terms)


def _term(
    x: Operand, values: Any, scale: Any, einsum: Einsum, dtype: Any, sharding: Any
) -> jax.Array:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        rounded, lhs = einsum.read(x, einsum.lhs)
        operands = standing_for(x.array, rounded), Quantized(values, scale)
        return product(*operands, einsum._replace(lhs=lhs), dtype, sharding)


def _type(x: Any, values: Any, *_: Any, einsums: Sequence[Einsum], **params: Any) -> Any:
    lhs, rhs, out = einsums[0][:3]
    sizes = dict(zip((*lhs, *rhs), (*x.shape, *values.shape), strict=True))
    shape = tuple(sizes[a] for a in out)
    sharding = params["sharding"] or x.sharding.update(spec=jax.P(*[None] * len(shape)))
    return x.update(shape=shape, dtype=params["dtype"], weak_type=False, sharding=sharding)


def _jvp(args: Any, tangents: Any, *, einsums: Sequence[Einsum], **params: Any) -> Any:
    live = [i for i, dx in enumerate(tangents[::3]) if not isinstance(dx, ad.Zero)]
    moved = (x for i in live for x in (tangents[3 * i], *_terms(args)[i][1:]))
    y = _linear_p.bind(*args, einsums=einsums, **params)
    if not live:
        return y, ad.Zero(jax.typeof(y))
    return y, _linear_p.bind(*moved, einsums=tuple(einsums[i] for i in live), **params)


def _transpose(g: Any, *args: Any, einsums: Sequence[Einsum], format: Any, **_: Any) -> Any:
    """Gives plain ops and not the primitive, so that the reports see each rounding."""
    cotangents: list[Any] = [None] * len(args)
    shared = Operand(ad.instantiate_zeros(g), format)
    for i, (x, values, scale) in enumerate(_terms(args)):
        if ad.is_undefined_primal(x):
            result = x.aval.dtype, _sharding(x.aval, jax.typeof(g), jax.typeof(values))
            cotangents[3 * i] = _term(shared, values, scale, einsums[i].transposed(), *result)
    return cotangents


def _batch(args: Any, axes: Any, *, einsums: Sequence[Einsum], **params: Any) -> tuple[Any, int]:
    if len(einsums) == 1:
        return _batch_term(args, axes, einsums[0], **params), 0

    def one_by_one(*args: Any) -> Any:
        pairs = zip(_terms(args), einsums, strict=True)
        return lax.add(*(_linear_p.bind(*xs, einsums=(e,), **params) for xs, e in pairs))

    return jax.vmap(one_by_one, tuple(axes))(*args), 0


def _batch_term(args: Any, axes: Any, einsum: Einsum, **params: Any) -> Any:
    """Each example gets a scale of its own, as it would alone."""
    label = 1 + max(*einsum.lhs, *einsum.rhs)
    x, values, scale = (
        x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(args, axes, strict=True)
    )
    maps_lhs, maps_rhs = axes[0] is not None, axes[1] is not None or axes[2] is not None
    mapped = jax.typeof(
        next(a for a, i in zip((x, values, scale), axes, strict=True) if i is not None)
    )
    if maps_rhs and axes[1] is None:
        values = jnp.broadcast_to(values, (mapped.shape[0], *values.shape))
    if maps_rhs and axes[2] is None:
        scale = scale[None]
    if params["sharding"] or compat.is_split(mapped):
        rest = params["sharding"].spec if params["sharding"] else [None] * len(einsum.out)
        params["sharding"] = mapped.sharding.update(spec=jax.P(mapped.sharding.spec[0], *rest))
    lhs, rhs = (label,) * maps_lhs + einsum.lhs, (label,) * maps_rhs + einsum.rhs
    einsum = Einsum(lhs, rhs, (label, *einsum.out), einsum.apart | {label}, einsum.fast)
    return _linear_p.bind(x, values, scale, einsums=(einsum,), **params)


_linear_p.def_impl(_linear)
_linear_p.def_abstract_eval(_type)
mlir.register_lowering(_linear_p, mlir.lower_fun(_linear, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
