"""Finds the equations around a norm or an activation that one pass over its array can compute.

It works on one jaxpr, in which a call, such as `jnp.where` or `jax.nn.relu`, is one equation.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from .... import compat
from ....compat import Construct
from ....kernels.rows import reader
from ....kernels.rows.frame import Frame, Unreadable
from ...ir.graph import Node, leaves_of
from ...ir.jaxpr_utils import is_plain_call, variables_of
from ..rule import CrossesCalls, MatchContext

MOST_EQUATIONS = 96  # Two norms in a row, with their dropout, take about half as many.
LONGEST_DETOUR = 16  # GELU takes half as many equations from its input to its product with it.

_OPS = reader.ELEMENTWISE | reader.RESHAPES | {"reduce_sum", "pvary"}


def _is_simple(eqn: compat.Equation) -> bool:
    """Whether the kernel has an equation's op, or all the ops of a call."""
    if eqn.primitive.name == "reshard":  # `jnp.repeat` has two that move nothing.
        return eqn.invars[0].aval == eqn.outvars[0].aval
    if (construct := compat.construct_of(eqn)) is None:
        return eqn.primitive.name in _OPS and (eqn.primitive.name != "pow" or _is_low_power(eqn))
    program = compat.programs_of(eqn)[0]
    # The matcher runs a custom derivative's rule, which a user's own may not allow.
    has_jaxs_rule = construct is Construct.CUSTOM_JVP and compat.is_from_jax(program)
    eqns = compat.jaxpr_of(program).eqns
    return (has_jaxs_rule or is_plain_call(eqn)) and all(map(_is_simple, eqns))


def exponent_of(eqn: compat.Equation) -> float | None:
    """That of a `pow`, if it is written out."""
    atom: Any = eqn.invars[1]
    is_number = not atom.aval.shape and _is_float(atom)
    return float(atom.val) if is_number and isinstance(atom, Literal) else None


def _is_low_power(eqn: compat.Equation) -> bool:
    exponent = exponent_of(eqn)
    # Its derivative has the next lower one.
    return exponent is not None and all(map(reader.has_exponent, (exponent, exponent - 1)))


def _is_float(atom: Any) -> bool:
    return bool(jnp.issubdtype(atom.aval.dtype, jnp.floating))


def result_of(node: Node) -> Any:
    return node.eqn.outvars[0]


def operands_of(node: Node) -> list[Any]:
    return list(dict.fromkeys(variables_of(node.eqn.invars)))


