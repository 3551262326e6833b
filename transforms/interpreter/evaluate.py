"""Runs a jaxpr as its plan says: one loop, and a rule for each higher-order primitive."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from ... import compat, ops
from ...compat import Construct, Equation, Program
from ...kernels import cpu_matmul, dispatch, wide_result
from ...kernels.float8 import matmul as float8
from ..ir import regions
from ..ir.dtypes import F32, retyped_aval
from ..ir.jaxpr_utils import reshaped_like, variables_of
from ..planning.steps import Block, Placement, Step
from ..tracing.call import make_program
from . import custom_derivatives, host_call, layers, narrow_loops
from .environment import Copies, Environment
from .layers import LayerStep, Work
from .scan_gradients import scan_with_wide_sums
from .scatters import retyped_combiner

Hook = Callable[[Equation, list[Any]], list[Any]]


def run(program: Program, block: Block, args: Sequence[Any], *, hosted: bool = False) -> list[Any]:
    """Evaluates `program`, with the duties of `eval_jaxpr`: source lines, names, dead values.

    `hosted` says that the program is on its way to the CPU already.
    """
    jaxpr = compat.jaxpr_of(program)
    env = Environment.of(program, args, block.widened)
    work = layers.grouped(jaxpr.eqns, block.steps, () if hosted else block.epilogues)
    _evaluate(work, env, hosted)
    return [env.read(y, dtype) for y, dtype in zip(jaxpr.outvars, block.outputs, strict=True)]


def run_probed(program: Program, args: Sequence[Any], probe: Hook) -> list[Any]:
    """Evaluates `program` in its traced dtypes, with `probe(eqn, operands)` for each equation."""
    jaxpr = compat.jaxpr_of(program)
    env = Environment.of(program, args)
    _evaluate([(eqn, None) for eqn in jaxpr.eqns], env, hosted=False, probe=probe)
    return [env.read(y, None) for y in jaxpr.outvars]


def run_equation(eqn: Equation, step: Step, args: Sequence[Any]) -> list[Any]:
    """Evaluates one equation by its step. The results have the dtypes that the step gives them."""
    env = Environment([eqn], eqn.outvars)
    given = {x: arg for x, arg in zip(eqn.invars, args, strict=True) if variables_of([x])}
    env.write(list(given), list(given.values()))
    _evaluate([(eqn, step)], env, hosted=False)
    return [env.read_as_is(y) for y in eqn.outvars]


def _evaluate(work: Work, env: Environment, hosted: bool, probe: Hook | None = None) -> None:
    cpu_call: Work = []  # It waits until its results are needed, to go all at once.
    awaited: set[Any] = set()
    for eqn, step in work:
        if step and step.place is Placement.HOST and not hosted:
            cpu_call.append((eqn, step))
            awaited.update(eqn.outvars)
            continue
        if cpu_call and not awaited.isdisjoint(variables_of(eqn.invars)):
            _call_cpu(cpu_call, env)
            cpu_call, awaited = [], set()
        with compat.context_of(eqn, mesh=not hosted), regions.without_backup_mark(eqn):
            if probe:
                env.write(eqn.outvars, probe(eqn, [env.read(x, None) for x in eqn.invars]))
            elif isinstance(step, LayerStep):
                env.write(eqn.outvars, [layers.apply(step, env, _retrace)])
            else:
                env.write(eqn.outvars, _apply(eqn, step or Step(), env, hosted))
        env.release(eqn.invars)
    if cpu_call:
        _call_cpu(cpu_call, env)


def _call_cpu(cpu_call: Work, env: Environment) -> None:
    eqns = [eqn for eqn, _ in cpu_call]
    made = dict.fromkeys(y for eqn in eqns for y in eqn.outvars)
    reads = [x for eqn in eqns for x in variables_of(eqn.invars)]
    inputs = [x for x in dict.fromkeys(reads) if x not in made]
    with compat.context_of(eqns[0]):
        args = [env.read_as_is(x) for x in inputs]
        env.release(reads)
        outputs = [y for y in made if env.is_needed(y)]

        def on_cpu(*args: Any) -> list[Any]:
            local = Environment(eqns, outputs)
            local.write(inputs, args)
            _evaluate(cpu_call, local, hosted=True)
            return [local.read_as_is(y) for y in outputs]

        env.write(outputs, host_call.on_host(on_cpu, args) if outputs else [])


def _apply(eqn: Equation, step: Step, env: Environment, hosted: bool) -> list[Any]:
    if step.bodies:
        # The last body takes all operands but a cond's index and the constants of a while's test.
        taken = step.bodies[-1].inputs
        dtypes = [*[None] * (len(eqn.invars) - len(taken)), *taken]
        args = [env.read(x, dtype) for x, dtype in zip(eqn.invars, dtypes, strict=True)]
        if op := dispatch.fused_op_of(eqn):
            planned = _retrace(op.reference, step.bodies[0], mark=False)
            return compat.bind(eqn, args, op=dataclasses.replace(op, reference=planned))
        if step.implementation and not hosted:
            plan = functools.partial(_retrace, block=step.bodies[0], mark=False)
            copies = step.implementation(plan, tuple(map(env.copies_for, eqn.outvars)), *args)
            return [Copies(own) if len(own) > 1 else own[0] for own in copies]
        construct = compat.construct_of(eqn)
        assert construct
        if hosted:
            return run(compat.programs_of(eqn)[0], step.bodies[0], args, hosted=True)
        return _RULES[construct](eqn, step, args)
    if step.float8:
        return [_in_float8(eqn, step, step.float8, env)]
    if step.bias_axes:
        y, bias = (env.read(x, F32) for x in eqn.invars)
        flat, bias = (lax.collapse(x, y.ndim - step.bias_axes) for x in (y, bias))
        return [reshaped_like(compat.convert(flat + bias, step.dtype), jax.typeof(y))]
    args = [
        _spread(env.read(x, F32), eqn, step) if i in step.spread else env.read(x, step.dtype)
        for i, x in enumerate(eqn.invars)
    ]
    if step.apart:
        args = _apart(eqn, step, args, env)
    if step.place is Placement.DERIVATIVE_ON_HOST:
        return host_call.with_derivative_on_host(
            lambda *xs: _bind(eqn, step, xs), args, step.refusal
        )
    return _bind(eqn, step, args)


def _in_float8(eqn: Equation, step: Step, how: float8.Float8, env: Environment) -> Any:
    quantized = [env.read_quantized(x, i in how.weights) for i, x in enumerate(eqn.invars)]
    dtypes = [x.array.dtype if i in how.weights else step.dtype for i, x in enumerate(quantized)]
    args = list(map(env.read, eqn.invars, dtypes))
    return float8.apply(how, eqn, args, quantized, step.result)


def _apart(eqn: Equation, step: Step, args: list[Any], env: Environment) -> list[Any]:
    """A matmul's operands behind a barrier. The weights are cast after it."""
    held = [env.read(x, None) if i == step.weights else args[i] for i, x in enumerate(eqn.invars)]
    pairs = zip(lax.optimization_barrier(held), args, strict=True)
    return [x if x.dtype == arg.dtype else compat.convert(x, arg.dtype) for x, arg in pairs]


