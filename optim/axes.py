"""The named axes of `jax.shard_map` and `jax.vmap`, and how values vary along them."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import lax

Axes = tuple[Hashable, ...]


def as_axes(axis_name: Any) -> Axes:
    """None, one name or several names, as a tuple."""
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    """The axes of an enclosing `shard_map` along which JAX knows that `x` may differ."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def check_bound(axes: Axes) -> None:
    """Raises unless every one of `axes` is in scope."""
    for axis in axes:
        try:
            lax.axis_size(axis)
        except NameError:
            raise ValueError(
                f"axis_name has {axis!r}, but no enclosing jax.shard_map or jax.vmap binds it. "
                "Under jax.jit alone, sharded arrays need no axis_name."
            ) from None


def untracked_axes(axes: Axes) -> frozenset[Hashable]:
    """Those of `axes` on which types do not say what varies: vmap, or `check_vma=False`."""
    check_bound(axes)
    return frozenset(axis for axis in axes if not varying_axes(lax.axis_index(axis)))
