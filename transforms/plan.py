"""The plan as the user reads it."""

import dataclasses
import math
import os
import sysconfig
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .. import compat, names, ops
from .graph import CARRY, LINK, Node, equations_inside
from .planner import Planner
from .roles import contracted_size, shape_of


@dataclasses.dataclass(frozen=True)
class Decision:
    """How one op runs, and why.

    Attributes:
        primitive: The op's name.
        dtype: The dtype of its first floating operand, or else of its first operand or result.
        reason: Why it has that dtype and place.
        source: "file:line" of the user's code that led to it.
        scope: The `jax.named_scope`s around it, joined by "/".
        on_cpu: Whether it was moved off the device.
        flops: Of a matmul or convolution, over all steps of the scans around it. Otherwise 0.
    """

    primitive: str
    dtype: Any
    reason: str
    source: str
    scope: str
    on_cpu: bool = False
    flops: int = 0


@dataclasses.dataclass(frozen=True)
class Plan:
    """What `autocast` does to one call.

    Attributes:
        decisions: One for each op, in program order, looking inside jit, control flow and
            custom derivatives.
        rewrites: One entry for each place where a subgraph was replaced.
    """

    decisions: tuple[Decision, ...]
    rewrites: tuple[Any, ...] = ()

    @property
    def low_precision_flops(self) -> float:
        """The share of matmul and convolution FLOPs that run in 16 bits, from 0 to 1."""
        low = sum(d.flops for d in self.decisions if d.dtype in names.LOW_DTYPES.values())
        return low / (sum(d.flops for d in self.decisions) or 1)


def describe(planner: Planner) -> Plan:
    return Plan(tuple(d for node in planner.graph.nodes for d in _decisions(node, planner)))


def _decisions(node: Node, planner: Planner) -> Iterator[Decision]:
    if node.op in (LINK, CARRY):
        return
    dtype, reason = planner.choices[node]
    source, scope, repeats = source_of(node), node.region.scope, _repeats(node)
    dtype = dtype or first_dtype(node.eqn)
    yield Decision(node.op, dtype, reason, source, scope, flops=repeats * flops_of(node.eqn))
    for eqn in hidden_products(node):
        reason = f"inside {node.op}, which runs as written"
        flops = repeats * flops_of(eqn)
        yield Decision(eqn.primitive.name, first_dtype(eqn), reason, source, scope, flops=flops)


def hidden_products(node: Node) -> Iterator[compat.Equation]:
    """The matmuls and convolutions inside a primitive that the planner does not enter."""
    if node.op not in ops.RETYPABLE and node.op not in (LINK, CARRY):
        yield from (e for e in equations_inside(node.eqn) if e.primitive.name in ops.WHITE)


def first_dtype(eqn: compat.Equation) -> Any:
    """The dtype of the first floating operand, or else of the first operand or result."""
    dtypes = [getattr(v.aval, "dtype", None) for v in eqn.invars or eqn.outvars]
    dtypes = [dtype for dtype in dtypes if dtype is not None]
    floating = (dtype for dtype in dtypes if jax.dtypes.issubdtype(dtype, np.floating))
    return next(floating, dtypes[0] if dtypes else None)


def flops_of(eqn: compat.Equation) -> int:
    if eqn.primitive.name not in ops.WHITE:
        return 0
    sizes = (*shape_of(eqn.outvars[0]), contracted_size(eqn))
    zeros_skipped = math.prod(eqn.params.get("lhs_dilation", ()))
    return 2 * math.prod(map(_known, sizes)) // int(zeros_skipped)


def _known(size: Any) -> int:
    return 1 if jax.export.is_symbolic_dim(size) else int(size)


def _callers(node: Node | None) -> Iterator[Node]:
    while node:
        yield node
        node = node.parent


def _repeats(node: Node) -> int:
    return math.prod(_known(n.eqn.params["length"]) for n in _callers(node) if n.op == "scan")


_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "chex", "amptool")
_LIBRARY_PARTS = tuple(f"-packages{os.sep}{name}{os.sep}" for name in _LIBRARIES)
_LIBRARY_ROOTS = (os.path.dirname(jax.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<frozen")


def _is_users(file: str) -> bool:
    if f"-packages{os.sep}" in file:
        return not any(part in file for part in _LIBRARY_PARTS)
    return not file.startswith((*_LIBRARY_ROOTS, sysconfig.get_path("stdlib")))


def source_of(node: Node) -> str:
    """The user's line that led to a node: not the line in JAX or Flax that made it."""
    frames = (frame for caller in _callers(node) for frame in compat.frames_of(caller.eqn))
    return next((f"{file}:{line}" for file, line in frames if _is_users(file)), "unknown:0")
