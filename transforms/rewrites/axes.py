"""Following an array's axes back through the ops that only rearrange them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..graph import Node, Value

# A label for each axis. Axes of size 1 have None, so that ops may add and drop them freely.
Labels = tuple[int | None, ...]


class Labelled(NamedTuple):
    """A value, and what its axes mean."""

    value: Value
    labels: Labels

    @property
    def op(self) -> str | None:
        return self.value.producer.op if self.value.producer else None

    @property
    def node(self) -> Node:
        assert self.value.producer
        return self.value.producer

    @property
    def axes(self) -> list[int]:
        return [label for label in self.labels if label is not None]

    @property
    def sizes(self) -> dict[int, int]:
        pairs = zip(self.labels, self.value.aval.shape, strict=True)
        return {label: size for label, size in pairs if label is not None}

    def operands(self) -> list["Labelled"]:
        """The operands of the elementwise op that made it."""
        return [labelled(x, self.labels[: x.aval.ndim]) for x in self.node.inputs]

    def source(self) -> "Labelled | None":
        """What it is a rearranged, broadcast or retyped copy of, if anything."""
        if self.op is None or not self.node.inputs:
            return None
        x, params = self.node.inputs[0], self.node.eqn.params
        if self.op == "convert_element_type" and x.traced and self.value.traced:
            return Labelled(x, self.labels)
        if self.op == "transpose":
            order = list(params["permutation"])
            return Labelled(x, tuple(self.labels[order.index(i)] for i in range(len(order))))
        if self.op == "broadcast_in_dim":
            return labelled(x, [self.labels[i] for i in params["broadcast_dimensions"]])
        reshaped = self.op == "squeeze" or (self.op == "reshape" and not params["dimensions"])
        if reshaped and [n for n in x.aval.shape if n != 1] == list(self.sizes.values()):
            axes = iter(self.axes)
            return Labelled(x, tuple(None if n == 1 else next(axes) for n in x.aval.shape))
        return None

    def sources(self) -> Iterator["Labelled"]:
        """Itself, its source, that one's source, and so on."""
        current: Labelled | None = self
        while current is not None:
            yield current
            current = current.source()


def labelled(value: Value, labels: Sequence[int | None]) -> Labelled:
    pairs = zip(value.aval.shape, labels, strict=True)
    return Labelled(value, tuple(None if size == 1 else label for size, label in pairs))


def arrange(
    x: jax.Array, labels: Labels, groups: Sequence[Sequence[int]], sizes: dict[int, int]
) -> jax.Array:
    """`x` with one axis for each group of labels: of size 1, if it has none of that group's."""
    have = [label for label in labels if label is not None]
    order = [label for group in groups for label in group]
    x = jnp.transpose(
        x.reshape([sizes[a] for a in have]), [have.index(a) for a in order if a in have]
    )
    wanted = {a for group in groups if set(group) & set(have) for a in group}
    x = x.reshape([sizes[a] if a in have else 1 for a in order])
    x = jnp.broadcast_to(x, [sizes[a] if a in wanted else 1 for a in order])
    return x.reshape([_size(group, sizes) if set(group) & wanted else 1 for group in groups])


def restore(
    x: jax.Array, groups: Sequence[Sequence[int]], labels: Labels, sizes: dict[int, int]
) -> jax.Array:
    """The inverse of `arrange`, for an array that has every label."""
    order = [label for group in groups for label in group]
    x = x.reshape([sizes[a] for a in order])
    x = jnp.transpose(x, [order.index(a) for a in labels if a is not None])
    return x.reshape([1 if a is None else sizes[a] for a in labels])


def _size(group: Sequence[int], sizes: dict[int, int]) -> int:
    return math.prod(sizes[label] for label in group)
