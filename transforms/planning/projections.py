"""The matmuls that make an attention kernel's operands.

XLA fuses nothing into a kernel, so whatever it does between the two is a pass over memory.
"""

import itertools

from ... import ops
from ..ir.costs import elements_of, is_large
from ..ir.dtypes import F32
from ..ir.graph import Node, Value, before_reshapes
from .planner import Planner

_MOST_STEPS = 16  # A bias, a scale, a rotary embedding and their shardings take no more.
_VIEWS = ops.RESHAPES | {"reshard", "sharding_constraint", "name"}
_EDITS = frozenset({"add", "sub", "mul", "div", "neg", "split", "slice", "concatenate"})


def is_one_of_several(node: Node) -> bool:
    """Whether it shares an operand with other matmuls, as those of queries, keys and values do.

    XLA would merge them, copy each result out for the kernel, and copy their gradients together.
    """
    is_shared = node.op == "dot_general" and any(_is_shared(x, node) for x in node.inputs)
    return is_shared and _reaches_attention(node, _VIEWS | _EDITS)


def weights_to_cast(planner: Planner, node: Node) -> int | None:
    """Which operand holds the weights, unless a loop has cast them before its first step.

    It may be the larger one, if there are few tokens.
    """

    def likeness_to_tokens(i: int) -> tuple[bool, bool, int]:
        x = node.inputs[i]
        return planner.facts_of(x).activation, _is_shared(x, node), elements_of(x.aval)

    i = min(1, 0, key=likeness_to_tokens)
    return None if node.inputs[i] in planner.loop_storage.storage.narrow else i


def _is_shared(x: Value, node: Node) -> bool:
    return any(n.op == "dot_general" and n is not node for n in x.consumers)


def takes_bias(planner: Planner, matmul: Node | None) -> bool:
    """Whether a matmul should keep its float32 sums until a bias is added, in the same kernel.

    XLA does that only for a bias with one axis that is an argument of the whole program.
    """
    if matmul is None or matmul.op != "dot_general" or len(matmul.outputs[0].consumers) != 1:
        return False
    (y,), (add,), low = matmul.outputs, matmul.outputs[0].consumers, planner.policy.dtype
    if add.op != "add" or add.inputs[0] is not y or add.parent is not matmul.parent:
        return False
    bias = before_reshapes(add.inputs[1])
    is_argument = bias.producer is None and bias.constant is None and bias.traced == F32
    # A checkpoint could save the float32 sums.
    is_plain = all(caller.op == "jit" for caller in matmul.callers()) and y not in planner.returned
    if not (is_argument and is_plain and is_large(y.aval) and bias_axes(add)):
        return False
    is_narrow = planner.choices[add].dtype == low == planner.dtype_of(y)
    has_kernel = _reaches_attention(add, ops.RESHAPES) and not planner.float8_of(matmul)
    return is_narrow and has_kernel and planner.moves.keys().isdisjoint((matmul, add))


def bias_axes(add: Node) -> int:
    """How many of a result's last axes its bias has, or 0 if they cannot be merged into one."""
    y, bias = (x.aval for x in add.inputs)
    own = tuple(itertools.dropwhile(lambda size: size == 1, bias.shape))
    is_split = any(y.sharding.spec.partitions[y.ndim - len(own) + 1 :])
    return len(own) if 0 < len(own) < y.ndim and y.shape[-len(own) :] == own and not is_split else 0


def _reaches_attention(node: Node, passes: frozenset[str]) -> bool:
    values = node.outputs
    for _ in range(_MOST_STEPS):
        readers = {reader for y in values for reader in y.consumers}
        if any(n.fused and n.fused.capability and not n.fused.sensitive for n in readers):
            return True
        values = [y for reader in readers if reader.op in passes for y in reader.outputs]
    return False
