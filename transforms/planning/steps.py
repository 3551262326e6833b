"""The plan as the interpreter reads it: pure, hashable data in the shape of the jaxpr."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ... import compat, ops
from ...compat import Construct
from ...kernels import cpu_matmul
from ...kernels.cpu_matmul import Form
from ...kernels.float8.matmul import Float8
from ...policy import Policy
from ..ir import regions
from ..ir.costs import LARGE, contracted_size, size_of
from ..ir.dtypes import F32, Dtype
from ..ir.graph import Body, Node, Value, leaves_of
from ..ir.originals import Signature
from ..ir.regions import Region
from . import cpu_placement, projections
from .epilogues import Epilogue, epilogues_in
from .gradient_dtypes import held_in_float32, narrows_in_checkpoint
from .op_classes import is_plannable
from .planner import Planner, ValueFacts
from .products.verdicts import Verdict, by_signature
from .value_ranges import PLAIN
from .value_uses import Uses


class RuleContext(NamedTuple):
    """The surroundings of a custom derivative, for planning its rules when JAX asks for them."""

    policy: Policy
    region: Region
    inputs: tuple[ValueFacts, ...]
    outputs: tuple[Uses, ...]
    verdicts: tuple[tuple[Signature, Verdict], ...]


class Placement(enum.Enum):
    DEVICE = enum.auto()
    HOST = enum.auto()
    DERIVATIVE_ON_HOST = enum.auto()


class Narrowing(NamedTuple):
    """The dtype that a loop stores arrays in, and which of its results must not be rounded."""

    dtype: np.dtype[Any]
    exact: tuple[int, ...]


class Step(NamedTuple):
    """How to run one equation.

    Attributes:
        dtype: What its floating operands are cast to.
        result: Its result dtype, for the primitives that take one as a parameter.
        cpu_form: Set for a matmul that has a faster form on this CPU.
        spread: The operands to broadcast before they are narrowed, so that their gradients are
            summed in float32.
        bias_axes: Set for a bias that is added to a matmul's float32 sums, over this many axes.
        bodies: How to run the programs inside it, or the reference of its fused op.
        site: Set for a custom derivative.
        place: Where it runs.
        refusal: The error to raise in place of moving its derivative to the host.
        mark: Whether its bodies are to be marked as settled.
        shared: The 16-bit constants of a scan, whose gradients are to be summed in float32.
        apart: Whether to keep XLA from merging this matmul with others of the same operand.
        weights: Which operand of such a matmul is cast last, so that its gradient is not rounded.
        implementation: What a rewrite calls in place of its primitive.
        wide_result: Whether the plan gives this 16-bit product a float32 result.
        vector: Which operand of such a product is one row, if a GPU has a large matrix for it.
        float8: Set for a matmul that runs in float8.
        narrowing: Set for the outermost loop that holds weights or caches in 16 bits.
    """

    dtype: Dtype = None
    result: Dtype = None
    cpu_form: Form | None = None
    spread: tuple[int, ...] = ()
    bodies: tuple["Block", ...] = ()
    site: RuleContext | None = None
    place: Placement = Placement.DEVICE
    refusal: str | None = None
    mark: bool = False
    shared: tuple[int, ...] = ()
    apart: bool = False
    weights: int | None = None
    implementation: Callable[..., Any] | None = None
    wide_result: bool = False
    vector: int | None = None
    float8: Float8 | None = None
    narrowing: Narrowing | None = None
    bias_axes: int = 0


class Block(NamedTuple):
    """How to run one jaxpr: the dtypes at its two ends, and a step for each equation.

    `widened` has the places, among its variables, of the 16-bit values to hold in float32.
    Each of `epilogues` names equations that run together.
    """

    inputs: tuple[Dtype, ...]
    steps: tuple[Step | None, ...]
    outputs: tuple[Dtype, ...]
    widened: tuple[int, ...]
    epilogues: tuple[Epilogue, ...]

    @property
    def changes_nothing(self) -> bool:
        parts = *self.inputs, *self.steps, *self.outputs
        return not self.widened and all(x is None for x in parts)


_AS_TRACED = Step()


def block_of(planner: Planner, *, restore: bool = True) -> Block:
    """The plan for a whole program. Its outputs get their traced dtypes back if `restore`."""
    root = planner.graph.root
    return _block(planner, root, [] if restore else root.outputs)


def _block(planner: Planner, body: Body, results: Sequence[Value]) -> Block:
    """The body's first outputs get the planned dtypes of `results`, and the rest their own."""
    outputs = [_change(planner, y) for y in results] + [None] * (len(body.outputs) - len(results))
    return Block(
        tuple(_change(planner, x) for x in body.inputs),
        tuple((_nested if node.bodies else _leaf)(planner, node) for node in body.nodes),
        tuple(outputs),
        widened=tuple(held_in_float32(planner, body)),
        epilogues=tuple(epilogues_in(planner, body)),
    )


