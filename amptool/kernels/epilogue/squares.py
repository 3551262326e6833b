"""A tile's epilogue. It takes one square at a time, down each column of squares in turn."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import mosaic
from ..formula import BOOL, F32, Formula, evaluate, position
from ..rows.formulas import COLUMNS, ROWS, SUM, extent_of
from .job import BUFFERS, HEIGHT, SIDE, Job

Values = dict[Formula, Any]


class Memory(NamedTuple):
    """The refs of a job's inputs, outputs and reductions, and a block's buffers with barriers."""

    inputs: Values
    outputs: Values
    reductions: Values
    buffers: Any
    fetched: Any


class Corner(NamedTuple):
    """A tile's place in the grid of tiles, and its first row and column."""

    down: Any
    across: Any
    row: Any
    column: Any


@dataclasses.dataclass
class Epilogue:
    job: Job
    memory: Memory
    worker: Any
    corner: Corner

    def prepare(self) -> None:
        """Starts the loads that can overlap the matmul."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for square in range(self.job.slots):
            self._fetch(square)
        self._numbers = {x: ref[0] for x, ref in self._inputs_along()}
        self._by_row = {
            i: {x: mosaic.load(ref.at[self._rows(i)], 0) for x, ref in self._inputs_along(ROWS)}
            for i in range(0, HEIGHT, SIDE)
        }

    def finish(self, product: Any) -> None:
        job, parts = self.job, collections.defaultdict(list)
        for square, (i, j) in enumerate(job.squares):
            if i == 0:
                shared = self._numbers | self._by_column(j)
            values = {x: mosaic.broadcast(vector) for x, vector in self._by_row[i].items()}
            values |= {job.product: product[i : i + SIDE, j : j + SIDE], **shared}
            values = {x: _typed(value, x) for x, value in (values | self._read(square)).items()}
            # These come before the store's barriers, or their terms would wait in registers.
            for y in (y for y in job.reductions if y.param == COLUMNS):
                parts[y, i].append(self._over_columns(y, j, values))
            self._store(square, [evaluate(y, values, values.get) for y in job.outputs])
            for y in (y for y in job.reductions if y.param == ROWS):
                parts[y, j].append(self._over_rows(y, square))
        for (y, start), vectors in parts.items():
            by_column = self.corner.down, self._columns(start)
            place = by_column if y.param == ROWS else (self.corner.across, self._rows(start))
            total = functools.reduce(jnp.add if y.op == SUM else jnp.maximum, vectors)
            mosaic.store_plainly(self.memory.reductions[y].at[place], total)

    def _inputs_along(self, *extent: str) -> list[tuple[Formula, Any]]:
        return [(x, ref) for x, ref in self.memory.inputs.items() if extent_of(x) == set(extent)]

    def _by_column(self, j: int) -> Values:
        columns, vectors = self._columns(j), self._inputs_along(COLUMNS)
        values = {x: mosaic.spread(ref.at[columns], 1) for x, ref in vectors}
        return values | {position(COLUMNS): mosaic.iota(1) + (self.corner.column + j)}

    def _fetch(self, square: int) -> None:
        for n, x in enumerate(self.job.matrices):
            source = self._part(self.memory.inputs[x], square)
            plgpu.copy_gmem_to_smem(source, self._buffer(square, n), self._barrier(square))

    def _read(self, square: int) -> Values:
        if matrices := self.job.matrices:
            plgpu.barrier_wait(self._barrier(square))
        return {x: mosaic.read(self._buffer(square, n)) for n, x in enumerate(matrices)}

    def _store(self, square: int, results: Sequence[Any]) -> None:
        job = self.job
        if not results:
            return
        if not job.matrices:
            plgpu.wait_smem_to_gmem(job.slots - 1, wait_read_only=True)
        elif 0 < square <= len(job.squares) - job.slots:  # The last square's slot is free by now.
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            self._fetch(square - 1 + job.slots)
        buffers = [self._buffer(square, n) for n in range(len(results))]
        for buffer, result in zip(buffers, results, strict=True):
            buffer[...] = result.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, ref in zip(buffers, self.memory.outputs.values(), strict=True):
            target = self._part(ref, square)
            plgpu.copy_smem_to_gmem(buffer, target, commit_group=buffer is buffers[-1])

    def _over_rows(self, y: Formula, square: int) -> Any:
        """Reads a stored square back transposed, so that each column lies within one warp."""
        job, corner = self.job, self.corner
        buffer = self._buffer(square, job.outputs.index(y.args[0]))
        terms = mosaic.read(buffer.transpose((1, 0))).astype(F32)
        if job.shape.rows % (HEIGHT * job.sharers):
            first = corner.down * HEIGHT - corner.row - job.squares[square][0]
            terms = jnp.where(mosaic.iota(1) >= first, terms, 0)
        return terms.sum(1)

    def _over_columns(self, y: Formula, j: int, values: Values) -> Any:
        terms = evaluate(y.args[0], values, values.get)
        if y.op != SUM:
            return terms.max(1)
        is_new = self.corner.column + j >= self.corner.across * self.job.width
        return jnp.where(is_new, terms.sum(1), 0)

    def _rows(self, i: int) -> Any:
        return pl.ds(self.corner.row + i, SIDE)

    def _columns(self, j: int) -> Any:
        return pl.ds(self.corner.column + j, SIDE)

    def _part(self, ref: Any, square: int) -> Any:
        i, j = self.job.squares[square]
        return ref.at[self._rows(i), self._columns(j)]

    def _buffer(self, square: int, n: int) -> Any:
        slots = self.job.slots
        return self.memory.buffers.at[self.worker * BUFFERS + n * slots + square % slots]

    def _barrier(self, square: int) -> Any:
        return self.memory.fetched.at[self.worker * self.job.slots + square % self.job.slots]


def _typed(value: Any, leaf: Formula) -> Any:
    return value != 0 if leaf.dtype == BOOL else value.astype(leaf.dtype)
