"""Which 16-bit matmuls would gain from float8, and can bear it."""

import math
from collections.abc import Iterable

from .... import devices
from ....policy import Policy
from ...ir.costs import contracted_size
from ...ir.graph import Node, Value
from ...ir.source_info import is_backward, is_recomputed
from ..op_classes import is_inner_product
from .dataflow import COPYING, ELEMENTWISE, Dataflow, before

FIRST_CHIP = 8.9
# Float8 saves time with the product of a matmul's three sides, and costs passes over its three
# arrays. So it pays from some value of 1 / (1/m + 1/n + 1/k). On an H100, a layer of width 1,024
# (values up to 820) was no faster in float8, and one of width 2,048 (from 910) was.
SMALLEST_SIDE = 850


def is_available(policy: Policy) -> bool:
    return bool(policy.float8) and (devices.capability_of(policy.device) or 0) >= FIRST_CHIP


def is_likely(node: Node, policy: Policy) -> bool:
    """Whether a product is of a size to run in float8. Rewrites ask, as they precede the plan."""
    is_plain = node.op == "dot_general" and all(map(_has_plain_type, node.inputs))
    return is_available(policy) and is_plain and _side(node) >= SMALLEST_SIDE


def obstacles(flow: Dataflow, products: Iterable[Node]) -> dict[Node, str | None]:
    """For each product, why it is not to run in float8, if there is a reason."""
    outputs = _output_layers(flow)

    def obstacle(node: Node) -> str | None:
        if node.op != "dot_general":
            return "it is no plain matmul"
        if not all(map(_has_plain_type, (*node.inputs, *node.outputs))):
            return "it has a symbolic or empty shape, or an unreduced sharding"
        if node.region.override == "float8":
            return None
        if flow.activations.issuperset(node.floats):
            return "it multiplies two activations, or weights that come of a matmul"
        if any(axes != tuple(range(len(axes))) for axes in _batch_axes(node)):
            return "its batch axes do not come first"
        if _batch_axes(node)[0] and not _has_stack(node):
            return "it has batch axes, and no stack of weights"
        if node in outputs:
            return "it is the output layer"
        return "it is too small to gain" if _side(node) < SMALLEST_SIDE else None

    return {node: obstacle(node) for node in products}


def _has_plain_type(x: Value) -> bool:
    spec = x.aval.sharding.spec
    is_known = isinstance(x.aval.size, int) and x.aval.size > 0
    return is_known and not (spec.reduced or spec.unreduced)


def _batch_axes(node: Node) -> list[tuple[int, ...]]:
    return [tuple(axes) for axes in node.eqn.params["dimension_numbers"][1]]


def _has_stack(node: Node) -> bool:
    """Whether one operand is a stored array that the other is not. A one-hot matrix is none."""

    def stored(x: Value) -> set[Value]:
        return {v for v in before([x], COPYING) if v.traced and v.aval.shape and not v.producer}

    return stored(node.inputs[0]) != stored(node.inputs[1])


def _side(node: Node) -> float:
    k = contracted_size(node.eqn)
    # An operand's cost goes with the side that it lacks, and is shared by the matmuls that read it.
    x, y = node.inputs
    batch = math.prod(x.aval.shape[axis] for axis in _batch_axes(node)[0])
    sides = k, y.aval.size // (batch * k) * _readers(x), x.aval.size // (batch * k) * _readers(y)
    return 1 / math.fsum(1 / n for n in sides)


def _readers(x: Value) -> int:
    return max(
        sum(n.is_product and not is_backward(n) and not is_recomputed(n) for n in x.consumers), 1
    )


def _output_layers(flow: Dataflow) -> set[Node]:
    """The products that give logits, and the last ones of the forward pass that follow another."""
    forward = {n for n in flow.graph.nodes if not is_backward(n) and not is_recomputed(n)}
    # A loss may end in an inner product, and an optimizer may multiply the gradients.
    layers = [n for n in forward if n.is_product and not is_inner_product(n)]
    inner = before((x for node in layers for x in node.narrowable), forward.__contains__)
    scored = set(flow.reaching(flow.operands("exp", "logistic"), ELEMENTWISE))
    last = (n for n in flow.products if n in forward and n.outputs[0] not in inner)
    found = {n for n in last if n in scored or not flow.activations.isdisjoint(n.floats)}
    # A softmax sums its exponentials. A fused one takes what joins its logits in float32.
    summed = before(flow.operands("reduce_sum"), COPYING)
    logits = [n.inputs[0] for n in flow.nodes("exp") if n in forward and n.outputs[0] in summed]
    logits += [x for n in layers if n.fused for x in n.floats if x not in n.narrowable]
    return found.union(flow.reaching(logits, ELEMENTWISE))
