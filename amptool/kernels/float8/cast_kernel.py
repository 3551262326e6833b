"""Mosaic kernels that read a matrix once, and write it and its transpose in float8.

A stack of matrices is given as one, whose transposes are stacked too. A scale is a vector: one
number for each row of a result, or just one for all.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic

# Larger tiles are no faster, and take longer to compile.
SIDE = mosaic.ROWS
# As many blocks as an H100 runs at once.
_RESIDENT = 132 * 8


def cast(
    x: jax.Array,
    stacked: int,
    scales: Sequence[jax.Array],
    dtype: Any,
    interpret: bool,
    measure: bool = False,
) -> list[jax.Array]:
    """`x / scales[0]` and `(x / scales[1]).T`. `measure` adds each tile's finite maximum."""
    tiles = x.size // SIDE**2

    def float8_cast(x: Any, scales: Any, *refs: Any) -> None:
        # The last rows come first, as the cache may still hold them from the op that made `x`.
        index = tiles - 1 - lax.axis_index("block")
        tile = _cast_tile(index, x, scales, refs[:2], refs[2 + measure :])
        if measure:
            refs[2][index] = jnp.where(tile == tile, jnp.abs(tile), 0).max(1).max(0)

    turned = stacked * x.shape[1], x.shape[0] // stacked
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in (x.shape, turned)]
    types += [jax.ShapeDtypeStruct((tiles,), jnp.float32)] * measure
    scratch = _scratch(x.dtype, dtype)
    return list(mosaic.launch(float8_cast, tiles, types, interpret, scratch=scratch)(x, scales))


def recast(
    x: jax.Array, used: jax.Array, scale: jax.Array, results: Sequence[jax.Array], interpret: bool
) -> list[jax.Array]:
    """Writes `cast`'s results again, in place, if the scale that it `used` was not `scale`."""
    tiles = x.size // SIDE**2
    blocks = min(tiles, _RESIDENT)

    def float8_recast(x: Any, used: Any, scale: Any, targets: Any, *scratch: Any) -> None:
        block = lax.axis_index("block")
        steps = lax.div(tiles - block + (blocks - 1), blocks)

        @pl.loop(0, jnp.where(used[0] == scale[0], 0, steps))
        def _(i: Any) -> None:
            _cast_tile(i * blocks + block, x, (scale, scale), targets, scratch)

    scratch = _scratch(x.dtype, results[0].dtype)
    run = mosaic.launch(float8_recast, blocks, (), interpret, scratch=scratch)
    return list(mosaic.in_place(lambda refs: run(x, used, scale, refs), results, interpret)[0])


def _cast_tile(index: Any, x: Any, scales: Any, targets: Any, scratch: Any) -> Any:
    """Writes one tile to both targets. Gives it in float32, with NaN for an infinity."""
    source, straight, turned, arrived = scratch
    height, width = targets[1].shape[1] // SIDE, x.shape[1] // SIDE
    matrix, i, j = mosaic.unravel(index, (x.shape[0] // (height * SIDE), height, width))
    (rows, columns), (turned_rows, turned_columns) = spans = [
        [pl.ds(n * SIDE, SIDE) for n in place]
        for place in ((matrix * height + i, j), (matrix * width + j, i))
    ]
    plgpu.copy_gmem_to_smem(x.at[rows, columns], source, arrived)
    plgpu.barrier_wait(arrived)
    tile = mosaic.read(source).astype(jnp.float32)
    tile += 0 * tile  # The cast would saturate an infinity.

    def scaled(axis: int) -> Any:
        if (scale := scales[axis]).shape == (1,):
            return tile * (1 / scale[0])
        return tile * mosaic.broadcast(1 / mosaic.load(scale.at[spans[axis][0]], axis), axis)

    straight[...] = scaled(0).astype(straight.dtype)
    paired_by_rows = mosaic.laid_out(scaled(1), plgpu.Layout.WGMMA_TRANSPOSED)
    turned.transpose((1, 0))[...] = paired_by_rows.astype(turned.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(straight, targets[0].at[rows, columns])
    plgpu.copy_smem_to_gmem(turned, targets[1].at[turned_rows, turned_columns])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    return tile


def _scratch(source: Any, target: Any) -> list[Any]:
    def buffer(dtype: Any) -> Any:
        size = jnp.dtype(dtype).itemsize
        swizzle = min(128, SIDE * size)
        transforms = plgpu.TilingTransform((8, swizzle // size)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract, unused-ignore]
        return plgpu.SMEM(mosaic.SQUARE, dtype, transforms=transforms)

    return [buffer(source), buffer(target), buffer(target), plgpu.Barrier()]