class Region:
    """The equations that are taken with an anchor, whose *matrix* has the frame's shape.

    Attributes:
        nodes: Those equations, in order. There are none if the anchor leads to no matrix.
    """

    def __init__(self, anchor: Node, frame: Frame, context: MatchContext) -> None:
        self.anchor, self.frame, self.context = anchor, frame, context
        self.nodes: list[Node] = []
        if not all(isinstance(size, int) for size in frame.shape):
            return
        if frame.rows and frame.shape[-1] > 1 and self._can_take(anchor):
            caller = anchor.parent
            if caller and is_plain_call(caller.eqn) and _is_simple(caller.eqn):
                raise CrossesCalls([caller])  # What comes before and after it belongs here too.
            self.nodes = self._up_to(last) if (last := self._last()) else []

    @property
    def covered(self) -> list[Node]:
        """Its equations, and those inside its calls."""
        bodies = (body for node in self.nodes for body in node.bodies)
        return [*self.nodes, *(leaf for body in bodies for leaf in leaves_of(body))]

    def is_matrix(self, var: Any) -> bool:
        return var.aval.shape in (self.frame.shape, self.frame.grouped_shape)

    def reads_matrix(self, node: Node) -> bool:
        return any(map(self.is_matrix, operands_of(node)))

    def _can_take(self, node: Node) -> bool:
        atoms: list[Any] = [*node.eqn.invars, *node.eqn.outvars]
        # A `pvary` stays outside, so that JAX sums the gradient of what devices share.
        if node.op == "pvary" or node in self.context.facts.claimed or len(node.eqn.outvars) != 1:
            return False
        if not _is_simple(node.eqn) or any(x.aval.dtype not in reader.DTYPES for x in atoms):
            return False
        if self._is_compared_rounding(node):
            return False
        try:
            for x in atoms:
                self.frame.extent_of(self.frame.axes_of(x.aval.shape))
        except Unreadable:
            return False
        return True

    def _is_compared_rounding(self, node: Node) -> bool:
        """Whether it is the cast of `x - x.astype(bfloat16)`. The kernel would not round there."""
        if node.op != "convert_element_type" or not operands_of(node):
            return False
        readers = self.context.readers
        casts_back = (n for n in readers[result_of(node)] if n and n.op == node.op)
        meeting = {reader for n in casts_back for reader in readers[result_of(n)] if reader}
        return not meeting.isdisjoint(readers[operands_of(node)[0]])

    def _last(self) -> Node | None:
        """Follows the anchor's result to the matrix, and on while that leads to one array."""
        reached, found = [self.anchor], None
        for node in reached:
            y, room = result_of(node), MOST_EQUATIONS - len(reached)
            readers = self.context.readers[y]
            if self.is_matrix(y):
                found = node if _is_float(y) else found
                del reached[reached.index(node) + 1 :]
                readers = self._join(node)
            onward = (n for n in readers if n and n.op != "reduce_sum" and n not in reached)
            reached += itertools.islice(filter(self._can_take, onward), max(room, 0))
        return found

    def _join(self, node: Node) -> list[Node | None]:
        """The equation in which all uses of a result meet, as those of `x * sigmoid(x)` do."""
        waiting = set(self.context.readers[result_of(node)])
        for _ in range(LONGEST_DETOUR):
            if len(waiting) <= 1:
                return list(waiting)
            nodes = [n for n in waiting if n and self._can_take(n) and self.is_matrix(result_of(n))]
            if len(nodes) < len(waiting):
                break
            first = min(nodes, key=self.context.positions.__getitem__)
            waiting = waiting - {first} | set(self.context.readers[result_of(first)])
        return []

    def _up_to(self, last: Node) -> list[Node]:
        """The equations that lead to `last`, back to the arrays that have to be stored anyway."""
        before, taken = self._before(last), {last}
        # Only a norm's anchor is smaller than its matrix.
        statistics = set() if self.is_matrix(result_of(self.anchor)) else self._statistics(before)
        for node in reversed(before):
            y = result_of(node)
            readers = self.context.readers[y]
            if taken.isdisjoint(readers):
                continue
            # XLA makes a mask of random bits in one kernel, and stores only the mask.
            is_arithmetic = _is_float(y) or node.op in reader.RESHAPES
            is_inside = taken.issuperset(readers) or self._is_residual_sum(node, taken)
            if node in statistics or (self.is_matrix(y) and is_arithmetic and is_inside):
                taken.add(node)
        return sorted(taken, key=self.context.positions.__getitem__)

    def _before(self, last: Node) -> list[Node]:
        """The nearest equations that can be taken and that lead to `last`, in order."""
        found = [last]
        for node in found:
            makers = dict.fromkeys(map(self.context.makers.get, operands_of(node)))
            new = (n for n in makers if n and n not in found and self._can_take(n))
            found += itertools.islice(new, max(MOST_EQUATIONS - len(found), 0))
        return sorted(found[1:], key=self.context.positions.__getitem__)

    def _statistics(self, nodes: Sequence[Node]) -> set[Node]:
        """The equations that reduce the matrix, and those that make more small arrays of that."""
        found: set[Node] = set()
        for node in nodes:
            follows = not found.isdisjoint(map(self.context.makers.get, operands_of(node)))
            if (follows or self.reads_matrix(node)) and not self.is_matrix(result_of(node)):
                found.add(node)
        return found

    def _is_residual_sum(self, node: Node, taken: Collection[Node]) -> bool:
        """Whether it makes the array that is normalized, and is the only such sum to be stored."""

        def is_stored_sum(node: Node) -> bool:
            y = result_of(node)
            is_stored = any(each not in taken for each in self.context.readers[y])
            return node.op == "add" and is_stored and self._is_reduced(y, taken)

        return is_stored_sum(node) and not any(map(is_stored_sum, taken))

    def _is_reduced(self, var: Any, taken: Collection[Node]) -> bool:
        """Whether a taken equation reduces a matrix, or a function of it alone."""
        readers = self.context.readers[var] if self.is_matrix(var) else ()
        results = (result_of(n) for n in readers if n and n in taken and operands_of(n) == [var])
        return any(not self.is_matrix(y) or self._is_reduced(y, taken) for y in results)
