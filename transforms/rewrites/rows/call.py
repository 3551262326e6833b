"""Hands a region's equations to the row kernel.

They go into a checkpoint, which the planner and the reports see through. So the kernel changes no
dtype of the plan: the interpreter calls it with the planned checkpoint as its reference.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from .... import compat, devices
from ....kernels.rows.call import RowCall
from ....kernels.rows.formulas import COLUMNS
from ....kernels.rows.frame import Unreadable
from ....kernels.rows.kernel import read_kernel
from ....policy import Policy
from ...ir.costs import is_large
from ...ir.graph import Node, flood
from ..fusion import planned_op, run_at
from ..listed_ops import lacks_ops
from ..rule import Declined, Match, require, require_rewritable
from .region import Region, operands_of, result_of

MOST_MATRICES = 4  # The kernel holds a tile of each in registers.


def runs_kernel(aval: Any, policy: Policy) -> bool:
    """Whether the device has the kernel, and the array is large enough to gain from it."""
    is_hopper = devices.capability_of(policy.device) == devices.HOPPER
    return is_hopper and compat.HAS_MOSAIC_KERNELS and is_large(aval)


def fuse_region(name: str, summary: str, region: Region) -> Match:
    nodes, context, policy = region.nodes, region.context, region.context.policy
    covered = region.covered
    require_rewritable(covered, policy)
    require(not lacks_ops(policy), f"{policy.device.name} may not run some ops")
    inside = set(nodes)
    reads = dict.fromkeys(x for node in nodes for x in operands_of(node))
    operands = [x for x in reads if context.makers.get(x) not in inside]
    # The backward pass would need a launch of its own to get a sum over the rows again.
    results = [
        result_of(node)
        for node in reversed(nodes)
        if not inside.issuperset(context.readers[result_of(node)]) or _sums_rows(node, region)
    ]
    matrices = sum(map(region.is_matrix, operands))
    require(matrices <= MOST_MATRICES, f"it reads {matrices} arrays of its own size")
    # Any region that was matched so far may yet be fused. Each is listed under all its equations.
    matched = context.facts.kernels.setdefault(context.body, {})
    waits = _waits_for_itself(region, matched)
    require(not waits, "it reads what has to wait for its own results")
    varying = {y.aval.manual_axis_type for y in results}
    require(len(varying) == 1, "its results vary over different axes of a shard_map")

    eqn = compat.checkpoint_equation([node.eqn for node in nodes], operands, results)
    program = compat.closed(compat.programs_of(eqn)[0])
    # Equal layers share one program, so that their kernels are read and lowered once.
    known, key = context.facts.kernels, (compat.fingerprint(program), region.frame)
    try:
        if key not in known:
            known[key] = program, *run_at(region.anchor, lambda: read_kernel(program, region.frame))
    except Unreadable as reason:
        raise Declined(str(reason)) from None
    program, kernel, labels = known[key]
    columns = region.frame.shape[-1]
    require(kernel.has_tile_for(columns), f"the kernel has no tile for rows of {columns:,}")
    op = planned_op(region.anchor, policy, program, name=name, kernels=(kernel,), labels=labels)
    for node in nodes:
        matched.setdefault(node, []).append(nodes)
    places = tuple(context.positions[node] for node in nodes)
    return Match(summary, covered, nodes[-1], [eqn], (op, places), RowCall(op), op)


def _sums_rows(node: Node, region: Region) -> bool:
    frame, shape = region.frame, result_of(node).aval.shape
    is_along_rows = frame.column in node.eqn.params.get("axes", ())
    has_only_columns = frame.extent_of(frame.axes_of(shape)) == {COLUMNS}
    return region.reads_matrix(node) and has_only_columns and not is_along_rows


def _waits_for_itself(region: Region, matched: Mapping[Node, list[list[Node]]]) -> bool:
    """Whether an operand comes of a result, or an effect would have to wait for the last.

    Each result of another region in `matched` has to wait for all the operands of that region.
    """
    inside, made = set(region.nodes), set(map(result_of, region.nodes))
    readers, positions = region.context.readers, region.context.positions
    last = positions[region.nodes[-1]]
    end = max(positions[n] for n in (*inside, *matched))

    def onward(x: Any) -> list[Any]:
        nodes = [n for n in readers[x] if n and n not in inside and positions[n] <= end]
        others = (own for n in nodes for own in matched.get(n, ()) if inside.isdisjoint(own))
        return [y for n in itertools.chain(nodes, *others) for y in n.eqn.outvars]

    return any(
        x not in made if n in inside else n.eqn.effects and positions[n] < last
        for x in flood(made, onward)
        for n in filter(None, readers[x])
    )
