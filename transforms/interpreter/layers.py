"""Runs an activation and the matmuls beside it as one equation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import compat
from ...compat import Equation, Program
from ...kernels.epilogue.dense import Dense
from ...kernels.epilogue.layer import Layer
from ...kernels.rows.call import RowCall
from ..planning.epilogues import Epilogue
from ..planning.steps import Placement, Step
from .environment import Environment


class LayerStep(NamedTuple):
    """How to run that equation. `step` is the activation's own."""

    up: Dense | None
    activation: Equation
    step: Step
    down: Dense | None
    place: Placement = Placement.DEVICE


Work = list[tuple[Equation, Step | LayerStep | None]]


def grouped(eqns: Sequence[Equation], steps: Sequence[Any], epilogues: Sequence[Epilogue]) -> Work:
    """The equations with their steps. Those of a layer are one, where the last of them was."""
    left = dict(enumerate(zip(eqns, steps, strict=True)))
    for before, place, after in epilogues:
        places = *before, place, *after
        operands = [x for i in places for x in left.pop(i)[0].invars]
        up, down = (Dense(*(eqns[i] for i in own)) if own else None for own in (before, after))
        whole = compat.without_scopes(eqns[places[-1]]).replace(invars=operands)
        left[places[-1]] = whole, LayerStep(up, eqns[place], steps[place], down)
    return [left[i] for i in sorted(left)]


def apply(layer: LayerStep, env: Environment, retrace: Callable[..., Program]) -> Any:
    up, eqn, step, down, _ = layer
    (body,), call = step.bodies, step.implementation
    assert isinstance(call, RowCall)
    index = eqn.invars.index(up.result) if up else None
    with compat.context_of(eqn):
        op = call.planned(functools.partial(retrace, block=body, mark=False), copies=[1])
        pairs = enumerate(zip(eqn.invars, body.inputs, strict=True))
        others = [env.read(x, dtype) for i, (x, dtype) in pairs if i != index]

    def read(dense: Dense | None, first: int) -> list[Any]:
        if not dense:
            return []
        with compat.context_of(dense.matmul):
            return [env.read(x, op.result_types[0].dtype) for x in dense.operands[first:]]

    return Layer(op, eqn, up, index or 0, down)(read(up, 0), others, read(down, 1))
