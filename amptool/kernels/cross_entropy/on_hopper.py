"""The loop over chunks of rows, with kernels in place of XLA's passes over the logits.

A plain loss runs in the epilogue of the logits' matmul. For any other, the row kernel reads each
row twice, and writes the logits' gradient where the logits were.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ... import compat, devices
from ..dispatch import Live
from ..epilogue.job import Shape
from ..formula import F32, I32, Formula, apply, const, interned, position
from ..functions import mosaic_obstacle
from ..fused import Arrays, FusedOp
from ..rows.formulas import COLUMNS, SUM, extent_of, reduces, steps_of
from ..rows.frame import Frame, Unreadable
from ..rows.reader import Reader
from ..rows.stages import Stages
from ..rows.tiling import WIDEST_TILE
from ..sharding import Axes
from .chunks import Chunks, evenly, is_mapped, pulled_back
from .factors import factors_of
from .in_epilogue import Softmax
from .rows import HIDDEN, TABLE, WORDS, RowProgram

# A chunk's logits. Each chunk adds to the table's gradient, which is slow with few rows.
MOST_BYTES, FEWEST_ROWS = 2**29, 1536
DEEPEST = 2560  # The matmul's epilogue gained with 2,304 features, and not with 4,096.
ALIGNMENT = 64  # Of the rows and the words, for the matmuls and for the kernel's loads.


@dataclasses.dataclass(frozen=True)
class ChunksOnHopper(Chunks):
    """`wide` says whether the logits are float32, and not rounded as the plan would round them."""

    wide: bool = False
    name = "mosaic"
    needs_gpu = True

    def obstacle(self, op: FusedOp, capability: float) -> str | None:
        if capability != devices.HOPPER:
            return "amptool's own kernel needs a Hopper GPU"
        if self.program.words <= WIDEST_TILE or WORDS in op.explicit_splits:
            return f"amptool's own kernel needs over {WIDEST_TILE:,} words, all on each device"
        if is_mapped(op):
            return "it is under vmap"
        rows, pairs = (
            set(op.result_labels[0]),
            zip(op.operand_labels, op.operand_types, strict=True),
        )
        types = tuple(_Type(not rows.isdisjoint(own), WORDS in own, x.dtype) for own, x in pairs)
        try:
            _read(self.program, self.live, types)
        except Unreadable as reason:
            return str(reason)
        return mosaic_obstacle(capability)

    def rows_at_once(self, rows: int, features: int) -> int:
        fitting = MOST_BYTES // (self.program.words * (6 if self.wide else 2))
        # Logits that are smaller than the float32 table are not worth dividing.
        most = max(FEWEST_ROWS, min(fitting, max(2 * features, -(-rows // 2))))
        return min(rows, -(-evenly(rows, most) // ALIGNMENT) * ALIGNMENT)

    def dtype_of_logits(self, table: Any) -> Any:
        return F32 if self.wide else table.dtype

    def padding(self, split: Axes) -> int:
        return 0 if split else -self.program.words % ALIGNMENT

    def chunk(self, op: FusedOp, arrays: Arrays, split: Axes) -> tuple[Arrays, dict[int, Any]]:
        hidden, table, *others = arrays
        shape = Shape.of(hidden, table, transposed=True)
        if split or table.dtype != jnp.bfloat16 or not shape.fits or shape.depth > DEEPEST:
            return super().chunk(op, arrays, split)
        (logits, *leaves), formulas = _read(self.program, self.live, _types_of(arrays))
        count = len(self.program.results)
        results, slopes, rest = formulas[:count], formulas[count : count + 1], formulas[count + 1 :]
        if not (factors := factors_of([*results, *rest], *slopes)):
            return super().chunk(op, arrays, split)

        given = dict(zip(leaves, others, strict=True))
        softmax = Softmax(factors, logits, given, hidden, table, self.program.words, op.interpret)
        indices = [i for i in self.live if i not in (HIDDEN, TABLE)]
        # An operand that lacks the rows, or has the words, is here only if its gradient is zero.
        gradients = {
            i: jnp.broadcast_to(softmax.at_label(g)[: len(arrays[i]), None], arrays[i].shape)
            for i, g in zip(indices, rest, strict=True)
        }
        if slopes:
            by_row, matrix = softmax.gradient(*slopes)
            found = self.through_matmul(matrix, (by_row * hidden).astype(table.dtype), table)
            gradients |= {i: by_row * g if i == HIDDEN else g for i, g in found.items()}
        return list(map(softmax.at_label, results)), gradients

    def row_pass(
        self, op: FusedOp, logits: Any, arrays: Arrays, split: Axes
    ) -> tuple[Arrays, Any, dict[int, Any]]:
        if split:  # Only on an automatic mesh, where no plan can know.
            return super().row_pass(op, logits, arrays, split)
        (scores, *leaves), formulas = _read(self.program, self.live, _types_of(arrays))
        if self.padding(split):
            formulas = _without_padding(formulas, self.program.words)
        others = [i for i in self.live if i not in (HIDDEN, TABLE)]
        count = len(self.program.results)
        dtypes = [y.dtype for y in formulas]
        dtypes[count : count + 1] = [arrays[TABLE].dtype] * bool(self.live)
        known = {scores: logits, **dict(zip(leaves, arrays[TABLE + 1 :], strict=True))}
        stages = Stages(logits.shape, known, interpret=op.interpret, spare=scores)
        found = stages.compute(list(zip(formulas, dtypes, strict=True)))
        results = [jnp.broadcast_to(y, (len(logits), 1))[:, 0] for y in found[:count]]
        if not self.live:
            return results, None, {}
        slopes, *rest = found[count:]
        gradients = {
            i: jnp.broadcast_to(g, arrays[i].shape) for i, g in zip(others, rest, strict=True)
        }
        return results, jnp.broadcast_to(slopes, logits.shape), gradients


@dataclasses.dataclass(frozen=True)
class _Type:
    has_rows: bool
    has_words: bool
    dtype: Any


def _types_of(arrays: Arrays) -> tuple[_Type, ...]:
    return tuple(_Type(len(x) > 1, x.shape[1] > 1, x.dtype) for x in arrays)


@functools.lru_cache(maxsize=64)
def _read(
    program: RowProgram, live: Live, types: tuple[_Type, ...]
) -> tuple[list[Formula], list[Formula]]:
    """The leaves of the logits and the arrays after the table; the results, then the gradients."""
    frame = Frame((2, program.words))
    avals = [jax.ShapeDtypeStruct(frame.shape, F32)]
    for i, x in enumerate(types[TABLE + 1 :], TABLE + 1):
        rows = 2 if x.has_rows or i >= program.operands else 1
        avals.append(jax.ShapeDtypeStruct((rows, program.words if x.has_words else 1), x.dtype))

    def run(logits: Any, *arrays: Any) -> Any:
        return pulled_back(program, live, logits, [logits, logits, *arrays], ())

    with compat.no_mesh():
        traced = jax.make_jaxpr(run)(*avals)
    reader = Reader(frame)
    operands = [reader.operand(i, aval) for i, aval in enumerate(avals)]
    return [x.formula for x in operands], [y.formula for y in reader.read(traced, operands)]


def _without_padding(formulas: Sequence[Formula], words: int) -> list[Formula]:
    """Leaves the columns after the last word out of each row's reductions, and zeroes them."""
    is_word = apply("lt", position(COLUMNS), const(words, I32))
    new: dict[Formula, Formula] = {}
    for x in steps_of(formulas):
        args = tuple(new[arg] for arg in x.args)
        if reduces(x, COLUMNS):
            args = (apply("select_n", is_word, const(0 if x.op == SUM else -jnp.inf), *args),)
        new[x] = interned(x.op, x.dtype, args, x.param) if args else x
    return [
        apply("select_n", is_word, const(0), new[y]) if COLUMNS in extent_of(y) else new[y]
        for y in formulas
    ]
