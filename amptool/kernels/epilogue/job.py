"""What one launch of the matmul kernel computes, and how it divides the work."""

import dataclasses
import math
from typing import Any, NamedTuple

from ... import devices
from ..formula import Formula
from ..rows.formulas import MATRIX, extent_of

HEIGHT, STEP = 128, 64  # A tile's rows, and how far one step takes its sums.
NARROW, WIDE = 128, 192  # A tile's columns.
SHORT = 1024  # With sums no longer than this, the epilogue sets the pace.
SIDE = 64  # An epilogue takes its tile in squares.
WORKERS = 2  # The warpgroups that multiply.
BUFFERS = 4  # The squares that each has in shared memory.
OPERAND_BYTES = 160 * 1024  # What those leave for the matmul's operands.
BAND = 3072  # Tiles go down this many columns together, whose weights then stay in the cache.


class Shape(NamedTuple):
    rows: int
    depth: int  # The length of the sums.
    columns: int

    @classmethod
    def of(cls, x: Any, weights: Any, transposed: bool) -> "Shape":
        return cls(math.prod(x.shape[:-1]), x.shape[-1], weights.shape[not transposed])

    @property
    def fits(self) -> bool:
        """Whether the kernel can take such a matmul."""
        rows, depth, columns = self
        is_aligned = rows % 8 == depth % STEP == columns % SIDE == 0
        return is_aligned and rows >= HEIGHT and depth >= STEP and columns >= NARROW


@dataclasses.dataclass(frozen=True)
class Job:
    """A matmul, and the formulas of its epilogue.

    Attributes:
        transposed: Whether the weights have the product's columns as their first axis.
        product: The leaf that stands for the matmul's float32 result.
        inputs: The other leaves. At most two are matrices, and those have 16 bits.
        outputs: The matrices to write, in 16 bits. There are at most two.
        reductions: Sums of outputs over the rows, and any sums or maxima over the columns.
    """

    shape: Shape
    transposed: bool
    product: Formula
    inputs: tuple[Formula, ...]
    outputs: tuple[Formula, ...]
    reductions: tuple[Formula, ...] = ()

    @property
    def matrices(self) -> list[Formula]:
        return [x for x in self.inputs if extent_of(x) == MATRIX]

    @property
    def width(self) -> int:
        """A wide tile multiplies faster. A narrow one has buffers for all of an input."""
        is_short = self.matrices and self.shape.depth <= SHORT
        return NARROW if is_short or self.shape.columns < WIDE else WIDE

    @property
    def sharers(self) -> int:
        """How many blocks take tiles below one another, and load their weights together.

        That ties them to one pace, which loses more than it gains if they wait for inputs.
        """
        return 2 if self.shape.depth > SHORT and not self.matrices else 1

    @property
    def grid(self) -> tuple[int, int]:
        """How many of a cluster's tiles the result has, down and across."""
        rows, _, columns = self.shape
        return -(-rows // (HEIGHT * self.sharers)), -(-columns // self.width)

    @property
    def band(self) -> int:
        """How many columns of tiles are worked through together, so that the cache serves them."""
        return min(BAND // self.width, self.grid[1])

    @property
    def clusters(self) -> int:
        return min(devices.multiprocessors() // self.sharers, math.prod(self.grid))

    @property
    def stages(self) -> int:
        """How many steps' operands are in shared memory at once."""
        return OPERAND_BYTES // (2 * STEP * (HEIGHT + self.width))

    @property
    def slots(self) -> int:
        """How many squares a worker has buffers for. Outputs take the buffers of inputs."""
        return BUFFERS // max(len(self.matrices), len(self.outputs), 1)

    @property
    def squares(self) -> list[tuple[int, int]]:
        """Their first rows and columns within a tile."""
        return [(i, j) for j in range(0, self.width, SIDE) for i in range(0, HEIGHT, SIDE)]
