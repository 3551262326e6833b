"""An activation function with the matmul before it, the one after it, or both.

    forward:   x @ up -> activation                  in one kernel
    backward:  dy @ down.T -> activation's gradient  in one kernel

The other matmuls of both passes stay the plan's own, so XLA partitions them as it would have.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad

from ... import compat
from .. import dispatch
from ..fused import Arrays, FusedOp, Labels
from ..rows.formulas import COLUMNS
from .activation import DEPTH, AfterMatmul, BeforeMatmul
from .dense import Dense, moves


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """What to run together.

    Attributes:
        eqn: The equation that `activation` stands for.
        index: Which of its operands `up` makes.
    """

    activation: FusedOp
    eqn: compat.Equation
    up: Dense | None
    index: int
    down: Dense | None

    def __call__(self, factors: Arrays, others: Arrays, weights: Arrays) -> Any:
        """The last result.

        Args:
            factors: The two operands of `up`, or none.
            others: The activation's other operands.
            weights: Those of `down`, or none.
        """
        call = jax.custom_jvp(self._primal)
        call.defjvp(self._jvp, symbolic_zeros=True)
        return call(factors, others, weights)

    def _primal(self, factors: Arrays, others: Arrays, weights: Arrays) -> Any:
        return self._project(self._activate(factors, others, keep=False)[0], weights)

    def _jvp(self, primals: Any, tangents: Any) -> tuple[Any, Any]:
        (factors, operands, weights), (dfactors, slopes, dweights) = primals, tangents
        activated, *product = self._activate(factors, operands, keep=True)
        result = self._project(activated, weights)
        if self.up:
            operands = self._inserted(product[0], operands)
            slopes = self._inserted(_sum(self.up.tangents(factors, dfactors)), slopes)
        live = {i: slope for i, slope in enumerate(slopes) if moves(slope)}
        if not self.down:
            with compat.context_of(self.eqn):
                return result, dispatch.tangents_of(self.activation, operands, [result], live)[0]
        terms = self.down.tangents((activated, *weights), (None, *dweights))
        with compat.context_of(self.down.matmul):
            if live:
                term = self._through(self.down, operands, weights[0], live)
                terms.append(_placed(term, jax.typeof(result).sharding.spec))
            return result, _sum(terms)

    def _inserted(self, product: Any, others: Arrays) -> list[Any]:
        return [*others[: self.index], product, *others[self.index :]]

    def _project(self, activated: Any, weights: Arrays) -> Any:
        if not self.down:
            return activated
        with compat.context_of(self.down.matmul):
            return self.down(activated, *weights)

    def _activate(self, factors: Arrays, others: Arrays, keep: bool) -> list[Any]:
        """The activation's result, and the product of `up` if that is to be kept."""
        activation, up = self.activation, self.up
        if not up:
            with compat.context_of(self.eqn):
                return dispatch.call(activation, *others)

        def reference(x: Any, weights: Any, *others: Any) -> list[Any]:
            (result,) = dispatch.call(
                activation, *self._inserted(product := up(x, weights), others)
            )
            return [result, product][: 1 + keep]

        (x, weights), kernel = factors, AfterMatmul(activation, up.summed_axis == 1, self.index)
        labels = list(activation.operand_labels)
        matrix = labels.pop(self.index)
        labels = [_summed(matrix), _weights(kernel.transposed), *labels, *[matrix] * (1 + keep)]
        with compat.context_of(up.matmul):
            args = x, self._gathered(weights, kernel.transposed), *others
            op = self._op("matmul_activation", reference, args, kernel, labels, x.shape[-1])
            return dispatch.call(op, *args)

    def _through(self, down: Dense, operands: Arrays, weights: Any, live: dict[int, Any]) -> Any:
        """The part of the result's tangent that comes through the activation."""
        activation, (matrix,) = self.activation, self.activation.result_labels
        (like,) = activation.result_types
        # Its rows are split as the activation's are, whatever the result's own split.
        by_rows = like.sharding.update(spec=jax.P(*like.sharding.spec[:-1], None))
        numbers = ((like.ndim - 1,), (down.summed_axis,)), ((), ())

        def reference(*args: Any) -> list[Any]:
            (activated,) = dispatch.call(activation, *args[:-1])
            split = by_rows if compat.is_split(like) else None
            return [lax.dot_general(activated, args[-1], numbers, out_sharding=split)]

        kernel = BeforeMatmul(activation, down.summed_axis == 0)
        args = *operands, self._gathered(weights, kernel.transposed)
        labels = [*activation.operand_labels, _weights(kernel.transposed), _summed(matrix)]
        depth = weights.shape[1 - down.summed_axis]
        op = self._op("activation_matmul", reference, args, kernel, labels, depth)
        # The kernel does not read the result, so a loop need not save it.
        unread = list(map(ad.zeros_like_aval, op.result_types))
        return dispatch.tangents_of(op, args, unread, live)[0]

    def _gathered(self, weights: Any, transposed: bool) -> Any:
        """On an explicit mesh, weights that are split only as the activation's columns are."""
        columns = self.activation.result_types[0].sharding.spec[-1]
        return _placed(weights, jax.P(columns, None) if transposed else jax.P(None, columns))

    def _op(
        self, name: str, reference: Any, args: Any, kernel: Any, labels: list[Labels], depth: int
    ) -> FusedOp:
        activation = self.activation
        return FusedOp(
            name,
            jax.make_jaxpr(reference)(*map(jax.typeof, args)),
            (kernel,),
            tuple(labels),
            flops=2 * depth * activation.result_types[0].size,
            capability=activation.capability,
            interpret=activation.interpret,
        )


def _summed(matrix: Labels) -> Labels:
    """The labels of the array that has the activation's rows, and is multiplied in the kernel."""
    return *matrix[:-1], DEPTH


def _weights(transposed: bool) -> Labels:
    return (COLUMNS, DEPTH) if transposed else (DEPTH, COLUMNS)


def _placed(x: Any, spec: Any) -> Any:
    own = jax.typeof(x).sharding
    return x if own.spec == spec else jax.sharding.reshard(x, own.update(spec=spec))


def _sum(terms: Arrays) -> Any:
    return functools.reduce(lax.add, terms) if terms else None
