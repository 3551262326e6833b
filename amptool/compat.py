"""Every difference between JAX versions, and the undocumented insides of equations."""

import contextlib
import enum
import functools
import os
import pathlib
import re
import typing
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core, source_info_util
from jax.interpreters import mlir

# Before this version, Mosaic GPU kernels take no refs and have no public interpreter.
HAS_MOSAIC_KERNELS = jax.__version_info__ >= (0, 11, 2)
# In 0.10, a dot algorithm gains nothing on a CPU, and XLA refuses it if the result is a scalar.
HAS_CPU_DOT_ALGORITHMS = jax.__version_info__ >= (0, 11, 2)

# A jaxpr with its constants. From 0.11 on, every jaxpr is one.
Program = Any
Equation = core.JaxprEqn
_SCOPE = type(source_info_util.new_name_stack().extend("scope").stack[0])
_JITTED: Any = type(jax.jit(lambda: None))


class Construct(enum.Enum):
    """The higher-order primitives that amptool looks inside."""

    CALL = enum.auto()
    JIT = enum.auto()
    TAGGED_CALL = (
        enum.auto()
    )  # Its name or attributes are for the compiler, so it is never inlined.
    REMAT = enum.auto()
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()
    SCAN = enum.auto()
    WHILE = enum.auto()
    COND = enum.auto()
    SHARD_MAP = enum.auto()


CUSTOM_DERIVATIVES = frozenset({Construct.CUSTOM_JVP, Construct.CUSTOM_VJP})

# Primitive name -> its construct, and the parameters that hold its programs.
_PRIMITIVES = {
    "jit": (Construct.JIT, ("jaxpr",)),
    "closed_call": (Construct.CALL, ("call_jaxpr",)),
    "eval_jaxpr": (Construct.CALL, ("call_jaxpr",)),
    "composite": (Construct.TAGGED_CALL, ("call_jaxpr", "jaxpr")),  # It has one, by JAX's version.
    "xla_metadata_call": (Construct.TAGGED_CALL, ("jaxpr",)),
    "remat2": (Construct.REMAT, ("jaxpr",)),
    "custom_jvp_call": (Construct.CUSTOM_JVP, ("call_jaxpr",)),
    "custom_vjp_call": (Construct.CUSTOM_VJP, ("call_jaxpr",)),
    "scan": (Construct.SCAN, ("jaxpr",)),
    "while": (Construct.WHILE, ("cond_jaxpr", "body_jaxpr")),
    "cond": (Construct.COND, ("branches",)),
    "shard_map": (Construct.SHARD_MAP, ("jaxpr",)),
}
# "Hi" primitives share one primitive name, and differ by the class of their `_prim`.
_HI_PRIMITIVES = {
    "CustomRoot": Construct.CUSTOM_JVP,
    "CustomJVPTraced": Construct.CUSTOM_JVP,
    "CustomVJPTraced": Construct.CUSTOM_VJP,
    "RematTraced": Construct.REMAT,
    "_RootLinearMap": Construct.CALL,
    "Einsum": Construct.CALL,
}
HIGHER_ORDER = frozenset(_PRIMITIVES)


def primitive_names() -> frozenset[str]:
    """The name of each primitive of the installed JAX, and of any other that has a lowering."""
    tables = [mlir._lowerings, *mlir._platform_specific_lowerings.values()]
    return _declared_names().union(primitive.name for table in tables for primitive in table)


@functools.cache
def _declared_names() -> frozenset[str]:
    """JAX keeps no list of primitives, and makes some only when their module is imported."""
    declaration = re.compile(rb"""(?:Primitive|_p = \w+)\(\s*["']([\w.-]+)["']\s*\)""")
    sources = (path.read_bytes() for path in pathlib.Path(jax.__file__).parent.rglob("*.py"))
    return frozenset(name.decode() for text in sources for name in declaration.findall(text))


def construct_of(eqn: Equation) -> Construct | None:
    if eqn.primitive.name in _PRIMITIVES:
        return _PRIMITIVES[eqn.primitive.name][0]
    if "_prim" in eqn.params and eqn.primitive.name == "call_hi_primitive":
        return _HI_PRIMITIVES.get(type(eqn.params["_prim"]).__name__)
    return None


def _program_keys(eqn: Equation) -> list[str]:
    return [key for key in _PRIMITIVES[eqn.primitive.name][1] if key in eqn.params]


