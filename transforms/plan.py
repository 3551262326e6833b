"""The plan as the user reads it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .. import compat, names, ops
from .graph import CARRY, IMPLEMENTATION, LINK, Node, equations_inside
from .placement import cause_in_derivative
from .planner import Planner
from .rewrites.base import Rewrite
from .rewrites.driver import Rewriter
from .roles import contracted_size, shape_of
from .sources import source_of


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
        declined: The near misses: places that a rewrite left alone, each with the reason.
    """

    decisions: tuple[Decision, ...]
    rewrites: tuple[Rewrite, ...] = ()
    declined: tuple[Rewrite, ...] = ()

    @property
    def low_precision_flops(self) -> float:
        """The share of matmul and convolution FLOPs that run in 16 bits, from 0 to 1."""
        low = sum(d.flops for d in self.decisions if d.dtype in names.LOW_DTYPES.values())
        return low / (sum(d.flops for d in self.decisions) or 1)


def describe(planner: Planner, rewriter: Rewriter) -> Plan:
    decisions = (d for node in planner.graph.nodes for d in _decisions(node, planner))
    return Plan(tuple(decisions), rewriter.applied, rewriter.declined)


def _decisions(node: Node, planner: Planner) -> Iterator[Decision]:
    if node.op in (LINK, CARRY):
        return
    dtype, reason = planner.choices[node]
    source, scope, repeats = source_of(node), node.region.scope, _repeats(node)
    dtype = dtype or first_dtype(node.eqn)
    moved = node in planner.moves
    if cause := not moved and cause_in_derivative(node.eqn, planner.policy):
        reason += f"; {cause}"
    yield Decision(node.op, dtype, reason, source, scope, moved, repeats * flops_of(node.eqn))
    for eqn in equations_inside(node.eqn) if moved else hidden_products(node):
        why = f"inside {node.op}: {reason}"
        flops = repeats * flops_of(eqn)
        yield Decision(eqn.primitive.name, first_dtype(eqn), why, source, scope, moved, flops)


def hidden_products(node: Node) -> Iterator[compat.Equation]:
    """The matmuls and convolutions inside a primitive that the planner does not enter."""
    if node.op not in ops.RETYPABLE and node.op not in (LINK, CARRY):
        yield from (e for e in equations_inside(node.eqn) if e.primitive.name in ops.WHITE)


def first_dtype(eqn: compat.Equation) -> Any:
    """The dtype of the first floating operand, or else of the first operand or result."""
    avals: list[Any] = [v.aval for v in eqn.invars or eqn.outvars]
    dtypes = [aval.dtype for aval in avals if hasattr(aval, "dtype")]
    floating = (dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
    return next(floating, dtypes[0] if dtypes else None)


def flops_of(eqn: compat.Equation) -> int:
    if eqn.primitive.name == ops.ATTENTION:
        return int(eqn.params[IMPLEMENTATION].flops)
    if eqn.primitive.name not in ops.WHITE:
        return 0
    sizes = (*shape_of(eqn.outvars[0]), contracted_size(eqn))
    zeros_skipped = math.prod(eqn.params.get("lhs_dilation", ()))
    return 2 * math.prod(map(_known, sizes)) // int(zeros_skipped)


def _known(size: Any) -> int:
    return 1 if jax.export.is_symbolic_dim(size) else int(size)


def _repeats(node: Node) -> int:
    return math.prod(_known(n.eqn.params["length"]) for n in node.callers() if n.op == "scan")
