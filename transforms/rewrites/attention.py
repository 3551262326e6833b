"""Finds attention by its dataflow, whatever the spelling and the layout of the heads:

    matmul(q, k) -> any scales, masks and biases -> softmax over the keys -> matmul with v

The search walks back from the second matmul, labelling axes as it goes.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from ... import compat, ops
from ..graph import Node, Value
from ..roles import Role, casting_of
from .attention_call import FusedAttention, Operand
from .attention_kernel import LARGEST_HEAD, MASKING_FILL, Edit
from .axes import Labelled, Labels, labelled
from .base import Declined, Match, Scene, require, require_free_hand, require_no_custom_rule

# Labels beside those of the weights' own axes, which are numbered from 0.
HEAD, VALUE_HEAD = -1, -2
# No attention has this many ops in a row between a matmul and its softmax.
LONGEST_STRETCH = 16


def pays(node: Node, platform: str | None) -> bool:
    return platform == "cuda"


def match(node: Node, scene: Scene) -> Match | None:
    for side in (0, 1):
        weights = node.inputs[side]
        if weights.traced:
            search = _Search(node, side, scene)
            if scores := search.softmax(labelled(weights, range(weights.aval.ndim))):
                return search.finish(scores)
    return None


@dataclasses.dataclass
class _Term:
    """An array that masks the scores, or is added to them."""

    array: Labelled
    negated: bool


class _Search:
    """The walk back from one matmul. `interior` gathers the nodes that the rewrite replaces."""

    def __init__(self, product: Node, side: int, scene: Scene) -> None:
        self.product, self.side, self.scene = product, side, scene
        self.constants = scene.constants
        self.interior: list[Node] = []
        self.objections: list[str] = []  # They count only once this has proved to be attention.
        self.keys: int | None = None  # The label of the softmax's axis.
        self.queries: int | None = None  # The label that a causal mask pairs with it.

    def strip(self, x: Labelled) -> Labelled:
        *copies, source = x.sources()
        self.interior += [copy.node for copy in copies]
        return source

    def softmax(self, weights: Labelled) -> Labelled | None:
        """The input of the softmax that gives `weights`, if one does."""
        for _ in range(LONGEST_STRETCH):
            weights = self.strip(weights)
            if weights.op not in ("div", "mul", "select_n"):
                return None
            self.interior.append(weights.node)
            if weights.op == "div" and (exponent := self._exponent(*weights.operands())):
                return self._unshifted(exponent)
            self.objections.append("the weights are changed after the softmax, as by dropout")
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
        self.keys = self._reduced_axis(bottom, "reduce_sum", top)
        self.interior.append(top.node)
        return None if self.keys is None else top.operands()[0]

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
                rest = [y for y in top.operands() if self._scalar(y) != -math.inf]
                if len(rest) != 1:
                    break
                self.interior.append(top.node)
                top = rest[0]
            if self._reduced_axis(top, "reduce_max", scores) == self.keys:
                self.interior.append(x.node)
                return scores
        del self.interior[mark:]
        return x

    def _scalar(self, x: Labelled) -> float | None:
        array = self.constants[x.value]
        return float(array.item()) if array is not None and array.size == 1 else None

    def edits(self, scores: Labelled) -> tuple[Labelled, list[tuple[Edit, list[_Term]]]]:
        """The product that the scores start as, and what is then done to it, in order."""
        edits: list[tuple[Edit, list[_Term]]] = []
        for _ in range(LONGEST_STRETCH):
            scores = self.strip(scores)
            if scores.op == "dot_general":
                return scores, edits[::-1]
            require(scores.op, "the scores are not a matmul's result")
            unknown = f"the scores pass through {scores.op}, which the kernel cannot apply"
            require(scores.op in ("add", "sub", "mul", "div", "select_n"), unknown)
            self.interior.append(scores.node)
            operands = scores.operands()
            at = min(range(len(operands)), key=lambda i: _distance_to_matmul(operands[i], scores))
            edits.append(self._edit(scores.node.op, operands, at))
            scores = operands[at]
        raise Declined("the scores are not a matmul's result")

    def _edit(self, op: str, operands: list[Labelled], at: int) -> tuple[Edit, list[_Term]]:
        """What an op does to the scores, which are its operand number `at`."""
        other = operands[len(operands) - 1 - at] if op != "select_n" else operands[3 - at]
        require(at == 0 or op not in ("sub", "div"), f"the scores are the right side of a {op}")
        if op in ("mul", "div"):
            factor = self._scalar(other)
            require(factor and 0 < factor < math.inf, "the scores' scale is no positive constant")
            assert factor
            return Edit("scale", factor if op == "mul" else 1 / factor), []
        if op == "select_n":
            fill = self._scalar(other)
            require(len(operands) == 3 and fill is not None, "the mask's fill is no constant")
            assert fill is not None
            causal, terms = self._factors(_Term(operands[0], negated=at == 1))
            return Edit("mask", fill, causal, len(terms)), terms
        bias = self.constants[other.value]
        if bias is not None:
            bias = -bias if op == "sub" else bias
            fill = float(bias.min())
            if self._is_causal(bias == 0, other) and self._is_causal(bias != fill, other):
                return Edit("bias", fill, causal=True), []
        return Edit("bias", terms=1), [self._smallest(_Term(other, negated=op == "sub"))]

    def _factors(self, mask: _Term) -> tuple[bool, list[_Term]]:
        """Whether a mask includes the causal one, and the rest of the conjunction that it is."""
        keep = self.constants[mask.array.value]
        if keep is not None:
            keep = keep.astype(bool) ^ mask.negated
            if keep.all() or self._is_causal(keep, mask.array):
                return not keep.all(), []
        *_, source = mask.array.sources()
        if source.op == "and" and source.value.aval.dtype == bool and not mask.negated:
            if all(x.value in self.scene.atoms for x in source.operands()):
                parts = [self._factors(_Term(x, False)) for x in source.operands()]
                return any(causal for causal, _ in parts), [t for _, ts in parts for t in ts]
        # `jnp.where` compares a mask that is not boolean with zero.
        if source.op == "ne" and source.value not in self.scene.atoms:
            array, zero = source.operands()
            if self._scalar(zero) == 0:
                return False, [self._smallest(_Term(array, mask.negated))]
        return False, [self._smallest(mask)]

    def _smallest(self, term: _Term) -> _Term:
        """The term before it was broadcast, as far back as the rewritten jaxpr can reach."""
        reachable = []
        for source in term.array.sources():
            if source.value in self.scene.atoms:
                reachable.append(source)
            if source.op == "convert_element_type":
                break
        require(reachable, "a mask or bias is made inside another function")
        return _Term(reachable[-1], term.negated)

    def _is_causal(self, keep: Any, mask: Labelled) -> bool:
        varying = [label for label, n in zip(mask.labels, keep.shape, strict=True) if n > 1]
        if len(varying) != 2 or self.keys not in varying:
            return False
        keep, queries = keep.squeeze(), varying[varying[0] == self.keys]
        keep = keep if varying[1] == self.keys else keep.T
        if self.queries not in (None, queries) or not np.array_equal(keep, np.tri(len(keep), dtype=bool)):
            return False
        self.queries = queries
        return True

    def finish(self, scores: Labelled) -> Match | None:
        """Proves the rest, given the softmax's input."""
        policy = self.scene.policy
        if _distance_to_matmul(scores, scores) == math.inf:
            return None
        product, edits = self.edits(scores)
        first, second = product.node, self.product
        nodes = [first, *self.interior, second]
        require(not self.objections, "".join(self.objections[:1]))
        require_free_hand(nodes, policy)
        for node in (first, second):
            role, reason, _ = casting_of(node, policy)
            require(role is Role.WHITE, f"a matmul is not 16-bit: {reason}")
        self._require_private(nodes)

        scale = 1.0
        for edit, _ in reversed(edits):
            if edit.kind == "scale":
                scale *= edit.number
            elif edit.kind == "mask" or edit.causal:
                require(edit.number * scale <= MASKING_FILL, f"a fill of {edit.number:g} does not mask")

        q, k = self._queries_and_keys(product)
        v, result, shared = self._values()
        require(all(x.value in self.scene.atoms for x in (q, k, v)), "its matmuls are in two functions")
        weights = second.inputs[self.side].aval.shape
        require(set(product.axes) == {i for i, n in enumerate(weights) if n != 1}, "the scores are broadcast")
        batch = [label for label in q.axes if label in k.axes and label != HEAD]
        require(set(shared) == set(batch), "the keys and values differ in their batch axes")

        sizes = {a: n for x in (q, k, v) for a, n in zip(x.labels, x.value.aval.shape, strict=True) if a is not None}
        head = max(sizes.get(HEAD, 1), sizes.get(VALUE_HEAD, 1))
        require(head <= LARGEST_HEAD, f"the head size is {head}, above cuDNN's {LARGEST_HEAD}")
        free = [label for label in q.axes if label not in k.axes]
        require(self.queries in (None, *free), "the triangular mask is not over queries and keys")
        queries = sorted(free, key=lambda a: (a == self.queries, sizes[a]))[-1:]
        terms = [term for _, group in edits for term in group]
        assert self.keys is not None
        implementation = FusedAttention(
            dtype=policy.dtype,
            edits=tuple(edit for edit, _ in edits if edit.kind != "mask" or edit.causal or edit.terms),
            operands=(
                *(Operand(x.labels) for x in (q, k, v)),
                *(Operand(term.array.labels, term.negated) for term in terms),
            ),
            result=result,
            sizes=tuple(sorted(sizes.items())),
            batch=tuple(batch[:-1] or batch),
            key_heads=tuple(batch[1:][-1:]),
            groups=tuple(a for a in free if a not in queries),
            queries=tuple(queries),
            keys=(self.keys,),
            head=(HEAD,),
            value_head=(VALUE_HEAD,) if VALUE_HEAD in sizes else (),
        )
        operands = [q.value, k.value, v.value, *(term.array.value for term in terms)]
        causal = any(edit.causal for edit, _ in edits)
        summary = f"flash attention{', causal' * causal}{', with a mask or bias' * bool(terms)}"
        return Match(implementation, summary, (ops.ATTENTION, operands))

    def _require_private(self, nodes: list[Node]) -> None:
        """The scores and weights will not exist, so nothing else may need them."""
        inside, returned = set(nodes), self.scene.returned
        for node in nodes[:-1]:
            (y,) = node.outputs
            private = y not in returned and inside.issuperset(y.consumers)
            require(private, "the scores or weights are used elsewhere too")
            # JAX's own softmax may have a custom rule, which is its true derivative.
            if not any(compat.name_of(caller.bodies[0].program) == "_softmax" for caller in node.callers()):
                require_no_custom_rule(node)

    def _queries_and_keys(self, product: Labelled) -> tuple[Labelled, Labelled]:
        node = product.node
        summed, batch = node.eqn.params["dimension_numbers"]
        free = iter(product.labels[len(batch[0]) :])
        sides = []
        for x, x_summed, x_batch in zip(node.inputs, summed, batch, strict=True):
            labels = [
                HEAD if i in x_summed else product.labels[x_batch.index(i)] if i in x_batch else next(free)
                for i in range(x.aval.ndim)
            ]
            sides.append(labelled(x, labels))
        q, k = sides if self.keys in sides[1].axes else sides[::-1]
        require(q.axes.count(HEAD) == 1, "the scores sum over several axes")
        require([a for a in k.axes if a not in q.axes] == [self.keys], "the softmax is not over the keys alone")
        return q, k

    def _values(self) -> tuple[Labelled, Labels, list[int]]:
        """The values, the labels of the result, and the weights' axes that the values share."""
        node, side = self.product, self.side
        summed, batch = node.eqn.params["dimension_numbers"]
        weights, values = node.inputs[side], node.inputs[1 - side]
        w = labelled(weights, range(weights.aval.ndim)).labels
        require([w[i] for i in summed[side] if w[i] is not None] == [self.keys], "the softmax is over another axis than the keys")
        paired = dict(zip((*summed[1 - side], *batch[1 - side]), (*summed[side], *batch[side]), strict=True))
        v = labelled(values, [paired.get(i, VALUE_HEAD) for i in range(values.aval.ndim)])
        require(v.axes.count(VALUE_HEAD) <= 1, "the values have axes that the keys lack")
        free = [
            [label for i, label in enumerate(w) if i not in paired.values()],
            [label for i, label in enumerate(v.labels) if i not in paired],
        ]
        shared = [w[i] for i in batch[side]]
        return v, (*shared, *free[side], *free[1 - side]), [a for a in shared if a is not None]


def _distance_to_matmul(x: Labelled, scores: Labelled) -> float:
    """How many ops back a matmul lies, by way of floats as large as the scores."""
    frontier: set[Value] = {x.value}
    for distance in range(3 * LONGEST_STRETCH):
        full = [y for y in frontier if y.traced and y.aval.size == scores.value.aval.size]
        producers = [y.producer for y in full if y.producer]
        if any(node.op == "dot_general" for node in producers):
            return distance
        frontier = {y for node in producers for y in node.floats}
    return math.inf
