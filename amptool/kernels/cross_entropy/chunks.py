"""The loop over chunks of rows, in plain XLA. It gives a fused op's results, and its gradients."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..fused import Arrays, FusedOp, Kernel, Label, Labels, Splits
from ..sharding import Axes
from .rows import FEATURES, HIDDEN, TABLE, WORDS, RowProgram, widened

# Each chunk reads the whole table and adds to its gradient, so chunks should be few and long.
FEWEST_CHUNKS, MOST_ROWS = 8, 2048


@dataclasses.dataclass(frozen=True)
class Chunks(Kernel):
    """Computes the logits of a few rows at a time, and runs a row program on them.

    Attributes:
        program: What is done to the logits.
        summed: The results of which nothing is read but the sum over all rows.
        metrics: The results that are expected to get no cotangent. Only speed depends on that.
        live: The operands whose gradients follow the program's results. The cotangents of the
            results that they move then follow the program's operands.
    """

    program: RowProgram
    summed: frozenset[int] = frozenset()
    metrics: frozenset[int] = frozenset()
    live: tuple[int, ...] = ()
    name = "xla"
    # If it took them split, XLA would pass a sharded table's split on to the hidden states.
    whole = frozenset({FEATURES})
    better_split = "the rows or the words"
    needs_gpu = False

    def forward(self, op: FusedOp, operands: Arrays, splits: Splits) -> Arrays:
        pairs = list(zip(op.operand_labels, operands, strict=True))
        sizes = {a: n for own, x in pairs for a, n in zip(own, x.shape, strict=True)}
        wanted = dict(zip(self.live, op.result_labels[len(self.program.results) :], strict=True))
        # An operand that `vmap` shares may still need a gradient for each example.
        has = [{*own, *wanted.get(i, ())} for i, own in enumerate(op.operand_labels)]
        models = tuple(a for a in op.result_labels[0] if a in has[TABLE])
        rows = tuple(a for a in op.result_labels[0] if a not in models)
        by_row = [i == HIDDEN or not own.isdisjoint(rows) for i, own in enumerate(has)]
        by_row[self.program.operands :] = [True] * len(operands[self.program.operands :])

        def matrix(i: int) -> list[Labels]:
            """The axes that make up an operand's two: most are rows x words."""
            first = (WORDS,) if i == TABLE else rows if by_row[i] else ()
            return [first, tuple({FEATURES} & has[i] or {WORDS} & has[i])]

        sweep = functools.partial(self._sweep, op, by_row, splits.get(WORDS, ()))
        for _ in models:
            sweep = jax.vmap(sweep)
        outer: list[Labels] = [(a,) for a in models]
        arrays = [_grouped(x, own, outer + matrix(i), sizes) for i, (own, x) in enumerate(pairs)]
        results, gradients = sweep(arrays)

        outputs = [_ungrouped(y, [models, rows], op.result_labels[0], sizes) for y in results]
        for (i, own), gradient in zip(wanted.items(), gradients, strict=True):
            part = _ungrouped(gradient, [models, *matrix(i)], own, sizes)
            sharers = tuple(axis for a in splits if a not in own for axis in splits[a])
            outputs.append(lax.psum(part, sharers))
        return [y.astype(like.dtype) for y, like in zip(outputs, op.result_types, strict=True)]

    def rows_at_once(self, rows: int, features: int) -> int:
        """A chunk's size. Logits that are smaller than the table are not worth dividing."""
        return evenly(rows, min(MOST_ROWS, max(features, -(-rows // FEWEST_CHUNKS))))

    def padding(self, split: Axes) -> int:
        """How many words `row_pass` wants after the last. It gives them no gradient."""
        return 0

    def row_pass(
        self, op: FusedOp, logits: Any, arrays: Arrays, split: Axes
    ) -> tuple[Arrays, Any, dict[int, Any]]:
        """A chunk's results, its logits' gradient, and those of the operands after the table."""
        return pulled_back(self.program, self.live, logits, arrays, split)

    def _sweep(
        self, op: FusedOp, by_row: list[bool], split: Axes, arrays: Arrays
    ) -> tuple[Arrays, Arrays]:
        (rows, features), shapes = arrays[HIDDEN].shape, [x.shape for x in arrays]
        size = self.rows_at_once(rows, features)
        count = -(-rows // size)

        def padded(i: int, x: Any) -> Any:
            words = 0, self.padding(split) * (WORDS in op.operand_labels[i])
            x = jnp.pad(x, [words, (0, 0)] if i == TABLE else [(0, 0), words])
            if not by_row[i]:
                return x
            # The last row is repeated with no cotangent. A row of zeros might give a NaN.
            mode = "edge" if i < self.program.operands else "constant"
            return jnp.pad(x, [(0, count * size - rows), (0, 0)], mode).reshape(count, size, -1)

        arrays = [padded(i, x) for i, x in enumerate(arrays)]
        # XLA would cast and transpose the table anew for the first chunk.
        arrays[TABLE] = lax.optimization_barrier(arrays[TABLE])

        run = jax.jit(lambda arrays: self.chunk(op, arrays, split))  # So that it is lowered once.

        def step(sums: dict[int, Any], chunk: dict[int, Any]) -> Any:
            results, own = run([chunk.get(i, x) for i, x in enumerate(arrays)])
            shared = {i: own.pop(i) for i in self.live if not by_row[i]}
            return jax.tree.map(jnp.add, sums, shared) if sums else shared, (results, own)

        # The first chunk starts the sums, which saves clearing an array as large as the table.
        chunks = {i: x for i, x in enumerate(arrays) if by_row[i]}
        sums, first = step({}, {i: x[0] for i, x in chunks.items()})
        if count == 1:  # XLA would round the table's gradient, and widen it in a pass of its own.
            sums = lax.optimization_barrier(sums)
        later = {i: x[1:] for i, x in chunks.items()}
        if count == 2:  # XLA would unroll the loop, and hold both chunks' logits at once.
            sums, first, later = lax.optimization_barrier((sums, first, later))
        sums, others = lax.scan(step, sums, later)
        results, gradients = jax.tree.map(
            lambda y, ys: jnp.concatenate([y, lax.collapse(ys, 0, 2)])[:rows], first, others
        )
        return results, [lax.slice((sums | gradients)[i], (0, 0), shapes[i]) for i in self.live]

    def chunk(self, op: FusedOp, arrays: Arrays, split: Axes) -> tuple[Arrays, dict[int, Any]]:
        """The results of some rows, and their float32 gradients."""
        hidden, table = arrays[HIDDEN], arrays[TABLE]
        logits = _matmul("rf,wf->rw", hidden, table, self.dtype_of_logits(table))
        results, slopes, gradients = self.row_pass(op, logits, arrays, split)
        return results, gradients | self.through_matmul(slopes, hidden, table)

    def through_matmul(self, slopes: Any, hidden: Any, table: Any) -> dict[int, Any]:
        """The gradients of those of the matmul's operands that are live."""
        others = {HIDDEN: ("rw,wf->rf", table), TABLE: ("rw,rf->wf", hidden)}
        return {
            i: _matmul(subscripts, slopes.astype(table.dtype), other)
            for i, (subscripts, other) in others.items()
            if i in self.live
        }

    def dtype_of_logits(self, table: Any) -> Any:
        return jnp.float32


def evenly(rows: int, most: int) -> int:
    """The size of the fewest equal chunks, of at most `most` rows, that hold all the rows."""
    return -(-rows // -(-rows // most))


def is_mapped(op: FusedOp) -> bool:
    """Whether `vmap` has added an axis to it."""
    return any(isinstance(label, tuple) for label in op.sizes)


def pulled_back(
    program: RowProgram, live: Sequence[int], logits: Any, arrays: Arrays, split: Axes
) -> tuple[Arrays, Any, dict[int, Any]]:
    """`Chunks.row_pass` in plain JAX. The cotangents follow the operands in `arrays`."""
    operands, cotangents = arrays[: program.operands], arrays[program.operands :]
    if not live:
        return program(operands, widened(logits), split), None, {}

    def run(logits: Any, others: dict[int, Any]) -> tuple[Arrays, Arrays]:
        results = program([others.get(i, x) for i, x in enumerate(operands)], logits, split)
        return [results[i] for i in program.moved_by(live)], results

    others = {i: widened(operands[i]) for i in live if i not in (HIDDEN, TABLE)}
    _, pullback, results = jax.vjp(run, widened(logits), others, has_aux=True)
    # Devices that share the words each have a copy of the results, and `psum` adds these up.
    copies = lax.psum(1, split)
    slopes, gradients = pullback([widened(g[:, 0]) / copies for g in cotangents])
    return results, slopes, gradients


def _matmul(subscripts: str, x: Any, y: Any, dtype: Any = jnp.float32) -> Any:
    return jnp.einsum(subscripts, x, y, preferred_element_type=dtype, precision="default")


def _grouped(x: Any, labels: Labels, groups: list[Labels], sizes: Mapping[Label, int]) -> Any:
    """`x` with one axis for each group of labels. It is broadcast along those that it lacks."""
    order = [a for group in groups for a in group]
    own = [a for a in order if a in labels]
    x = x.transpose([labels.index(a) for a in own])
    x = lax.broadcast_in_dim(x, [sizes[a] for a in order], [order.index(a) for a in own])
    return x.reshape([math.prod(sizes[a] for a in group) for group in groups])


def _ungrouped(x: Any, groups: list[Labels], labels: Labels, sizes: Mapping[Label, int]) -> Any:
    """The transpose of `_grouped`."""
    order = [a for group in groups for a in group]
    own = [a for a in order if a in labels]
    x = x.reshape([sizes[a] for a in order])
    extra = [i for i, a in enumerate(order) if a not in labels]
    return (lax.reduce_sum(x, extra) if extra else x).transpose([own.index(a) for a in labels])
