"""Runs a jaxpr as its plan says: one evaluation loop, and a rule for each higher-order primitive."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from .. import compat, ops
from ..compat import Construct, Equation, Program
from . import custom_rules, regions
from .casts import cast, retyped_aval
from .graph import F32, TRANSPARENT, castable_dtype
from .steps import Block, Dtype, Step
from .tracing import make_program


def run(program: Program, block: Block, args: Sequence[Any]) -> list[Any]:
    """Evaluates `program`, with the duties of `eval_jaxpr`: source lines, names, dead values."""
    jaxpr = compat.jaxpr_of(program)
    env = _Environment(jaxpr)
    env.write([*jaxpr.constvars, *jaxpr.invars], [*compat.consts_of(program), *args])
    for eqn, step in zip(jaxpr.eqns, block.steps, strict=True):
        with compat.context_of(eqn), regions.without_backup_mark(eqn):
            env.write(eqn.outvars, _apply(eqn, step or Step(), env))
        env.release(eqn.invars)
    return [env.read(y, dtype) for y, dtype in zip(jaxpr.outvars, block.outputs, strict=True)]


class _Environment:
    """The live values of one jaxpr, read in whichever dtype a step wants."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        atoms = [atom for eqn in jaxpr.eqns for atom in eqn.invars] + list(jaxpr.outvars)
        self._uses = collections.Counter(a for a in atoms if not isinstance(a, core.Literal))
        self._values: dict[Any, Any] = {}
        self._widened: dict[Any, Any] = {}

    def write(self, variables: Sequence[Any], values: Sequence[Any]) -> None:
        for var, value in zip(variables, values, strict=True):
            if uses := self._uses[var]:
                # A gradient is summed in the dtype that its readers share. One addition rounds
                # once either way; XLA cancels the casts of the forward pass.
                shared = uses > 2 and castable_dtype(var.aval) == F32
                self._values[var] = cast(value, var.aval) if shared else value

    def read(self, atom: Any, dtype: Dtype) -> Any:
        if isinstance(atom, core.Literal):
            changes = dtype and castable_dtype(atom.aval) not in (None, dtype)
            return np.asarray(atom.val, F32).astype(dtype) if changes else atom.val
        value = self._values[atom]
        if (dtype or castable_dtype(atom.aval)) != F32 or value.dtype == F32:
            return cast(value, atom.aval, dtype)
        if atom not in self._widened:
            self._widened[atom] = cast(value, atom.aval, F32)
        return cast(self._widened[atom], atom.aval, dtype)

    def release(self, atoms: Sequence[Any]) -> None:
        for atom in atoms:
            if not isinstance(atom, core.Literal):
                self._uses[atom] -= 1
                if not self._uses[atom]:
                    del self._values[atom]
                    self._widened.pop(atom, None)


def _apply(eqn: Equation, step: Step, env: _Environment) -> list[Any]:
    if step.bodies:
        construct = compat.construct_of(eqn)
        assert construct
        dtypes = step.bodies[0].inputs if construct in TRANSPARENT else [None] * len(eqn.invars)
        args = [env.read(x, dtype) for x, dtype in zip(eqn.invars, dtypes, strict=True)]
        return _RULES[construct](eqn, step, args)
    args = [
        _spread(env.read(x, F32), eqn, step) if i in step.spread else env.read(x, step.dtype)
        for i, x in enumerate(eqn.invars)
    ]
    return _bind_retyped(eqn, step, args) if step.dtype else compat.bind(eqn, args)


def _spread(x: Any, eqn: Equation, step: Step) -> Any:
    like = eqn.outvars[0].aval
    assert isinstance(like, jax.core.ShapedArray)
    sharding = like.sharding if any(like.sharding.spec) else None
    x = lax.broadcast_in_dim(x, like.shape, tuple(range(np.ndim(x))), out_sharding=sharding)
    return compat.convert(x, step.dtype)


# Their combining functions are typed, so these are made anew.
_SCATTERS = {
    "scatter-add": lax.scatter_add,
    "scatter-sub": lax.scatter_sub,
    "scatter-mul": lax.scatter_mul,
}


def _bind_retyped(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    op, params = eqn.primitive.name, eqn.params
    if op in ops.WHITE:
        # With a float32 result, both matmuls of the backward pass would be float32 too.
        return compat.bind(eqn, args, preferred_element_type=step.result)
    if op == "convert_element_type" and step.result:
        return compat.bind(eqn, args, new_dtype=step.result)
    if op in _SCATTERS:
        options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
        return [_SCATTERS[op](*args, params["dimension_numbers"], **options)]
    return compat.bind(eqn, args)


# JAX's own caches go by the identity of a jaxpr, so a body that is planned the same way twice
# has to give the same jaxpr twice. An entry lives as long as the body that it came from.
_retraced: weakref.WeakKeyDictionary[core.Jaxpr, dict[Block, Program]] = weakref.WeakKeyDictionary()


def _retrace(program: Program, block: Block, *, mark: bool = False) -> Program:
    """The jaxpr of running `program` by its plan."""
    jaxpr = compat.jaxpr_of(program)
    cache = _retraced.setdefault(jaxpr, {})
    if (retraced := cache.get(block)) is None:

        def body(*args: Any) -> list[Any]:
            with jax.named_scope(regions.AUTOCAST) if mark else contextlib.nullcontext():
                return run(program, block, args)

        avals = [retyped_aval(x.aval, d) for x, d in zip(jaxpr.invars, block.inputs, strict=True)]
        retraced = cache[block] = make_program(body, *avals)
    return retraced


def _swap(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    """Replaces the programs inside and nothing else, so names, shardings and policies survive."""
    # `grad` hoists work out of a scan without the scopes around it, so its body is marked too.
    mark = eqn.primitive.name == "scan"
    pairs = zip(compat.programs_of(eqn), step.bodies, strict=True)
    return compat.bind_programs(eqn, args, [_retrace(p, block, mark=mark) for p, block in pairs])


def _control_flow(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    """Swaps the bodies, and keeps un-jitted calls from piling up executables.

    Outside jit, JAX compiles each loop or cond that it has not seen, and keeps thousands of them.
    One that will not be seen again runs in a jit of its own, which takes the executable with it.
    """
    tracers = [x for x in args if isinstance(x, jax.core.Tracer)]
    seen = compat.jaxpr_of(compat.programs_of(eqn)[0]) in _retraced
    if all(map(compat.is_concrete, tracers)) and (tracers or not seen):
        return list(jax.jit(lambda *xs: _swap(eqn, step, list(xs)))(*args))
    return _swap(eqn, step, args)


def _inline(eqn: Equation, step: Step, args: Sequence[Any]) -> list[Any]:
    """Runs the body of a plain call in place."""
    return run(compat.programs_of(eqn)[0], step.bodies[0], args)


def _shard_map(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    """Maps the planned body over the same mesh, with the same specs."""
    return list(compat.shard_map_like(eqn, lambda *xs: tuple(_inline(eqn, step, xs)))(*args))


_RULES: dict[Construct, Callable[[Equation, Step, list[Any]], list[Any]]] = {
    Construct.CALL: _inline,
    Construct.JIT: _swap,
    Construct.REMAT: _swap,
    Construct.SCAN: _control_flow,
    Construct.WHILE: _control_flow,
    Construct.COND: _control_flow,
    Construct.SHARD_MAP: _shard_map,
    Construct.CUSTOM_JVP: lambda *call: custom_rules.custom_jvp(run, *call),
    Construct.CUSTOM_VJP: lambda *call: custom_rules.custom_vjp(run, *call),
}
