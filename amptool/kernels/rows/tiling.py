"""What one launch of the row kernel computes, and how it divides the matrix among its threads."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..formula import Formula
from .formulas import COLUMNS, MATRIX, extent_of, reduces, steps_of

THREADS, MULTIPROCESSORS = 128, 132
LARGEST_FLOAT = np.finfo(np.float32).max
# A row that is reduced stays in registers if it is no wider than this. A wider one is read twice.
WIDEST_TILE = 8192
# How many numbers of a row one thread should hold, and how many it should load at once.
PER_THREAD, IN_FLIGHT = 16, 48
# Blocks for each multiprocessor. Each block writes its own part of a sum over the rows.
BLOCKS, BLOCKS_WITH_SUMS, BLOCKS_WITH_WHOLE_ROWS = 64, 6, 4
TILES_ON_WIDE_ROWS = 8


class Launch(NamedTuple):
    """One pass of the kernel over a matrix.

    Attributes:
        inputs: The formulas that it loads.
        outputs: Those that it writes, each with a dtype. All vary along the rows.
        sums: The sums over the rows, of which each block writes its part.
        spare: An input whose memory an output may take.
        examples: How many such matrices share the chip.
    """

    shape: tuple[int, int]
    inputs: tuple[Formula, ...]
    outputs: tuple[tuple[Formula, Any], ...]
    sums: tuple[Formula, ...]
    spare: Formula | None = None
    examples: int = 1

    @property
    def steps(self) -> list[Formula]:
        return steps_of([*(y for y, _ in self.outputs), *self.sums], set(self.inputs))


class Tiling(NamedTuple):
    """A tile is what a block's threads hold at once, and a block loads a few in each step.

    Attributes:
        across: How many threads share a row of a tile.
        vector: How many neighbours a thread loads in one instruction.
        width: A tile's columns.
        tiles: How many tiles a step has.
        blocks: How many blocks share the rows.
        walks: Whether a block's steps go along one row, and not down the columns.
    """

    across: int
    vector: int
    width: int
    tiles: int
    blocks: int
    walks: bool = False

    @property
    def height(self) -> int:
        return THREADS // self.across


def tiling_for(launch: Launch) -> Tiling | None:
    """None if the matrix is smaller than a tile, or its rows do not fit."""
    (rows, columns), reduced = launch.shape, any(reduces(x, COLUMNS) for x in launch.steps)
    if reduced and columns > WIDEST_TILE:
        blocks = min(rows, MULTIPROCESSORS * BLOCKS_WITH_WHOLE_ROWS)
        return Tiling(THREADS, math.gcd(columns, 8), THREADS * 8, TILES_ON_WIDE_ROWS, blocks, True)
    across = _across_whole_rows(columns) if reduced else _across_strips(columns)
    if across is None or (across == 1 and columns % 2):  # Mosaic cannot store a lone column.
        return None
    # Mosaic cannot add up the rows of several warps in longer vectors.
    longest = 4 if launch.sums and across < THREADS else 8
    vector = math.gcd(columns // across if columns % across == 0 else columns, longest)
    width = columns if reduced else across * vector
    if rows < (height := THREADS // across):
        return None
    loaded = width // across * sum(extent_of(x) == MATRIX for x in launch.inputs)
    tiles = max(1, min(IN_FLIGHT // max(loaded, 1), 4, rows // height))
    each = BLOCKS if not launch.sums else BLOCKS_WITH_WHOLE_ROWS if reduced else BLOCKS_WITH_SUMS
    blocks = MULTIPROCESSORS * each // -(-columns // width) // launch.examples
    return Tiling(across, vector, width, tiles, max(1, min(blocks, rows // (height * tiles))))


def _across_whole_rows(columns: int) -> int | None:
    """How many threads share a row, if a tile can be exactly as wide as the matrix."""
    exact = [n for n in (8, 16, 32, 64, THREADS) if columns % (2 * n) == 0]
    across = next((n for n in exact if columns // n <= PER_THREAD), max(exact, default=None))
    return across if across and columns // across <= WIDEST_TILE // THREADS else None


def _across_strips(columns: int) -> int:
    """How many threads share a row of a tile that may be narrower than the matrix."""
    fitting = [n for n in (THREADS, 64, 32, 16, 8, 4, 2) if n * 8 <= columns] or [1]
    return next((n for n in fitting[:4] if columns % (n * 8) == 0), fitting[0])
