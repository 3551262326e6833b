"""Follows a matmul's result through the equations that treat each of its rows alone."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .... import compat, ops
from ....kernels.cross_entropy.rows import REDUCTIONS, WORDS
from ...ir.graph import LINK, Node, Value
from ...ir.jaxpr_utils import is_plain_call
from ...ir.source_info import is_backward
from ...planning.cpu_placement import cause_in_derivative
from ..matching.axes import Labelled, labelled
from ..rule import Declined, MatchContext, require, require_rewritable
from .layout import Frame, Operand, axis_after_reshape, frame_of, labels_of, row_axes
from .picks import label_of
from .terms import MIXED, Rows, Term, cuts_of, reshaped, sliced, transposed

_COPIES = frozenset({"copy", "name", "stage", "pvary", LINK})
_LOGICAL = frozenset({"and", "or", "not", "xor"})
_POINTWISE = (
    ops.ELEMENTWISE | ops.POWERS | ops.STEEP | _LOGICAL | {"stop_gradient", "convert_element_type"}
)
_TOTALS = "reduce_sum", "reduce_max", "reduce_min"
_STORED = "it has to be stored"
_GRADIENT_INSIDE = (
    "the function takes its gradient itself (wrap the loss, and put grad around that)"
)


class Region:
    """The row-wise equations after a matmul. It declines if others read what has the words' axis.

    Attributes:
        nodes: The matmul and those equations.
        values: What they compute.
        totals: The reductions over words and rows at once, with each row's part in them.
        calls: The calls that would have to be inlined to have them all in the matmul's function.
    """

    def __init__(self, matmul: Node, axis: int, context: MatchContext) -> None:
        self._matmul, self._policy, (logits,) = matmul, context.policy, matmul.outputs
        self._require_plain(matmul)
        self.words: int = logits.aval.shape[axis]
        self.nodes = [matmul]
        self.values = {logits: Rows(Term("logits"), axis, ())}
        self.totals: dict[Value, Rows] = {}
        self.calls: set[Node] = set()
        # What may have to wait for the fused op. Later matmuls count, as they may be fused too.
        self._late: set[Value] = set()
        facts = context.facts
        for node in facts.graph.nodes[facts.order[matmul] + 1 :]:
            reads = [x for x in node.inputs if x in self.values]
            if node not in facts.live or (reads and self._join(node, reads)):
                continue
            if reads or node.op == "dot_general" or not self._late.isdisjoint(node.inputs):
                self._late.update(node.outputs)
        returned = (rows for y, rows in self.values.items() if y in facts.returned)
        require(all(rows.axis is None for rows in returned), "the logits are returned too")

    def _join(self, node: Node, reads: Sequence[Value]) -> bool:
        """Adds a node that is row-wise."""
        try:
            require(not is_backward(node), _GRADIENT_INSIDE)
            calls = self._calls_to(node)
            self._require_plain(node)
            late = "the logits meet what comes of a later matmul, or of several of their rows"
            require(self._late.isdisjoint(node.inputs), late)
            require(len({self.values[x].moves for x in reads}) == 1, MIXED)
            self._follow(node, reads)
        except Declined:
            if any(self.values[x].axis is not None for x in reads):
                raise
            return False
        self.nodes.append(node)
        self.calls |= calls
        return True

    def _require_plain(self, node: Node) -> None:
        for x in (*node.inputs, *node.outputs):
            require(isinstance(x.aval, jax.core.ShapedArray), f"{node.op} reads or writes a ref")
            dtype, spec = x.aval.dtype, x.aval.sharding.spec
            is_exact = dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.integer)
            require(x.traced or is_exact, f"{node.op} works in {dtype}")
            require(not (spec.reduced or spec.unreduced), "it has reduced or unreduced mesh axes")
        require_rewritable([node], self._policy)
        require(not cause_in_derivative(node.eqn, self._policy), "its derivative runs on the CPU")

    def _calls_to(self, node: Node) -> set[Node]:
        """The calls between the matmul and a node."""
        calls = set(node.callers()).symmetric_difference(self._matmul.callers())
        for eqn in [*(call.eqn for call in calls), *([node.eqn] if node.op == LINK else [])]:
            what = f"a {eqn.primitive.name} that cannot be inlined"
            what = "a custom derivative" if compat.has_own_derivative(eqn) else what
            require(_can_inline(eqn), f"the logits enter or leave {what}")
        return calls

    def _follow(self, node: Node, reads: Sequence[Value]) -> None:
        x, y = reads[0], node.outputs[0]
        rows = self.values[x]
        if node.op in _COPIES:
            self.values[y] = rows
        elif node.op in _POINTWISE:
            self.values[y] = self._pointwise(node, reads)
        elif node.op in REDUCTIONS:
            self._reduce(node, rows)
        elif node.op == "dot_general" and _sums_each_row(node, rows):
            self.values[y] = self._inner_product(node, reads)
        elif node.op == "gather" and x is node.inputs[0]:
            self.values[y] = self._gather(node, rows)
        elif node.op == "dynamic_slice" and reads == node.inputs[:1] and _takes_word(node, rows):
            self.values[y] = self._word(node, rows)
        elif node.op == "broadcast_in_dim":
            self.values[y] = self._broadcast(node, rows)
        elif node.op == "squeeze" or (node.op == "reshape" and not node.eqn.params["dimensions"]):
            self.values[y] = reshaped(rows, x, y)
        elif node.op == "transpose":
            self.values[y] = transposed(rows, x, y, node.eqn.params["permutation"])
        elif node.op in ("slice", "dynamic_slice", "split") and reads == node.inputs[:1]:
            parts = zip(node.outputs, cuts_of(node), strict=True)
            self.values.update({part: sliced(rows, x, part, cuts) for part, cuts in parts})
        else:
            raise Declined(f"the logits are read by {node.op}, which cannot run on chunks of rows")

    def _words_after(self, shape: Sequence[int], axis: int | None, y: Value) -> int | None:
        """The words' axis, once an array of this shape is broadcast to that of `y`."""
        shape = shape or (1,) * y.aval.ndim
        grown = [i for i, n in enumerate(y.aval.shape) if shape[i] != n]
        is_spread = axis is None and [y.aval.shape[i] for i in grown] == [self.words]
        require(is_spread or not grown, MIXED)
        return grown[0] if grown else axis

    def _pointwise(self, node: Node, reads: Sequence[Value]) -> Rows:
        (y,) = node.outputs
        axes = {self._words_after(x.aval.shape, self.values[x].axis, y) for x in reads}
        require(len(axes) == 1, MIXED)
        (axis,), moves = axes, self.values[reads[0]].moves
        frame, operands = frame_of(y.aval, axis), Labelled(y, labels_of(y.aval, axis)).operands()
        args = [self._argument(x, frame, len(moves)) for x in operands]
        return Rows(self._elementwise(node, args), axis, moves)

    def _elementwise(self, node: Node, args: Sequence[Term | Operand]) -> Term:
        (y,) = node.outputs
        has_gradient = bool(y.traced) and node.op != "stop_gradient"
        if node.op != "convert_element_type":
            require(not node.eqn.params.get("out_dtype"), f"{node.op} asks for a dtype")
            return Term(node.eqn.primitive, tuple(args), (*node.eqn.params.items(),), has_gradient)
        # A cast back to the dtype of 16-bit logits is JAX's promotion, and no wish to round.
        dtype = jnp.float32 if y.aval.dtype == self._matmul.outputs[0].traced else y.aval.dtype
        return Term("cast", tuple(args), (("dtype", dtype),), has_gradient)

    def _broadcast(self, node: Node, rows: Rows) -> Rows:
        (x,), (y,), kept = node.inputs, node.outputs, node.eqn.params["broadcast_dimensions"]
        require(list(kept) == sorted(kept), MIXED)
        sizes = dict(zip(kept, x.aval.shape, strict=True))
        shape = [sizes.get(i, 1) for i in range(y.aval.ndim)]
        axis = self._words_after(shape, None if rows.axis is None else kept[rows.axis], y)
        is_spread = rows.axis is None and axis is not None
        return Rows(Term("spread", (rows.term,)) if is_spread else rows.term, axis, rows.moves)

    def _reduce(self, node: Node, rows: Rows) -> None:
        (x,), (y,), params = node.inputs, node.outputs, node.eqn.params
        over_rows = not set(params["axes"]).isdisjoint(row_axes(x.aval, rows.axis))
        require(rows.axis in params["axes"] and (node.op in _TOTALS or not over_rows), MIXED)
        options = tuple(pair for pair in params.items() if pair[0] == "index_dtype")
        term = Term(node.op, (rows.term,), options, bool(y.traced))
        (self.totals if over_rows else self.values)[y] = Rows(term, None, rows.moves)
        if over_rows:
            self._late.add(y)

    def _inner_product(self, node: Node, reads: Sequence[Value]) -> Rows:
        """`einsum("nv,nv->n", targets, logp)`."""
        _, axis, moves = self.values[reads[0]]
        require(all(self.values[x].axis == axis for x in reads), MIXED)
        frame, labels = frame_of(reads[0].aval, axis), labels_of(reads[0].aval, axis)
        args = (self._argument(labelled(x, labels), frame, len(moves)) for x in node.inputs)
        return Rows(Term("inner_product", tuple(args)), None, moves)

    def _gather(self, node: Node, rows: Rows) -> Rows:
        if not (label := label_of(node, rows.axis)):
            return rows
        (y,), params = node.outputs, node.eqn.params
        require(y.traced, "it looks up something other than floats")
        require(params["mode"] != lax.GatherScatterMode.ONE_HOT, "it gathers in one-hot mode")
        if own := self.values.get(label[0]):
            require(own.axis is None and own.moves == rows.moves, MIXED)
            require(label[0].aval.size == y.aval.size, MIXED)
        index = self._argument(labelled(*label), frame_of(y.aval, None), len(rows.moves))
        # As text, a NaN equals itself.
        fill = str(math.nan if params["fill_value"] is None else float(params["fill_value"]))
        options = ("mode", params["mode"]), ("fill", fill)
        return Rows(Term("pick", (rows.term, index), options), None, rows.moves)

    def _word(self, node: Node, rows: Rows) -> Rows:
        """`logits[..., label]`, with one label for all rows."""
        assert rows.axis is not None
        index = Operand(node.inputs[1 + rows.axis], (), Frame((), ()), len(rows.moves))
        options = (("mode", lax.GatherScatterMode.CLIP),)
        return Rows(Term("pick", (rows.term, index), options), None, rows.moves)

    def _argument(self, x: Labelled, frame: Frame, moves: int) -> Term | Operand:
        if x.value in self.values:
            return self.values[x.value].term
        calls: set[Node] = set()
        try:
            term = self._rebuilt(x, frame, moves, calls)
        except Declined:
            return Operand(*x, frame, moves)
        self.calls |= calls
        return term

    def _rebuilt(self, x: Labelled, frame: Frame, moves: int, calls: set[Node]) -> Term | Operand:
        """An array as large as the logits in terms of small ones, as `one_hot` makes it."""
        operand = Operand(*x, frame, moves)
        if not (operand.last and (operand.rows or x.op == "iota")):
            return operand
        require(x.op and x.op != LINK, _STORED)
        node, axis = x.node, x.labels.index(WORDS)
        calls |= self._calls_to(node)
        self._require_plain(node)
        if node.op == "iota" and node.eqn.params["dimension"] == axis:
            return Term("ids", (), (("dtype", x.value.aval.dtype),), has_gradient=False)
        if node.op in _COPIES or node.op in _POINTWISE:
            args = [self._rebuilt(arg, frame, moves, calls) for arg in x.operands()]
            return args[0] if node.op in _COPIES else self._elementwise(node, args)
        if node.op == "reshape" and not node.eqn.params["dimensions"]:
            (source,), in_order = node.inputs, x.labels == labels_of(x.value.aval, axis)
            before = axis_after_reshape(x.value.aval.shape, axis, source.aval.shape)
            is_whole = len(operand.rows) == len(frame.shape)
            require(in_order and is_whole and before is not None, _STORED)
            x = Labelled(source, labels_of(source.aval, before))
            return self._rebuilt(x, frame_of(source.aval, before), moves, calls)
        copied = x.source()
        require(copied, _STORED)
        assert copied
        term = self._rebuilt(copied, frame, moves, calls)
        return term if WORDS in copied.labels else Term("spread", (term,))


def _sums_each_row(matmul: Node, rows: Rows) -> bool:
    x, y = matmul.inputs
    words, others = (rows.axis,), tuple(i for i in range(x.aval.ndim) if i != rows.axis)
    is_alike = x.traced and y.traced and x.aval.shape == y.aval.shape
    return bool(
        is_alike and matmul.eqn.params["dimension_numbers"] == ((words,) * 2, (others,) * 2)
    )


def _takes_word(node: Node, rows: Rows) -> bool:
    before, after = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    one_word = tuple(1 if i == rows.axis else size for i, size in enumerate(before))
    return rows.axis is not None and after == one_word


def _can_inline(eqn: compat.Equation) -> bool:
    """Whether a call means no more than its body. JAX's softmax and logsumexp have true rules."""
    if compat.construct_of(eqn) is not compat.Construct.CUSTOM_JVP:
        return is_plain_call(eqn) and not eqn.effects
    return not compat.has_own_derivative(eqn)
