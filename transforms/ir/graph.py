"""A program as one flat dataflow graph, so that planning sees through its nesting.

A call (jit, remat, a custom derivative) is transparent: its body uses the caller's own values,
and its signature follows the plan. Control flow keeps its signature, so values enter and leave
it through link nodes. A body that is called twice is in the graph twice.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from ... import compat, ops
from ...compat import Construct
from ...kernels.dispatch import fused_op_of
from ...kernels.fused import FusedOp
from .dtypes import castable_dtype
from .jaxpr_utils import equations_inside, variables_of
from .regions import Region

# The ops of the nodes that stand for no equation of their own.
LINK, CARRY = "<link>", "<carry>"


class Value:
    """One array of the program."""

    __slots__ = ("aval", "constant", "consumers", "producer", "traced")

    def __init__(self, aval: Any, producer: "Node | None" = None, constant: Any = None) -> None:
        self.aval = aval
        self.traced = castable_dtype(aval)
        self.producer = producer
        self.constant = None if isinstance(constant, jax.core.Tracer) else constant
        self.consumers: list[Node] = []


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One equation at one call site."""

    op: str
    eqn: compat.Equation
    region: Region
    parent: "Node | None"
    inputs: list[Value] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    floats: list[Value] = dataclasses.field(default_factory=list)  # The castable inputs.
    bodies: Sequence["Body"] = ()

    def read(self, values: Iterable[Value]) -> None:
        for value in values:
            self.inputs.append(value)
            if value.traced:
                self.floats.append(value)
            if not self.bodies:
                value.consumers.append(self)

    @property
    def fused(self) -> FusedOp | None:
        """The fused op that it calls, if a rewrite made it for the planner to narrow."""
        op = fused_op_of(self.eqn)
        return op if op and op.narrow else None

    @property
    def is_product(self) -> bool:
        """Whether it is a matmul or a convolution, or a fused op that has some."""
        return self.op in ops.WHITE or bool(self.fused and self.fused.flops)

    @property
    def narrowable(self) -> list[Value]:
        """The inputs that are cast to the dtype that is chosen for it."""
        return [self.inputs[i] for i in self.fused.narrow] if self.fused else self.floats

    def callers(self) -> Iterator["Node"]:
        """The equations that this one is nested in, innermost first."""
        node = self.parent
        while node:
            yield node
            node = node.parent


@dataclasses.dataclass(eq=False, slots=True)
class Body:
    """One jaxpr at one call site, with a node for each equation."""

    program: compat.Program
    inputs: Sequence[Value]
    nodes: list[Node]
    outputs: list[Value]


