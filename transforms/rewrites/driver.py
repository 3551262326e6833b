"""Tries the rules on each equation, and builds the rewritten program."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, Primitive

from ... import compat
from ...compat import Equation, Program
from ...policy import Policy
from ..environment import variables_of
from ..graph import IMPLEMENTATION, Body, Graph, Node
from ..sources import source_of
from . import attention, conv_transpose, label_lookup
from .base import Declined, Match, Rewrite, Rule, Scene, require, require_no_custom_rule
from .constants import Constants


class _Entry(NamedTuple):
    op: str
    rule: Rule
    pays: Callable[[Node, str | None], bool]  # By measurement, on this platform.


_RULES = {
    "attention": _Entry("dot_general", attention.match, attention.pays),
    "conv_transpose": _Entry("conv_general_dilated", conv_transpose.match, conv_transpose.pays),
    "label_lookup": _Entry("gather", label_lookup.match, label_lookup.pays),
}
_BY_OP = {entry.op: name for name, entry in _RULES.items()}

# A body that is rewritten the same way twice has to give the same jaxpr twice, as in the walker.
_rewritten: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Program]] = weakref.WeakKeyDictionary()


class Rewriter:
    """Rewrites a graph's program when it is made.

    Attributes:
        program: The result, which is the original if no rule applied.
        applied: The sites rewritten.
        declined: The near misses.
    """

    def __init__(self, graph: Graph, policy: Policy) -> None:
        self._policy = policy
        self._sites: list[tuple[str, Node, str, bool]] = []
        self._constants, self._returned = Constants(), set(graph.root.outputs)
        self.program = self._body(graph.root)

    @property
    def applied(self) -> tuple[Rewrite, ...]:
        return tuple(Rewrite(name, source_of(n), why) for name, n, why, ok in self._sites if ok)

    @property
    def declined(self) -> tuple[Rewrite, ...]:
        return tuple(Rewrite(name, source_of(n), why) for name, n, why, ok in self._sites if not ok)

    def _body(self, body: Body) -> Program:
        changes: dict[int, Equation] = {}
        key: list[Hashable] = []
        scene = Scene(self._policy, body, self._constants, self._returned)
        for i, node in enumerate(body.nodes):
            programs = [self._body(inner) for inner in node.bodies]
            if any(new is not old.program for new, old in zip(programs, node.bodies, strict=True)):
                changes[i] = node.eqn.replace(params=compat.params_with(node.eqn, programs))
                key.append((i, *programs))
            elif match := self._match(node, scene):
                changes[i] = _replacement(node, scene, match)
                key.append((i, match.implementation, *map(id, changes[i].invars)))
        if not changes:
            return body.program
        jaxpr = compat.jaxpr_of(body.program)
        cache = _rewritten.setdefault(jaxpr, {})
        if (program := cache.get(tuple(key))) is None:
            eqns = _live([changes.get(i, eqn) for i, eqn in enumerate(jaxpr.eqns)], jaxpr.outvars)
            program = cache[tuple(key)] = compat.with_equations(body.program, eqns)
        return program

    def _match(self, node: Node, scene: Scene) -> Match | None:
        policy, name = self._policy, _BY_OP.get(node.op)
        if name is None or not (policy.rewrites is None or name in policy.rewrites):
            return None
        # Those that the user names apply on any device.
        if policy.rewrites is None and not _RULES[name].pays(node, policy.device.platform):
            return None
        try:
            if match := _RULES[name].rule(node, scene):
                require_no_custom_rule(node)
                editable = all(compat.has_editable_programs(c.eqn) for c in node.callers())
                require(editable, "it is inside a primitive whose program cannot be replaced")
                self._sites.append((name, node, match.summary, True))
            return match
        except Declined as reason:
            self._sites.append((name, node, str(reason), False))
            return None


def _replacement(node: Node, scene: Scene, match: Match) -> Any:
    eqn: Any = node.eqn
    if match.fused is None:
        return eqn.replace(params={**eqn.params, IMPLEMENTATION: match.implementation})
    op, operands = match.fused
    return eqn.replace(
        primitive=Primitive(op),  # Only its name is read: it is never bound.
        invars=[scene.atoms[x] for x in operands],
        params={IMPLEMENTATION: match.implementation},
    )


def _live(eqns: list[Equation], outputs: list[Any]) -> list[Equation]:
    """The equations that the outputs still need."""
    needed = set(variables_of(outputs))
    kept = []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables_of(eqn.invars))
            kept.append(eqn)
    return kept[::-1]