def programs_of(eqn: Equation) -> list[Program]:
    """The programs inside an equation that has a construct."""
    if eqn.primitive.name == "cond":
        return list(eqn.params["branches"])
    if eqn.primitive.name in _PRIMITIVES:
        return [eqn.params[key] for key in _program_keys(eqn)]
    prim = eqn.params["_prim"]
    if construct_of(eqn) is Construct.REMAT:
        return [prim.jaxpr]

    def expand(*args: Any) -> list[Any]:
        outputs: list[Any] = prim.out_tree.flatten_up_to(prim.expand(*prim.in_tree.unflatten(args)))
        return outputs

    with eqn.ctx.manager:
        return [jax.make_jaxpr(expand)(*(v.aval for v in eqn.invars))]


def inner_jaxprs(eqn: Equation) -> list[core.Jaxpr]:
    """The jaxprs inside any equation, known or not."""
    if construct_of(eqn):
        return [jaxpr_of(program) for program in programs_of(eqn)]
    params = dict(getattr(eqn.params.get("_prim"), "params", eqn.params))
    # These are the combining functions of reductions and scatters, not code of the user's.
    for key in ("update_jaxpr", "select_jaxpr", "scatter_jaxpr"):
        params.pop(key, None)
    return [jaxpr_of(program) for program in core.jaxprs_in_params(params)]


def jaxpr_of(program: Program) -> core.Jaxpr:
    return typing.cast(core.Jaxpr, getattr(program, "jaxpr", program))


def name_of(program: Program) -> str:
    """The name of the function that was traced."""
    return str(jaxpr_of(program).debug_info.func_name)


def has_own_derivative(eqn: Equation) -> bool:
    """Whether an equation has a custom derivative, other than JAX's exact ones for a softmax."""
    if construct_of(eqn) not in CUSTOM_DERIVATIVES:
        return False
    source = jaxpr_of(programs_of(eqn)[0]).debug_info.func_src_info
    folder = os.path.dirname(jax.__file__)
    return not source.startswith((f"_softmax at {folder}", f"_logsumexp_impl at {folder}"))


def is_from_jax(program: Program) -> bool:
    """Whether JAX itself defines the function that was traced."""
    return (
        f" at {os.path.dirname(jax.__file__)}{os.sep}" in jaxpr_of(program).debug_info.func_src_info
    )


def draws_by_index(eqn: Equation) -> bool:
    """Whether each word of a `random_bits` is threefry's hash of its own index."""
    is_threefry = str(eqn.invars[0].aval.dtype) == "key<fry>"  # type: ignore[attr-defined]
    with eqn.ctx.manager:
        by_index = jax.threefry_partitionable.value
    return bool(is_threefry and by_index and eqn.params["bit_width"] == 32)


def consts_of(program: Program) -> Sequence[Any]:
    return getattr(program, "consts", ())


def as_function(program: Program) -> Callable[..., Any]:
    return typing.cast(Callable[..., Any], core.jaxpr_as_fun(program))


