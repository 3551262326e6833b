"""What the interpreter calls in place of a checkpoint that stands for the row kernel."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ... import compat
from ...compat import Program
from .. import dispatch
from ..fused import FusedOp
from .kernel import row_kernel_of

Plan = Callable[[Program], Program]


@dataclasses.dataclass(frozen=True)
class RowCall:
    """Calls the kernel with the planned checkpoint as its reference, and a result for each reader.

    Attributes:
        op: The fused op as it was matched, in the traced dtypes.
    """

    op: FusedOp

    def planned(self, plan: Plan, copies: Sequence[int]) -> FusedOp:
        sources = tuple(i for i, count in enumerate(copies) for _ in range(count))
        return dataclasses.replace(
            self.op,
            reference=compat.with_outputs(plan(self.op.reference), sources),
            kernels=(row_kernel_of(self.op).with_results(sources),),
            labels=(*self.op.operand_labels, *(self.op.result_labels[i] for i in sources)),
        )

    def __call__(self, plan: Plan, copies: Sequence[int], *args: Any) -> list[list[Any]]:
        results = iter(dispatch.call(self.planned(plan, copies), *args))
        return [list(itertools.islice(results, count)) for count in copies]