def _change(planner: Planner, value: Value) -> Dtype:
    dtype = planner.dtype_of(value)
    return None if dtype is value.traced or dtype == value.traced else dtype


def _leaf(planner: Planner, node: Node) -> Step | None:
    if node.fused and planner.choices[node].dtype:
        return Step(bodies=(_reference(planner, node),))
    step, policy = _retyping(planner, node), planner.policy
    if node in planner.verdicts and step.dtype != step.result:
        step = step._replace(wide_result=True, vector=_vector(node, policy))
    if float8 := planner.float8_of(node):
        step = Step(policy.dtype, planner.result_dtype(node), float8=float8)
    elif projections.takes_bias(planner, node):
        step = step._replace(result=F32, wide_result=True, apart=True)
    elif projections.is_one_of_several(node):
        # With a float32 result, XLA would fuse their cast into the matmul.
        weights = None if step.wide_result else projections.weights_to_cast(planner, node)
        step = step._replace(apart=True, weights=weights)
    elif node.op == "add" and projections.takes_bias(planner, node.inputs[0].producer):
        step = step._replace(bias_axes=projections.bias_axes(node))
    if implementation := planner.implementations.get(node.eqn):
        step = step._replace(implementation=implementation)
    if node in planner.moves:
        return step if policy.on_cpu_already else step._replace(place=Placement.HOST)
    if cause := cpu_placement.cause_in_derivative(node.eqn, policy):
        refusal = None if policy.fallback else cpu_placement.refusal(node, cause)
        return step._replace(place=Placement.DERIVATIVE_ON_HOST, refusal=refusal)
    # The interpreter has to visit these, even where their dtypes stay.
    return None if step is _AS_TRACED and not regions.has_backup_mark(node.eqn) else step


def _vector(node: Node, policy: Policy) -> int | None:
    if node.op != "dot_general" or policy.device.platform != "cuda":
        return None
    sizes, row = [x.aval.size for x in node.inputs], contracted_size(node.eqn)
    return sizes.index(row) if row in sizes and size_of(node.eqn) >= LARGE else None


def _reference(planner: Planner, node: Node) -> Block:
    """The plan for a fused op's own equations, which run where no kernel can."""
    op, policy = node.fused, planner.policy
    assert op
    results = node.outputs[: len(op.result_types)]
    inputs = [
        facts._replace(dtype=policy.dtype, range=PLAIN, low=True)
        if i in op.narrow
        else facts._replace(dtype=x.traced)
        for i, (x, facts) in enumerate(
            zip(node.inputs, map(planner.facts_of, node.inputs), strict=True)
        )
    ]
    policy = dataclasses.replace(policy, float8=None)
    graph = cpu_placement.graph_for(op.reference, policy, Region())
    block = block_of(Planner(graph, policy, inputs, list(map(planner.uses_of, results))))
    return block._replace(outputs=tuple(_change(planner, y) for y in results))