def fingerprint(program: Program) -> Hashable:
    """Equal for two programs only if they have the same equations, and share their constants."""
    jaxpr = jaxpr_of(program)
    made = (y for eqn in jaxpr.eqns for y in eqn.outvars)
    numbers = {v: i for i, v in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

    def name(atom: Any) -> Hashable:
        is_literal = isinstance(atom, core.Literal)
        return atom.aval, np.asarray(atom.val).tobytes() if is_literal else numbers[atom]

    def params(eqn: Equation) -> Iterable[Hashable]:
        # Each call of a function with a custom derivative has a rule of its own, if only in name.
        body = eqn.params["call_jaxpr"] if eqn.primitive.name == "custom_jvp_call" else None
        return (
            (name_of(body), fingerprint(body)) if body and is_from_jax(body) else eqn.params.items()
        )

    eqns = ((e.primitive, e.ctx, *params(e), *map(name, e.invars)) for e in jaxpr.eqns)
    return *map(id, consts_of(program)), *map(name, jaxpr.invars), *eqns, *map(name, jaxpr.outvars)


def bind(eqn: Equation, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Applies the equation's primitive to `args`, with some of its parameters changed."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changes})
    outputs = eqn.primitive.bind(*args, **params)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def has_editable_programs(eqn: Equation) -> bool:
    return eqn.primitive.name in _PRIMITIVES


def params_with(eqn: Equation, programs: Sequence[Program]) -> dict[str, Any]:
    """The parameters of an equation that has editable programs, with others in their place."""
    if eqn.primitive.name == "cond":
        return {**eqn.params, "branches": tuple(programs)}
    if eqn.primitive.name == "remat2":  # Its body is an open jaxpr in 0.10.
        programs = [jaxpr_of(programs[0])]
    return {**eqn.params, **dict(zip(_program_keys(eqn), programs, strict=True))}


def bind_programs(eqn: Equation, args: Sequence[Any], programs: Sequence[Program]) -> list[Any]:
    """Applies a call, remat or control-flow equation with other programs inside it."""
    if has_editable_programs(eqn):
        return bind(eqn, args, **params_with(eqn, programs))
    prim = eqn.params["_prim"]
    body = core.jaxpr_as_fun(programs[0])
    return list(jax.checkpoint(body, policy=prim.policy, prevent_cse=prim.prevent_cse)(*args))


def with_equations(program: Program, eqns: list[Equation]) -> Program:
    jaxpr = jaxpr_of(program).replace(eqns=eqns)
    return jaxpr if program is jaxpr_of(program) else type(program)(jaxpr, program.consts)


def with_outputs(program: Program, places: Sequence[int]) -> Program:
    """The program that gives some of this one's outputs, any number of times."""
    jaxpr = jaxpr_of(program)
    unnamed = jaxpr.debug_info._replace(result_paths=None)
    jaxpr = jaxpr.replace(outvars=[jaxpr.outvars[i] for i in places], debug_info=unnamed)
    return jaxpr if program is jaxpr_of(program) else type(program)(jaxpr, program.consts)


def closed(program: Program) -> Program:
    """A checkpoint's body as a program. It is an open jaxpr in 0.10."""
    return program if hasattr(program, "consts") else type(jax.make_jaxpr(list)(()))(program, ())


def checkpoint_equation(eqns: Sequence[Equation], operands: list[Any], results: list[Any]) -> Any:
    """A `jax.checkpoint` around equations."""
    last = eqns[-1]
    template = jaxpr_of(jax.make_jaxpr(lambda *x: x[0])(*(0.0 for _ in operands)))
    body = template.replace(invars=operands, outvars=results, eqns=list(eqns))
    params = {"jaxpr": body, "prevent_cse": True, "differentiated": False, "policy": None}
    return without_scopes(last).replace(operands, results, core.primitives.remat_p, params)


def without_scopes(eqn: Equation) -> Any:
    """The equation as one that stands for several, which keep their own scopes."""
    source = eqn.source_info.replace(name_stack=source_info_util.new_name_stack())
    return eqn.replace(source_info=source)


def fails_outside_jit(eqn: Equation) -> bool:
    """In 0.10, a checkpoint's gradient does, on an explicit mesh that is not set."""
    is_affected = jax.__version_info__ < (0, 11, 0) and construct_of(eqn) is Construct.REMAT
    arrays = (y.aval for y in eqn.outvars if isinstance(y.aval, jax.core.ShapedArray))
    return is_affected and any(map(is_split, arrays))


def copy_equation(like: Equation, source: Any, target: Any) -> Any:
    return like.replace(primitive=lax.copy_p, invars=[source], outvars=[target], params={})


def shard_map_like(eqn: Equation, body: Any) -> Any:
    """`body`, mapped over the mesh just as a shard_map equation maps its own."""
    params = eqn.params
    return jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def is_concrete(tracer: Any) -> bool:
    """Whether a tracer has a value, as under `grad` outside `jit`."""
    return tracer.to_concrete_value() is not None


def is_missing_rule(error: Exception) -> bool:
    """Whether lowering failed because a primitive has no rule for the platform."""
    return isinstance(error, NotImplementedError) and "translation rule for primitive" in str(error)


def is_mixed_update(error: TypeError) -> bool:
    """Whether tracing failed because an update has another dtype than the array it is put in."""
    names = "dynamic_update_slice", "lax.scatter"  # `vmap` turns the first into the second.
    return any(f"{name} requires arguments to have the same dtypes" in str(error) for name in names)


def no_mesh() -> Any:
    """A context in which arrays are traced as if on one device."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def vary_alike(args: Sequence[Any]) -> list[Any]:
    """Inside `shard_map`, the arrays made to vary over the same mesh axes."""
    axes = [jax.typeof(x).manual_axis_type.varying for x in args]
    lacking = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [lax.pcast(x, a, to="varying") if a else x for x, a in zip(args, lacking, strict=True)]


def varying_like(aval: Any, others: Sequence[Any]) -> Any:
    """`aval` on the mesh of `others`, and varying as they do."""
    like = next((other for other in others if not other.sharding.mesh.empty), None)
    if like is None:
        return aval
    sharding = like.sharding.update(spec=jax.P(*[None] * aval.ndim))
    return aval.update(sharding=sharding, manual_axis_type=like.manual_axis_type)


def convert(x: Any, dtype: Any, weak_type: bool = False) -> Any:
    """A cast that can also set the weak type."""
    own, current = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    # At the edge of `auto_axes`, an operand's mesh has other axis types than its equation's.
    alike = (own.shape_tuple, own.manual_axes) == (current.shape_tuple, current.manual_axes)
    at_edge = alike and own != current
    with jax.sharding.use_abstract_mesh(own) if at_edge else contextlib.nullcontext():
        params = {"new_dtype": dtype, "weak_type": weak_type, "sharding": None}
        return lax.convert_element_type_p.bind(x, **params)


def is_split(aval: Any) -> bool:
    """Whether an explicit mesh splits an array. JAX will not iterate over a `reduced` spec."""
    return any(aval.sharding.spec.partitions)


def has_pending_sum(aval: Any) -> bool:
    """Whether an array or its gradient is `unreduced`: each device holds a term of it."""
    types = aval.sharding.spec, aval.manual_axis_type
    return any(each.reduced or each.unreduced for each in types)


def summed(x: Any) -> Any:
    """An array that is neither `unreduced` nor `reduced`. JAX has few ops for those."""
    aval = jax.typeof(x)
    if not isinstance(aval, jax.core.ShapedArray):
        return x
    spec, manual = aval.sharding.spec, aval.manual_axis_type
    if spec.reduced or spec.unreduced:
        x = jax.sharding.reshard(x, aval.sharding.update(spec=jax.P(*spec.partitions)))
    if manual.unreduced:
        x = lax.psum(x, tuple(manual.unreduced))
    return lax.pcast(x, tuple(manual.reduced), to="varying") if manual.reduced else x


@contextlib.contextmanager
def context_of(eqn: Equation, *, mesh: bool = True) -> Iterator[None]:
    """Gives what is traced inside it the equation's source line, names and mesh."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager, contextlib.nullcontext() if mesh else no_mesh():
        yield


def scopes_of(eqn: Equation) -> list[str]:
    """The `jax.named_scope`s around an equation, within its own jaxpr."""
    return [entry.name for entry in eqn.source_info.name_stack.stack if is_scope(entry)]


def is_scope(entry: Any) -> bool:
    """Whether an entry of a name stack is a scope, and not a transformation."""
    return isinstance(entry, _SCOPE)


def metadata_of(eqn: Equation) -> dict[str, Any]:
    return eqn.ctx.xla_metadata or {}


def frames_of(eqn: Equation) -> Iterator[tuple[str, int]]:
    """File and line of the calls that made an equation, innermost first, within its own jaxpr.

    Frames further out belong to whichever call first traced a cached function.
    """
    traceback: Any = eqn.source_info.traceback
    for frame in traceback.frames if traceback else ():
        if frame.function_name.startswith("trace_to_jaxpr"):
            return
        yield frame.file_name, frame.line_num


def events_in(lines: Iterable[Any]) -> list[tuple[Any, dict[str, Any]]]:
    """A trace's events, with their attributes. Python warns of the type of jaxlib's iterator."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return [(event, dict(event.stats)) for line in lines for event in line.events]


def split_compiler_options(fn: Any) -> tuple[Any, dict[str, Any]]:
    """A jitted function without its compiler options, which JAX refuses in a trace, and those."""
    info: Any = fn._jit_info if isinstance(fn, _JITTED) else None
    if not (info and info.compiler_options_kvs):
        return fn, {}
    settings = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
    kept = {name: getattr(info, name) for name in settings}
    kept["out_shardings"] = info.out_shardings_treedef.unflatten(info.out_shardings_leaves)
    if info.user_specified_in_shardings:
        kept["in_shardings"] = info.in_shardings_treedef.unflatten(info.in_shardings_leaves)
    return jax.jit(fn._fun, **kept), dict(info.compiler_options_kvs)
