"""The plan as the user reads it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .. import compat, display, names, ops
from . import plan_view
from .graph import CARRY, IMPLEMENTATION, LINK, Node, Value, equations_inside
from .placement import cause_in_derivative
from .planner import Planner
from .rewrites.base import Rewrite
from .rewrites.driver import Rewriter
from .roles import contracted_size, shape_of
from .sources import source_of
from .steps import Dtype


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
        size: The elements of its largest operand or result, over those steps too.

    Example:
        >>> import amptool, jax.numpy as jnp
        >>> (decision,) = amptool.autocast(jnp.exp).explain(jnp.ones(3)).decisions
        >>> decision.primitive, str(decision.dtype), decision.reason
        ('exp', 'float32', 'on the black list')
    """

    primitive: str
    dtype: Any
    reason: str
    source: str
    scope: str
    on_cpu: bool = False
    flops: int = 0
    size: int = 0


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(display.Report):
    """What `autocast` does to one call. It prints as a report of one screen.

    Attributes:
        decisions: One for each op, in program order, looking inside jit, control flow and
            custom derivatives.
        rewrites: One entry for each place where a subgraph was replaced.
        declined: The near misses: places that a rewrite left alone, each with the reason.
        casts: How many conversions the plan adds to the forward pass. An array that several ops
            need in one dtype counts once.
        title: The level, dtype and device that were planned for.

    Example:
        >>> import amptool, jax.numpy as jnp
        >>> plan = amptool.autocast(jnp.matmul).explain(jnp.ones((2, 3)), jnp.ones((3, 4)))
        >>> plan.low_precision_flops, plan.casts
        (1.0, 3)
        >>> [(row["primitive"], row["dtype"], row["flops"]) for row in plan.rows()]
        [('dot_general', 'bfloat16', 48)]
    """

    decisions: tuple[Decision, ...]
    rewrites: tuple[Rewrite, ...] = ()
    declined: tuple[Rewrite, ...] = ()
    casts: int = 0
    title: str = "Plan"

    @property
    def low_precision_flops(self) -> float:
        """The share of matmul and convolution FLOPs that run in 16 bits, from 0 to 1."""
        low = sum(d.flops for d in self.decisions if d.dtype in names.LOW_DTYPES.values())
        return low / (sum(d.flops for d in self.decisions) or 1)

    def rows(self) -> list[dict[str, Any]]:
        """The decisions, as dicts of Python numbers and strings."""
        return [display.plain(decision) for decision in self.decisions]

    def _parts(self) -> Iterator[display.Part]:
        return plan_view.parts_of(self)


def describe(planner: Planner, rewriter: Rewriter) -> Plan:
    decisions = (d for node in planner.graph.nodes for d in _decisions(node, planner))
    policy = planner.policy
    level = "As written" if policy.level == "O0" else f"{policy.level} in {policy.dtype}"
    title = f"{level} on {policy.device.name}"
    return Plan(tuple(decisions), rewriter.applied, rewriter.declined, _casts(planner), title)


def _casts(planner: Planner) -> int:
    reads: set[tuple[Value, Dtype]] = {
        (y, y.traced) for y in planner.graph.root.outputs if y.traced
    }
    for node, (dtype, _) in planner.choices.items():
        # A fused attention narrows its queries, keys and values, and not its bias.
        narrowed = node.floats[:3] if node.op == ops.ATTENTION else node.floats
        reads.update((x, dtype if dtype and x in narrowed else x.traced) for x in node.floats)
    arrays = ((x, dtype) for x, dtype in reads if x.constant is None or x.aval.shape)
    return sum(planner.dtype_of(x) != dtype for x, dtype in arrays)


def _decisions(node: Node, planner: Planner) -> Iterator[Decision]:
    if node.op in (LINK, CARRY):
        return
    dtype, reason = planner.choices[node]
    source, scope, repeats = source_of(node), node.region.scope, _repeats(node)
    dtype = dtype or first_dtype(node.eqn)
    moved = node in planner.moves
    if cause := not moved and cause_in_derivative(node.eqn, planner.policy):
        reason += f"; {cause}"
    costs = repeats * flops_of(node.eqn), repeats * _size(node.eqn)
    yield Decision(node.op, dtype, reason, source, scope, moved, *costs)
    for eqn in equations_inside(node.eqn) if moved else hidden_products(node):
        why = f"inside {node.op}: {reason}"
        costs = repeats * flops_of(eqn), repeats * _size(eqn)
        yield Decision(eqn.primitive.name, first_dtype(eqn), why, source, scope, moved, *costs)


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


def _size(eqn: compat.Equation) -> int:
    shapes = (getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars))
    return max((math.prod(map(_known, shape)) for shape in shapes), default=0)


def _known(size: Any) -> int:
    return 1 if jax.export.is_symbolic_dim(size) else int(size)


def _repeats(node: Node) -> int:
    return math.prod(_known(n.eqn.params["length"]) for n in node.callers() if n.op == "scan")