def _retyping(planner: Planner, node: Node) -> Step:
    dtype = planner.choices[node].dtype
    if dtype is None:
        return _AS_TRACED
    same_inputs = all(x.traced == dtype for x in node.floats)
    if same_inputs and not any(_change(planner, y) for y in node.outputs):
        return _AS_TRACED
    spread: tuple[int, ...] = ()
    if dtype != F32 and node.op in ops.ELEMENTWISE and node.outputs[0].traced:
        shape = node.outputs[0].aval.shape
        spread = tuple(
            i
            for i, x in enumerate(node.inputs)
            if x.traced and x.aval.shape != shape and x.constant is None
        )
    return Step(dtype, planner.result_dtype(node), _cpu_form(planner, node), spread)


def _cpu_form(planner: Planner, node: Node) -> cpu_matmul.Form | None:
    is_bfloat16_matmul = node.op == "dot_general" and planner.choices[node].dtype == jnp.bfloat16
    if is_bfloat16_matmul and planner.policy.on_cpu_already:
        return cpu_matmul.form_for(node.eqn, in_rule=planner.is_rule)
    return None


def _nested(planner: Planner, node: Node) -> Step | None:
    construct, policy = compat.construct_of(node.eqn), planner.policy
    test = node.bodies[0] if construct is Construct.WHILE else None
    bodies = tuple(_block(planner, b, [] if b is test else node.outputs) for b in node.bodies)
    if construct is Construct.REMAT:
        results = zip(node.outputs, bodies[0].outputs, strict=True)
        dtypes = (
            policy.dtype if narrows_in_checkpoint(planner, y, node) else d for y, d in results
        )
        bodies = (bodies[0]._replace(outputs=tuple(dtypes)),)
        if implementation := planner.implementations.get(node.eqn):
            return Step(bodies=bodies, implementation=implementation)
    unchanged = all(body.changes_nothing for body in bodies)
    if construct in compat.CUSTOM_DERIVATIVES:
        if unchanged and not (is_plannable(node, policy) or policy.barred_from_derivatives):
            return None
        # The scope is kept only if it matters, so that equal layers get equal plans.
        region = node.region if policy.scopes else node.region._replace(scope="")
        inputs, outputs = map(planner.facts_of, node.inputs), map(planner.uses_of, node.outputs)
        judged = {n: v for n in leaves_of(node.bodies[0]) if (v := planner.verdicts.get(n))}
        verdicts = tuple(by_signature(judged).items())
        site = RuleContext(policy, region, tuple(inputs), tuple(outputs), verdicts)
        return Step(bodies=bodies, site=site)
    if construct is Construct.SCAN and policy.settles:
        consts = (
            node.inputs[: compat.scan_counts(node.eqn)[0]] if is_plannable(node, policy) else []
        )
        shared = tuple(i for i, x in enumerate(consts) if x.traced not in (None, F32))
        # `grad` hoists work out of a scan without the scopes around it, so its body is marked.
        return Step(bodies=bodies, mark=True, shared=shared, narrowing=_narrowing(planner, node))
    if unchanged and not compat.fails_outside_jit(node.eqn):
        return None
    # A function that has moved as a whole can share one call to the CPU with its neighbours.
    moved = construct is Construct.JIT and all(
        s and s.place is Placement.HOST for s in bodies[0].steps
    )
    place = Placement.HOST if moved else Placement.DEVICE
    return Step(bodies=bodies, place=place, narrowing=_narrowing(planner, node))


def _narrowing(planner: Planner, node: Node) -> Narrowing | None:
    found = planner.loop_storage
    if node not in found.loops or not found.loops.isdisjoint(node.callers()):
        return None
    exact = (i for i, y in enumerate(node.outputs) if y in found.exact)
    return Narrowing(planner.policy.dtype, tuple(exact))
