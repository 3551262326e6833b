"""A fused op as JAX primitives, which choose between its kernels and its reference when lowered.

Tracing cannot choose: a traced function may yet be batched, differentiated, run on the CPU or
partitioned over devices. An op has up to three primitives:

    name           operands                            -> results, residuals
    name_tangent   operands, those outputs, tangents   -> the results' tangents
    name_backward  operands, those outputs, cotangents -> gradients

The second is the reference's forward mode. Its transpose is the third, which a kernel can run.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import io_callback
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from .. import compat, devices
from . import lowering, sharding
from .fused import Arrays, FusedOp, Kernel, Labels, Residual, Splits, Target, choose_kernel

Live = tuple[int, ...]  # The indices of the operands that are differentiated.


def call(op: FusedOp, *operands: Any) -> list[Any]:
    """The op's results, then its residuals."""
    return list(_primitives(op.name).forward.bind(*operands, op=op, live=()))


def tangents_of(
    op: FusedOp, operands: Arrays, outputs: Arrays, slopes: Mapping[int, Any]
) -> list[Any]:
    """The tangents of the op's results, given what `call` gave, and those of some operands."""
    bind = _primitives(op.name).tangent.bind
    return list(bind(*operands, *outputs, *slopes.values(), op=op, live=tuple(slopes)))


def is_fused(eqn: compat.Equation) -> bool:
    """Whether an equation calls a fused op, or one of its derivatives."""
    return isinstance(eqn.params.get("op"), FusedOp)


def fused_op_of(eqn: compat.Equation) -> FusedOp | None:
    """The op that an equation calls, unless it is one of its derivatives."""
    return (
        eqn.params["op"] if is_fused(eqn) and eqn.primitive.name == eqn.params["op"].name else None
    )


def planned_target(op: FusedOp) -> Target:
    """The target as far as tracing shows it."""
    capabilities = frozenset([op.capability] if op.capability else [])
    return Target(capabilities, sharding.mesh_of_types(op.operand_types))


class _Parts(NamedTuple):
    """A primitive's arguments, or one fact about each of them."""

    operands: Arrays
    outputs: Arrays
    linear: Arrays  # The tangents or cotangents.

    @classmethod
    def of(cls, op: FusedOp, args: Arrays) -> "_Parts":
        start = len(op.operand_types)
        end = start + len(op.result_types) + len(op.residuals)
        return cls(args[:start], args[start:end], args[end:])


def _of_live(fn: Callable[..., Any], args: Arrays, live: Sequence[int]) -> tuple[Any, Any]:
    """`fn` as a function of its live arguments, then those arguments."""

    def partial(*values: Any) -> Any:
        given = dict(zip(live, values, strict=True))
        return fn(*(given.get(i, x) for i, x in enumerate(args)))

    return partial, tuple(args[i] for i in live)


