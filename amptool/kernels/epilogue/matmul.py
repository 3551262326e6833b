"""A matmul that evaluates formulas on each tile of its result, while that is in registers.

Each block stays on its multiprocessor, and has three warpgroups. One loads the operands. The other
two take the tiles in turn, so that one multiplies while the other is in its epilogue.

Where tiles do not divide an axis, the last one steps back to end with it. It writes again what its
neighbour wrote, and leaves that part out of sums.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..formula import BOOL, F32, I32
from ..rows.formulas import COLUMNS, ROWS, SUM
from .job import BUFFERS, HEIGHT, STEP, WORKERS, Job
from .squares import Corner, Epilogue, Memory

Arrays = list[Any]


def run(job: Job, x: Any, weights: Any, inputs: Arrays, interpret: bool) -> tuple[Arrays, Arrays]:
    """The job's outputs, and its reductions. An input that is no matrix has one axis."""
    types = [jax.ShapeDtypeStruct((job.shape.rows, job.shape.columns), x.dtype)] * len(job.outputs)
    arrays = _launch(job, [x, weights, *inputs], types, interpret)
    return arrays[: len(types)], _reduced(job, arrays[len(types) :])


def run_if(
    wanted: Any, outputs: Arrays, job: Job, x: Any, weights: Any, inputs: Arrays, interpret: bool
) -> tuple[Arrays, Arrays]:
    """`run` over earlier outputs. Unless it is `wanted`, they stay, and the reductions are junk.

    Unlike a `cond`, this does not make the host wait for the device.
    """
    flag = wanted.astype(I32).reshape(1)

    def overwrite(refs: Arrays) -> Arrays:
        return _launch(job, [flag, x, weights, *inputs, *refs], [], interpret, has_flag=True)

    outputs, parts = mosaic.in_place(overwrite, outputs, interpret)
    return outputs, _reduced(job, parts)


def _reduced(job: Job, parts: Arrays) -> Arrays:
    pairs = zip(job.reductions, parts, strict=True)
    return [each.sum(0) if y.op == SUM else each.max(0) for y, each in pairs]


def _launch(
    job: Job, arrays: Arrays, types: Sequence[Any], interpret: bool, has_flag: bool = False
) -> Arrays:
    """Arrays of the `types`, then each tile's part of each reduction."""

    def matmul_with_epilogue(*refs: Any, buffers: Any, fetched: Any, **scratch: Any) -> None:
        x, weights, *others = refs[has_flag:]
        rest, groups = iter(others), (job.inputs, job.outputs, job.reductions)
        inputs, outputs, reductions = ({key: next(rest) for key in keys} for keys in groups)
        memory = Memory(inputs, outputs, reductions, buffers, fetched)
        tiles = lax.div(down * across - lax.axis_index("block") + (job.clusters - 1), job.clusters)
        block = _Block(job, tiles * refs[0][0] if has_flag else tiles, x, weights, **scratch)
        worker = lax.axis_index("warpgroup")
        pl.when(worker == WORKERS)(functools.partial(block.load_operands, interpret))
        pl.when(worker < WORKERS)(functools.partial(block.work, worker, memory, interpret))

    (rows, _, columns), (down, across) = job.shape, job.grid
    shapes = {ROWS: (down * job.sharers, columns), COLUMNS: (across, rows)}
    types = [*types, *(jax.ShapeDtypeStruct(shapes[y.param], F32) for y in job.reductions)]
    options: Any = {"approximate": True, "warpgroups": WORKERS + 1, "reduction_bytes": 0}
    options |= {"cluster": job.sharers, "scratch": _scratch(job, arrays[has_flag].dtype)}
    with jax.enable_x64(False):  # Python's integers must be int32, as a block's index is.
        call = mosaic.launch(matmul_with_epilogue, job.clusters, types, interpret, **options)
        return list(call(*(x.astype(I32) if x.dtype == BOOL else x for x in arrays)))


def _scratch(job: Job, dtype: Any) -> dict[str, Any]:
    weights = (job.width, STEP) if job.transposed else (STEP, job.width)
    fetches = max(len(job.matrices), 1)
    return {
        "x_stages": mosaic.matmul_buffer((job.stages, HEIGHT, STEP), dtype),
        "weight_stages": mosaic.matmul_buffer((job.stages, *weights), dtype),
        "buffers": mosaic.matmul_buffer((WORKERS * BUFFERS, *mosaic.SQUARE), dtype),
        # A warpgroup has to see every phase of a barrier, so each worker has its own.
        "filled": plgpu.Barrier(num_arrivals=2, num_barriers=WORKERS * job.stages),
        "emptied": plgpu.ClusterBarrier(collective_axes=("cluster",), num_barriers=job.stages)
        if job.sharers > 1
        else plgpu.Barrier(num_barriers=job.stages),
        "turns": plgpu.Barrier(num_barriers=WORKERS),
        "fetched": plgpu.Barrier(num_arrivals=fetches, num_barriers=WORKERS * job.slots),
    }


@dataclasses.dataclass(frozen=True)
class _Block:
    """One block's matmuls. It numbers its own `tiles` from 0, and their steps likewise."""

    job: Job
    tiles: Any
    x: Any
    weights: Any
    x_stages: Any
    weight_stages: Any
    filled: Any
    emptied: Any
    turns: Any

    @property
    def steps(self) -> int:
        return self.job.shape.depth // STEP

    def load_operands(self, interpret: bool) -> None:
        job, shared = self.job, "cluster" if self.job.sharers > 1 else None
        if not interpret:
            plgpu.set_max_registers(24, action="decrease")

        @pl.loop(0, self.tiles)
        def _(tile: Any) -> None:
            corner = self._corner(tile)
            rows, columns = pl.ds(corner.row, HEIGHT), pl.ds(corner.column, job.width)

            @pl.loop(0, self.steps)
            def _(k: Any) -> None:
                step, depth = tile * self.steps + k, pl.ds(k * STEP, STEP)
                stage = lax.rem(step, job.stages)
                pl.when(step >= job.stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
                filled = self.filled.at[lax.rem(tile, WORKERS) * job.stages + stage]
                weights = self.weights.at[(columns, depth) if job.transposed else (depth, columns)]
                plgpu.copy_gmem_to_smem(self.x.at[rows, depth], self.x_stages.at[stage], filled)
                plgpu.copy_gmem_to_smem(
                    weights, self.weight_stages.at[stage], filled, collective_axes=shared
                )

        # A block must not end while another may still arrive at its barriers.
        used = lax.min(self.tiles * self.steps, job.stages)
        pl.loop(0, used)(lambda stage: plgpu.barrier_wait(self.emptied.at[stage]))

    def work(self, worker: Any, memory: Memory, interpret: bool) -> None:
        if not interpret:
            plgpu.set_max_registers(240, action="increase")

        @pl.loop(0, lax.div(self.tiles - worker + (WORKERS - 1), WORKERS))
        def _(i: Any) -> None:
            tile = i * WORKERS + worker
            epilogue = Epilogue(self.job, memory, worker, self._corner(tile))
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

    def _corner(self, tile: Any) -> Corner:
        job, (rows, _, columns) = self.job, self.job.shape
        index = tile * job.clusters + lax.axis_index("block")
        i, j = plgpu.planar_snake(index, job.grid, 1, job.band)
        i = i * job.sharers + lax.axis_index("cluster") if job.sharers > 1 else i
        row = lax.min(i * HEIGHT, rows - HEIGHT)
        return Corner(i, j, row, lax.min(j * job.width, columns - job.width))
