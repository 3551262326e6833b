"""A matmul whose epilogue evaluates formulas on each tile, before the tile leaves the registers.

Each block stays on its multiprocessor, and has three warpgroups. One loads the operands. The other
two take the tiles in turn, so that one multiplies while the other is in its epilogue.

Where tiles do not divide an axis, the last one steps back to end with it. It writes again what its
neighbour wrote, and leaves that part out of sums.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ... import devices
from .. import mosaic
from ..formula import F32, Formula, evaluate
from .shapes import HEIGHT, STEP, Shape

WORKERS = 2  # The warpgroups that multiply. The next one loads.
BUFFERS = 4  # For each worker's epilogue, of one square each.
_OPERAND_BYTES = 160 * 1024  # What those buffers leave of a block's shared memory.
_BAND = 3072  # Tiles go down this many columns together, whose weights then stay in the cache.
_SIDE = mosaic.ROWS


def run(
    x: Any,
    weights: Any,
    transposed: bool,
    product: Formula,
    given: Mapping[Formula, Any],
    outputs: Sequence[Formula],
    summed: Sequence[Formula],
    interpret: bool,
) -> tuple[list[Any], list[Any]]:
    """The 16-bit matrix of each output, and the float32 sum over the rows of those in `summed`.

    Args:
        x, weights: Two matrices. The weights have their columns first if they are `transposed`.
        product: The leaf that stands for their product.
        given: For each other leaf, a matrix like the product, or a vector: a row, or one number.
    """
    shape = Shape(*x.shape, weights.shape[not transposed])
    matrices = tuple(leaf for leaf in given if given[leaf].ndim == 2)
    width = shape.tile_width(reads_matrix=bool(matrices))
    job = _Job(shape, width, transposed, product, matrices, tuple(outputs), tuple(summed))

    def matmul_with_epilogue(*refs: Any, **scratch: Any) -> None:
        rest = iter(refs[2:])
        named = (dict(zip(keys, rest, strict=False)) for keys in (given, outputs, summed))
        block = _Block(job, *refs[:2], *named, **scratch)
        worker = lax.axis_index("warpgroup")
        pl.when(worker == WORKERS)(functools.partial(block.load_operands, interpret))
        pl.when(worker < WORKERS)(functools.partial(block.work, worker, interpret))

    types = [jax.ShapeDtypeStruct((shape.rows, shape.columns), x.dtype)] * len(outputs)
    types += [jax.ShapeDtypeStruct((job.grid[0], shape.columns), F32)] * len(summed)
    options: Any = {"approximate": True, "warpgroups": WORKERS + 1, "reduction_bytes": 0}
    with jax.enable_x64(False):  # Python's integers must be int32, as a block's index is.
        scratch = job.scratch(x.dtype)
        call = mosaic.launch(
            matmul_with_epilogue, job.blocks, types, interpret, scratch=scratch, **options
        )
        results = call(x, weights, *given.values())
    return list(results[: len(outputs)]), [parts.sum(0) for parts in results[len(outputs) :]]


@dataclasses.dataclass(frozen=True)
class _Job:
    """What is known before the launch. An epilogue takes its tile one square at a time."""

    shape: Shape
    width: int
    transposed: bool
    product: Formula
    matrices: tuple[Formula, ...]
    outputs: tuple[Formula, ...]
    summed: tuple[Formula, ...]

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.shape.rows // HEIGHT), -(-self.shape.columns // self.width)

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def blocks(self) -> int:
        return min(devices.multiprocessors(), self.tiles)

    @property
    def stages(self) -> int:
        """How many steps' operands are in shared memory at once."""
        return _OPERAND_BYTES // (2 * STEP * (HEIGHT + self.width))

    @property
    def slots(self) -> int:
        """How many squares a worker has buffers for. Outputs take the buffers of inputs."""
        return BUFFERS // max(len(self.matrices), len(self.outputs))

    @property
    def squares(self) -> list[tuple[int, int]]:
        return [(i, j) for j in range(0, self.width, _SIDE) for i in range(0, HEIGHT, _SIDE)]

    def scratch(self, dtype: Any) -> dict[str, Any]:
        weights = (self.width, STEP) if self.transposed else (STEP, self.width)
        inputs = max(len(self.matrices), 1)
        return {
            "x_stages": mosaic.matmul_buffer((self.stages, HEIGHT, STEP), dtype),
            "weight_stages": mosaic.matmul_buffer((self.stages, *weights), dtype),
            "buffers": mosaic.matmul_buffer((WORKERS * BUFFERS, *mosaic.SQUARE), dtype),
            # A warpgroup has to see every phase of a barrier, so each worker has its own.
            "filled": plgpu.Barrier(num_arrivals=2, num_barriers=WORKERS * self.stages),
            "emptied": plgpu.Barrier(num_barriers=self.stages),
            "turns": plgpu.Barrier(num_barriers=WORKERS),
            "fetched": plgpu.Barrier(num_arrivals=inputs, num_barriers=WORKERS * self.slots),
        }


