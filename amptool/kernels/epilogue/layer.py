"""An activation function with the matmul before it, the one after it, or both.

    forward:   x @ up -> activation                  in one kernel
    backward:  dy @ down.T -> activation's gradient  in one kernel

The other matmuls of both passes stay the plan's own, so XLA partitions them as it would have.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from ... import compat
from .. import dispatch
from ..fused import FusedOp, Labels
from ..rows.formulas import COLUMNS
from .activation import DEPTH, AfterMatmul, BeforeMatmul


class Matmul(NamedTuple):
    """An array's last axis, multiplied with a matrix of weights.

    Attributes:
        apply: The product of the two, as the plan has it.
    """

    eqn: compat.Equation
    apply: Callable[[Any, Any], Any]

    @property
    def summed_axis(self) -> int:
        """That of the weights."""
        return int(self.eqn.params["dimension_numbers"][0][1][0])

    def tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        """The terms of the product's tangent."""
        (x, weights), (dx, dweights) = primals, tangents
        sides = (
            (lambda x: self.apply(x, weights), x, dx),
            (functools.partial(self.apply, x), weights, dweights),
        )
        with compat.context_of(self.eqn):
            return [jax.jvp(fn, (at,), (d,))[1] for fn, at, d in sides if _moves(d)]


class Layer(NamedTuple):
    """What to run together.

    Attributes:
        eqn: The equation that `activation` stands for.
        index: Which of its operands `up` makes.
    """

    activation: FusedOp
    eqn: compat.Equation
    up: Matmul | None
    index: int
    down: Matmul | None

    def __call__(self, operands: Sequence[Any], weights: Any) -> Any:
        """The result of `down`, which takes the `weights`, or else that of the activation.

        In place of the operand that `up` makes, there are the two operands of `up`.
        """
        call = jax.custom_jvp(self._primal)
        call.defjvp(self._jvp, symbolic_zeros=True)
        return call(list(operands), weights)

    def _primal(self, operands: list[Any], weights: Any) -> Any:
        return self._project(self._activate(operands, keep=False)[0], weights)

    def _jvp(self, primals: Any, tangents: Any) -> tuple[Any, Any]:
        (operands, weights), (slopes, dweights) = primals, tangents
        operands, slopes = list(operands), list(slopes)
        activated, *product = self._activate(operands, keep=True)
        if self.up:
            terms = self.up.tangents(operands[self.index], slopes[self.index])
            operands[self.index], slopes[self.index] = *product, _sum(terms)
        live = {i: slope for i, slope in enumerate(slopes) if _moves(slope)}
        result = self._project(activated, weights)
        if not self.down:
            with compat.context_of(self.eqn):
                return result, dispatch.tangents_of(self.activation, operands, [result], live)[0]
        terms = self.down.tangents((activated, weights), (None, dweights))
        with compat.context_of(self.down.eqn):
            if live:
                term = self._through_down(self.down, operands, weights, live)
                terms.append(_placed(term, jax.typeof(result).sharding.spec).astype(result.dtype))
            return result, _sum(terms)

    def _project(self, activated: Any, weights: Any) -> Any:
        if not self.down:
            return activated
        with compat.context_of(self.down.eqn):
            return self.down.apply(activated, weights)

    def _activate(self, operands: list[Any], keep: bool) -> list[Any]:
        """The activation's result, and the product of `up` if that is to be kept."""
        activation, index, up = self.activation, self.index, self.up
        if not up:
            with compat.context_of(self.eqn):
                return dispatch.call(activation, *operands)

        def reference(x: Any, weights: Any, *others: Any) -> list[Any]:
            product = up.apply(x, weights)
            (result,) = dispatch.call(activation, *others[:index], product, *others[index:])
            return [result, product][: 1 + keep]

        (x, weights), others = operands[index], operands[:index] + operands[index + 1 :]
        kernel = AfterMatmul(activation, up.summed_axis == 1, index)
        labels, (matrix,) = list(activation.operand_labels), activation.result_labels
        del labels[index]
        labels = [_summed(matrix), _weights(kernel.transposed), *labels, *[matrix] * (1 + keep)]
        with compat.context_of(up.eqn):
            args = x, self._gathered(weights, kernel.transposed), *others
            op = self._op("matmul_activation", reference, args, kernel, labels, x.shape[-1])
            return dispatch.call(op, *args)

    def _through_down(
        self, down: Matmul, operands: list[Any], weights: Any, live: dict[int, Any]
    ) -> Any:
        """The part of the result's tangent that comes through the activation."""
        activation, (matrix,) = self.activation, self.activation.result_labels
        # Its rows are split as the activation's are, whatever the result's own split.
        placement = activation.result_types[0].sharding
        by_rows = placement.update(spec=jax.P(*placement.spec[:-1], None))
        split = by_rows if compat.is_split(activation.result_types[0]) else None

        def reference(*args: Any) -> list[Any]:
            (activated,) = dispatch.call(activation, *args[:-1])
            numbers = down.eqn.params["dimension_numbers"]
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


def _moves(tangent: Any) -> bool:
    return tangent is not None and not isinstance(tangent, SymbolicZero)


def _sum(terms: Sequence[Any]) -> Any:
    return functools.reduce(lax.add, terms) if terms else None