class _Pass:
    """One of an op's three primitives: its types, and its meaning in terms of the reference."""

    suffix: str

    def __init__(self, name: str) -> None:
        self.primitive = primitive = core.Primitive(name + self.suffix)
        self.bind: Callable[..., Any] = primitive.bind
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_effectful_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self.jvp
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, on_gpu=False))
        mlir.register_lowering(primitive, functools.partial(self._lower, on_gpu=True), "cuda")
        self._jitted = jax.jit(primitive.bind, static_argnames=("op", "live"))

    def types(self, op: FusedOp, live: Live) -> list[Any]:
        raise NotImplementedError

    def by_reference(self, op: FusedOp, live: Live, reason: str) -> Callable[..., Arrays]:
        raise NotImplementedError

    def by_kernel(
        self, op: FusedOp, live: Live, kernel: Kernel, target: Target
    ) -> Callable[..., Arrays]:
        raise NotImplementedError

    def _run_eagerly(self, *args: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return self._jitted(*args, **params)

    def _abstract_eval(self, *_: Any, op: FusedOp, live: Live) -> Any:
        return self.types(op, live), _interpreter_effects() if op.interpret else set()

    def jvp(self, primals: Arrays, tangents: Arrays, *, op: FusedOp, live: Live) -> Any:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)]
        fn = self.by_reference(op, live, "under differentiation that the kernel has no rule for")
        return jax.jvp(*_of_live(fn, primals, moving), tuple(tangents[i] for i in moving))

    def _batch(self, args: Arrays, axes: Arrays, *, op: FusedOp, live: Live) -> Any:
        size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
        has_kernel = op.labels is not None and all(kernel.takes_vmap for kernel in op.kernels)
        if not has_kernel or jax.export.is_symbolic_dim(size):
            outputs = jax.vmap(self.by_reference(op, live, "under vmap"), tuple(axes))(*args)
            return outputs, [0] * len(outputs)
        # Each example has its own results and gradients. The other operands stay shared.
        shared = {i for i in range(len(op.operand_types)) if axes[i] is None and i not in live}
        own = [i for i in range(len(args)) if i not in shared]
        front = jax.vmap(lambda *xs: xs, tuple(axes[i] for i in own))(*(args[i] for i in own))
        args = [dict(zip(own, front, strict=True)).get(i, x) for i, x in enumerate(args)]
        batched = _batched(op, _Parts.of(op, args).operands, shared, size)
        outputs = self.bind(*args, op=batched, live=live)
        return outputs, [0] * len(outputs)

    def _lower(self, ctx: Any, *args: Any, op: FusedOp, live: Live, on_gpu: bool) -> Any:
        target = _actual_target(op, ctx, on_gpu)
        kernel, reason = choose_kernel(op, target)
        if any(op.operand_types[i].dtype.itemsize > 2 for i in op.narrow):
            kernel, reason = None, "no plan has narrowed its operands"
        if kernel is None:
            return mlir.lower_fun(self.by_reference(op, live, f"because {reason}"))(ctx, *args)
        if kernel.condition() and not op.checked:
            fast = dataclasses.replace(op, kernels=(kernel,), checked=True)
            # Only the values can tell, so it is too late to refuse.
            slow = self.by_reference(dataclasses.replace(op, refusal=None), live, "")

            @_with_default_promotion()
            def either(*xs: Any) -> Any:
                fits = kernel.applies(op, _Parts.of(op, xs).operands)
                return lax.cond(fits, functools.partial(self.bind, op=fast, live=live), slow, *xs)

            return mlir.lower_fun(either)(ctx, *args)
        op = dataclasses.replace(op, interpret=op.interpret and not on_gpu)
        automatic = target.mesh if target.is_automatic else None
        return lowering.lower_kernel_call(
            ctx, self.by_kernel(op, live, kernel, target), args, automatic
        )


class Forward(_Pass):
    suffix = ""

    def types(self, op: FusedOp, live: Live) -> list[Any]:
        saved = (
            sharding.type_like(op.result_types[0], r.labels, r.shape, r.dtype, op.explicit_splits)
            for r in op.residuals
        )
        return [*op.result_types, *saved]

    def by_reference(self, op: FusedOp, live: Live, reason: str) -> Callable[..., Arrays]:
        reference, saved = op.fall_back(reason), self.types(op, live)[len(op.result_types) :]
        # Only a kernel's backward pass reads the residuals.
        return lambda *operands: [*reference(*operands), *map(ad.zeros_like_aval, saved)]

    def by_kernel(
        self, op: FusedOp, live: Live, kernel: Kernel, target: Target
    ) -> Callable[..., Arrays]:
        @_with_default_promotion()
        def local(splits: Splits, *operands: Any) -> Arrays:
            return kernel.forward(op, operands, splits)

        labels = op.operand_labels, _output_labels(op)
        return sharding.on_shards(local, op, kernel, target, *labels, self.types(op, live))

    def jvp(self, primals: Arrays, tangents: Arrays, *, op: FusedOp, live: Live) -> Any:
        if not all(kernel.has_gradient for kernel in op.kernels):
            return super().jvp(primals, tangents, op=op, live=live)
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        outputs = self.bind(*primals, op=op, live=())
        # A result that is given several times is one array, so that a loop saves it once.
        results = compat.jaxpr_of(op.reference).outvars
        outputs = [*(outputs[results.index(y)] for y in results), *outputs[len(results) :]]
        moved = tangents_of(op, primals, outputs, moving)
        fixed = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs[len(moved) :]]
        return outputs, [*moved, *fixed]


