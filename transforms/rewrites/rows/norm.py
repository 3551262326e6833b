"""Finds a norm by its dataflow, whatever the spelling:

    sums -> a square root -> the array, rescaled

The sums run along the last axis, along all others, or over each example's positions in a channel or
in a group of channels. The residual sum, bias or dropout before the norm comes along, as does a sum
or an activation after it.
"""

from ....kernels.rows import reader
from ....kernels.rows.frame import Frame
from ....kernels.rows.tiling import WIDEST_TILE
from ....policy import Policy
from ...ir.costs import elements_of
from ...ir.graph import Node, Value, flood
from ..rule import Match, MatchContext, require
from .call import fuse_region, runs_kernel
from .region import Region, exponent_of

ANCHORS = frozenset({"rsqrt", "sqrt", "pow"})
WIDEST_MEASURED = 4096

_PASSES = reader.ELEMENTWISE | reader.RESHAPES | {"reshard"}


def is_faster(node: Node, policy: Policy) -> bool:
    total = _sum_before(node)
    if total is None or not runs_kernel(matrix := total.inputs[0].aval, policy):
        return False
    if _is_along_rows(total):
        return bool(matrix.shape[-1] <= WIDEST_MEASURED)
    # XLA stores the arrays of 3-D convolutions channels-first, and would transpose each of them.
    frame = _frame_of(total)
    return frame is None or len(frame.shape) - max(frame.leading, 1) <= 3


def match(node: Node, context: MatchContext) -> Match | None:
    if not (total := _sum_before(node)):
        return None
    if not (frame := _frame_of(total)):
        has_statistics = elements_of(total.outputs[0].aval) > 1 and node.op == "rsqrt"
        require(
            not has_statistics, "it has no sum for each row, channel or group, with channels last"
        )
        return None
    if not (region := Region(node, frame, context)).nodes:
        return None
    summary = (
        f"a norm over {'each example' if frame.leading else 'the batch'}, in two passes each way"
    )
    if _is_along_rows(total):
        width = frame.shape[-1]
        require(width <= WIDEST_TILE, f"the kernel has no tile for rows of {width:,}")
        summary = "a norm of each row, in one pass each way"
    has_tail = any(_needs_tail(leaf, region) for leaf in region.covered)
    require(not has_tail, "the kernel's erfc would round small results to 0")
    return fuse_region("norm", summary, region)


def _frame_of(total: Node) -> Frame | None:
    """The matrices whose rows or columns a sum runs over, if it does."""
    shape, axes = total.inputs[0].aval.shape, sorted(total.eqn.params["axes"])
    summed = [i for i in axes if shape[i] != 1]
    kept = [i for i, n in enumerate(shape) if n != 1 and i not in axes]
    last = len(shape) - 1
    if [last] in (summed, kept):  # A layer norm, or a batch norm.
        return Frame(shape)
    if not summed or axes[0] == 0:
        return None
    if axes == [*range(axes[0], last)]:  # [examples, *positions, channels]
        return Frame(shape, axes[0])
    if axes == [*range(axes[0], last - 1), last] and shape[-2] != 1:  # [..., groups, members]
        return Frame((*shape[:-2], shape[-2] * shape[-1]), axes[0], shape[-1])
    return None


def _needs_tail(node: Node, region: Region) -> bool:
    """Whether it is an `erfc` that does more than gate an array, as it does in GELU."""
    return node.op == "erfc" and not all(
        each.op == "mul" and all(map(region.is_matrix, each.inputs))
        for each in node.outputs[0].consumers
    )


def _is_along_rows(total: Node) -> bool:
    shape = total.inputs[0].aval.shape
    return [axis for axis in total.eqn.params["axes"] if shape[axis] != 1] == [len(shape) - 1]


def _sum_before(node: Node) -> Node | None:
    """The sum that a root's operand is computed from, with no array larger than that between."""
    if node.op == "pow" and exponent_of(node.eqn) not in (0.5, -0.5):
        return None
    size = elements_of(node.outputs[0].aval)

    def operands(x: Value) -> list[Value]:
        if x.producer and x.producer.op in _PASSES and elements_of(x.aval) <= size:
            return x.producer.inputs
        return []

    makers = (x.producer for x in flood(node.inputs, operands) if elements_of(x.aval) <= size)
    sums = (
        n for n in makers if n and n.op == "reduce_sum" and n.floats and n.floats[0].aval.ndim > 1
    )
    return max(sums, key=lambda n: elements_of(n.inputs[0].aval), default=None)
