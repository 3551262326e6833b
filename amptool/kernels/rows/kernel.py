"""The kernel of a fused op whose reference, and its gradient, can be read as formulas."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ... import compat, devices
from ..formula import F32, Formula, apply
from ..functions import mosaic_obstacle
from ..fused import Arrays, FusedOp, Kernel, Label, Labels, Splits
from .formulas import COLUMNS, ROWS, array, extent_of, reduces, replaced, steps_of
from .frame import GROUPS, MEMBERS, Axes, Frame, Unreadable
from .reader import Reader
from .stages import Stages
from .tiling import THREADS, Launch, tiling_for

MOST_EXAMPLES = 65_535  # CUDA's limit for an axis of the grid other than the first.


@dataclasses.dataclass(frozen=True)
class RowKernel(Kernel):
    """Computes in float32, and rounds only its results, so it serves any plan of its reference.

    Attributes:
        operands: The leaf of each operand.
        results: The formula of each result.
        cotangents: The leaf of each result's cotangent.
        gradients: The formula of each operand's gradient, if it is a float.
    """

    operands: tuple[Formula, ...]
    results: tuple[Formula, ...]
    cotangents: tuple[Formula, ...]
    gradients: tuple[Formula | None, ...]
    whole: frozenset[Label] = frozenset()

    name = "mosaic"
    better_split = "the rows"
    has_gradient = True
    sums_over_splits = True

    def obstacle(self, op: FusedOp, capability: float) -> str | None:
        if capability != devices.HOPPER:
            return "amptool's own kernel needs a Hopper GPU"
        matrix = _Matrix(self, op, op.operand_types, {})
        if matrix.count > MOST_EXAMPLES:
            return f"it has statistics for more than {MOST_EXAMPLES:,} examples"
        if not (matrix.count and self.has_tile_for(*reversed(matrix.shape))):
            return "it has fewer rows than one tile of the kernel"
        return mosaic_obstacle(capability)

    def has_tile_for(self, columns: int, rows: int = THREADS) -> bool:
        """Whether it can run both passes on a matrix. No tile has more rows than the default."""
        outputs = tuple((y, F32) for y in (*self.results, *self.gradients) if y)
        return tiling_for(Launch((rows, columns), (), outputs, ())) is not None

    def forward(self, op: FusedOp, operands: Arrays, splits: Splits) -> Arrays:
        matrix = _Matrix(self, op, operands, splits)
        given = zip(self.operands, operands, op.operand_labels, strict=True)
        return matrix.compute(given, self.results, op.result_types, op.result_labels)

    def backward(
        self,
        op: FusedOp,
        operands: Arrays,
        outputs: Arrays,
        cotangents: Arrays,
        live: Arrays,
        splits: Splits,
    ) -> Arrays:
        # A result that leads to others, as a residual sum does, is read in place of its operands.
        inner = set(steps_of(arg for y in self.results for arg in y.args))
        saved = zip(self.results, outputs, op.result_labels, strict=True)
        given = [
            *(each for each in saved if each[0] in inner),
            *zip(self.operands, operands, op.operand_labels, strict=True),
            *zip(self.cotangents, cotangents, op.result_labels, strict=True),
        ]
        facts = self.gradients, op.operand_types, op.operand_labels
        wanted = ([own[i] for i in live] for own in facts)
        return _Matrix(self, op, operands, splits).compute(given, *wanted)

    def with_results(self, sources: Sequence[int]) -> "RowKernel":
        """The kernel that gives some results several times. It adds up their cotangents."""
        start = len(self.operands)
        leaves = [array(start + i, extent_of(self.cotangents[j])) for i, j in enumerate(sources)]
        parts: dict[Formula, list[Formula]] = {}
        for leaf, j in zip(leaves, sources, strict=True):
            parts.setdefault(self.cotangents[j], []).append(leaf)
        add = functools.partial(apply, "add")
        sums = {old: functools.reduce(add, new) for old, new in parts.items()}
        gradients = tuple(g and replaced([g], sums)[0] for g in self.gradients)
        results = tuple(self.results[j] for j in sources)
        return RowKernel(self.operands, results, tuple(leaves), gradients, self.whole)


def row_kernel_of(op: FusedOp) -> RowKernel:
    (kernel,) = op.kernels
    assert isinstance(kernel, RowKernel)
    return kernel


def read_kernel(program: compat.Program, frame: Frame) -> tuple[RowKernel, tuple[Labels, ...]]:
    """The kernel for a program, and its op's labels. Raises `Unreadable` if there can be none."""
    types = [*program.in_avals, *program.out_avals]
    reader = Reader(frame)
    operands = [reader.operand(i, aval) for i, aval in enumerate(program.in_avals)]
    results = reader.read(program, operands)
    cotangents = [
        reader.operand(i, aval, _filled(y.axes, aval.shape))
        for i, (y, aval) in enumerate(zip(results, program.out_avals, strict=True), len(operands))
    ]
    if any(x.formula.dtype != F32 for x in cotangents):
        raise Unreadable("a value that is no float is read outside it")
    floats = [i for i, x in enumerate(operands) if x.formula.dtype == F32]

    def pull_back(*args: Any) -> Any:
        def run(*values: Any) -> Any:
            given = dict(zip(floats, values, strict=True))
            return compat.as_function(program)(*map(given.get, range(len(operands)), args))

        return jax.vjp(run, *(args[i] for i in floats))[1](list(args[len(operands) :]))

    terms = [*operands, *cotangents]
    backward = Reader(frame, is_gradient=True).read(jax.make_jaxpr(pull_back)(*types), terms)
    gradients = dict(zip(floats, backward, strict=True))
    for i, gradient in gradients.items():
        if any(a not in (None, b) for a, b in zip(gradient.axes, operands[i].axes, strict=True)):
            raise Unreadable("it combines rows with columns")
    in_rows = any(reduces(x, COLUMNS) for x in steps_of(y.formula for y in results))
    kernel = RowKernel(
        tuple(x.formula for x in operands),
        tuple(y.formula for y in results),
        tuple(x.formula for x in cotangents),
        tuple(gradients[i].formula if i in floats else None for i in range(len(operands))),
        frozenset([COLUMNS, GROUPS, MEMBERS] if in_rows or frame.members > 1 else []),
    )
    return kernel, tuple(frame.labels_of(x.axes) for x in terms)