def _spread(x: Any, eqn: Equation, step: Step) -> Any:
    like = eqn.outvars[0].aval
    assert isinstance(like, jax.core.ShapedArray)
    sharding = like.sharding if compat.is_split(like) else None
    x = lax.broadcast_in_dim(x, like.shape, tuple(range(np.ndim(x))), out_sharding=sharding)
    return compat.convert(x, step.dtype)


def _bind(eqn: Equation, step: Step, args: Sequence[Any]) -> list[Any]:
    op = eqn.primitive.name
    if step.wide_result and not step.implementation:
        return [wide_result.apply(eqn, args, step.result, step.vector)]
    if step.cpu_form:
        return [cpu_matmul.apply(step.cpu_form, eqn, args[0], args[1], step.result)]
    changes: dict[str, Any] = {}
    if step.result and op in ops.WHITE:
        changes["preferred_element_type"] = step.result
    elif step.result and op == "convert_element_type":
        changes["new_dtype"] = step.result
    elif step.result and eqn.params.get("update_jaxpr") is not None:
        changes["update_jaxpr"] = retyped_combiner(op, eqn.params["update_jaxpr"], step.result)
    if step.implementation:
        results = step.implementation(*args, **{**eqn.params, **changes})
        return results if eqn.primitive.multiple_results else [results]
    return compat.bind(eqn, args, **changes)


