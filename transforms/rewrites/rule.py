"""What a rewrite rule is given, what it gives back, and the checks that all rules make."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from ... import compat
from ...kernels.fused import FusedOp
from ...policy import Policy
from ..ir.constants import Constants
from ..ir.costs import LARGE, is_large
from ..ir.graph import Body, Graph, Node, Value, live_nodes, readers_in
from ..ir.jaxpr_utils import is_plain_call
from ..ir.regions import in_scope
from ..planning.cpu_placement import cause_to_move


class Match(NamedTuple):
    """How to rewrite a jaxpr. Equations that nothing needs afterwards are dropped.

    Attributes:
        summary: What is done, for the plan.
        covered: The equations that it stands for. Of two overlapping matches the larger wins.
        node: The one of them to replace.
        eqns: What to put in its place.
        key: All that this depends on but the jaxpr, so that equal layers can share the result.
        implementation: What the interpreter calls in place of the one equation's primitive. For
            a checkpoint, its operands follow a function that plans its body, and a count of the
            copies that each result needs.
        op: The fused op among the equations.
    """

    summary: str
    covered: Collection[Node]
    node: Node
    eqns: Sequence[compat.Equation]
    key: Hashable
    implementation: Callable[..., Any] | None = None
    op: FusedOp | None = None


def reimplemented(summary: str, node: Node, implementation: Callable[..., Any]) -> Match:
    """Keeps an equation for the planner, and has the interpreter call `implementation` instead.

    That gets the operands, and the parameters as keywords. It must be hashable.
    """
    return Match(summary, [node], node, [node.eqn.replace()], implementation, implementation)


class Declined(Exception):
    """The code looks like a rule's pattern, but a precondition fails. The message says which."""


class CrossesCalls(Exception):
    """The pattern crosses these `jit` calls. They are inlined, and the rule is tried again."""

    def __init__(self, calls: Collection[Node]) -> None:
        self.calls = calls


class Facts:
    """What is known of the whole program.

    Attributes:
        order: The index of each node in `graph.nodes`.
        claimed: The nodes that larger matches cover. It is empty when a rule is first tried.
        kernels: What a rule has made of some equations, for when it meets equal ones.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.constants, self.returned = graph, Constants(), set(graph.root.outputs)
        self.claimed: set[Node] = set()
        self.kernels: dict[Hashable, Any] = {}

    @functools.cached_property
    def order(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.graph.nodes)}

    @functools.cached_property
    def live(self) -> set[Node]:
        return live_nodes(self.graph)


@dataclasses.dataclass
class MatchContext:
    """What a rule may consult: the jaxpr that its equation is in, and the whole program's facts."""

    policy: Policy
    body: Body
    facts: Facts

    @functools.cached_property
    def atoms(self) -> dict[Value, Any]:
        """The values that this jaxpr can name, and their names."""
        jaxpr = compat.jaxpr_of(self.body.program)
        atoms: dict[Value, Any] = {}
        for value, var in zip(self.body.inputs, jaxpr.invars, strict=True):
            atoms.setdefault(value, var)
        for node in self.body.nodes:
            for value, atom in zip(
                (*node.inputs, *node.outputs), (*node.eqn.invars, *node.eqn.outvars), strict=True
            ):
                atoms.setdefault(value, atom)
        return atoms

    @functools.cached_property
    def positions(self) -> dict[Node, int]:
        return {node: i for i, node in enumerate(self.body.nodes)}

    @functools.cached_property
    def makers(self) -> dict[Any, Node]:
        """The equation of this jaxpr that makes each variable, with each call taken as a whole."""
        return {y: node for node in self.body.nodes for y in node.eqn.outvars}

    @functools.cached_property
    def readers(self) -> dict[Any, list[Node | None]]:
        return readers_in(self.body)


# Gives None for an equation that is not what the rule looks for.
Rule = Callable[[Node, MatchContext], Match | None]


def is_large_on_gpu(value: Value, policy: Policy, size: int = LARGE) -> bool:
    return policy.device.platform == "cuda" and is_large(value.aval, size)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def require_rewritable(nodes: Iterable[Node], policy: Policy) -> None:
    """Declines code that the user, or the device, has a say over."""
    for node in nodes:
        region = node.region
        scoped = any(in_scope(region.scope, pattern) for pattern in policy.scopes)
        require(not (region.full_precision or scoped), "it is in a full-precision region")
        is_raised = region.override in ("float32-result", "float32")
        require(not is_raised, "an override gives a matmul more than 16 bits")
        require(not region.settled, "an inner autocast decides")
        require(not cause_to_move(node.eqn, policy), f"{node.op} runs on the CPU")
        for value in (*node.inputs, *node.outputs):
            symbolic = any(map(jax.export.is_symbolic_dim, value.aval.shape))
            require(not symbolic, "it has a symbolic shape")
            require(value.aval.size, "it is empty")


def require_no_custom_rule(node: Node) -> None:
    for call in (node, *node.callers()):
        require(not compat.has_own_derivative(call.eqn), "it is inside a custom derivative")


def require_one_function(a: Node, b: Node, reason: str) -> None:
    """Has the plain calls between two nodes inlined, or declines if others lie between them."""
    calls = set(a.callers()).symmetric_difference(b.callers())
    require(all(is_plain_call(call.eqn) and not call.eqn.effects for call in calls), reason)
    if calls:
        raise CrossesCalls(calls)