class Graph:
    """The dataflow of a program. It does not look inside the primitives named in `whole`.

    A graph `for_matching` also shows the insides of random samplers, and has links around each
    custom derivative, so that no pattern can cross one unnoticed.

    Attributes:
        root: The program, nested as it was traced.
        nodes: Links, and the equations that have no body. Producers come before their
            consumers, except on the way round a loop.
    """

    def __init__(
        self,
        program: compat.Program,
        region: Region,
        whole: frozenset[str],
        for_matching: bool = False,
    ) -> None:
        self._whole, self._for_matching = whole, for_matching
        self.nodes: list[Node] = []
        inputs = [Value(v.aval) for v in compat.jaxpr_of(program).invars]
        self.root = self._body(program, inputs, region, None)

    def _body(
        self, program: compat.Program, inputs: Sequence[Value], region: Region, parent: Node | None
    ) -> Body:
        jaxpr = compat.jaxpr_of(program)
        env = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, compat.consts_of(program), strict=True):
            env[var] = Value(var.aval, constant=const)

        def read(atom: Any) -> Value:
            return Value(atom.aval, constant=atom.val) if isinstance(atom, Literal) else env[atom]

        nodes = []
        for eqn in jaxpr.eqns:
            node = Node(eqn.primitive.name, eqn, region.around(eqn), parent)
            operands = [read(atom) for atom in eqn.invars]
            construct = compat.construct_of(eqn)
            is_sampler = construct and not self._for_matching and _draws_random_numbers(eqn)
            if construct is None or node.op in self._whole or is_sampler:
                self._add(node, operands, eqn.outvars)
            else:
                linked = self._for_matching and compat.has_own_derivative(eqn)
                expand = Graph._branches if linked else _EXPANSIONS.get(construct, Graph._call)
                expand(self, node, operands)
                node.read(operands)
            env.update(zip(eqn.outvars, node.outputs, strict=True))
            nodes.append(node)
        return Body(program, inputs, nodes, [read(atom) for atom in jaxpr.outvars])

    def _add(self, node: Node, operands: Iterable[Value], outvars: Iterable[Any]) -> None:
        node.read(operands)
        node.outputs = [Value(var.aval, node) for var in outvars]
        for residual in node.outputs[len(node.fused.result_types) :] if node.fused else ():
            residual.traced = None  # Only its kernel reads it, so no plan may cast it.
        self.nodes.append(node)

    def _link(self, at: Node, sources: Iterable[Value], var: Any, op: str = LINK) -> Value:
        link = Node(op, at.eqn, at.region, at.parent)
        self._add(link, sources, [var])
        return link.outputs[0]

    def _enter(
        self, node: Node, program: compat.Program, operands: list[Value], carried: range = range(0)
    ) -> Body:
        pairs = enumerate(zip(operands, compat.jaxpr_of(program).invars, strict=True))
        inputs = [self._link(node, [x], v, CARRY if i in carried else LINK) for i, (x, v) in pairs]
        return self._body(program, inputs, node.region, node)

    def _call(self, node: Node, operands: list[Value]) -> None:
        (program,) = compat.programs_of(node.eqn)
        node.bodies = [self._body(program, operands, node.region, node)]
        node.outputs = node.bodies[0].outputs

    def _branches(self, node: Node, operands: list[Value]) -> None:
        """cond, and shard_map as a cond of one branch with no index."""
        operands = operands[1:] if node.op == "cond" else operands
        node.bodies = [self._enter(node, p, operands) for p in compat.programs_of(node.eqn)]
        results = zip(node.eqn.outvars, *(body.outputs for body in node.bodies), strict=True)
        node.outputs = [self._link(node, sources, var) for var, *sources in results]

    def _scan(self, node: Node, operands: list[Value]) -> None:
        (program,) = compat.programs_of(node.eqn)
        consts, carries = compat.scan_counts(node.eqn)
        body = self._enter(node, program, operands, range(consts, consts + carries))
        node.bodies = [body]
        results = _close_loop(body.inputs[consts : consts + carries], body.outputs)
        node.outputs = [
            self._link(node, [x], v) for x, v in zip(results, node.eqn.outvars, strict=True)
        ]

    def _while(self, node: Node, operands: list[Value]) -> None:
        test, step = compat.programs_of(node.eqn)
        test_consts, consts = node.eqn.params["cond_nconsts"], node.eqn.params["body_nconsts"]
        body = self._enter(node, step, operands[test_consts:], range(consts, len(operands)))
        carries = _close_loop(body.inputs[consts:], body.outputs)
        node.bodies = [self._enter(node, test, operands[:test_consts] + carries), body]
        node.outputs = [
            self._link(node, [x], v) for x, v in zip(carries, node.eqn.outvars, strict=True)
        ]


_EXPANSIONS = {
    Construct.SCAN: Graph._scan,
    Construct.WHILE: Graph._while,
    Construct.COND: Graph._branches,
    Construct.SHARD_MAP: Graph._branches,
}


def _close_loop(carries: Sequence[Value], outputs: Sequence[Value]) -> list[Value]:
    """Feeds a loop body's first outputs back to its carries. Returns what the loop gives."""
    for carry, output in zip(carries, outputs, strict=False):
        assert carry.producer
        carry.producer.read([output])
    return [*carries, *outputs[len(carries) :]]


