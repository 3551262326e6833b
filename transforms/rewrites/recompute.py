"""GELU and its like, recomputed in the backward pass from their 16-bit input.

XLA will not evaluate a `tanh` twice, so it writes that float32 intermediate out in the forward
pass, and another one for the gradient. Under `checkpoint`, and with a barrier that keeps the
gradient's rounding, each pass is one kernel that reads and writes 16 bits.
"""

from jax import lax
from jax.extend.core import Var

from ... import compat, ops
from ..environment import variables_of
from ..graph import Node, Value
from .base import Match, Scene, require_free_hand

ANCHORS = ("tanh", "erf", "erfc")
# Smaller activations stay in the GPU's cache, where the extra traffic costs little.
SMALLEST_ACTIVATION = 2**22
# No activation function takes more ops.
LONGEST_STRETCH = 16

_POINTWISE = ops.ELEMENTWISE | ops.POWERS | {"copy"}


def pays(node: Node, platform: str | None) -> bool:
    size = node.outputs[0].aval.size
    return platform == "cuda" and isinstance(size, int) and size >= SMALLEST_ACTIVATION


def match(node: Node, scene: Scene) -> Match | None:
    # At OD the input is float32, and inside a checkpoint the user has chosen what to save.
    remat = any(compat.construct_of(c.eqn) is compat.Construct.REMAT for c in node.callers())
    if scene.policy.level == "OD" or remat or not (x := _linear_result_before(node)):
        return None
    stretch = _stretch_from(x, scene)
    # A tanh at the end has only its own result to save.
    if node is not next((n for n in stretch[:-1] if n.op in ANCHORS), None):
        return None
    *interior, last = stretch
    escapes = (y for n in interior for y in n.outputs if not set(stretch).issuperset(y.consumers))
    if any(escapes) or any(y in scene.returned for n in interior for y in n.outputs):
        return None
    require_free_hand(stretch, scene.policy)

    source, stored = scene.atoms[x], Var(x.aval)
    barrier = last.eqn.replace(
        primitive=lax.optimization_barrier_p, invars=[source], outvars=[stored], params={}
    )
    eqns = [n.eqn for n in stretch]
    checkpoint = compat.checkpoint_equation(eqns, source).replace(invars=[stored])
    return Match(
        "an activation function, recomputed for its gradient", last, [barrier, checkpoint], ()
    )


def _linear_result_before(node: Node) -> Value | None:
    """The result of a matmul or convolution, with its bias, that `node` is a function of."""
    x = node.inputs[0]
    for _ in range(LONGEST_STRETCH):
        if x.producer is None or x.producer.op not in _POINTWISE | ops.WHITE:
            return None
        arrays = [y for y in x.producer.floats if y.aval.shape == x.aval.shape]
        biased = x.producer.op == "add" and len(arrays) == 1 and len(x.producer.floats) == 2
        source = arrays[0].producer if biased else x.producer
        if source and source.op in ops.WHITE:
            return x
        if not arrays:
            return None
        x = arrays[0]
    return None


def _stretch_from(x: Value, scene: Scene) -> list[Node]:
    """The pointwise equations of this jaxpr that depend on `x` and literals alone, in order."""
    if x not in scene.atoms:
        return []
    known, stretch, frontier = {scene.atoms[x]}, [], list(x.consumers)
    while frontier and len(stretch) < LONGEST_STRETCH:
        node = frontier.pop()
        ready = known.issuperset(variables_of(node.eqn.invars))
        if ready and node.op in _POINTWISE and node in scene.positions and node not in stretch:
            stretch.append(node)
            known.update(node.eqn.outvars)
            frontier += node.outputs[0].consumers
    return sorted(stretch, key=scene.positions.__getitem__)
