"""Which matmuls the kernel takes, and in what tiles."""

from typing import NamedTuple

HEIGHT, STEP = 128, 64  # A tile's rows, and how far one step takes its sums.
NARROW, WIDE = 128, 192  # A tile's columns.
FEWEST_ELEMENTS = 2**23
DEEPEST = 2048


class Shape(NamedTuple):
    rows: int
    depth: int  # The length of the sums.
    columns: int

    @property
    def gains(self) -> bool:
        """Whether the kernel takes it, and is faster than cuBLAS with a pass for the activation."""
        rows, depth, columns = self
        is_aligned = rows % 8 == depth % STEP == columns % STEP == 0
        has_tile = rows >= HEIGHT and columns >= NARROW and depth >= STEP
        return is_aligned and has_tile and rows * columns >= FEWEST_ELEMENTS and depth <= DEEPEST

    def tile_width(self, reads_matrix: bool) -> int:
        """A wide tile multiplies faster. A narrow one leaves registers for its epilogue."""
        return NARROW if self.columns < WIDE or (reads_matrix and self.depth <= 1024) else WIDE
