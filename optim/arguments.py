"""Checks on what an optimizer's factory is given."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


def check_number(what: str, value: Any, allowed: str, holds: Callable[[float], bool]) -> None:
    """Raises unless `value` is a finite real scalar for which `holds` is true.

    Of a tracer, as `optax.inject_hyperparams` passes under jit, only the type can be checked.
    """
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        real = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))
        scalar = real and value.ndim == 0
    else:
        scalar = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if scalar and isinstance(value, jax.core.Tracer):
        return
    if not (scalar and math.isfinite(float(value)) and holds(float(value))):
        hint = " To schedule it, use optax.inject_hyperparams." if callable(value) else ""
        raise ValueError(f"{what} must be {allowed}, got {value!r}.{hint}")


def check_flag(what: str, value: Any) -> None:
    """Raises unless `value` is a bool."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{what} must be True or False, got {value!r}.")


def wrapped_optimizer(who: str, tx: Any) -> optax.GradientTransformationExtraArgs:
    """`tx`, as a transformation that accepts extra arguments to `update`."""
    if isinstance(tx, optax.MultiSteps):
        # It forwards extra arguments but lacks the type that says so, and optax would drop them.
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise ValueError(
            f"{who} wraps an optax transformation, such as optax.adam(1e-3), got {tx!r}."
        )
    return optax.with_extra_args_support(tx)
