"""Computes formulas over a matrix, in as few launches of the kernel as their sums allow.

A sum over the rows needs every block, so what reads it waits for the next launch. A layer norm
takes one launch, and a batch norm two. XLA does all that is no larger than a row or a column.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..formula import F32, I32, Formula, evaluate
from ..sharding import Axes
from .formulas import (
    COLUMNS,
    GROUP_SUM,
    MATRIX,
    MAX,
    ROWS,
    SHIFT,
    SUM,
    extent_of,
    reduces,
    steps_of,
)
from .tiling import LARGEST_FLOAT, WIDEST_TILE, Launch, tiling_for

Output = tuple[Formula, Any]  # With its dtype.


@dataclasses.dataclass
class Stages:
    """One device's part of a matrix.

    Attributes:
        known: The formulas that have arrays. Each has two axes, of size 1 outside its extent.
        splits: The mesh axes that the rows and the columns are split over.
        spare: An operand that nothing reads afterwards, so that a result may take its memory.
        examples: How many matrices a `vmap` around this stands for.
    """

    shape: tuple[int, int]
    known: dict[Formula, Any]
    splits: Mapping[str, Axes] = dataclasses.field(default_factory=dict)
    interpret: bool = False
    spare: Formula | None = None
    examples: int = 1

    def compute(self, wanted: Sequence[Output]) -> list[Any]:
        made: dict[Output, Any] = {}
        while (launch := self._next_launch(wanted)) and (tiling := tiling_for(launch)):
            from .tiles import run  # Mosaic GPU is slow to import.

            inputs = [self._in_xla(x, widen=False) for x in launch.inputs]
            arrays, sums = run(launch, tiling, inputs, self.interpret)
            made.update(zip(launch.outputs, arrays, strict=True))
            # Later launches read the widest copy.
            self.known |= {y[0]: made[y] for y in sorted(made, key=lambda y: y[1].itemsize)}
            for x, parts in zip(launch.sums, sums, strict=True):
                total = self._summed(parts, ROWS)
                self.known[x] = total if COLUMNS in extent_of(x) else total[:, :1]
        return [made[y] if y in made else self._in_xla(y[0]).astype(y[1]) for y in wanted]

    def _next_launch(self, wanted: Sequence[Output]) -> Launch | None:
        steps = steps_of((y for y, _ in wanted), self.known)
        # What needs a pass over the matrix, and what must wait for a launch before its own.
        heavy, waiting = set[Formula](), set[Formula]()
        for x in steps:
            if MATRIX in map(extent_of, (x, *x.args)) or not heavy.isdisjoint(x.args):
                heavy.add(x)
            if any(a in waiting or (a in heavy and reduces(a, ROWS)) for a in x.args):
                waiting.add(x)
        ready = [x for x in steps if x in heavy and x not in waiting]
        sums = [x for x in ready if reduces(x, ROWS)]
        outputs = [y for y in dict.fromkeys(wanted) if y[0] in ready and ROWS in extent_of(y[0])]
        in_rows = [x for x in ready if reduces(x, COLUMNS)]
        if in_rows and self.splits.get(COLUMNS):
            return None  # Only for the gradient of a factor on each row, which XLA then computes.
        if sums and in_rows and self.shape[1] > WIDEST_TILE:
            # A block that walks along a wide row has no registers for the sums of its columns.
            sums, outputs = [], list(dict.fromkeys([*outputs, *((x, F32) for x in in_rows)]))
        if not (sums or outputs):
            return None
        light = {x for step in steps for x in step.args if x not in heavy and x.op != "position"}
        inside = steps_of([*(y for y, _ in outputs), *sums], light)
        inputs = tuple(dict.fromkeys(a for x in inside for a in x.args if a in light and a.leaves))
        spare = self.spare if self.spare in inputs else None
        return Launch(self.shape, inputs, tuple(outputs), tuple(sums), spare, self.examples)

    def _in_xla(self, x: Formula, widen: bool = True) -> Any:
        if x in self.known and not widen:
            return self.known[x]
        parts = (a for step in steps_of([x], self.known) for a in step.args)
        values = {a: self.known[a].astype(a.dtype) for a in (x, *parts) if a in self.known}

        def read(x: Formula) -> Any:
            if x.op == "position":
                return lax.broadcasted_iota(I32, (1, self.shape[1]), 1)
            return self._reduced(x, jnp.atleast_2d(evaluate(x.args[0], values, read)))

        return jnp.atleast_2d(evaluate(x, values, read))

    def _reduced(self, x: Formula, values: Any) -> Any:
        if x.op == SUM:
            return self._summed(values, x.param)
        if x.op == GROUP_SUM:
            return values.reshape(1, -1, x.param).sum(2).repeat(x.param, 1)
        largest = values.max(1, keepdims=True)
        if x.op == MAX:
            return largest
        shift = jnp.clip(largest, -LARGEST_FLOAT, LARGEST_FLOAT)
        return shift if x.op == SHIFT else jnp.exp(values - shift).sum(1, keepdims=True)

    def _summed(self, values: Any, axis: str) -> Any:
        return lax.psum(values.sum(int(axis == COLUMNS), keepdims=True), self.splits.get(axis, ()))
