"""Booleans for each pair of query and key, packed into bits: stored masks, and dropout's draws.

A block of 64 queries and 64 keys is 128 words: each query's first 32 keys, then each one's last.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from .. import mosaic
from ..formula import I32, U32, Formula, evaluate
from .arrays import Call, padded
from .blocks import BLOCK, Blocks
from .spec import KEYS, QUERIES

WORD = 32
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def pack(mask: Any) -> Any:
    """`[batch, queries, keys]` booleans as `[batch, query blocks, key blocks, words]`."""
    batch, queries, keys = mask.shape
    blocks = batch, queries // BLOCK, keys // BLOCK
    bits = mask.reshape(*blocks[:2], BLOCK, blocks[2], 2, WORD).astype(I32)
    words = jnp.sum(bits << lax.broadcasted_iota(I32, bits.shape, 5), -1, I32)
    return words.transpose(0, 1, 3, 4, 2).reshape(*blocks, -1)


def unpack(words: Any, by_key: bool) -> Any:
    """The tile of one block's words. Its rows are keys if `by_key`, and otherwise queries."""
    query_axis = int(by_key)
    first, last = (mosaic.spread(words.at[pl.ds(i, BLOCK)], query_axis) for i in (0, BLOCK))
    key = mosaic.iota(1 - query_axis)
    word = jnp.where(key < WORD, first, last)
    # Along a row, a lane's keys agree in bits 1 and 2. So one shift leaves constant masks.
    shift = np.int32(0 if by_key else 0b110)
    return ((word >> (key & shift)) & (np.int32(1) << (key & (WORD - 1 - shift)))) != 0


def threefry(key0: Any, key1: Any, x0: Any, x1: Any) -> Any:
    """The 32 bits that `jax.random` gives the element whose index has the halves `x0` and `x1`."""
    keys = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    x0, x1 = x0 + key0, x1 + key1
    for i in range(1, 6):
        for distance in _ROTATIONS[1 - i % 2]:
            x0 = x0 + x1
            x1 = x0 ^ ((x1 << np.uint32(distance)) | (x1 >> np.uint32(WORD - distance)))
        x0, x1 = x0 + keys[i % 3], x1 + (keys[(i + 1) % 3] + np.uint32(i))
    return x0 ^ x1


def _first_indices(rows: Any, keys: int) -> tuple[Any, Any]:
    """`rows * keys` as two halves, without 64-bit integers."""
    half = np.uint32(16)
    low, high = rows & np.uint32(0xFFFF), rows >> half
    few, many = np.uint32(keys & 0xFFFF), np.uint32(keys >> 16)
    middle = high * few + ((low * few) >> half)
    carried = low * many + (middle & np.uint32(0xFFFF))
    return high * many + (middle >> half) + (carried >> half), rows * np.uint32(keys)


def draw(
    formula: Formula, call: Call, sizes: dict[Any, int], blocks: Blocks, interpret: bool
) -> Any:
    """The packed values of a "draw" formula. Blocks that a mask hides are left unwritten."""
    (bits,) = (part for part in formula.walk() if part.op == "bits")
    batch, (key0, key1, row) = call.batch_of([formula]), bits.args
    shape = (math.prod(call.shape(batch)), sizes[QUERIES] // BLOCK, sizes[KEYS] // BLOCK)

    rows = call.broadcast(padded(call.operands[row.param], sizes), (*batch, QUERIES))
    rows = jnp.tile(rows.reshape(*shape[:2], -1), 2)
    starts = *_first_indices(rows, call.sizes[KEYS]), np.repeat(np.array([0, WORD], U32), BLOCK)
    scalars = {
        leaf: call.broadcast(call.operands[leaf.param], batch).ravel().astype(leaf.dtype)
        for leaf in sorted(formula.leaves - {row}, key=lambda leaf: leaf.param)
    }

    def draw_block(visible: Any, starts: Any, scalar_refs: Any, out: Any) -> None:
        b, i, j = mosaic.unravel(lax.axis_index("block"), shape)

        @pl.when(visible[b, i, j] != 0)
        def _() -> None:
            known = {leaf: ref[b] for leaf, ref in zip(scalars, scalar_refs, strict=True)}
            high, first = starts[0][b, i], starts[1][b, i]
            low = first + starts[2][...] + (j * BLOCK).astype(U32)

            def add_bits(step: Any, word: Any) -> Any:
                for bit in (step.astype(U32) * np.uint32(8) + np.uint32(n) for n in range(8)):
                    index = low + bit
                    carry = jnp.where(index < first, np.uint32(1), np.uint32(0))
                    upper = high + carry if bits.param else np.uint32(0)
                    random = threefry(known[key0], known[key1], upper, index)
                    keep = evaluate(formula.args[0], known | {bits: random}, known.__getitem__)
                    word = word | jnp.where(keep, np.uint32(1) << bit, np.uint32(0))
                return word

            word = lax.fori_loop(np.int32(0), np.int32(WORD // 8), add_bits, low & np.uint32(0))
            out[b, i, j] = lax.bitcast_convert_type(word, I32)

    words = jax.ShapeDtypeStruct((*shape, 2 * BLOCK), I32)
    run = mosaic.launch(draw_block, math.prod(shape), words, interpret)
    visible = blocks.visible_in(call, batch).astype(I32)
    return run(visible, list(map(jnp.asarray, starts)), list(scalars.values()))