def _filled(axes: Axes, shape: Sequence[int]) -> Axes:
    if any(axis is None and size > 1 for axis, size in zip(axes, shape, strict=True)):
        raise Unreadable("a broadcast is read outside it")
    return axes


class _Matrix:
    """One device's part of an op's arrays, with all the rows of an example as one axis."""

    def __init__(self, kernel: RowKernel, op: FusedOp, operands: Arrays, splits: Splits) -> None:
        pairs = zip(op.operand_labels, operands, strict=True)
        self.sizes = op.sizes | {
            a: n for own, x in pairs for a, n in zip(own, x.shape, strict=True)
        }
        each = [_before_columns(own) for own in op.labels or ()]
        outer = max(each, key=len)
        rows = [a for a in outer if a[0] == ROWS]
        is_partial = any(0 < len(own) < len(outer) for own in each)
        if not (is_partial or any(reduces(x, ROWS) for x in steps_of(kernel.results))):
            rows = outer  # Nothing tells the examples apart.
        self.rows, self.examples = rows, [a for a in outer if a not in rows]
        self.count = self._size(self.examples)
        self.shape = self._size(rows), self.sizes.get(COLUMNS) or self._size([GROUPS, MEMBERS])
        self.splits, self.interpret = splits, op.interpret

    def compute(self, given: Any, formulas: Any, types: Any, labels: Any) -> Arrays:
        leaves, arrays, given_labels = zip(*given, strict=True)
        sharers = [[a for a in self.examples if a not in own] for own in labels]
        dtypes = [F32 if shared else y.dtype for shared, y in zip(sharers, types, strict=True)]
        splits = {ROWS: self._mesh_axes(self.rows), COLUMNS: self._mesh_axes([COLUMNS])}

        def run(*arrays: Any) -> Arrays:
            known = dict(zip(leaves, arrays, strict=True))
            stages = Stages(self.shape, known, splits, self.interpret, examples=self.count)
            return stages.compute(list(zip(formulas, dtypes, strict=True)))

        for label in reversed(self.examples):
            run = jax.vmap(run, tuple(0 if label in own else None for own in given_labels))
        results = run(*map(self._flattened, arrays, given_labels))
        return list(map(self._restored, results, labels, sharers, types))

    def _flattened(self, x: Any, labels: Labels) -> Any:
        x = x.reshape(self._shape_of(labels))
        return x.repeat(self._repeats(labels), -1) if self._repeats(labels) > 1 else x

    def _restored(self, y: Any, labels: Labels, sharers: Sequence[Label], like: Any) -> Any:
        if sharers:  # The gradient of what the examples share.
            axes = [i for i, a in enumerate(self.examples) if a in sharers]
            y = lax.psum(y.sum(axes), self._mesh_axes(sharers))
        if (repeats := self._repeats(labels)) > 1:
            y = lax.slice_in_dim(y, 0, None, repeats, -1)
        y = jnp.broadcast_to(y.astype(like.dtype), self._shape_of(labels))
        return y.reshape([self.sizes[a] for a in labels])

    def _shape_of(self, labels: Labels) -> list[int]:
        sides = self.rows, [COLUMNS, GROUPS, MEMBERS]
        own = (self.sizes[a] for a in self.examples if a in labels)
        return [*own, *(self._size([a for a in side if a in labels]) for side in sides)]

    def _repeats(self, labels: Labels) -> int:
        """How many columns each entry of an array stands for."""
        is_by_group = GROUPS in labels and MEMBERS not in labels
        return self.shape[1] // self.sizes[GROUPS] if is_by_group else 1

    def _size(self, labels: Sequence[Label]) -> int:
        return math.prod(self.sizes[a] for a in labels)

    def _mesh_axes(self, labels: Sequence[Label]) -> tuple[Any, ...]:
        return tuple(axis for a in labels for axis in self.splits.get(a, ()))


def _before_columns(labels: Labels) -> list[tuple[str, int]]:
    """The labels of rows, of examples and of `vmap`'s axes. Only those are numbered."""
    return [label for label in labels if isinstance(label, tuple)]