class Tangent(_Pass):
    suffix = "_tangent"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        ad.primitive_transposes[self.primitive] = self._transpose

    def types(self, op: FusedOp, live: Live) -> list[Any]:
        return op.result_types

    def by_reference(self, op: FusedOp, live: Live, reason: str) -> Callable[..., Arrays]:
        reference = op.fall_back("in forward mode")

        def tangents(*args: Any) -> Any:
            operands, _, slopes = _Parts.of(op, args)
            return jax.jvp(*_of_live(reference, operands, live), tuple(slopes))[1]

        return tangents

    def _lower(self, ctx: Any, *args: Any, op: FusedOp, live: Live, on_gpu: bool) -> Any:
        return mlir.lower_fun(self.by_reference(op, live, ""))(ctx, *args)

    def _transpose(self, cotangents: Arrays, *args: Any, op: FusedOp, live: Live) -> list[Any]:
        operands, outputs, slopes = _Parts.of(op, args)
        known = [*operands, *outputs]
        dense = map(ad.instantiate_zeros, cotangents)
        gradients = _primitives(op.name).backward.bind(*known, *dense, op=op, live=live)
        pairs = zip(gradients, slopes, strict=True)
        return [None] * len(known) + [g if ad.is_undefined_primal(x) else None for g, x in pairs]


class _Backward(_Pass):
    suffix = "_backward"

    def types(self, op: FusedOp, live: Live) -> list[Any]:
        return [op.operand_types[i] for i in live]

    def by_reference(self, op: FusedOp, live: Live, reason: str) -> Callable[..., Arrays]:
        reference = op.fall_back(reason)

        def gradients(*args: Any) -> Any:
            operands, _, cotangents = _Parts.of(op, args)
            partial, primals = _of_live(reference, operands, live)
            return list(jax.vjp(partial, *primals)[1](list(cotangents)))

        return gradients

    def by_kernel(
        self, op: FusedOp, live: Live, kernel: Kernel, target: Target
    ) -> Callable[..., Arrays]:
        @_with_default_promotion()
        def local(splits: Splits, *args: Any) -> Arrays:
            gradients = kernel.backward(op, *_Parts.of(op, args), live, splits)
            # Devices that share an operand each have a part of its gradient.
            left = {} if kernel.sums_over_splits else splits
            sharers = (sharding.axes_that_share(op, i, left) for i in live)
            return [sharding.summed(g, axes) for g, axes in zip(gradients, sharers, strict=True)]

        inputs = (*op.operand_labels, *_output_labels(op), *op.result_labels)
        outputs = [op.operand_labels[i] for i in live]
        return sharding.on_shards(local, op, kernel, target, inputs, outputs, self.types(op, live))


class _Primitives(NamedTuple):
    forward: Forward
    tangent: Tangent
    backward: _Backward


@functools.cache
def _primitives(name: str) -> _Primitives:
    return _Primitives(Forward(name), Tangent(name), _Backward(name))


@contextlib.contextmanager
def _with_default_promotion() -> Iterator[None]:
    """The user's strictness is meant for the user's code, and not for a kernel's."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _output_labels(op: FusedOp) -> tuple[Labels, ...]:
    return (*op.result_labels, *(residual.labels for residual in op.residuals))


def _batched(op: FusedOp, operands: Arrays, shared: set[int], size: int) -> FusedOp:
    """The op with one more axis, in front of all its arrays but the `shared` operands."""
    assert op.labels is not None
    label = ("vmap", len(op.sizes))
    axes = tuple(None if i in shared else 0 for i in range(len(operands)))
    mapped = jax.vmap(compat.as_function(op.reference), axes, axis_size=size)
    return dataclasses.replace(
        op,
        reference=jax.make_jaxpr(mapped)(*map(jax.typeof, operands)),
        labels=tuple(own if i in shared else (label, *own) for i, own in enumerate(op.labels)),
        residuals=tuple(Residual((label, *a), (size, *n), dtype) for a, n, dtype in op.residuals),
        flops=op.flops * size,
    )


def _actual_target(op: FusedOp, ctx: Any, on_gpu: bool) -> Target:
    planned = planned_target(op)
    traced = sharding.mesh_of_types(ctx.avals_in)
    mesh = lowering.mesh_being_lowered_for(ctx, traced)
    # A program that was planned for one chip has to run on the one that is here.
    present = devices.cuda_capabilities() if planned.capabilities else ()
    chips = planned.capabilities.union(present) if on_gpu or op.interpret else frozenset()
    is_guess = mesh.size != traced.size and len(set(lowering.prime_factors(mesh.size))) > 1
    return Target(chips, mesh, lowering.is_exporting(ctx), is_guess)


@functools.cache
def _interpreter_effects() -> Any:
    def call_host() -> None:
        io_callback(lambda: None, None, ordered=True)
        io_callback(lambda: None, None, ordered=False)

    return jax.make_jaxpr(call_host)().effects
