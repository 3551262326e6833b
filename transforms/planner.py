"""Chooses a dtype for each equation, from the passes that describe it and its neighbours."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import compat, ops
from ..compat import Construct
from ..policy import Policy
from . import regions
from .demands import RETURNED, Demand, Demands
from .graph import F32, TRANSPARENT, Body, Graph, Node, Value, downstream
from .ranges import Kind, Ranges, input_range
from .regions import Region
from .roles import Role, casting_of, keeps_wide_result
from .steps import Block, Dtype, Site, Step, Supply


class Choice(NamedTuple):
    dtype: Dtype  # Of the floating operands. None is "as traced".
    reason: str


class Planner:
    """Plans a program when it is made.

    Args:
        program: What to plan.
        policy: The user's options.
        region, inputs, outputs: The program's surroundings, where it is a custom derivative's
            rule. By default it is a whole function.

    Attributes:
        castings: The role of each node.
        choices: The dtype and reason for each node.
    """

    def __init__(
        self,
        program: compat.Program,
        policy: Policy,
        region: Region = Region(),  # noqa: B008
        inputs: Sequence[Supply] | None = None,
        outputs: Sequence[Demand] | None = None,
    ) -> None:
        self.policy = policy
        self.graph = Graph(program, region)
        root = self.graph.root
        if inputs is None:
            inputs = [
                Supply(x.traced, input_range(x), low=x.traced == policy.dtype) for x in root.inputs
            ]
        if outputs is None:
            outputs = [RETURNED] * len(root.outputs)
        given = dict(zip(root.inputs, inputs, strict=True))

        self.castings = {node: casting_of(node, policy) for node in self.graph.nodes}
        products = [node.outputs[0] for node in self.graph.nodes if node.op in ops.WHITE]
        self._activations = downstream([*products, *(x for x in given if given[x].activation)])
        self._ranges = Ranges(
            self.castings, self._activations, {x: given[x].range for x in given}, policy.dtype
        )
        self._demands = Demands(
            self.castings, self._ranges, list(zip(root.outputs, outputs, strict=True))
        )

        self._dtypes = {x: given[x].dtype for x in given}
        self._widened = {x for x in given if given[x].low}
        self._product_results: set[Value] = set()
        self.choices: dict[Node, Choice] = {}
        for node in self.graph.nodes:
            self.choices[node] = self._choose(node)
            self._record(node)

    def dtype_of(self, value: Value) -> Dtype:
        """The dtype that a value will have when the plan runs."""
        return self._dtypes.get(value) or value.traced

    def _is_low(self, value: Value) -> bool:
        return value in self._widened or self.dtype_of(value) == self.policy.dtype

    def _choose(self, node: Node) -> Choice:
        role, reason, _ = self.castings[node]
        if role is Role.WHITE:
            return Choice(self.policy.dtype, reason)
        if role is Role.BLACK:
            return Choice(F32, reason)
        if role is Role.CAST:
            if self._ranges.undoes_upcast(node):
                reason = "a sum of 16-bit values stays float32"
            return Choice(self.dtype_of(node.inputs[0]), reason)
        if role is Role.MOVE:
            if _copies(node):
                return Choice(F32, "its gradient is a sum")
            dtypes = {self.dtype_of(x) for x in node.floats}
            if len(dtypes) == 1 and not self._is_stored(node):
                return Choice(dtypes.pop(), "moves data as it comes")
        if role in (Role.FOLLOW, Role.MOVE):
            return self._follow(node)
        return Choice(None, reason)

    def _follow(self, node: Node) -> Choice:
        policy, ranges = self.policy, self._ranges
        if policy.level == "OD":
            return Choice(F32, "level OD keeps arithmetic in float32")
        if node in ranges.sensitive:
            return Choice(F32, ranges.sensitive[node])
        if wide := [x for x in node.floats if ranges[x].wide]:
            if all(ranges[x].least is not None for x in wide):
                return Choice(F32, f"has a constant that does not fit {policy.dtype}")
            return Choice(F32, "an input needs the range or precision of float32")
        if self._demands.leads_in(node):
            return Choice(F32, "leads into sensitive arithmetic")
        if ranges.continues_norm(node):
            return Choice(F32, "part of a norm")

        may_narrow = self._may_narrow(node)
        if node.op == "add_any" and not may_narrow:
            return Choice(F32, "a sum of gradients")
        low = [x for x in node.floats if self._is_low(x) or (may_narrow and self._storable(x))]
        others = [x for x in node.floats if x not in low and ranges[x].kind is not Kind.EXACT]
        if not low:
            return Choice(F32, "follows its float32 inputs")
        if not others:
            stored = not all(map(self._is_low, low))
            return Choice(policy.dtype, "stored in 16 bits" if stored else "follows its inputs")
        if not may_narrow:
            return Choice(F32, "a float32 input is returned, compared, or reaches no white op")
        if all(ranges[x].kind is Kind.CLOSE or self._is_bias(x, node) for x in others):
            return Choice(policy.dtype, "follows its inputs, with a bias or constant narrowed")
        if policy.promote:
            return Choice(F32, "mixed inputs are promoted")
        return Choice(policy.dtype, "mixed inputs are narrowed")

    def _may_narrow(self, node: Node) -> bool:
        demands = self._demands
        return all(y in demands.onward and y not in demands.kept for y in node.outputs)

    def _storable(self, value: Value) -> bool:
        return self.policy.level == "O2" and value in self._activations

    def _is_stored(self, node: Node) -> bool:
        """Whether a move of float32 data is a place to narrow it."""
        x = node.floats[0]
        return self.dtype_of(x) == F32 and self._storable(x)

    def _is_bias(self, value: Value, node: Node) -> bool:
        if node.op not in ("add", "sub") or self._product_results.isdisjoint(node.inputs):
            return False
        shape = value.aval.shape
        broadcast = value.producer is not None and value.producer.op == "broadcast_in_dim"
        return broadcast or shape != node.outputs[0].aval.shape or shape[:1] == (1,)

    def _record(self, node: Node) -> None:
        """Notes what a node's choice means for its outputs."""
        role, dtype = self.castings[node].role, self._result_dtype(node)
        exact = role in (Role.MOVE, Role.LINK) or (role is Role.CAST and dtype == F32)
        for y in node.outputs:
            if not y.traced:
                continue
            if dtype:
                self._dtypes[y] = dtype
            if exact and node.floats and all(map(self._is_low, node.floats)):
                self._widened.add(y)
            if node.op in ops.WHITE or (role is Role.MOVE and node.floats[0] in self._product_results):
                self._product_results.add(y)

    def _result_dtype(self, node: Node) -> Dtype:
        role = self.castings[node].role
        if role is Role.CAST:
            return F32 if self._ranges.undoes_upcast(node) else node.outputs[0].traced
        if role is Role.WHITE and node.op in ops.WHITE and keeps_wide_result(node.eqn):
            return F32
        return self.choices[node].dtype

    def block(self, *, restore: bool = True) -> Block:
        """The plan for the walker. Its outputs get their traced dtypes back if `restore`."""
        block = self._block(self.graph.root)
        return block._replace(outputs=(None,) * len(block.outputs)) if restore else block

    def supplies(self) -> list[Supply]:
        """What is known of the program's outputs, for a program that goes on from them."""
        return list(map(self._supply, self.graph.root.outputs))

    def _block(self, body: Body, transparent: bool = True) -> Block:
        outputs = [self._change(y) if transparent else None for y in body.outputs]
        steps = [self._nested(node) if node.bodies else self._step(node) for node in body.nodes]
        return Block(tuple(map(self._change, body.inputs)), tuple(steps), tuple(outputs))

    def _change(self, value: Value) -> Dtype:
        dtype = self.dtype_of(value)
        return None if dtype is value.traced or dtype == value.traced else dtype

    def _step(self, node: Node) -> Step | None:
        dtype = self.choices[node].dtype
        if dtype is None:
            return None
        result = self._result_dtype(node)
        if all(x.traced == dtype for x in node.floats) and not any(map(self._change, node.outputs)):
            return Step() if regions.has_backup_mark(node.eqn) else None
        spread = ()
        if dtype != F32 and node.op in ops.ELEMENTWISE and node.outputs[0].traced:
            shape = node.outputs[0].aval.shape
            spread = tuple(
                i
                for i, x in enumerate(node.inputs)
                if x.traced and x.aval.shape != shape and x.constant is None
            )
        return Step(dtype, result, spread)

    def _nested(self, node: Node) -> Step | None:
        construct = compat.construct_of(node.eqn)
        bodies = tuple(self._block(body, construct in TRANSPARENT) for body in node.bodies)
        has_rules = construct in (Construct.CUSTOM_JVP, Construct.CUSTOM_VJP)
        if has_rules and self.policy.level != "O0" and not node.region.settled:
            inputs = tuple(map(self._supply, node.inputs))
            outputs = tuple(self._demands[y] for y in node.outputs)
            # The scope is kept only if it matters, so that equal layers get equal plans.
            region = node.region if self.policy.scopes else node.region._replace(scope="")
            return Step(bodies=bodies, site=Site(self.policy, region, inputs, outputs))
        # The walker marks a scan's body as settled, even if it changes nothing else.
        if construct is not Construct.SCAN and all(body.changes_nothing for body in bodies):
            return None
        return Step(bodies=bodies)

    def _supply(self, value: Value) -> Supply:
        if not value.traced:
            return Supply(None, input_range(value))
        activation = value in self._activations
        return Supply(self.dtype_of(value), self._ranges[value], activation, self._is_low(value))


def _copies(node: Node) -> bool:
    """Whether a move can use one element many times."""
    if node.op not in ops.COPIES or node.floats[0].constant is not None:
        return False
    return node.op == "gather" or bool(node.floats[0].aval.size != node.outputs[0].aval.size)
