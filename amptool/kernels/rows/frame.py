"""How the axes of a program's arrays lie in the matrix that the row kernel sees."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..fused import Label, Labels
from .formulas import COLUMNS, ROWS, Extent

EXAMPLES, GROUPS, MEMBERS = "examples", "groups of channels", "channels in a group"

# For each axis of an array, which axis of the frame it is. None if the array is the same along it.
Axes = tuple[int | None, ...]


class Unreadable(Exception):
    """The jaxpr does more than treat each row, or each column, alike. The message says what."""


@dataclasses.dataclass(frozen=True)
class Frame:
    """The shape of a matrix, or of one for each example. Its last axis is the columns.

    Attributes:
        leading: How many axes count the examples. Those between them and the last are the rows.
        members: How many neighbouring columns form a group. An array may have an axis of groups
            and one of members in place of the columns. They are numbered after the frame's own.
    """

    shape: tuple[int, ...]
    leading: int = 0
    members: int = 1

    @functools.cached_property
    def examples(self) -> frozenset[int]:
        return frozenset(i for i in range(self.leading) if self.shape[i] > 1)

    @functools.cached_property
    def rows(self) -> frozenset[int]:
        return frozenset(i for i in range(self.leading, self.column) if self.shape[i] > 1)

    @property
    def column(self) -> int:
        return len(self.shape) - 1

    @property
    def group(self) -> int:
        """A group of one is a column."""
        return self.column + 1 if self.members > 1 else self.column

    @property
    def member(self) -> int:
        return self.column + 2

    @property
    def grouped_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], self.shape[-1] // self.members, self.members

    def axes_of(self, shape: Sequence[int]) -> Axes:
        """What an operand's shape suggests. Reading the ops that use it puts that to the test."""
        guesses: list[Sequence[int]] = []  # The likeliest first, as sizes may coincide.
        if self.leading:
            heads = range(self.column), range(self.leading), ()
            tails = [self.column], [self.group, self.member], [self.group]
            guesses += ([*head, *tail] for head, tail in itertools.product(heads, tails))
        is_vector = math.prod(shape) == self.shape[-1] and self.shape[-1] in shape
        if is_vector and len(shape) < len(self.shape):
            guesses.append([self.column] * len(shape))
        guesses.append(range(len(self.shape))[: len(shape)])
        sizes = *self.shape, *self.grouped_shape[-2:]
        for axes in (guess for guess in guesses if len(guess) == len(shape)):
            if all(n in (1, sizes[i]) for i, n in zip(axes, shape, strict=True)):
                return tuple(i if n > 1 else None for i, n in zip(axes, shape, strict=True))
        raise Unreadable(f"an array of shape {shape} is no part of {self.shape}")

    def extent_of(self, axes: Axes) -> Extent:
        named = [axis for axis in axes if axis is not None]
        across = [axis for axis in named if axis >= self.column]
        down = set(named).difference(across, self.examples)
        if named != sorted(set(named)) or down not in (set(), self.rows):
            raise Unreadable("an array varies along only some of the axes before the last")
        if across not in ([], [self.column], [self.group], [self.group, self.member]):
            raise Unreadable("an array varies within groups of channels, and not between them")
        return frozenset([ROWS] * bool(down) + [COLUMNS] * bool(across))

    def labels_of(self, axes: Axes) -> Labels:
        names: dict[int | None, Label] = {self.column + 1: GROUPS, self.member: MEMBERS}
        names |= {i: (EXAMPLES if i in self.examples else ROWS, i) for i in range(self.column)}
        names[self.column] = COLUMNS
        return tuple(names.get(axis, f"unit{place}") for place, axis in enumerate(axes))

    def reshaped(self, eqn: Any, axes: Axes) -> Axes:
        """The axes of the result of a reshape, a squeeze or a broadcast."""
        old, new = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
        places = eqn.params.get("broadcast_dimensions")
        if places is None:
            if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
                raise Unreadable("it transposes an array")
            places = [i for i, n in enumerate(new) if n > 1]
            axes = tuple(axis for axis, n in zip(axes, old, strict=True) if n > 1)
            axes = self._regrouped(axes, *(tuple(n for n in own if n > 1) for own in (old, new)))
        return tuple(map(dict(zip(places, axes, strict=True)).get, range(len(new))))

    def _regrouped(self, axes: Axes, old: tuple[int, ...], new: tuple[int, ...]) -> Axes:
        """The axes after a reshape that may split the columns into their groups, or join them."""
        split, joined = self.grouped_shape[-2:], self.shape[-1:]
        if old == new:
            return axes
        if (old[-1:], new) == (joined, old[:-1] + split) and axes[-1] in (None, self.column):
            return *axes[:-1], *((None, None) if axes[-1] is None else (self.group, self.member))
        joinable = (None, None), (self.group, None), (self.group, self.member)
        if (old[-2:], new) == (split, old[:-2] + joined) and axes[-2:] in joinable:
            return *axes[:-2], None if axes[-2] is None else self.column
        raise Unreadable("it reshapes an array")
