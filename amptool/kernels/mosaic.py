"""What amptool's Pallas Mosaic GPU kernels share. Import it late: Mosaic is slow to load.

A tile is 64 rows in the registers of one warpgroup, laid out as Hopper's matmul leaves them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS = 64
SQUARE = ROWS, ROWS
_TILE: Any = plgpu.Layout.WGMMA
_Accumulator: Any = plgpu.ACC  # type: ignore[attr-defined, unused-ignore]


def launch(
    body: Callable[..., None],
    blocks: int,
    out_type: Any,
    interpret: bool = False,
    *,
    scratch: Any = (),
    approximate: bool = False,
    reduction_bytes: int = 2048,
    warpgroups: int | None = None,
    cluster: int = 1,
) -> Any:
    """`body` as a function of arrays, run by `blocks` blocks along the axis "block".

    A block that has several `warpgroups` has them along the axis "warpgroup". With a `cluster`,
    each of the `blocks` stands for that many, along the axis "cluster".
    """
    # Lane semantics lowers some 20 times faster than the default. The automatic barriers must
    # stay on, because the lanes share scalars and reuse shared memory.
    lane = plgpu.LoweringSemantics.Lane
    interpreter = plgpu.InterpretGPUParams  # type: ignore[attr-defined, unused-ignore]
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch,  # type: ignore[call-arg, unused-ignore]
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=("cluster",) if cluster > 1 else (),
        num_threads=warpgroups,
        thread_name="warpgroup" if warpgroups else None,
        compiler_params=plgpu.CompilerParams(
            approx_math=approximate,
            lowering_semantics=lane,
            reduction_scratch_bytes=reduction_bytes,
        ),
        interpret=interpreter() if interpret else None,
    )


def in_place(run: Callable[[Any], Any], arrays: Any, interpret: bool) -> tuple[Any, Any]:
    """Calls `run` with a ref for each array. Gives the arrays as it left them, and its result."""

    def call(arrays: Any) -> tuple[Any, Any]:
        refs = jax.tree.map(jax.new_ref, arrays)
        result = run(refs)
        return jax.tree.map(jax.freeze, refs), result

    if interpret:
        return call(arrays)
    # Outside a call, XLA lets a kernel read a slice of a larger array with no copy. It then forgets
    # that the operand and the result are one buffer, so the result is never written.
    late = jax.Inline.XLA_LATE  # type: ignore[attr-defined, unused-ignore]
    changed: tuple[Any, Any] = jax.jit(call, inline=late)(arrays)  # type: ignore[call-overload, unused-ignore]
    return changed


def unravel(index: Any, shape: Sequence[int]) -> list[Any]:
    """The coordinates of a flat index, the last varying fastest."""
    coordinates = []
    for size in reversed(shape):
        coordinates.append(lax.rem(index, jnp.int32(size)))
        index = lax.div(index, jnp.int32(size))
    return coordinates[::-1]


def matmul_buffer(shape: Sequence[int], dtype: Any) -> Any:
    """Shared memory for a matmul's 16-bit operands, whose width is a multiple of 16."""
    width = next(n for n in (64, 32, 16) if shape[-1] % n == 0)
    transforms = plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(2 * width)  # type: ignore[abstract, unused-ignore]
    return plgpu.SMEM(tuple(shape), dtype, transforms=transforms)


def with_accumulator(shape: tuple[int, int], use: Callable[[Any], Any]) -> Any:
    """Calls `use` with a matmul's float32 sums, which start at zero."""
    return pl.run_scoped(use, _Accumulator(shape, jnp.float32))


def with_products(pairs: Sequence[tuple[Any, Any]], use: Callable[..., Any]) -> Any:
    """Starts `a @ b.T` for each pair of buffers, and gives `use` a function that awaits each.

    Matmuls end in the order in which they start. So the function takes the number of those that
    started later, and may still run.
    """

    def run(*totals: Any) -> Any:
        for total, (a, b) in zip(totals, pairs, strict=True):
            plgpu.wgmma(total, a, b.transpose((1, 0)))
        return use(*(functools.partial(_awaited, total) for total in totals))

    return pl.run_scoped(run, *(_Accumulator(SQUARE, jnp.float32) for _ in pairs))


def _awaited(total: Any, later: int = 0) -> Any:
    return plgpu.wgmma_accumulator_load(total, wait_n=later)


def accumulate(totals: Sequence[Any], *steps: Callable[[], tuple[Any, Any]]) -> Any:
    """`total + tile @ buffer` for each total. A step makes the two while earlier matmuls run."""

    def run(refs: Any) -> None:
        for ref, step in zip(refs, steps, strict=True):
            tile, buffer = step()
            plgpu.wgmma(ref, tile.astype(buffer.dtype), buffer)

    return pl.run_state(run)([_Accumulator.init(total) for total in totals])


def row_layout(across: int, vector: int) -> Any:
    """A layout in which `across` threads share each row, and each holds `vector` neighbours."""
    lanes = min(across, 32)
    tiles = (128 // across, across * vector), (32 // lanes, lanes * vector), (1, vector)
    dims: Any = {"warp_dims": (-6, -5), "lane_dims": (-4, -3), "vector_dim": -1}
    layout = mgpu.TiledLayout(plgpu.Tiling(tiles), **dims, _check_canonical=False).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)


def laid_out(x: Any, layout: Any) -> Any:
    return plgpu.layout_cast(x, layout)


def load_as(ref: Any, layout: Any) -> Any:
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def store_plainly(ref: Any, x: Any) -> None:
    if hasattr(plgpu, "store"):  # From 0.12 on, an assignment refuses narrow or wide vectors.
        plgpu.store(ref, x, optimized=False)
    else:
        ref[...] = x


def iota_as(shape: Sequence[int], axis: int, layout: Any) -> Any:
    return plgpu.broadcasted_iota(jnp.int32, tuple(shape), axis, layout=layout)


def read(buffer: Any) -> Any:
    return plgpu.load(buffer, layout=_TILE)  # type: ignore[call-arg, unused-ignore]


def store(tile: Any, staging: Any, target: Any) -> None:
    """Writes a tile out, through a buffer of its shape if that has the target's dtype."""
    if staging.dtype != target.dtype:
        target[...] = tile.astype(target.dtype)
        return
    staging[...] = tile.astype(staging.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(staging, target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def load(ref: Any, axis: int | None = None) -> Any:
    """A tile from plain memory, or a vector that lies along one axis of a tile."""
    return load_as(ref, _TILE if axis is None else _TILE.reduce(1 - axis))


def broadcast(vector: Any, axis: int = 0, width: int = ROWS) -> Any:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (ROWS, width), (axis,)), _TILE)


def spread(ref: Any, axis: int) -> Any:
    """A vector from plain memory, repeated to fill a tile."""
    return broadcast(load(ref, axis), axis)


def full(value: Any, width: int = ROWS) -> Any:
    return plgpu.layout_cast(jnp.full((ROWS, width), value), _TILE)


def for_each_row(value: Any) -> Any:
    return plgpu.layout_cast(jnp.full((ROWS,), value), _TILE.reduce(1))


def iota(axis: int) -> Any:
    return plgpu.broadcasted_iota(jnp.int32, SQUARE, axis, layout=_TILE)


def positions(start: Any, axis: int) -> Any:
    """`iota` from `start`, for use in a loop."""
    vector = plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=_TILE.reduce(1 - axis)) + start
    # Without the barrier, the compiler hoists whole tiles out of the loop, and fills the registers.
    return broadcast(lax.optimization_barrier(vector), axis)
