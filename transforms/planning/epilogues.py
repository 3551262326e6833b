"""The matmuls that share a kernel with the activation function beside them.

    x @ up -> activation -> @ down

The activation runs in the epilogue of `up`, and its gradient in that of the gradient of `down`.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from ... import compat
from ...kernels.dispatch import planned_target
from ...kernels.epilogue.activation import can_join, gains
from ...kernels.epilogue.job import Shape
from ...kernels.fused import choose_kernel
from ...kernels.rows.call import RowCall
from ..ir.constants import Constants
from ..ir.costs import shape_of
from ..ir.graph import Body, Node
from ..ir.jaxpr_utils import variables_of
from . import projections
from .gradient_dtypes import narrows_in_checkpoint
from .planner import Planner


class Epilogue(NamedTuple):
    """The places of the three equations in their jaxpr. One of the matmuls may be missing."""

    up: int | None
    activation: int
    down: int | None


def epilogues_in(planner: Planner, body: Body) -> Iterator[Epilogue]:
    activations = [i for i, node in enumerate(body.nodes) if _can_join(planner, node)]
    if not activations:
        return
    readers: dict[Any, list[int | None]] = collections.defaultdict(list)
    for place, node in enumerate(body.nodes):
        for x in variables_of(node.eqn.invars):
            readers[x].append(place)
    for y in variables_of(compat.jaxpr_of(body.program).outvars):
        readers[y].append(None)
    # Between two activations, a matmul goes to the first.
    free = {place for place, node in enumerate(body.nodes) if _is_dense(planner, node)}
    makers = {body.nodes[place].eqn.outvars[0]: place for place in free}

    def take(place: int | None, y: Any) -> bool:
        """Takes the matmul that makes or reads an array like `y`, if it is free and would gain."""
        if place is None or place not in free or not _gains(body.nodes[place].eqn, y):
            return False
        free.remove(place)
        return True

    for place in activations:
        node = body.nodes[place]
        (y,) = node.eqn.outvars
        # The row kernel adds up the gradients of several readers, which saves more.
        if len(readers[y]) != 1:
            continue
        own = [x for x in variables_of(node.eqn.invars) if readers[x] == [place]]
        own = [] if _may_save_matmuls(node) else [x for x in own if shape_of(x) == shape_of(y)]
        up = next((makers[x] for x in own if take(makers.get(x), x)), None)
        down = next((i for i in readers[y] if take(i, y)), None)
        if (up, down) != (None, None):
            yield Epilogue(up, place, down)


def _can_join(planner: Planner, node: Node) -> bool:
    """Whether it is an activation that runs in the row kernel, between 16-bit arrays."""
    call, low = planner.implementations.get(node.eqn), planner.policy.dtype
    if not isinstance(call, RowCall) or call.op.name != "activation":
        return False
    # Inside a `shard_map`, the function's own numbers are operands too.
    live = [
        i for i, x in enumerate(node.inputs) if x.aval.size > 1 or Constants().scalar(x) is None
    ]
    if not can_join(call.kernel, live):
        return False
    (y,) = node.outputs
    matrices = (x for x in node.inputs if x.aval.shape == y.aval.shape)
    return (
        all(planner.dtype_of(x) == low for x in matrices)
        and (planner.dtype_of(y) == low or narrows_in_checkpoint(planner, y, node))
        and choose_kernel(call.op, planned_target(call.op)).kernel is not None
    )


def _is_dense(planner: Planner, node: Node) -> bool:
    """Whether it multiplies an array's last axis with a matrix, all in 16 bits."""
    if node.op != "dot_general" or node in planner.moves or node.eqn in planner.implementations:
        return False
    (summed, _), batch = node.eqn.params["dimension_numbers"]
    x, weights, y = (value.aval for value in (*node.inputs, *node.outputs))
    dtypes = {planner.choices[node].dtype, planner.result_dtype(node)}
    return (
        (tuple(summed), weights.ndim, any(batch)) == ((x.ndim - 1,), 2, False)
        and dtypes == {planner.policy.dtype}
        and not (planner.float8_of(node) or projections.is_one_of_several(node))
        and not projections.takes_bias(planner, node)
        and not any(map(compat.has_pending_sum, (x, weights, y)))
    )


def _gains(matmul: compat.Equation, matrix: Any) -> bool:
    """Whether a device's part gains, as far as an explicit mesh shows it."""
    x, y = matmul.invars[0], matmul.outvars[0]
    *rows, columns = matrix.aval.sharding.shard_shape(shape_of(matrix))
    if matrix is x:
        return gains(Shape(math.prod(rows), shape_of(y)[-1], columns))
    depth = x.aval.sharding.shard_shape(shape_of(x))[-1]
    is_whole = depth == shape_of(x)[-1]
    return matrix is y and is_whole and gains(Shape(math.prod(rows), depth, columns))


def _may_save_matmuls(node: Node) -> bool:
    """Whether a checkpoint's policy may ask for a matmul's result, and miss it in a kernel."""
    policies = (call.eqn.params["policy"] for call in node.callers() if call.op == "remat2")
    return any(x not in (None, jax.checkpoint_policies.nothing_saveable) for x in policies)
