"""An array in the float8 forms that matmuls read.

Hopper multiplies float8 only along the last axis of each operand. A matmul and its gradients sum
an array along different axes, so they need it in two layouts.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .layouts import Matrices, in_one_pass
from .quantize import Quantized, quantize

Axes = tuple[int, ...]
# From this size, a pass to find a float32 array's largest value takes longer than a sample does.
SAMPLED_FROM = 2**23


class Operand:
    """Quantizes an array once, however many matmuls ask for it.

    If a transpose by `permutation` made the array, it is undone, so that XLA need not run it.

    Attributes:
        order: Which axis of `x` each axis of `array` is. The methods count those of `array`.
    """

    def __init__(self, x: Any, dtype: Any, permutation: Axes | None = None) -> None:
        self._axes = axes = tuple(range(x.ndim))
        self.order = tuple(map(permutation.index, axes)) if permutation else axes
        self.array, self._dtype = x.transpose(self.order), dtype
        self._scaled: dict[Axes, Quantized] = {}
        self._laid_out: dict[tuple[Axes, Axes], Quantized] = {}

    def summed_over(self, summed: Axes, shared: Axes, stack: Axes = ()) -> Quantized:
        """With the `summed` axes moved to the end, and one scale along the `shared` ones.

        `stack` has the matmul's batch axes, which its gradients do not sum over either.
        """
        if (summed, shared) not in self._laid_out:
            rest = tuple(i for i in self._axes if i not in summed + stack)
            views = Matrices(stack, rest, summed), Matrices(stack, summed, rest)
            view = next((each for each in views if each.orders[0] == self._axes), None)
            if view and shared in (self._axes, summed) and view.fit_tiles(self.array.shape):
                self._add_both(view, by_row=shared != self._axes)
            else:
                order = tuple(sorted(self._axes, key=summed.__contains__))
                self._laid_out[summed, shared] = self._moved(order, shared)
        return self._laid_out[summed, shared]

    def _add_both(self, view: Matrices, by_row: bool) -> None:
        keys = [(summed, summed if by_row else self._axes) for summed in (view.columns, view.rows)]
        plain = [self._moved(order, key[1]) for order, key in zip(view.orders, keys, strict=True)]
        both = in_one_pass(self.array, view, plain, self._sampled(keys[0][1]))
        self._laid_out.update(zip(keys, both, strict=True))

    def _moved(self, order: Axes, shared: Axes) -> Quantized:
        if shared not in self._scaled:
            self._scaled[shared] = quantize(self.array, shared, self._dtype, self._sampled(shared))
        return Quantized(*(x.transpose(order) for x in self._scaled[shared]))

    def _sampled(self, shared: Axes) -> int | None:
        """The axis to sample along. Only weights have no producer that could find their maximum."""
        x = self.array
        is_large = x.dtype == jnp.float32 and x.ndim > 1 and x.size >= SAMPLED_FROM
        return int(np.argmax(x.shape[:-1])) if is_large and shared == self._axes else None