# JAX's own caches go by the identity of a jaxpr, so a body that is planned the same way twice
# has to give the same jaxpr twice. An entry lives as long as the body that it came from.
_retraced: weakref.WeakKeyDictionary[core.Jaxpr, dict[Any, Program]] = weakref.WeakKeyDictionary()


def _retrace(program: Program, block: Block, mark: bool) -> Program:
    """The jaxpr of running `program` by its plan."""
    jaxpr = compat.jaxpr_of(program)
    cache = _retraced.setdefault(jaxpr, {})
    if (retraced := cache.get((block, mark))) is None:

        def body(*args: Any) -> list[Any]:
            with regions.settled(mark):
                return run(program, block, args)

        avals = [retyped_aval(x.aval, d) for x, d in zip(jaxpr.invars, block.inputs, strict=True)]
        retraced = cache[block, mark] = make_program(body, *avals)
    return retraced


def _swap(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    """Replaces the programs inside and nothing else, so names, shardings and policies survive."""
    pairs = zip(compat.programs_of(eqn), step.bodies, strict=True)
    programs = [_retrace(program, block, step.mark) for program, block in pairs]
    if step.shared:
        return scan_with_wide_sums(eqn, programs[0], args, step.shared)
    return compat.bind_programs(eqn, args, programs)


def _control_flow(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    """Swaps the bodies, and keeps un-jitted calls from piling up executables.

    Outside jit, JAX compiles each loop or cond that it has not seen, and keeps thousands of them.
    One that will not be seen again runs in a jit of its own, which takes the executable with it.
    """
    tracers = [x for x in args if isinstance(x, jax.core.Tracer)]
    seen = compat.jaxpr_of(compat.programs_of(eqn)[0]) in _retraced
    apply = _narrow_loop if step.narrowing else _swap
    if all(map(compat.is_concrete, tracers)) and (tracers or step.shared or not seen):
        return list(jax.jit(lambda *xs: apply(eqn, step, list(xs)))(*args))
    return apply(eqn, step, args)


def _narrow_loop(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    """Swaps a loop's bodies, and moves the casts of its weights and caches out of it."""
    assert step.narrowing
    *test, body = compat.programs_of(eqn)
    cache = _retraced.setdefault(compat.jaxpr_of(body), {})
    avals = tuple(map(jax.typeof, args))
    key = step, avals, *test, *map(eqn.params.get, ("length", "reverse", "unroll"))
    if key not in cache:
        loop = make_program(lambda *xs: _swap(eqn, step._replace(shared=()), list(xs)), *avals)
        cache[key] = narrow_loops.narrowed(loop, step.narrowing, is_scan=not test)
    primal = compat.as_function(cache[key])
    if test:  # A while loop has no reverse mode, so no gradient is summed over its steps.
        return list(primal(*args))
    return narrow_loops.with_derivative_of(lambda *xs: _swap(eqn, step, list(xs)), primal)(*args)


def _checkpoint(eqn: Equation, step: Step, args: list[Any]) -> list[Any]:
    """Swaps the body. A checkpoint that a rewrite added must run wherever the user's code did."""
    if compat.fails_outside_jit(eqn):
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
    Construct.TAGGED_CALL: _swap,
    Construct.REMAT: _checkpoint,
    Construct.SCAN: _control_flow,
    Construct.WHILE: _control_flow,
    Construct.COND: _control_flow,
    Construct.SHARD_MAP: _shard_map,
    Construct.CUSTOM_JVP: lambda *call: custom_derivatives.custom_jvp(run, *call),
    Construct.CUSTOM_VJP: lambda *call: custom_derivatives.custom_vjp(run, *call),
}