@dataclasses.dataclass
class _Block:
    """One block's refs. It numbers its own tiles from 0, and the steps of their sums likewise."""

    job: _Job
    x: Any
    weights: Any
    reads: dict[Formula, Any]
    writes: dict[Formula, Any]
    sums: dict[Formula, Any]
    x_stages: Any
    weight_stages: Any
    buffers: Any
    filled: Any
    emptied: Any
    turns: Any
    fetched: Any

    def __post_init__(self) -> None:
        self.index, self.steps = lax.axis_index("block"), self.job.shape.depth // STEP
        self.tiles = lax.div(self.job.tiles - self.index + (self.job.blocks - 1), self.job.blocks)

    def load_operands(self, interpret: bool) -> None:
        job = self.job
        if not interpret:
            plgpu.set_max_registers(24, action="decrease")

        @pl.loop(0, self.tiles)
        def _(tile: Any) -> None:
            _, row, column = self._corner(tile)
            rows, columns = pl.ds(row, HEIGHT), pl.ds(column, job.width)

            @pl.loop(0, self.steps)
            def _(k: Any) -> None:
                step, depth = tile * self.steps + k, pl.ds(k * STEP, STEP)
                stage = lax.rem(step, job.stages)
                pl.when(step >= job.stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
                filled = self.filled.at[lax.rem(tile, WORKERS) * job.stages + stage]
                weights = self.weights.at[(columns, depth) if job.transposed else (depth, columns)]
                plgpu.copy_gmem_to_smem(self.x.at[rows, depth], self.x_stages.at[stage], filled)
                plgpu.copy_gmem_to_smem(weights, self.weight_stages.at[stage], filled)

        # A kernel must not end with an arrival that nobody has waited for.
        used = lax.min(self.tiles * self.steps, job.stages)
        pl.loop(0, used)(lambda stage: plgpu.barrier_wait(self.emptied.at[stage]))

    def work(self, worker: Any, interpret: bool) -> None:
        if not interpret:
            plgpu.set_max_registers(240, action="increase")

        @pl.loop(0, lax.div(self.tiles - worker + (WORKERS - 1), WORKERS))
        def _(i: Any) -> None:
            tile = i * WORKERS + worker
            epilogue = _Epilogue(self, worker, *self._corner(tile))
            epilogue.prepare()
            multiply = functools.partial(self._multiply, worker, tile)
            epilogue.finish(mosaic.with_accumulator((HEIGHT, self.job.width), multiply))

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def _multiply(self, worker: Any, tile: Any, total: Any) -> Any:
        def stage_of(k: Any) -> Any:
            return lax.rem(tile * self.steps + k, self.job.stages)

        pl.when(tile > 0)(lambda: plgpu.barrier_wait(self.turns.at[worker]))

        @pl.loop(0, self.steps)
        def _(k: Any) -> None:
            plgpu.barrier_wait(self.filled.at[worker * self.job.stages + stage_of(k)])
            x, weights = self.x_stages.at[stage_of(k)], self.weight_stages.at[stage_of(k)]
            plgpu.wgmma(total, x, weights.transpose((1, 0)) if self.job.transposed else weights)
            plgpu.wgmma_wait(1)
            pl.when(k > 0)(lambda: plgpu.barrier_arrive(self.emptied.at[stage_of(k - 1)]))

        pl.when(tile + 1 < self.tiles)(lambda: plgpu.barrier_arrive(self.turns.at[1 - worker]))
        product = total[...]
        plgpu.barrier_arrive(self.emptied.at[stage_of(self.steps - 1)])
        return product

    def _corner(self, tile: Any) -> tuple[Any, Any, Any]:
        """Which row of tiles a tile is in, and its first row and column."""
        job, (rows, _, columns) = self.job, self.job.shape
        band = min(_BAND // job.width, job.grid[1])
        i, j = plgpu.planar_snake(tile * job.blocks + self.index, job.grid, 1, band)
        return i, lax.min(i * HEIGHT, rows - HEIGHT), lax.min(j * job.width, columns - job.width)


@dataclasses.dataclass
class _Epilogue:
    """One tile's way out. Its squares are numbered down each column in turn."""

    block: _Block
    worker: Any
    tile_row: Any
    row: Any
    column: Any

    def prepare(self) -> None:
        """Starts to load the first squares of the inputs."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for square in range(self.block.job.slots):
            self._fetch(square)

    def finish(self, product: Any) -> None:
        block, job = self.block, self.block.job
        vectors = {leaf: ref for leaf, ref in block.reads.items() if leaf not in job.matrices}
        for square, (i, j) in enumerate(job.squares):
            columns = pl.ds(self.column + j, _SIDE)
            if i == 0:
                shared = {
                    leaf: ref[0] if ref.shape == (1,) else mosaic.spread(ref.at[columns], 1)
                    for leaf, ref in vectors.items()
                }
                totals = dict.fromkeys(job.summed, 0.0)
            values = {job.product: product[i : i + _SIDE, j : j + _SIDE], **shared}
            values = {leaf: x.astype(F32) for leaf, x in (values | self._inputs(square)).items()}
            self._store(square, [evaluate(y, values, values.__getitem__) for y in job.outputs])
            for y in job.summed:
                totals[y] += self._sum(square, job.outputs.index(y))
                if i + _SIDE == HEIGHT:
                    mosaic.store_plainly(block.sums[y].at[self.tile_row, columns], totals[y])

    def _fetch(self, square: int) -> None:
        for n, leaf in enumerate(self.block.job.matrices):
            source = self._part(self.block.reads[leaf], square)
            plgpu.copy_gmem_to_smem(source, self._buffer(square, n), self._barrier(square))

    def _inputs(self, square: int) -> dict[Formula, Any]:
        matrices = self.block.job.matrices
        if matrices:
            plgpu.barrier_wait(self._barrier(square))
        return {leaf: mosaic.read(self._buffer(square, n)) for n, leaf in enumerate(matrices)}

    def _store(self, square: int, results: Sequence[Any]) -> None:
        job = self.block.job
        if not job.matrices:
            plgpu.wait_smem_to_gmem(job.slots - 1, wait_read_only=True)
        elif 0 < square <= len(job.squares) - job.slots:  # The last square's slot is free by now.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self._fetch(square - 1 + job.slots)
        buffers = [self._buffer(square, n) for n in range(len(results))]
        for buffer, result in zip(buffers, results, strict=True):
            buffer[...] = result.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, ref in zip(buffers, self.block.writes.values(), strict=True):
            target = self._part(ref, square)
            plgpu.copy_smem_to_gmem(buffer, target, commit_group=buffer is buffers[-1])

    def _sum(self, square: int, output: int) -> Any:
        """Sums the rows of a stored square. Read transposed, each column lies within one warp."""
        job = self.block.job
        terms = mosaic.read(self._buffer(square, output).transpose((1, 0))).astype(F32)
        if job.shape.rows % HEIGHT:
            first = self.tile_row * HEIGHT - self.row - job.squares[square][0]
            terms = jnp.where(mosaic.iota(1) >= first, terms, 0)
        return terms.sum(1)

    def _part(self, ref: Any, square: int) -> Any:
        i, j = self.block.job.squares[square]
        return ref.at[pl.ds(self.row + i, _SIDE), pl.ds(self.column + j, _SIDE)]

    def _buffer(self, square: int, n: int) -> Any:
        slots = self.block.job.slots
        return self.block.buffers.at[self.worker * BUFFERS + n * slots + square % slots]

    def _barrier(self, square: int) -> Any:
        slots = self.block.job.slots
        return self.block.fetched.at[self.worker * slots + square % slots]
