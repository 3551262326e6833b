"""The matmuls that share a kernel with the activation function beside them.

    x @ up -> activation -> @ down

The activation runs in the epilogue of `up`, and its gradient in that of the gradient of `down`.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal

from ... import compat
from ...kernels.dispatch import planned_target
from ...kernels.epilogue.activation import can_join, gains
from ...kernels.epilogue.dense import Dense
from ...kernels.epilogue.job import Shape
from ...kernels.fused import choose_kernel
from ...kernels.rows.call import RowCall
from ...kernels.rows.kernel import row_kernel_of
from ..ir.constants import Constants
from ..ir.costs import shape_of
from ..ir.graph import Body, Node, readers_in
from ..ir.jaxpr_utils import variables_of
from . import projections
from .gradient_dtypes import narrows_in_checkpoint
from .planner import Planner

Places = tuple[int, ...]  # Of some equations in their jaxpr.
Nodes = tuple[Node, ...]


class Epilogue(NamedTuple):
    """A layer's equations. One of the two matmuls may have none."""

    up: Places
    activation: int
    down: Places


def epilogues_in(planner: Planner, body: Body) -> Iterator[Epilogue]:
    activations = [node for node in body.nodes if _can_join(planner, node)]
    if not activations:
        return
    readers, places = readers_in(body), {node: i for i, node in enumerate(body.nodes)}
    free = dict(_dense_layers(planner, body, readers))
    makers = {dense.result: nodes for nodes, dense in free.items()}
    takers = {dense.operands[0]: nodes for nodes, dense in free.items()}

    def take(nodes: Nodes | None, y: Any) -> Places:
        """Between two activations, a matmul goes to the first."""
        if nodes not in free or not _gains(free[nodes], y):
            return ()
        del free[nodes]
        return tuple(places[node] for node in nodes)

    for node in activations:
        (y,) = node.eqn.outvars
        # The row kernel adds up the gradients of several uses, which saves more.
        if sum(n.eqn.invars.count(y) if n else 1 for n in readers[y]) != 1:
            continue
        own = [x for x in variables_of(node.eqn.invars) if readers[x] == [node]]
        own = [] if _may_save_matmuls(node) else [x for x in own if shape_of(x) == shape_of(y)]
        up = next(filter(None, (take(makers.get(x), x) for x in own)), ())
        down = take(takers.get(y), y)
        if up or down:
            yield Epilogue(up, places[node], down)


def _can_join(planner: Planner, node: Node) -> bool:
    """Whether it is an activation that runs in the row kernel, between 16-bit arrays."""
    call, low = planner.implementations.get(node.eqn), planner.policy.dtype
    if not isinstance(call, RowCall) or call.op.name != "activation":
        return False
    # Inside a `shard_map`, the function's own numbers are operands too.
    is_fixed = [x.aval.size == 1 and Constants().scalar(x) is not None for x in node.inputs]
    if not can_join(row_kernel_of(call.op), (i for i, fixed in enumerate(is_fixed) if not fixed)):
        return False
    (y,) = node.outputs
    matrices = (x for x in node.inputs if x.aval.shape == y.aval.shape)
    return (
        all(planner.dtype_of(x) == low for x in matrices)
        and (planner.dtype_of(y) == low or narrows_in_checkpoint(planner, y, node))
        and choose_kernel(call.op, planned_target(call.op)).kernel is not None
    )


def _dense_layers(
    planner: Planner, body: Body, readers: Mapping[Any, list[Node | None]]
) -> Iterator[tuple[Nodes, Dense]]:
    for node in body.nodes:
        if node.op != "dot_general" or any(isinstance(x, Literal) for x in node.eqn.invars):
            continue
        if projections.is_one_of_several(node) or projections.takes_bias(planner, node):
            continue
        spellings: list[Nodes] = [(node,)]
        match readers[node.eqn.outvars[0]]:
            case [Node(op="transpose") as reader]:
                spellings.insert(0, (node, reader))
        for nodes in spellings:
            dense = Dense(*(each.eqn for each in nodes))
            if dense.is_valid and all(_is_plain(planner, each) for each in nodes):
                yield nodes, dense
                break


def _is_plain(planner: Planner, node: Node) -> bool:
    """Whether the plan runs it in 16 bits, and does nothing else to it."""
    if node in planner.moves or node.eqn in planner.implementations or planner.float8_of(node):
        return False
    dtypes = {planner.choices[node].dtype, planner.result_dtype(node)}
    arrays = (x.aval for x in (*node.inputs, *node.outputs))
    return dtypes == {planner.policy.dtype} and not any(map(compat.has_pending_sum, arrays))


def _gains(dense: Dense, matrix: Any) -> bool:
    """Whether a device's part of a matmul gains. `matrix` is its result, or its first operand."""
    x = dense.operands[0]
    *rows, columns = _shard_shape(matrix)
    depth = shape_of(dense.result if matrix is x else x)[-1]
    is_whole = matrix is x or _shard_shape(x)[-1] == depth
    return is_whole and gains(Shape(math.prod(rows), depth, columns))


def _shard_shape(atom: Any) -> tuple[int, ...]:
    """As far as an explicit mesh shows it."""
    return tuple(atom.aval.sharding.shard_shape(shape_of(atom)))


def _may_save_matmuls(node: Node) -> bool:
    """Whether a checkpoint's policy may ask for a matmul's result, and miss it in a kernel."""
    policies = (call.eqn.params["policy"] for call in node.callers() if call.op == "remat2")
    return any(x not in (None, jax.checkpoint_policies.nothing_saveable) for x in policies)
