"""Finds an activation function before a matmul, with its bias and its gate.

    (+ bias) -> x * f(x), where f has a tanh, an erf or a sigmoid -> (times a gate) -> matmul

The kernel uses the chip's own `tanh`, and sums the bias's gradient as it goes.
"""

from .... import ops
from ....kernels.rows.frame import Frame
from ....policy import Policy
from ...ir.graph import Node, Value, flood, origin
from ...planning.products import float8
from ..rule import Match, MatchContext, require
from .call import fuse_region, runs_kernel
from .region import Region, operands_of

ANCHORS = frozenset({"tanh", "erf", "erfc", "logistic"})

_PASSES = ops.ELEMENTWISE | ops.RESHAPES | {"convert_element_type", "copy"}
_COPIES = "split", "slice", "transpose", "concatenate"


def is_faster(node: Node, policy: Policy) -> bool:
    # XLA runs a sigmoid at full speed, and finds float8's scale in the same pass.
    if node.op == "logistic" and any(float8.is_likely(n, policy) for n in _matmuls_after(node)):
        return False
    return runs_kernel(node.outputs[0].aval, policy)


def match(node: Node, context: MatchContext) -> Match | None:
    if not _matmuls_after(node):
        return None
    region = Region(node, Frame(node.outputs[0].aval.shape), context)
    after = (n for n in region.nodes if context.positions[n] > context.positions[node])
    if not any(n.op == "mul" and sum(map(region.is_matrix, operands_of(n))) > 1 for n in after):
        return None
    for x in (x for n in region.nodes for x in operands_of(n) if region.is_matrix(x)):
        maker = context.makers.get(x)
        # XLA has a matmul write its result in any layout.
        op = maker.op if maker and origin(maker.outputs[0]) != "dot_general" else None
        require(op not in _COPIES, f"its input comes of a {op}, which XLA fuses with it")
    return fuse_region("activation", "an activation function, in one pass each way", region)


def _matmuls_after(node: Node) -> list[Node]:
    """The matmuls and convolutions that it reaches through elementwise ops alone."""

    def onward(y: Value) -> list[Value]:
        # Two matrices that are added are a residual stream, which would lead through all layers.
        readers = (n for n in y.consumers if n.op in _PASSES and not _adds_matrices(n))
        return [z for reader in readers for z in reader.outputs]

    return [n for y in flood(node.outputs, onward) for n in y.consumers if n.op in ops.WHITE]


def _adds_matrices(node: Node) -> bool:
    return node.op == "add" and all(x.aval.shape == node.outputs[0].aval.shape for x in node.inputs)
