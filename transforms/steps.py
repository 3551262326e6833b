"""The plan as the walker reads it: pure, hashable data in the shape of the jaxpr."""

import enum
from typing import Any, NamedTuple

import numpy as np

from ..policy import Policy
from .demands import Demand
from .ranges import Range
from .regions import Region

# None stands for "as traced" throughout.
Dtype = np.dtype[Any] | None


class Supply(NamedTuple):
    """What is known of a value that enters a program."""

    dtype: Dtype
    range: Range
    activation: bool = False  # It was computed from the result of a white op.
    low: bool = False  # The 16-bit dtype holds it exactly.


class Site(NamedTuple):
    """The surroundings of a custom derivative, for planning its rules when JAX asks for them."""

    policy: Policy
    region: Region
    inputs: tuple[Supply, ...]
    outputs: tuple[Demand, ...]


class Place(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()
    DERIVATIVE_ON_HOST = enum.auto()


class Step(NamedTuple):
    """How to run one equation.

    Attributes:
        dtype: What its floating operands are cast to.
        result: Its result dtype, for the primitives that take one as a parameter.
        precision: The algorithm of a matmul, if not the traced one.
        spread: The operands to broadcast before they are narrowed, so that their gradients are
            summed in float32.
        bodies: How to run the programs inside it.
        site: Set for a custom derivative.
        place: Where it runs.
        refusal: The error to raise in place of moving its derivative to the host.
        mark: Whether its bodies are to be marked as settled.
    """

    dtype: Dtype = None
    result: Dtype = None
    precision: Any = None
    spread: tuple[int, ...] = ()
    bodies: tuple["Block", ...] = ()
    site: Site | None = None
    place: Place = Place.DEVICE
    refusal: str | None = None
    mark: bool = False


class Block(NamedTuple):
    """How to run one jaxpr: the dtypes at its two ends, and a step for each equation."""

    inputs: tuple[Dtype, ...]
    steps: tuple[Step | None, ...]
    outputs: tuple[Dtype, ...]

    @property
    def changes_nothing(self) -> bool:
        return not any(x is not None for part in self for x in part)