def _draws_random_numbers(eqn: compat.Equation) -> bool:
    """Whether this is a sampler of `jax.random`, whose arithmetic works on a dtype's exact bits."""
    avals = [v.aval for v in eqn.invars if isinstance(v.aval, jax.core.ShapedArray)]
    return (
        eqn.primitive.name == "jit"
        and any(jnp.issubdtype(aval.dtype, jax.dtypes.prng_key) for aval in avals)
        and not any(castable_dtype(aval) and aval.shape for aval in avals)
        and not any(inner.primitive.name in ops.WHITE for inner in equations_inside(eqn))
    )


def leaves_of(body: Body) -> Iterator[Node]:
    """The nodes that have no body, in program order."""
    for node in body.nodes:
        if not node.bodies:
            yield node
        for inner in node.bodies:
            yield from leaves_of(inner)


def readers_in(body: Body) -> dict[Any, list[Node | None]]:
    """The equations that read each variable of a jaxpr. None stands for the jaxpr's caller."""
    readers: dict[Any, list[Node | None]] = collections.defaultdict(list)
    for node in (*body.nodes, None):
        atoms = node.eqn.invars if node else compat.jaxpr_of(body.program).outvars
        for x in dict.fromkeys(variables_of(atoms)):
            readers[x].append(node)
    return readers


def before_reshapes(x: Value) -> Value:
    while x.producer and x.producer.op in ops.RESHAPES:
        x = x.producer.inputs[0]
    return x


def origin(x: Value) -> str | None:
    """The op that made a value's numbers, before any reshape."""
    node = before_reshapes(x).producer
    return node.op if node else None


def are_equal(x: Value, y: Value, depth: int = 4) -> bool:
    """Whether two values are one, or the same short expression written twice."""
    a, b = x.producer, y.producer
    if x is y or x.aval != y.aval:
        return x is y
    if a is None or b is None:
        known = x.constant is not None and y.constant is not None
        return known and not x.aval.shape and bool(x.constant == y.constant)
    pure = a.op in ops.RETYPABLE or a.op == "convert_element_type"
    if not (depth and pure and (a.op, len(a.inputs), 1) == (b.op, len(b.inputs), len(a.outputs))):
        return False
    operands = zip(a.inputs, b.inputs, strict=True)
    return a.eqn.params == b.eqn.params and all(are_equal(p, q, depth - 1) for p, q in operands)


def flood(seeds: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    """The seeds, and every value that `step` leads to from them."""
    reached = set(seeds)
    frontier = list(reached)
    while frontier:
        for value in step(frontier.pop()):
            if value not in reached:
                reached.add(value)
                frontier.append(value)
    return reached


def upstream(seeds: Iterable[Value], through: Callable[[Node], bool]) -> set[Value]:
    """The seeds, and the floats that reach them by way of the nodes that `through` accepts."""
    return flood(seeds, lambda v: v.producer.floats if v.producer and through(v.producer) else ())


def downstream(seeds: Iterable[Value]) -> set[Value]:
    """The seeds, and the floats computed from them."""
    return flood(seeds, lambda v: [y for node in v.consumers for y in node.outputs if y.traced])


def live_nodes(graph: Graph) -> set[Node]:
    """The nodes that a result or an effect may need."""
    effects = {node for node in graph.nodes if node.eqn.effects}
    bodies = {caller for node in graph.nodes for caller in node.callers()}
    # What decides a branch or ends a loop has no consumer.
    tests = [y for n in bodies if n.op == "while" for y in n.bodies[0].outputs]
    tests += [n.inputs[0] for n in bodies if n.op == "cond"]
    roots = [*graph.root.outputs, *tests, *(x for node in effects for x in node.inputs)]
    needed = flood(roots, lambda y: y.producer.inputs if y.producer else ())
    return effects | {y.producer for y in needed if y.producer}


def hidden_products(node: Node) -> Iterator[compat.Equation]:
    """The matmuls and convolutions inside a primitive that the planner does not enter."""
    if node.op not in ops.RETYPABLE and node.op not in (LINK, CARRY):
        yield from (e for e in equations_inside(node.eqn) if e.primitive.name in ops.WHITE)
