"""Recognises a softmax among its primitives, walking back from its result."""

import math

from ..graph import Node
from .axes import Labelled, labelled
from .constants import Constants

# No attention has this many ops in a row between a matmul and its softmax.
LONGEST_STRETCH = 16


class SoftmaxSearch:
    """One walk back.

    Attributes:
        interior: The nodes passed on the way.
        axis: The label of the softmax's axis.
        changed_after: Whether its result is scaled or masked, as by dropout.
    """

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.interior: list[Node] = []
        self.axis: int | None = None
        self.changed_after = False

    def strip(self, x: Labelled) -> Labelled:
        """What `x` is a copy of."""
        *copies, source = x.sources()
        self.interior += [copy.node for copy in copies]
        return source

    def input_of(self, weights: Labelled) -> Labelled | None:
        """The input of the softmax that gives `weights`, if one does."""
        for _ in range(LONGEST_STRETCH):
            weights = self.strip(weights)
            if weights.op not in ("div", "mul", "select_n"):
                return None
            self.interior.append(weights.node)
            if weights.op == "div" and (exponent := self._exponent(*weights.operands())):
                return self._unshifted(exponent)
            self.changed_after = True
            dynamic = [x for x in weights.operands() if x.value.traced and x.axes == weights.axes]
            computed = [x for x in dynamic if self.constants[x.value] is None]
            if not computed:
                return None
            weights = computed[0]
        return None

    def _exponent(self, top: Labelled, bottom: Labelled) -> Labelled | None:
        """`x`, where `top / bottom` is `exp(x) / sum(exp(x))`."""
        top = self.strip(top)
        if top.op != "exp":
            return None
        self.axis = self._reduced_axis(bottom, "reduce_sum", top)
        self.interior.append(top.node)
        return None if self.axis is None else top.operands()[0]

    def _reduced_axis(self, total: Labelled, op: str, x: Labelled) -> int | None:
        """The one axis over which `total` reduces `x`, with the others still in their places."""
        total = self.strip(total)
        missing = [label for label in x.axes if label not in total.axes]
        if total.op != op or len(missing) != 1:
            return None
        operand, axes = total.node.inputs[0], total.node.eqn.params["axes"]
        kept = iter(total.labels)
        labels = [missing[0] if i in axes else next(kept) for i in range(operand.aval.ndim)]
        self.interior.append(total.node)
        return missing[0] if self.strip(labelled(operand, labels)) == self.strip(x) else None

    def _unshifted(self, x: Labelled) -> Labelled:
        """The scores, where `x` is `scores - max(scores)`. Otherwise `x` itself."""
        x, mark = self.strip(x), len(self.interior)
        if x.op == "sub":
            scores, top = x.operands()
            while (top := self.strip(top)).op in ("stop_gradient", "max"):
                rest = [y for y in top.operands() if self.constants.scalar(y.value) != -math.inf]
                if len(rest) != 1:
                    break
                self.interior.append(top.node)
                top = rest[0]
            if self._reduced_axis(top, "reduce_max", scores) == self.axis:
                self.interior.append(x.node)
                return scores
        del self.interior[mark:]
        return x
