"""Running a GPU kernel where it can run, and equivalent JAX code everywhere else.

Tracing cannot tell which: a traced function may yet be batched, differentiated, run on the CPU
or partitioned over devices. So the pair becomes one primitive, whose transformation rules use
the JAX code and whose lowering rule, which knows the platform and the devices, makes the choice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from ..compat import HAS_MOSAIC_KERNELS

T = TypeVar("T")


def gpus_run_kernels() -> bool:
    """Whether this JAX has Mosaic GPU kernels, and this machine's GPUs are Hopper or newer."""
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError:
        return False
    return HAS_MOSAIC_KERNELS and all(float(gpu.compute_capability) >= 9 for gpu in gpus)


def is_sharded(x: Any) -> bool:
    """Whether the type of `x` shows it split over devices, as it does on an explicit mesh."""
    sharding = jax.typeof(x).sharding
    return bool(sharding.shard_shape(x.shape) != x.shape)


def _mesh_of(args: Any) -> Any:
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def has_automatic_axes(args: Any) -> bool:
    """Whether `args` are on a mesh where the compiler alone knows how they are split."""
    mesh = _mesh_of(args)
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def on_each_device(fn: Callable[..., T], *args: Any) -> T:
    """Calls `fn` on each device's own copy of `args`, which must be replicated."""
    mesh = _mesh_of(args)
    axes = frozenset(mesh.axis_names) - frozenset(mesh.manual_axes)
    if not axes or mesh.size == 1:
        return fn(*args)
    result: T = jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes)(
        *args
    )
    return result


def kernel_or_reference(kernel: Callable[..., T], reference: Callable[..., T], *args: Any) -> T:
    """`kernel(*args)` if the program turns out to allow it, else `reference(*args)`."""
    return _bind(kernel, reference, args, strict=False)


def kernel_only(kernel: Callable[..., T], reference: Callable[..., T], *args: Any) -> T:
    """`kernel(*args)` or an error. `reference` gives only the types of the results.

    On a machine with no accelerator, `kernel(*args, interpret=True)` stands in on the CPU.
    """

    def compiled(*args: Any) -> T:
        return _bind(kernel, reference, args, strict=True)

    def interpreted(*args: Any) -> T:
        return jax.tree.map(  # type: ignore[no-any-return]
            _vary_like, kernel(*args, interpret=True), jax.eval_shape(reference, *args)
        )

    # The interpreter's host callbacks slow down any program traced with them, even on a GPU.
    if jax.default_backend() != "cpu":
        return compiled(*args)
    return lax.platform_dependent(*args, cuda=compiled, default=interpreted)


def _vary_like(x: jax.Array, like: Any) -> jax.Array:
    missing = jax.typeof(like).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    varied: jax.Array = lax.pcast(x, tuple(missing), to="varying")
    return varied


def _bind(kernel: Callable[..., T], reference: Callable[..., T], args: Any, strict: bool) -> T:
    flat_args, in_tree = jax.tree.flatten(args)
    jaxpr, shapes = jax.make_jaxpr(reference, return_shape=True)(*args)

    def flat_kernel(*flat_args: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(kernel(*in_tree.unflatten(flat_args)))

    results = _kernel_p.bind(*flat_args, kernel=flat_kernel, reference=jaxpr, strict=strict)
    result: T = jax.tree.structure(shapes).unflatten(results)
    return result


def _fall_back(where: str, reference: core.ClosedJaxpr, strict: bool) -> Callable[..., Any]:
    if strict:
        raise ValueError(
            f"implementation='pallas' cannot run {where}. Use 'auto', which takes the XLA "
            "version there."
        )
    return core.jaxpr_as_fun(reference)  # type: ignore[no-any-return]


def _impl(*args: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_kernel_p.bind, **params))(*args)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, kernel: Any, **params: Any) -> Any:
    fn = _fall_back("under differentiation", **params)
    return jax.jvp(fn, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(args: Sequence[Any], dims: Sequence[Any], *, kernel: Any, **params: Any) -> Any:
    results = jax.vmap(_fall_back("under vmap", **params), in_axes=tuple(dims))(*args)
    return results, [0] * len(results)


def _lower(ctx: mlir.LoweringRuleContext, *args: Any, kernel: Any, **params: Any) -> Any:
    return mlir.lower_fun(_fall_back("off an NVIDIA GPU on this machine", **params))(ctx, *args)


def _lower_cuda(ctx: mlir.LoweringRuleContext, *args: Any, kernel: Any, **params: Any) -> Any:
    if _is_partitioned(ctx.module_context.axis_context):
        kernel = _fall_back("in a program that XLA partitions, with no mesh in sight", **params)
    return mlir.lower_fun(kernel)(ctx, *args)


def _is_partitioned(context: Any) -> bool:
    """Whether XLA has yet to split this code over devices. It would gather a kernel's operands."""
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return any(size > 1 and axis not in context.manual_axes for axis, size in sizes)
    return bool(context.num_devices > 1)


_kernel_p = core.Primitive("amptool_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_impl)
_kernel_p.def_abstract_eval(lambda *args, reference, **params: reference.out_avals)
ad.primitive_jvps[_kernel_p] = _jvp
batching.primitive_batchers[_kernel_p] = _batch
mlir.register_lowering(_kernel_p, _lower)
mlir.register_lowering(_kernel_p, _lower_cuda, platform="cuda")
